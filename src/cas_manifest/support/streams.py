"""Reading and writing files and streams in chunks of bytes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, Literal, NamedTuple, Protocol, cast

from cas_manifest.errors import SourceError
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.progress import SILENT, Meter

CHUNK_BYTES = 1024 * 1024
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_FIRST_READ_BYTES = 64 * 1024  # For a small file, a larger buffer costs more than the read.


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | str: ...


Chunk = bytes | memoryview
FilePath = str | os.PathLike[str]
Source = FilePath | Readable | IO[Any]


class Copy(NamedTuple):
    """Bytes that lie somewhere, and a function that reads them."""

    size: int
    chunks: Callable[[], Iterator[Chunk]]


class ChunkStream:
    """Wraps chunks as a readable stream. Each read returns one chunk, whatever size is asked."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks: Iterator[Any] = filter(None, chunks)

    def read(self, size: int, /) -> bytes:
        return next(self._chunks, b"")


class RewindableStream(ChunkStream):
    """A stream that can be read again from its start, by calling `chunks` again."""

    def __init__(self, chunks: Callable[[], Iterable[bytes]]) -> None:
        super().__init__(())
        self._start = chunks

    def seekable(self) -> bool:
        return True

    def seek(self, position: Literal[0]) -> None:
        """Restart from the first chunk. `read_source` always calls this before it reads."""
        self._chunks = filter(None, self._start())


def write_each(descriptor: int, chunks: Iterable[Chunk]) -> None:
    """Write all of `chunks` to a file descriptor, continuing after partial writes."""
    for chunk in chunks:
        written = os.write(descriptor, chunk)
        while written < len(chunk):
            written += os.write(descriptor, memoryview(chunk)[written:])


def _read_small(path: FilePath, size: int) -> bytes | None:
    """The whole file, or None if it is larger than `size` or cannot be read."""
    try:
        descriptor = os.open(path, READ_FLAGS)
        try:
            data = os.read(descriptor, size)
            return None if os.read(descriptor, 1) else data
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None


def can_be_read_twice(source: Source) -> bool:
    if hasattr(source, "read"):
        return bool(getattr(source, "seekable", bool)())
    return isinstance(source, str | os.PathLike) and os.path.isfile(source)


def read_source(source: Source, meter: Meter = SILENT, size: int | None = None) -> Iterator[bytes]:
    """Yield the bytes of a file or a stream, in chunks.

    A seekable stream is read from its start, and its position is restored afterwards. Pass the
    expected `size` of a regular file to read a small one in fewer system calls.
    """
    is_small = size is not None and size < CHUNK_BYTES and not hasattr(source, "read")
    if is_small and (data := _read_small(cast(FilePath, source), size or 0)) is not None:
        meter.add(len(data))
        yield data
        return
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
        raise unreadable(name, error) from error


def unreadable(name: str, error: Exception) -> SourceError:
    return SourceError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.")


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
