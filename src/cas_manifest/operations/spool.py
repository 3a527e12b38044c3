"""Caching the objects that a copy reads while planning, so that none is downloaded twice."""

import shutil
import tempfile
import threading
from contextlib import suppress
from typing import IO

from cas_manifest.format.layout import Layout
from cas_manifest.store.stored import Stored

BYTES_IN_MEMORY = 8 * 1024 * 1024
_LARGEST_OBJECT = 32 * 1024 * 1024
BYTES_ON_DISK = 1024**3
_SHARE_OF_FREE_SPACE = 0.1  # The destination may need the same disk.
_BYTES_PER_ENTRY = 200  # This is the overhead of a dict entry and a bytes object.


class Spool:
    """A best-effort cache of objects' bytes: in memory, overflowing into a temporary file."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._lock = threading.Lock()
        self._in_memory: dict[str, bytes] = {}
        self._room_in_memory = BYTES_IN_MEMORY
        self._file: IO[bytes] | None = None
        self._offsets: dict[str, int] = {}
        self._room_on_disk = BYTES_ON_DISK

    def keep(self, object_id: str, data: bytes) -> None:
        """Cache an object's bytes if there is room. Do not call this after the first `take`."""
        with self._lock:
            if len(data) <= self._room_in_memory:
                self._room_in_memory -= len(data) + _BYTES_PER_ENTRY
                self._in_memory[object_id] = data
            elif len(data) <= min(self._room_on_disk, _LARGEST_OBJECT):
                try:
                    self._append(object_id, data)
                except OSError:
                    self._drop_file()

    def _append(self, object_id: str, data: bytes) -> None:
        if self._file is None:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._room_on_disk = min(self._room_on_disk, int(free * _SHARE_OF_FREE_SPACE))
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (see `close`)
        if len(data) <= self._room_on_disk:
            self._offsets[object_id] = self._file.tell()
            self._room_on_disk -= self._file.write(data)

    def take(self, stored: Stored) -> bytes | None:
        """Return an object's cached bytes, or None if they were not kept or fail the hash."""
        data = self._in_memory.get(stored.id) or self._read_back(stored)
        if data is None or len(data) != stored.size:
            return None
        return data if self._layout.id_of(data) == stored.id else None

    def _read_back(self, stored: Stored) -> bytes | None:
        with self._lock:
            if self._file is None or (offset := self._offsets.get(stored.id)) is None:
                return None
            try:
                self._file.seek(offset)
                return self._file.read(min(stored.size, _LARGEST_OBJECT))
            except OSError:
                self._drop_file()
                return None

    def close(self) -> None:
        with self._lock:
            self._drop_file()

    def _drop_file(self) -> None:
        file, self._file, self._offsets, self._room_on_disk = self._file, None, {}, -1
        if file is not None:
            with suppress(OSError):
                file.close()
