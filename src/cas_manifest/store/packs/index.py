"""The index, which says which packs hold each chunk. It is stored as several table files.

The index may be incomplete: each pack lists its own chunks, and `discover` reads those lists. A
small file, the catalog, names the tables in use, since writers may be unable to delete old ones.
"""

import heapq
import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple, TypeVar

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.errors import ArchivedError, CasError, StoreError, UnreachableError
from cas_manifest.format.layout import INDEX, RECIPES
from cas_manifest.store.packs.files import Packs
from cas_manifest.store.packs.table import (
    MAX_BITS,
    PACK_NAME_BYTES,
    PIECE,
    DamagedError,
    DamagedTableError,
    IndexTable,
    Place,
    unreadable_as_damaged,
    write_table,
)
from cas_manifest.support.compat import release_freed_memory
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.waiting import log

T = TypeVar("T")

CATALOG = f"{INDEX}current"
_IS_TABLE_NAME = re.compile("[0-9a-f]{24}").fullmatch
_ROWS_PER_BUCKET = 128
_MOST_ROWS_TO_MERGE = 1 << 20
_MOST_UNLISTED_ROWS = 64_000
_MOST_UNLISTED_PACKS = 64
_MOST_ROWS_TO_ENCODE_IN_MEMORY = 100_000
_MOST_BUCKETS_IN_MEMORY = 12_000
_ATTEMPTS = 8
_FORGOTTEN_PACK = bytes(PACK_NAME_BYTES)
"""A fake pack name. A rebuilt index lists it to signal that packs may have been lost."""


class _Unlisted(NamedTuple):
    size: int
    places: dict[bytes, Place]


