"""Bringing a user's file or stream into a folder of objects, in one pass."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import IO, Any, Protocol

from cas_manifest.errors import SourceError
from cas_manifest.progress import SILENT, Meter
from cas_manifest.stores.hashing import Hashed
from cas_manifest.stores.layout import Layout
from cas_manifest.stores.local_backend import CHUNK_BYTES, READ_FLAGS, LocalBackend
from cas_manifest.stores.local_paths import local_path
from cas_manifest.stores.objects import Stored
from cas_manifest.stores.syncing import sync_path

_FIRST_READ_BYTES = 64 * 1024  # a larger buffer costs a small file more than the read does


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | str: ...


FilePath = str | os.PathLike[str]
Source = FilePath | Readable | IO[Any]


def ingest(
    folder: LocalBackend,
    layout: Layout,
    source: Source,
    extension: str,
    meter: Meter = SILENT,
    *,
    replace: bool = False,
) -> tuple[Stored, bool]:
    """Store `source`, and say whether it was there already.

    The bytes that are hashed are the bytes that are written, so a source that changes meanwhile
    still gets the right id. A large file of the right size is trusted, unless `replace`.
    """
    with closing(read_source(source, meter)) as chunks:  # type: ignore[type-var]
        first = next(chunks, b"")
        second = next(chunks, None)
        if second is None:
            return _ingest_bytes(folder, layout, first, extension)
        hashed = Hashed(itertools.chain((first, second), chunks), layout)
        staged = folder.stage(hashed)

    key = layout.key(hashed.id, extension)
    entry = folder.entry(key)
    duplicate = entry is not None and entry.size == hashed.size
    if duplicate and not replace and folder.touch(key):
        folder.discard(staged)
    else:
        if duplicate:
            sync_path(staged)  # never swap a file that is on disk for one that is not yet
        folder.publish(staged, key)
    return Stored(hashed.id, extension, hashed.size), duplicate


def ingest_file(
    folder: LocalBackend,
    layout: Layout,
    path: FilePath,
    likely_size: int,
    meter: Meter = SILENT,
    *,
    replace: bool = False,
) -> Stored:
    """`ingest` for one of many regular files, most of which are too small to be worth streaming."""
    data = _read_small(path, likely_size) if likely_size < CHUNK_BYTES else None
    if data is None:
        return ingest(folder, layout, path, "", meter, replace=replace)[0]
    meter.add(len(data))
    return _ingest_bytes(folder, layout, data, "")[0]


def _read_small(path: FilePath, size: int) -> bytes | None:
    """All of a file, or None if it has grown or cannot be read, which `ingest` will explain."""
    try:
        descriptor = os.open(path, READ_FLAGS)
        try:
            data = os.read(descriptor, size)
            return None if os.read(descriptor, 1) else data
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None


def _ingest_bytes(
    folder: LocalBackend, layout: Layout, data: bytes, extension: str
) -> tuple[Stored, bool]:
    digest = layout.new_hash(data).hexdigest()
    key = layout.key(digest, extension)
    duplicate = False
    if os.access(folder.path(key), os.R_OK):  # for a new file, much cheaper than a failed read
        existing = folder.read(key, len(data))
        duplicate = bool(existing and existing.size == len(data) and existing.data == data)
    if not (duplicate and folder.touch(key)):
        folder.publish(folder.stage((data,), durable=duplicate), key)
    return Stored(digest, extension, len(data)), duplicate


def read_source(source: Source, meter: Meter = SILENT) -> Iterator[bytes]:
    """The bytes of a path or stream. A seekable stream is read from its start and put back."""
    if not isinstance(source, str | bytes | os.PathLike) and not hasattr(source, "read"):
        raise SourceError(f"Expected a path or a readable stream, not {type(source).__name__}.")
    if isinstance(source, str | os.PathLike) and not hasattr(source, "read"):
        source = local_path(source, error=SourceError)
    try:
        if hasattr(source, "read"):
            yield from _read_stream(source, meter)
        else:
            with open(source, "rb", buffering=0) as file:
                yield from _read_to_end(file, meter)
    except (OSError, ValueError) as error:
        name = "the stream" if hasattr(source, "read") else repr(os.fspath(source)[:4096])
        cause = getattr(error, "strerror", None) or error
        raise SourceError(f"Cannot read {name}: {cause}.") from error


def _read_stream(stream: Any, meter: Meter) -> Iterator[bytes]:
    position = None
    with suppress(OSError, AttributeError):
        position = stream.tell()
    try:
        if position != 0:
            stream.seek(0)
    except (OSError, AttributeError):
        position = None
    try:
        yield from _read_to_end(stream, meter)
    finally:
        if position is not None:
            with suppress(OSError, AttributeError):
                stream.seek(position)


def _read_to_end(stream: Readable, meter: Meter) -> Iterator[bytes]:
    size = _FIRST_READ_BYTES
    while chunk := stream.read(size):
        data = chunk.encode() if isinstance(chunk, str) else bytes(chunk)
        meter.add(len(data))
        yield data
        if len(chunk) == size:
            size = CHUNK_BYTES
    if chunk is None:
        raise OSError("it is non-blocking and has not ended")
