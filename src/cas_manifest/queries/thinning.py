"""Reducing a long curve to the few points that a chart has room for, and smoothing it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from cas_manifest.format.curves import Curve

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Line(NamedTuple):
    """Points in the order of their steps."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


def line_of(curve: Curve) -> Line:
    order = curve.steps.argsort(kind="stable")
    return Line(curve.steps[order], curve.values[order])


def smoothed(line: Line, weight: float) -> Line:
    """Return the moving average in which each point counts `weight` times as much as the next.

    A NaN or an infinity stays as it is, and does not enter the average.
    """
    import numpy as np
    import pandas as pd

    is_finite, values = np.isfinite(line.values), line.values.copy()
    # A sum of huge values would overflow. Scaling by a power of two changes no digit.
    scale = 2.0**64 if np.abs(values[is_finite]).max(initial=0) > 1e200 else 1.0
    means = pd.Series(values[is_finite] / scale).ewm(alpha=1 - weight).mean()
    values[is_finite] = means.to_numpy() * scale
    return Line(line.steps, values)


def thinned(line: Line, columns: int, first: float = -math.inf, last: float = math.inf) -> Line:
    """Return the points that draw the steps from `first` to `last` on a chart `columns` wide.

    Each column keeps its highest and its lowest point, so no spike is lost. It also keeps its
    lowest positive point, for a log scale, and one NaN and one infinity of each sign. The points
    just outside the range are kept too, so that the line runs to the chart's edges.
    """
    import numpy as np

    start, end = line.steps.searchsorted(first), line.steps.searchsorted(last, "right")
    kept = np.zeros(len(line.steps), bool)
    kept[max(start - 1, 0) : end + 1] = True
    steps, values, inside = line.steps[start:end], line.values[start:end], kept[start:end]
    if len(steps) > 2 * columns:
        inside[1:-1] = False
        width = int(steps[-1] - steps[0]) // columns + 1
        column = (steps - steps[0]) // width
        starts = np.flatnonzero(np.diff(column, prepend=-1))
        lengths = np.diff(starts, append=len(steps))
        finite = np.where(np.isfinite(values), values, np.nan)
        lowest = (finite, -finite, np.where(finite > 0, finite, np.nan))
        for wanted in (
            *(side == np.fmin.reduceat(side, starts).repeat(lengths) for side in lowest),
            *(test(values) for test in (np.isnan, np.isposinf, np.isneginf)),
        ):
            found = np.flatnonzero(wanted)
            inside[found[np.diff(column[found], prepend=-1) > 0]] = True
    return Line(line.steps[kept], line.values[kept])
