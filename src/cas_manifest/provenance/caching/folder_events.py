"""Watching which files in some folders are read or changed, with Linux's inotify.

inotify sees native code too. But it also reports every other process, and never says which.
"""

import errno
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from posix import stat  # The tracer wraps `os.stat`, which would slow each watch.
from typing import NamedTuple

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

# What has happened to a file. These are plain numbers, since an enum is slow for each event.
OPENED, READ, CHANGED, FINISHED, READ_BACK = (1 << bit for bit in range(5))
"""Bit flags: read before a write (`READ`), read after one (`READ_BACK`), saved (`FINISHED`)."""

_OPEN, _ACCESS, _CLOSED_UNCHANGED = int(flags.OPEN), int(flags.ACCESS), int(flags.CLOSE_NOWRITE)
_CHANGES = flags.MODIFY | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
_FINISHES = flags.CLOSE_WRITE | flags.MOVED_TO
_MASK = _OPEN | _ACCESS | _CLOSED_UNCHANGED | _CHANGES | _FINISHES | flags.EXCL_UNLINK
_IS_A_FOLDER, _OVERFLOW, _WATCH_ENDED = int(flags.ISDIR), int(flags.Q_OVERFLOW), int(flags.IGNORED)
_PAUSE_SECONDS = 0.02
_MARKS_AN_ENVIRONMENT_OR_STORE = frozenset({"pyvenv.cfg", "conda-meta", ".cas"})


class Folder(NamedTuple):
    """A snapshot of a folder when watching began: a hash of its names, and its number of files."""

    names_hash: int
    files: int


class FolderEvents:
    """Records which watched files are opened, read or changed between `start` and `stop`."""

    def __init__(self, is_passed_over: Callable[[str], bool]) -> None:
        self.gap: str | None = None
        """The reason why some events may have been missed, or None if none were."""
        self.folders: dict[str, Folder] = {}
        self._is_passed_over = is_passed_over
        self._trees: set[str] = set()
        self._watches: dict[str, int] = {}
        self._by_inode: dict[tuple[int, int], int] = {}
        self._paths = defaultdict[int, list[str]](list)
        """The paths of each watch. Symlinks can give a folder several."""
        self._files: dict[tuple[int, str], int] = {}
        self._opens = Counter[int]()
        self._listed: set[int] = set()
        self._removed: set[int] = set()
        self._lock = threading.RLock()
        self._stopped = threading.Event()

    def start(self) -> None:
        self._inotify = INotify(nonblocking=True)
        threading.Thread(target=self._collect_until_stopped, name="casm-watch", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self.collect()
            self._stopped.set()

    def _collect_until_stopped(self) -> None:
        """Keep reading events so that the kernel's queue does not overflow, until `stop`.

        Closing inotify is slow, so this background thread does that too.
        """
        with self._inotify:
            while not self._stopped.wait(_PAUSE_SECONDS):
                self.collect()

    def watch(self, path: str, *, recursive: bool) -> None:
        """Watch a file, or the files in a folder. Symlinks are followed."""
        pending: list[tuple[str, tuple[int, ...]]] = [(path, ())]
        while pending and not self.gap:
            path, above = pending.pop()
            if path in (self._trees if recursive else self._watches):
                continue
            try:
                with os.scandir(path) as scan:
                    entries = list(scan)
            except OSError:
                self._add(path)
                continue
            names = frozenset(entry.name for entry in entries)
            if above and not names.isdisjoint(_MARKS_AN_ENVIRONMENT_OR_STORE):
                continue
            if (watch := self._add(path)) is None or watch in above:
                continue
            inner = [entry for entry in entries if _leads_further(entry)]
            self.folders.setdefault(path, Folder(hash(names), len(entries) - len(inner)))
            if recursive:
                self._trees.add(path)
            # A linked file needs a watch of its own, as its events go to the folder that holds it.
            wanted = (entry.path for entry in inner if recursive or os.path.isfile(entry.path))
            pending += ((at, (*above, watch)) for at in wanted if not self._is_passed_over(at))

    def _add(self, path: str) -> int | None:
        with self._lock:
            if self._stopped.is_set():
                return None
            try:
                inode = _inode_of(path)
                watch: int = self._inotify.add_watch(path, _MASK)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    self.gap = (
                        "it has more folders to watch than fs.inotify.max_user_watches allows"
                    )
                return None
            self._by_inode[inode] = watch
            if path not in self._watches:
                self._watches[path] = watch
                self._paths[watch].append(path)
            return watch

    def discount_listing(self, path: str | bytes) -> None:
        """Do not count the next listing of this folder: Python makes it, and not native code."""
        with self._lock, suppress(OSError, KeyError, ValueError):
            self._opens[self._by_inode[_inode_of(path)]] -= 1

    def collect(self) -> None:
        with self._lock:
            for watch, mask, _, name in () if self._stopped.is_set() else self._inotify.read(0):
                if mask & _OVERFLOW:
                    self.gap = "files were used faster than fs.inotify.max_queued_events allows"
                elif mask & _WATCH_ENDED:
                    self._removed.add(watch)
                elif not mask & _IS_A_FOLDER:
                    self._files[watch, name] = _after(self._files.get((watch, name), 0), mask)
                elif not name and mask & _OPEN:
                    self._opens[watch] += 1
                elif not name and mask & _ACCESS:
                    self._listed.add(watch)

    def history(self, path: str) -> int:
        """Return the flags, such as READ and CHANGED, of the events on one file so far."""
        self.collect()
        folder, name = os.path.split(path)
        in_folder = self._files.get((self._watches.get(folder, 0), name), 0)
        return in_folder or self._files.get((self._watches.get(path, 0), ""), 0)

    def files(self) -> Iterator[tuple[str, int]]:
        for (watch, name), history in self._files.items():
            for path in self._paths[watch]:
                yield os.path.join(path, name) if name else path, history

    def listed(self) -> set[str]:
        """Return the watched folders that were listed, except any that were removed since."""
        watches = (watch for watch in self._listed - self._removed if self._opens[watch] > 0)
        return {path for watch in watches for path in self._paths[watch] if path in self.folders}


def _inode_of(path: str | bytes) -> tuple[int, int]:
    status = stat(path)
    return status.st_dev, status.st_ino


def _leads_further(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() or entry.is_dir(follow_symlinks=False)


def _after(history: int, mask: int) -> int:
    if mask & _FINISHES:
        history |= FINISHED
    if mask & _CHANGES:
        return history | CHANGED
    if history & CHANGED:
        return history | READ_BACK if mask & _CLOSED_UNCHANGED else history
    if mask & _OPEN:  # Reading a mapped file raises no event, so a second opening must count.
        return history | (READ if history & OPENED and not history & FINISHED else OPENED)
    return history | READ if mask & (_ACCESS | _CLOSED_UNCHANGED) else history
