"""The binary table format that packs, recipes and the index all use to list chunks.

Each row describes one chunk. Rows are grouped by hash into buckets, each with its own checksum.
"""

import io
import itertools
import struct
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from cas_manifest.backends.base import Backend
from cas_manifest.errors import StoreError, UnreachableError
from cas_manifest.format.layout import INDEX, Layout
from cas_manifest.support.parallel import batched, map_parallel

MAX_CHUNK_BYTES = 256 * 1024
PACK_NAME_BYTES = 12
BLOB, PIECE = b"b", b"p"
"""A chunk's key ends in one of these, for a whole blob or for a piece of one."""

_MAGIC = b"CAS2"
_START = struct.Struct(">4sBI")
_PACK = struct.Struct(f">{PACK_NAME_BYTES}sI")
_BUCKET = struct.Struct(">II")
_CHECKSUM_BYTES = 4
MAX_BITS = 16
_HEAD_BYTES = 128 * 1024
_BYTES_WORTH_A_REQUEST = 256 * 1024
_BUCKETS_AT_ONCE = 256
_MOST_ROWS_TO_HOLD = 150_000
_MARK_START, _MARK_END = 2, 6
"""A key's mark is these few of its bytes. Those before them choose its bucket."""


class DamagedError(Exception):
    """A table or a chunk failed its checksum, or could not be read."""


@contextmanager
def unreadable_as_damaged() -> Iterator[None]:
    """Turn a failed read in the block into `DamagedError`, unless the store is unreachable.

    Use this only for a file that the store can do without, such as an index table.
    """
    try:
        yield
    except UnreachableError:
        raise
    except StoreError as error:
        raise DamagedError from error


class Place(NamedTuple):
    """Where a chunk lies in a pack. `key` is the chunk's hash followed by `BLOB` or `PIECE`.

    `stored` is its compressed length in the pack, and `size` its original length.
    """

    key: bytes
    pack: bytes
    offset: int
    stored: int
    size: int
    codec: int


def row_format(layout: Layout) -> struct.Struct:
    return struct.Struct(f">{layout.digest_length // 2 + 1}s{PACK_NAME_BYTES}sIIIB")


def blob_key(object_id: str) -> bytes:
    return bytes.fromhex(object_id) + BLOB


def bucket_of(key: bytes, bits: int) -> int:
    return int.from_bytes(key[:2]) >> (MAX_BITS - bits)


def encode_table(name: str, rows: Iterable[bytes]) -> bytes:
    """Encode `rows` as a table with one hash bucket, to be stored under the key `name`."""
    write_table(table := io.BytesIO(), name, rows, 0, {})
    return table.getvalue()


def write_table(
    table: IO[bytes], name: str, rows: Iterable[bytes], bits: int, packs: Mapping[bytes, int]
) -> int:
    """Write a table of `2**bits` hash buckets to an empty file, and return its size.

    If it has more than one bucket, the rows must be sorted.
    """
    header = _START.pack(_MAGIC, bits, len(packs))
    header += b"".join(itertools.starmap(_PACK.pack, packs.items()))
    table.seek(header_length(header))
    lengths, checksums = [0] * (1 << bits), [0] * (1 << bits)
    buckets: Iterable[tuple[int, Iterable[bytes]]]
    buckets = itertools.groupby(rows, lambda row: bucket_of(row, bits)) if bits else [(0, rows)]
    for number, group in buckets:
        lengths[number] = table.write(data := b"".join(group))
        checksums[number] = zlib.crc32(data)
    header += b"".join(map(_BUCKET.pack, itertools.accumulate(lengths), checksums))
    table.seek(0)
    table.write(header + _checksum(name, header))
    return table.seek(0, io.SEEK_END)


def header_length(data: bytes) -> int:
    """The length of the header of the table that starts with `data`."""
    if len(data) < _START.size:
        raise DamagedError
    magic, bits, packs = _START.unpack_from(data)
    if magic != _MAGIC or bits > MAX_BITS:
        raise DamagedError
    return int(_START.size + packs * _PACK.size + (_BUCKET.size << bits) + _CHECKSUM_BYTES)


class Header:
    """A table's header, parsed and checked. `packs` has the size of each pack that it indexes."""

    def __init__(self, name: str, data: bytes, row: struct.Struct) -> None:
        self._length = header_length(data)
        header = data[: self._length - _CHECKSUM_BYTES]
        if data[len(header) : self._length] != _checksum(name, header):
            raise DamagedError
        _, self.bits, count = _START.unpack_from(header)
        cut = _START.size + count * _PACK.size
        self.packs: dict[bytes, int] = dict(_PACK.iter_unpack(header[_START.size : cut]))
        self._buckets = header[cut:]
        self._row_bytes = row.size

    def span(self, bucket: int) -> tuple[int, int]:
        """Return the start and end offsets of a hash bucket's rows within the table."""
        start = self._entry(bucket - 1)[0] if bucket else 0
        return self._length + start, self._length + max(start, self._entry(bucket)[0])

    def checked(self, bucket: int, data: bytes) -> bytes:
        if zlib.crc32(data) != self._entry(bucket)[1] or len(data) % self._row_bytes:
            raise DamagedError
        return data

    def _entry(self, bucket: int) -> tuple[int, int]:
        return _BUCKET.unpack_from(self._buckets, bucket * _BUCKET.size)


