"""The screen of what takes room. Measuring reads the whole store, so the page fetches it later."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.roots import DEFAULT_GRACE
from cas_manifest.operations.gc import GcReport, collect_garbage
from cas_manifest.operations.retain import Retention
from cas_manifest.queries.du import du
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import readable_tags
from cas_manifest.web.pages import Pager, query_of, render, store_of

_SORT_FIELDS = {"size": "bytes", "objects": "objects", "frees": "frees"}
T = TypeVar("T")


def _measured(request: Request, measure: Callable[[Store], T]) -> tuple[T, datetime]:
    """Return a measurement and its time. Sorting or turning a page reuses the last one."""
    last: dict[object, tuple[T, datetime]] = request.app.state.measured
    if measure not in last or not query_of(request).keys() & {"sort", "page"}:
        last[measure] = measure(store_of(request)), datetime.now(UTC)
    return last[measure]


def space(request: Request) -> Response:
    return render(request, "space.html", rules=Retention(store_of(request)).rules())


def usage(request: Request) -> Response:
    query = query_of(request)
    if (by := query.get("sort") or "size") not in ("name", *_SORT_FIELDS):
        raise InvalidInputError(f"Sort by name, size, objects or frees, not by {by!r:.40}.")
    report, time = _measured(request, du)
    names = sorted(report.tags)
    if by != "name":
        names.sort(key=lambda name: -getattr(report.tags[name], _SORT_FIELDS[by]))
    if query.get("reverse"):
        names.reverse()
    page = Pager.of(request, len(names))
    shown = names[page.rows]
    return render(
        request,
        "space_usage.html",
        links_to="/space",
        report=report,
        names=shown,
        page=page,
        by=by,
        time=time,
    )


def _plan(store: Store) -> GcReport | None:
    # gc refuses a store that has nothing to keep, which is no fault of a new one.
    has_roots = readable_tags(store) or Retention(store).rules()
    return collect_garbage(store, dry_run=True) if has_roots else None


def garbage(request: Request) -> Response:
    plan, _ = _measured(request, _plan)
    return render(request, "space_garbage.html", plan=plan, days=DEFAULT_GRACE.days)


ROUTES = [Route("/space", space), Route("/space/usage", usage), Route("/space/garbage", garbage)]
