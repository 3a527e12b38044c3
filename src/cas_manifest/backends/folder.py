"""A folder as a backend."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from cas_manifest.backends.base import (
    Abandoned,
    Backend,
    Content,
    KeyEntry,
    MetadataListing,
    Tidied,
)
from cas_manifest.backends.file_lock import FileLock
from cas_manifest.backends.sharing import Sharing
from cas_manifest.errors import MissingObjectError
from cas_manifest.format.layout import INDEX, PACKS, RECIPES, TAGS
from cas_manifest.support.disk import (
    NO_ROOM,
    explain,
    no_room_for_tag,
    sync_descriptor,
    sync_file_system,
    sync_path,
    write_to_disk,
)
from cas_manifest.support.parallel import batched, map_parallel
from cas_manifest.support.streams import CHUNK_BYTES, READ_FLAGS, Chunk, write_each
from cas_manifest.support.waiting import DEFAULT_TIMEOUT, wait_until

_FIRST_READ_BYTES = 4096
_KEYS_PER_TURN = 32
_UNLINKING_THREADS = 32
STAGING = ".cas/tmp/"
SWAP_LOCK = ".cas/swap.lock"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


class FolderBackend(Backend):
    """A backend of files under `root`. Each write goes to a temporary file, which is renamed.

    `file_mode` and `folder_mode` apply to objects. `Sharing` sets all other permissions.
    """

    workers = 1  # Python itself limits the speed for small files, so threads would not help.
    flushes_early = True
    """Whether large files go to disk while they are written, which shortens a later sync."""
    probes_clock = True
    """Whether `now` asks the file system for its time, which takes a temporary file."""

    def __init__(self, root: str, file_mode: int | None = None, folder_mode: int | None = None):
        self.location = root
        self._base = os.path.join(root, "")
        self._file_mode = file_mode
        self._folder_mode = folder_mode
        self._sharing = Sharing(root)

    def path(self, key: str) -> str:
        return self._base + key

    def list(self, prefix: str, descend: Callable[[str], bool] | None = None) -> Iterator[KeyEntry]:
        for folder, files in self._walk(prefix, descend):
            for file in files:
                if entry := self.entry(folder + file):
                    yield entry

    def names(self, descend: Callable[[str], bool]) -> Iterator[tuple[str, Sequence[str]]]:
        return self._walk("", descend)

    def _walk(
        self, prefix: str, descend: Callable[[str], bool] | None
    ) -> Iterator[tuple[str, Sequence[str]]]:
        cut = prefix.rfind("/") + 1
        folders = [(prefix[:cut], prefix[cut:])]
        while folders:
            folder, start = folders.pop()
            files = []
            try:
                with os.scandir(self._base + folder) as entries:
                    for entry in entries:
                        if start and not entry.name.startswith(start):
                            continue
                        if entry.is_file():
                            files.append(entry.name)
                        elif descend is None or descend(f"{folder}{entry.name}/"):
                            folders.append((f"{folder}{entry.name}/", ""))
            except _ABSENT:
                continue
            except OSError as error:
                raise explain(error, "list", self.path(folder)) from error
            yield folder, files

    def list_metadata(self, keys: Collection[str]) -> MetadataListing:
        there = (key for key in keys if os.path.lexists(self._base + key))
        return {key: self.entry(key) or KeyEntry(key, 0, 0) for key in there}

    def find(self, stems: Collection[str], *, every: bool, folder: str = "") -> Iterator[KeyEntry]:
        unresolved: defaultdict[str, set[str]] = defaultdict(set)
        for stem in [folder + stem for stem in stems] if folder else stems:
            if not every and (entry := self.entry(stem)):
                yield entry
            else:
                cut = stem.rfind("/") + 1
                unresolved[stem[:cut]].add(stem[cut:])
        for parent, wanted in unresolved.items():
            for name in self._names(parent):
                if name.partition(".")[0] in wanted and (entry := self.entry(parent + name)):
                    yield entry

    def entry(self, key: str) -> KeyEntry | None:
        try:
            status = os.stat(self._base + key)
        except _ABSENT:
            return None
        except OSError as error:
            raise explain(error, "read", self.path(key)) from error
        if not stat.S_ISREG(status.st_mode):
            return None
        # `rsync -a` restores old mtimes; ctime tells when the file really arrived.
        return KeyEntry(key, status.st_size, max(status.st_mtime, status.st_ctime))

    def _names(self, folder: str) -> Sequence[str]:
        try:
            return os.listdir(self._base + folder)
        except _ABSENT:
            return ()
        except OSError as error:
            raise explain(error, "list", self.path(folder)) from error

    def read(self, key: str, limit: int | None = None, start: int = 0) -> Content | None:
        try:
            descriptor = os.open(self._base + key, READ_FLAGS)
            try:
                if start:
                    os.lseek(descriptor, start, os.SEEK_SET)
                data = os.read(descriptor, _FIRST_READ_BYTES if limit is None else limit)
                size = os.lseek(descriptor, 0, os.SEEK_END)
                if start + len(data) < size and len(data) != limit:
                    os.lseek(descriptor, start, os.SEEK_SET)
                    with open(descriptor, "rb", closefd=False) as file:
                        data = file.read(limit)
            finally:
                os.close(descriptor)
        except _ABSENT:
            return None
        except OSError as error:
            raise explain(error, "read", self.path(key)) from error
        return Content(data, size, data)

    def stream(self, key: str, size: int) -> Iterator[Chunk]:
        try:
            with open(self._base + key, "rb", buffering=0) as file:
                while chunk := file.read(min(size + 1, CHUNK_BYTES)):
                    yield chunk
        except _ABSENT:
            raise MissingObjectError(f"{self.path(key)} has gone.") from None
        except OSError as error:
            raise explain(error, "read", self.path(key)) from error

    def write(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        # Sync the store's own records at once: one that a power cut left empty could stop gc.
        # Sync packs too, because later writers rely on their chunks without reading them.
        bookkeeping = key.startswith(".cas/") and not key.startswith((PACKS, RECIPES))
        durable = (bookkeeping and not key.startswith(INDEX)) or key.startswith(PACKS)
        eager = self.flushes_early and size > CHUNK_BYTES and not durable
        self.publish(self.stage(chunks, durable=durable, eager=eager, bookkeeping=bookkeeping), key)

    def stage(
        self,
        chunks: Iterable[Chunk],
        *,
        durable: bool = False,
        eager: bool = False,
        bookkeeping: bool = False,
    ) -> str:
        """Write a temporary file in the store, and return its path for `publish` or `discard`.

        `durable` syncs it to disk. `eager` sends it to disk while it is written, which shortens a
        later sync. `bookkeeping` marks a file such as a tag, which all the store's users must read.
        """
        staged = f"{self._base}{STAGING}{os.urandom(12).hex()}"
        try:
            try:
                descriptor = os.open(staged, _CREATE, 0o666)
            except FileNotFoundError:
                self._sharing.make_folders(STAGING.rstrip("/"))
                descriptor = os.open(staged, _CREATE, 0o666)
            try:
                if not bookkeeping:
                    self._sharing.share_object(descriptor)
                if self._file_mode is not None:
                    os.chmod(staged, self._file_mode)
                if bookkeeping:  # This comes last, or `file_mode` could hide a tag from others.
                    self._sharing.share_file(descriptor)
                (write_to_disk if eager else write_each)(descriptor, chunks)
                if durable:
                    sync_descriptor(descriptor)
            finally:
                os.close(descriptor)
        except BaseException as error:
            self.discard(staged)
            if isinstance(error, OSError):
                raise explain(error, "write to", self.location) from None
            raise
        return staged

    def publish(self, staged: str, key: str) -> None:
        """Rename a staged file to `key`."""
        path = self._base + key
        try:
            try:
                os.replace(staged, path)
            except FileNotFoundError:
                mode = None if key.startswith(".cas/") else self._folder_mode
                self._sharing.make_folders(key.rpartition("/")[0], mode)
                os.replace(staged, path)
        except OSError as error:
            self.discard(staged)
            raise explain(error, "write", path) from error

    def discard(self, staged: str) -> None:
        with suppress(OSError):
            os.unlink(staged)

    def touch(self, key: str) -> bool:
        """Set a file's modification time to now. False if it is absent or we lack permission."""
        try:
            os.utime(self._base + key)
        except OSError:
            return False
        return True

    def open_lock(self, key: str) -> FileLock:
        """Open a lock file in `.cas/`, and create it if it is missing."""
        with suppress(FileNotFoundError):
            return FileLock(self.path(key))
        self.create_lock(key)
        return FileLock(self.path(key))

    def create_lock(self, key: str) -> None:
        self._sharing.make_folders(".cas")
        with suppress(FileExistsError):
            descriptor = os.open(self.path(key), _CREATE, 0o666)
            try:
                self._sharing.share_file(descriptor)
            finally:
                os.close(descriptor)

    def swap(self, key: str, data: bytes, version: object | None) -> bool:
        try:
            return self._swap(key, data, version)
        except OSError as error:
            if error.errno in NO_ROOM and key.startswith(TAGS) and version is not None:
                raise no_room_for_tag(error, self.path(key)) from None
            raise

    def _swap(self, key: str, data: bytes, version: object | None) -> bool:
        durable = not key.startswith(INDEX)  # The index can be rebuilt, so it needs no sync.
        staged = self.stage([data], durable=durable, bookkeeping=True)
        try:
            with self.open_lock(SWAP_LOCK) as lock:
                reason = f"another update of {self.path(key)} to end."
                wait_until(lock.try_acquire, lambda: reason, DEFAULT_TIMEOUT, 0.02)
                current = self.read(key)
                if (current and current.version) != version:
                    return False
                self.publish(staged, key)
            while key and durable:  # Any folder above the key may be new, so sync them all.
                key = key.rpartition("/")[0]
                sync_path(self.path(key))
        except OSError as error:
            raise explain(error, "update", self.path(key)) from error
        finally:
            self.discard(staged)
        return True

    def delete(self, keys: Sequence[str]) -> None:
        # An unlink mostly waits for the file system, so here threads do help.
        batches = list(batched(keys, _KEYS_PER_TURN))
        map_parallel(self._unlink, batches, _UNLINKING_THREADS, patient=len(batches) > 1)
        # Remove empty folders in deep layouts, where each object would leave several behind.
        for folder in {key.rpartition("/")[0] for key in keys if key.count("/") > 1}:
            with suppress(OSError):
                while folder and not folder.startswith(".cas"):
                    os.rmdir(self._base + folder)
                    folder = folder.rpartition("/")[0]

    def _unlink(self, keys: Sequence[str]) -> None:
        for key in keys:
            try:
                os.unlink(self._base + key)
            except FileNotFoundError:
                pass
            except OSError as error:
                raise explain(error, "delete", self.path(key)) from error

    def now(self) -> float:
        if not self.probes_clock:
            return time.time()
        try:
            probe = self.stage([])  # A file server's clock may differ from this machine's.
        except OSError:
            return time.time()  # The store is read-only or full.
        try:
            return os.stat(probe).st_mtime
        except FileNotFoundError:
            return time.time()  # Another gc deleted the probe as a leftover.
        finally:
            self.discard(probe)

    def sync(self) -> None:
        try:
            sync_file_system(self.location)
        except OSError as error:
            raise explain(error, "sync", self.location) from error

    def tidy(self, abandoned: Abandoned) -> Tidied:
        # Writers are locked out now, so every temporary file was left by a dead writer.
        leftovers = [entry.key for entry in self.list(STAGING)]
        self._unlink(leftovers)
        return Tidied(len(leftovers))
