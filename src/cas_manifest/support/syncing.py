"""Getting written bytes onto the disk."""

import errno
import itertools
import mmap
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cas_manifest.support.streams import Chunk, write_all

if sys.platform != "win32":
    import fcntl

_CACHED_BYTES = 8 * 1024 * 1024
_BLOCK_BYTES = 8 * 1024 * 1024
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


def write_to_disk(descriptor: int, chunks: Iterable[Chunk]) -> None:
    """Fill a new file that will be synced. All but the start of it goes past the page cache.

    That saves the kernel a copy, leaves the sync little to do, and pushes nothing out of memory.
    """
    rest, room = iter(chunks), _CACHED_BYTES
    for chunk in rest:
        if len(chunk) > room and hasattr(os, "O_DIRECT"):
            write_all(descriptor, memoryview(chunk)[:room])
            _write_directly(descriptor, itertools.chain([memoryview(chunk)[room:]], rest))
            return
        write_all(descriptor, chunk)
        room -= len(chunk)


def _write_directly(descriptor: int, chunks: Iterable[Chunk]) -> None:
    """Direct writes take whole pages, so one block of them is filled while another is written."""
    cached = fcntl.fcntl(descriptor, fcntl.F_GETFL)

    def write(data: Chunk) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except OSError as error:
                # Some file systems take the flag and refuse the write. A full disk leaves part of
                # a page, and only a usual write then gives the true error.
                if error.errno != errno.EINVAL or fcntl.fcntl(descriptor, fcntl.F_GETFL) == cached:
                    raise
                fcntl.fcntl(descriptor, fcntl.F_SETFL, cached)

    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, cached | os.O_DIRECT)
    block, spare = mmap.mmap(-1, _BLOCK_BYTES), mmap.mmap(-1, _BLOCK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        under_way = thread.submit(write, b"")
        for chunk in (memoryview(each) for each in chunks):
            while chunk := chunk[block.write(chunk[: _BLOCK_BYTES - block.tell()]) :]:
                under_way.result()
                under_way = thread.submit(write, memoryview(block))
                block, spare = spare, block
                block.seek(0)
        under_way.result()
    fcntl.fcntl(descriptor, fcntl.F_SETFL, cached)
    write_all(descriptor, memoryview(block)[: block.tell()])
