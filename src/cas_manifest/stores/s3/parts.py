"""Cutting a stream into the parts of an upload, in a few buffers that are used over and over."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO

from cas_manifest.support.streams import Chunk

Body = mmap.mmap | IO[bytes] | bytes


class Parts(ExitStack):
    """Cuts parts of `size` bytes, which wait in temporary files unless `in_memory`."""

    def __init__(self, size: int, *, in_memory: bool) -> None:
        super().__init__()
        self._size = size
        self._in_memory = in_memory
        self._spare: list[mmap.mmap | IO[bytes]] = []

    def cut(self, chunks: Iterable[Chunk]) -> Iterator[Body]:
        """All but the last are of one size, which some servers demand."""
        part = None
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                if part is None:
                    part = self._empty_buffer()
                rest = rest[part.write(rest[: self._size - part.tell()]) :]
                if part.tell() == self._size:
                    part.seek(0)
                    yield part
                    part = None
        if isinstance(part, mmap.mmap):
            yield part[: part.tell()]
        elif part is not None:
            part.truncate()
            part.seek(0)
            yield part

    def sent(self, part: Body) -> None:
        """Let a part's buffer be used again."""
        if not isinstance(part, bytes):
            part.seek(0)
            self._spare.append(part)

    def _empty_buffer(self) -> mmap.mmap | IO[bytes]:
        if self._spare:
            return self._spare.pop()
        if self._in_memory:  # mapped, because malloc would keep a freed part for each thread
            return self.enter_context(mmap.mmap(-1, self._size, access=mmap.ACCESS_COPY))
        return self.enter_context(tempfile.TemporaryFile())
