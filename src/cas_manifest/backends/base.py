"""What a store needs from its storage. For a cloud bucket, start from `Bucket` instead."""

import math
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from cas_manifest.support.streams import Chunk, read_source

Abandoned = Callable[[Collection[str]], Collection[str]]
"""A function that takes the keys of unfinished writes, and returns those of dead writers."""


class KeyEntry(NamedTuple):
    """One key in a listing. `modified` is in seconds since the epoch, by the storage's clock."""

    key: str
    size: int
    modified: float
    version: object = None
    """A token, such as an ETag, that changes with the key's bytes. None if not listed."""
    archived: bool | None = False
    """Whether the key is in cold storage and unreadable. None if the listing cannot tell."""


MetadataListing = Mapping[str, KeyEntry]
"""The entries that `Backend.list_metadata` found, by key."""


class Content(NamedTuple):
    """The result of `Backend.read`: the bytes read, and the key's full size and version.

    Pass `version` to `Backend.swap` to write only if the key has not changed since.
    """

    data: bytes
    size: int
    version: object


class Tidied(NamedTuple):
    """The result of `Backend.tidy`: how many unfinished writes it removed, and user notes."""

    leftovers: int
    notes: tuple[str, ...] = ()


class Backend(ABC):
    """Storage for bytes under string keys, which are `/`-separated paths within the store.

    A new backend sets `location` and writes the eight abstract methods. The rest have defaults.
    Every method is safe to call from several threads. A finished write or delete is seen by every
    later call, in any process. A failure is a `CasError`, and is never reported as absence.
    """

    location: str
    """The path or URL. Messages show it, so it holds no credentials."""
    workers = 1
    """How many small requests are worth making at once."""
    remote = False
    """Whether reads go over a network, so that a local copy is worth keeping."""
    largest_single_write: float = math.inf
    """The most bytes sent in one request. Larger uploads are dated from when they began."""
    impossible_version: object = object()
    """A version that no key ever has, for a `swap` that is meant to fail."""
    old_versions = "versioning"
    """The storage's own name for what keeps deleted bytes."""
    freeing_old_versions = "A lifecycle rule that expires noncurrent versions frees it."

    @abstractmethod
    def list(self, prefix: str, descend: Callable[[str], bool] | None = None) -> Iterator[KeyEntry]:
        """Yield an entry for every key that starts with `prefix`, in any order.

        If `descend(folder)` is False, the backend may skip that folder. `folder` ends in `/`.
        """

    @abstractmethod
    def read(self, key: str, limit: int | None = None, start: int = 0) -> Content | None:
        """Return the bytes of `key`, or at most `limit` of them from `start`. None if absent."""

    @abstractmethod
    def stream(self, key: str, size: int) -> Iterator[Chunk]:
        """Yield a key's bytes in pieces. `size` comes from a listing. Raise if it is absent."""

    @abstractmethod
    def write(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        """Write `key` atomically. If iterating over `chunks` raises, nothing changes."""

    @abstractmethod
    def swap(self, key: str, data: bytes, version: object | None) -> bool:
        """Write `key` only if it is still at `version`, and return whether it was written.

        A `version` of None means that the key must not exist. The write survives a power cut. If
        the server's answer was lost, this can return False although it wrote. Read to find out.
        """

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove the keys, in any order. An absent one is fine; any other failure raises."""

    @abstractmethod
    def now(self) -> float:
        """Return the current time by the storage's clock, which sets `KeyEntry.modified`."""

    @abstractmethod
    def sync(self) -> None:
        """Make every finished write survive a power cut."""

    # Override these five only for speed or memory.

    def write_file(self, key: str, file: IO[bytes], size: int) -> None:
        """Like `write`, for all of a seekable `file`, which is never held in memory whole."""
        self.write(key, read_source(file), size)

    def find(self, stems: Collection[str], *, every: bool, folder: str = "") -> Iterable[KeyEntry]:
        """Return the keys in `folder` whose stem (name without extension) is in `stems`.

        One stem can match several keys, such as `x` and `x.csv`. Set `every` to be sure of all.
        """
        wanted = set(stems)
        shared = os.path.commonprefix(sorted(wanted))  # noqa: RUF071
        entries = self.list(folder + shared) if wanted else ()
        return [entry for entry in entries if has_stem(entry.key[len(folder) :], wanted)]

    def names(self, descend: Callable[[str], bool]) -> Iterable[tuple[str, Sequence[str]]]:
        """Return (folder, file names) pairs: a cheaper listing, with no sizes or times."""
        folders = defaultdict(list)
        for entry in self.list("", descend):
            cut = entry.key.rfind("/") + 1
            folders[entry.key[:cut]].append(entry.key[cut:])
        return folders.items()

    def list_metadata(self, keys: Collection[str]) -> MetadataListing:
        """Look up files and folders that lie directly in `.cas/`, and return those that exist.

        The key of a folder ends in `/`. A folder may be reported although it is empty.
        """
        found = {}
        for entry in self.list(".cas/"):
            name, slash, _ = entry.key.removeprefix(".cas/").partition("/")
            found[f".cas/{name}{slash}"] = entry
        return {key: found[key] for key in keys if key in found}

    def view(self, key: str, start: int, length: int) -> tuple[memoryview, int] | None:
        """Like `read`, but return (memoryview, size of the whole key). `length` is never 0."""
        content = self.read(key, length, start)
        return content and (memoryview(content.data), content.size)

    # Override these only for storage that has the feature or the fault in question.

    @property
    def identity(self) -> str:
        """Return a unique name for this storage. One URL on two servers gives two names."""
        return self.location

    def online(self, entries: Iterable[KeyEntry]) -> Iterable[KeyEntry]:
        """Return the entries that are not archived in cold storage.

        An archived key that was restored is left out too, because its restored copy expires.
        """
        return entries

    def find_online(self, stems: Collection[str], *, every: bool) -> Iterable[KeyEntry]:
        """Like `find`, but leave out keys that are archived in cold storage."""
        return self.online(self.find(stems, every=every))

    def require_conditional_writes(self) -> None:  # noqa: B027
        """Raise unless the server honours conditional writes, which `swap` depends on."""

    def require_deletes(self) -> None:  # noqa: B027
        """Raise unless these credentials may delete."""

    def tidy(self, abandoned: Abandoned) -> Tidied:
        """Remove unfinished writes left by killed writers. gc calls this with writers blocked."""
        return Tidied(0, self.space_notes())

    def keeps_old_versions(self) -> bool | None:
        """Whether the storage still keeps bytes that were deleted. None if that is unknown."""
        return False

    def space_notes(self, *, dry_run: bool = False) -> tuple[str, ...]:
        """Return a warning if the bucket may keep old versions, so that deleting frees no space."""
        versioned, freed = self.keeps_old_versions(), "would free" if dry_run else "freed"
        has = f"the bucket has {self.old_versions}"
        if versioned is None:
            return (f"If {has} (this could not be read), it {freed} no space.",)
        note = f"{has.capitalize()}, so deleting {freed} no space. {self.freeing_old_versions}"
        return (note,) if versioned else ()


def has_stem(key: str, stems: Container[str]) -> bool:
    """Whether `key` is one of `stems`, with or without an extension."""
    stem, _, extension = key.partition(".")
    return stem in stems and "/" not in extension
