"""The objects of a packed store: plain files, small blobs in packs, and large blobs as chunks."""

import itertools
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from operator import attrgetter

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.errors import (
    ArchivedError,
    CasError,
    IntegrityError,
    MissingObjectError,
    StoreError,
)
from cas_manifest.format.hashing import corrupt, verified
from cas_manifest.format.layout import Layout
from cas_manifest.store.objects import Objects, Parts, Use
from cas_manifest.store.packs.files import Packs, Recipes
from cas_manifest.store.packs.index import ChunkIndex
from cas_manifest.store.packs.reading import ChunkReader, in_pack_order, windows
from cas_manifest.store.packs.table import BLOB, MAX_CHUNK_BYTES, Place, blob_key
from cas_manifest.store.stored import AnyFiles, Files, Listing, Stored, grouped
from cas_manifest.support.ids import IdList, in_id_order
from cas_manifest.support.parallel import batched, map_ahead, map_by_size, map_parallel
from cas_manifest.support.streams import CHUNK_BYTES, Chunk

_BLOBS_AT_ONCE = 50_000
_RECIPES_AT_ONCE = 1000
_REGION_BYTES = 256 * 1024
_STREAMED_BYTES = 8 * 1024 * 1024
"""The size of a request for part of a large blob. Smaller ones load the server more."""
_WINDOWS_AHEAD = 7
_RUNS_AT_ONCE = 4


def has_recipe(stored: Stored) -> bool:
    return stored.packed and stored.size > MAX_CHUNK_BYTES


def small_blobs(places: Iterable[Place], packs: Mapping[bytes, KeyEntry]) -> Collection[Stored]:
    """Return the small blobs among the chunks at `places`, counting only those in `packs`.

    A blob's modification time is that of the newest pack that holds it.
    """
    blobs: dict[bytes, Stored] = {}
    for key, pack, _, _, size, _ in places:
        if (entry := packs.get(pack)) and key.endswith(BLOB):
            blob = Stored(key[:-1].hex(), "", size, entry.modified, True)
            blobs[key] = max(blob, blobs.get(key, blob))
    return blobs.values()


