"""The trace of a `--watch` command: the paths that its result depends on, and their states.

A state is a short text, such as a file's hash or `absent`. The step cache, `status` and `redo` use
`Comparison` to see what has changed since. The trace is a separate blob, so a Run stays small
however many files its command read.
"""

import hashlib
import json
import marshal
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Self

from cas_manifest.errors import CasError, ManifestError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format.runs import StoredRun
from cas_manifest.queries.dependencies import NOT_THERE, Dependency, IncomparableError, Kind
from cas_manifest.queries.path_states import (
    FOLDER,
    differing,
    module_names,
    prefix_of,
    program_state,
)
from cas_manifest.ref import BlobRef
from cas_manifest.settings import Settings
from cas_manifest.store.store import Store

PROJECT = "<project>"
PROJECT_FOLDER = "the project's folder"
BYTECODE = "__pycache__"
_HIDDEN_IN_HOME = "~/."
_IN_A_PACKAGE = re.compile(r"/(?:site|dist)-packages/([^/.-]+)").search
_COARSEST_TICK_NS = 2 * 10**9
_stamp = attrgetter("st_ctime_ns", "st_mtime_ns", "st_ino", "st_size")


class Places:
    """Converts absolute paths to and from portable names, such as `<project>/data.csv`.

    The names stay valid in another checkout or Python environment.
    """

    def __init__(self, root: str, environments: Iterable[str] = ()) -> None:
        """Name paths relative to the project `root` and to some programs' install folders.

        `environments` lists those programs. With `python`, paths in its folder start `<python>`.
        """
        self.root = os.path.realpath(root).rstrip("/")
        self.home = os.path.realpath(os.path.expanduser("~")).rstrip("/")
        self._anchors = {PROJECT: self.root}
        self._anchors |= {f"<{name}>": prefix_of(name) or "/<none>" for name in environments}
        self._longest_first = sorted(self._anchors.items(), key=lambda anchor: -len(anchor[1]))

    def name_of(self, path: str) -> str:
        for anchor, folder in self._longest_first:
            if f"{path}/".startswith(f"{folder}/"):
                return anchor + path[len(folder) :].rstrip("/")
        is_hidden = path.startswith(f"{self.home}/.")
        return "~" + path[len(self.home) :] if is_hidden else path.rstrip("/")

    def path_of(self, name: str) -> str:
        """Convert a portable name to an absolute path. The root folder `/` is "" in both forms."""
        anchor, slash, rest = name.partition("/")
        return (self.home if anchor == "~" else self._anchors.get(anchor, anchor)) + slash + rest

    def shown(self, name: str) -> str:
        """Convert a portable name to a path for messages, relative to the project if inside it."""
        if name.startswith(PROJECT):
            return name[len(PROJECT) + 1 :] or "."
        return name if name.startswith(_HIDDEN_IN_HOME) else self.path_of(name) or "/"

    @property
    def pins(self) -> dict[str, str]:
        """The paths that a command may have hard-coded, such as {"the home folder": "/home/al"}.

        A trace that records one of them is valid only while that path stays the same.
        """
        return {
            PROJECT_FOLDER: self.root,
            "the folder above the project": os.path.dirname(self.root),
            "the home folder": self.home,
        }


