"""Reading a run that is still running or was lost, and the console output of any run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cas_manifest.errors import InvalidInputError, NotFoundError
from cas_manifest.files.getting import find_run
from cas_manifest.format.curves import SEGMENTS, Curve, decode_curves
from cas_manifest.format.layout import is_hex, short
from cas_manifest.format.manifest import as_dict
from cas_manifest.format.runs import CONSOLE_EXTENSION, CONSOLE_SEGMENT, RECORD_SEGMENT, StoredRun
from cas_manifest.graph.names import MIN_PREFIX_LENGTH
from cas_manifest.queries.curve_summaries import Curves, curves_of, read_blob
from cas_manifest.store.segments import OpenRun, open_runs
from cas_manifest.store.store import Store
from cas_manifest.support.parallel import map_parallel

RUNNING, FINISHED, FAILED, LOST = "running", "finished", "failed", "lost"
WAS_LOST = "It was lost."
"""The error of a lost run that was stored as a failed one."""


class Unfinished(NamedTuple):
    """A run that is still running, or was lost because its process died.

    `segments` reads its progress files in the store, and `run` is the record that it last wrote.
    """

    segments: OpenRun
    run: StoredRun
    state: str

    @property
    def heard(self) -> datetime:
        return datetime.fromtimestamp(self.segments.heard, UTC)

    def curves(self) -> dict[str, Curve]:
        data = self.segments.read(SEGMENTS) or b""
        return decode_curves(data, f"the open run {short(self.segments.id)}")


def record_of(run: StoredRun | Unfinished) -> StoredRun:
    return run.run if isinstance(run, Unfinished) else run


def curves_so_far(store: Store, run: StoredRun | Unfinished) -> Curves:
    return run.curves() if isinstance(run, Unfinished) else curves_of(store, run)


def unfinished_runs(store: Store, prefix: str = "") -> Iterator[Unfinished]:
    """Yield the runs that are running or lost, and whose ids start with `prefix`."""

    def read(found: OpenRun) -> Unfinished | None:
        if (data := found.read(RECORD_SEGMENT)) is None:  # It has just ended.
            return None
        try:
            fields = as_dict(json.loads(data))
        except (ValueError, RecursionError):  # It was killed before it wrote its record.
            about = found.about()
            fields = {"step": about.get("step"), "times": {"started": about.get("started")}}
        return Unfinished(found, StoredRun(fields), LOST if found.is_lost(now) else RUNNING)

    if wanted := [found for found in open_runs(store) if found.id.startswith(prefix)]:
        now = store.objects.now()
        yield from filter(None, map_parallel(read, wanted, store.objects.workers))


def unfinished_run(store: Store, name: object, unknown: NotFoundError) -> Unfinished:
    """Return the unfinished run whose id starts with `name`.

    Raise the error `unknown` unless there is exactly one.
    """
    if isinstance(name, str) and is_hex(name) and len(name) >= MIN_PREFIX_LENGTH:
        with suppress(ValueError):
            [found] = unfinished_runs(store, name)
            return found
    raise unknown from None


def console_of(store: Store, name: str) -> str:
    """Return what the command of a run printed, or has printed so far."""
    try:
        run = find_run(store, name)[1]
    except NotFoundError as unknown:
        segments, run, _ = unfinished_run(store, name, unknown)
        if (data := segments.read(CONSOLE_SEGMENT)) is None:
            raise InvalidInputError(f"{name} has just ended. `casm runs` has its new id.") from None
    else:
        data = read_blob(store, run, run.console, "output", CONSOLE_EXTENSION)
    if not (data or run.is_command):
        raise InvalidInputError(f"Only `casm run` keeps output, and it did not run {run.step!r}.")
    return data.decode(errors="replace")
