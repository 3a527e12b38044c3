"""What a step depends on, and whether that has changed. The step cache and `status` use this.

A fingerprint is a short text that changes whenever its dependency does.
"""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from cas_manifest.errors import CasError
from cas_manifest.files.intake.fingerprints import fingerprint, is_in_bucket
from cas_manifest.format.shapes import Shape
from cas_manifest.graph.git_names import id_in_git
from cas_manifest.queries.stored_names import content_of_url, is_in_a_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import read_tag
from cas_manifest.support.progress import ProgressCallback

NOT_THERE = "absent"
"""The fingerprint of a path at which there is nothing."""
_PROJECT = "<project>/"
_SMALL_BYTES = 2**16  # Hashing such a file is quicker than looking up its hash.


class Kind(StrEnum):
    """The kinds of dependency. These strings are stored in Runs, so never edit them."""

    FILE = "the file "
    LISTING = "the list of files in "
    PRESENCE = "the presence of "
    PATTERN = "the list of matches of "
    PRELOADED = "the preloaded file "
    """A file that a global was loaded from. Only `status` compares it; the cache uses the value."""
    VARIABLE = "the variable "
    CODE = "the code of "
    PACKAGE = "the package "
    TAG = "the tag "
    LOCATION = "the data in "
    # The rest belong to one call of a step, so their fingerprints are taken as it is called.
    INPUT = "the input "
    INPUT_FILE_NAME = "the file name of the input "
    ARGUMENT = "the argument "
    PARAMETER = "the parameter "
    FUNCTION = "the function "
    CLASS = "the class "
    MODULE = "the module "
    GLOBAL = "the global "
    SOURCE_FILE = "the source file "
    PROGRAM = "the program "
    TIME = "the time of "
    OTHER = ""
    """A dependency whose name needs no prefix, such as `Python` or `the command`."""


PATH_KINDS = (Kind.FILE, Kind.LISTING, Kind.PRESENCE, Kind.PATTERN, Kind.PRELOADED)
_FOUND_KINDS = (*PATH_KINDS, Kind.VARIABLE, Kind.CODE, Kind.OTHER)
_KNOWN_KINDS = [kind for kind in Kind if kind not in PATH_KINDS]


class IncomparableError(Exception):
    """A step depends on something whose changes cannot be detected, so it must not be skipped."""


class Finding(NamedTuple):
    """A reason why a step is out of date or, if `certain` is false, why its state is unknown."""

    certain: bool
    text: str


class Dependency(NamedTuple):
    kind: Kind
    name: str
    follow_symlinks: bool = True
    """False for a location whose data was stored, since storing keeps a link as a link."""

    def __str__(self) -> str:
        return self.kind + self.name

    @property
    def change(self) -> str:
        return f"{self} has {'moved' if self.kind is Kind.TAG else 'changed'}"

    def fingerprint(self, workspace: "Workspace") -> str | None:
        """Return the current fingerprint, or None if there is none, which counts as changed."""
        store, name = workspace.store, self.name
        if workspace.offline and self.kind in (Kind.LOCATION, *PATH_KINDS) and is_in_bucket(name):
            raise IncomparableError("It is in a bucket, where only `casm status` looks.")
        match self.kind:
            case Kind.FILE | Kind.LISTING | Kind.PRESENCE | Kind.PRELOADED:
                return self._of_path(store, workspace.path_of(name))
            case Kind.PATTERN:
                start = workspace.root if name.startswith(_PROJECT) else workspace.folder
                pattern = name.removeprefix(_PROJECT)
                matches = glob.glob(pattern, root_dir=start, recursive=True, include_hidden=True)
                return digest(
                    *sorted(os.path.relpath(os.path.join(start, at), start) for at in matches)
                )
            case Kind.LOCATION if is_in_a_store(name):
                return content_of_url(store, name) or NOT_THERE
            case Kind.LOCATION:
                progress, follow = workspace.progress, self.follow_symlinks
                return fingerprint(store, name, progress, follow_symlinks=follow).fingerprint
            case Kind.VARIABLE:
                return _of_variable(name, os.environ.get(name))
            case Kind.TAG:
                return read_tag(store, name).id or id_in_git(name)
            case Kind.CODE | Kind.PACKAGE if workspace.inspect_python:
                return workspace.inspect_python(self)
        return None

    def _of_path(self, store: Store, path: str) -> str:
        if not is_in_bucket(path) and not os.path.exists(path):
            return NOT_THERE
        if self.kind is Kind.PRESENCE:
            return "a folder" if os.path.isdir(path) else "a file"
        if self.kind is Kind.LISTING:
            names = sorted(os.listdir(path)) if os.path.isdir(path) else None
            return store.layout.id_of(json.dumps(names).encode())
        if os.path.isfile(path) and os.path.getsize(path) < _SMALL_BYTES:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                return store.layout.id_of(file.readall())
        return fingerprint(store, path).fingerprint

    def compare(
        self, recorded: Collection[str], current: Callable[["Dependency"], str | None]
    ) -> Finding | None:
        """Return a Finding if this dependency has changed or cannot be checked, or else None.

        It is unchanged if `current(self)` is one of the `recorded` fingerprints, or if there are
        none.
        """
        try:
            if recorded and current(self) not in recorded:
                return Finding(True, self.change)
        except (CasError, OSError, IncomparableError) as error:
            return Finding(False, f"{self} cannot be compared. {error}")
        return None


