"""Keeping objects from gc across many operations, for days if need be."""

import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress

from cas_manifest.errors import CasError
from cas_manifest.stores.base import Store
from cas_manifest.stores.guards.nesting import current_writer, writing
from cas_manifest.stores.guards.pins import Pin, collected_in_silence
from cas_manifest.stores.guards.writer import Loan, Writer


class Hold:
    """A pin and no lock, so gc runs freely beside it.

    Where operations have pins too, those that begin through `writing` share one `loan`, which holds
    their objects. The hold's own pin is for what is added inside any other operation.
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
        store, is_new = self.store, current_writer(self.store.guard) is None
        with writing(store.guard, store.objects, False, store.durable, self.loan) as writer:
            if is_new:  # or the code around it may read back what it writes
                writer.gathers = gathering and store.objects.remote
            yield writer

    def _is_lent_to(self, writer: Writer) -> bool:
        return self.loan is not None and writer._loan is self.loan

    def add(self, ids: Collection[str]) -> None:
        """Keep `ids` and their closures. Raises if one is absent.

        To leave no gap after writing an object, write and add inside one operation.
        """
        if self._pin.lapsed:
            self._start_again()
        if self.loan:
            self.loan.glance = None  # unless this brings a new one, the last may be days old
        with self.writing() as writer:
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
            try:
                with suppress(CasError):  # gc ends what this could not
                    self.store.objects.absences.end(loan.filled if loan.settled else set())
            finally:
                loan.protection.close(settled=loan.settled)


def holding(store: Store) -> closing[Hold]:
    """A `Hold` for the length of the block. What it held then stays for the grace period."""
    return closing(Hold(store))
