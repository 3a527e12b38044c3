"""Writing blobs, and reading them whole or by ranges. Reads are verified by default."""

import io
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, cast

from cas_manifest.errors import IntegrityError, MissingObjectError, StoreError
from cas_manifest.format.hashing import verified
from cas_manifest.ref import BlobRef, Ref
from cas_manifest.store.absences import Absence
from cas_manifest.store.lease import leased_blob
from cas_manifest.store.objects import Parts, Use
from cas_manifest.store.opening import as_store
from cas_manifest.store.stored import Stored
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_by_size
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import Chunk, Source, read_source

_SMALL_BYTES = 256 * 1024
_READS_BEFORE_READING_AHEAD = 4
_MOST_BYTES_AHEAD = 16 * 2**20
_SECONDS_TO_TRUST_ERASURES = 60


class Blobs:
    """Reads and writes the blobs of any `HashFS`.

    With `cached`, reads of a remote store go through its cache, so a second one downloads nothing.
    """

    def __init__(self, fs: HashFS, *, cached: bool = True) -> None:
        self.store = as_store(fs)
        self._cached = cached and self.store.objects.remote
        self._located: dict[str, Stored] = {}
        self._verified_ids: set[str] = set()
        self._erasures: Mapping[str, Absence] = {}
        self._erasures_expire = -math.inf

    def erasures(self) -> Mapping[str, Absence]:
        """Return erasure records by blob id. For a bucket, they are cached for a minute."""
        objects = self.store.objects
        if not objects.remote or time.monotonic() > self._erasures_expire:
            # The cache may still hold an erased blob, so a cached read always asks the bucket.
            self._erasures = objects.absences.erased() if self._cached else self.store.erasures()
            self._erasures_expire = time.monotonic() + _SECONDS_TO_TRUST_ERASURES
        return self._erasures

    def _refuse_erased(self, object_id: str) -> None:
        if erasure := self.erasures().get(object_id):
            raise erasure.error(object_id, self.store.location)

    def add(self, source: Source, extension: str = "", meter: Meter = SILENT) -> BlobRef:
        with self.store.transaction() as tx:
            stored = tx.put_blob(source, extension, meter)
        return BlobRef(stored.id, stored.size)

    def read_each(self, wanted: Sequence[Stored], use: Use, total: int = 0) -> None:
        """Call `use(index, chunks)` for each blob in `wanted`, in any order, on any thread.

        If these are one batch of many, `total` is the size of all. It must fit to use the cache.
        """
        objects, erased = self.store.objects, self.erasures()
        for at, stored in enumerate(wanted):
            if stored.id in erased:
                use(at, self._guessed(stored))  # It raises inside `use`, which can name the file.
        fits = (
            self._cached
            and (total or sum(blob.size for blob in wanted)) < self.store.object_cache.limit
        )
        if self.store.foreign is None and not fits:
            objects.read_each(wanted, lambda at, guess: use(at, self._or_found(wanted[at], guess)))
            return
        found = objects.find({blob.id for blob in wanted})
        if self._cached:
            self.store.object_cache.prefetch(objects, [files[0] for files in found.values()])

        def read(at: int) -> None:
            use(at, self._from_file(wanted[at].id, found.get(wanted[at].id, ())))

        map_by_size(read, range(len(wanted)), lambda at: wanted[at].size, objects.workers)

    def chunks(self, object_id: str, size: int) -> Iterator[Chunk]:
        """Yield a blob's bytes, and then raise `IntegrityError` if they do not hash to its id."""
        if self._cached or self.store.foreign is not None:
            return self._from_file(object_id, ())
        guess = Stored(object_id, "", size, packed=True)
        return self._or_found(guess, self._guessed(guess))

    def _or_found(self, guess: Stored, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Yield a blob's `chunks`. If the blob is not where `guess` says, look it up and read it.

        The guess is that its key has no extension, which is nearly always so for a folder's files.
        """
        try:
            first = next(chunks, b"")
        except MissingObjectError:
            stored = self.store.locate(guess.id)  # This may find that the store is now packed.
            first, chunks = b"", self.store.objects.chunks(stored)
        yield first
        yield from chunks

    def _from_file(self, object_id: str, files: Sequence[Stored]) -> Iterator[Chunk]:
        path, checked = self._file(object_id, files, verify=True)
        yield from read_source(path) if checked else self._verified(path, object_id)

    def read(self, ref: BlobRef, extension: str = "") -> bytes:
        """Return a blob's bytes. Giving its likely `extension` can save a request."""
        is_small = ref.blob_size <= _SMALL_BYTES and self.store.layout.digest_of(ref.hash_str)
        stored = Stored(self.id_of(ref), extension, ref.blob_size)
        if is_small and (data := leased_blob(self.store, stored)):
            return data
        return b"".join(self.chunks(self.id_of(ref), ref.blob_size))

    def path(self, ref: BlobRef, *, verify: bool = True) -> str:
        """Return the path of a local file with the blob's bytes. Do not write to it."""
        path, checked = self._file(object_id := self.id_of(ref), (), verify=verify)
        if verify and not checked:
            for _ in self._verified(path, object_id):
                pass
        return path

    def open(self, ref: BlobRef, *, verify: bool = True) -> BinaryIO:
        """Open a blob as a seekable file, which fetches only the ranges that are read.

        Only a packed blob can be verified by ranges. With `verify`, any other is first read whole.
        """
        object_id, size = self.id_of(ref), ref.blob_size
        if size <= _SMALL_BYTES or object_id in self._located:  # `locate` checks all the others.
            self._refuse_erased(object_id)
        stored = None
        if self.store.foreign is None:
            if size <= _SMALL_BYTES:  # These are cached whole: a data loader rereads them often.
                guess = Stored(object_id, "", size, packed=True)
                chunks = self._or_found(guess, self._guessed(guess))
                data = (
                    self.store.object_cache.read(guess, chunks)
                    if self._cached
                    else b"".join(chunks)
                )
                return io.BytesIO(data)
            stored = self._located.get(object_id) or self.store.locate(object_id)
        if stored is None or (verify and not stored.packed):
            is_known = object_id in self._verified_ids and not self.store.objects.remote
            path = self.path(ref, verify=verify and not is_known)
            if verify:
                self._verified_ids.add(object_id)
            return open(path, "rb")
        self._located[object_id] = stored
        return cast(BinaryIO, RangeFile(self._parts(stored), stored.size))

    def _parts(self, stored: Stored) -> Parts:
        parts = self.store.objects.parts(stored)

        def read(start: int, length: int) -> tuple[int, bytes]:
            nonlocal parts
            try:
                return parts(start, length)
            except MissingObjectError:  # `casm pack` may have moved it
                moved = self._located[stored.id] = self.store.locate(stored.id)
                parts = self.store.objects.parts(moved)
                return parts(start, length)

        return read

    def open_for(self, ref: BlobRef, *, whole: bool, verify: bool) -> BinaryIO:
        """Open a blob. If `whole`, fetch it all first; otherwise fetch ranges as they are read."""
        try:
            if whole:
                return open(self.path(ref, verify=verify), "rb")
        except FileNotFoundError:
            if not self.store.locate(ref).packed:  # If it is, `casm pack` has just moved it.
                raise
        except StoreError:  # A local packed store can still be read when the cache is unwritable.
            if self.store.objects.remote or not self.store.packed:
                raise
        return self.open(ref, verify=verify)

    def _guessed(self, guess: Stored) -> Iterator[Chunk]:
        """Yield a blob's bytes straight from the location in `guess`, with no lookup first."""
        if self.store.layout.digest_of(guess.id) != guess.id:
            self.store.locate(guess.id)  # This raises, so a malformed id never becomes a key.
        self._refuse_erased(guess.id)
        yield from self.store.objects.chunks(guess)

    def id_of(self, ref: Ref) -> str:
        return self.store.layout.digest_of(ref.hash_str) or ref.hash_str

    def _file(self, object_id: str, files: Sequence[Stored], *, verify: bool) -> tuple[str, bool]:
        """Return (path of a local file with the blob's bytes, whether its hash was checked)."""
        if self.store.foreign is not None and (address := self.store.foreign.get(object_id)):
            return os.fspath(address.abspath), False
        stored = files[0] if files else self.store.locate(object_id)
        is_copy = stored.packed or self.store.objects.remote
        return self.store.local_file(stored, verify=verify), verify and is_copy

    def _verified(self, path: str, object_id: str) -> Iterator[Chunk]:
        return verified(read_source(path), object_id, self.store.layout, self.store.location)


class RangeFile(io.RawIOBase):
    """A seekable file that fetches byte ranges on demand, reading ahead if read in order."""

    def __init__(self, parts: Parts, size: int) -> None:
        self.size = size
        self._parts = parts
        self._position = self._start = self._expected = self._streak = self._streak_bytes = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("Cannot seek before the start of a file.")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self.size - self._position, 0))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        wanted, done = max(min(len(target), self.size - self._position), 0), 0
        if self._position != self._expected:
            self._streak = self._streak_bytes = 0
        while done < wanted:
            at = self._position - self._start
            if not 0 <= at < len(self._held):
                self._fetch(wanted - done)
                continue
            piece = memoryview(self._held)[at : at + wanted - done]
            target[done : done + len(piece)] = piece
            done, self._position = done + len(piece), self._position + len(piece)
        self._expected = self._position
        self._streak, self._streak_bytes = self._streak + 1, self._streak_bytes + done
        return done

    def _fetch(self, wanted: int) -> None:
        ahead = self._streak_bytes if self._streak >= _READS_BEFORE_READING_AHEAD else 0
        length = min(max(wanted, ahead), _MOST_BYTES_AHEAD, self.size - self._position)
        self._start, self._held = self._parts(self._position, length)
        if self._start + len(self._held) <= self._position:
            raise IntegrityError("A blob is shorter than its manifest says.")


class SharedFile(io.BufferedIOBase):
    """A file that threads can seek in and read at once, as duckdb does without locking.

    A read starts where its own thread last sought. If that thread did not seek, it starts where
    the last read or seek ended.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.size = size
        self._file = file
        self._lock = threading.Lock()
        self._sought: dict[int, int] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._lock:
            position = self._sought[threading.get_ident()] = self._file.seek(offset, whence)
        return position

    def read(self, size: int | None = -1) -> bytes:
        with self._lock:
            return self._placed().read(-1 if size is None else size)

    def read1(self, size: int = -1) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def readline(self, size: int | None = -1) -> bytes:
        with self._lock:
            return self._placed().readline(-1 if size is None else size)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _placed(self) -> BinaryIO:
        if (position := self._sought.pop(threading.get_ident(), None)) is None:
            self._sought.clear()
        else:
            self._file.seek(position)
        return self._file
