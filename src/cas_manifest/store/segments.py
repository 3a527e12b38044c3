"""Segments: files in which a run saves its progress while it is still running.

They remain if the process is killed. Their keys are `.cas/runs/ID.NAME`. They are not objects, and
they protect no object from gc. The names are:

- `alive`: JSON with the run's `step`, the time it `started`, and its `process` and `machine`.
- `curves-NUMBER`: its curves so far, when joined in order.
- `record`: JSON with the fields that it would have as a `cas.FailedRun`.
- `console`: what it has printed.
- `source`: zlib-compressed JSON that maps each file of its code to its bytes as Latin-1, whether it
  is executable, and whether it is a link.
- `ended`: written by a run that has ended and has no right to delete its segments.
"""

import hashlib
import json
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.errors import CasError
from cas_manifest.format.manifest import as_dict
from cas_manifest.store.base import BaseStore
from cas_manifest.store.guards.pins import SILENCE_BEFORE_DROPPING
from cas_manifest.store.journal import unnoted
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.waiting import log

RUNS = ".cas/runs/"
FIRST_FLUSH_SECONDS = 1.0
FLUSH_SECONDS = 5.0
HEARTBEAT_SECONDS = 30.0
"""An open run writes at least this often, as long as it can reach the store."""
SILENCE_BEFORE_LOST = 4 * HEARTBEAT_SECONDS
_ALIVE, _ENDED = "alive", "ended"

Segment = bytes | Callable[[], bytes]
"""A segment's bytes, or a function that returns them.

Use a function only for bytes that never change: once they are written, it is not called again.
"""
SegmentSource = Callable[[], Iterable[tuple[str, Segment]]]
"""A function that returns (name, current content) pairs. It runs on the writer's thread."""


class SegmentWriter:
    """Saves a run's progress files (segments) every few seconds, on a background thread.

    A run that ends sooner makes no request. A write that fails is tried again in the next round.
    """

    def __init__(self, store: BaseStore, about: Mapping[str, Any]) -> None:
        """`about` is a small JSON object that tells readers which run this is."""
        self.id = uuid.uuid4().hex
        self._store = store
        self._about = about
        self._sources: list[SegmentSource] = []
        self._written: dict[str, object] = {}
        """A fingerprint of what was last written to each segment. None if that is uncertain."""
        self._heard = 0.0
        self._is_failing = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def add_source(self, source: SegmentSource) -> None:
        self._sources.append(source)
        if len(self._sources) == 1:
            threading.Thread(target=self._keep_flushing, name="casm-segments", daemon=True).start()

    @unnoted()
    def flush(self) -> None:
        """Write the changed segments now. A failure is logged once, and never raised."""
        with self._lock:
            try:
                self._write_changes()
                self._is_failing = False
            except Exception as error:  # The thread must live on, or the run would look lost.
                if not self._is_failing:
                    log.warning("The run goes on, and will store its progress later. %s", error)
                self._is_failing = True

    def close(self, *, keep: bool = False) -> None:
        """Stop writing, and delete the segments. Pass `keep` if they are the run's only record."""
        if self._pid != os.getpid() or self._closed.is_set():
            return
        self._closed.set()
        with self._lock:  # A write that is under way would bring a deleted segment back.
            if self._written and not keep:
                with suppress(CasError):
                    _end(self._store.backend, self.id, self._written)

    def _keep_flushing(self) -> None:
        pause = min(FIRST_FLUSH_SECONDS, FLUSH_SECONDS)
        while not self._closed.wait(pause):
            self.flush()
            pause = FLUSH_SECONDS

    def _write_changes(self) -> None:
        silence = time.time() - self._heard
        if silence > SILENCE_BEFORE_LOST / 2:  # The segments of a lost run may have been deleted.
            self._written = dict.fromkeys(self._written)
        if silence > HEARTBEAT_SECONDS and not self._closed.is_set():
            about = {**self._about, "machine": _machine(), "process": self._pid}
            self._write(_ALIVE, json.dumps(about).encode(), None)
        for name, segment in (found for source in self._sources for found in source()):
            if self._closed.is_set():
                return
            mark = segment if callable(segment) else hashlib.sha256(segment).digest()
            if self._written.get(name) != mark:
                self._write(name, segment() if callable(segment) else segment, mark)

    def _write(self, name: str, data: bytes, mark: object) -> None:
        self._written[name] = None
        self._store.backend.write(f"{RUNS}{self.id}.{name}", [data], len(data))
        self._written[name], self._heard = mark, time.time()