Known = dict[Dependency, str]
"""The fingerprints that can be taken before a step runs."""
Found = dict[Dependency, list[str]]
"""Maps each dependency found while a step ran to the fingerprints that keep its result valid.

An empty list allows any fingerprint.
"""


class Workspace(NamedTuple):
    """The store, project `root` and working `folder` in which dependencies are looked up."""

    store: Store
    root: str
    folder: str
    progress: ProgressCallback | None = None
    inspect_python: Callable[[Dependency], str | None] | None = None
    """Takes the fingerprints of code and packages. A query has none, since it imports no code."""
    offline: bool = False
    """Whether to leave data in buckets uncompared, so that only the store itself gets requests."""

    def fingerprint(self, dependency: Dependency) -> str | None:
        return dependency.fingerprint(self)

    def name_of(self, path: str, folder: str) -> str:
        """Convert a path to a portable name, such as `<project>/data.csv`, for other checkouts.

        `folder` was the working folder when the path was used.
        """
        if not os.path.isabs(path) and folder == self.folder:
            return str(Path(path))
        full = Path(os.path.normpath(os.path.join(folder, path)))
        inside = self.root != "/" and full.is_relative_to(self.root)
        return f"{_PROJECT}{full.relative_to(self.root)}" if inside else str(full)

    def path_of(self, name: str) -> str:
        if name.startswith(_PROJECT):
            return os.path.join(self.root, name.removeprefix(_PROJECT))
        return name if is_in_bucket(name) else os.path.join(self.folder, name)


WORKING_FOLDER = Dependency(Kind.OTHER, "the working folder")
STATES_AFTERWARDS = Dependency(Kind.OTHER, "the random generators afterwards")


def read_labels(known: Mapping[str, Any], found: Mapping[str, Any]) -> tuple[Known, Found]:
    """Parse the dependencies that a cached Run stored, turning each key into a `Dependency`.

    `known` has those known before the step ran, and `found` those discovered while it ran.
    """

    def parse(label: str, kinds: Iterable[Kind]) -> Dependency:
        kind = next(kind for kind in kinds if label.startswith(kind))
        return Dependency(kind, label.removeprefix(kind))

    typed: Found = {}
    for label, recorded in found.items():
        dependency = parse(label, _FOUND_KINDS)
        if dependency.kind is Kind.VARIABLE and recorded == [NOT_THERE]:
            recorded = [_of_variable(dependency.name, None)]
        typed[dependency] = recorded if isinstance(recorded, list) else []
    return {parse(label, _KNOWN_KINDS): value for label, value in known.items()}, typed


def write_labels(known: Known, found: Found) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Convert a step's dependencies to the JSON that its Run stores. `read_labels` undoes it."""
    labelled = {}
    for dependency, recorded in found.items():
        if dependency.kind is Kind.VARIABLE and recorded == [_of_variable(dependency.name, None)]:
            recorded = [NOT_THERE]
        labelled[str(dependency)] = recorded
    return dict(sorted((str(dependency), value) for dependency, value in known.items())), labelled


def read_reference(reference: Shape) -> tuple[Dependency, str | None]:
    """Return (location, fingerprint or None) from a Reference, a record of unstored data."""
    return Dependency(Kind.LOCATION, reference.name), reference.field("fingerprint", str)


def variable_fingerprints(names: Iterable[str]) -> Known:
    return {
        Dependency(Kind.VARIABLE, name): _of_variable(name, os.environ.get(name)) for name in names
    }


def _of_variable(name: str, value: str | None) -> str:
    return digest(name, repr(value))


def digest(*parts: str | bytes) -> str:
    """Hash some parts. Their lengths count too, so ("ab", "c") differs from ("a", "bc")."""
    whole = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        whole.update(b"%d:" % len(data))
        whole.update(data)
    return whole.hexdigest()[:32]
