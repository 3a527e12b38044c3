"""Operations that write: what each has claimed from gc, and how they nest."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from cas_manifest.errors import CasError, UnreachableError
from cas_manifest.stores.guards.guard import Guard, Protection
from cas_manifest.stores.guards.pins import collected_in_silence
from cas_manifest.stores.objects import Files, Objects, Stored


class Writer:
    """One operation. gc removes nothing that it has claimed, nor what that reaches."""

    def __init__(self, objects: Objects, protection: Protection) -> None:
        self._objects = objects
        self._protection = protection
        self._present: set[str] = set()
        self._filled: set[str] = set()
        self._settled = True
        self._durable = False
        self._unsynced = False
        self._holds = 1
        self._pid = os.getpid()
        self._ended = False
        self._followers: list[Writer] = []
        self.rechecks: list[Callable[[], None]] = []
        """Each raises if something besides objects went while the protection had lapsed."""

    def announce(self, ids: Collection[str]) -> None:
        """Protect `ids` from now on, whether or not they are present."""
        self._protection.announce(ids)

    def claim(self, ids: Collection[str], *, every: bool = False, loose: bool = False) -> Files:
        """Protect `ids`, and then find those that are present."""
        self.announce(ids)
        found = self._objects.find(ids, every=every, loose=loose)
        self._protection.reuse(found)
        self._present.update(found)
        return found

    def keep(self, files: Iterable[Stored]) -> None:
        """Start the grace period afresh for files that are known to be present and protected."""
        found = {stored.id: (stored,) for stored in files}
        self.announce(found)
        self._protection.reuse(dict(found))

    def absent(self, ids: Iterable[str], *, allow_omitted: bool = True) -> set[str]:
        """Claim `ids`, and give those that are neither present nor left out by a thin copy."""
        absent = {each for each in ids if each not in self._present}
        if absent:
            absent -= self.claim(absent).keys()
        if absent and allow_omitted:
            absent -= self._objects.absences.read().keys()
        return absent

    def require(self, ids: Iterable[str], *, allow_omitted: bool = True) -> None:
        """Claim `ids`, and raise `MissingObjectError` if one is absent."""
        if absent := self.absent(ids, allow_omitted=allow_omitted):
            raise self._objects.absences.error(min(absent))

    def wrote(self, ids: Iterable[str]) -> None:
        """Note that the bytes of announced objects were offered, and are now present."""
        ids = tuple(ids)
        self._present.update(ids)
        self._filled.update(ids)
        self._unsynced = True

    def forget(self, ids: Iterable[str]) -> None:
        """Save the memory of written objects that something else keeps, as their packs' pins do."""
        self._end_absences()
        self._present.difference_update(ids)

    def flush(self) -> None:
        """Make all that is in the store survive a power cut, as it must before a tag names it."""
        self._end_absences()
        self._objects.settle()
        self._sync()

    def _finish(self) -> None:
        self._end_absences()
        self._objects.settle()
        if self._durable and self._unsynced:
            self._sync()

    def _end_absences(self) -> None:
        if filled := self._filled.copy():
            self._objects.absences.end(filled, self._sync)
            self._filled -= filled

    def _sync(self) -> None:
        self._unsynced = False
        self._objects.backend.sync()

    def _will_sync(self, asked: bool, durable: bool) -> None:
        self._unsynced |= asked
        self._durable |= asked or durable

    def confirm(self) -> None:
        """Call before writing a manifest or tag: raises if a long silence cost an object."""
        if self._protection.renew():
            for recheck in self.rechecks:
                recheck()
            known, self._present = self._present, set()
            if lost := known - self.claim(known).keys():
                raise collected_in_silence(min(lost), self._objects.backend.location)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Note the failures that leave a request under way, even if the caller then goes on."""
        try:
            yield
        except (UnreachableError, KeyboardInterrupt, SystemExit):
            self._settled = False
            raise

    def _release(self) -> None:
        with _state.lock:
            self._holds -= 1
            if self._holds:
                return
        self._protection.close(settled=self._settled)


class _ProcessState:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.packing: list[tuple[Guard, Writer]] = []


_state = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.reset)

_current: ContextVar[tuple[tuple[Hashable, Writer], ...]] = ContextVar("writers", default=())


def current_writer(guard: Guard) -> Writer | None:
    """The operation on this store that the caller is inside."""
    for identity, writer in _current.get():
        if identity == guard.identity and not writer._ended and writer._pid == os.getpid():
            return writer
    return None


def is_packing(guard: Guard) -> bool:
    """Whether users' code is packing into this store, on any thread of this process."""
    return any(other is guard for other, _ in tuple(_state.packing))


@contextmanager
def writing(guard: Guard, objects: Objects, sync: bool, durable: bool) -> Iterator[Writer]:
    """Begin an operation, or join the one that the caller is inside.

    The outermost one syncs as it ends if any asked for `sync`, or wrote to a `durable` store.
    """
    if writer := current_writer(guard):
        writer._will_sync(sync, durable)
        with writer._watching():
            yield writer
        return
    writer = Writer(objects, guard.protect())
    writer._will_sync(sync, durable)
    with _state.lock:
        for other, elder in _state.packing:
            if other is guard:
                elder._followers.append(writer)
                writer._holds += 1
    token = _current.set((*_current.get(), (guard.identity, writer)))
    try:
        with writer._watching():
            yield writer
            writer._finish()
    except BaseException:
        if writer._settled:  # what did arrive counts, though the operation failed
            with suppress(CasError):
                writer._end_absences()
                objects.settle()
        raise
    finally:
        _current.reset(token)
        writer._ended = True
        if writer._pid == os.getpid():
            for each in (*writer._followers, writer):
                each._release()


@contextmanager
def packing(guard: Guard, writer: Writer) -> Iterator[None]:
    """Inside `writing`, around users' code.

    That code may write from threads of its own, which look like separate operations. So each
    operation that begins meanwhile keeps its pin open until this one has ended.
    """
    if not guard.covers_every_id:
        with _state.lock:
            _state.packing.append((guard, writer))
    try:
        yield
    finally:
        with _state.lock, suppress(ValueError):  # a forked child starts with an empty list
            _state.packing.remove((guard, writer))
