"""Writing the objects that a store lacks: each as its own file ("loose"), or into packs."""

import itertools
import os
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from cas_manifest.backends.folder import FolderBackend
from cas_manifest.errors import ErasedError, MissingObjectError, SourceError, StoreError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import Layout
from cas_manifest.store.base import BaseStore
from cas_manifest.store.claims import Claims
from cas_manifest.store.objects import Use
from cas_manifest.store.stored import Listing, Stored, holds
from cas_manifest.support.disk import sync_path
from cas_manifest.support.ids import IdSet, in_id_order
from cas_manifest.support.parallel import batched, batched_by_size, map_by_size, map_parallel
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import Chunk, ChunkStream, Source, can_be_read_twice, read_source

if TYPE_CHECKING:
    from cas_manifest.store.packs.objects import PackedObjects
    from cas_manifest.store.packs.packer import Packer

T = TypeVar("T")
ReadEach = Callable[[Sequence[Stored], Use], None]
"""A function that passes each file's bytes to a callback, on any thread. It may skip a file."""
_Contents = Mapping[Stored, Callable[[], Iterable[Chunk]]]

_UPLOADS_PER_BATCH = 25_000
# A packer remembers each chunk until it ends.
_FILES_PER_PACKER = 25_000
_BYTES_PER_PACKER = 8 * 1024**3


