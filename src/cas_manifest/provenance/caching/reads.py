"""Collecting the files and variables that a step reads, each fingerprinted before its first use."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from cas_manifest.files.ignore_files import ignore_files_above
from cas_manifest.files.intake.fingerprints import is_in_bucket
from cas_manifest.provenance.caching.places import Places
from cas_manifest.provenance.own_files import OwnFiles
from cas_manifest.provenance.source.packages import is_installed
from cas_manifest.queries.dependencies import (
    NOT_THERE,
    PATH_KINDS,
    Dependency,
    Found,
    IncomparableError,
    Kind,
    Workspace,
)
from cas_manifest.settings import Location
from cas_manifest.support.local_paths import paths_under, working_folder

_SYSTEM_PATHS = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_EXCL


class Reads:
    """Collects what one call of a step reads, such as files and variables, with fingerprints."""

    def __init__(self, workspace: Workspace, texts: Collection[str]) -> None:
        """`texts` are strings from the step. Any file that one names or matches counts as read."""
        self._workspace = workspace
        self._texts = texts
        self.named: dict[Dependency, str] = {}
        """The fingerprint of each file or folder that a string in `texts` names."""
        self._named_paths: dict[Dependency, str] = {}
        self._used: Found = {}
        self.opened: set[str] = set()
        """The full paths of the files that were read. The next two sets hold full paths too."""
        self.made: set[str] = set()
        self.appended: set[str] = set()
        self._seen: set[tuple[object, str | int, str]] = set()
        self._ignored: tuple[str, ...] = _SYSTEM_PATHS
        self._own_files = OwnFiles(workspace.store)

    def add_named(self) -> None:
        """Fingerprint the files and folders that the step's strings name.

        Call this before the step runs, as it may change them.
        """
        self._named_paths = self._find_named()
        self.named = {file: self._fingerprint(file) for file in self._named_paths}

    def begin(self) -> None:
        """Note the time, and the ctime of each file that the step's strings name.

        Call this just before the step runs. `found` uses the ctimes to tell which files it changed.
        """
        self._started = time.time_ns()
        self._times = {file: _change_times(path) for file, path in self._named_paths.items()}

    def add(self, dependency: Dependency, fingerprint: str | None = None) -> None:
        """Record a dependency with its current fingerprint, unless it is already recorded."""
        if dependency not in self._used:
            self._used[dependency] = [fingerprint or self._fingerprint(dependency)]

    def add_path(self, kind: Kind, path: Any) -> None:
        if self._is_new(kind, path) and (full_path := self._tracked(path)):
            self.add(self._dependency(kind, os.fsdecode(path)))
            if kind is Kind.FILE:
                self.opened.add(full_path)

    def _is_new(self, use: object, path: Any) -> bool:
        """Remember this `use` of `path`, such as "open". Return True only the first time."""
        text = path if isinstance(path, int) else os.fsdecode(path)
        key = use, text, working_folder()
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def add_reference(self, location: str, fingerprint: str) -> None:
        name = location if is_in_bucket(location) else self._workspace.name_of(location, "/")
        self.add(Dependency(Kind.FILE, name), fingerprint)

    def ignore(self, path: object) -> None:
        """Ignore reads below `path`: a temporary folder, or the local copy of an input."""
        if isinstance(path, os.PathLike):
            self._ignored += (os.path.join(os.path.abspath(path), ""),)

    def opening(self, path: Any, flags: int = os.O_RDONLY) -> str | None:
        """Record that the step is about to open `path` with these `os.open` flags.

        Return the absolute path if the file was recorded as a dependency. Return None for a write,
        a repeated read, a folder or an ignored file.
        """
        if not flags & _WRITES and not self._is_new("open", path):
            return None
        if not (full_path := self._tracked(path)) or os.path.isdir(full_path):
            return None  # `tempfile` opens a folder for writing, but has not made that folder.
        if flags & os.O_EXCL and os.path.exists(full_path):
            flags = os.O_RDONLY  # The call will fail, and the step may then read the file.
        if flags & (os.O_TRUNC | os.O_EXCL):
            self.made.add(full_path)
        elif flags & os.O_WRONLY:
            self.appended.add(full_path)
        elif os.path.isfile(full_path) or not os.path.exists(full_path):
            self.add(self._dependency(Kind.FILE, os.fsdecode(path)))
            self.opened.add(full_path)
            return full_path
        else:
            raise IncomparableError(f"{os.fsdecode(path)} is no regular file")
        return None

    def opening_database(self, name: Any) -> None:
        """Record a read of an SQLite file and its write-ahead log, which native code opens."""
        path = os.fsdecode(name).removeprefix("file:").partition("?")[0]
        if path not in ("", ":memory:") and self._tracked(path):
            if os.path.exists(path) and not os.path.isfile(path):
                raise IncomparableError(f"{path} is no regular file")
            for file in (path, f"{path}-wal"):
                self.add_path(Kind.FILE, file)

    def renaming(self, source: Any, target: Any) -> None:
        if full_path := self._tracked(target):
            self.opening(source)
            self.made.add(full_path)

    def returned(self, value: object) -> None:
        """If the step returned a path that it did not write, record that path as read."""
        if isinstance(value, os.PathLike) and os.path.exists(value):
            times = _change_times(os.fspath(value)).values() or [os.stat(value).st_ctime_ns]
            if max(times) < self._started:
                self.add_path(Kind.FILE, value)
            for file in ignore_files_above(os.fspath(value)) if os.path.isdir(value) else ():
                self.add_path(Kind.FILE, file)

    def found(self) -> Found:
        """After the step has run, map each dependency to the fingerprints that allow a hit.

        A file that the step wrote may match its old or its new fingerprint. A file that it appended
        to, such as a log, gets an empty list, which allows any content.
        """
        found = {file: [fingerprint] for file, fingerprint in self.named.items()}
        for file, path in self._find_named().items():
            if path in self.appended:
                found[file] = []
            elif file not in found:
                found[file] = [NOT_THERE, self._fingerprint(file)]
            elif (before := self._times[file]) != (after := _change_times(path)):
                changed = {inner for inner in before if after.get(inner) != before[inner]}
                # If native code changed a file, it may also have read what the file held before.
                if changed <= self.made | self.appended:
                    found[file].append(self._fingerprint(file))
        files = {used: then for used, then in self._used.items() if used.kind in PATH_KINDS}
        return found | files | self._used  # A stored Run lists the files first.

    def _find_named(self) -> dict[Dependency, str]:
        workspace = self._workspace
        paths = {Dependency(Kind.FILE, text): text for text in self._texts if is_a_bucket_key(text)}
        for path in Places(workspace).matching(self._texts):
            if not self.is_ignored(path):
                paths[Dependency(Kind.FILE, workspace.name_of(path, "/"))] = path
        return paths

    def _fingerprint(self, dependency: Dependency) -> str:
        return str(dependency.fingerprint(self._workspace))

    def _dependency(self, kind: Kind, path: str) -> Dependency:
        return Dependency(kind, self._workspace.name_of(path, working_folder()))

    def _tracked(self, path: Any) -> str | None:
        """Return `path` as an absolute path, or None if reading it is not a dependency.

        That is so for a file descriptor, an ignored file, and a file that the step created.
        """
        if isinstance(path, int):
            return None
        full_path = os.path.abspath(os.fsdecode(path))
        return None if self.is_ignored(full_path) or full_path in self.made else full_path

    def is_ignored(self, path: str) -> bool:
        """Whether a full path belongs to the system, a package, the store or an input."""
        return f"{path}/".startswith(self._ignored) or path in self._own_files or is_installed(path)


def is_a_bucket_key(text: str) -> bool:
    return is_in_bucket(text) and text.isprintable() and "/" in Location.parse(text).address


def _change_times(folder: str) -> dict[str, int]:
    times = {}
    for path in paths_under(folder):
        with suppress(OSError):
            times[path] = os.stat(path).st_ctime_ns
    return times
