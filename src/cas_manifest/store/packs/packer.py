"""Storing blobs as chunks, of which only the new ones are written.

The caller's thread reads and splits the data. Worker threads hash, compress and upload batches.
"""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from cas_manifest.errors import FormatError, IntegrityError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.manifest import may_be_manifest
from cas_manifest.store.absences import size_as_head
from cas_manifest.store.claims import Claims
from cas_manifest.store.config import check_config
from cas_manifest.store.guards.pins import stalled_writer_error
from cas_manifest.store.packs.codec import Encoder, cut
from cas_manifest.store.packs.files import pack_key, pin_name
from cas_manifest.store.packs.filling import Encoded, PackFiller
from cas_manifest.store.packs.objects import PackedObjects, has_recipe
from cas_manifest.store.packs.reading import ChunkReader, in_pack_order
from cas_manifest.store.packs.table import BLOB, MAX_CHUNK_BYTES, PIECE, Place
from cas_manifest.store.stored import PACKED_MANIFEST, Stored
from cas_manifest.support.compat import release_freed_memory
from cas_manifest.support.parallel import Background, map_parallel
from cas_manifest.support.progress import Meter
from cas_manifest.support.streams import Chunk, read_source

_BATCH_BYTES = 4 * 1024 * 1024
_BATCH_CHUNKS = 4096
_BATCHES_AT_ONCE = 5
_IDS_WORTH_REMEMBERING = 10_000


@dataclass(slots=True)
class _Borrowed:
    """A chunk that can be copied, still compressed, from another packed store."""

    origin: PackedObjects
    reader: ChunkReader
    blob: Stored
    place: Place


@dataclass(slots=True)
class _Pending:
    """A chunk in the queue. Storing its batch sets its `key` and drops its `source`."""

    key: bytes
    source: Chunk | _Borrowed | None


