"""Choosing the backends and the cases with which a test runs."""

import pytest

on_released_stores = pytest.mark.parametrize(
    "store", ["local", "s3", "packed", "packed-s3"], indirect=True
)
"""For tests that run an earlier release, which cannot open a store on Azure."""


def first_then(first, *further):
    """Parameters of which the quick run has only the first, unless a test is marked `also_on`."""
    marked = (pytest.param(kind, marks=pytest.mark.further_backend(kind)) for kind in further)
    return [first, *marked]


def mark_repeats_slow(items):
    for item in items:
        kinds = {mark.args[0] for mark in item.iter_markers("further_backend")}
        if kinds - {kind for mark in item.iter_markers("also_on") for kind in mark.args}:
            item.add_marker(pytest.mark.slow)


def slow(*values):
    """Parameters that the quick run leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
