"""A few runs side by side: finding them by name, and plotting a parameter against a metric."""

import hashlib
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cas_manifest.errors import CasError, InvalidInputError, StoreError, UnknownNameError
from cas_manifest.files.getting import find_run
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import spelled
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import shape_of
from cas_manifest.graph.reader import read_node
from cas_manifest.queries.open_runs import (
    FAILED,
    FINISHED,
    WAS_LOST,
    Unfinished,
    record_of,
    unfinished_run,
)
from cas_manifest.queries.run_table import RunRow, RunTable
from cas_manifest.queries.runs import list_runs, row_of
from cas_manifest.store.store import Store
from cas_manifest.support.parallel import map_parallel

MOST_RUNS = 100
_LASTING_NAME = re.compile(r"([0-9a-f]{32})~([0-9a-f]{12})")


class ChosenRun(NamedTuple):
    id: str
    state: str
    record: StoredRun
    unfinished: Unfinished | None = None

    @property
    def name(self) -> str:
        return lasting_name(self.id, self.unfinished or self.record)


def lasting_name(run_id: str, run: StoredRun | Unfinished) -> str:
    """Return a name by which `choose_runs` finds a run even after its end gives it a new id."""
    return f"{run_id}~{_start_mark(run)}" if isinstance(run, Unfinished) else run_id


def _start_mark(run: StoredRun | Unfinished) -> str:
    record = record_of(run)
    return hashlib.sha256(ascii((record.step, record.started)).encode()).hexdigest()[:12]


def choose_runs(store: Store, names: Sequence[str]) -> tuple[list[ChosenRun], dict[str, CasError]]:
    """Return each run that `names` mean, once, and the error of each name that means none.

    A name is that of a Run or of its output, the id of an unfinished run, or a `lasting_name`.
    """
    if len(names) > MOST_RUNS:
        raise InvalidInputError(f"At most {MOST_RUNS} runs can be compared, not {len(names):,}.")
    errors: dict[str, CasError] = {}

    def choose(name: str) -> ChosenRun | None:
        try:
            return _choose(store, name)
        except StoreError:  # That says nothing of this run.
            raise
        except CasError as error:
            errors[name] = error
            return None

    found = map_parallel(choose, names, store.objects.workers)
    return list({run.id: run for run in found if run}.values()), errors


def _choose(store: Store, name: str) -> ChosenRun:
    lasting = _LASTING_NAME.fullmatch(name)
    try:
        return _stored(store, name)
    except UnknownNameError as unknown:
        try:
            live = unfinished_run(store, lasting[1] if lasting else name, unknown)
        except UnknownNameError:
            if not lasting:
                raise
            return _stored(store, _id_after_ending(store, *lasting.groups()))
    return ChosenRun(live.segments.id, live.state, live.run, live)


def _stored(store: Store, name: str) -> ChosenRun:
    run_id, record = find_run(store, name)
    state = FAILED if shape_of(read_node(store, run_id).manifest).is_failed_run else FINISHED
    return ChosenRun(run_id, "checkpoint" if record.is_checkpoint else state, record)


def _id_after_ending(store: Store, open_id: str, mark: str) -> str:
    table = list_runs(store, None, ())
    ended = [row for row in table.rows if _start_mark(table.runs[row.id]) == mark]
    if not ended:
        raise UnknownNameError(f"The run {short(open_id)} has ended, and has no record here.")
    return min(ended, key=lambda row: row.error == WAS_LOST).id


def table_of(store: Store, runs: Sequence[ChosenRun]) -> RunTable:
    """Return the table of `runs`. To spare reading every tag, it has only those that they set."""

    def row(run: ChosenRun) -> RunRow:
        tags = []
        for tag in () if run.unfinished else run.record.given_tags:
            with suppress(CasError):  # The tag may have been deleted, or moved to anything.
                tags += [tag] if find_run(store, tag)[0] == run.id else []
        heard = run.unfinished.heard if run.unfinished else None
        return row_of(run.id, run.state, run.record, tags, heard)

    rows = map_parallel(row, runs, store.objects.workers)
    return RunTable(rows, {run.id: run.record for run in runs}, store.layout.digest_length)


class Scatter(NamedTuple):
    """A parameter against a metric, as {run id: (x, y)}.

    Unless all the parameter's values are numbers, each x is a position in `categories`.
    """

    points: dict[str, tuple[float, float]]
    categories: list[str]


def scatter(table: RunTable, param: str, metric: str) -> Scatter:
    """Plot the runs that have the column `param`, and a finite number in the column `metric`."""
    pairs = {
        run_id: (cells[param], float(cells[metric]))
        for run_id, cells in table.cells.items()
        if param in cells and is_number(cells.get(metric))
    }
    values = [x for x, _ in pairs.values()]
    if all(map(is_number, values)):
        return Scatter({run_id: (float(x), y) for run_id, (x, y) in pairs.items()}, [])
    values.sort(key=lambda x: (0, x) if is_number(x) else (1, spelled(x)))
    categories = list(dict.fromkeys(map(spelled, values)))
    points = {run_id: (float(categories.index(spelled(x))), y) for run_id, (x, y) in pairs.items()}
    return Scatter(points, categories)


def is_number(value: Any) -> bool:
    """Whether `value` has a place on an axis. A bool, a NaN and an infinity have none."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max
