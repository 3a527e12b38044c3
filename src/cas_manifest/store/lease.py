"""Keeping objects from gc across many transactions, for days if need be."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from cas_manifest.errors import CasError
from cas_manifest.store.absences import RECORDS
from cas_manifest.store.cache import Cache
from cas_manifest.store.claims import Ledger
from cas_manifest.store.guards.pins import Pin, stalled_writer_error
from cas_manifest.store.operation import current_operation, operating
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.transaction import Transaction

_reading: ContextVar["Lease | None"] = ContextVar("lease_being_read", default=None)


class Lease:
    """Keeps objects from gc during long work, such as a training run, without blocking gc.

    It lists their ids in pins, which are files that gc reads. The protection lasts until the lease
    is closed, and then for gc's grace period.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._pin = Pin(store.backend)
        """Lists ids in a folder store, and ids added inside a transaction that is not the lease's.

        In a bucket, the lease's own transactions share another pin, which `_ledger` holds.
        """
        self._pinned: set[str] = set()
        self._pid = os.getpid()
        self._ledger = None if store.guard.covers_every_id else Ledger(store.guard.protect())

    @contextmanager
    def transaction(self, *, defer: bool = False) -> Iterator[Transaction]:
        """Begin a transaction under this lease.

        With `defer`, small writes may wait until it ends, so do not read them back before then.
        """
        store = self.store
        # A subclass that overrides `put` must see each write, and an enclosing transaction may
        # read back what this one writes.
        defer &= type(store).put is Store.put and current_operation(store.guard) is None
        with operating(store.guard, store.objects, self._ledger) as operation:
            operation.defers |= defer and store.objects.remote
            with store.transaction() as tx:
                yield tx

    def add(self, ids: Collection[str]) -> None:
        """Protect `ids` and their closures from gc. Raise if one of `ids` is absent.

        To leave no gap after writing an object, write and add it inside one transaction.
        """
        if self._pin.lapsed:
            self._start_again()
        if self._ledger:
            self._ledger.metadata = None  # Unless this brings a new listing, the last may be old.
        with operating(self.store.guard, self.store.objects, self._ledger) as operation:
            if operation.claims.ledger is self._ledger:
                operation.claims.announce(ids)
                operation.claims.confirm()
                operation.require(ids)
            elif fresh := set(ids) - self._pinned:
                operation.require(fresh)
                self._pin.add(fresh)
                self._pinned |= fresh

    def _start_again(self) -> None:
        """Protect our ids again after the protection expired, then raise if gc deleted any."""
        lapsed, pin = self._pin, Pin(self.store.backend)
        with self.store.transaction() as tx:
            lost = tx.missing(self._pinned)
            pin.add(self._pinned - lost)
        self._pin, self._pinned = pin, self._pinned - lost
        lapsed.close()
        if lost:
            raise stalled_writer_error(min(lost), self.store.location)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Serve the block's reads from the local cache. Read only ids that this lease protects."""
        token = _reading.set(self)
        try:
            yield
        finally:
            _reading.reset(token)

    def close(self) -> None:
        self._pin.close()
        if (ledger := self._ledger) and self._pid == os.getpid():
            try:
                with suppress(CasError):  # On failure, gc updates the lists of absent blobs.
                    self.store.objects.absences.end(ledger.written if ledger.settled else set())
            finally:
                ledger.protection.close(settled=ledger.settled)


def leased_cache(store: Store) -> Cache | None:
    """Return a remote store's local cache if called inside `Lease.reading`, and otherwise None."""
    lease = _reading.get()
    return store.object_cache if lease and lease.store is store and store.objects.remote else None


def leased_blob(store: Store, stored: Stored) -> bytes | None:
    """Return a blob's bytes from the local cache, or None if the store must be asked.

    The cache is used only inside `Lease.reading`, and never if the blob may be omitted or erased.
    """
    lease, cache = _reading.get(), leased_cache(store)
    metadata = lease._ledger.metadata if lease and lease._ledger else None
    if not cache or metadata is None or RECORDS in metadata:
        return None
    return None if stored.id in store.objects.absences.erased(metadata) else cache.held(stored)
