"""Looking at an artifact, or a path in it, one page after another."""

import threading
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from cas_manifest.errors import ManifestError, NotFoundError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Link, Manifest
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import EXTENSIONS, Entry, Shape, shape_of, value_of
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved, split
from cas_manifest.graph.reader import Node, Reader
from cas_manifest.queries.open_runs import Unfinished, unfinished_run
from cas_manifest.queries.show import ShowReport, show_stored, show_unfinished
from cas_manifest.store.store import Store

_ENTRIES_TO_KEEP = 1_500_000


class _LargeFolder(NamedTuple):
    node: Node
    """Its manifest lacks the entries, which take several times the room as parsed JSON."""
    entries: dict[str, Entry]


class LargeFolders:
    """Keeps the large folders that were read last, so that turning a page parses nothing."""

    def __init__(self) -> None:
        self.kept: dict[str, _LargeFolder] = {}
        self._lock = threading.Lock()

    def read(self, reader: Reader, object_id: str) -> Node | _LargeFolder:
        with self._lock:  # Two huge manifests are never parsed at once.
            if object_id in self.kept:
                return self.kept[object_id]
            node = reader.read([object_id])[object_id]
            if not (node.manifest and shape_of(node.manifest).is_folder):
                return node
            title, fields, _ = node.manifest
            entries = Folders(reader.store, lambda _: node.manifest).entries(object_id)
            held = (entry for entry in entries.values() if entry.kind != "symlink")
            links = [Link(entry.target, "", entry.size) for entry in held]
            slim = Manifest(title, {key: fields[key] for key in fields if key != "entries"}, links)
            room = _ENTRIES_TO_KEEP - len(entries)
            while self.kept and sum(len(kept.entries) for kept in self.kept.values()) > room:
                del self.kept[next(iter(self.kept))]
            self.kept[object_id] = folder = _LargeFolder(Node.of(slim, node.size or 0), entries)
            return folder


class _Contents(Folders):
    """Reads manifests and folders for one visit, and takes large folders from `LargeFolders`."""

    def __init__(self, store: Store, large: LargeFolders) -> None:
        super().__init__(store, self._whole_manifest)
        self.reader = Reader(store, keep_manifests=True, remember=True)
        self._large = large
        self._listed: dict[str, dict[str, Entry]] = {}

    def node(self, object_id: str) -> Node:
        found: Node | _LargeFolder = self.reader.read([object_id], cautious=True)[object_id]
        if isinstance(found, Node) and found.kind == "unparsed":
            found = self._large.kept.get(object_id) or self._large.read(self.reader, object_id)
        if isinstance(found, Node):
            return found
        self.reader.known[object_id], self._listed[object_id] = found
        return found.node

    def _whole_manifest(self, object_id: str) -> Manifest | None:
        if (node := self.node(object_id)).size is None:
            raise self.reader.error(object_id)
        return node.manifest

    def _entries(self, folder: str) -> dict[str, Entry]:
        self.node(folder)
        return self._listed.get(folder) or super()._entries(folder)


class FolderPage(NamedTuple):
    entries: list[Entry]
    total: int
    """How many entries match, on all pages together."""
    absent: dict[str, str]
    """Maps the id of each listed file that is omitted, evicted or erased to that word."""


class Visit:
    """An artifact, or a path in it or in its source, or else a run that has not ended."""

    def __init__(
        self, store: Store, large: LargeFolders, whole: Resolved, path: str = "", *, source: bool
    ) -> None:
        self.store, self.whole, self.path, self.in_source = store, whole, path, source
        self.unfinished: Unfinished | None = None
        self._contents = _Contents(store, large)
        self.node = self._contents.node

    @classmethod
    def open(
        cls, store: Store, large: LargeFolders, name: str, path: str = "", *, source: bool = False
    ) -> "Visit":
        """`name` must be that of a whole artifact. It is never taken for a local path."""
        try:
            visit = cls(store, large, split(store, name)[0], path.strip("/"), source=source)
            if visit.node(visit.whole.id).size is None:
                raise visit._contents.reader.error(visit.whole.id)
        except NotFoundError as unknown:
            found = unfinished_run(store, name, unknown)
            visit = cls(store, large, Resolved(found.segments.id), path.strip("/"), source=source)
            visit.unfinished = found
        return visit

    def shape(self, object_id: str | None) -> Shape:
        return shape_of(self.node(object_id).manifest if object_id else None)

    @cached_property
    def run_id(self) -> str | None:
        """The id of the run that this is, or that made it."""
        if self.unfinished:
            return self.whole.id
        own = self.shape(self.whole.id)
        return self.whole.id if own.is_run else own.run(self.store.layout.digest_length)

    @cached_property
    def run(self) -> StoredRun:
        return self.unfinished.run if self.unfinished else self.shape(self.run_id).as_run

    @cached_property
    def value_id(self) -> str:
        """The id of an Output's value, or else its own."""
        return value_of(self.whole.id, lambda key: self.node(key).manifest)[0]

    @cached_property
    def entry(self) -> Entry | None:
        """The file or folder at the path. None if there is neither, as for a user's manifest."""
        source = self.run.source(self.store.layout.digest_length)
        top = source if self.in_source else None if self.unfinished else self.whole.id
        if top is None:
            return None
        if self.path:
            return self._contents.at(self._contents.top(top), self.path)
        try:
            return self._contents.top(top)
        except ManifestError:
            return None

    @property
    def resolved(self) -> Resolved:
        if self.in_source or not (self.path and self.entry):
            return self.whole
        file = self.entry if self.entry.kind == "file" else None
        return Resolved(self.entry.target, within=self.whole, file=file, path=self.path)

    @property
    def file_name(self) -> str:
        """The entry's own name, or else one made from the tag or id, with its class's extension."""
        if self.entry and self.entry.name:
            return str(self.entry.name)
        stem = self.whole.tag or short(self.whole.id)
        if self.in_source:
            return f"{stem}-source"
        return stem + EXTENSIONS.get(self.shape(self.value_id).type, "" if self.entry else ".json")

    def report(self) -> ShowReport:
        """What `casm show` says."""
        if self.unfinished:
            return show_unfinished(self.unfinished)
        found = self.resolved
        if not found.file:  # This puts a large folder where `show_stored` finds it.
            value_of(found.id, lambda key: self.node(key).manifest)
        return show_stored(self.store, found, self._contents.reader)

    def page(self, folder: str, start: int, count: int, containing: str = "") -> FolderPage:
        """Return `count` of a folder's entries, of those with `containing` in their names."""
        entries = self._contents.entries(folder)
        if wanted := containing.casefold():
            entries = {name: entries[name] for name in entries if wanted in name.casefold()}
        some = list(islice(entries.values(), start, start + count))
        files = {entry.target for entry in some if entry.kind == "file"}
        absences = self.store.objects.absences.read(among=files)
        absent = {key: absences[key].reason for key in files & absences.keys()}
        return FolderPage(some, len(entries), absent)
