"""The screen of one artifact, run or file. Each of its tabs is a function and a template."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cas_manifest.errors import CasError, InvalidInputError, RenderError
from cas_manifest.files.downloads import ENTRIES_OF_AN_ARCHIVE
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import ref_target, spelled
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.names import resolve
from cas_manifest.queries.browsing import LargeFolders, Visit
from cas_manifest.queries.chosen_runs import lasting_name
from cas_manifest.queries.diff import diff
from cas_manifest.queries.impact import find_affected
from cas_manifest.queries.open_runs import console_of
from cas_manifest.queries.previews import Preview, lines_of, preview, tensor_table
from cas_manifest.queries.upstream import find_upstream
from cas_manifest.ref import Ref
from cas_manifest.render.diagrams import lay_out, to_dot
from cas_manifest.render.lineage import lineage
from cas_manifest.render.page import fields_as_text, page_policy, to_page
from cas_manifest.store.notes import in_force
from cas_manifest.web.pages import Pager, describe_error, query_of, render, store_of

_CHARACTERS_OF_FIELDS = 50_000
_MOST_LINKS = 200
_LINES_OF_OUTPUT = 5000
_LARGEST_THUMBNAIL = 4 * 2**20  # The browser scales images down, so the server decodes none.
_IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".avif", ".bmp")
_MOST_BOXES, _LAYOUT_SECONDS = 1000, 20

Values = dict[str, Any]


def visit_of(request: Request) -> Visit:
    """Return what the `name`, `path` and `tab` of the request's address lead to."""
    query, state = query_of(request), request.app.state
    if not query.get("name"):
        raise InvalidInputError("The address names no artifact. Choose one from the tags or runs.")
    large: LargeFolders = state.large_folders
    source = query.get("tab") == "source"
    return Visit(store_of(request), large, query["name"], query.get("path", ""), source=source)


def artifact(request: Request) -> Response:
    visit = visit_of(request)
    tab = query_of(request).get("tab") or ("contents" if visit.path else "overview")
    labels = _tabs_of(visit)
    if tab not in _TABS:
        raise InvalidInputError(f"There is no tab {tab!r:.40}.")
    status, template = 200, f"artifact/{'contents' if tab == 'source' else tab}.html"
    try:
        if visit.unfinished and tab not in labels:
            raise InvalidInputError("This run has not ended, so that is not on record yet.")
        values = _TABS[tab](request, visit)
    except CasError as error:  # The other tabs may still work.
        status, heading, message = describe_error(error)
        template, values = "artifact/problem.html", {"heading": heading, "message": message}
    return render(request, template, status, tab=tab, tabs=labels, **_frame(visit) | values)


def _frame(visit: Visit) -> Values:
    """What the heading of every tab shows."""
    entry, shape = None, visit.shape(None)
    with suppress(CasError):  # The tab that needs the entry says why it cannot be had.
        entry = visit.entry
        if not visit.unfinished:
            shape = visit.shape(visit.value_id)
    path = "" if visit.in_source else visit.path
    kind = shape.short_type if shape.type and not shape.is_output else "blob"
    is_folder = bool(entry and entry.kind == "folder")
    files = visit.shape(entry.target).field("files", int) if entry and is_folder else 0
    title = visit.name
    if title == visit.whole.id:
        own_name = visit.run.step if visit.unfinished else visit.shape(title).name
        title = own_name or short(title)
    return {
        "visit": visit,
        "title": title,
        "kind": "open run" if visit.unfinished else entry.kind if path and entry else kind,
        "entry": entry,
        "path": path,
        "full_name": f"{visit.name}:{path}" if path else visit.name,
        "is_folder": is_folder,
        "can_download": entry and (files or 0) <= ENTRIES_OF_AN_ARCHIVE,
    }


def _tabs_of(visit: Visit) -> dict[str, str]:
    tabs = {"overview": "Overview"}
    if not visit.unfinished:
        value = visit.shape(visit.whole.id)
        with suppress(CasError):
            value = visit.shape(visit.value_id)
        if value.is_data or value.is_output or value.type is None:
            tabs["contents"] = "Files" if value.is_folder else "Preview"
        tabs |= {"lineage": "Lineage", "impact": "Impact", "notes": "Notes", "history": "History"}
    return tabs | ({"output": "Output", "source": "Source"} if visit.run_id else {})


def _overview(request: Request, visit: Visit) -> Values:
    report, length = visit.report(), visit.store.layout.digest_length
    run = visit.shape(None).as_run if visit.path else visit.run
    inputs = [(name, ref_target(ref, length)) for name, ref in run.inputs.items()]
    is_stored = not (visit.unfinished or visit.resolved.file)
    manifest = visit.node(visit.value_id).manifest if is_stored and not visit.path else None
    shape = visit.shape(visit.value_id if manifest else None)
    links = manifest.links if manifest and not (shape.is_data or shape.is_run) else []
    fields = dict(report.content or {})
    if shape.is_folder or visit.path:
        fields.pop("entries", None)
    params = {name: spelled(value) for name, value in run.chosen_params.items()}
    if run.is_command:
        params["command"] = shlex.join(map(str, run.command))
    return {
        "report": report,
        "run": run,
        "params": params,
        "inputs": [(name, target) for name, target in inputs if target],
        "links": links[:_MOST_LINKS],
        "link_count": len(links),
        "files": shape.field("files", int) if shape.is_folder else None,
        "fields": fields_as_text(fields, _CHARACTERS_OF_FIELDS) if fields else "",
        "is_plain": shape.is_data or shape.is_run or bool(visit.unfinished or visit.path),
    }


