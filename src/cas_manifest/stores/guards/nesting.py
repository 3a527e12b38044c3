"""Beginning and ending operations, and joining the one that the caller is inside."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from cas_manifest.errors import CasError
from cas_manifest.stores.guards.guard import Guard
from cas_manifest.stores.guards.writer import Loan, Writer
from cas_manifest.stores.objects import Objects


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
                writer._follow(elder)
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
