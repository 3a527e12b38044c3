"""The local folder of an S3 store. It saves downloads, and never vouches for the bucket."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import Layout
from cas_manifest.stores.backend import Entry
from cas_manifest.stores.local.backend import STAGING, LocalBackend
from cas_manifest.stores.objects import Objects, Stored
from cas_manifest.support.local_errors import explain
from cas_manifest.support.streams import Chunk

MARKER = ".cas/cache"
_SECONDS_BEFORE_ABANDONED = 24 * 3600


def is_cache(folder: LocalBackend) -> bool:
    """Whether this package created the folder as a cache, so that it may evict from it."""
    return folder.entry(MARKER) is not None


@dataclass(frozen=True)
class CacheUsage:
    """A number of cached files, and their size."""

    files: int
    bytes: int


class Cache:
    """Objects in `path`. The folder is marked as a cache only if it is created here."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.path = path
        self.folder = LocalBackend(path)
        self.folder.flushes_early = False  # what is fetched is about to be read
        self.objects = Objects(self.folder, layout)
        self.ensure()

    def ensure(self) -> None:
        """Create and mark the folder if it is not there, as after someone has deleted it."""
        if os.path.isdir(self.path):
            return
        try:
            os.makedirs(self.path)
        except FileExistsError:
            return
        except OSError as error:
            raise explain(error, "create the cache folder", self.path) from error
        note = b"cas-manifest made this folder as a cache. All of it can be deleted.\n"
        self.folder.write(MARKER, [note], len(note))

    @property
    def is_marked(self) -> bool:
        return is_cache(self.folder)

    def fetch(self, stored: Stored, download: Iterable[Chunk], *, verify: bool = True) -> str:
        """The path of a sound copy. `download` is used only if there is none, and must verify.

        Without `verify`, a copy of the right size passes for sound.
        """
        key = self.objects.key(stored)
        if self._is_sound(key, stored, verify):
            self.folder.touch(key)  # trimming takes the least recently used first
        else:
            self.ensure()
            self.objects.write(stored, download)
        return self.folder.path(key)

    def _is_sound(self, key: str, stored: Stored, verify: bool) -> bool:
        try:
            entry = self.folder.entry(key)
            if entry is None or entry.size != stored.size:
                return False
            chunks = self.folder.stream(key, entry.size)
            return not verify or Hashed(chunks, self.objects.layout).drain() == stored.id
        except (StoreError, FileNotFoundError):
            return False

    def evict(self, files: Iterable[Stored]) -> None:
        if self.is_marked:
            self.objects.delete(files)

    def usage(self) -> CacheUsage:
        return _usage(self.objects.scan())

    def trim(self, max_bytes: int) -> CacheUsage:
        """Evict the least recently used files down to `max_bytes`, and give what went."""
        if not self.is_marked:
            raise InvalidInputError(
                f"{self.path} was not created as a cache, so it may hold someone's only copy. "
                "Nothing was removed."
            )
        files = sorted(self.objects.scan(), key=lambda stored: stored.modified)
        excess = _usage(files).bytes - max_bytes
        evicted: list[Stored] = []
        for stored in files:
            if excess > 0 or max_bytes == 0:
                evicted.append(stored)
                excess -= stored.size
        self.objects.delete(evicted)
        cutoff = time.time() - _SECONDS_BEFORE_ABANDONED
        leftovers = [entry for entry in self.folder.list(STAGING) if entry.modified < cutoff]
        self.folder.delete([entry.key for entry in leftovers])
        return _usage(evicted, leftovers)


def _usage(files: Iterable[Stored], others: Iterable[Entry] = ()) -> CacheUsage:
    sizes = [each.size for each in files] + [each.size for each in others]
    return CacheUsage(len(sizes), sum(sizes))
