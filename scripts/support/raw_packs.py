"""Reading the packs and recipes of a store from their bytes, with none of the code under test.

The index is only a hint, so nothing here reads it.
"""

import struct
import zlib
from functools import lru_cache
from typing import NamedTuple

import zstandard

_HEADER = struct.Struct(">4sBIIII")
_ROW = struct.Struct(">32sc12sIIIB")
_RAW, _ZSTD = 0, 1


class Row(NamedTuple):
    """`kind` is `b` for a whole blob, and `p` for a piece of one."""

    digest: bytes
    kind: bytes
    pack: bytes
    offset: int
    stored: int
    size: int
    codec: int


def rows(key: str, table: bytes) -> list[Row]:
    """The rows of a recipe, or of the table that ends a pack. Raises `ValueError` if damaged."""
    body = table[_HEADER.size :]
    start = _HEADER.pack(b"CAS2", 0, 0, len(body), zlib.crc32(body), 0)[:-4]
    checksum = zlib.crc32(key.encode() + start).to_bytes(4)
    if table[: _HEADER.size] != start + checksum or len(body) % _ROW.size:
        raise ValueError(key)
    return list(map(Row._make, _ROW.iter_unpack(body)))


@lru_cache(maxsize=64)
def chunks(key: str, pack: bytes) -> list[tuple[Row, bytes]]:
    """Each row of a pack with its decoded bytes. Raises `ValueError` if damaged."""
    length = int.from_bytes(pack[-4:])
    try:
        return [
            (row, _decode(pack[row.offset : row.offset + row.stored], row.codec))
            for row in rows(key, pack[-4 - length : -4])
        ]
    except zstandard.ZstdError:
        raise ValueError(key) from None


def _decode(stored: bytes, codec: int) -> bytes:
    data = stored if codec == _RAW else zstandard.ZstdDecompressor().decompress(stored)
    if codec in (_RAW, _ZSTD):
        return data
    woven, start = bytearray(len(data)), 0
    for plane in range(codec):
        end = start + len(range(plane, len(data), codec))
        woven[plane::codec] = data[start:end]
        start = end
    return bytes(woven)
