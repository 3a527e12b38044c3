"""What gc keeps, with all that it reaches. gc, `why` and `du` all ask here."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.stores.base import Store
from cas_manifest.stores.guards.pins import PinReader
from cas_manifest.stores.objects import Files
from cas_manifest.stores.tags.files import readable_tags

DEFAULT_GRACE = timedelta(days=7)


class Kept(NamedTuple):
    """The roots at one moment."""

    tags: dict[str, str]
    in_use: set[str]
    """What work in progress has pinned."""
    pinned: set[str]
    """That, and what was reused or untagged within the grace period."""


class Roots(NamedTuple):
    """Tags, pins, and the files that were written after `cutoff`."""

    store: Store
    pins: PinReader
    cutoff: float

    @classmethod
    def of(cls, store: Store, grace: timedelta) -> "Roots":
        """Call before listing the store, so that the listing shows what expired pins stood for."""
        now, pins = store.objects.now(), PinReader(store.objects)
        # At zero, a clock that counts whole seconds must not make anything look young.
        cutoff = now - grace.total_seconds() if grace else math.inf
        pins.expire(now, cutoff)
        return cls(store, pins, cutoff)

    def read(self, read_tags: Callable[[Store], dict[str, str]] = readable_tags) -> Kept:
        # Pins before tags: a writer that moves a tag in between has pinned its old target.
        pinned = self.pins.read()
        return Kept(read_tags(self.store), self.pins.in_use, pinned)

    def recent(self, files: Files) -> set[str]:
        cutoff = self.cutoff
        return {each for each in files for stored in files[each] if stored.modified > cutoff}


def check_grace(grace: object) -> None:
    if not isinstance(grace, timedelta) or grace < timedelta(0):
        raise InvalidInputError(f"grace must be a timedelta of zero or more, not {grace!r}.")
