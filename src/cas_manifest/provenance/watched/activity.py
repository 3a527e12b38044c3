"""Sorting the files that a watched command touched into those it read, wrote and removed."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cas_manifest.files.ignore_files import IGNORE_FILE, rules_above, rules_in
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.observing.observation import Observation, Stamp
from cas_manifest.provenance.own_files import OwnFiles
from cas_manifest.provenance.watched.origins import grouped
from cas_manifest.provenance.watched.zones import (
    SMALL_TEXT_BYTES,
    Zone,
    Zones,
    holds_credentials,
    is_a_log,
    is_code,
    is_config,
)
from cas_manifest.queries.path_states import blobs_in
from cas_manifest.queries.traces import BYTECODE, Places
from cas_manifest.store.journal import journal_folder
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.support.ignoring import ignored_by
from cas_manifest.support.local_paths import by_folder, folders_above, is_below

_COMPILED_FROM = re.compile(rf"(.*)/{BYTECODE}/([^/.]+)\.[^/]*\.pyc").fullmatch


class Activity:
    """The files that a watched command used, without logs, caches and the store's own files."""

    def __init__(
        self,
        store: Store,
        seen: Observation,
        root: str,
        scratch: str,
        products: Collection[str],
        stores: Collection[str] = (),
        secrets: Secrets | None = None,
    ) -> None:
        """Sort the paths in `seen`, the command's file accesses, into read, changed and ignored.

        `root` is the project's folder, and `products` are the --out paths. `scratch` is the
        temporary folder with copies of the inputs. `stores` are the folders of the stores that the
        command opened.
        """
        self.store = store
        self.seen = seen
        self._secrets = secrets or Secrets()
        self.scratch = os.path.realpath(scratch)
        self.places = Places(root)
        self.zones = zones = Zones(
            self.places, OwnFiles(store, stores), [scratch, journal_folder()], seen.read
        )
        self.products = [os.path.realpath(path) for path in products]
        self.logs = {
            path for path in seen.appended if is_a_log(path) and not self.is_declared(path)
        }
        changed = (seen.written | seen.removed) - self.logs
        self.changed = {path for path in changed if zones.of(path) not in (Zone.NONE, Zone.CACHE)}
        self.ignored = (seen.written | seen.removed) - self.changed
        """The logs and caches that the command changed. They do not affect the step cache."""
        self.read = {
            path: stamp
            for path, stamp in self._with_sources_of_bytecode().items()
            if zones.of(path) is not Zone.NONE and path not in self.ignored
        }

    def _with_sources_of_bytecode(self) -> dict[str, Stamp]:
        """Return the files read, adding the .py file behind each .pyc file that Python loaded."""
        read = dict(self.seen.read)
        for found in filter(None, map(_COMPILED_FROM, self.seen.read)):
            look = self.seen.looked.get(path := f"{found[1]}/{found[2]}.py")
            if look and look.target:
                look = self.seen.looked.get(path := os.path.realpath(path))
            if look and look.stamp:
                read.setdefault(path, look.stamp)
        return read

    def is_declared(self, path: str) -> bool:
        """Whether `path` is an --out path, or lies inside one."""
        return is_below(path, self.products)

    def is_own(self, path: str) -> bool:
        """Whether `path` is the user's code or data, and not installed software or a cache."""
        return self.zones.of(path) in (Zone.PROJECT, Zone.OUTSIDE)

    def shown(self, path: str) -> str:
        return self.places.shown(self.places.name_of(path))

    @cached_property
    def blobs(self) -> dict[str, Stored]:
        """Map each file that the command read to the hash that it had then, if that is known."""
        blobs = hashed(self.store, self.read.keys() - self.changed)
        for path in self.disturbed:
            blobs.pop(path, None)
        layout = self.store.layout
        for path, (sha256, size, data) in self.seen.before.items():
            if path in self.read and (data is not None or layout.algorithm == "sha256"):
                blob_id = sha256 if data is None else layout.id_of(data)
                blobs[path] = Stored(blob_id, "", size)
        return blobs

    @cached_property
    def disturbed(self) -> list[str]:
        """The files that something else changed after the command had read them."""

        def is_as_read(path: str) -> bool:
            try:
                status = os.stat(path)
            except OSError:
                return False
            # The ctime is left out, since a new hard link changes it.
            return (status.st_ino, status.st_size, status.st_mtime_ns) == self.read[path][1:4]

        return sorted(path for path in self.read.keys() - self.changed if not is_as_read(path))

    @cached_property
    def removed(self) -> list[str]:
        return sorted(
            path for path in self.changed & self.seen.removed if not self.is_declared(path)
        )

    @cached_property
    def files(self) -> list[str]:
        """The project files to store: those written outside any --out path.

        Files that seem to contain a secret, or that a .casmignore excludes, are left out.
        """
        written = [path for path in self._undeclared if self.zones.of(path) is Zone.PROJECT]
        left_out = self._ignored_by_rule(written).union(self.with_secrets)
        return [path for path in written if path not in left_out]

    @cached_property
    def with_secrets(self) -> list[str]:
        """The project files written outside any --out path that seem to contain a secret."""
        written = [path for path in self._undeclared if self.zones.of(path) is Zone.PROJECT]
        groups = grouped(written, self.places.root)

        def holds_a_secret(path: str) -> bool:
            # Many files in one folder are data, and searching them all would take long.
            if path in groups or is_config(path) or is_code(path):
                with suppress(OSError):
                    if not os.path.islink(path) and os.path.getsize(path) <= SMALL_TEXT_BYTES:
                        text = Path(path).read_text("utf-8", "replace")
                        return "\0" not in text and bool(self._secrets.find_in_source(text))
            return False

        return [path for path in written if holds_credentials(path) or holds_a_secret(path)]

    @cached_property
    def unstored(self) -> set[str]:
        return set(self._undeclared).difference(self.files)

    @cached_property
    def _undeclared(self) -> list[str]:
        """The files, links and empty folders that the command wrote outside any --out path."""
        written = self.changed & self.seen.written
        parents = folders_above([*self.seen.written, *self.products])
        return sorted(path for path in written - parents if not self.is_declared(path))

    def _ignored_by_rule(self, paths: list[str]) -> set[str]:
        """Return those of `paths` that a .casmignore excludes. All must be inside the project."""
        root = self.places.root
        rules, ignored = {root: rules_in(root or "/") + rules_above(root or "/")}, set()
        inner = {folder for folder in folders_above(paths) if folder.startswith(f"{root}/")}
        for path in sorted(inner.union(paths)):  # A folder sorts before what it holds.
            folder = path.rpartition("/")[0]
            is_folder = path in inner or os.path.isdir(path)
            if folder in ignored or ignored_by(rules[folder], path, is_folder=is_folder):
                ignored.add(path)
            elif path in inner:
                rules[path] = rules_in(path) + rules[folder]
        return ignored

    @property
    def ignore_files(self) -> list[str]:
        """Every path where a .casmignore could exclude a written file, even if none is there."""
        folders = folders_above(self._undeclared)
        return [f"{path}/{IGNORE_FILE}" for path in folders if is_below(path, [self.places.root])]


def hashed(store: Store, paths: Collection[str]) -> dict[str, Stored]:
    """Map each readable file in `paths` to its hash and size. Nothing is stored."""
    return {
        f"{folder}/{name}": blob
        for folder, names in by_folder(paths).items()
        for name, blob in blobs_in(store, folder, names).items()
    }
