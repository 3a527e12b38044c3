"""Read-only files and folders in the cache, which are never evicted while a process uses them.

Each is kept in a folder `KEY/`. A process that uses it holds a shared lock on `KEY.use`, and one
that writes it locks `KEY.make`. If someone has modified the folder, it is repaired in place, so
that no file vanishes while it is in use.
"""

import hashlib
import json
import math
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cas_manifest.backends.file_lock import FileLock
from cas_manifest.errors import CasError
from cas_manifest.support.disk import explain_cache, remove_tree, sync_file_system
from cas_manifest.support.waiting import wait_until

# Files are dated 1980, so that any write changes their time. Zip files allow no earlier year.
_LONG_AGO = 315_705_600
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)
_COARSEST_TICK_SECONDS = 2
_held: dict[str, FileLock] = {}


class KeptPath(NamedTuple):
    key: str
    size: int
    modified: float


class PathSource(NamedTuple):
    """A function that writes a folder for the cache, and the algorithm that hashes its files."""

    write: Callable[[str], Mapping[str, str]]
    """Creates the folder that it is given, and returns each file's id by its path in there."""
    algorithm: str


class _Line(NamedTuple):
    path: str
    id: str
    """Empty for a folder or a symlink."""
    kind: str
    stamp: str


class PathInventory:
    """A list of what a cached folder should hold, to detect changes without asking the store.

    `KEY.files` has a line per entry. `KEY.json` is written last, with a hash of their metadata.
    """

    def __init__(self, top: Path) -> None:
        self._top = top
        self._summary = top.with_suffix(".json")
        self._lines = top.with_suffix(".files")

    def is_untouched(self) -> bool:
        """Whether all file metadata is unchanged since `record`. If so, note the time of use."""
        with suppress(*_UNREADABLE):
            recorded, digest = json.loads(self._summary.read_bytes())[1], hashlib.sha256()
            for path, status in _walk(self._top):
                digest.update(ascii((path, _stamp(status))).encode())
            if self._top.is_dir() and recorded == digest.hexdigest():
                with suppress(OSError):
                    os.utime(self._summary)
                return True
        return False

    def tidy(self) -> bool:
        """Return whether the folder's recorded files are intact, and if so delete any extra files.

        An extra might be `__pycache__`. Only the files whose metadata has changed are hashed.
        """
        try:
            algorithm = json.loads(self._summary.read_bytes())[2]
            extras, ids = dict(_walk(self._top)), {}
            for line in self._read():
                status, ids[line.path] = extras.pop(line.path), line.id
                if line.kind != self._kind(line.path, status):
                    return False
                if line.id and line.stamp != _stamp(status):
                    with open(self._top / line.path, "rb") as file:
                        if hashlib.file_digest(file, algorithm).hexdigest() != line.id:
                            return False
            if not self._top.is_dir():
                return False
        except _UNREADABLE:
            return False
        for extra in extras:
            _remove(self._top, extra)
        with suppress(OSError):  # A read-only cache is compared again each time.
            self.record(ids, algorithm)
        return True

    def record(self, ids: Mapping[str, str], algorithm: str) -> int:
        """Record the folder's present state as correct, and return its size in bytes."""
        size, newest, digest = 0, 0, hashlib.sha256()
        staged = self._lines.with_suffix(".files-new")
        with staged.open("w") as lines:
            for path, status in _walk(self._top):
                line = _Line(path, ids.get(path, ""), self._kind(path, status), _stamp(status))
                print(json.dumps(line), file=lines)
                digest.update(ascii((path, line.stamp)).encode())
                size += status.st_size * stat.S_ISREG(status.st_mode)
                newest = max(newest, status.st_ctime_ns)
            lines.flush()
            os.fsync(lines.fileno())
        staged.replace(self._lines)
        self._summary.write_text(json.dumps([size, digest.hexdigest(), algorithm]))
        # A change within the same tick of the file system's clock would leave the same stamp.
        deadline = time.monotonic() + _COARSEST_TICK_SECONDS
        while self._summary.stat().st_ctime_ns <= newest and time.monotonic() < deadline:
            time.sleep(0.001)
            os.utime(self._summary)
        return size

    def files_of(self, blobs: Set[str]) -> list[str] | None:
        """Return the paths of the files whose id is in `blobs`, or None if that is not known."""
        with suppress(*_UNREADABLE):
            if not os.path.exists(f"{self._top}.new"):
                return [line.path for line in self._read() if line.id in blobs]
        return None

    def size_and_last_use(self) -> tuple[int, float] | None:
        with suppress(*_UNREADABLE):
            return int(json.loads(self._summary.read_bytes())[0]), self._summary.stat().st_mtime
        return None

    def delete(self) -> None:
        self._summary.unlink(missing_ok=True)
        self._lines.unlink(missing_ok=True)

    def _read(self) -> Iterator[_Line]:
        with self._lines.open() as lines:
            yield from (_Line(*json.loads(line)) for line in lines)

    def _kind(self, path: str, status: os.stat_result) -> str:
        if stat.S_ISLNK(status.st_mode):
            return f"link to {os.readlink(self._top / path)}"
        return f"{stat.S_IFMT(status.st_mode) | status.st_mode & stat.S_IXUSR:o}"


def _stamp(status: os.stat_result) -> str:
    """Return a file's inode, size and times as text. It changes with any write, even `cp -p`."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield (relative path, `lstat` result) for everything under `top`, in a fixed order."""
    folders = [""] if top.is_dir() else []
    for folder in folders:  # The loop adds to this list.
        for name in sorted(os.listdir(f"{top}/{folder}")):
            status = os.lstat(f"{top}/{folder}{name}")
            folders += [f"{folder}{name}/"] * stat.S_ISDIR(status.st_mode)
            yield folder + name, status


