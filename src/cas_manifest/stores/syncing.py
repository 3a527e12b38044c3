"""Getting written bytes onto the disk."""

import os
import sys
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from cas_manifest.stores.backend import Chunk

_BYTES_PER_FLUSH = 8 * 1024 * 1024


def sync_path(path: str) -> None:
    """Flush one file, or the names in one folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file_system(folder: str) -> None:
    """Flush all of the file system that holds `folder`: far cheaper than a flush for each file."""
    if sys.platform == "linux":
        import ctypes

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(descriptor)
    else:
        os.sync()


def flushing(chunks: Iterable[Chunk], descriptor: int) -> Generator[Chunk, None, None]:
    """`chunks`, for a caller that writes them to `descriptor`, with the disk keeping pace.

    A sync afterwards finds little left to do, and the file does not fill the page cache. Close
    this before the descriptor.
    """
    if sys.platform != "linux":
        yield from chunks
        return
    under_way: Future[None] | None = None
    unflushed = 0
    with ThreadPoolExecutor(1) as thread:
        for chunk in chunks:
            yield chunk
            # This starts the writing of dirty pages, and drops those that have been written.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            unflushed += len(chunk)
            if unflushed > _BYTES_PER_FLUSH and (under_way is None or under_way.done()):
                if under_way:
                    under_way.result()  # a failed write is reported once, so here or never
                under_way, unflushed = thread.submit(os.fdatasync, descriptor), 0
        if under_way:
            under_way.result()
