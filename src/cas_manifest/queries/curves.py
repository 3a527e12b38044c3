"""Reading the curves of runs, whether they have ended or not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from cas_manifest.errors import InvalidInputError, UnknownNameError
from cas_manifest.files.getting import find_run
from cas_manifest.format.curves import UNKNOWN_TIME, joined
from cas_manifest.format.runs import StoredRun
from cas_manifest.graph.names import Name, matches
from cas_manifest.graph.noting import resolve_to_read
from cas_manifest.queries.curve_summaries import Curves, curves_of
from cas_manifest.queries.open_runs import Unfinished, curves_so_far, unfinished_run
from cas_manifest.queries.runs import list_runs
from cas_manifest.store.journal import note_other_use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import ids_of, readable_files
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public

if TYPE_CHECKING:
    import pandas as pd


@public
def curves(fs: HashFS, *names: Name) -> pd.DataFrame:
    """Return a row for each tracked point, with `run`, `name`, `step`, `time` and `value`.

    Each of `names` is a Run, an output of one, a pattern of tags such as `sweep/*`, or a step's
    name. A step's name selects all its runs, even unfinished ones. With no names, all runs are
    read. The `run` column holds the tag by which a run was found, or else its id.
    """
    import numpy as np
    import pandas as pd

    store = as_store(fs)
    runs = {label: found for name in names or [None] for label, found in _named(store, name)}
    labelled = [(run, name, curve) for run in runs for name, curve in runs[run].items()]
    lengths = [len(curve.steps) for *_, curve in labelled]
    steps, times, values = joined(curve for *_, curve in labelled)
    moments = pd.Series(times.astype("datetime64[ms]")).dt.tz_localize("UTC")
    return pd.DataFrame(
        {
            "run": np.array([run for run, _, _ in labelled], object).repeat(lengths),
            "name": np.array([name for _, name, _ in labelled], object).repeat(lengths),
            "step": steps,
            "time": moments.mask(times == UNKNOWN_TIME),
            "value": values,
        }
    )


def _named(store: Store, name: Name | None) -> list[tuple[str, Curves]]:
    """Return the label and the curves of each run that `name` means. None means all."""
    if name is None:
        return _listed(store, None)
    try:
        found = resolve_to_read(store, name)[0]
    except UnknownNameError as error:
        note_other_use("reads the curves of several runs")
        tagged = dict(_tagged_runs(store, str(name), ids_of(readable_files(store))))
        if runs := _read(store, tagged) or _listed(store, str(name)):
            return runs
        unknown = UnknownNameError(f"{error} No step or open run matches it either.")
        live = unfinished_run(store, name, unknown)
        return [(live.segments.id, live.curves())]
    run_id, run = find_run(store, found)
    return [(found.tag if found.tag and found.tag == name else run_id, curves_of(store, run))]


def _listed(store: Store, pattern: str | None) -> list[tuple[str, Curves]]:
    """Read the runs that `casm runs PATTERN` lists, oldest first."""
    rows = list_runs(store, pattern, (), reverse=True)
    return _read(store, {row.id: rows.runs[row.id] for row in rows.rows})


def _read(store: Store, runs: Mapping[str, StoredRun | Unfinished]) -> list[tuple[str, Curves]]:
    found = map_parallel(partial(curves_so_far, store), [*runs.values()], store.objects.workers)
    return [*zip(runs, found, strict=True)]


def _tagged_runs(
    store: Store, pattern: str, tags: Mapping[str, str]
) -> Iterator[tuple[str, StoredRun]]:
    """Yield each run once, under the first matching tag that names it or one of its outputs."""
    seen = set()
    for tag in sorted(tag for tag in tags if matches(tag, pattern)):
        try:
            run_id, run = find_run(store, tags[tag])
        except InvalidInputError:  # A pattern may also match data that no run made.
            continue
        if run_id not in seen:
            seen.add(run_id)
            yield tag, run
