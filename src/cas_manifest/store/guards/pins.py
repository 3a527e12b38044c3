"""Pins: marker files in the store that list the objects that gc must not delete.

A pin is a family of keys under `.cas/pins/`: `<name>.<n>` for each batch of ids, `<name>.alive`
for a sign of life, and `<name>.closed` once the work has ended. A listing alone therefore shows
which pins are open and how old they are.
"""

import itertools
import json
import math
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Set

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.errors import CasError, FormatError, MissingObjectError, UnreachableError
from cas_manifest.store.objects import Objects
from cas_manifest.support.disk import NO_ROOM
from cas_manifest.support.ids import IdSet, IdTable
from cas_manifest.support.parallel import batched, map_by_size

PINS = ".cas/pins/"
PACK_SUFFIX, TAG_SUFFIX = ".pack", ".tag"
"""Suffixes that mark an entry in a pin as a pack or a tag. Those get no grace period."""
_NAMES_ITS_TAGS = "-2"
"""Ends a pin's name if its writer pins each tag that it changes. Release 1.0 pinned none."""
_FOLDED = ".0"
"""The key suffix of a file into which gc has merged the pins of several finished writers."""
_TIME = "@"
"""In a merged pin file, the prefix of a timestamp: when the ids after it were last used."""
SILENCE_BEFORE_DROPPING = 24 * 3600.0
SILENCE_BEFORE_STARTING_AGAIN = 12 * 3600.0
REFRESH_SECONDS = 600.0
_IDS_PER_BATCH = 50_000
_GROWTH_WHEN_PARSED = 4


