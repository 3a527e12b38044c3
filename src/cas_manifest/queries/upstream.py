"""What an artifact was made from: its runs, intermediate artifacts and original inputs."""

from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Literal

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Link
from cas_manifest.format.runs import RUN_SOURCE
from cas_manifest.format.shapes import OUTPUT_RUN, Shape, content_of, shape_of
from cas_manifest.graph.closure import breadth_first, followed, read_reachable
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.walker import fields_by_target, tags_by_id
from cas_manifest.queries.undeclared import files_read, undeclared_data
from cas_manifest.store.notes import Note, in_force, read_notes
from cas_manifest.store.store import Store
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import some_of

Role = Literal["run", "made", "original", "collection", "unknown"]
_BLOB = Node("blob")
_LOST = ("missing", "unreadable", "erased")


@dataclass(eq=False)
class Ancestor:
    """A run or an artifact in a lineage, or the file or subfolder `part` of an artifact."""

    id: str
    part: str
    name: str
    """Its tag, or else the tag by which it was read, its own name or its class."""
    parent: "Ancestor | None" = field(repr=False)
    """The next on a shortest path to an artifact that was asked about. None for one of those."""
    role: Role = "original"
    """`made` is a run's Output. `original` is data that no recorded run made from other data,
    which includes the Output of a run with no inputs, such as a download. A `collection` has no
    bytes of its own and only refers to artifacts, as a lock does. `unknown` cannot be read."""
    sources: list["Ancestor"] = field(default_factory=list, repr=False)
    """A run's inputs, an Output's run, or the artifacts that a user's manifest refers to."""
    run: "Ancestor | None" = field(default=None, repr=False)
    """For an Output, the one of its `sources` that made it."""
    ids: list[str] = field(default_factory=list)
    """All that stands for it, outermost first: an Output, its value, each folder on the way to
    `part`, and the bytes. A Reference is followed by the id that its data has when stored."""
    gaps: list[str] = field(default_factory=list)
    """Sentences that say why `sources` may be incomplete."""
    is_traced: bool = False
    """For a run, whether the files that it read are on record. `Upstream.notes` fills this in."""
    noted_pieces: dict[str, str] = field(default_factory=dict, repr=False)
    """The path in it of each piece that has a note, by id. `Upstream.notes` fills this in."""
    input_name: str = ""
    """What a run called it, if `name` is only its class."""

    @property
    def label(self) -> str:
        name = self.input_name or self.name
        # A watched input is named by its whole path.
        is_in_name = self.input_name.endswith(f"/{self.part}")
        part = f":{self.part}" if self.part and not is_in_name else ""
        return f"{'step ' * (self.role == 'run')}{name}{part} {short(self.id)}"

    def quote(self, note: Note) -> str:
        """Return a note's text, and what it is about if that is only a piece of this artifact."""
        piece = self.noted_pieces.get(note.subject)
        return f"{note.text} (on {piece})" if piece else note.text

    @property
    def path(self) -> list["Ancestor"]:
        """The way from an artifact that was asked about to this one, with both ends."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


class Upstream:
    """The answer of `find_upstream`. `ancestors` lists the `roots`, then the rest by distance."""

    def __init__(self, store: Store, reader: Reader, nodes: dict[str, Node]) -> None:
        self.nodes = nodes
        self.roots: list[Ancestor] = []
        self.ancestors: list[Ancestor] = []
        self._store, self._reader = store, reader
        self._folders = Folders(store, lambda object_id: self._node(object_id).manifest)
        self._known: dict[tuple[str, str], Ancestor] = {}
        self._pending: deque[Ancestor] = deque()
        self._tags: dict[str, list[str]] = {}

    def with_role(self, *roles: Role) -> list[Ancestor]:
        return [ancestor for ancestor in self.ancestors if ancestor.role in roles]

    def shape(self, object_id: str) -> Shape:
        return shape_of(self._node(object_id).manifest)

    def _holders(self, ancestor: Ancestor) -> dict[str, str | None]:
        """Map the id of each piece of an artifact to that of the manifest which holds it."""
        if ancestor.role == "run":
            return {}
        pieces = self._pieces(ancestor, ancestor.ids[-1])
        entries = (self.shape(piece).entries(self._store.layout.digest_length) for piece in pieces)
        if ancestor.part and any(entry.kind == "symlink" for held in entries for entry in held):
            pieces = self._pieces(ancestor, ancestor.id)  # A link may lead out of the part.
        return pieces

    def notes(self) -> dict[Ancestor, list[Note]]:
        """Return the notes in force on each ancestor that has any, and on what it holds.

        A note is about the whole ancestor if its `subject` is among the ancestor's `ids`.
        """
        notes = {subject: in_force(said) for subject, said in read_notes(self._store).items()}
        found, fields = {}, cache(lambda holder: fields_by_target(self._node(holder)))
        for ancestor in self.ancestors if notes else ():
            holders = self._holders(ancestor)
            if ancestor.role == "run":
                ancestor.noted_pieces = self._noted_reads(ancestor, notes.keys())
            subjects = dict.fromkeys([*ancestor.ids, *holders, *ancestor.noted_pieces])
            for piece in (holders.keys() & notes.keys()).difference(ancestor.ids):
                steps = pairwise(followed(holders, piece)[::-1])
                names = (self.shape(at).name_of_link(fields(at)[to][0]) for at, to in steps)
                ancestor.noted_pieces[piece] = "/".join(names)
            if own := [note for subject in subjects for note in notes.get(subject, ())]:
                found[ancestor] = own
        return found

    def _noted_reads(self, run: Ancestor, subjects: Set[str]) -> dict[str, str]:
        """Return {id: path} for the files with notes that a run read, apart from its inputs."""
        files = files_read(self._store, self.shape(run.id).as_run, subjects)
        run.is_traced, noted = files is not None, files or {}
        inputs = self._ids_of_inputs(run) if noted else ()
        return {blob: publishable(path) for blob, path in noted.items() if blob not in inputs}

    def _ids_of_inputs(self, run: Ancestor) -> set[str]:
        return {piece for source in run.sources for piece in (*source.ids, *self._holders(source))}

    def _node(self, object_id: str) -> Node:
        return self.nodes.get(object_id, _BLOB)

    def _pieces(self, ancestor: Ancestor, top: str) -> dict[str, str | None]:
        apart = {source.id for source in ancestor.sources}

        def held(object_id: str) -> Iterable[str]:
            node = self._node(object_id)
            return (child for child in node.children if child not in apart)

        return breadth_first([top], held)

    def trace(self, starts: Iterable[tuple[str, str]]) -> None:
        """Find the ancestors of `starts`, each of which is an id and a path in that artifact."""
        self._tags = tags_by_id(self._store)
        self.roots = list(dict.fromkeys(self._meet(top, None, part) for top, part in starts))
        self._follow_pending()
        for ancestor in self.with_role("run"):
            run = self.shape(ancestor.id).as_run
            if run.found_dependencies:
                shapes = (self.shape(source.id) for source in ancestor.sources)
                places = [shape.name for shape in shapes if shape.is_reference]
                ids = self._ids_of_inputs(ancestor)
                if paths := undeclared_data(self._store, run, ids, places):
                    names = some_of(list(map(publishable, paths)))
                    ancestor.gaps.append(f"Its inputs lack {names}, which its cache depends on.")

    def ancestor(self, object_id: str, part: str) -> Ancestor:
        """Return the ancestor with this id and part, tracing it if it is not yet known."""
        if object_id not in self.nodes:
            self.nodes |= read_reachable(self._reader, [object_id], _onward)
        found = self._meet(object_id, self.roots[0], part)
        self._follow_pending()
        return found

    def _follow_pending(self) -> None:
        while self._pending:
            ancestor = self._pending.popleft()
            if self.shape(ancestor.id).is_run:
                self._follow_run(ancestor)
            else:
                self._follow_artifact(ancestor)
            ancestor.sources = list(dict.fromkeys(ancestor.sources))

    def _meet(
        self, object_id: str, parent: Ancestor | None, part: str = "", read_as: str | None = None
    ) -> Ancestor:
        key = object_id, part.strip("/")
        if key not in self._known:
            shape = self.shape(object_id)
            tags = () if shape.is_run else self._tags.get(object_id, ())
            name = next(filter(None, [*tags, read_as, shape.name, shape.type, "object"]))
            self._known[key] = ancestor = Ancestor(*key, name, parent, ids=[object_id])
            self.ancestors.append(ancestor)
            self._pending.append(ancestor)
        return self._known[key]

    def _follow_run(self, ancestor: Ancestor) -> None:
        shape = self.shape(ancestor.id)
        run, ancestor.role = shape.as_run, "run"
        for link in _given_to(self._node(ancestor.id)):
            name = shape.name_of_link(link.path) if link.path.startswith("inputs") else ""
            part, tag = run.part_of_input(name), run.tag_of_input(name)
            ancestor.sources.append(source := self._meet(link.id, ancestor, part, tag))
            if source.parent is ancestor and source.name == self.shape(source.id).type:
                source.input_name = source.input_name or publishable(name)
        ancestor.gaps = run.input_gaps + ["It recorded no input."] * (not ancestor.sources)

    def _follow_artifact(self, ancestor: Ancestor) -> None:
        shape, node = self.shape(ancestor.id), self._node(ancestor.id)
        ancestor.ids = self._same_data(ancestor.id)
        if ancestor.part:
            with suppress(CasError):  # If the part cannot be found, the whole stands for it.
                if self.shape(ancestor.ids[-1]).is_folder:
                    trail = self._folders.trail(self._folders.top(ancestor.ids[-1]), ancestor.part)
                    ancestor.ids += [entry.target for entry in trail[1:]]

        def pieces_of(object_id: str) -> Iterator[str]:
            for child in self._node(object_id).refs:
                inner = self.shape(child)
                has_history = inner.is_run or inner.is_output or inner.is_reference
                # What an Output's value refers to may have been written by the same run.
                is_piece = shape.is_output or shape.is_folder or inner.type is None
                if is_piece and not has_history:
                    yield child
                else:
                    ancestor.sources.append(self._meet(child, ancestor))

        pieces = breadth_first([ancestor.id], pieces_of)
        lost = [piece for piece in pieces if self._node(piece).kind in _LOST]
        run = shape.run(self._store.layout.digest_length)
        ancestor.gaps = [str(self._reader.error(piece)) for piece in lost[:1]]
        if shape.is_output and not (lost or (run and self.shape(run).is_run)):
            ancestor.gaps = [f"Its `{OUTPUT_RUN}` is no Run."]
        if ancestor.gaps:
            ancestor.role = "unknown"
        elif run:
            ancestor.run = self._meet(run, ancestor)
            is_first = not (_given_to(self._node(run)) or self.shape(run).as_run.is_checkpoint)
            ancestor.role = "original" if is_first else "made"
        elif ancestor.sources and len(pieces) == 1 and not node.blobs:
            ancestor.role = "collection"

    def _same_data(self, object_id: str) -> list[str]:
        ids = [object_id]
        while inner := same_data(self._node(ids[-1]), self._store):
            ids.append(inner)
        return ids


def publishable(location: str) -> str:
    """Cut an absolute path to its last name, since the rest tells of someone's machine."""
    return PurePosixPath(location).name or "/" if location.startswith("/") else location


