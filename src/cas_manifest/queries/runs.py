"""The table of runs: running, finished, failed and lost, with what differs between them."""

from __future__ import annotations

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import as_dict, flattened, spelled
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import IMPORT, Shape
from cas_manifest.graph.index import Index
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import matches
from cas_manifest.graph.reader import cycle_collector_paused
from cas_manifest.graph.walker import names_by_id
from cas_manifest.queries.conditions import Filter, Where
from cas_manifest.queries.frames import frame_of
from cas_manifest.queries.open_runs import FAILED, FINISHED, WAS_LOST, Unfinished, unfinished_runs
from cas_manifest.store.journal import note_other_use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import ids_of, readable_files
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import TextTable, age, columns_of, counted, printable, some_of, spell

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["state", "step", "tags", "started", "seconds", "error"]
PARAMS, METRICS = "params", "metrics"
_LONGEST_CELL = 40
_QUOTED_KEY = re.compile(r'\[("(?:[^"\\]|\\.)*")\]')


class RunRow(NamedTuple):
    """One run. The fields are the keys of `casm runs --json`."""

    id: str
    state: str
    step: str
    tags: list[str]
    """The tags that now point at the run or at one of its outputs."""
    started: datetime | None
    seconds: float | None
    """How long the run took. For an unfinished run, this is up to its last sign of life."""
    error: str | None
    params: dict[str, Any]
    metrics: dict[str, Any]


