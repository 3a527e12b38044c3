"""Getting written bytes onto the disk."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from cas_manifest.support.streams import Chunk

if sys.platform != "win32":
    import fcntl

_BYTES_PER_FLUSH = 8 * 1024 * 1024
_FAILED_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


def sync_descriptor(descriptor: int) -> None:
    """Flush an open file or folder. On macOS, `fsync` would leave it in the drive's own cache."""
    if sys.platform != "win32" and (full_sync := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, full_sync)
        except OSError as error:
            # File systems that lack it say so with all sorts of errors.
            if error.errno in _FAILED_WRITES:
                raise
        else:
            return
    os.fsync(descriptor)


def sync_path(path: str) -> None:
    """Flush one file, or the names in one folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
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
        sync_path(folder)  # which empties the drive's cache, for every file


def flushing(chunks: Iterable[Chunk], descriptor: int) -> Iterator[Chunk]:
    """`chunks`, for a caller that writes them to `descriptor`, with the disk keeping pace.

    A sync afterwards finds little left to do, and the file does not fill the page cache.
    """
    if sys.platform != "linux":
        yield from chunks
        return
    thread = ThreadPoolExecutor(1)
    under_way: Future[None] | None = None
    unflushed = 0
    try:
        for chunk in chunks:
            yield chunk
            unflushed += len(chunk)
            if unflushed > _BYTES_PER_FLUSH and (under_way is None or under_way.done()):
                if under_way:
                    under_way.result()  # a failed write is reported once, so here or never
                # Its own descriptor, so that a failed or interrupted write need not wait for it.
                under_way, unflushed = thread.submit(_flush_and_close, os.dup(descriptor)), 0
        if under_way:
            under_way.result()
    finally:
        thread.shutdown(wait=False)


def _flush_and_close(descriptor: int) -> None:
    try:
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)  # frees the written pages
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