@dataclass
class Trace:
    """What a watched command read and wrote. Below, "it" is that command.

    Paths are portable names from `Places`. A state is a short text, such as a file's hash or
    `absent`, and `path_states` lists them. In the stored JSON, `paths` maps each folder to two
    lists: its names and their states. A trace with an unknown key must not be compared.
    """

    paths: dict[str, dict[str, str]] = field(default_factory=dict)
    """{folder: {name: its state when the command first looked at it}}."""
    listings: dict[str, list[str]] = field(default_factory=dict)
    """For each folder that the command listed, the entries that are not already in `paths`."""
    searches: dict[str, list[str]] = field(default_factory=dict)
    """For each folder that Python searched for imports, the entries that could be in `modules`."""
    modules: list[str] | None = None
    """The modules that the code may import. None if it computes their names."""
    times: list[list[str]] = field(default_factory=list)
    """The files whose mtimes the command may have compared, oldest first, grouped if equal."""
    programs: dict[str, str] = field(default_factory=dict)
    environments: list[str] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    """The final state of each path in `paths` that the command changed."""
    unstored: dict[str, str] = field(default_factory=dict)
    """The final state of each path that the command wrote but that no output stores.

    The cache cannot restore these, so the command is skipped only if they are unchanged.
    """
    checked_outputs: list[str] = field(default_factory=list)
    """The declared output files that the command looked for before it wrote them."""
    output_folders: list[str] = field(default_factory=list)
    """The existing project folders that the command wrote into. `redo` must create them first."""
    scripts: list[str] = field(default_factory=list)
    """The scripts and config files that may name environment variables which the command uses."""

    def encoded(self) -> bytes:
        # Two lists are parsed much sooner than one object with as many keys.
        paths = {
            folder: list(zip(*sorted(states.items()), strict=True))
            for folder, states in self.paths.items()
        }
        return json.dumps(
            vars(self) | {"paths": paths}, sort_keys=True, separators=(",", ":")
        ).encode()

    @classmethod
    def read(cls, store: Store, blob: BlobRef) -> Self:
        """Load a stored trace. Raise at an unknown field, as it may be a new dependency."""
        data = Blobs(store).read(blob)
        try:
            fields = json.loads(data)
            tables = fields.pop("paths").items()
            return cls(
                {folder: dict(zip(*table, strict=True)) for folder, table in tables}, **fields
            )
        except (AttributeError, KeyError, ValueError, TypeError, RecursionError):
            raise ManifestError(f"{blob.hash_str} is no trace that this release reads.") from None


def trace_blob(run: StoredRun) -> BlobRef:
    blob, size = run.trace.get("hash_str"), run.trace.get("blob_size")
    if not (isinstance(blob, str) and type(size) is int and size >= 0):
        raise ManifestError(f"The Run of {run.step!r} names no trace.")
    return BlobRef(blob, size)


