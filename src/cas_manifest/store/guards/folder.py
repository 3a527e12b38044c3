"""In a folder, writers hold a shared lock, and gc takes it exclusively before it deletes.

`flock` is not fair, so busy writers could starve gc for ever. The store's folder is therefore
locked too, as a gate: writers pass through it, and gc shuts it while it waits for the lock.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from cas_manifest.backends.file_lock import FileLock, LocksUnsupportedError
from cas_manifest.backends.folder import FolderBackend
from cas_manifest.errors import BusyError, UnsafeCollectionError
from cas_manifest.store.guards.guard import IN_A_FOLDER, SWEEP, Guard, Holder, Protection, Sweep
from cas_manifest.store.guards.pins import Pin
from cas_manifest.store.objects import Objects
from cas_manifest.store.stored import Files, Listing
from cas_manifest.support.disk import explain
from cas_manifest.support.waiting import wait_until

LOCK = ".cas/lock"
_SECONDS_GATE_SHUT = 1.0
_MOST_SECONDS_GATE_SHUT = 64.0
_LONGEST_PAUSE = 0.05


class FolderGuard(Guard):
    """Separates writers and gc with file locks. With `guest`, writers create no lock file.

    A plain `HashFS` sharing the folder would count a lock file as an object.
    """

    covers_every_id = True
    frees_itself = True

    def __init__(
        self, folder: FolderBackend, objects: Callable[[], Objects], timeout: float, guest: bool
    ):
        self.identity = folder.location
        self.folder = folder
        self.objects = objects
        self.timeout = timeout
        self._guest = guest

    def protect(self) -> Protection:
        try:
            return _SharedLock(self, self._lock_shared())
        except LocksUnsupportedError:
            return _SharedLock(self, None)  # This is safe, because gc refuses to run here.
        except OSError as error:
            raise explain(error, "write to", self.folder.location) from None

    def _lock_shared(self) -> FileLock:
        # Ctrl-C can come at any line, and a notebook that survives it must not keep a lock.
        with ExitStack() as on_failure:
            with ExitStack() as passing:
                gate = passing.enter_context(self.open_gate())
                self._wait_for_gc(gate)
                try:
                    lock = FileLock(self.folder.path(LOCK), os.O_RDONLY)
                except FileNotFoundError:
                    if self._guest:  # Holding the gate keeps gc out too, with no lock file.
                        passing.pop_all()
                        return gate
                    self.folder.create_lock(SWEEP)  # gc could not create it on a full disk.
                    lock = self.folder.open_lock(LOCK)
                self._wait_for_gc(on_failure.enter_context(lock))
            on_failure.pop_all()
        return lock

    def _wait_for_gc(self, lock: FileLock, *, shared: bool = True) -> None:
        def reason() -> str:
            holder = self.holder() or "a process that is just ending"
            return f"gc to finish in {self.folder.location}. It is run by {holder}."

        wait_until(partial(lock.try_acquire, shared=shared), reason, self.timeout, _LONGEST_PAUSE)

    def open_gate(self) -> FileLock:
        try:
            return FileLock(self.folder.location, os.O_RDONLY)
        except FileNotFoundError:
            os.makedirs(self.folder.location, exist_ok=True)
            return FileLock(self.folder.location, os.O_RDONLY)

    @contextmanager
    def sweep(self) -> Iterator[Sweep]:
        with ExitStack() as held:
            with self.locking():
                mine = held.enter_context(self.folder.open_lock(SWEEP))
                self._wait_for_gc(mine, shared=False)
            # The note is only for messages, so gc goes on if a full disk refuses it.
            with suppress(OSError), open(self.folder.path(SWEEP), "wb") as note:
                note.write(Holder.this_process().encode() + IN_A_FOLDER)
            yield _ExclusiveLock(self, held)

    @contextmanager
    def locking(self) -> Iterator[None]:
        """Turn a failure to take a lock inside the block into an error that explains it."""
        try:
            yield
        except LocksUnsupportedError as error:
            raise UnsafeCollectionError(
                f"gc deleted nothing: files in {self.folder.location} cannot be locked, "
                "so it cannot keep writers out. Run it where the file system has locks."
            ) from error
        except OSError as error:
            raise explain(error, "lock", self.folder.location) from None

    def holder(self) -> Holder | None:
        try:
            with FileLock(self.folder.path(SWEEP), os.O_RDONLY) as probe:
                if probe.try_acquire(shared=True):
                    return None
        except OSError:
            return None
        note = self.folder.read(SWEEP)
        return Holder.decode(note.data if note else b"")

    def unlock(self, holder: Holder) -> bool:
        if self.holder() is not None:
            raise BusyError(
                f"gc is still running in {self.folder.location}, by {holder}. "
                "Stop that process, and the lock frees itself."
            )
        return False


class _SharedLock(Protection):
    def __init__(self, guard: FolderGuard, lock: FileLock | None) -> None:
        self._guard = guard
        self._lock = lock

    def announce(self, ids: Collection[str]) -> None:
        """Do nothing: the shared file lock already keeps gc from deleting any object."""

    def reuse(self, files: Files) -> None:
        folder, key = self._guard.folder, self._guard.objects().key
        # Another user's file may refuse a new mtime, and a packed blob has no file of its own.
        # For those, restart gc's grace period by listing them in a pin file, closed at once.
        firsts = (copies[0] for copies in files.values())
        untouched = [first.id for first in firsts if first.packed or not folder.touch(key(first))]
        if untouched:
            pin = Pin(folder)
            try:
                pin.add(untouched)
            finally:
                pin.close()

    def renew(self) -> bool:
        return False

    def close(self, *, settled: bool) -> None:
        if self._lock is not None:
            self._lock.close()


class _ExclusiveLock(Sweep):
    def __init__(self, guard: FolderGuard, held: ExitStack) -> None:
        self._guard = guard
        self._held = held
        self._gate_shut_at: float | None = None
        self._gate_open_until = 0.0
        self._patience = _SECONDS_GATE_SHUT

    def exclude_writers(self, candidates: Collection[str], listing: Listing) -> set[str]:
        guard = self._guard
        with guard.locking():
            gate = self._held.enter_context(guard.open_gate())
            lock = self._held.enter_context(guard.folder.open_lock(LOCK))
            reason = f"writers to finish in {guard.folder.location}. gc has deleted nothing."
            try_lock = partial(self._try_lock, gate, lock)
            wait_until(try_lock, lambda: reason, guard.timeout, _LONGEST_PAUSE)
        files = guard.objects().scan()
        return {stored.id for stored in files if stored not in listing.get(stored.id, ())}

    def _try_lock(self, gate: FileLock, lock: FileLock) -> bool:
        now = time.monotonic()
        if self._gate_shut_at is None:
            if now < self._gate_open_until or not gate.try_acquire():
                return False
            self._gate_shut_at = now
        if lock.try_acquire():
            return True
        if now - self._gate_shut_at > self._patience:
            # Open the gate for a while: a long write may be waiting for another writer.
            gate.release()
            self._gate_shut_at, self._gate_open_until = None, now + self._patience
            # Wait longer next time, or long writes that overlap would keep gc out for ever.
            self._patience = min(2 * self._patience, _MOST_SECONDS_GATE_SHUT)
        return False

    def confirm(self) -> None:
        """Do nothing: unlike the gc lock in a bucket, a file lock cannot be taken away."""
