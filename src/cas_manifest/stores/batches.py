"""Writing many objects that do not refer to one another, as part of one operation."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, cast

from cas_manifest.stores.base import Store
from cas_manifest.stores.guards.nesting import current_writer
from cas_manifest.stores.guards.writer import Writer
from cas_manifest.stores.objects import Stored, holds
from cas_manifest.support.parallel import batched_by_size, map_parallel
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import (
    CHUNK_BYTES,
    Chunk,
    ChunkStream,
    FilePath,
    Source,
    can_be_read_twice,
    read_small,
    read_source,
)

if TYPE_CHECKING:
    from cas_manifest.stores.packs.objects import PackedObjects
    from cas_manifest.stores.packs.packer import Packer

GATHERED_BYTES = 64 * 1024
# A packer remembers each chunk until it ends.
_FILES_PER_PACKER = 50_000
_BYTES_PER_PACKER = 8 * 1024**3


def add_blob(store: Store, source: Source, extension: str, meter: Meter) -> Stored:
    """Store the blob of a built-in class: packed if the store is."""
    if (writer := current_writer(store.guard)) and writer.gathers:
        chunks, start, size = read_source(source, meter), [], 0
        for chunk in chunks:
            start.append(bytes(chunk))
            if (size := size + len(chunk)) > GATHERED_BYTES:
                break
        else:
            return add_later(store, writer, b"".join(start), extension, source)
        if not can_be_read_twice(source):
            source, meter = ChunkStream(map(bytes, itertools.chain(start, chunks))), SILENT
    if not store.packed:
        return store.add_without_copy(source, extension, meter)
    loose: list[Stored] = []

    def otherwise(chunks: Iterator[Chunk]) -> None:
        loose.append(store.add(ChunkStream(map(bytes, chunks)), extension)[0])

    with store.writing() as writer:
        with _packing(store) as packer:
            stored = packer.add(read_source(source, meter), otherwise, source) or loose[0]
        if stored.packed and not packer.stored_bytes:
            writer.keep([stored])
    return stored


def add_later(
    store: Store, writer: Writer, data: bytes, extension: str | None, source: object = None
) -> Stored:
    """Store a little loose and unasked, which takes the fewest requests. A manifest has None."""

    def write() -> None:
        writer.admit(stored.id, source)
        store.objects.write(stored, [data])
        writer.wrote([stored.id], manifests=extension is None)
        if cache := store.own_cache():
            cache.keep(stored, data)

    stored = Stored(store.layout.new_hash(data).hexdigest(), extension or "", len(data))
    writer.later([stored.id], write)
    return stored


def add_blobs(
    store: Store, paths: Sequence[FilePath], sizes: Sequence[int], meter: Meter
) -> list[Stored]:
    """`add_blob` for many files, inside an operation that goes on to write their manifests."""
    if not store.packed:
        return store.add_files(paths, sizes, meter)

    def content(at: int) -> Iterable[Chunk]:
        data = read_small(paths[at], sizes[at]) if sizes[at] < CHUNK_BYTES else None
        if data is None:
            return read_source(paths[at], meter)
        meter.add(len(data))
        return (data,)

    found: list[Stored | None] = []
    for batch in _rounds(range(len(paths)), sizes.__getitem__):
        with _packing(store) as packer:
            found += [packer.add(content(at), lambda chunks: None, paths[at]) for at in batch]
    left = [at for at, stored in enumerate(found) if stored is None]
    loose = iter(store.add_files([paths[at] for at in left], [sizes[at] for at in left]))
    return [stored or next(loose) for stored in found]


def write_from(
    origin: Store,
    target: Store,
    files: Sequence[Stored],
    meter: Meter,
    at_hand: Callable[[Stored], bytes | None] = lambda stored: None,
    *,
    mend: bool = False,
) -> int:
    """Copy `files`, which are announced, hashing what is read. Gives the bytes written.

    Those `at_hand` are not read again.
    """

    def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield chunk
            meter.add(len(chunk))

    def copy(batch: Sequence[Stored]) -> int:
        def write(index: int, chunks: Iterable[Chunk]) -> None:
            data = at_hand(stored := batch[index])
            receiver.put(stored, counted(chunks if data is None else [data]))

        with receiving(target, batch, mend=mend) as receiver:
            if receiver.packer and origin.packed and origin is not target:
                batch = receiver.packer.borrow(cast("PackedObjects", origin.objects), batch, meter)
            origin.objects.read_each(batch, write, target.objects.workers)
        return receiver.stored_bytes

    batches = _rounds(range(len(files)), lambda at: files[at].size) if target.packed else None
    return sum(copy([files[at] for at in each]) for each in batches) if batches else copy(files)


class Receiver:
    """Takes files on any thread, each in the form that suits it."""

    def __init__(self, store: Store, writer: Writer, packer: "Packer | None") -> None:
        self._writer = writer
        self._objects = store.objects
        self.packer = packer
        self.loose: list[Stored] = []

    def put(self, stored: Stored, chunks: Iterable[Chunk]) -> None:
        """`chunks` must be right, or raise."""

        def write(chunks: Iterable[Chunk]) -> None:
            self._objects.write(stored, chunks)
            self.loose.append(stored)

        self._writer.admit(stored.id)
        self.packer.add(chunks, write, stored) if self.packer and stored.packed else write(chunks)

    @property
    def stored_bytes(self) -> int:
        packed = self.packer.stored_bytes if self.packer else 0
        return packed + sum(stored.size for stored in self.loose)


@contextmanager
def receiving(store: Store, files: Iterable[Stored], *, mend: bool = False) -> Iterator[Receiver]:
    """For some of `files`, which are announced. What was put is present when the block ends."""
    packs = store.packed and any(stored.packed for stored in files)
    with store.writing() as writer, _packing(store, mend) if packs else nullcontext() as packer:
        receiver = Receiver(store, writer, packer)
        try:
            yield receiver
        finally:
            writer.wrote(stored.id for stored in tuple(receiver.loose))


def write_manifests(store: Store, levels: Sequence[Mapping[Stored, bytes]], meter: Meter) -> None:
    """Write those that are absent. A level refers only to the levels before it."""

    def write(manifest: tuple[Stored, bytes]) -> None:
        if not holds(present, manifest[0]):
            store.objects.write(manifest[0], [manifest[1]])
        meter.add(1)

    with store.writing() as writer:
        present = writer.claim({stored.id for level in levels for stored in level}, loose=True)
        for level in levels:
            writer.confirm()
            map_parallel(write, level.items(), store.objects.workers)
            writer.wrote(stored.id for stored in level)


def _rounds(indexes: range, size: Callable[[int], int]) -> Iterator[list[int]]:
    return batched_by_size(indexes, size, _FILES_PER_PACKER, _BYTES_PER_PACKER)


@contextmanager
def _packing(store: Store, mend: bool = False) -> Iterator["Packer"]:
    from cas_manifest.stores.packs.packer import packing

    objects = cast("PackedObjects", store.objects)
    with store.writing() as writer, packing(objects, writer, mend=mend) as packer:
        yield packer