class ObjectWriter:
    """Writes objects for a `Transaction`, and reports each to `claims` for protection from gc."""

    def __init__(self, store: BaseStore, claims: Claims) -> None:
        self._store = store
        self._claims = claims
        self._seen, self._unseen = Listing(), IdSet()
        """What `look_ahead` found in the store, and what it did not."""

    def look_ahead(self, sources: Iterable[Source]) -> None:
        """Hash `sources`, protect their ids from gc, and note which of them are stored loose."""
        ids = (Hashed(read_source(source), self._store.layout).drain() for source in sources)
        for batch in batched(in_id_order(ids), _UPLOADS_PER_BATCH):
            self._seen.update(found := self._claims.claim(batch, every=True, loose=True))
            self._unseen.update(object_id for object_id in batch if object_id not in found)

    def write_file(
        self, source: Source, extension: str, meter: Meter = SILENT, *, is_alone: bool = False
    ) -> tuple[Stored, bool]:
        """Store a source unpacked, reading it once. Return (object, whether it already existed)."""
        store, claims = self._store, self._claims
        if isinstance(folder := store.backend, FolderBackend):
            store.mark_if_own()
            return self._ingest(folder, source, None, extension, meter)
        store.object_cache.ensure()
        chunks = read_source(source, meter)
        stored, _ = ingest(store.object_cache.folder, store.layout, chunks, extension, replace=True)
        try:
            # gc's grace period protects a newly written object, so it needs no pin.
            if is_new := is_alone and self._would_be_young(stored):
                store.objects.write(stored, self._from_cache(stored))
                claims.wrote([stored.id])
            else:
                contents = {stored: partial(self._from_cache, stored)}
                is_new = bool(self.write_lacking([contents], sources={stored: source}))
        except ErasedError:
            store.object_cache.evict([stored])
            raise
        store.object_cache.added(stored.size, stored.id)
        return stored, not is_new

    def _would_be_young(self, stored: Stored) -> bool:
        """Whether this object can be written without first protecting it from gc.

        That is safe for a new object, which gc keeps for its grace period. It must be neither
        stored nor erased, and small enough to upload in one request.
        """
        objects = self._store.objects
        questions: Sequence[Callable[[], Container[str]]] = (
            lambda: objects.find([stored.id], loose=True),
            objects.absences.erased,
        )
        return stored.size <= objects.backend.largest_single_write and not any(
            map_parallel(lambda ask: stored.id in ask(), questions, objects.workers)
        )

    def _from_cache(self, stored: Stored) -> Iterator[Chunk]:
        try:
            yield from self._store.object_cache.objects.chunks(stored)
        except MissingObjectError:
            raise StoreError(
                f"The cache {self._store.root} was emptied during this put. Run it again."
            ) from None

    def _ingest(
        self, folder: FolderBackend, source: Source, size: int | None, extension: str, meter: Meter
    ) -> tuple[Stored, bool]:
        admit, layout = partial(self._claims.admit, source=source), self._store.layout
        chunks, heals = read_source(source, meter, size), self._claims.heals
        stored, was_there = ingest(folder, layout, chunks, extension, replace=heals, admit=admit)
        self._claims.wrote([stored.id])
        return stored, was_there

    def write_loose(
        self, sources: Sequence[Source], sizes: Sequence[int] | None, extension: str, meter: Meter
    ) -> list[Stored]:
        """Store each source as its own file. For a bucket, hash it, then reread it to upload."""
        store, indexes = self._store, range(len(sources))
        if sizes is None and not all(map(can_be_read_twice, sources)):
            return [self.write_file(source, extension, meter)[0] for source in sources]

        def size_of(at: int) -> int:
            return sizes[at] if sizes else 0

        def take(folder: FolderBackend, at: int) -> Stored:
            size = sizes[at] if sizes else None
            return self._ingest(folder, sources[at], size, extension, meter)[0]

        def identify(at: int) -> Stored:
            content = Hashed(read_source(sources[at]), store.layout)
            return Stored(content.drain(), extension, content.size)

        if isinstance(store.backend, FolderBackend):
            store.mark_if_own()
            workers = store.objects.workers
            return map_by_size(partial(take, store.backend), indexes, size_of, workers)
        files: list[Stored] = []
        for batch in batched(indexes, _UPLOADS_PER_BATCH):
            files += (found := map_by_size(identify, batch, size_of, 1))
            origins = dict(zip(found, (sources[at] for at in batch), strict=True))
            contents = {key: partial(self._read_again, origins[key], key, meter) for key in origins}
            sent = self.write_lacking([contents], sources=origins)
            meter.add(sum(stored.size for stored in found) - sum(stored.size for stored in sent))
        return files

    def _read_again(self, source: Source, stored: Stored, meter: Meter) -> Iterator[Chunk]:
        """Yield a source's bytes again, and raise at the end if they no longer match `stored`."""
        content = Hashed(read_source(source, meter), self._store.layout)
        yield from itertools.takewhile(lambda _: content.size <= stored.size, content)
        if (content.size, content.id) != (stored.size, stored.id):
            name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "A stream"
            raise SourceError(f"{name} changed while it was being stored. Run the put again.")

    def write_lacking(
        self,
        levels: Sequence[_Contents],
        done: Callable[[Stored], None] = lambda stored: None,
        sources: Mapping[Stored, object] = {},
    ) -> list[Stored]:
        """Write each object that has no unpacked file yet, and return those that were written.

        Each of `levels` maps objects to functions that give their bytes. One level is finished
        before the next begins, so that a manifest is written after what it refers to.
        """

        def write(level: _Contents, stored: Stored) -> None:
            if not holds(present, stored):
                objects.write(stored, level[stored]())
                written.append(stored)
            claims.wrote([stored.id])  # at once, since the next write may fail
            done(stored)

        objects, claims, written = self._store.objects, self._claims, list[Stored]()
        claims.announce(ids := {stored.id for level in levels for stored in level})
        for stored, source in sources.items():
            claims.admit(stored.id, source)
        # An id that comes again in a later batch is looked for then, as this batch writes it.
        unseen = {object_id for object_id in ids if object_id in self._unseen}
        self._unseen -= unseen
        present = {object_id: self._seen[object_id] for object_id in ids if object_id in self._seen}
        present |= claims.claim(ids - unseen - present.keys(), every=bool(sources), loose=True)
        for level in levels:
            claims.confirm()
            map_by_size(partial(write, level), list(level), lambda file: file.size, objects.workers)
        return written

    def write_packed(
        self, sources: Sequence[Source], sizes: Sequence[int] | None, extension: str, meter: Meter
    ) -> list[Stored]:
        """Store sources as chunks in packs. One that looks like a manifest gets its own file."""

        def keep_loose(at: int, chunks: Iterator[Chunk]) -> None:
            if sizes is None:  # With `sizes`, such files are reread below, in one batch.
                found[at] = self.write_file(ChunkStream(map(bytes, chunks)), extension)[0]

        found: dict[int, Stored] = {}
        for batch in _rounds(range(len(sources)), lambda at: sizes[at] if sizes else 0):
            with self._packing() as packer:
                for at in batch:
                    chunks = read_source(sources[at], meter, sizes[at] if sizes else None)
                    if stored := packer.add(chunks, partial(keep_loose, at), sources[at]):
                        found[at] = stored
            if sizes is None and found[0].packed and not packer.stored_bytes:
                self._claims.restart_grace(found[0])  # There may be no later manifest to do it.
        if sizes and (left := [at for at in range(len(sources)) if at not in found]):
            rest = [sources[at] for at in left], [sizes[at] for at in left]
            found.update(zip(left, self.write_loose(*rest, extension, SILENT), strict=True))
        return [found[at] for at in range(len(sources))]

    def write_known(
        self,
        files: Sequence[Stored],
        read: ReadEach,
        origin: BaseStore | None,
        meter: Meter,
        replace: bool,
    ) -> int:
        """Write objects with known ids, packed if `Stored.packed`. Return the bytes written."""

        def write_loose(stored: Stored, chunks: Iterable[Chunk]) -> None:
            if origin is not store:  # `casm pack` leaves such a file as it is
                store.objects.write(stored, chunks)
                loose.append(stored)

        def write(batch: Sequence[Stored], at: int, chunks: Iterable[Chunk]) -> None:
            self._claims.admit((stored := batch[at]).id)
            if packer and stored.packed:
                packer.add(meter.counting(chunks), partial(write_loose, stored), stored)
            else:
                write_loose(stored, meter.counting(chunks))

        store, loose, packed_bytes = self._store, list[Stored](), 0
        if any(stored.is_packed_manifest for stored in files) and not store.may_pack_manifests():
            files = [stored.as_a_file() for stored in files]
        for batch in _rounds(files, lambda file: file.size) if store.packed else [files]:
            packs = store.packed and any(stored.packed for stored in batch)
            try:
                with self._packing(replace) if packs else nullcontext() as packer:
                    if packer and origin is not None and origin is not store and origin.packed:
                        batch = packer.borrow(cast("PackedObjects", origin.objects), batch, meter)
                    read(batch, partial(write, batch))
            finally:
                self._claims.wrote(stored.id for stored in tuple(loose))
            packed_bytes += packer.stored_bytes if packer else 0
        return packed_bytes + sum(stored.size for stored in loose)

    def _packing(self, replace: bool = False) -> AbstractContextManager["Packer"]:
        from cas_manifest.store.packs.packer import packing

        return packing(cast("PackedObjects", self._store.objects), self._claims, mend=replace)


