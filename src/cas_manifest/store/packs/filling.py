"""Grouping compressed chunks into new pack files."""

import os
import threading
from collections.abc import Callable, Iterable

from cas_manifest.store.packs.files import Packs
from cas_manifest.store.packs.index import ChunkIndex
from cas_manifest.store.packs.table import PACK_NAME_BYTES, Place
from cas_manifest.support.streams import Chunk

PACK_BYTES = 16 * 1024 * 1024
_MOST_CHUNKS = 32_768  # Each takes several hundred bytes of memory until its pack is indexed.

Encoded = tuple[bytes, int, int, Chunk]
"""A chunk's key, size, codec and stored bytes."""


class _OpenPack:
    def __init__(self) -> None:
        self.name = os.urandom(PACK_NAME_BYTES)
        self.chunks: list[Chunk] = []
        self.places: list[Place] = []
        self.size = 0


class PackFiller:
    """Collects chunks into new packs, and writes them. Several threads may share it.

    `protect` is called with each pack's name before it is written, to protect the pack from gc.
    """

    def __init__(
        self, packs: Packs, index: ChunkIndex, protect: Callable[[bytes], None] = lambda pack: None
    ) -> None:
        self._packs = packs
        self._index = index
        self._protect = protect
        self._open = _OpenPack()
        self._lock = threading.Lock()
        self.written: dict[bytes, int] = {}
        """The size of each pack that has been written."""

    def add(self, chunks: Iterable[Encoded]) -> list[Place]:
        """Add chunks and return where each will lie. A pack is written as soon as it is full."""
        chunks, places, full = list(chunks), [], []
        row_bytes = self._packs.row.size
        with self._lock:
            for key, size, codec, stored in chunks:
                pack = self._open
                places.append(Place(key, pack.name, pack.size, len(stored), size, codec))
                pack.places.append(places[-1])
                # A view could keep a far larger buffer alive.
                pack.chunks.append(bytes(stored))
                pack.size += len(stored)
                rows = len(pack.places)
                if pack.size + rows * row_bytes >= PACK_BYTES or rows >= _MOST_CHUNKS:
                    full.append(pack)
                    self._open = _OpenPack()
        del chunks
        for pack in full:
            self._write(pack)
        return places

    def close(self) -> None:
        pack, self._open = self._open, _OpenPack()
        if pack.places:
            self._write(pack)

    def _write(self, pack: _OpenPack) -> None:
        self._protect(pack.name)
        self.written[pack.name] = size = self._packs.write(pack.name, pack.chunks, pack.places)
        self._index.add(pack.name, size, pack.places)