class PackedObjects(Objects):
    """Reads a packed store's objects by id. `table_cache` is a local cache for its index."""

    packed = True

    def __init__(self, backend: Backend, layout: Layout, table_cache: Backend | None) -> None:
        super().__init__(backend, layout)
        self.packs = Packs(backend, layout)
        self.recipes = Recipes(backend, layout)
        self.index = ChunkIndex(self.packs, table_cache)

    def reader(self, *, strict: bool = False) -> ChunkReader:
        return ChunkReader(self.packs, self.index, strict=strict)

    def scan(self, id_prefix: str = "") -> Iterator[Stored]:
        # Loose files first: `casm pack` deletes one only when its packed form is there.
        yield from self.loose(id_prefix)
        yield from self._scan_packed(id_prefix)

    def _scan_packed(self, id_prefix: str) -> Iterator[Stored]:
        def collect(places: Iterator[Place]) -> Listing:
            copies = (group for _, group in itertools.groupby(places, attrgetter("key")))
            return Listing((blob.id, (blob,)) for own in copies for blob in small_blobs(own, packs))

        yield from (stored for stored, _ in self.recipes.scan(id_prefix))
        packs = self.index.whole(self.index.discover()[0])
        found = self.index.scan(collect, bytes.fromhex(id_prefix[: len(id_prefix) // 2 * 2]))
        yield from (blob for (blob,) in found.values() if blob.id.startswith(id_prefix))

    def ids_by_shard(self) -> Iterator[tuple[str, list[str]]]:
        loose = dict(super().ids_by_shard())
        packed = in_id_order(stored.id for stored in self._scan_packed(""))
        for shard, ids in itertools.groupby(packed, self.layout.shard_of):
            yield shard, sorted([*loose.pop(shard, ()), *(blob[len(shard) :] for blob in ids)])
        yield from loose.items()

    def find(
        self, ids: Iterable[str], *, every: bool = False, loose: bool = False, online: bool = False
    ) -> Files:
        found: Files = {}
        for batch in batched(self.well_formed(ids), _BLOBS_AT_ONCE):
            found |= super().find(batch, every=every, online=online)
            if not loose:
                wanted = (blob for blob in batch if every or blob not in found)
                grouped(self._indexed(wanted, every, online=online), found)
                wanted = (blob for blob in batch if _may_have_recipe(found.get(blob), every))
                grouped(self.recipes.find(wanted, online=online), found)
                if lacking := [blob for blob in batch if blob not in found]:
                    self.index.discover()
                    grouped(self._indexed(lacking, online=online), found)
        return found

    def known_blobs(self, ids: Collection[str]) -> Files:
        found: Files = grouped(self._indexed(ids), {})
        large = self.recipes.find(blob for blob in ids if blob not in found)
        return grouped((stored for stored in large if not stored.is_packed_manifest), found)

    def lacking(self, blobs: Collection[str], likely_loose: Collection[str] = ()) -> set[str]:
        if not (rest := set(blobs) - self.find(likely_loose, loose=True).keys()):
            return rest
        return super().lacking(rest - self.known_blobs([*self.well_formed(rest)]).keys())

    def _indexed(
        self, ids: Iterable[str], every: bool = True, *, online: bool = False
    ) -> Collection[Stored]:
        places = self.index.lookup(list(map(blob_key, ids)), every=every)
        packs = self.whole_packs({place.pack for place in places}, online=online)
        return small_blobs(places, packs)

    def whole_packs(self, packs: Set[bytes], *, online: bool = False) -> dict[bytes, KeyEntry]:
        """Return those of `packs` that exist now and are not truncated."""
        whole = self.index.whole(self.packs.existing(packs))
        return self.packs.online(whole) if online else whole

    def unsearched(self) -> ArchivedError | None:
        return next(iter(self.index.archived.values()), None)

    def lost_chunks(self, keys: Collection[bytes], *, online: bool = False) -> set[bytes]:
        """Return the chunk `keys` that no pack holds. `online` ignores packs in cold storage."""
        self.index.discover()
        places = self.index.lookup(keys)
        packs = self.whole_packs({place.pack for place in places}, online=online)
        return set(keys).difference(place.key for place in places if place.pack in packs)

    def complete(self, found: Files) -> Files:
        large = [stored for files in found.values() for stored in files if has_recipe(stored)]
        if not large:
            return found
        self.index.refresh()
        whole = self.index.whole(self.packs.listed())
        # These are the packs that the listing alone shows to be readable.
        packs = {pack for pack, entry in whole.items() if entry.archived is False}
        # Each recipe costs a request, so a bucket's are read only if a pack is gone or archived.
        if self.remote and self.index.covered() <= packs:
            return found

        def moved_chunks(stored: Stored) -> set[bytes] | None:
            """Return the keys of a blob's chunks that are no longer where its recipe says.

            Return None if the recipe cannot be read.
            """
            with suppress(IntegrityError, ArchivedError):
                if places := self.recipes.read(stored):
                    return {place.key for place in places if place.pack not in packs}
            return None

        for batch in batched(large, _RECIPES_AT_ONCE):
            moved = map_parallel(moved_chunks, batch, self.workers)
            keys = set[bytes]().union(*filter(None, moved))
            lost = self.lost_chunks(keys, online=True) if keys else set()
            for stored, own in zip(batch, moved, strict=True):
                if own is None or own & lost:
                    found.pop(stored.id, None)
        return found

    def small_places(self, files: Iterable[Stored], every: bool = True) -> dict[str, Place]:
        """Map the id of each packed, single-chunk blob in `files` to its location in a pack."""
        keys = [blob_key(stored.id) for stored in files if stored.packed and not has_recipe(stored)]
        return {place.key[:-1].hex(): place for place in self.index.lookup(keys, every=every)}

    def in_reading_order(self, files: AnyFiles) -> Iterable[str]:
        # In any other order, each batch would read a little of every pack.
        if len(files) <= _BLOBS_AT_ONCE:
            return files
        regions, others = defaultdict[tuple[bytes, int], IdList](IdList), IdList()
        for batch in batched(in_id_order(files), _BLOBS_AT_ONCE):
            places = self.small_places(stored for blob in batch for stored in files[blob])
            for blob in batch:
                at = places.get(blob)
                (regions[at.pack, at.offset // _REGION_BYTES] if at else others).append(blob)
        return itertools.chain(others, *(regions[region] for region in sorted(regions)))

    def read_each(
        self, files: Sequence[Stored], use: Use, workers: int = 1, *, strict: bool = False
    ) -> None:
        def read_small(run: list[Place]) -> None:
            found, ready = reader.read(run), list[tuple[int, Chunk]]()
            for place in run:
                if read := found.get(place.key):
                    ready += [(at, read.data) for at in users[place]]
                else:
                    others.extend(users[place])
            map_parallel(lambda item: use(item[0], iter([item[1]])), ready, workers)

        def read_other(at: int) -> None:
            use(at, self._chunks(files[at], reader))

        reader, others = self.reader(strict=strict), list[int]()
        for batch in batched(range(len(files)), _BLOBS_AT_ONCE):
            places = self.small_places(files[at] for at in batch)
            users: defaultdict[Place, list[int]] = defaultdict(list)
            for at in batch:
                place = places.get(files[at].id) if files[at].packed else None
                (users[place] if place else others).append(at)
            # Creating a file mostly waits for the file system, so runs are used on threads too.
            runs = windows(in_pack_order(users))
            map_parallel(read_small, runs, _RUNS_AT_ONCE if workers == 1 else 1)
        map_by_size(read_other, others, lambda at: files[at].size, max(workers, self.workers))

    def chunks(self, stored: Stored) -> Iterator[Chunk]:
        return self._chunks(stored, self.reader())

    def _chunks(self, stored: Stored, reader: ChunkReader) -> Iterator[Chunk]:
        """Yield a blob's bytes. If its plain file is missing try the packs, and vice versa."""
        chunks = self._as_given(stored, reader)
        try:
            first = next(chunks, b"")
        except (MissingObjectError, ArchivedError) as error:
            files = self.find([stored.id], online=isinstance(error, ArchivedError)).get(stored.id)
            if not files or (reader.strict and stored.packed and not files[0].packed):
                if not files and isinstance(error, MissingObjectError):
                    raise self.unsearched() or error from None
                raise
            first, chunks = b"", self._as_given(files[0], reader)
        yield first
        yield from chunks

    def _as_given(self, stored: Stored, reader: ChunkReader) -> Iterator[Chunk]:
        if not stored.packed:
            yield from self.loose_chunks(stored)
        elif has_recipe(stored):
            joined = self._joined(stored, self._recipe(stored), reader)
            yield from verified(joined, stored.id, self.layout, self.backend.location)
        elif place := self.small_places([stored], every=False).get(stored.id):
            yield from self._joined(stored, [place], reader)
        else:
            raise self._gone(stored)

    def patched(self, stored: Stored, path: str, held: Stored) -> Iterator[Chunk] | None:
        # In a bucket, scattered changes would cost a request each.
        if self.remote or not (has_recipe(stored) and has_recipe(held)):
            return None
        new, old, reader = self.recipes.read(stored), self.recipes.read(held), self.reader()
        if not (new and old):
            return None
        offsets = {place.key: start for start, place in _with_starts(old)}

        def shift(item: tuple[int, Place]) -> int | None:
            """Return the chunk's old offset minus its new one. None if the old blob lacks it."""
            start, place = item
            return offsets[place.key] - start if place.key in offsets else None

        def chunks() -> Iterator[Chunk]:
            with open(path, "rb", buffering=0) as file:
                for by, run in itertools.groupby(_with_starts(new), shift):
                    starts, places = zip(*run, strict=True)
                    if by is None:
                        yield from self._joined(stored, list(places), reader)
                        continue
                    end = starts[-1] + places[-1].size
                    for at in range(starts[0], end, CHUNK_BYTES):
                        yield os.pread(file.fileno(), min(CHUNK_BYTES, end - at), at + by)

        return verified(chunks(), stored.id, self.layout, self.backend.location)

    def _recipe(self, stored: Stored) -> list[Place]:
        if (places := self.recipes.read(stored)) is None:
            raise self._gone(stored)
        return places

    def parts(self, stored: Stored) -> Parts:
        if not stored.packed:
            return super().parts(stored)
        if not has_recipe(stored):
            return lambda *_: (0, b"".join(self.chunks(stored)))
        places, reader = self._recipe(stored), self.reader()
        starts = [0, *itertools.accumulate(place.size for place in places)]

        def read(start: int, length: int) -> tuple[int, bytes]:
            first, end = bisect_right(starts, start) - 1, bisect_left(starts, start + length)
            chunks = self._joined(stored, places[first:end], reader, whole=False)
            return starts[first], b"".join(chunks)

        return read

    def _joined(
        self, stored: Stored, places: list[Place], reader: ChunkReader, *, whole: bool = True
    ) -> Iterator[Chunk]:
        def read(run: list[Place]) -> list[Chunk]:
            hashed_later = whole and has_recipe(stored) and not reader.strict
            if hashed_later and (pieces := reader.joined(run)):
                return pieces
            found = reader.read(run)
            for place in run:
                if place.key not in found:
                    raise self.loss(stored, place, reader)
            return [b"".join(found[place.key].data for place in run)]

        runs = windows(places, _STREAMED_BYTES)
        return itertools.chain.from_iterable(map_ahead(read, runs, _WINDOWS_AHEAD))

    def loss(self, stored: Stored, place: Place, reader: ChunkReader) -> CasError:
        """Return the error to raise when `reader` could not read the blob's chunk at `place`."""
        fault = reader.faults.get(place.key)
        if isinstance(fault, StoreError):
            return fault
        if not fault and (archived := self.unsearched()):
            return archived
        if not fault and not any(self.recipes.find([stored.id])):
            return self._gone(stored)
        return corrupt(stored.id, self.backend.location, fault or "a pack with part of it is gone")

    def shares_a_file(self, stored: Stored) -> bool:
        return stored.packed and not has_recipe(stored)

    def delete(self, files: Iterable[Stored]) -> None:
        loose, packed = itertools.tee(files)
        keys = [self.key(stored) for stored in loose if not stored.packed]
        keys += [self.recipes.key(stored) for stored in packed if has_recipe(stored)]
        self.backend.delete(keys)

    def settle(self) -> None:
        self.index.publish()


def _with_starts(places: list[Place]) -> Iterator[tuple[int, Place]]:
    """Pair each of a blob's chunks with its offset in the blob."""
    starts = itertools.accumulate((place.size for place in places), initial=0)
    return zip(starts, places, strict=False)


def _may_have_recipe(files: tuple[Stored, ...] | None, every: bool) -> bool:
    return not files or (every and not any(stored.packed for stored in files))