def _rounds(files: Iterable[T], size: Callable[[T], int]) -> Iterator[Sequence[T]]:
    return batched_by_size(files, size, _FILES_PER_PACKER, _BYTES_PER_PACKER)


def ingest(
    folder: FolderBackend,
    layout: Layout,
    chunks: Iterator[bytes],
    extension: str,
    *,
    replace: bool = False,
    admit: Callable[[str], None] = lambda object_id: None,
) -> tuple[Stored, bool]:
    """Hash `chunks` and store them as an object. Return (object, whether it already existed).

    `admit` is called with the id before the object is stored, and may raise to refuse it. The data
    is read only once, so the id is right even if the source changes meanwhile. A large file that is
    already stored with the right size is not checked or rewritten, unless `replace` is set.
    """
    with closing(cast(Generator[bytes, None, None], chunks)):
        first, second = next(chunks, b""), next(chunks, None)
        if second is None:
            admit(digest := layout.id_of(first))
            was_there = _write_unless_equal(folder, layout.key(digest, extension), first)
            return Stored(digest, extension, len(first)), was_there
        hashed = Hashed(itertools.chain((first, second), chunks), layout)
        staged = folder.stage(hashed)

    try:
        admit(hashed.id)
    except BaseException:
        folder.discard(staged)
        raise
    key = layout.key(hashed.id, extension)
    entry = folder.entry(key)
    was_there = entry is not None and entry.size == hashed.size
    if was_there and not replace and folder.touch(key):
        folder.discard(staged)
    else:
        if was_there:
            sync_path(staged)  # Or a power cut could lose an object that was safely on disk.
        folder.publish(staged, key)
    return Stored(hashed.id, extension, hashed.size), was_there


def _write_unless_equal(folder: FolderBackend, key: str, data: bytes) -> bool:
    was_there = False
    if os.access(folder.path(key), os.R_OK):  # For a new file, a failed read would cost far more.
        existing = folder.read(key, len(data))
        was_there = bool(existing and existing.size == len(data) and existing.data == data)
    if not (was_there and folder.touch(key)):
        folder.publish(folder.stage((data,), durable=was_there), key)
    return was_there