def _end(backend: Backend, run_id: str, names: Iterable[str]) -> None:
    """Delete a run's segments. Without the permission to, mark them for gc."""
    try:
        backend.delete([f"{RUNS}{run_id}.{name}" for name in names])
    except CasError:
        backend.write(f"{RUNS}{run_id}.{_ENDED}", [b"\n"], 1)


class OpenRun(NamedTuple):
    """A run that has not recorded its end, with its progress files (segments).

    It is either still running, or lost: its process died or stopped writing.
    """

    id: str
    segments: dict[str, KeyEntry]
    backend: Backend

    @property
    def heard(self) -> float:
        """When the run last wrote, by the store's clock."""
        return max(entry.modified for entry in self.segments.values())

    def end(self) -> None:
        _end(self.backend, self.id, self.segments)

    def about(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            return as_dict(json.loads(self.read(_ALIVE) or b"{}"))
        return {}

    def is_lost(self, now: float) -> bool:
        """Whether the run seems dead: it has not written for a while, or its process is gone."""
        if now - self.heard > SILENCE_BEFORE_LOST:
            return True
        about = self.about()
        with suppress(KeyError, TypeError, OverflowError, PermissionError):
            try:
                if about["machine"] and about["machine"] == _machine() and about["process"] > 0:
                    os.kill(about["process"], 0)  # This sends nothing, and only checks the id.
            except ProcessLookupError:
                return True
        return False

    def read(self, prefix: str) -> bytes | None:
        """Return the joined bytes of the segments whose names start with `prefix`, in name order.

        Return None if one has been deleted, as happens when the run ends.
        """
        keys = [
            self.segments[name].key for name in sorted(self.segments) if name.startswith(prefix)
        ]
        found = map_parallel(self.backend.read, keys, self.backend.workers)
        return None if None in found else b"".join(content.data for content in found if content)


def _machine() -> str | None:
    """Return an id for this boot and container, within which process ids are comparable.

    Return None if the system does not provide one.
    """
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def open_runs(store: BaseStore) -> list[OpenRun]:
    """List the runs that have segments and have not ended, with one listing."""
    return [run for run in _list_runs(store) if _ENDED not in run.segments]


def drop_segments(store: BaseStore, now: float = 0, cutoff: float = 0) -> None:
    """Delete the progress files (segments) of runs that have ended or been abandoned.

    A run counts as abandoned if its last write was over a day ago, and before `cutoff`. With the
    defaults, none does.
    """
    limit = min(cutoff, now - SILENCE_BEFORE_DROPPING)
    runs = [run for run in _list_runs(store) if _ENDED in run.segments or run.heard <= limit]
    keys = [entry.key for run in runs for entry in run.segments.values()]
    # The closing marks go last, or a kill in between would make an ended run look lost.
    store.backend.delete([key for key in keys if not key.endswith(_ENDED)])
    store.backend.delete([key for key in keys if key.endswith(_ENDED)])


def _list_runs(store: BaseStore) -> list[OpenRun]:
    runs: defaultdict[str, dict[str, KeyEntry]] = defaultdict(dict)
    for entry in store.backend.list(RUNS):
        run_id, _, name = entry.key.removeprefix(RUNS).partition(".")
        if run_id and name:
            runs[run_id][name] = entry
    return [OpenRun(run_id, runs[run_id], store.backend) for run_id in sorted(runs)]
