"""The first screen: the store's tags. It opens with their names, and then fetches the rest."""

from hashlib import sha256
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cas_manifest.errors import CasError
from cas_manifest.queries import tag_list
from cas_manifest.queries.summaries import brief
from cas_manifest.store.tags.files import (
    TagFile,
    newest_locks,
    project_of_tag,
    survey_files,
    tag_key,
)
from cas_manifest.web.pages import Pager, query_of, render, store_of


class _Listing(NamedTuple):
    every: list[TagFile]
    unreadable: dict[str, CasError]
    shown: list[TagFile]
    page: Pager


def _listing(request: Request) -> _Listing:
    store, query = store_of(request), query_of(request)
    state = request.app.state
    every, unreadable = survey_files(store, deleted=False, known=state.known_tags)
    if store.objects.remote:  # The next request reads only the tags that have changed.
        state.known_tags = {tag_key(file.name): file for file in every}
    # A project has a lock for each change of its data, and those would bury the other tags.
    every = [file for file in every if not project_of_tag(file.name)] + newest_locks(every)
    text, by = query.get("q", "").strip(), query.get("sort") or "age"
    found = tag_list.search_tags(store, every, text, by, reverse=bool(query.get("reverse")))
    page = Pager.of(request, len(found))
    return _Listing(every, unreadable, found[page.rows], page)


def _row_id(tag: TagFile) -> str:
    """An HTML id that changes with the tag's value, so that no row gets another value's facts."""
    return sha256(f"{tag.id} {tag.name}".encode()).hexdigest()[:16]


def tags(request: Request) -> Response:
    text = query_of(request).get("q", "").strip()
    return render(
        request,
        "tags.html",
        listing=_listing(request),
        row_id=_row_id,
        text=text,
        patterns=[tag_list.as_pattern(text)] if text else [],
        most_files=tag_list.MOST_FILES_TO_CHECK,
    )


def details(request: Request) -> Response:
    shown = _listing(request).shown
    found = tag_list.tag_details(store_of(request), shown)
    rows = {_row_id(tag): found[tag.name] for tag in shown}
    first = query_of(request).get("sort", "")
    return render(request, "tags_details.html", rows=rows, brief=brief, first=first)


def status(request: Request) -> Response:
    listing = _listing(request)
    found = tag_list.tag_standings(store_of(request), listing.shown, listing.every)
    rows = {_row_id(tag): found[tag.name] for tag in listing.shown}
    return render(request, "tags_status.html", rows=rows)


ROUTES = [Route("/", tags), Route("/tags/details", details), Route("/tags/status", status)]