class Packer:
    """Stores blobs as chunks; thread-safe. The blobs are readable once the `packing` block ends.

    In a folder store, or when repairing, an existing chunk is verified before it is reused.
    """

    def __init__(self, objects: PackedObjects, claims: Claims, mend: bool) -> None:
        self._objects = objects
        self._claims = claims
        self._mend = mend
        reads_back = mend or claims.heals or not objects.remote
        self._checker = objects.reader(strict=True) if reads_back else None
        self._filler = PackFiller(objects.packs, objects.index, lambda pack: self._pin([pack]))
        self._background: Background[None] = Background(_BATCHES_AT_ONCE)
        self._lock = threading.Lock()
        self._batch: list[_Pending] = []
        self._batch_bytes = 0
        self._places: dict[bytes, Place | None] = {}
        self._relied: dict[bytes, bool] = {}
        claims.rechecks.append(partial(_recheck, objects, self._relied, self._filler.written))
        self._recipes: dict[Stored, list[_Pending]] = {}
        self._ids: list[str] = []
        self._erased: object = None
        self._heads: set[str] = set()
        self.stored_bytes = 0
        """The number of bytes written, which is set when the `packing` block ends."""

    def add(
        self,
        chunks: Iterable[Chunk],
        otherwise: Callable[[Iterator[Chunk]], None],
        source: object = None,
    ) -> Stored | None:
        """Add a blob to the packs, and return it as a `Stored`.

        Data that looks like a manifest is packed only if `source` is a packed manifest's `Stored`.
        For other such data, pass the bytes to `otherwise` and return None.
        """
        rest, start, size = iter(chunks), [], 0
        for chunk in rest:
            start.append(chunk)
            if (size := size + len(chunk)) > MAX_CHUNK_BYTES:
                break
        head = b"".join(start)
        extension = (
            PACKED_MANIFEST if isinstance(source, Stored) and source.is_packed_manifest else ""
        )
        if not extension and may_be_manifest(head):
            otherwise(itertools.chain([head], rest))
            return None
        if size <= MAX_CHUNK_BYTES:
            digest = self._objects.layout.new_hash(head).digest()
            self._claims.admit(digest.hex(), source)
            self._queue(digest + BLOB, head, size)
            stored = Stored(digest.hex(), "", size, packed=True)
        else:
            whole: Iterable[Chunk] = itertools.chain([head], rest)
            if self._may_be_erased(head, source):
                whole = self._admitted(whole, source)
            hashed = Hashed(whole, self._objects.layout)
            pieces = [self._queue(b"", piece, len(piece)) for piece in cut(hashed)]
            self._claims.admit(hashed.id, source)
            stored = Stored(hashed.id, extension, hashed.size, packed=True)
            self._recipes[stored] = pieces
        self._ids.append(stored.id)
        return stored

    def _may_be_erased(self, start: bytes, source: object) -> bool:
        if (erased := self._claims.erased()) is not self._erased:
            self._heads, self._erased = {erasure.head for erasure in erased.values()}, erased
        if not erased or isinstance(source, Stored):  # whose id is known, and has been admitted
            return False
        sizes = {head for head in self._heads if head.startswith(size_as_head(0)[:-1])}
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            sizes &= {size_as_head(None), size_as_head(os.path.getsize(source))}
        return bool(sizes) or self._objects.head_digest(start) in self._heads

    def _admitted(self, chunks: Iterable[Chunk], source: object) -> Iterator[Chunk]:
        """Yield `chunks`, unless they make up an erased blob: then raise before yielding any.

        The data waits in a temporary file while its id is computed.
        """
        import tempfile

        with tempfile.TemporaryFile() as spool:
            hashed = Hashed(chunks, self._objects.layout)
            spool.writelines(hashed)
            self._claims.admit(hashed.id, source)
            yield from read_source(spool)

    def borrow(self, origin: PackedObjects, files: Sequence[Stored], meter: Meter) -> list[Stored]:
        """Copy blobs from the packed store `origin`, reading only the chunks that we lack.

        Return the `files` that were not copied because they are not packed in `origin`.
        """

        def queue(blob: Stored, place: Place) -> _Pending:
            meter.add(place.size)
            return self._queue(place.key, _Borrowed(origin, reader, blob, place), place.size)

        for blob in files:
            self._claims.admit(blob.id)
        reader, small = origin.reader(), origin.small_places(files)
        taken = {small[blob.id]: blob for blob in files if blob.id in small}
        for place in in_pack_order(taken):
            queue(taken[place], place)
        large = list(filter(has_recipe, files))
        recipes = map_parallel(origin.recipes.read, large, origin.workers)
        for blob, places in zip(large, recipes, strict=True):
            if places is not None:
                self._recipes[blob] = [queue(blob, place) for place in places]
        done = {blob.id for blob in (*taken.values(), *self._recipes)}
        self._ids += done
        return [blob for blob in files if blob.id not in done]

    def _queue(self, key: bytes, source: Chunk | _Borrowed, size: int) -> _Pending:
        pending = _Pending(key, source)
        with self._lock:
            self._batch.append(pending)
            self._batch_bytes += size
            if self._batch_bytes < _BATCH_BYTES and len(self._batch) < _BATCH_CHUNKS:
                return pending
            batch, self._batch, self._batch_bytes = self._batch, [], 0
        self._background.start(partial(self._store, batch))
        return pending

    def _store(self, batch: list[_Pending]) -> None:
        new_hash, sources = self._objects.layout.new_hash, {}
        for pending in batch:
            source, pending.source = pending.source, None
            assert source is not None
            if not (pending.key or isinstance(source, _Borrowed)):
                pending.key = new_hash(source).digest() + PIECE
            sources[pending.key] = source
        with self._lock:
            sources = {key: source for key, source in sources.items() if key not in self._places}
            self._places.update(dict.fromkeys(sources))
        for key, place in self._rely_on(sources).items():
            self._places[key] = place
            del sources[key]
        for place in self._filler.add(_encoded(sources)):
            self._places[place.key] = place

    def _rely_on(self, keys: Collection[bytes]) -> dict[bytes, Place]:
        """Return the location of each chunk in `keys` that is already stored.

        Their packs are protected from gc, so that the caller need not write these chunks again.
        """
        known = self._objects.index.lookup(keys)
        if packs := {place.pack for place in known if place.pack not in self._relied}:
            self._pin(packs)
            present = self._present(packs)  # Look after pinning, or gc could come between.
            self._relied.update((pack, pack in present) for pack in packs)
        whole = [place for place in known if self._relied[place.pack]]
        if self._checker:
            return {key: read.place for key, read in self._checker.read_at(whole).items()}
        return {place.key: place for place in whole}

    def _pin(self, packs: Iterable[bytes]) -> None:
        self._claims.announce([pin_name(pack) for pack in packs])

    def _present(self, packs: set[bytes]) -> Collection[bytes]:
        return self._objects.whole_packs(packs, online=True)

    def _close(self) -> None:
        self._store(self._batch)
        list(self._background.finish())
        self._filler.close()
        self.stored_bytes = sum(self._filler.written.values()) + self._write_recipes()
        self._claims.confirm()
        if len(self._ids) <= _IDS_WORTH_REMEMBERING:
            self._claims.wrote(self._ids)
        else:
            self._claims.wrote(blob.id for blob in self._recipes)
            self._claims.wrote_to_packs(self._ids)

    def _write_recipes(self) -> int:
        def write(blob: Stored) -> int:
            places = (self._places[piece.key] for piece in self._recipes[blob])
            return recipes.write(blob, filter(None, places))

        recipes, ids = self._objects.recipes, [blob.id for blob in self._recipes]
        workers = self._objects.workers
        # A repair pins no blob: if `casm pack` were killed, the pin would keep them loose.
        if not self._mend:
            self._claims.announce(ids)
        present = {(blob.id, blob.size) for blob in recipes.find(ids, online=True)}
        there = [blob for blob in self._recipes if (blob.id, blob.size) in present]
        sound = set(itertools.compress(there, map_parallel(self._can_keep_recipe, there, workers)))
        self._claims.confirm()  # after the last read, during which this process may have slept
        lacking = [blob for blob in self._recipes if blob not in sound]
        return sum(map_parallel(write, lacking, workers))

    def _can_keep_recipe(self, blob: Stored) -> bool:
        """Whether the blob's stored list of chunks is readable, and need not be written again."""
        with suppress(IntegrityError):
            return not self._mend and self._objects.recipes.read(blob) is not None
        return False


