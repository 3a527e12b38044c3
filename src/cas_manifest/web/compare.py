"""Chosen runs compared: their curves, their parameters and metrics, and their code and inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.queries.chosen_runs import ChosenRun, choose_runs, table_of
from cas_manifest.queries.diff import diff
from cas_manifest.store.store import Store
from cas_manifest.support.text import printable
from cas_manifest.web import charts
from cas_manifest.web.pages import address_with, describe_error, query_of, render, store_of

_VIEWS = ("curves", "values", "code")
_TOPICS = {
    "Code": ("code",),
    "Inputs and parameters": ("data", "step", "params", "result"),
    "Environment": ("environment",),
}


def compare(request: Request) -> Response:
    store, query = store_of(request), query_of(request)
    names = query.getlist("run")
    runs, errors = choose_runs(store, names)
    # An unfinished run is addressed by its lasting name, and one that has ended by its new id.
    wanted = [run.name for run in runs]
    if not errors and wanted != names and any("~" in name for name in (*names, *wanted)):
        return RedirectResponse(address_with(request, run=wanted), 303)
    charts.CurveOptions.of(query)  # A bad address is refused before the page is drawn.
    table, view = table_of(store, runs), _view(query, runs)
    return render(
        request,
        "compare.html",
        404 if errors and not runs else 200,
        runs=runs,
        errors={name: describe_error(error) for name, error in errors.items()},
        table=table,
        view=view,
        states=_states(runs),
        axes=charts.axes_of(table, query),
        map_style_ids=charts.map_style_ids(),
        changes=_changes(store, query, runs) if view == "code" else None,
    )


def data(request: Request) -> Response:
    """Answer the page's script with what the same address should draw now."""
    store, query = store_of(request), query_of(request)
    try:
        runs, _ = choose_runs(store, query.getlist("run"))
        answer: dict[str, Any] = {"states": _states(runs)}
        if (view := _view(query, runs)) == "curves":
            answer |= charts.curves(store, runs, charts.CurveOptions.of(query))
        elif view == "values":
            answer |= charts.points(table_of(store, runs), query)
    except CasError as error:
        status, _, message = describe_error(error)
        return JSONResponse({"error": printable(message)}, status)
    return JSONResponse(answer)


def _view(query: QueryParams, runs: Sequence[ChosenRun]) -> str:
    has_curves = any(run.unfinished or run.record.curves for run in runs)
    view = query.get("view") or ("curves" if has_curves else "values")
    if view not in _VIEWS:
        raise InvalidInputError(f"A view is one of {', '.join(_VIEWS)}, not {view!r:.40}.")
    return view


def _states(runs: Sequence[ChosenRun]) -> str:
    """Return text that changes when a run ends, is lost or comes back."""
    return " ".join(f"{run.id}:{run.state}" for run in runs)


def _changes(store: Store, query: QueryParams, runs: Sequence[ChosenRun]) -> dict[str, Any] | None:
    """Compare two of the runs that have ended. Return None if there are not two."""
    ids = [run.id for run in runs if not run.unfinished]
    if len(ids) < 2:
        return None
    a, b = (query[side] if query.get(side) in ids else ids[at] for at, side in enumerate("ab"))
    try:
        report = diff(store, a, b)
    except CasError as error:
        return {"a": a, "b": b, "error": describe_error(error)}
    rows = replace(report, unknown=()).table()[1]
    topics = {title: [row for row in rows if row[2] in kinds] for title, kinds in _TOPICS.items()}
    return {"a": a, "b": b, "error": None, "report": report, "topics": topics}


ROUTES = [Route("/compare", compare), Route("/compare/data", data)]