class ChunkIndex:
    """Finds which packs hold a chunk. It needs no lock, as a lost or doubled row does no harm."""

    def __init__(self, packs: Packs, cache: Backend | None) -> None:
        self._packs = packs
        self._backend = packs.backend
        self._cache = cache
        self._catalog: tuple[object, list[IndexTable]] | None = None
        self._broken: set[str] = set()
        self._publishing = False
        self.has_catalog = False
        """Whether the last `refresh` found an intact catalog (the list of index tables)."""
        self._unlisted: dict[bytes, _Unlisted] = {}
        """Packs that this process wrote or discovered, and that are in no index table yet."""
        self.archived: dict[bytes, ArchivedError] = {}
        """The packs that `discover` could not look into because they are archived."""

    def refresh(self, *, discover: bool = True) -> None:
        """Reread the list of index tables. If it is absent or damaged, read the packs instead."""
        known = {table.name: table for table in self._tables()} if self._catalog else {}
        content = None
        with suppress(DamagedError), unreadable_as_damaged():
            content = self._backend.read(CATALOG)
        rows = _parse_catalog(content.data) if content else None
        tables = [
            known.get(name) or IndexTable(name, count, self._packs.row, self._backend, self._cache)
            for name, count in (rows or {}).items()
        ]
        self._catalog = content and content.version, tables
        self.has_catalog = rows is not None
        if rows is None and discover:
            self.discover()

    def lookup(self, keys: Collection[bytes], *, every: bool = True) -> list[Place]:
        """Return the locations that the index has for the chunks `keys`. A pack may be gone since.

        Unless `every` is set, the result may have only one location for each chunk.
        """

        def search(tables: list[IndexTable]) -> list[Place]:
            if sum(len(table.buckets) for table in tables) > _MOST_BUCKETS_IN_MEMORY:
                for table in tables:
                    table.buckets.clear()
            found: list[Place] = []
            for table in tables:  # The largest comes first, and each costs a request.
                found += table.lookup(wanted if every else wanted - {place.key for place in found})
            return found

        if not (wanted := set(keys)):
            return []
        places, unlisted = self._with_unlisted(search)
        for held in unlisted.values():
            places += [held.places[key] for key in held.places.keys() & wanted]
        return list(dict.fromkeys(places))

    def discover(self) -> tuple[dict[bytes, KeyEntry], set[bytes]]:
        """List the store's packs, and add any that the index lacks to it, in memory.

        Return (listing entry by pack name, names of the packs that could not be read).
        """

        def read(pack: bytes) -> bool:
            try:
                with unreadable_as_damaged():
                    places = self._packs.table(pack, listed[pack].size)
            except DamagedError as error:
                unknown.add(pack)
                if isinstance(error.__cause__, ArchivedError):
                    archived[pack] = error.__cause__
                return True
            if places is not None:
                self._note(pack, listed[pack].size, places)
            return places is not None

        while True:
            unknown: set[bytes] = set()
            archived: dict[bytes, ArchivedError] = {}
            listed = self._packs.listed()
            # After the listing: gc publishes its new packs before it deletes the old.
            self.refresh(discover=False)
            known = {pair for sizes in self._indexed_sizes() for pair in sizes.items()}
            new = [pack for pack, entry in listed.items() if (pack, entry.size) not in known]
            all_there = all(map_parallel(read, new, self._backend.workers))
            if archived and not self.archived:
                cause = archived[min(archived)]
                log.warning("The index lacks an archived pack, so blobs may seem absent. %s", cause)
            self.archived = archived
            if all_there:
                self._note_if_rebuilt()
                return listed, unknown

    def _note_if_rebuilt(self) -> None:
        """If the index was lost or damaged, mark it so that writers check for lost chunks.

        Packs may have been lost along with it. The mark is an entry for a pack that does not exist.
        """
        assert self._catalog is not None
        is_sound = self.has_catalog and len(self._tables()) == len(self._catalog[1])
        if not (is_sound or _FORGOTTEN_PACK in self._unlisted) and any(self._backend.list(RECIPES)):
            key = bytes(self._packs.layout.digest_length // 2) + PIECE  # no table may be empty
            self._note(_FORGOTTEN_PACK, 0, [Place(key, _FORGOTTEN_PACK, 0, 0, 0, 0)])

    def scan(self, use: Callable[[Iterator[Place]], T], prefix: bytes = b"") -> T:
        """Return `use(the place of each indexed chunk whose key starts with prefix)`.

        The places come in key order. If a table turns out to be damaged, `use` is called afresh.
        """

        def read(tables: list[IndexTable]) -> T:
            rows = self._merged(tables, before | self._unlisted, prefix)
            return use(map(Place._make, map(self._packs.row.unpack, rows)))

        before = self._unlisted.copy()  # A thread may publish these meanwhile.
        return self._over_tables(read)

    def _merged(
        self, tables: Iterable[IndexTable], fresh: dict[bytes, _Unlisted], prefix: bytes = b""
    ) -> Iterator[bytes]:
        """Yield in order, and once each, the raw rows that start with `prefix`."""
        pack = self._packs.row.pack
        new = sorted(pack(*place) for held in fresh.values() for place in held.places.values())
        merged = heapq.merge(new, *(table.scan(prefix) for table in tables))
        return (row for row, _ in itertools.groupby(merged) if row.startswith(prefix))

    def add(self, pack: bytes, size: int, places: Iterable[Place]) -> None:
        """Index a newly written pack in memory, and save the index once many have piled up."""
        self._note(pack, size, places)
        unlisted = self._unlisted.copy().values()
        rows = sum(len(held.places) for held in unlisted)
        many = rows >= _MOST_UNLISTED_ROWS or len(unlisted) >= _MOST_UNLISTED_PACKS
        if many and not self._publishing:
            self.publish()

    def _note(self, pack: bytes, size: int, places: Iterable[Place]) -> None:
        self._unlisted[pack] = _Unlisted(size, {place.key: place for place in places})

    def publish(self) -> None:
        """Write a new index table for the packs that are so far indexed only in memory.

        If the store refuses the write, that is only logged, since it just slows later lookups.
        """
        if not self._unlisted:
            return
        try:
            self._publishing = True
            self._replace()
        except UnreachableError:
            raise
        except StoreError as error:
            log.info("The index of %s was not updated. %s", self._backend.location, error)
        finally:
            self._publishing = False

    def compact(self, deleted: Set[bytes]) -> None:
        """Remove the `deleted` packs from the index, and delete unused index tables. For gc."""
        for pack in deleted:
            self._unlisted.pop(pack, None)
        outdated = self._over_tables(
            lambda tables: [table for table in tables if not deleted.isdisjoint(table.header.packs)]
        )
        for table in outdated:
            self._replace(table, deleted)
        if self._unlisted or self._broken:
            self._replace()
        keys = {entry.key for entry in self._backend.list(INDEX)}
        self.refresh(discover=False)
        unused = keys - {table.key for table in self._tables()}
        self._backend.delete([key for key in unused if _IS_TABLE_NAME(key.removeprefix(INDEX))])

    def whole(self, packs: Mapping[bytes, KeyEntry]) -> dict[bytes, KeyEntry]:
        """Return those `packs` that still have the size that the index recorded for them.

        This leaves out any pack that has been truncated.
        """
        known = self._indexed_sizes() if packs else []
        return {
            pack: entry
            for pack, entry in packs.items()
            if any(sizes.get(pack) == entry.size for sizes in known)
        }

    def covered(self) -> set[bytes]:
        """The packs that the index has rows for, whether or not they still exist."""
        return set[bytes]().union(*self._indexed_sizes())

    def _indexed_sizes(self) -> list[dict[bytes, int]]:
        """Return {pack: size} for the packs indexed only in memory, then for each index table."""
        sizes, unlisted = self._with_unlisted(lambda tables: [t.header.packs for t in tables])
        return [{pack: held.size for pack, held in unlisted.items()}, *sizes]

    def _replace(self, only: IndexTable | None = None, deleted: Set[bytes] = frozenset()) -> None:
        """Write a new index table, and put it in the catalog in place of the tables it merges.

        It merges the packs indexed only in memory with the table `only`, or by default with the
        smallest tables. The `deleted` packs are left out.
        """

        def merge(tables: list[IndexTable]) -> tuple[list[IndexTable], dict[str, int]]:
            fresh.update(self._unlisted)
            rows = sum(len(held.places) for held in fresh.values())
            old = [table for table in tables if table is only] if only else _smallest(tables, rows)
            return old, self._write(old, fresh, deleted)

        fresh: dict[bytes, _Unlisted] = {}
        self.refresh(discover=False)
        old, new = self._over_tables(merge)
        for _ in range(_ATTEMPTS):
            assert self._catalog is not None
            version, tables = self._catalog
            rows = {table.name: table.rows for table in tables if table.name not in self._broken}
            if any(table.name not in rows for table in old) and not new.keys() & rows:
                old, new = [], self._write([], fresh, deleted)  # another writer has merged them
            for table in old:
                rows.pop(table.name, None)
            swapped = self._backend.swap(CATALOG, json.dumps(rows | new).encode(), version)
            self.refresh(discover=False)
            if swapped:
                for pack in fresh:
                    self._unlisted.pop(pack, None)
                self._drop(old)
                return

    def _write(
        self, old: Sequence[IndexTable], fresh: dict[bytes, _Unlisted], deleted: Set[bytes]
    ) -> dict[str, int]:
        row, name = self._packs.row, os.urandom(12).hex()
        key = INDEX + name
        sizes = {pack: size for table in old for pack, size in table.header.packs.items()}
        sizes |= {pack: held.size for pack, held in fresh.items()}
        if not (sizes := {pack: size for pack, size in sizes.items() if pack not in deleted}):
            return {}
        for table in old:
            table.buckets.clear()

        def rows() -> Iterator[bytes]:
            merged = self._merged(old, fresh)
            return (
                (raw for raw in merged if row.unpack(raw)[1] not in deleted) if deleted else merged
            )

        count = sum(len(held.places) for held in fresh.values()) + sum(table.rows for table in old)
        if deleted:  # Reading the rows twice saves holding them.
            count = sum(1 for _ in rows())
        bits = min((count // (_ROWS_PER_BUCKET + 1)).bit_length(), MAX_BITS)
        with _encoded(lambda file: write_table(file, key, rows(), bits, sizes), count) as encoded:
            self._backend.write_file(key, *encoded)
            if self._cache:
                with suppress(StoreError):
                    self._cache.write_file(name, *encoded)
        return {name: count}

    def _drop(self, old: Sequence[IndexTable]) -> None:
        with suppress(StoreError):
            if self._cache:
                used = {table.name for table in self._tables()}
                cached = (entry.key for entry in self._cache.list("", lambda folder: False))
                self._cache.delete([name for name in cached if name not in used])
            else:
                self._backend.delete([table.key for table in old])

    def _tables(self) -> list[IndexTable]:
        if self._catalog is None:
            self.refresh()
        assert self._catalog is not None
        return [table for table in self._catalog[1] if table.name not in self._broken]

    def _over_tables(self, work: Callable[[list[IndexTable]], T]) -> T:
        """Return `work(index tables)`. If a table is damaged, reindex its packs and retry."""
        while True:
            try:
                return work(self._tables())
            except DamagedTableError as error:
                self._broken.add(error.args[0].name)
            self.discover()

    def _with_unlisted(
        self, work: Callable[[list[IndexTable]], T]
    ) -> tuple[T, dict[bytes, _Unlisted]]:
        # Look before the tables, as a thread may publish these, and after, as it may find more.
        before = self._unlisted.copy()
        return self._over_tables(work), before | self._unlisted


@contextmanager
def _encoded(write: Callable[[IO[bytes]], int], rows: int) -> Iterator[tuple[IO[bytes], int]]:
    """Yield a file that `write` has filled, and its size. A large one is on disk, if it fits."""
    with ExitStack() as files:
        file: IO[bytes] | None = None
        if rows > _MOST_ROWS_TO_ENCODE_IN_MEMORY:
            release_freed_memory()  # A large merge is the peak of a long write's memory.
            try:
                size = write(file := files.enter_context(tempfile.TemporaryFile()))
            except CasError:
                raise
            except OSError:  # gc must work on a full disk, so memory has to do.
                file = None
                with suppress(OSError):
                    files.close()
        if file is None:
            size = write(file := io.BytesIO())
        yield file, size


def _smallest(tables: list[IndexTable], rows: int) -> list[IndexTable]:
    """Choose the small index tables to merge with `rows` new rows.

    Merging tables of similar size keeps them few, without rewriting large ones often.
    """
    chosen = []
    for table in sorted(tables, key=lambda table: table.rows):
        if table.rows > 2 * rows or table.rows + rows > _MOST_ROWS_TO_MERGE:
            break
        chosen.append(table)
        rows += table.rows
    return chosen


def _parse_catalog(data: bytes) -> dict[str, int] | None:
    """Parse the catalog file into {index table name: row count}. Return None if it is damaged."""
    with suppress(ValueError, RecursionError, AttributeError):
        tables: dict[str, int] = json.loads(data)
        if all(_IS_TABLE_NAME(name) and type(n) is int and n > 0 for name, n in tables.items()):
            return tables
    return None
