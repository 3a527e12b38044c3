"""Keeping gc and writers apart in a bucket, which has no locks.

A writer writes a pin (a file of the ids that it needs) and then reads the sweep (gc's lock file).
gc lists the ids to delete in the sweep and then reads the pins. Whichever is second sees the other.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cas_manifest.backends.base import Backend, MetadataListing
from cas_manifest.backends.folder import STAGING
from cas_manifest.errors import BusyError, CasError
from cas_manifest.store.absences import ERASURES, RECORDS
from cas_manifest.store.guards.guard import (
    IN_A_FOLDER,
    STOPS_FORMAT_1,
    SWEEP,
    UNKNOWN_HOLDER,
    Guard,
    Holder,
    Protection,
    Sweep,
)
from cas_manifest.store.guards.pins import TAG_SUFFIX, Pin
from cas_manifest.store.stored import Files, Listing
from cas_manifest.support.ids import SharedIdSet
from cas_manifest.support.parallel import batched
from cas_manifest.support.waiting import wait_until

_NAMES_AT_ONCE = 10_000
_DIGITS = 16  # Short ids keep the sweep small. A chance match only makes a writer wait.
_HOLDER_BYTES = 4096
_LONGEST_PAUSE = 1.0
_IF_DEAD = "If that gc is dead, run `casm unlock`."


class BucketGuard(Guard):
    covers_every_id = False
    frees_itself = False

    def __init__(self, backend: Backend, timeout: float) -> None:
        self.identity = self
        self.backend = backend
        self.timeout = timeout

    def protect(self) -> Protection:
        return _Pinning(self)

    @contextmanager
    def sweep(self) -> Iterator[Sweep]:
        # Check this first: a sweep that cannot be deleted again would block writers for ever.
        self.backend.require_deletes()
        self.backend.require_conditional_writes()
        me = Holder.this_process()
        try:
            if not self._take(me) and (other := self.holder()) != me:
                raise BusyError(
                    f"Another gc holds the sweep of {self.backend.location}: "
                    f"{other or 'it has just ended'}. {_IF_DEAD}"
                )
            yield _Publishing(self, me)
        except BaseException:
            with suppress(CasError):  # The first error is the one to report.
                self.unlock(me)
            raise
        self.unlock(me)

    def _take(self, me: Holder) -> bool:
        backend = self.backend
        if backend.swap(SWEEP, me.encode(), None):
            return True
        content = backend.read(SWEEP, _HOLDER_BYTES)
        if content is None or not _came_from_a_folder(content.data):
            return False
        # The folder's unfinished writes were synced too, and may hold bytes that are to be erased.
        backend.delete([entry.key for entry in backend.list(STAGING)])
        return backend.swap(SWEEP, me.encode(), content.version)

    def holder(self) -> Holder | None:
        content = self.backend.read(SWEEP, _HOLDER_BYTES)
        if content is None or _came_from_a_folder(content.data):
            return None
        return Holder.decode(content.data)

    def unlock(self, holder: Holder) -> bool:
        if self.holder() != holder:
            return False
        self.backend.delete([SWEEP])
        return True


def _came_from_a_folder(sweep: bytes) -> bool:
    """Whether these bytes are a folder store's gc lock file that a tool copied to the bucket."""
    return not sweep or sweep.partition(b"\n")[2] == IN_A_FOLDER


class _SeenSweep(NamedTuple):
    version: object
    holder: Holder
    candidates: frozenset[bytes]


class _Pinning(Protection):
    """Protects a writer's ids by listing them in a pin file, and waits if gc may delete one."""

    def __init__(self, guard: BucketGuard) -> None:
        self._guard = guard
        self._pin = Pin(guard.backend)
        self._announced = SharedIdSet()
        self._sweep: _SeenSweep | None = None

    def announce(self, ids: Collection[str]) -> MetadataListing | None:
        if not (fresh := [name for name in ids if name not in self._announced]):
            return None
        listing = self._pin_and_wait(self._pin, fresh)
        self._announced.update(fresh)
        return listing

    def _pin_and_wait(self, pin: Pin, ids: Collection[str]) -> MetadataListing:
        def is_clear() -> bool:
            listings.append(self._guard.backend.list_metadata((SWEEP, RECORDS, ERASURES)))
            sweep = listings[-1].get(SWEEP)
            return sweep is None or sweep.size == 0 or self._clear(ids)

        listings: list[MetadataListing] = []
        pin.add(ids)
        wait_until(is_clear, self._why, self._guard.timeout, _LONGEST_PAUSE)
        return listings[-1]

    def _clear(self, ids: Collection[str]) -> bool:
        """Whether none of `ids` is among those that a running gc plans to delete."""
        backend, sweep = self._guard.backend, self._sweep
        if (content := backend.read(SWEEP, _HOLDER_BYTES)) is None:
            return True
        if sweep is None or sweep.version != content.version:
            if content.size > len(content.data) and (content := backend.read(SWEEP)) is None:
                return True
            names = frozenset(content.data.split(b"\n")[1:])
            self._sweep = sweep = _SeenSweep(content.version, Holder.decode(content.data), names)
        if sweep.holder is UNKNOWN_HOLDER:
            return False  # A damaged sweep could name any id.
        return sweep.candidates.isdisjoint(name[:_DIGITS].encode(errors="replace") for name in ids)

    def _why(self) -> str:
        return (
            f"gc to finish in {self._guard.backend.location}: it may delete objects that this "
            f"write needs. It is run by {self._sweep and self._sweep.holder}. {_IF_DEAD}"
        )

    def reuse(self, files: Files) -> None:
        """Do nothing: the pin file already protects these objects for gc's grace period."""

    def renew(self) -> bool:
        if not self._pin.lapsed:
            return False
        # Keep the lapsed pin until the new one is in place, so that a failure here is retried.
        pin, ids = Pin(self._guard.backend), self._announced.copy()
        try:
            self._pin_and_wait(pin, ids)
            pin, self._pin = self._pin, pin
        finally:
            pin.close()
        return True

    def close(self, *, settled: bool) -> None:
        # The pin is not deleted, because a gc that listed before this work must still find it.
        self._pin.close(settled=settled)


class _Publishing(Sweep):
    """Blocks writers by listing the ids that gc may delete in gc's lock file."""

    def __init__(self, guard: BucketGuard, me: Holder) -> None:
        self._guard = guard
        self._me = me

    def exclude_writers(self, candidates: Collection[str], listing: Listing) -> set[str]:
        if candidates:
            backend = self._guard.backend
            starts = batched((name[:_DIGITS] for name in candidates), _NAMES_AT_ONCE)
            data = self._me.encode() + "\n".join(map("\n".join, starts)).encode()
            if any(name.endswith(TAG_SUFFIX) for name in candidates):
                data = STOPS_FORMAT_1 + data  # Release 1.0 does not pin the tags that it changes.
            current = backend.read(SWEEP)
            if current is None or Holder.decode(current.data) != self._me:
                raise self._lost()
            if not backend.swap(SWEEP, data, current.version):
                current = backend.read(SWEEP)
                if current is None or current.data != data:
                    raise self._lost()
        return set()

    def confirm(self) -> None:
        if self._guard.holder() != self._me:
            raise self._lost()

    def _lost(self) -> BusyError:
        return BusyError(
            f"gc stopped: its sweep of {self._guard.backend.location} was removed while it ran. "
            "Run `casm unlock` only when gc is dead."
        )