def parse_table(name: str, data: bytes, row: struct.Struct) -> list[Place]:
    """Parse and check a complete table that has a single hash bucket, and return its rows."""
    header = Header(name, data, row)
    start, end = header.span(0)
    if header.bits or end != len(data):
        raise DamagedError
    return list(map(Place._make, row.iter_unpack(header.checked(0, data[start:]))))


def _checksum(name: str, header: bytes) -> bytes:
    # With the name in it, a sound table under another's name counts as damaged.
    return zlib.crc32(header, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _marks_of(rows: bytes, row_bytes: int) -> bytes:
    width = _MARK_END - _MARK_START
    marks = bytearray(len(rows) // row_bytes * width)
    for at in range(width):
        marks[at::width] = rows[_MARK_START + at :: row_bytes]
    return bytes(marks)


class DamagedTableError(Exception):
    """An index table is damaged or gone. The exception's argument is that table."""


class IndexTable:
    """One file of the chunk index. It is read in ranges until downloading it whole is cheaper."""

    def __init__(
        self, name: str, rows: int, row: struct.Struct, backend: Backend, cache: Backend | None
    ) -> None:
        self.name, self.rows, self.key = name, rows, INDEX + name
        self.buckets: dict[int, bytes] = {}
        self._marks: dict[int, bytes] = {}
        """For each bucket that was read but not kept, its keys' marks. They rule out other keys."""
        self._row = row
        self._backend = self._source = backend
        self._cache = cache
        self._head = b""
        self._requests = 0
        self._header: Header | None = None
        self._reading_header = threading.Lock()

    @property
    def header(self) -> Header:
        # In Python 3.11 a `cached_property` has one lock for all instances, so one slow request
        # would stall the tables of every store in the process.
        with self._reading_header:
            self._header = self._header or self._read_header()
            return self._header

    def _read_header(self) -> Header:
        with suppress(StoreError):
            if self._cache and self._cache.read(self.name, 1):
                self._source = self._cache
        with self._noticing_damage():
            head = self._read(0, _HEAD_BYTES)
            if (length := header_length(head)) > len(head):
                head = self._read(0, min(length, self.rows * 2 * self._row.size + _HEAD_BYTES))
            self._head = head
            return Header(self.key, head, self._row)

    def lookup(self, keys: Collection[bytes]) -> Iterator[Place]:
        wanted: defaultdict[int, list[bytes]] = defaultdict(list)
        bits, row = self.header.bits, self._row
        for key in keys:
            marks = self._marks.get(number := bucket_of(key, bits))
            if marks is None or key[_MARK_START:_MARK_END] in marks:
                wanted[number].append(key)
        for number, data in self._read_buckets(wanted):
            if self._source.remote or self.rows <= _MOST_ROWS_TO_HOLD:
                self.buckets[number] = data
            elif number not in self._marks:  # On a local disk, the bucket is quick to read again.
                self._marks[number] = _marks_of(data, row.size)
            for key in wanted[number]:
                at = data.find(key)
                while at >= 0:
                    if at % row.size == 0:
                        yield Place._make(row.unpack_from(data, at))
                    at = data.find(key, at + 1)

    def scan(self, prefix: bytes = b"") -> Iterator[bytes]:
        """Yield raw rows in key order, including at least all whose key starts with `prefix`."""
        first, last = (bucket_of(prefix + pad * 2, self.header.bits) for pad in (b"\0", b"\xff"))
        size = self._row.size
        for _, data in self._read_buckets(range(first, last + 1)):
            yield from (data[at : at + size] for at in range(0, len(data), size))

    def _read_buckets(self, numbers: Collection[int]) -> Iterator[tuple[int, bytes]]:
        if self._source.remote:
            self._requests += sum(number not in self.buckets for number in numbers)
            size = self.header.span((1 << self.header.bits) - 1)[1]
            if len(self._head) < size < (self._requests - 1) * _BYTES_WORTH_A_REQUEST:
                self._download(size)
        for batch in batched(numbers, _BUCKETS_AT_ONCE):
            workers = self._source.workers if len(self._head) >= _HEAD_BYTES else 1
            yield from zip(batch, map_parallel(self._bucket, batch, workers), strict=True)

    def _download(self, size: int) -> None:
        self._requests = 0
        if self._cache:
            with suppress(StoreError, FileNotFoundError):  # reads by the bucket work without it
                self._cache.write(self.name, self._backend.stream(self.key, size), size)
                self._source = self._cache

    def _bucket(self, number: int) -> bytes:
        if (known := self.buckets.get(number)) is not None:
            return known
        start, end = self.header.span(number)
        with self._noticing_damage():
            in_head = end <= len(self._head) or start == end
            data = self._head[start:end] if in_head else self._read(start, end - start)
            return self.header.checked(number, data)

    def _read(self, start: int, length: int) -> bytes:
        source = self._source
        with unreadable_as_damaged():
            content = source.read(self.key if source is self._backend else self.name, length, start)
        if content is None:
            raise DamagedError
        return content.data

    @contextmanager
    def _noticing_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError:
            if self._cache:
                with suppress(StoreError):
                    self._cache.delete([self.name])
            raise DamagedTableError(self) from None
