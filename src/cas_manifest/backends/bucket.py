"""Code shared by all cloud buckets: finding keys, multipart transfers, retries and checks."""

import bisect
import itertools
import math
import mmap
import random
import tempfile
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, NamedTuple

from cas_manifest.backends.base import Backend, KeyEntry, has_stem
from cas_manifest.errors import AccessDeniedError, MissingObjectError, StoreError
from cas_manifest.settings import S3Options
from cas_manifest.support.parallel import batched, map_parallel, stop_if_cancelled
from cas_manifest.support.streams import Chunk

PAGE = 1000
PART_BYTES = 8 * 1024 * 1024
PARTS_AT_ONCE = 3
ATTEMPTS_WHEN_THROTTLED = 16
LOOKUPS_PER_PAGE = 8
"""Listing one page takes about as long as this many single-key lookups, but is billed as one."""
_LONGEST_PAUSE = 10.0
_BEFORE_ALL_OBJECTS = "0"  # Listing from here skips the many keys in ".cas/".
_Part = mmap.mmap | IO[bytes] | bytes
PROBE = ".cas/probe"
_PROBE_DATA = b"cas-manifest tests conditional writes on this key.\n"


class FailedDelete(NamedTuple):
    """A key that the server did not delete, with the server's code for the reason."""

    key: str
    code: str
    is_temporary: bool
    missing_permission: str = ""


class Bucket(Backend):
    """Base for buckets. Implement `scan`, `read`, `write`, `swap`, `delete_batch` and `now`."""

    remote = True
    keys_per_delete = 1000
    deletes_at_once = 4
    options = S3Options()
    """The options that `open_store` needs to reach this bucket again."""
    has_own_client = False
    """Whether the user supplied the client, so that no location or option leads here."""
    lists_partial_names = False
    """Whether `scan` accepts any prefix, as on S3, and not only a folder."""

    @abstractmethod
    def scan(self, prefix: str, after: str) -> Iterator[KeyEntry]:
        """Yield, in order, the keys under `prefix` that sort after `after`. Fetch them lazily.

        Only `list` and `find` need the order, so a bucket that has none overrides those two.
        """

    @abstractmethod
    def delete_batch(self, keys: Sequence[str]) -> Sequence[FailedDelete]:
        """Try once to delete the keys, and return the failures. An absent key is no failure."""

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    def describe_server(self) -> str:
        """Return a description of the server for use in error messages."""
        return "the server"

    def list(self, prefix: str, descend: Callable[[str], bool] | None = None) -> Iterator[KeyEntry]:
        if not prefix and descend is not None and not descend(".cas/"):
            return self.scan("", _BEFORE_ALL_OBJECTS)
        folder = prefix[: prefix.rfind("/") + 1]
        if prefix == folder or self.lists_partial_names:
            return self.scan(prefix, "")
        just_before = f"{prefix[:-1]}{chr(ord(prefix[-1]) - 1)}~"
        entries = (entry for entry in self.scan(folder, just_before) if entry.key >= prefix)
        return itertools.takewhile(lambda entry: entry.key.startswith(prefix), entries)

    def names(self, descend: Callable[[str], bool]) -> Iterator[tuple[str, Sequence[str]]]:
        # Keys come in order, so a folder without subfolders is whole when the next one begins.
        paths = (entry.key.rpartition("/") for entry in self.list("", descend))
        wanted = (
            (top + slash, name) for top, slash, name in paths if not top or descend(f"{top}/")
        )
        for folder, group in itertools.groupby(wanted, lambda path: path[0]):
            yield folder, [name for _, name in group]

    def find(self, stems: Collection[str], *, every: bool, folder: str = "") -> Iterable[KeyEntry]:
        """Return the entries in `folder` whose name, without its extension, is in `stems`.

        For many stems, this lists the folder, until a request for each remaining stem is cheaper.
        """

        def keep(entry: KeyEntry) -> None:
            if has_stem(entry.key[len(folder) :], wanted):
                found[entry.key] = entry

        wanted, found = set(stems), dict[str, KeyEntry]()
        unchecked = ordered = sorted(wanted)
        if len(ordered) > LOOKUPS_PER_PAGE:
            unchecked, beyond = [], f"{folder}{ordered[-1]}/"
            for count, entry in enumerate(self.scan(folder, folder + ordered[0][:-1]), start=1):
                if entry.key >= beyond:
                    break
                keep(entry)
                if count % PAGE == 0:
                    reached = entry.key[len(folder) :]
                    done = bisect.bisect_left(ordered, reached.partition(".")[0])
                    listing_cost = _pages_left(ordered, reached, count) * LOOKUPS_PER_PAGE
                    if listing_cost > len(ordered) - done:
                        unchecked = ordered[done:]
                        break
        listings = map_parallel(lambda stem: [*self.list(folder + stem)], unchecked, self.workers)
        for entry in itertools.chain.from_iterable(listings):
            keep(entry)
        return found.values()

    def read_part(self, key: str, start: int, length: int) -> Sequence[Chunk] | None:
        """Download a byte range of `key` as a list of pieces. None if the key is absent."""
        content = self.read(key, length, start)
        return content and [content.data]

    def stream(self, key: str, size: int) -> Iterator[Chunk]:
        """Yield a key's bytes. A large key is downloaded in parts, a few ahead of the caller."""

        def download(start: int, length: int) -> Sequence[Chunk]:
            if (pieces := self.read_part(key, start, length)) is None:
                raise MissingObjectError(f"{self.url(key)} has gone.")
            return pieces

        if size <= PART_BYTES:
            yield from download(0, size + 1)  # The extra byte reveals a key that has grown.
            return
        ahead: deque[Future[Sequence[Chunk]]] = deque()
        threads = ThreadPoolExecutor(PARTS_AT_ONCE)
        try:
            for start in range(0, size, PART_BYTES):
                ahead.append(threads.submit(download, start, PART_BYTES))
                if len(ahead) == PARTS_AT_ONCE:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def delete(self, keys: Sequence[str]) -> None:
        # Wait even after Ctrl-C, or writers would be let back in while a delete is on its way.
        batches = list(batched(keys, self.keys_per_delete))
        map_parallel(self._delete_with_retries, batches, self.deletes_at_once, patient=True)

    def _delete_with_retries(self, keys: Sequence[str]) -> None:
        left, attempt = keys, 0
        while failures := self.delete_batch(left):
            lasting = [failure for failure in failures if not failure.is_temporary]
            # Only attempts that delete nothing count, since a throttled batch goes bit by bit.
            attempt = 1 if len(failures) < len(left) else attempt + 1
            if lasting or attempt == ATTEMPTS_WHEN_THROTTLED:
                first = (lasting or failures)[0]
                failed = (
                    f"Cannot delete {self.url(first.key)}: {first.code} "
                    f"({len(failures)} of {len(keys)} keys failed)."
                )
                if first.missing_permission:
                    raise AccessDeniedError(f"{failed} gc needs {first.missing_permission}.")
                raise StoreError(f"{failed} Try again later.")
            left = [failure.key for failure in failures]
            pause(attempt)

    def require_deletes(self) -> None:
        """Raise unless we may delete. The test is to delete a key that never exists."""
        self.delete([f"{PROBE}-of-delete"])

    def require_conditional_writes(self) -> None:
        if fault := self._conditional_write_fault():
            raise StoreError(
                f"Cannot keep a store at {self.location}: {self.describe_server()} {fault}. "
                "Without conditional writes, changes of a tag can be lost and gc is unsafe. "
                "Use a server that has them, or a folder."
            )

    def _conditional_write_fault(self) -> str | None:
        def version() -> object:
            content = self.read(PROBE)
            return content and content.version

        # All processes share one key. It is never removed, because writers may not delete.
        if (current := version()) is None:
            self.write(PROBE, [_PROBE_DATA], len(_PROBE_DATA))
            current = version()
        # If the version has changed, another process is probing too, and wrote first.
        if not self.swap(PROBE, _PROBE_DATA, current) and version() == current:
            return "refuses a write whose If-Match is true"
        untrue = {"If-None-Match": None, "If-Match": self.impossible_version}
        ignored = [name for name, wrong in untrue.items() if self.swap(PROBE, _PROBE_DATA, wrong)]
        return f"ignores {' and '.join(ignored)}" if ignored else None

    def sync(self) -> None:
        """Do nothing: a bucket confirms a write only once the data is durable."""

    def keeps_old_versions(self) -> bool | None:
        return None


