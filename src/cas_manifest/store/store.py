"""The store: the `HashFS` interface and transactions, over any backend."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cas_manifest.errors import BusyError, InvalidInputError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import dotted
from cas_manifest.store.base import BaseStore, ObjectId
from cas_manifest.store.collector import Collector
from cas_manifest.store.operation import current_operation, operating
from cas_manifest.store.stored import Stored
from cas_manifest.store.tags.history import pin_name
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.hashfs_types import HashAddress
from cas_manifest.support.pickles import can_be_pickled, public
from cas_manifest.support.streams import Source
from cas_manifest.support.waiting import log


@public
class Store(BaseStore):
    """A `HashFS` whose writes are atomic, and safe while gc is running.

    Where `HashFS` takes an id or a path, a store reads the id out of the argument. It never opens
    or deletes an arbitrary path.
    """

    _MADE_BY_OPENING = frozenset(
        {"_objects", "_marked", "foreign", "guard", "layout", "object_cache", "root"}
    )

    @contextmanager
    def transaction(
        self,
        *,
        sync: bool = False,
        tags: Iterable[str] = (),
        heal: bool = False,
        restore_erased: bool = False,
    ) -> Iterator[Transaction]:
        """Begin a transaction, or join the one that the caller is inside.

        With `sync`, all writes are on disk when the outermost transaction ends. Naming the `tags`
        to be set saves a request. With `heal`, a stored copy is verified before reuse, and replaced
        if damaged. With `restore_erased`, storing an erased blob undoes its erasure.
        """
        with operating(self.guard, self.objects) as operation:
            claims = operation.claims
            operation.durable |= sync or self.durable
            claims.unsynced |= sync
            claims.heals |= heal
            claims.restores_erased |= restore_erased
            claims.pending.update(map(pin_name, tags))
            yield Transaction(self, operation)

    def writing(self, *, sync: bool = False) -> AbstractContextManager[Transaction]:
        """Group the block's writes, so that gc removes nothing that the block writes or reuses.

        With `sync`, all the writes are on disk when the outermost such block ends.
        """
        return self.transaction(sync=sync)

    def put(self, file: Source, extension: str | None = None) -> HashAddress:
        """Store a path or a stream. Text is stored as UTF-8."""
        extension, is_last = dotted(extension), current_operation(self.guard) is None
        with Store.transaction(self) as tx:  # A subclass may have its own `transaction`.
            return self.address_of(*tx.put_file(file, extension, is_last=is_last))

    def delete(self, file: ObjectId) -> None:
        """Delete an object, even if something refers to it. gc deletes only what is unused."""
        files = self._files_of(file, every=True)
        if any(map(self.objects.shares_a_file, files)):
            refusal = "A packed blob cannot be deleted inside a write to the same store."
            with Collector(self, refusal).sweeping() as collector:
                removed = collector.remove({files[0].id})
            if removed.staying:
                raise BusyError(
                    f"Object {files[0].id} was not deleted: its pack is in use or damaged."
                )
        self.objects.delete(files)
        if cache := self.own_cache():
            cache.forget({stored.id for stored in files})

    def files(self) -> Iterator[str]:
        """Yield the path or URL of every object's file, leaving out the store's own metadata."""
        return map(self._where, self.objects.scan())

    def folders(self) -> Iterator[str]:
        return iter(dict.fromkeys(posixpath.dirname(path) for path in self.files()))

    def size(self) -> int:
        return sum(stored.size for stored in self.objects.scan())

    def unshard(self, path: str) -> str:
        if digest := self.layout.digest_of(os.fspath(path)):
            return digest
        raise InvalidInputError(f"Cannot unshard path. {path!r} is not the path of an object.")

    def corrupted(self, extensions: bool = True) -> Iterator[tuple[str, HashAddress]]:
        """Yield (path, actual address) for each file whose bytes do not hash to its id."""
        for stored, actual in self._misplaced(extensions):
            yield self._where(stored), self.address_of(actual)

    def repair(self, extensions: bool = True) -> list[tuple[str, HashAddress]]:
        """Move each corrupted file to the address that its bytes hash to, as hashfs does."""
        moved = []
        for stored, actual in list(self._misplaced(extensions)):
            with self.transaction() as tx:
                chunks = self.backend.stream(self.objects.key(stored), stored.size)
                tx.put_objects([actual], lambda _, use: use(0, chunks))  # noqa: B023
                self.objects.delete([stored])
            moved.append((self._where(stored), self.address_of(actual)))
        return moved

    def _misplaced(self, extensions: bool) -> Iterator[tuple[Stored, Stored]]:
        for stored in self.objects.loose():
            stream = self.backend.stream(self.objects.key(stored), stored.size)
            digest = Hashed(stream, self.layout).drain()
            if digest != stored.id:
                yield stored, Stored(digest, stored.extension if extensions else "", stored.size)

    def _carried(self) -> dict[str, Any]:
        """Return the attributes that must be pickled: those that reopening would not restore."""
        plain = object.__getstate__(self)
        held = vars(self) | (plain[1] if isinstance(plain, tuple) else {})
        carried = {name: held[name] for name in held if name not in self._MADE_BY_OPENING}
        for name in [name for name in carried if not can_be_pickled(carried[name], Store)]:
            log.warning("A copy of %r lacks its attribute %s, which cannot be pickled.", self, name)
            del carried[name]
        return carried

    def _receive(self, carried: dict[str, Any]) -> None:
        for name, value in carried.items():
            object.__setattr__(self, name, value)

    def _where(self, stored: Stored) -> str:
        return posixpath.join(self.location, self._objects.key(stored))