class Comparison:
    """Finds which of a watched command's dependencies have changed since it ran.

    `blob` holds the command's stored `Trace`, and `root` is the project folder to check.
    """

    def __init__(self, store: Store, blob: BlobRef, root: str) -> None:
        self._store = store
        self.trace = Trace.read(store, blob)
        self.places = Places(root, self.trace.environments)
        self._memo = Path(Settings().cache_folder("traces", f"{blob.hash_str} {root}"))

    def changes(self, *, to_skip: bool) -> Iterator[Dependency]:
        """Yield the dependencies that have changed, those in the project first.

        Raise if something cannot be compared. Set `to_skip` when deciding whether to skip the
        command. Two more things then count: the command's own edits to files that it read, and
        changes to files that it wrote but that were not stored.
        """
        trace, places = self.trace, self.places
        try:
            for place, then in trace.pins.items():
                if places.pins[place] != then:
                    raise IncomparableError(f"It holds only where {place} is {then}.")
            folders = sorted(trace.paths.keys() | trace.listings.keys() | trace.searches.keys())
            own = [folder for folder in folders if folder.startswith(PROJECT)]
            yield from self._in_folders(own, to_skip)
            yield from self._in_times(to_skip)
            for name, state in trace.programs.items():
                if program_state(self._store, name) != state:
                    yield Dependency(Kind.PROGRAM, name)
            others = [folder for folder in folders if not folder.startswith(PROJECT)]
            yield from self._in_folders(others, to_skip)
            for name, state in trace.unstored.items() if to_skip else ():
                if not self._is_in(name, state):
                    yield self._file(name)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, CasError):
                raise
            raise IncomparableError("Its trace is malformed.") from error

    def _in_folders(self, folders: list[str], to_skip: bool) -> Iterator[Dependency]:
        """Yield the changes in `folders`.

        A folder is skipped if its files' sizes, inodes and times are as at its last successful
        check.
        """
        trace, verified = self.trace, set()
        with suppress(OSError, ValueError):
            verified = set(self._memo.read_text().split())
        fresh = []
        for folder in folders:
            path, states = self.places.path_of(folder), trace.paths.get(folder, {})
            is_listed = folder in trace.listings or folder in trace.searches
            settled = time.time_ns() - _COARSEST_TICK_NS
            stamps = _stamps(path, [*states, "."] if is_listed else states)
            # Version 2 gives equal bytes for equal values, which later versions need not.
            key = hashlib.sha256(marshal.dumps((folder, path, stamps), 2)).hexdigest()
            if key in verified:
                continue
            names = differing(self._store, path, states)
            for name in names:
                if to_skip or not self._is_as_left(f"{folder}/{name}"):
                    yield self._file(f"{folder}/{name}")
            if is_listed and (change := self._in_listing(folder, path, states)):
                yield change
            # A file that has just changed could change again and keep its times.
            elif not names and all(max(stamp[:2]) < settled for stamp in stamps if stamp):
                fresh.append(key)
        if fresh:
            self._remember(verified, fresh)

    def _remember(self, verified: Collection[str], fresh: list[str]) -> None:
        has_room = len(verified) < 4 * (len(self.trace.paths) + len(self.trace.listings))
        with suppress(OSError):
            self._memo.parent.mkdir(parents=True, exist_ok=True)
            self._memo.write_text("\n".join([*fresh, *(verified if has_room else ())]))

    def _is_as_left(self, name: str) -> bool:
        return name in self.trace.left and self._is_in(name, self.trace.left[name])

    def _is_in(self, name: str, state: str) -> bool:
        folder, _, inner = self.places.path_of(name).rpartition("/")
        return not differing(self._store, folder, {inner: state})

    def _in_listing(self, folder: str, path: str, states: Collection[str]) -> Dependency | None:
        trace, names = self.trace, set()
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            names = set(os.listdir(path or "/")).difference(states, [BYTECODE])
        if folder in trace.listings:
            odd = names.symmetric_difference(trace.listings[folder])
        else:
            odd = set(module_names(names, trace.modules)) ^ set(trace.searches[folder])
        return self._file(f"{folder}/{min(odd)}", Kind.PRESENCE) if odd else None

    def _in_times(self, to_skip: bool) -> Iterator[Dependency]:
        def modified(name: str) -> int:
            with suppress(OSError):
                return os.lstat(self.places.path_of(name)).st_mtime_ns
            return 0

        rewritten = () if to_skip else self.trace.left
        groups = ([name for name in group if name not in rewritten] for group in self.trace.times)
        then = list(filter(None, groups))
        times = {name: modified(name) for group in then for name in group}
        firsts = [times[group[0]] for group in then]
        is_tied = all(times[name] == times[group[0]] for group in then for name in group)
        if not (is_tied and firsts == sorted(set(firsts))):
            newest = max(times, key=times.__getitem__)
            yield Dependency(Kind.TIME, self.places.shown(newest))

    def _file(self, name: str, kind: Kind = Kind.FILE) -> Dependency:
        if package := _IN_A_PACKAGE(name):
            return Dependency(Kind.PACKAGE, package[1])
        folder, _, inner = name.rpartition("/")
        if self.trace.paths.get(folder, {}).get(inner) in (NOT_THERE, FOLDER):
            kind = Kind.PRESENCE
        return Dependency(kind, self.places.shown(name))


def _stamps(folder: str, names: Collection[str]) -> list[tuple[int, ...] | None]:
    """Return (ctime, mtime, inode, size) for each of `names` in `folder`, or None if absent.

    The folder is opened only once, because this loop is most of the cost of a cache hit.
    """
    stamps: list[tuple[int, ...] | None] = []
    try:
        descriptor = os.open(folder or "/", os.O_DIRECTORY | getattr(os, "O_PATH", os.O_RDONLY))
    except OSError:
        return stamps
    for name in names:
        try:
            stamps.append(_stamp(os.lstat(name, dir_fd=descriptor)))
        except (OSError, ValueError):
            stamps.append(None)
    os.close(descriptor)
    return stamps
