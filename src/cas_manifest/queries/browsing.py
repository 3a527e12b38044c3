"""Looking at an artifact, or a path in it, one page after another."""

import threading
from collections.abc import Collection, Set
from functools import cached_property
from typing import NamedTuple

from cas_manifest.errors import ManifestError, NotFoundError
from cas_manifest.files.downloads import safe_name
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Link, Manifest
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import EXTENSIONS, Entry, Shape, shape_of, value_of
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved, split
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.notes import subject_of
from cas_manifest.graph.reader import Reader
from cas_manifest.queries.open_runs import Unfinished, unfinished_run
from cas_manifest.queries.show import ShowReport, show_stored, show_unfinished
from cas_manifest.store.notes import Note, read_notes
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import TagEvent, TagFile, readable_files
from cas_manifest.store.tags.history import whole_history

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


class Move(NamedTuple):
    tag: str
    event: TagEvent
    before: str | None
    """The id that the tag had until then."""


class Visit:
    """An artifact, or a path in it or in its source, or else a run that has not ended."""

    def __init__(
        self, store: Store, large: LargeFolders, name: str, path: str = "", *, source: bool = False
    ) -> None:
        """Look `name` up, and raise if it is absent. It is never taken for a local path."""
        self.store, self.in_source = store, source
        self.unfinished: Unfinished | None = None
        self._contents = _Contents(store, large)
        self.node = self._contents.node
        try:
            self.whole, inner = split(store, name)
            if self.node(self.whole.id).size is None:
                raise self._contents.reader.error(self.whole.id)
        except NotFoundError as unknown:
            self.unfinished = unfinished_run(store, name, unknown)
            self.whole, inner = Resolved(self.unfinished.segments.id), ""
        self.name = name.removesuffix(inner)[:-1] if inner else name
        self.path = "/".join(filter(None, f"{inner}/{path}".split("/")))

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
            return safe_name(self.entry.name)
        stem = safe_name(self.whole.tag or short(self.whole.id))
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

    def notes(self) -> list[Note]:
        """Every note on it, oldest first, with those that are superseded."""
        found = self.resolved
        subject = found.id if found.file else subject_of(found.id, self.node)
        return read_notes(self.store, [subject]).get(subject, [])

    def moves(self) -> list[Move]:
        """The history of the tag that was named, or else of all that have named it."""
        tag, object_id = self.whole.tag, self.whole.id
        files = [TagFile(tag, self.whole.history)] if tag else readable_files(self.store)
        moves = []
        for file in sorted(files, key=lambda file: file.name):
            if any(event.id == object_id for event in file.events):
                events = whole_history(self.store, file.name, file.events)
                before = [None, *(event.id for event in events)]
                moves += [Move(file.name, *pair) for pair in zip(events, before, strict=False)][
                    ::-1
                ]
        return moves

    def entries(self, folder: str, containing: str = "") -> Collection[Entry]:
        """Return a folder's entries, or those with `containing` in their names."""
        entries, wanted = self._contents.entries(folder).values(), containing.casefold()
        return (
            [entry for entry in entries if wanted in entry.name.casefold()] if wanted else entries
        )

    def absent(self, ids: Set[str]) -> dict[str, str]:
        """Map each of `ids` that is not in the store to a word for why, such as `evicted`."""
        lacking = ids - self.store.objects.find(ids).keys()
        return {key: self._contents.reader.absent(key).kind for key in lacking}
