"""Thinning and smoothing the curves that a chart draws."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_manifest.format.curves import Curve
from cas_manifest.provenance.tracking import LARGEST_STEP
from cas_manifest.queries.thinning import line_of, smoothed, thinned

STEPS = st.integers(-60, 60) | st.sampled_from([-LARGEST_STEP, LARGEST_STEP])
VALUES = st.floats() | st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 1.0])
POINTS = st.lists(st.tuples(STEPS, VALUES), min_size=12, max_size=60)


def line(points):
    steps, values = zip(*points, strict=True)
    return line_of(Curve(np.array(steps), np.zeros(len(steps), int), np.array(values, float)))


def pairs(drawn):
    return list(zip(drawn.steps.tolist(), drawn.values.tolist(), strict=True))


def stands_for(kept, value):
    """Whether the values `kept` make `value` visible, on a linear and on a log scale."""
    if not math.isfinite(value):
        return str(value) in map(str, kept)
    finite = [other for other in kept if math.isfinite(other) and (other > 0 or value <= 0)]
    return bool(finite) and min(finite) <= value <= max(finite)


@given(POINTS, st.integers(1, 5), st.integers(-70, 0) | st.just(-math.inf), st.integers(0, 70))
def test_every_spike_nan_and_infinity_shows_within_a_column_of_its_step(
    points, columns, first, last
):
    drawn = pairs(thinned(line(points), columns, first, last))

    assert set(map(str, drawn)) <= set(map(str, points))
    assert len(drawn) <= 6 * columns + 4
    inside = [(step, value) for step, value in points if first <= step <= last]
    steps = [step for step, _ in inside]
    for step, value in inside:
        width = (max(steps) - min(steps)) // columns
        assert stands_for([kept for at, kept in drawn if abs(at - step) <= width], value)


def test_a_narrow_range_has_all_its_points_and_their_neighbours():
    whole = line([(step, step % 7) for step in reversed(range(10_000))])

    assert thinned(whole, 50, 99.5, 180).steps.tolist() == list(range(99, 182))
    assert thinned(whole, 50).steps[[0, -1]].tolist() == [0, 9_999]
    assert thinned(whole, 50, 20_000, 30_000).steps.tolist() == [9_999]


@pytest.mark.parametrize("size", [1.0, 4e307])
def test_smoothing_is_a_weighted_mean_that_passes_over_what_is_not_finite(size):
    values = [4 * size, math.nan, size, math.inf, 4 * size]

    means = smoothed(line(enumerate(values)), 0.5).values / size

    assert means.tolist() == pytest.approx([4, math.nan, 2, math.inf, 5.5 / 1.75], nan_ok=True)
