"""Files and folders that stay in a cache, read-only, for as long as some process uses them.

Each is `KEY/` with `KEY.json` beside it, which is written last and tells whether it has been
changed. A user holds `KEY.use` shared, and its maker holds `KEY.make` alone.
"""

import hashlib
import json
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import CasError
from cas_manifest.stores.local.file_lock import FileLock
from cas_manifest.support.local_errors import explain
from cas_manifest.support.syncing import sync_file_system
from cas_manifest.support.trees import remove_tree
from cas_manifest.support.waiting import wait_until

# Any write then shows in the time, however soon it comes. Zip files know no earlier year.
_LONG_AGO = 315_705_600
_held: dict[str, FileLock] = {}


class Kept(NamedTuple):
    key: str
    size: int
    modified: float


class KeptPaths:
    def __init__(self, folder: str, ensure: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        self._ensure = ensure

    def get(self, key: str, write: Callable[[str], None] | None) -> tuple[Path, int] | None:
        """The folder, which this process then holds, and how many bytes had to be written.

        `write` creates it at the path that it is given. Without that, None if it is not there.
        """
        path = Path(self.folder, key)
        try:
            self._hold(path)
            if _is_unchanged(path):
                return path, 0
            if write is None:
                return None
            with _lock(f"{path}.make") as lock:
                wait_until(
                    lock.try_acquire, lambda: f"another process to write {path}.", math.inf, 0.1
                )
                return path, 0 if _is_unchanged(path) else _make(path, write)
        except CasError:
            raise
        except OSError as error:
            raise explain(error, "write to the cache", self.folder) from error

    def _hold(self, path: Path) -> None:
        name = f"{path}.use"
        if name not in _held or not os.path.exists(name):
            self._ensure()
            os.makedirs(self.folder, exist_ok=True)
            lock = _held[name] = _lock(name)
            wait_until(
                lambda: lock.try_acquire(shared=True),
                lambda: f"{path} to be evicted.",
                math.inf,
                0.1,
            )

    def listed(self) -> Iterator[Kept]:
        """What a killed process left unfinished comes as the oldest."""
        for path in Path(self.folder).glob("*.use"):
            try:
                about = path.with_suffix(".json")
                yield Kept(path.stem, int(json.loads(about.read_bytes())[0]), about.stat().st_mtime)
            except (OSError, ValueError, LookupError, TypeError):
                if path.with_suffix("").exists() or path.with_suffix(".new").exists():
                    yield Kept(path.stem, _survey(path.with_suffix(".new"))[0], 0)

    def evict(self, key: str) -> bool:
        """False if a live process holds it."""
        path = Path(self.folder, key)
        with _lock(f"{path}.use") as lock:
            if free := lock.try_acquire():
                _remove(path)
        return free


def _lock(path: str) -> FileLock:
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666))
    return FileLock(path, os.O_RDONLY)


def _is_unchanged(path: Path) -> bool:
    with suppress(OSError, ValueError):
        about = path.with_suffix(".json")
        if path.is_dir() and json.loads(about.read_bytes()) == list(_survey(path)):
            with suppress(OSError):
                os.utime(about)
            return True
    return False


def _make(path: Path, write: Callable[[str], None]) -> int:
    _remove(path)
    staged = path.with_suffix(".new")
    try:
        write(str(staged))
        for each, status in [*_walk(staged), (str(staged), staged.stat())]:
            if not stat.S_ISLNK(status.st_mode):
                os.utime(each, (_LONG_AGO, _LONG_AGO))
                os.chmod(each, stat.S_IMODE(status.st_mode) & ~0o222)
        facts = _survey(staged)
        sync_file_system(str(staged))  # A power cut could otherwise leave files of zeros.
        staged.rename(path)
    finally:
        remove_tree(str(staged))
    path.with_suffix(".json").write_text(json.dumps(facts))
    return facts[0]


def _remove(path: Path) -> None:
    path.with_suffix(".json").unlink(missing_ok=True)
    remove_tree(str(path))
    remove_tree(str(path.with_suffix(".new")))


def _survey(top: Path) -> tuple[int, str]:
    """Its bytes, and a hash of what a change to any file would alter."""
    size, digest, start = 0, hashlib.sha256(), len(str(top))
    for path, status in _walk(top):
        is_file = stat.S_ISREG(status.st_mode)
        size += status.st_size * is_file
        facts = (status.st_size, status.st_mtime_ns) if is_file else stat.S_IFMT(status.st_mode)
        digest.update(ascii((path[start:], facts)).encode())
    return size, digest.hexdigest()


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    folders = [str(top)] if top.is_dir() else []
    for folder in folders:  # which grows meanwhile
        for name in sorted(os.listdir(folder)):
            status = os.lstat(path := f"{folder}/{name}")
            folders += [path] * stat.S_ISDIR(status.st_mode)
            yield path, status