class RunTable:
    """A sortable table of runs. `cells` maps each run's id to {column name: value}."""

    def __init__(
        self, rows: Sequence[RunRow], runs: dict[str, StoredRun | Unfinished], length: int
    ) -> None:
        self.rows, self.runs = list(rows), runs
        self.warnings: list[str] = []
        self._asked: set[str] = set()
        self._length = length
        self.cells = {row.id: row._asdict() for row in rows}
        for row in rows:
            self.cells[row.id].update(flattened(row.params, PARAMS, length))
            self.cells[row.id].update(flattened(row.metrics, METRICS, length))
        found = dict.fromkeys(chain.from_iterable(self.cells.values()))
        self._known = [column for column in found if column not in RunRow._fields]
        self._shown = self._differing() if len(rows) > 1 else self._chosen(self.cells)

    def _chosen(self, ids: Iterable[str]) -> set[str]:
        """Return the parameter columns that any of these runs set, as more than a default."""
        runs = (self.runs[key] for key in ids)
        params = ((run.run if isinstance(run, Unfinished) else run).chosen_params for run in runs)
        return {column for own in params for column, _ in flattened(own, PARAMS, self._length)}

    def _differing(self) -> set[str]:
        """Return the parameter columns that tell runs apart.

        These have several values, or are set by only some runs of one step.
        """
        params = {column for column in self._known if column.startswith(PARAMS)}
        alike, first, by_step = set(params), dict[str, str](), defaultdict[str, list[str]](list)
        for row in self.rows:
            by_step[row.step].append(row.id)
            for column in alike.intersection(cells := self.cells[row.id]):
                if first.setdefault(column, text := repr(cells[column])) != text:
                    alike.remove(column)
        differing = params - alike
        for ids in by_step.values():
            if lacking := {name for key in ids for name in alike.difference(self.cells[key])}:
                differing |= lacking & self._chosen(ids)
        return differing

    @property
    def columns(self) -> list[str]:
        """The fixed columns, the parameters that are shown, and all metrics."""
        return [*_COLUMNS, *self.params, *self.metrics]

    @property
    def params(self) -> list[str]:
        return [name for name in self._known if name.startswith(PARAMS) and name in self._shown]

    @property
    def other_params(self) -> list[str]:
        """The parameters that do not tell the runs apart."""
        return [name for name in self._known if name.startswith(PARAMS) and name not in self._shown]

    @property
    def metrics(self) -> list[str]:
        return [name for name in self._known if name.startswith(METRICS)]

    def column_named(self, name: str) -> str | None:
        """Return the full column name for `name`, such as `metrics.loss` for `loss`, or None.

        The table then shows that column, even if it would have been hidden.
        """
        names = (name, f"{METRICS}.{name}", f"{PARAMS}.{name}")
        known = {_dotted(column): column for column in self._known}
        known |= {column: column for column in (*_COLUMNS, *self._known)}
        if column := next((known[name] for name in names if name in known), None):
            self._shown.add(column)
            self._asked.add(column)
        return column

    def sort(self, by: str, *, reverse: bool) -> None:
        """Put the newest or highest first, or text from A to Z. Blanks and NaN come last."""
        if not (column := "started" if by == "age" else self.column_named(by)) and self.rows:
            names = some_of([label_of(name) for name in self._known[::-1]])
            raise InvalidInputError(
                f"No run listed has {by!r}. Sort by age, seconds, state, step, or a metric or "
                f"parameter{f': {names}' if names else ''}."
            )
        numbers, texts, blanks = [], [], []
        for row in self.rows:
            value = self.cells[row.id].get(column or "")
            value = value.timestamp() if isinstance(value, datetime) else value
            if value is None or value != value or value == []:
                blanks.append(row)
            elif isinstance(value, int | float):
                numbers.append((value, row))
            else:
                texts.append((spelled(value), row))
        numbers.sort(key=lambda item: item[0], reverse=not reverse)
        texts.sort(key=lambda item: item[0], reverse=reverse)
        self.rows = [row for _, row in (*numbers, *texts)] + blanks

    def exact(self) -> TextTable:
        """Return the table with unshortened values, for a spreadsheet."""
        columns = ["id", *self.columns]
        cells = (self.cells[row.id] | {"tags": ", ".join(row.tags)} for row in self.rows)
        return columns, [[own.get(column) for column in columns] for own in cells]

    def table(self, width: int | None = None) -> tuple[TextTable, list[str]]:
        """Return the table for the terminal, and the columns that were dropped to fit `width`.

        A column that would be empty is left out. One that was sorted or filtered by always stays.
        """
        values = self.columns[len(_COLUMNS) :]
        names = [label_of(column) for column in values]
        taken = ["id", "state", "step", "tags", "age", "took", "error"]
        everything = [name.lower() for name in (*taken, *names)]
        names = [
            name if everything.count(name.lower()) == 1 else _dotted(column)
            for name, column in zip(names, values, strict=True)
        ]
        rows = [
            [
                *(short(row.id), row.state, cell_text(row.step), cell_text(", ".join(row.tags))),
                age(row.started) if row.started else "",
                "" if row.seconds is None else timedelta(seconds=round(row.seconds)),
                *(cell_text(self.cells[row.id].get(column, "")) for column in values),
                cell_text(
                    (row.error or "").partition("\n")[0], _LONGEST_CELL * (1 if width else 2)
                ),
            ]
            for row in self.rows
        ]
        header = [*taken[:-1], *names, taken[-1]]
        used = [at for at in range(len(header)) if at < 3 or any(row[at] != "" for row in rows)]
        columns = list(zip(header, *rows, strict=True))
        widths = {
            at: 2 + max(columns_of(printable(str(cell))) for cell in columns[at]) for at in used
        }
        # Dropped first: the duration and the age, the error, and then values from the right.
        spare = [at for at, name in enumerate(values, len(taken) - 1) if name not in self._asked]
        spare += [len(header) - 1, header.index("age"), header.index("took")]
        while width and spare and sum(widths.values()) - 2 > width:
            widths.pop(spare.pop(), None)
        dropped = [header[at] for at in used if at not in widths]
        return (
            [header[at] for at in widths],
            [[row[at] for at in widths] for row in rows],
        ), dropped


def _dotted(column: str) -> str:
    """Write `metrics["eval/loss"]` as `metrics.eval/loss`."""
    return _QUOTED_KEY.sub(lambda key: f".{json.loads(key[1])}", column)


def label_of(column: str) -> str:
    """Write `metrics["eval/loss"]` as `eval/loss`."""
    return _dotted(column).partition(".")[2]


def cell_text(value: Any, length: int = _LONGEST_CELL) -> str:
    is_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    text = spell(value) if isinstance(value, float) else spelled(value)
    text = " ".join(value) if is_words and value else text
    # Commands and paths tend to differ at their ends.
    return text if len(text) <= length else f"{text[: length // 2]}...{text[3 - length // 2 :]}"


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
    tags = names_by_id(ids_of(readable_files(store, locks=False)))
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
    started, until = _time(run.started), heard or _time(run.finished)
    seconds = max((until - started).total_seconds(), 0.0) if started and until else None
    facts = started, seconds, run.error or None, run.all_params, run.metrics
    return RunRow(run_id, state, run.step, list(tags), *facts)


def _time(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text or "").astimezone(UTC)
    return None
