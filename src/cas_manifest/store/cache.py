"""Local copies of a store's objects. A copy is never taken as proof that the store has it."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

from cas_manifest.backends.base import KeyEntry
from cas_manifest.backends.folder import STAGING, FolderBackend
from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import Layout
from cas_manifest.settings import Settings
from cas_manifest.store.kept_paths import KeptPath, KeptPaths
from cas_manifest.store.objects import Objects
from cas_manifest.store.stored import Stored
from cas_manifest.support.disk import explain_cache
from cas_manifest.support.streams import Chunk

MARKER = ".cas/cache"
_PATHS = ".cas/paths"
_SHARE_TO_KEEP = 0.9
_SECONDS_TO_OPEN = 10
_IDS_TO_REMEMBER = 100_000
_SECONDS_BEFORE_ABANDONED = 24 * 3600


def is_cache(folder: FolderBackend) -> bool:
    """Whether this package created the folder as a cache, so that it may evict from it."""
    return folder.entry(MARKER) is not None


@dataclass(frozen=True)
class CacheUsage:
    """A number of cached files, and their size."""

    files: int
    bytes: int


class Cache:
    """A cache of objects in the folder `path`. It evicts only from a folder that it created."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.path = path
        self.folder = FolderBackend(path)
        self.folder.flushes_early = False  # what is fetched is about to be read
        self.objects = Objects(self.folder, layout)
        self.paths = KeptPaths(os.path.join(path, _PATHS), self.ensure)
        self._thread = threading.local()
        self._room: int | None = None
        """How many more bytes fit, as far as this process knows."""

    def ensure(self) -> None:
        """Create the folder if it is missing, with a marker file that identifies it as a cache."""
        if self.is_marked:
            return
        ours = os.path.dirname(Settings().cache_folder("objects", ""))
        is_ours = self.path.startswith(ours + os.sep)
        if os.path.isdir(self.path) and not is_ours:
            return
        try:
            os.makedirs(self.path, exist_ok=is_ours)
        except FileExistsError:
            return
        except OSError as error:
            raise explain_cache(error, self.path) from error
        note = b"cas-manifest made this folder as a cache. All of it can be deleted.\n"
        self.folder.write(MARKER, [note], len(note))

    @property
    def is_marked(self) -> bool:
        return is_cache(self.folder)

    def fetch(self, stored: Stored, download: Iterable[Chunk], *, verify: bool = True) -> str:
        """Return the path of an intact cached copy, writing one from `download` if need be.

        Without `verify`, any copy of the right size counts as intact.
        """
        key = self.objects.key(stored)
        if self._is_intact(key, stored, verify):
            self.folder.touch(key)  # `trim` evicts the least recently used first.
        else:
            self.ensure()
            try:
                self.objects.write(stored, download)
            except StoreError as error:
                raise (
                    explain_cache(error, self.path) if self.path in str(error) else error
                ) from None
            self.added(stored.size, stored.id)
        return self.folder.path(key)

    def prefetch(self, objects: Objects, files: Sequence[Stored]) -> None:
        """Copy the packed blobs among `files` into the cache, in few requests. Skip cached ones."""
        cached = self.objects.find({stored.id for stored in files if stored.packed})
        lacking = [stored for stored in files if stored.packed and stored.id not in cached]
        self.ensure()
        objects.read_each(lacking, lambda at, chunks: self.objects.write(lacking[at], chunks))
        self.added(sum(stored.size for stored in lacking))

    def read(self, stored: Stored, download: Iterable[Chunk]) -> bytes:
        """Return a small object's bytes from the cache, or else from `download`, caching them."""
        if (data := self.held(stored)) is None:
            self.keep(stored, data := b"".join(download))
        return data

    def held(self, stored: Stored) -> bytes | None:
        """Return an object's bytes from the cache, or None if it is not there or is damaged.

        A copy that is larger than `stored.size` may also give None.
        """
        key = self.objects.key(stored)
        with suppress(StoreError):
            held = self.folder.read(key, stored.size + 1)
            if held and self.objects.layout.id_of(held.data) == stored.id:
                self.folder.touch(key)
                return held.data
        return None

    def keep(self, stored: Stored, data: bytes) -> None:
        with suppress(StoreError):  # A full or read-only cache only costs the next read.
            self.ensure()
            self.objects.write(stored, [data])
            self.added(len(data), stored.id)

    @property
    def limit(self) -> float:
        return Settings().cache_limit

    def added(self, size: int, newest: str = "") -> None:
        """Note that `size` bytes were just cached, and evict old files if the cache is full.

        `newest` is the id of the object that was added. This call does not evict it.
        """
        if (limit := self.limit) == math.inf:
            return
        # Spare what another thread or process has just fetched, as it may not have opened it yet.
        own, recent = vars(self._thread).setdefault("ids", set()), time.time() - _SECONDS_TO_OPEN
        own.discard(newest)

        def is_just_fetched(stored: Stored) -> bool:
            return stored.id not in own and stored.modified > recent

        self._room = -1 if self._room is None else self._room - size
        if self._room < 0 and self.is_marked:
            if (used := self.usage().bytes) > limit:
                used -= self.trim(int(limit * _SHARE_TO_KEEP), is_just_fetched).bytes
            # Other processes add to it too, so it is measured again before it can be full.
            self._room = min(int(limit) - used, int(limit * (1 - _SHARE_TO_KEEP)))
        if len(own) > _IDS_TO_REMEMBER:
            own.clear()
        own.add(newest)

    def _is_intact(self, key: str, stored: Stored, verify: bool) -> bool:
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

    def forget(self, ids: Set[str]) -> list[str]:
        """Delete every cached copy of `ids`, including those inside cached folders.

        Return the paths that could not be deleted.
        """
        files = [file for found in self.objects.find(ids, every=True).values() for file in found]
        with suppress(StoreError):
            self.evict(files)
        staying = list(filter(os.path.exists, map(self.folder.path, map(self.objects.key, files))))
        for kept in list(self.paths.listed()) if ids else ():
            with suppress(StoreError):  # A read-only path must not stop the others from going.
                if self.paths.forget(kept.key, ids):
                    continue
            staying.append(f"{self.paths.folder}/{kept.key}")
        return staying

    def usage(self) -> CacheUsage:
        return _usage([*self.objects.scan(), *self.paths.listed()])

    def trim(self, max_bytes: int, stays: Callable[[Stored], bool] = lambda _: False) -> CacheUsage:
        """Evict the least recently used files until `max_bytes` remain. Return what was removed.

        Cached folders that are in use are kept, and so is any object for which `stays` is true.
        """
        if not self.is_marked:
            raise InvalidInputError(
                f"{self.path} was not created as a cache, so it may hold someone's only copy. "
                "Nothing was removed."
            )
        files: list[Stored | KeptPath] = [*self.objects.scan(), *self.paths.listed()]
        excess = _usage(files).bytes - max_bytes
        evicted: list[Stored | KeptPath] = []
        for file in sorted(files, key=lambda file: file.modified):
            if excess <= 0 < max_bytes:
                break
            if self.paths.evict(file.key) if isinstance(file, KeptPath) else not stays(file):
                evicted.append(file)
                excess -= file.size
        self.objects.delete(file for file in evicted if isinstance(file, Stored))
        cutoff = time.time() - _SECONDS_BEFORE_ABANDONED
        leftovers = [entry for entry in self.folder.list(STAGING) if entry.modified < cutoff]
        self.folder.delete([entry.key for entry in leftovers])
        return _usage([*evicted, *leftovers])


def _usage(files: Sequence[Stored | KeptPath | KeyEntry]) -> CacheUsage:
    return CacheUsage(len(files), sum(file.size for file in files))
