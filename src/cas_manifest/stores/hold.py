"""Keeping objects from gc across many operations, for days if need be."""

from collections.abc import Collection
from contextlib import closing

from cas_manifest.stores.base import Store
from cas_manifest.stores.guards.pins import Pin, collected_in_silence


class Hold:
    """A pin and no lock, so gc runs freely beside it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._pin = Pin(store.backend)
        self._ids: set[str] = set()

    def add(self, ids: Collection[str]) -> None:
        """Keep `ids` and their closures. Raises if one is absent.

        To leave no gap after writing an object, write and add inside one `store.writing()`.
        """
        if self._pin.lapsed:
            self._start_again()
        if fresh := set(ids) - self._ids:
            with self.store.writing() as writer:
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


def holding(store: Store) -> closing[Hold]:
    """A `Hold` for the length of the block. What it held then stays for the grace period."""
    return closing(Hold(store))