class Pin:
    """Marker files that protect one writer's ids from gc. A thread refreshes them until `close`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._name = f"{PINS}{uuid.uuid4().hex}{_NAMES_ITS_TAGS}"
        self._pid = os.getpid()
        self._used = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._heard = 0.0
        self._lapsed = False

    def add(self, ids: Collection[str]) -> None:
        for batch in batched(ids, _IDS_PER_BATCH):
            with self._lock:
                if not self._used:
                    self._heard, self._used = time.time(), True
                    threading.Thread(target=self._keep_alive, daemon=True).start()
            # The number is random, or a forked child would overwrite its parent's batch.
            self._write(str(uuid.uuid4().int >> 64), json.dumps(batch).encode())

    def add_ended(self, times: Mapping[str, float]) -> None:
        """Write this pin as already finished, with the time at which each id was last used.

        gc uses this to merge many pins into one. Each id's grace period counts from its time.
        """
        self._write("closed", b"\n")
        for number, batch in enumerate(batched(times, _IDS_PER_BATCH)):
            groups = itertools.groupby(sorted(batch, key=times.__getitem__), times.__getitem__)
            words = [word for ended, ids in groups for word in (f"{_TIME}{ended}", *ids)]
            self._write(f"{number}{_FOLDED}", json.dumps(words).encode())

    def rehearse(self) -> None:
        """Raise unless we have permission to write pins. The test leaves an empty, finished pin."""
        self._write("closed", b"\n")

    @property
    def lapsed(self) -> bool:
        """Whether the pin ever went unrefreshed for so long that gc may have dropped it."""
        # The wall clock, because the monotonic one stops while a laptop sleeps.
        if self._used and time.time() - self._heard > SILENCE_BEFORE_STARTING_AGAIN:
            self._lapsed = True
        return self._lapsed

    def close(self, *, settled: bool = True) -> None:
        """Stop refreshing the pin, and mark it as finished.

        Pass `settled=False` if a failed write may still reach the store. The pin then stays open.
        """
        self._closed.set()
        if self._used and settled and self._pid == os.getpid():
            self._signal("closed")

    def _signal(self, part: str) -> None:
        """Write the pin's `alive` or `closed` file. Ignore failure, since no work depends on it."""
        # Try twice: no lock is held, so gc in a folder may delete the temporary file.
        mark = b"\n"  # After an empty put to MinIO, an older boto3 can hang.
        for _ in range(2):
            try:
                return self._write(part, mark)
            except UnreachableError:
                break
            except CasError as error:
                # An empty file fits on a full disk. A pin left open would keep it full for a day.
                if getattr(error, "errno", None) in NO_ROOM:
                    mark = b""
        return None

    def _write(self, part: str, data: bytes) -> None:
        started = time.time()
        self._backend.write(f"{self._name}.{part}", [data], len(data))
        if not self.lapsed:
            self._heard = max(self._heard, started)

    def _keep_alive(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            self._signal("alive")


def stalled_writer_error(object_id: str, where: str) -> MissingObjectError:
    """Return the error for an object that gc deleted while its writer was stalled for hours."""
    return MissingObjectError(
        f"Object {object_id} was collected from {where} "
        "while this process was silent for over twelve hours. Run it again."
    )


class PinReader:
    """Reads pins (writers' markers that protect objects from gc), and removes expired ones."""

    def __init__(self, objects: Objects) -> None:
        self._backend = objects.backend
        self._done: set[str] = set()
        self._expired: list[str] = []
        self._cutoff = -math.inf
        self.ids = IdSet()
        self.in_use = IdSet()
        """The pinned ids whose writers have not finished."""
        self.relied_on: set[str] = set()
        """The packs and tags pinned by writers that had not finished when `expire` ran."""
        self.any_tag = False
        """Whether release 1.0 is writing. It may change any tag without pinning that tag."""
        self._ended: dict[str, float] = {}
        self._times = IdTable[float]()
        self._lock = threading.Lock()

    def expire(self, now: float, cutoff: float) -> None:
        """Mark old pins as expired, so that `read` skips them and `drop_expired` deletes them.

        A pin expires if it was last written before `cutoff`. If its writer has not finished, it
        must also be a day old.
        """
        self._cutoff = cutoff
        for entries in self._families():
            limit = cutoff if _is_closed(entries) else min(cutoff, now - SILENCE_BEFORE_DROPPING)
            if (heard := max(entry.modified for entry in entries)) <= limit:
                self._expired += [entry.key for entry in entries]
            elif _is_closed(entries):
                self._ended |= dict.fromkeys((entry.key for entry in entries), heard)
        self._done.update(self._expired)

    def drop_expired(self) -> None:
        self._drop(self._expired)

    def fold(self) -> None:
        """Merge the pins of finished writers into one, to save later reads. Call `read` first."""
        if sum(key.endswith(".closed") for key in self._ended) > 1:
            if self._times:
                Pin(self._backend).add_ended(self._times)
            self._drop(self._ended)

    def _drop(self, keys: Collection[str]) -> None:
        # The closing marks go last, or a kill in between would make the rest look open.
        self._backend.delete([key for key in keys if not key.endswith(".closed")])
        self._backend.delete([key for key in keys if key.endswith(".closed")])

    def read(self, *, only_open: bool = False) -> Set[str]:
        """Read the pin files, and return the ids that they protect, plus those of earlier calls.

        With `only_open`, do not read the pins of writers that have finished.
        """
        fresh = [
            (entry.key, _is_closed(entries), entry.size)
            for entries in self._families()
            if not (only_open and _is_closed(entries))
            for entry in entries
            if entry.key not in self._done and entry.key.rpartition(".")[2].isdigit()
        ]
        map_by_size(
            lambda batch: self._read_batch(*batch[:2]),
            fresh,
            lambda batch: batch[2] * _GROWTH_WHEN_PARSED,
            self._backend.workers,
        )
        return self.ids

    def _read_batch(self, key: str, closed: bool) -> None:
        content, ended = self._backend.read(key), self._ended.get(key)
        ids, packs, since = dict[str, float](), set[str](), ended or math.inf
        try:
            words = json.loads(content.data) if content else []
            if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
                raise ValueError("not a list of ids")
            is_folded = key.removeprefix(PINS).partition(".")[2].endswith(_FOLDED)
            for word in words:
                if is_folded and word.startswith(_TIME):
                    since = float(word[1:])
                elif word.endswith((PACK_SUFFIX, TAG_SUFFIX)):
                    packs.add(word)
                elif not is_folded or since > self._cutoff:
                    ids[word] = since
        except (ValueError, RecursionError) as error:
            raise FormatError(
                f"The pin {key} in {self._backend.location} is damaged. "
                "Remove it while nothing writes to the store."
            ) from error
        with self._lock:
            if ended is None:
                self.relied_on |= packs
                self.any_tag |= f"{_NAMES_ITS_TAGS}." not in key
            else:
                for object_id, at in ids.items():
                    self._times[object_id] = max(at, self._times.get(object_id, at))
            self.ids.update(ids)
            self.in_use.update(() if closed else ids)
            self._done.add(key)

    def _families(self) -> Collection[list[KeyEntry]]:
        families: defaultdict[str, list[KeyEntry]] = defaultdict(list)
        for entry in self._backend.list(PINS):
            if name := entry.key.removeprefix(PINS).partition(".")[0]:
                families[name].append(entry)
        return families.values()


def _is_closed(family: list[KeyEntry]) -> bool:
    return any(entry.key.endswith(".closed") for entry in family)
