"""Runs as rows and columns: which parameters differ, sorting, and text for a terminal."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import flattened, spelled
from cas_manifest.format.runs import StoredRun
from cas_manifest.queries.open_runs import Unfinished, record_of
from cas_manifest.support.text import TextTable, age, columns_of, printable, some_of, spell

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
        params = (record_of(self.runs[key]).chosen_params for key in ids)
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
