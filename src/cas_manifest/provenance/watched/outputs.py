"""Restoring stored files into the project, without overwriting any data that the store lacks."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping

from cas_manifest.errors import ManifestError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.destination import inherit_permissions
from cas_manifest.files.file_names import local_name
from cas_manifest.files.getting import write_tree
from cas_manifest.files.repeats import ENTRIES_TO_WRITE
from cas_manifest.files.scratch import NEW, PREFIX
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.provenance.own_files import OwnFiles
from cas_manifest.provenance.placing import move_into_place, set_executable
from cas_manifest.provenance.watched.activity import hashed
from cas_manifest.provenance.watched.zones import Zone, Zones
from cas_manifest.queries.path_states import FILE, FOLDER, LINK, kind_state
from cas_manifest.queries.traces import Places
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain, remove_tree
from cas_manifest.support.local_paths import folders_above
from cas_manifest.support.progress import ProgressCallback


def leaves_of(store: Store, artifact: str, root: str, part: str = "") -> dict[str, Entry]:
    """Return {local path: entry} for each file, link and empty folder in an artifact.

    The paths are those that it would have if written to `root`. `part` selects a path inside it.
    """
    folders, leaves = Folders(store), {}
    pending = [(root, folders.at(folders.top(artifact), part))]
    for path, entry in pending:  # The loop adds to this list.
        if len(pending) > ENTRIES_TO_WRITE:
            raise ManifestError(f"The folder {artifact} has too many entries to write.")
        if entry.kind == "folder" and (inner := folders.entries(entry.target)):
            pending += ((f"{path}/{local_name(name)}", inner[name]) for name in inner)
        elif path != root or entry.kind != "folder":
            leaves[path] = entry
    return leaves


def unsaved(store: Store, paths: Collection[str]) -> list[str]:
    """Return the files among `paths` whose content is not in the store."""
    files = [path for path in paths if kind_state(path).startswith(FILE)]
    blobs = hashed(store, files)
    stored = store.retrievable(blob.id for blob in blobs.values())
    return sorted(path for path in files if path not in blobs or blobs[path].id not in stored)


class Restoration:
    """Restores stored files, given as {path: entry}, that are missing or different on disk."""

    def __init__(self, store: Store, leaves: Mapping[str, Entry], places: Places) -> None:
        self._store = store
        self._places = places
        blobs = hashed(store, [path for path in leaves if leaves[path].kind == "file"])

        def is_in_place(path: str, entry: Entry) -> bool:
            state = kind_state(path)
            if entry.kind != "file":
                return state == (FOLDER if entry.kind == "folder" else f"{LINK} {entry.target}")
            is_equal = state.startswith(FILE) and path in blobs and blobs[path].id == entry.target
            return is_equal and os.access(path, os.X_OK) == entry.executable

        self._wanted = {p: entry for p, entry in leaves.items() if not is_in_place(p, entry)}

    @property
    def is_needless(self) -> bool:
        return not self._wanted

    def obstacles(self) -> Iterator[str]:
        """Yield each path that blocks the restore, because writing there could lose data."""
        root, wanted = self._places.root, self._wanted
        zones = Zones(self._places, OwnFiles(self._store))
        for path in sorted(folders_above(wanted)):
            if path.startswith(f"{root}/") and os.path.lexists(path) and kind_state(path) != FOLDER:
                yield path
        for path, entry in wanted.items():
            is_alike = kind_state(path).startswith(FILE if entry.kind == "file" else LINK)
            # The Run may be untrusted, so never let it write into the store or .git.
            if zones.of(path) is not Zone.PROJECT or (os.path.lexists(path) and not is_alike):
                yield path
        yield from unsaved(self._store, wanted)

    def carry_out(self, progress: ProgressCallback | None) -> None:
        """Fetch and verify all the files first, and then move each into place."""
        if self.is_needless:
            return
        path = root = self._places.root or "/"
        numbered = {f"{number:09}": path for number, path in enumerate(self._wanted)}
        entries = [self._wanted[p]._replace(name=name).encoded() for name, p in numbered.items()]
        try:
            staging = tempfile.mkdtemp(prefix=PREFIX, dir=root)
            try:
                blobs, new = Blobs(self._store, cached=False), f"{staging}/{NEW}"
                write_tree(blobs, {"entries": entries}, new, progress)
                for name, path in numbered.items():
                    if self._wanted[path].kind == "file":
                        inherit_permissions(path, f"{new}/{name}")
                        set_executable(f"{new}/{name}", self._wanted[path].executable)
                    move_into_place(f"{new}/{name}", path)
            finally:
                remove_tree(staging)
        except OSError as error:
            raise explain(error, "write", path) from None


def supply(store: Store, leaves: Mapping[str, Entry], places: Places) -> None:
    """Restore the files in `leaves` ({path: stored entry}) that are missing on disk.

    If any of them cannot be written safely, write nothing.
    """
    lacking = {path: entry for path, entry in leaves.items() if not os.path.lexists(path)}
    restoration = Restoration(store, lacking, places)
    if not any(restoration.obstacles()):
        restoration.carry_out(None)
