"""Printing for commands. Control codes in users' text are escaped, so terminals ignore them."""

import json
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TextIO, TypeVar

import typer

from cas_manifest.errors import InvalidInputError
from cas_manifest.support.text import columns_of, finite, format_bytes, printable

if TYPE_CHECKING:
    import rich.progress

    from cas_manifest.support.progress import Progress, ProgressCallback

_SECONDS_BEFORE_A_BAR = 0.3
_IS_NOT_READ_AS_TEXT = re.compile(r"\s*[=+@-]|[\t\r]|[\d.][\d\s.,:/%+-]*([eE][+-]?\d+)?$").match
_P = ParamSpec("_P")
_T = TypeVar("_T")


def say(*lines: str) -> None:
    """Print lines of the result to standard output."""
    for line in lines:
        print(printable(line))


def warn(line: str) -> None:
    """Print a line that is not part of the result to standard error."""
    try:
        print(printable(line), file=sys.stderr)
    except OSError:  # The terminal has closed, so only the exit code can report anything.
        discard(sys.stderr)


def fail(reason: str, exit_code: int = 1) -> NoReturn:
    warn(f"Error: {reason}")
    raise typer.Exit(exit_code)


def exit_on_errors(errors: Collection[object]) -> None:
    """If there are any `errors`, print them all and exit with 1."""
    for error in errors:
        warn(f"Error: {error}")
    if errors:
        raise typer.Exit(1)


@contextmanager
def saying_warnings() -> Iterator[None]:
    """Print each of the library's warnings once, as a plain line."""
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *details, **more: warn(str(message))
        yield


def discard(stream: TextIO | None) -> None:
    """Drop all further output to `stream`, which Python flushes once more as it exits."""
    if stream:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_bytes(chunks: Iterable[bytes | memoryview]) -> None:
    """Write chunks of bytes to standard output.

    The last chunk waits until `chunks` ends, so data that fails its hash check is never complete.
    """
    held: bytes | memoryview = b""
    for chunk in chunks:
        sys.stdout.buffer.write(held)
        held = chunk
    sys.stdout.buffer.write(held)


def say_json(result: object) -> None:
    """Print strict JSON: sets are sorted, and `NaN` and `Infinity` become strings."""
    print(json.dumps(finite(_plain(result)), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """Turn reports, named tuples, sets and times into values that JSON can hold."""
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if hasattr(value, "__dataclass_fields__"):
        return _plain({name: getattr(value, name) for name in value.__dataclass_fields__})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(value)
    return list(map(_plain, value)) if isinstance(value, Iterable) else value.isoformat()


def say_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    right: Collection[str] = (),
    empty: str = "",
) -> None:
    """Print a table with upper-case headings. The columns named in `right` are right-aligned.

    If there are no rows, and `empty` is given, that sentence is printed instead.
    """
    header = [name.upper() if name.isalpha() else name for name in header]
    table = [header, *(list(map(_cell_text, row)) for row in rows)]
    if empty and len(table) == 1:
        say(empty)
        return
    widths = [max(map(columns_of, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for name, cell, width in zip(header, row, widths, strict=True):
            padding = " " * (width - columns_of(cell))
            cells.append(padding + cell if name in right else cell + padding)
        say("  ".join(cells).rstrip())


def _cell_text(cell: object) -> str:
    return (
        cell.isoformat(timespec="seconds") if isinstance(cell, datetime) else printable(str(cell))
    )


def terminal_width() -> int | None:
    """Return the columns of the terminal that shows the result. None if no terminal does."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def say_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print CSV. Text that a spreadsheet would take for a formula or a number starts with `'`."""
    import csv

    def cell(value: object) -> object:
        if value is None or type(value) in (int, float):
            return value
        if isinstance(value, datetime):
            return value.isoformat()
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = printable(text) if sys.stdout.isatty() else text
        return f"'{text}" if _IS_NOT_READ_AS_TEXT(text) else text

    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(cell, row) for row in (header, *rows))


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def confirm(question: str) -> None:
    """Ask on the terminal, and end the command unless the user says yes."""
    if not can_ask():
        raise InvalidInputError("There is no terminal to ask on. Pass --yes to go ahead.")
    sys.stdout.flush()
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        warn("Nothing was changed.")
        raise typer.Exit(1)


@cache
def report_waiting() -> None:
    """Print the warnings that the library logs, such as which lock it is waiting for."""
    import logging

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warn(record.getMessage())

    logging.getLogger("cas_manifest").addHandler(Notes(logging.WARNING))


def with_progress(work: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `work`, passing a progress bar's callback as its `progress` argument."""
    with progress_bar() as progress:
        kwargs["progress"] = progress
        return work(*args, **kwargs)


@contextmanager
def progress_bar() -> Iterator["ProgressCallback | None"]:
    """Yield a callback that draws a bar if the work is slow, or None if there is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with ExitStack() as shown:
        started = time.monotonic()
        the_bar = cache(lambda: shown.enter_context(_new_bar()))

        def update(state: "Progress") -> None:
            if time.monotonic() - started < _SECONDS_BEFORE_A_BAR:
                return
            spell = format_bytes if state.unit == "bytes" else "{:,}".format
            amount = " of ".join(spell(n) for n in (state.done, state.total) if n is not None)
            [task] = the_bar().tasks
            task.total = state.total  # `update` would take None to mean "unchanged".
            the_bar().update(task.id, description=state.stage, completed=state.done, amount=amount)

        yield update


def _new_bar() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), "{task.fields[amount]}", TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", amount="")
    return bar
