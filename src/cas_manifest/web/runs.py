"""The table of runs, to filter, sort and choose from."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cas_manifest.errors import FormatError, InvalidInputError, UnknownNameError
from cas_manifest.queries.chosen_runs import MOST_RUNS, lasting_name
from cas_manifest.queries.open_runs import FAILED, FINISHED, LOST, RUNNING
from cas_manifest.queries.run_table import RunTable
from cas_manifest.queries.runs import list_runs
from cas_manifest.web.pages import Pager, query_of, render, store_of


def runs(request: Request) -> Response:
    store, query = store_of(request), query_of(request)
    pattern, sort = query.get("pattern", "").strip(), query.get("sort") or "age"
    typed = [text for text in dict.fromkeys(query.getlist("where")) if text.strip()]
    where = typed + [f"state={state}" for state in query.getlist("state") if state]
    reverse, problem = bool(query.get("reverse")), None
    try:
        table = list_runs(store, pattern or None, where, stored=request.app.state.runs)
    except FormatError:
        raise
    except (InvalidInputError, UnknownNameError) as error:  # The filters stay, to be corrected.
        table, problem = RunTable([], {}, store.layout.digest_length), str(error)
    try:
        table.sort(sort, reverse=reverse)
    except InvalidInputError as error:  # A new filter may leave no run that has this column.
        table.warnings.append(str(error))
        sort, reverse = "age", False
    page = Pager.of(request, len(table.rows))
    rows = {lasting_name(row.id, table.runs[row.id]): row for row in table.rows[page.rows]}
    options = [word for text in where for word in ("--where", text)]
    options += ["--sort", sort] * (sort != "age") + ["--reverse"] * reverse
    return render(
        request,
        "runs.html",
        400 if problem else 200,
        table=table,
        rows=rows,
        page=page,
        pattern=pattern,
        conditions=typed,
        states=(RUNNING, FINISHED, FAILED, LOST),
        sort=sort,
        problem=problem,
        options=options,
        most_runs=MOST_RUNS,
    )


ROUTES = [Route("/runs", runs)]
