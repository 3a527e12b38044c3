"""Changing a stored folder in memory, and storing the manifests on the paths that changed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from cas_manifest.errors import InvalidInputError, ManifestError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Manifest, check_size
from cas_manifest.format.shapes import Entry, shape_of, value_of
from cas_manifest.format.writing import FOLDER_HEAD, folder_tail
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.reader import read_node
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.transaction import LARGEST_WHOLE_VERSION, Transaction
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.parallel import batched, map_parallel

Parts = tuple[str, ...]
"""A path in a stored folder, as the names on the way."""

_ENTRIES_PER_BATCH = 10_000


class Versions:
    """Reads the versions of a folder that an edit or a merge works on, each manifest once."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.totals: dict[str, tuple[int, int]] = {}
        """The number of files and of bytes in each folder that has been read or written."""
        self.outputs: set[str] = set()
        """The ids given to `top` that are Outputs, and so have a lineage."""
        self._manifest = lru_cache(1)(self._read)
        self.folders = Folders(store, self._manifest)
        self._tops: dict[str, str] = {}

    def top(self, object_id: str, name: str) -> str:
        """Return the id of the folder that an artifact is, or that it holds as a step's Output."""
        if object_id not in self._tops:
            folder, manifest = value_of(object_id, self._manifest)
            if not shape_of(manifest).is_folder:
                kind = manifest.title if manifest else "blob"
                raise InvalidInputError(f"{name} is a {kind}, and not a folder.")
            self.entries(folder)
            self._tops[object_id] = folder
            if folder != object_id:
                self.outputs.add(object_id)
        return self._tops[object_id]

    def entries(self, folder: str | None) -> dict[str, Entry]:
        with cycle_collector_paused():
            return self.folders.entries(folder) if folder else {}

    def read_totals(self, folders: set[str]) -> None:
        unknown = list(folders - self.totals.keys())
        map_parallel(lambda folder: bool(self._read(folder)), unknown, self.store.objects.workers)
        if wrong := folders - self.totals.keys():
            raise ManifestError(f"Object {short(min(wrong))} is no well-formed Directory.")

    def _read(self, object_id: str) -> Manifest | None:
        manifest = read_node(self.store, object_id).manifest
        shape = shape_of(manifest)
        files, size = shape.field("files", int), shape.field("size", int)
        if shape.is_folder and None not in (files, size):
            self.totals[object_id] = files, size
        return manifest


@dataclass(eq=False)
class OpenFolder:
    """A folder that is being changed: the stored one that it began as, and what differs from it."""

    origin: str | None = None
    changes: dict[str, "Item | None"] = field(default_factory=dict)


Item = Entry | OpenFolder


def is_folder(item: Item | None) -> bool:
    return isinstance(item, OpenFolder) or (item is not None and item.kind == "folder")


def shown(parts: Sequence[str]) -> str:
    return repr("/".join(parts))


class Draft:
    """A stored folder with changes that are not yet stored. Symlinks are never followed."""

    def __init__(self, versions: Versions, folder: str) -> None:
        self._versions = versions
        self._top = OpenFolder(folder)
        self.replaced: set[str] = set()
        """The ids of the folders of which `store` has made a next version."""

    def get(self, parts: Parts) -> Item | None:
        """Return what is at a path. Raise if the path leads through a file or a symlink."""
        item: Item | None = self._top
        for depth, name in enumerate(parts):
            if isinstance(item, Entry) and item.kind != "folder":
                raise InvalidInputError(
                    f"{shown(parts)} leads through {shown(parts[:depth])}, which is a {item.kind}."
                )
            item = item and self._child(_opened(item), name)
        return item

    def set(self, parts: Parts, item: Item | None) -> None:
        """Put `item` at a path that `get` accepts, making its parents. None removes it."""
        folder = self._top
        for name in parts[:-1]:
            inner = _opened(self._child(folder, name))
            folder.changes[name] = inner
            folder = inner
        folder.changes[parts[-1]] = item

    def is_empty(self, folder: Item) -> bool:
        folder = _opened(folder)
        kept = self._versions.entries(folder.origin).keys() - folder.changes.keys()
        return not kept and not any(folder.changes.values())

    def _child(self, folder: OpenFolder, name: str) -> Item | None:
        if name in folder.changes:
            return folder.changes[name]
        return self._versions.entries(folder.origin).get(name)

    def store(self, tx: Transaction) -> str:
        """Store the changed folders, innermost first, and return the id of the top one.

        `tx` must protect the folder that the draft began as, and all that was put into it.
        """
        tx.write_deferred()
        levels = [[self._top]]
        while inner := [
            item
            for folder in levels[-1]
            for item in folder.changes.values()
            if isinstance(item, OpenFolder)
        ]:
            levels.append(inner)
        ids: dict[OpenFolder, str] = {}
        waiting: list[dict[Stored, bytes]] = []
        for level in reversed(levels):
            waiting.append({})
            for folder in level:
                if (data := self._encoded(folder, ids)) is None:
                    continue
                if len(data) <= LARGEST_WHOLE_VERSION:
                    waiting[-1][Stored(ids[folder], "", len(data))] = data
                    continue
                tx.put_manifests(waiting)
                waiting = [{}]
                tx.put_next_version(data, folder.origin)
        tx.put_manifests(waiting)
        return ids[self._top]

    def _encoded(self, folder: OpenFolder, ids: dict[OpenFolder, str]) -> bytes | None:
        """Add a folder's id to `ids`, and return its manifest. None if the folder is as it was."""
        versions = self._versions
        old = versions.entries(folder.origin)
        settled = ((name, _as_entry(name, item, ids)) for name, item in folder.changes.items())
        new = {name: entry for name, entry in settled if entry != old.get(name)}
        if folder.origin and not new:
            ids[folder] = folder.origin
            return None
        # The totals follow from what differs, so that no other subfolder has to be read.
        signed = [(-1, old.get(name)) for name in new] + [(1, entry) for entry in new.values()]
        if folder.origin:
            self.replaced.add(folder.origin)
            signed.append((1, Entry("", "folder", folder.origin)))
        versions.read_totals({entry.target for _, entry in signed if entry and is_folder(entry)})
        files = size = 0
        for sign, entry in signed:
            if entry and entry.kind != "symlink":
                own = versions.totals[entry.target] if is_folder(entry) else (1, entry.size or 0)
                files, size = files + sign * own[0], size + sign * own[1]
        merged = old | new
        data = _manifest(list(filter(None, map(merged.get, sorted(merged)))), files, size)
        ids[folder] = versions.store.layout.id_of(data)
        versions.totals[ids[folder]] = files, size
        return data


def _opened(item: Item | None) -> OpenFolder:
    return item if isinstance(item, OpenFolder) else OpenFolder(item.target if item else None)


def _as_entry(name: str, item: Item | None, ids: dict[OpenFolder, str]) -> Entry | None:
    if isinstance(item, OpenFolder):
        return Entry(name, "folder", ids[item])
    return item and item._replace(name=name)


def _manifest(entries: list[Entry], files: int, size: int) -> bytes:
    """Encode a Directory in batches, since a million entries as dicts would take gigabytes."""
    batches = batched(map(Entry.encoded, entries), _ENTRIES_PER_BATCH)
    listed = b", ".join(json.dumps(batch)[1:-1].encode() for batch in batches)
    tail = folder_tail(files, size)
    check_size(len(FOLDER_HEAD) + len(listed) + len(tail))
    return b"".join((FOLDER_HEAD, listed, tail))
