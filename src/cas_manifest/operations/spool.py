"""Keeping what a copy's walk has read, so that the source is not asked for it twice."""

import tempfile
import threading
from contextlib import suppress

from cas_manifest.stores.layout import Layout
from cas_manifest.stores.objects import Stored

BYTES_IN_MEMORY = 32 * 1024 * 1024
MOST_BYTES = 1024**3


class Spool:
    """Objects' bytes, in memory and then in a temporary file. It may forget any of them."""

    def __init__(self, layout: Layout) -> None:
        self._new_hash = layout.new_hash
        self._file = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115 (see `close`)
        self._offsets: dict[str, int] = {}
        self._room = MOST_BYTES
        self._lock = threading.Lock()

    def keep(self, object_id: str, data: bytes) -> None:
        """Call for every object before the first `take`."""
        with self._lock:
            if len(data) > min(self._room, BYTES_IN_MEMORY):
                return
            try:
                self._offsets[object_id] = self._file.tell()
                self._room -= self._file.write(data)
            except OSError:
                self._give_up()

    def take(self, stored: Stored) -> bytes | None:
        """The bytes of a file, if they were kept and still hash to its id."""
        with self._lock:
            if stored.size > BYTES_IN_MEMORY or (offset := self._offsets.get(stored.id)) is None:
                return None
            try:
                self._file.seek(offset)
                data = self._file.read(stored.size)
            except OSError:
                self._give_up()
                return None
        sound = len(data) == stored.size and self._new_hash(data).hexdigest() == stored.id
        return data if sound else None

    def close(self) -> None:
        with self._lock:
            self._give_up()

    def _give_up(self) -> None:
        # The space goes back at once: the destination may be on the disk that has just filled.
        self._offsets, self._room = {}, -1
        with suppress(OSError):
            self._file.close()
