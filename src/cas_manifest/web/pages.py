"""What all screens share: addresses, templates and their filters, paging, and error pages.

Templates escape all that they print, and spell out control characters, as in `\\x1b`.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse

from cas_manifest import errors
from cas_manifest.format.layout import short
from cas_manifest.queries.chosen_runs import is_number
from cas_manifest.queries.run_table import cell_text, label_of
from cas_manifest.queries.summaries import aware
from cas_manifest.store.store import Store
from cas_manifest.support.text import age, counted, format_bytes, printable, spell

ROWS_IN_A_PAGE = 100
# The first class that fits an error decides.
_STATUSES: list[tuple[type[Exception], int, str]] = [
    (errors.ErasedError, 410, "These bytes were erased"),
    (errors.OmittedError, 404, "These bytes are not in this store"),
    (errors.NotFoundError, 404, "Not found"),
    (errors.UnknownTagError, 404, "No such tag"),
    (errors.IntegrityError, 500, "These bytes are damaged"),
    (errors.FormatError, 500, "The store cannot be read"),
    (errors.InvalidInputError, 400, "That cannot be shown"),
    (errors.AccessDeniedError, 403, "The storage denied access"),
    (errors.BusyError, 503, "The store is busy"),
    (OSError, 502, "The storage failed"),
    (errors.CasError, 500, "That cannot be shown"),
]


def store_of(request: Request) -> Store:
    store: Store = request.app.state.store
    # Since the last request it may have been packed, or have had its first erasure or rule.
    if not hasattr(request.state, "is_refreshed"):
        request.state.is_refreshed = True
        store.refresh()
    return store


def query_of(request: Request) -> QueryParams:
    """Like `request.query_params`, but keeps the lone surrogates of names that are not UTF-8."""
    text = request.scope["query_string"].decode("latin-1")
    try:
        return QueryParams(parse_qsl(text, keep_blank_values=True, errors="surrogatepass"))
    except UnicodeDecodeError:
        return QueryParams(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))


def address(path: str, /, **query: object) -> str:
    """Return an address. A list repeats its parameter, and None or "" leaves it out."""
    pairs = [
        (name, str(item))
        for name, value in query.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None and item != ""
    ]
    text = urlencode(pairs, safe="/:", errors="surrogatepass", quote_via=quote)
    return f"{path}?{text}" if text else path


def address_with(request: Request, path: str | None = None, /, **changes: object) -> str:
    """Return the request's address, or its query at `path`, with changes. None removes one."""
    query = query_of(request)
    path = path or "/" + quote(request.scope["path"].lstrip("/"))  # Two slashes would name a host.
    return address(path, **{name: query.getlist(name) for name in query} | changes)


def artifact_address(name: str, **query: object) -> str:
    return address("/artifact", name=name, **query)


@cache
def static(name: str) -> str:
    """Return a static file's address. It changes with the file, so browsers can keep the file."""
    if name == "plotly.min.js":
        return address(f"/static/{name}", v=version("plotly"))
    stat = Path(__file__).with_name("static").joinpath(name).stat()
    return address(f"/static/{name}", v=f"{stat.st_mtime_ns:x}-{stat.st_size:x}")


def command_line(store: Store, command: str, *names: str, options: Sequence[str] = ()) -> str:
    """Return a `casm` command on `store`, quoted so that it can be pasted into a shell."""
    flags = [*options, "--store", store.location]
    dashed = any(name.startswith("-") for name in names)
    words = [*flags, "--", *names] if dashed else [*names, *flags]
    return " ".join(["casm", command, *map(_quoted, words)])


def _quoted(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    is_a_file_name = not re.search("[\ud800-\udc7f\udd00-\udfff]", word)
    data = word.encode(errors="surrogateescape" if is_a_file_name else "surrogatepass")
    plain = (chr(b) if 32 <= b < 127 and b not in b"\\'!" else f"\\{b:03o}" for b in data)
    return f"$'{''.join(plain)}'"


@dataclass(frozen=True)
class Pager:
    """One page of a long list. The macro `pager` draws its links."""

    total: int
    number: int

    @classmethod
    def of(cls, request: Request, total: int) -> "Pager":
        """Return the page that `page=` names, or the last one if the list has become shorter."""
        text = query_of(request).get("page", "1")
        if not re.fullmatch("[1-9][0-9]{0,17}", text):
            raise errors.InvalidInputError(f"A page is a number from 1 on, not {text!r:.40}.")
        return cls(total, min(int(text), cls(total, 1).last))

    @property
    def last(self) -> int:
        return max(-(-self.total // ROWS_IN_A_PAGE), 1)

    @property
    def rows(self) -> slice:
        end = self.number * ROWS_IN_A_PAGE
        return slice(end - ROWS_IN_A_PAGE, min(end, self.total))


def render(request: Request, template: str, /, status: int = 200, **values: Any) -> HTMLResponse:
    """Render a template. It also gets `request`, `query`, `store`, `here` and `command`.

    For a part that another page fetches, `links_to` is that page's path, which `here` then uses.
    """
    store, links_to = store_of(request), values.get("links_to")
    shared = {
        "request": request,
        "query": query_of(request),
        "store": store,
        "here": lambda path=links_to, /, **new: address_with(request, path, **new),
        "command": lambda *words, options=(): command_line(store, *words, options=options),
    }
    return HTMLResponse(_templates.get_template(template).render(shared | values), status)


def describe_error(error: Exception) -> tuple[int, str, str]:
    """Return an error's HTTP status, a heading and a message."""
    if isinstance(error, HTTPException):
        phrase = HTTPStatus(error.status_code).phrase
        detail = "There is no such page." if error.detail == "Not Found" else error.detail
        return error.status_code, phrase.capitalize(), detail
    for kind, status, heading in _STATUSES:
        if isinstance(error, kind):
            return status, heading, str(error)
    return 500, "Something went wrong", "This is a fault in casm. Its terminal has the details."


def error_page(request: Request, error: Exception) -> HTMLResponse:
    status, heading, message = describe_error(error)
    return _bare_page("error.html", status, heading=heading, message=message, request=request)


def locked_page() -> HTMLResponse:
    """The page for those without the token. It says nothing of the store."""
    return _bare_page("locked.html", 403)


def _bare_page(template: str, status: int, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def _as_text(value: object) -> object:
    if isinstance(value, Markup):
        return value
    return "" if value is None else printable(str(value))


def _lines(text: str) -> Markup:
    """Escape text for a <pre>, keeping its line ends and tabs."""
    parts = re.split(r"([\n\t])", text.replace("\r\n", "\n"))
    return escape("".join(part if part in "\n\t" else printable(part) for part in parts))


def _ago(moment: datetime | None) -> Markup:
    if moment is None:
        return Markup()
    moment = aware(moment)
    exact = moment.isoformat(timespec="seconds")
    return Markup('<time datetime="{0}" title="{0}">{1} ago</time>').format(exact, age(moment))


def _link(name: str, text: str | None = None, **query: object) -> Markup:
    target = artifact_address(name, **query)
    return Markup('<a href="{}">{}</a>').format(target, printable(text or name))


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(address=address, artifact_address=artifact_address, static=static)
_templates.globals.update(cell_text=cell_text, label_of=label_of, is_number=is_number)
_templates.filters.update(
    size=lambda size: "" if size is None else format_bytes(size),
    number="{:,}".format,
    counted=counted,
    spell=spell,
    short=short,
    ago=_ago,
    link=_link,
    lines=_lines,
)
