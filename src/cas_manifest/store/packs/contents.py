"""The chunks of every pack, held compactly enough for gc to know them all at once."""

import struct
from collections.abc import Container, Iterable, Iterator

from cas_manifest.store.packs.table import BLOB, Place
from cas_manifest.support.ids import IdList

_ROW = struct.Struct("=IIIB?")


def chunk_name(key: bytes) -> str:
    """Return a chunk's key as hex. A whole blob's name is its id, and a piece's is longer."""
    return key.removesuffix(BLOB).hex()


def chunk_keys(names: Iterable[str], digest_length: int) -> Iterator[bytes]:
    """Undo `chunk_name`."""
    return (bytes.fromhex(name) + (BLOB if len(name) == digest_length else b"") for name in names)


class PackContents:
    """The chunks in one pack. A chunk's home is the one of its copies that gc keeps."""

    def __init__(self, pack: bytes, digest_length: int) -> None:
        self._pack = pack
        self._digest_length = digest_length
        self._rows = bytearray()
        self.names = IdList()

    def add(self, name: str, place: Place, *, is_home: bool) -> None:
        self.names.append(name)
        self._rows += _ROW.pack(*place[2:], is_home)

    def sizes(self) -> Iterator[tuple[str, int, int, bool]]:
        """Yield (name, stored size, size, whether this is its home) for each chunk."""
        rows = zip(self.names, _ROW.iter_unpack(self._rows), strict=True)
        return ((name, stored, size, is_home) for name, (_, stored, size, _, is_home) in rows)

    def homes(self, wanted: Container[str]) -> Iterator[Place]:
        """Yield the places of those `wanted` chunks whose home is here, in the pack's order."""
        found = (
            at for at, (name, _, _, home) in enumerate(self.sizes()) if home and name in wanted
        )
        for at in sorted(found, key=lambda at: self._row(at)[0]):
            (key,) = chunk_keys([self.names[at]], self._digest_length)
            yield Place(key, self._pack, *self._row(at)[:-1])

    def _row(self, at: int) -> tuple[int, ...]:
        return _ROW.unpack_from(self._rows, at * _ROW.size)
