"""Comparing the files on disk with the versions that `casm.lock` pins. Paths here are absolute."""

import os
import stat
from collections.abc import Callable, Container, Iterator, Mapping

from cas_manifest.errors import ManifestError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import read_tree
from cas_manifest.files.ignore_files import rules_above, rules_in
from cas_manifest.files.intake.known import KnownFiles
from cas_manifest.files.scratch import PREFIX, is_staging
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored, holds
from cas_manifest.support.ignoring import ignored_by
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import read_source

Tree = dict[str, Entry]
"""Files, symlinks and folders by path. A folder comes before what it holds."""


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(f"{top}/")


def parents_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def pinned_tree(store: Store, top: str, pins: Mapping[str, str]) -> Tree:
    """Return the stored entries at or below `top`, given `pins` as {absolute path: id}.

    The parent folders of a pinned path are included, as entries without a `target`.
    """
    tree, blobs = Tree(), Blobs(store, cached=False)
    for place, target in pins.items():
        if not (is_within(place, top) or is_within(top, place)):
            continue
        entry = Folders(store).top(target)._replace(name="pinned")
        listings = read_tree(blobs, {"entries": [entry.encoded()]})
        tree |= dict.fromkeys(reversed(list(parents_of(place))), Entry("", "folder"))
        pending = [(place, top_entry) for top_entry in listings[""]]
        for path, entry in pending:  # The loop appends the entries of each folder that it meets.
            if entry.name.lower() == ".git":  # Its settings would make git run a stranger's code.
                raise ManifestError(f"The lock pins {path!r}, and a .git is never checked out.")
            if entry.kind == "folder":
                pending += ((f"{path}/{inner.name}", inner) for inner in listings[entry.target])
        tree.update(pending)
    return {path: entry for path, entry in tree.items() if is_within(path, top)}


def lacking_blobs(store: Store, blobs: Mapping[str, Stored]) -> list[str]:
    """Given {path: blob}, return the paths whose blob is missing, incomplete or erased."""
    present = store.retrievable(blob.id for blob in blobs.values())
    return [place for place, blob in blobs.items() if not holds(present, blob)]


def blobs_of(entries: Tree) -> dict[str, Stored]:
    files = ((place, entry) for place, entry in entries.items() if entry.kind == "file")
    return {place: Stored(entry.target, "", entry.size or 0, packed=True) for place, entry in files}


class Comparison:
    """Finds how the files at and below `top` differ from the stored entries in `wanted`.

    Call `compare` to fill in the attributes. No symlink is followed.
    """

    def __init__(self, store: Store, top: str, wanted: Tree) -> None:
        self.top = top
        self.wanted = wanted
        self.known = KnownFiles(top, store.layout)
        self.found: dict[str, os.stat_result] = {}
        """What is on disk and counts as data. A folder comes before what it holds."""
        self.apart: set[str] = set()
        """What is on disk and is not data: .git, what git tracks, and what .casmignore names."""
        self.differing = Tree()
        """The wanted entries that are missing on disk, or have other content there."""
        self.other_mode = Tree()
        """The wanted files that differ only in being executable."""
        self.blobs: dict[str, Stored] = {}
        """The files on disk whose ids have been found so far."""
        self._layout = store.layout
        self._meter = Meter(None, "")

    def compare(
        self,
        progress: ProgressCallback | None,
        tracked: Container[str] = (),
        was_pinned: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._list(tracked, was_pinned)
        self._meter = Meter(progress, "Hashing", None, "bytes")
        for path, entry in self.wanted.items():
            if not self.holds(path, entry):
                self.differing[path] = entry
            elif entry.kind == "file" and entry.executable != is_executable(self.found[path]):
                self.other_mode[path] = entry

    def _list(self, tracked: Container[str], was_pinned: Callable[[str], bool]) -> None:
        top = self.top
        pending = [(top, rules_above(top), False)] if os.path.lexists(top) else []
        for path, rules, is_ignored in pending:  # The loop appends what each folder holds.
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            is_extra = path not in self.wanted
            if (is_extra or is_folder) and path != top:
                is_ignored = is_ignored or bool(ignored_by(rules, path, is_folder=is_folder))
            if is_extra and (
                path in tracked or _is_never_data(path) or (is_ignored and not was_pinned(path))
            ):
                self.apart.add(path)
                continue
            self.found[path] = status
            if is_folder:
                rules = rules_in(path) + rules
                pending += ((f"{path}/{name}", rules, is_ignored) for name in os.listdir(path))

    def holds(self, path: str, entry: Entry) -> bool:
        """Whether `path` has the kind and the content of `entry`."""
        if (status := self.found.get(path)) is None:
            return False
        if entry.kind == "file":
            is_alike = stat.S_ISREG(status.st_mode) and status.st_size == entry.size
            return is_alike and self.blob(path).id == entry.target
        if entry.kind == "folder":
            return stat.S_ISDIR(status.st_mode)
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == entry.target

    def blob(self, path: str) -> Stored:
        """Return the id and size of a file. An unchanged file's cached hash is reused."""
        if (blob := self.blobs.get(path)) is None:
            status = self.found[path]
            stamp, blob = self.known.look_up(path, status)
            if blob is None:
                content = Hashed(read_source(path, self._meter, status.st_size), self._layout)
                blob = Stored(content.drain(), "", content.size, packed=True)
            self.known.keep(stamp, blob)
            self.blobs[path] = blob
        return blob

    def extra(self) -> list[str]:
        """Return the paths that are on disk but not in the stored entries, `wanted`.

        A folder is left out if it holds a path that the comparison skipped (those in `apart`).
        """
        needed = {folder for path in self.apart for folder in parents_of(path)}
        return [path for path in self.found if path not in self.wanted and path not in needed]


def is_executable(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IXUSR)


def _is_never_data(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.lower() == ".git" or (name.startswith(PREFIX) and is_staging(path))