def _recheck(objects: PackedObjects, relied: dict[bytes, bool], written: dict[bytes, int]) -> None:
    """Raise if gc has deleted a pack that a packer wrote, or whose chunks it reused."""
    packs = {*written, *(pack for pack, was_there in relied.copy().items() if was_there)}
    if lost := packs - objects.packs.existing(packs).keys():
        raise stalled_writer_error(pack_key(min(lost)), objects.backend.location)


def _encoded(sources: dict[bytes, Chunk | _Borrowed]) -> Iterator[Encoded]:
    own = {key: data for key, data in sources.items() if not isinstance(data, _Borrowed)}
    results = Encoder().encode_all((data, key.endswith(BLOB)) for key, data in own.items())
    for (key, data), (codec, stored) in zip(own.items(), results, strict=True):
        yield key, len(data), codec, stored
    borrowed = [source for source in sources.values() if isinstance(source, _Borrowed)]
    found = borrowed[0].reader.read([chunk.place for chunk in borrowed]) if borrowed else {}
    for chunk in borrowed:
        if (read := found.get(chunk.place.key)) is None:
            raise chunk.origin.loss(chunk.blob, chunk.place, chunk.reader)
        yield read.place.key, read.place.size, read.place.codec, read.stored


@contextmanager
def packing(objects: PackedObjects, claims: Claims, *, mend: bool = False) -> Iterator[Packer]:
    objects.index.refresh()
    # The store may have been recreated as plain. In a bucket, having an index rules that out.
    in_doubt = not (objects.remote and objects.index.has_catalog)
    if in_doubt and not check_config(objects.backend, objects.layout).packed:
        raise FormatError(
            f"{objects.backend.location} is no longer the packed store that was opened, so "
            "nothing was stored. Open it again."
        )
    packer = Packer(objects, claims, mend)
    try:
        yield packer
        packer._close()
    finally:
        packer._background.abandon()
    del packer._filler  # which refers back, so that all would wait for the cycle collector
    if len(packer._ids) > _IDS_WORTH_REMEMBERING:
        release_freed_memory()
