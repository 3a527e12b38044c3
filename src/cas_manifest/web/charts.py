"""The JSON that the comparison's charts are drawn from."""

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.queries.chosen_runs import ChosenRun, is_number, scatter
from cas_manifest.queries.curve_summaries import Curves
from cas_manifest.queries.open_runs import curves_so_far
from cas_manifest.queries.run_table import RunTable, cell_text, label_of
from cas_manifest.queries.thinning import Line, line_of, smoothed, thinned
from cas_manifest.store.store import Store
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.text import printable
from cas_manifest.web.pages import describe_error

_CHARTS_AT_FIRST = 12
# Each line gets fewer columns when there are many, so that the page stays quick.
_MOST_COLUMNS, _FEWEST_COLUMNS, _COLUMNS_IN_A_PAGE = 600, 100, 30_000


def plotly_script() -> Traversable:
    return files("plotly") / "package_data" / "plotly.min.js"


@cache
def map_style_ids() -> list[str]:
    """Return the ids of the style sheets for maps, which Plotly adds unless they are taken.

    The page's policy would block such a sheet, and put an error in the browser's console.
    """
    found = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', plotly_script().read_bytes())
    return [name.decode() for name in found]


class CurveOptions(NamedTuple):
    search: str
    smoothing: float
    first: float
    last: float
    charts: int

    @classmethod
    def of(cls, query: QueryParams) -> "CurveOptions":
        smoothing = _number(query, "smooth", 0)
        first, last = _number(query, "from", -math.inf), _number(query, "to", math.inf)
        if not 0 <= smoothing < 1:
            raise InvalidInputError(f"Smoothing is at least 0 and below 1, not {smoothing:g}.")
        if first >= last:
            raise InvalidInputError("The first step must be lower than the last.")
        charts = max(int(_number(query, "charts", _CHARTS_AT_FIRST)), 1)
        return cls(query.get("curve", ""), smoothing, first, last, charts)


def _number(query: QueryParams, name: str, default: float) -> float:
    if not (text := query.get(name)):
        return default
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise InvalidInputError(f"`{name}` must be a number, not {text!r:.40}.")


def curves(store: Store, runs: Sequence[ChosenRun], options: CurveOptions) -> dict[str, Any]:
    """Return a chart for each name of a curve, with a line for each run that has it."""
    problems = {}

    def read(run: ChosenRun) -> Curves:
        try:
            return curves_so_far(store, run.unfinished or run.record)
        except CasError as error:
            _, heading, message = describe_error(error)
            problems[run.id] = f"The curves of {short(run.id)} are not shown. {heading}. {message}"
            return {}

    found = map_parallel(read, runs, store.objects.workers)
    every = dict.fromkeys(name for own in found for name in own)
    matching = [name for name in every if options.search.casefold() in name.casefold()]
    names = matching[: options.charts]
    columns = _COLUMNS_IN_A_PAGE // max(len(names) * len(runs), 1)
    columns = max(min(columns, _MOST_COLUMNS), _FEWEST_COLUMNS)

    def drawn(line: Line) -> dict[str, Any]:
        steps, values = thinned(line, columns, options.first, options.last)
        # JSON has no NaN and no infinity, so they go as text.
        numbers = [value if math.isfinite(value) else str(value) for value in values.tolist()]
        return {"steps": steps.tolist(), "values": numbers}

    def chart(name: str) -> dict[str, Any]:
        lines = {at: line_of(own[name]) for at, own in enumerate(found) if name in own}
        return {
            "name": printable(name),
            "points": sum(len(line.steps) for line in lines.values()),
            "lines": [
                {
                    "run": at,
                    "raw": drawn(line),
                    "smooth": options.smoothing and drawn(smoothed(line, options.smoothing)),
                }
                for at, line in lines.items()
            ],
        }

    return {
        "charts": [chart(name) for name in names],
        "matching": len(matching),
        "total": len(every),
        "problems": [printable(problems[run.id]) for run in runs if run.id in problems],
    }


class Axes(NamedTuple):
    """The chosen parameter and metric, and the metrics that could be chosen."""

    x: str
    y: str
    metrics: list[str]


def axes_of(table: RunTable, query: QueryParams) -> Axes | None:
    """Return None unless a parameter differs and a metric is a number."""
    cells = table.cells.values()
    metrics = [name for name in table.metrics if any(is_number(own.get(name)) for own in cells)]
    if len(table.rows) < 2 or not (table.params and metrics):
        return None
    x, y = query.get("x", ""), query.get("y", "")
    return Axes(
        x if x in table.params else table.params[0], y if y in metrics else metrics[0], metrics
    )


def points(table: RunTable, query: QueryParams) -> dict[str, Any]:
    """Return the chart of a parameter against a metric, if there is one to draw."""
    if not (axes := axes_of(table, query)):
        return {}
    found, categories = scatter(table, axes.x, axes.y)
    return {
        "scatter": {
            "x": printable(label_of(axes.x)),
            "y": printable(label_of(axes.y)),
            "categories": [printable(cell_text(category)) for category in categories],
            "points": [found.get(row.id) for row in table.rows],
        }
    }
