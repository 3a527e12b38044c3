"""The files that a step depends on, as they were before it could change them."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cas_manifest.files.fingerprints import is_on_s3
from cas_manifest.files.states import ABSENT, FILE, LISTING, PRESENCE, state_of
from cas_manifest.provenance.caching.reach import IncomparableError
from cas_manifest.provenance.source.packages import is_installed
from cas_manifest.stores.base import Store
from cas_manifest.support.local_paths import user_cache_folder

_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")
_WRITES_AFRESH = os.O_TRUNC | os.O_EXCL


class Reads:
    """Each file goes by a label such as `the file data/a.csv`, which holds in another checkout."""

    def __init__(self, store: Store, root: str) -> None:
        self._store = store
        self._root = root
        self._folder = os.getcwd()
        self.named: dict[str, str] = {}
        """The state of each file or folder that the step's values name."""
        self._paths: dict[str, str] = {}
        """By label, the full path of all that is named, whether it is there or not."""
        self._opened: dict[str, str] = {}
        self._made: set[str] = set()
        self._appended: set[str] = set()
        self._covered = [os.path.join(Path(user_cache_folder("", "")).parent, "")]

    def state(self, label: str) -> str:
        return state_of(self._store, label, self._root, self._folder)

    def name(self, texts: Iterable[str], paths: Iterable[str]) -> None:
        """A library's native code opens files unseen, so one that is named counts as read."""
        names = {each for each in (*texts, *paths) if each.isprintable() and each.strip()}
        # A folder that holds the whole project is only where other paths start.
        starts = {each for each in names if each.strip("./") and self._is_wide(each)}
        names |= {os.path.join(start, each) for start in starts for each in names}
        for each in names:
            if is_on_s3(each):
                if "/" in each[len("s3://") :].rstrip("/"):
                    self.named[f"{FILE}{each}"] = self.state(f"{FILE}{each}")
            elif not (self._is_wide(each) or self._is_ignored(path := os.path.abspath(each))):
                self._paths[label := self._label(FILE, each)] = path
                if os.path.isfile(path) or os.path.isdir(path):
                    self.named[label] = self.state(label)

    def cover(self, path: object) -> None:
        """Leave out an input that was written to a path: its id says what it holds."""
        if isinstance(path, os.PathLike):
            self._covered.append(os.path.join(os.path.abspath(path), ""))

    def refer(self, location: str, state: str) -> None:
        label = FILE + location if is_on_s3(location) else self._label(FILE, location)
        self._opened.setdefault(label, state)

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit event, which comes before the call that it tells of."""
        given = arguments[1 if event == "os.rename" else 0]
        if isinstance(given, int):
            return
        text = os.fsdecode("." if given is None else given)
        path = os.path.abspath(text)
        if self._is_ignored(path) or self._is_made(path) or text == ":memory:":
            return
        if event in ("os.listdir", "os.scandir"):
            self._read(self._label(LISTING, text))
        elif event == "exists":
            self._read(self._label(PRESENCE, text))
        elif event == "os.mkdir":
            self._made.update([] if os.path.lexists(path) else [path])
        elif event == "os.rename":
            self.note("open", (arguments[0], "r", os.O_RDONLY))
            self._made.add(path)
        elif event == "open" and arguments[2] & _WRITES_AFRESH:
            self._made.add(path)
        elif event != "open" or not os.path.isdir(path):
            with suppress(OSError):
                mode = os.stat(path).st_mode
                if not stat.S_ISREG(mode):
                    if event == "open" and arguments[2] & os.O_WRONLY:
                        return
                    raise IncomparableError(f"{text} is no regular file")
            if event == "open" and arguments[2] & os.O_WRONLY:  # appended to, as a log is
                self._appended.add(path)
            else:
                self._read(self._label(FILE, text))
                if event == "sqlite3.connect":
                    self._read(self._label(FILE, f"{text}-wal"))

    def _read(self, label: str) -> None:
        if label not in self._opened:
            self._opened[label] = self.state(label)

    def states(self) -> dict[str, list[str]]:
        """After the step: the states in which each file may be for its result to hold.

        None are listed for a file that the step wrote and did not read, so it may be in any.
        """
        states = {label: [state] for label, state in self.named.items()}
        for label, path in self._paths.items():
            if path in self._made or path in self._appended:
                states[label] = []
            elif label not in states and (os.path.isfile(path) or os.path.isdir(path)):
                states[label] = [ABSENT, self.state(label)]  # written by native code
        return states | {label: [state] for label, state in self._opened.items()}

    def _label(self, sort: str, text: str) -> str:
        if not os.path.isabs(text) and os.getcwd() == self._folder:
            return sort + str(Path(text))
        path = Path(os.path.abspath(text))
        inside = self._root != "/" and path.is_relative_to(self._root)
        return sort + (f"<project>/{path.relative_to(self._root)}" if inside else str(path))

    def _is_wide(self, text: str) -> bool:
        inside = os.path.join(os.path.abspath(text), "").replace("//", "/")
        return any(f"{each}/".startswith(inside) for each in (self._root, self._folder))

    def _is_ignored(self, path: str) -> bool:
        within = (*_OF_THE_MACHINE, *self._covered, os.path.join(self._store.root, ""))
        return f"{path}/".startswith(within) or is_installed(path)

    def _is_made(self, path: str) -> bool:
        return bool(self._made) and not self._made.isdisjoint([path, *map(str, Path(path).parents)])
