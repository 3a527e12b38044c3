"""Reading small objects from the cache with no request, while a hold shows that they are there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cas_manifest.stores.absences import RECORDS
from cas_manifest.stores.base import Copies, Store
from cas_manifest.stores.hold import Hold
from cas_manifest.stores.objects import Stored

_reading: ContextVar[Hold | None] = ContextVar("reading_what_is_held", default=None)


@contextmanager
def reading(hold: Hold) -> Iterator[None]:
    """Around reads of what was just added to `hold`, and of what that reaches."""
    token = _reading.set(hold)
    try:
        yield
    finally:
        _reading.reset(token)


def held_copies(store: Store) -> Copies | None:
    """The cache, if it may answer for manifests, which are never absent on purpose."""
    hold = _reading.get()
    return store.own_cache() if hold and hold.store is store and store.objects.remote else None


def held_blob(store: Store, stored: Stored) -> bytes | None:
    hold, cache = _reading.get(), held_copies(store)
    glance = hold.loan.glance if hold and hold.loan else None
    if not cache or glance is None or RECORDS in glance:
        return None
    return None if stored.id in store.objects.absences.erased(glance) else cache.held(stored)