def same_data(node: Node, store: Store) -> str | None:
    """Return the id of what a manifest merely wraps, or None.

    That is an Output's value, the bytes of a class such as File, or a Reference's fingerprint.
    """
    shape = shape_of(node.manifest)
    if shape.is_reference:
        return store.layout.digest_of((shape.field("fingerprint", str) or "").partition(" ")[0])
    return link.id if (link := content_of(node.manifest)) else None


def _given_to(run: Node) -> list[Link]:
    """Return a Run's Refs to what it worked from, leaving out its code and its own results."""
    shape = shape_of(run.manifest)
    return [
        link
        for link in (run.manifest.links if run.manifest else ())
        if shape.works_from(link.path)
        or (link.blob_size is None and not link.path.startswith((RUN_SOURCE, "metrics")))
    ]


def _onward(node: Node) -> Iterable[str]:
    if shape_of(node.manifest).is_run:
        return [link.id for link in _given_to(node) if link.blob_size is None]
    return node.refs


def find_upstream(
    store: Store, *names: Names | Resolved, progress: ProgressCallback | None = None
) -> Upstream:
    """Find all that `names` were made from, but not the source code. No BlobRef is looked up.

    Damage upstream raises no error: it gives an ancestor whose role is `unknown`.
    """
    starts = [((found.within or found).id, found.path) for found in resolve_all(store, names)]
    if not starts:
        raise InvalidInputError("Name an artifact: a tag, an id or a Ref.")
    reader = Reader(store, keep_manifests=True, meter=Meter(progress, "Reading"))
    nodes = read_reachable(reader, (top for top, _ in starts), _onward)
    for top, _ in starts:
        if nodes[top].kind in ("missing", "unreadable"):
            raise reader.error(top)
    # A folder that a run only referred to may have been stored too, which tells what was in it.
    folders = [
        same_data(node, store)
        for node in nodes.values()
        if (shape := shape_of(node.manifest)).is_reference and shape.field("kind", str) != "file"
    ]
    stored = read_reachable(reader, filter(None, folders), _onward)
    nodes = {key: node for key, node in stored.items() if node.manifest} | dict(nodes)
    upstream = Upstream(store, reader, nodes)
    upstream.trace(starts)
    return upstream