class KeptPaths:
    """Read-only folders cached under `folder`. `ensure()` creates the enclosing cache."""

    def __init__(self, folder: str, ensure: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        self._ensure = ensure

    def get(self, key: str, source: PathSource | None) -> tuple[Path, int] | None:
        """Return (cached folder for `key`, bytes written to create or repair it).

        A missing or damaged folder is written from `source`. If `source` is None, return None
        instead. The folder cannot be evicted until this process ends.
        """
        path = Path(self.folder, key)
        inventory = PathInventory(path)
        try:
            self._hold(path)
            if inventory.is_untouched():
                return path, 0
            with _changing(path):
                if inventory.is_untouched() or inventory.tidy():
                    return path, 0
                return source and (path, _make(path, inventory, source))
        except CasError:
            raise
        except OSError as error:
            raise explain_cache(error, self.folder) from error

    def _hold(self, path: Path) -> None:
        name = f"{path}.use"
        if name not in _held or not os.path.exists(name):
            self._ensure()
            os.makedirs(self.folder, exist_ok=True)
            lock = _held[name] = _lock(name)
            try_to_share = partial(lock.try_acquire, shared=True)
            wait_until(try_to_share, lambda: f"{path} to be evicted.", math.inf, 0.1)

    def listed(self) -> Iterator[KeptPath]:
        """Yield every cached folder. One left unfinished by a killed process counts as oldest."""
        for lock in Path(self.folder).glob("*.use"):
            path, staged = lock.with_suffix(""), lock.with_suffix(".new")
            if usage := PathInventory(path).size_and_last_use():
                yield KeptPath(path.name, *usage)
            elif path.exists() or staged.exists():
                statuses = (status for top in (path, staged) for _, status in _walk(top))
                size = sum(status.st_size for status in statuses if stat.S_ISREG(status.st_mode))
                yield KeptPath(path.name, size, 0)

    def evict(self, key: str) -> bool:
        """Delete the cached folder `key`. Return False, and leave it, if a process is using it."""
        path = Path(self.folder, key)
        with _lock(f"{path}.use") as lock:
            if free := lock.try_acquire():
                PathInventory(path).delete()
                remove_tree(str(path))
                remove_tree(f"{path}.new")
        return free

    def forget(self, key: str, blobs: Set[str]) -> bool:
        """Delete the files whose id is in `blobs` from the cached folder `key`, even if in use.

        Return False if some of them may remain.
        """
        path = Path(self.folder, key)
        inventory = PathInventory(path)
        if not os.path.exists(f"{path}.use") or inventory.files_of(blobs) == []:
            return True
        folders = [str(path), f"{path}.new"]
        try:
            if self.evict(key):  # This leaves any file that it may not delete.
                return not any(map(os.path.exists, folders))
            with _changing(path):
                remove_tree(f"{path}.new")
                if (files := inventory.files_of(blobs)) is None:
                    return not path.exists()
                for file in files:
                    _remove(path, file)
        except OSError as error:
            if any(map(os.path.exists, folders)):
                raise explain_cache(error, self.folder) from error
        return True


def _lock(path: str) -> FileLock:
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666))
    return FileLock(path, os.O_RDONLY)


@contextmanager
def _changing(path: Path) -> Iterator[None]:
    with _lock(f"{path}.make") as lock:
        wait_until(lock.try_acquire, lambda: f"another process to write {path}.", math.inf, 0.1)
        yield


def _make(path: Path, inventory: PathInventory, source: PathSource) -> int:
    staged = f"{path}.new"
    remove_tree(staged)
    try:
        ids = source.write(staged)
        sync_file_system(staged)  # A power cut could otherwise leave files of zeros.
        inventory.delete()
        _move_over(staged, str(path))
    finally:
        remove_tree(staged)
    for inner, status in [*_walk(path), ("", path.stat())]:
        if not stat.S_ISLNK(status.st_mode):
            os.utime(path / inner, (_LONG_AGO, _LONG_AGO))
            os.chmod(path / inner, stat.S_IMODE(status.st_mode) & ~0o222)
    return inventory.record(ids, source.algorithm)


def _move_over(new_root: str, old_root: str) -> None:
    """Rename each new file over the old one, so that a reader never finds one missing."""
    pairs = [(new_root, old_root)]
    for new, old in pairs:  # The loop adds to this list.
        if _is_folder(new) and _is_folder(old):
            os.chmod(old, os.stat(new).st_mode)
            names = set(os.listdir(new))
            for extra in set(os.listdir(old)) - names:
                _delete(f"{old}/{extra}")
            pairs += [(f"{new}/{name}", f"{old}/{name}") for name in names]
        else:
            if _is_folder(new) or _is_folder(old):
                _delete(old)
            os.replace(new, old)


def _remove(top: Path, inner: str) -> None:
    """Delete an entry of a read-only folder, unless the way to it leads through a symlink."""
    folder = (top / inner).parent
    if os.path.lexists(top / inner) and folder.resolve() == (top.resolve() / inner).parent:
        mode = folder.stat().st_mode
        folder.chmod(mode | stat.S_IWUSR)
        _delete(str(top / inner))
        folder.chmod(mode & ~0o222)


def _delete(path: str) -> None:
    remove_tree(path) if _is_folder(path) else Path(path).unlink(missing_ok=True)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
