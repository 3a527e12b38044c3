"""Operations that write: what each has claimed from gc, and how they nest."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from cas_manifest.errors import CasError, ErasedError, UnreachableError
from cas_manifest.stores.absences import RECORDS, Absence
from cas_manifest.stores.backend import Glance
from cas_manifest.stores.guards.guard import Guard, Protection
from cas_manifest.stores.guards.pins import PACK_SUFFIX, collected_in_silence
from cas_manifest.stores.objects import Files, Objects, Stored
from cas_manifest.support.waiting import log


class Writer:
    """One operation. gc removes nothing that it has claimed, nor what that reaches."""

    def __init__(
        self, objects: Objects, protection: Protection, loan: "Loan | None" = None
    ) -> None:
        self._objects = objects
        self._protection = protection
        self._loan = loan
        self._present: set[str] = loan.present if loan else set()
        self._filled: set[str] = loan.filled if loan else set()
        self._glance: Glance | None = None
        self._erased: Mapping[str, Absence] | None = None
        self._recorded: Set[str] | None = None
        self._put_off: list[Callable[[], object]] = []
        self._promised: set[str] = set()
        self._settled = True
        self._durable = False
        self._unsynced = False
        self._holds = 1
        self._pid = os.getpid()
        self._ended = False
        self._followers: list[Writer] = []
        self.rechecks: list[Callable[[], None]] = []
        """Each raises if something besides objects went while the protection had lapsed."""
        self.gathers = False
        """Whether `later` may wait. Nothing may then read back what this operation writes."""
        self.restores_erased = False

    def announce(self, ids: Collection[str]) -> None:
        """Protect `ids` from now on, whether or not they are present."""
        if self._promised:
            ids = {*ids, *self._promised}
        lent, filled = self._loan, tuple(self._filled) if self._loan else ()
        if lent and (packs := {each for each in ids if each.endswith(PACK_SUFFIX)}):
            self._saw(self._protection.announce(packs))  # which gc may rewrite once this has ended
            ids = set(ids) - packs
        glance = (lent.protection if lent else self._protection).announce(ids)
        self._saw(glance)
        if glance is not None and RECORDS not in glance:
            self._filled.difference_update(filled)

    def intend(self, names: Iterable[str]) -> None:
        """Let the pins of tags that are to change go along with the next announcement."""
        self._promised.update(names)

    def _saw(self, glance: Glance | None) -> None:
        if glance is not None:
            self._glance, self._erased = glance, None
            if self._loan:
                self._loan.glance = glance

    def later(self, ids: Collection[str], write: Callable[[], object]) -> None:
        """Announce `ids` and `write` them. While it gathers, many share one announcement."""
        self._put_off.append(write)
        self._promised.update(ids)
        if not self.gathers:
            self._catch_up()

    def _catch_up(self) -> None:
        if waiting := self._put_off:
            gathered, self.gathers, self._put_off = self.gathers, False, []
            ids, self._promised = self._promised, set()
            self.announce(ids)
            self.confirm()
            for write in waiting:
                write()
            self.gathers = gathered

    def erased(self) -> Mapping[str, Absence]:
        """The erasures, as this operation last saw them."""
        if (erased := self._erased) is None:
            erased = self._erased = self._objects.absences.erased(self._glance)
        return erased

    def absences(self) -> dict[str, Absence]:
        """All that is on record as absent. In a store with no records, it costs no request."""
        filled, found = tuple(self._filled), self._objects.absences.read(self._glance)
        if not self._saw_no_records:  # so they were listed just now
            self._filled.difference_update(each for each in filled if each not in found)
            self._recorded = found.keys()
        return found

    def admit(self, object_id: str, source: object = None) -> None:
        """Call before a blob is looked for or written. Raises if it was erased."""
        if absence := self.erased().get(object_id):
            named = isinstance(source, str | os.PathLike)
            what = f"The content of {os.fspath(source)}" if named else f"Object {object_id}"  # type: ignore[call-overload]
            if not self.restores_erased:
                raise ErasedError(
                    f"{what} {absence.erasure}, so {self._objects.backend.location} does not take "
                    "it again. Leave it out, or undo the erasure with --restore-erased."
                )
            self.undo_erasure({object_id}, "the machine of a put that did not finish")

    def undo_erasure(self, ids: Set[str], kept_in: str) -> None:
        self._objects.absences.undo_erasure(ids, kept_in)
        self._glance = self._erased = None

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
        absent = {each for each in ids if each not in self._present} - self._promised
        if absent:
            absent -= self.claim(absent).keys()
        if absent and allow_omitted:
            absent -= self._objects.absences.read().keys()
        return absent

    def require(self, ids: Iterable[str], *, allow_omitted: bool = True) -> None:
        """Claim `ids`, and raise `MissingObjectError` if one is absent."""
        if absent := self.absent(ids, allow_omitted=allow_omitted):
            raise self._objects.absences.error(min(absent))

    def wrote(self, ids: Iterable[str], *, manifests: bool = False) -> None:
        """Note that the bytes of announced objects were offered, and are now present."""
        ids = tuple(ids)
        self._present.update(ids)
        if manifests and (self._saw_no_records or self._recorded is not None):
            ids = tuple(each for each in ids if each in (self._recorded or ()))
        self._filled.update(ids)
        self._unsynced = True

    def forget(self, ids: Iterable[str]) -> None:
        """Save the memory of written objects that something else keeps, as their packs' pins do."""
        self._end_absences()
        self._present.difference_update(ids)

    def flush(self) -> None:
        """Make all that is in the store survive a power cut, as it must before a tag names it."""
        self._catch_up()
        self._end_absences()
        self._objects.settle()
        self._sync()

    @property
    def _saw_no_records(self) -> bool:
        return self._glance is not None and RECORDS not in self._glance

    def _finish(self) -> None:
        self._catch_up()
        # If no record is known to need ending, the loan's next look at them makes sure.
        likely = not (self._saw_no_records or self._objects.absences.knows_none_of(self._filled))
        if likely or not self._loan:
            self._end_absences()
        self._objects.settle()
        if self._durable and self._unsynced:
            self._sync()

    def _end_absences(self) -> None:
        if filled := self._filled.copy():
            self._objects.absences.end(filled, self._sync)
            self._filled -= filled
            if self._glance and (late := filled & self.erased().keys()):
                log.warning("Object %s was erased during this write. gc removes it.", min(late))

    def _sync(self) -> None:
        self._unsynced = False
        self._objects.backend.sync()

    def _will_sync(self, asked: bool, durable: bool) -> None:
        self._unsynced |= asked
        self._durable |= asked or durable

    def confirm(self) -> None:
        """Call before writing a manifest or tag: raises if a long silence cost an object."""
        if self._protection.renew() | bool(self._loan and self._loan.protection.renew()):
            for recheck in self.rechecks:
                recheck()
            known = self._present.copy()
            self._present.clear()
            if lost := known - self.claim(known).keys():
                raise collected_in_silence(min(lost), self._objects.backend.location)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Note the failures that leave a request under way, even if the caller then goes on."""
        try:
            yield
        except (UnreachableError, KeyboardInterrupt, SystemExit):
            self._settled = False
            if self._loan:
                self._loan.settled = False
            raise

    def _release(self) -> None:
        with _state.lock:
            self._holds -= 1
            if self._holds:
                return
        self._protection.close(settled=self._settled)


@dataclass
class Loan:
    """One protection that a series of operations share, with what they know to be there."""

    protection: Protection
    present: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    glance: Glance | None = None
    settled: bool = True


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
def writing(
    guard: Guard, objects: Objects, sync: bool, durable: bool, loan: Loan | None = None
) -> Iterator[Writer]:
    """Begin an operation, or join the one that the caller is inside.

    The outermost one syncs as it ends if any asked for `sync`, or wrote to a `durable` store.
    """
    if writer := current_writer(guard):
        writer._will_sync(sync, durable)
        with writer._watching():
            yield writer
        return
    writer = Writer(objects, guard.protect(), loan)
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
