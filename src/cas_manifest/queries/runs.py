"""Finding a store's runs: running, finished, failed and lost."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.manifest import as_dict
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import IMPORT, Shape
from cas_manifest.graph.index import Index
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import matches
from cas_manifest.graph.walker import tags_by_id
from cas_manifest.queries.conditions import Filter, Where
from cas_manifest.queries.frames import frame_of
from cas_manifest.queries.open_runs import FAILED, FINISHED, WAS_LOST, Unfinished, unfinished_runs
from cas_manifest.queries.run_table import RunRow, RunTable
from cas_manifest.queries.summaries import time_of
from cas_manifest.store.journal import note_other_use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import counted

if TYPE_CHECKING:
    import pandas as pd


class StoredRuns:
    """Reads the runs that have ended. Objects never change, so it parses each only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[str, tuple[RunRow, StoredRun]] = {}
        self._latest: dict[str, str | None] = {}
        self._read_from: object = None

    def read(self, index: Index, tags: dict[str, list[str]]) -> list[tuple[RunRow, StoredRun]]:
        titles = {object_id: title for object_id, title, _ in index.objects()}
        with self._lock:
            if self._read_from != (titles, tags):
                self._found = {
                    run_id: self._one(index, run_id, titles, tags)
                    for run_id, title in titles.items()
                    if Shape(title).is_run and not index.is_opaque(run_id, tags)
                }
                imports = (key for key in tags if titles.get(key) == IMPORT)
                self._latest = _latest_imports(index, imports)
                self._read_from = titles, tags
            # A run that changed in another tool is imported anew, and its earlier Run waits for gc.
            return [
                (row, run)
                for row, run in self._found.values()
                if not run.is_checkpoint
                if row.tags or self._latest.get(run.imported_origin or "", row.id) == row.id
            ]

    def _one(
        self, index: Index, run_id: str, titles: dict[str, str | None], tags: dict[str, list[str]]
    ) -> tuple[RunRow, StoredRun]:
        tagged = (parent for parent, _ in index.referrers(run_id) if parent in tags)
        own = (key for key in tagged if Shape(titles[key]).is_output)
        names = sorted(name for key in (run_id, *own) for name in tags.get(key, ()))
        if run_id in self._found:
            row, run = self._found[run_id]
            return row._replace(tags=names), run
        shape = Shape(titles[run_id], index.fields(run_id))
        run = shape.as_run
        return row_of(run_id, FAILED if shape.is_failed_run else FINISHED, run, names), run


@public
def runs(
    fs: HashFS,
    pattern: str | None = None,
    where: Where = (),
    *,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Return a row for each run that is running, finished, failed or lost, newest first.

    The index is the id. The columns are `state`, `step`, `tags`, `started`, `seconds`, `error`, the
    parameters that differ, such as `params.lr`, and the metrics. `pattern` matches a step or a tag.
    `where` is as in `find`, and also knows the first six columns.
    """
    import pandas as pd

    table = list_runs(as_store(fs), pattern, where, progress=progress)
    frame = frame_of({row.id: table.cells[row.id] for row in table.rows}, table.columns)
    return frame.assign(started=pd.to_datetime(frame["started"], utc=True))


@cycle_collector_paused()
def list_runs(
    store: Store,
    pattern: str | None,
    where: Where,
    sort: str = "age",
    *,
    reverse: bool = False,
    progress: ProgressCallback | None = None,
    stored: StoredRuns | None = None,
) -> RunTable:
    """Return the table of runs. Whoever asks again and again passes the same `stored`."""
    if not isinstance(pattern, str | None):
        raise InvalidInputError(f"A pattern is text such as 'sweep/*', not {pattern!r:.80}.")
    note_other_use("lists the runs of a store")
    wanted, rows = Filter(store, where), []
    found: dict[str, StoredRun | Unfinished] = {}
    # Open runs come first. One that ends meanwhile is then found among the stored ones.
    unfinished = {live.segments.id: live for live in unfinished_runs(store)}
    tags = tags_by_id(store)
    with open_index(store, tags, progress) as index:
        every = (stored or StoredRuns()).read(index, tags)
        # A run that was tagged as lost, and has since gone on, has not ended.
        ended = {(row.step, run.started) for row, run in every if row.error != WAS_LOST}
        every += [
            (row_of(key, live.state, live.run, [], live.heard), live.run)
            for key, live in unfinished.items()
            if (live.run.step, live.run.started) not in ended
        ]
        for row, run in every:
            if pattern is not None:
                names = (row.step, *row.tags, *run.given_tags, *run.unset_tags)
                if not any(matches(name, pattern) for name in names):
                    continue
            if wanted.paths:
                started = {"started": run.started, "error": row.error or ""}
                fields = run.fields | row._asdict() | started
                if wanted.values_if_met(index, row.id, fields) is None:
                    continue
            rows.append(row)
            found[row.id] = unfinished.get(row.id, run)
    table = RunTable(sorted(rows, key=lambda row: row.id), found, store.layout.digest_length)
    if every and (warning := wanted.note_unseen_fields("No run")):
        table.warnings.append(warning)
    if damaged := index.unreadable:
        count = counted(len(damaged), "object")
        table.warnings.append(
            f"Runs may be missing: {count} cannot be read. {damaged[min(damaged)]}"
        )
    for path in wanted.paths:
        table.column_named(path)
    table.sort("age", reverse=False)
    if (sort, reverse) != ("age", False):
        table.sort(sort, reverse=reverse)
    return table


def _latest_imports(index: Index, ids: Iterable[str]) -> dict[str, str | None]:
    """Return {origin: the id of its newest Run} from the records of imports with these `ids`."""
    return {
        origin: as_dict(as_dict(record).get("run")).get("hash_str")
        for key in ids
        for origin, record in as_dict(index.fields(key).get("records")).items()
    }


def row_of(
    run_id: str, state: str, run: StoredRun, tags: Iterable[str], heard: datetime | None = None
) -> RunRow:
    """Return a run's row. `heard` is when an unfinished run last wrote."""
    started, until = time_of(run.started), heard or time_of(run.finished)
    seconds = max((until - started).total_seconds(), 0.0) if started and until else None
    facts = started, seconds, run.error or None, run.all_params, run.metrics
    return RunRow(run_id, state, run.step, list(tags), *facts)