class PartCutter(ExitStack):
    """Cuts a stream into parts of `size` bytes, in a few reused buffers or temporary files."""

    def __init__(self, size: int, *, in_memory: bool) -> None:
        super().__init__()
        self._size = size
        self._in_memory = in_memory
        self._spare: list[mmap.mmap | IO[bytes]] = []

    def cut(self, chunks: Iterable[Chunk]) -> Iterator[_Part]:
        """Yield the parts. All but the last have the same size, as some servers demand."""
        part = None
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                if part is None:
                    part = self._empty_buffer()
                rest = rest[part.write(rest[: self._size - part.tell()]) :]
                if part.tell() == self._size:
                    part.seek(0)
                    yield part
                    part = None
        if isinstance(part, mmap.mmap):
            yield part[: part.tell()]
        elif part is not None:
            part.truncate()
            part.seek(0)
            yield part

    def sent(self, part: _Part) -> None:
        """Mark `part` as uploaded, so that its buffer can be reused."""
        if not isinstance(part, bytes):
            part.seek(0)
            self._spare.append(part)

    def _empty_buffer(self) -> mmap.mmap | IO[bytes]:
        if self._spare:
            return self._spare.pop()
        if self._in_memory:  # With malloc, each thread would keep the memory of a freed part.
            return self.enter_context(mmap.mmap(-1, self._size, access=mmap.ACCESS_COPY))
        return self.enter_context(tempfile.TemporaryFile())


def pause(attempt: int) -> None:
    """Sleep before a retry, with exponential backoff and jitter."""
    stop_if_cancelled()
    # The shared generator may be seeded, and a draw from it would change the caller's results.
    time.sleep(min(0.02 * 2**attempt, _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1))
    stop_if_cancelled()


def _pages_left(stems: Sequence[str], reached: str, count: int) -> float:
    """Estimate how many listing pages lie between the key `reached` and the last of `stems`.

    Ids are spread evenly, so this extrapolates from the `count` keys listed so far.
    """
    try:
        first, here, last = (
            int(key.replace("/", "")[:12], 16) for key in (stems[0], reached, stems[-1])
        )
    except ValueError:  # The listing has reached someone else's keys, and they may be many.
        return math.inf
    return (last - here) / max(here - first, 1) * count / PAGE
