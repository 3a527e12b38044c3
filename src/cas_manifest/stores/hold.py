"""Keeping objects from gc across many operations, for days if need be."""

import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

from cas_manifest.errors import CasError
from cas_manifest.stores.base import Copies, Store
from cas_manifest.stores.guards.pins import Pin, collected_in_silence
from cas_manifest.stores.guards.writer import Loan, Writer
from cas_manifest.stores.objects import Stored

_reading: ContextVar["Hold | None"] = ContextVar("reading_what_is_held", default=None)


def held_copy(store: Store, stored: Stored) -> bytes | None:
    """The cached bytes of a small file, if a hold shows that the store has them: no request."""
    hold, cache = _reading.get(), copies_for_hold(store)
    if not (cache and hold and hold.loan and hold.loan.glance is not None):
        return None
    return (
        None if stored.id in store.objects.absences.erased(hold.loan.glance) else cache.held(stored)
    )


def copies_for_hold(store: Store) -> Copies | None:
    """The cache, while a hold's objects are being read from a remote store."""
    hold = _reading.get()
    return store.own_cache() if hold and hold.store is store and store.objects.remote else None


class Hold:
    """A pin and no lock, so gc runs freely beside it.

    Where operations have pins too, those that begin through `writing` share this one.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._pin = Pin(store.backend)
        self._ids: set[str] = set()
        self._pid = os.getpid()
        self.loan = None if store.guard.covers_every_id else Loan(store.guard.protect())

    @contextmanager
    def writing(self, *, gathering: bool = False) -> Iterator[Writer]:
        """An operation all of whose objects are to be held. See `Writer.gathers`."""
        with self.store.writing_on(self.loan) as writer:
            writer.gathers = gathering and self.store.objects.remote and self._is_lent_to(writer)
            yield writer

    def _is_lent_to(self, writer: Writer) -> bool:
        return self.loan is not None and writer._loan is self.loan

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around reads of what held objects reach."""
        token = _reading.set(self)
        try:
            yield
        finally:
            _reading.reset(token)

    def add(self, ids: Collection[str]) -> None:
        """Keep `ids` and their closures. Raises if one is absent.

        To leave no gap after writing an object, write and add inside one operation.
        """
        if self._pin.lapsed:
            self._start_again()
        with self.store.writing_on(self.loan) as writer:
            if self._is_lent_to(writer):
                writer.announce(ids)
                writer.confirm()
                writer.require(ids)
            elif fresh := set(ids) - self._ids:
                writer.require(fresh)
                self._pin.add(fresh)
                self._ids |= fresh

    def _start_again(self) -> None:
        """Pin anew what is left after a long silence, and only then raise for what is not."""
        lapsed, pin = self._pin, Pin(self.store.backend)
        with self.store.writing() as writer:
            lost = writer.absent(self._ids)
            pin.add(self._ids - lost)
        self._pin, self._ids = pin, self._ids - lost
        lapsed.close()
        if lost:
            raise collected_in_silence(min(lost), self.store.location)

    def close(self) -> None:
        self._pin.close()
        if (loan := self.loan) and self._pid == os.getpid():
            with suppress(CasError):  # gc ends what this could not
                self.store.objects.absences.end(loan.filled if loan.settled else set())
            loan.protection.close(settled=loan.settled)


def holding(store: Store) -> closing[Hold]:
    """A `Hold` for the length of the block. What it held then stays for the grace period."""
    return closing(Hold(store))