def _contents(request: Request, visit: Visit) -> Values:
    entry = visit.entry
    if entry and entry.kind == "folder":
        return _folder(request, visit, entry)
    if not (visit.path or visit.in_source) and (tensors := _listed_tensors(visit)):
        return {"preview": tensors}
    if entry is None:
        return {"preview": None}
    return {"preview": preview(visit.store, entry.target, visit.file_name)}


def _listed_tensors(visit: Visit) -> Preview | None:
    """A State has a file for each tensor, and its manifest lists them all."""
    if not visit.shape(visit.value_id).is_state:
        return None
    report = visit.report()
    if report.absent or not (listed := report.preview()):
        raise InvalidInputError(report.description.get("absent", "This State is malformed."))
    try:
        return tensor_table(listed[1][1])
    except (TypeError, ValueError):
        raise InvalidInputError("This State is malformed.") from None


def _folder(request: Request, visit: Visit, folder: Entry) -> Values:
    entries = visit.entries(folder.target, query_of(request).get("q", ""))
    page = Pager.of(request, len(entries))
    shown = list(islice(entries, page.rows.start, page.rows.stop))
    absent = visit.absent({entry.target for entry in shown if entry.kind != "symlink"})
    images = {
        entry.name
        for entry in shown
        if entry.kind == "file" and entry.name.lower().endswith(_IMAGE_EXTENSIONS)
        if (entry.size or 0) <= _LARGEST_THUMBNAIL and entry.target not in absent
    }
    view = query_of(request).get("view") or ("grid" if 2 * len(images) > len(shown) else "list")
    return {"entries": shown, "page": page, "absent": absent, "images": images, "view": view}


def _paged(request: Request, rows: list[Any]) -> Values:
    page = Pager.of(request, len(rows))
    return {"rows": rows[page.rows], "page": page}


def _lineage(request: Request, visit: Visit) -> Values:
    own, *ancestors = find_upstream(visit.store, visit.resolved).ancestors
    return _paged(request, ancestors) | {"gaps": own.gaps}


def _impact(request: Request, visit: Visit) -> Values:
    affected = find_affected(visit.store, [Ref(visit.resolved.id)])
    ids = [key for key in affected.nodes if key not in affected.subjects]
    rows = list(zip(ids, affected.table()[1], strict=True))
    return _paged(request, rows) | {"affected": affected}


def _notes(request: Request, visit: Visit) -> Values:
    notes = visit.notes()
    upstream = find_upstream(visit.store, visit.resolved)
    others = [(on, note) for on, said in upstream.notes().items() for note in said]
    own = set(notes)
    rows = [(None, note) for note in notes[::-1]] + [row for row in others if row[1] not in own]
    lost = upstream.with_role("unknown")
    return _paged(request, rows) | {"current": set(in_force(notes)), "lost": lost}


def _history(request: Request, visit: Visit) -> Values:
    shown = _paged(request, visit.moves())
    ids = {key for move in shown["rows"] for key in (move.event.id, move.before) if key}
    return shown | {"gone": visit.absent(ids)}


def _diff(request: Request, visit: Visit) -> Values:
    if not (since := query_of(request).get("since")):
        raise InvalidInputError("Choose an earlier version in the tag's history.")
    # Unlike a name, a Ref cannot be taken for a path on this machine.
    report = diff(visit.store, Ref(resolve(visit.store, since).id), Ref(visit.whole.id))
    rows = [row for row in report.table()[1] if row[0] != "?"]
    return _paged(request, rows) | {"since": since, "report": report}


def _output(request: Request, visit: Visit) -> Values:
    try:
        lines = lines_of(console_of(visit.store, visit.whole.id))
    except InvalidInputError:
        if visit.run.is_command:
            raise
        lines = []  # Only `casm run` keeps output.
    name = lasting_name(visit.whole.id, visit.unfinished or visit.run)
    return {"lines": lines[-_LINES_OF_OUTPUT:], "line_count": len(lines), "lasting_name": name}


_TABS: dict[str, Callable[[Request, Visit], Values]] = {
    "overview": _overview,
    "contents": _contents,
    "source": _contents,
    "lineage": _lineage,
    "impact": _impact,
    "notes": _notes,
    "history": _history,
    "diff": _diff,
    "output": _output,
}


def picture(request: Request) -> Response:
    """The page that `casm lineage -o FILE.html` writes, for a frame in the tabs that show it."""
    visit, query = visit_of(request), query_of(request)
    downstream, depth = query.get("tab") == "impact", 2 if query.get("near") else None
    root = Ref((visit.resolved if downstream else visit.whole).id)
    view = lineage(visit.store, root, depth=depth, downstream=downstream)
    try:
        if (boxes := len(view.picture.cards)) > _MOST_BOXES:
            raise RenderError(f"It would have {boxes:,} boxes, and the limit is {_MOST_BOXES:,}.")
        svg = lay_out(to_dot(view.picture), "svg", _LAYOUT_SECONDS)
    except RenderError as error:
        return render(request, "artifact/no_picture.html", why=str(error), tree=repr(view))
    headers = {"Content-Security-Policy": f"{page_policy()}; frame-ancestors 'self'"}
    return Response(to_page(view, svg, "/artifact?name="), 200, headers, "text/html")


ROUTES = [Route("/artifact", artifact), Route("/artifact/picture", picture)]
