"""Permanently deleting an artifact's data blobs. Its manifests and its inputs stay."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from cas_manifest.errors import (
    ArchivedError,
    FormatError,
    IntegrityError,
    InvalidInputError,
    MissingObjectError,
)
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Link, Manifest
from cas_manifest.format.runs import CONSOLE_SEGMENT, SOURCE_SEGMENT
from cas_manifest.format.shapes import LOCK, Shape, shape_of, value_of
from cas_manifest.graph.index import Index
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.ownership import also_manifests, holders, own_bytes
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import retained_by
from cas_manifest.queries.summaries import names_and_times
from cas_manifest.store.absences import ERASED, Absence, size_as_head
from cas_manifest.store.collector import Collector, clear_cache
from cas_manifest.store.notes import read_notes
from cas_manifest.store.opening import as_store
from cas_manifest.store.segments import open_runs
from cas_manifest.store.store import Store
from cas_manifest.store.stored import LARGE_BYTES, Files
from cas_manifest.store.tags.files import KEEPER, readable_files
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable, counted, format_bytes, some_of

_LONGEST_REASON = 1000
_MOST_PATHS = 1000


@public
@dataclass(frozen=True)
class EraseReport(Report):
    """What `erase` removed, or in a dry run would. An artifact is named by its tags, or its id."""

    erased: frozenset[str]
    bytes: int
    holders: tuple[str, ...] = ()
    """The other artifacts and paths that hold the same bytes, and lose them too."""
    derived: tuple[str, ...] = ()
    """The artifacts that were made from the erased bytes. They keep their own bytes."""
    shared: Mapping[str, int] = field(default_factory=dict)
    """For each artifact that shares chunks with the erased blobs, the bytes kept for it."""
    remaining: frozenset[str] = frozenset()
    """Blobs that may still lie in a pack which is in use or damaged."""
    notes: tuple[str, ...] = ()
    """Warnings about where the data or its metadata may survive, such as other stores."""
    dry_run: bool = False
    archived: tuple[str, ...] = ()
    """The packs to restore from archive storage before the `remaining` blobs can be erased."""
    packs: tuple[str, ...] = ()
    """The packs in which the `remaining` blobs may lie."""
    copies: tuple[str, ...] = ()
    """The paths in this machine's cache that may hold the bytes, and could not be removed."""
    overrides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Maps each retention rule that would keep the bytes to its versions that reach them."""

    def table(self) -> TextTable:
        what = f"{counted(len(self.erased), 'blob')}, {format_bytes(self.bytes)}"
        return ("", ""), [
            ("to erase" if self.dry_run else "erased", what),
            *(("overrides the rule", rule) for rule in self.overrides),
            *(("also held by", name) for name in self.holders),
            *(("made from it", name) for name in self.derived),
            *(("stays for", f"{name}: {format_bytes(size)}") for name, size in self.shared.items()),
            *(("still in a pack", blob) for blob in sorted(self.remaining)),
            *(("note", note) for note in self.notes),
        ]


@public
def erase(
    fs: HashFS,
    *names: Names | Iterable[Resolved],
    reason: str,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
) -> EraseReport:
    """Permanently delete the blobs of the named artifacts or paths, even if a rule keeps them.

    Other artifacts that hold the same bytes lose them too.
    The inputs that an artifact was made from stay. Of a Run, only what its command printed goes.
    The store records who erased the blobs, when, and the `reason`, and refuses to store them again.
    If interrupted, call this again.
    """
    store = as_store(fs)
    if not isinstance(reason, str) or not 0 < len(reason.strip()) <= _LONGEST_REASON:
        raise InvalidInputError(f"Give the reason as text of up to {_LONGEST_REASON:,} characters.")
    store.refresh()
    named = resolve_all(store, names)
    reader = Reader(store, keep_manifests=True, meter=Meter(progress, "Reading"))
    own = own_bytes(reader, named)
    for node in reader.read(own.manifests & {part.id for part in named}).values():
        if console := _console(node.manifest):
            own.blobs[console.id] = console.blob_size
    sizes = {blob: own.blobs[blob] for blob in store.objects.well_formed(own.blobs)}
    sizes.pop(store.layout.id_of(b""), None)  # An empty file reveals nothing.
    files, tag_files = store.objects.find(sizes), readable_files(store)
    values = {event.id for file in tag_files for event in file.events if event.id}
    notes = []
    try:
        versions = retained_by(store)
    except FormatError as error:  # An erasure may be a legal duty, so this must not stop it.
        versions = []
        notes.append(f"It is not known whether this overrides a retention rule. {error}")
    values.update(version.id for version in versions)
    with open_index(store, values, progress) as index:
        # Erasing a blob that also serves as a manifest here would cut off all below it.
        manifests = {
            blob
            for blob, node in also_manifests(store, files).items()
            if not index.is_opaque(blob, values) or any(child in index for child in node.children)
        }
        if not (sizes := {blob: size for blob, size in sizes.items() if blob not in manifests}):
            raise InvalidInputError(
                "Nothing was erased: that has no bytes of its own, or only manifests. Name the "
                "files, folders or outputs that hold them. `casm lineage` shows those."
            )
        blobs, relatives = sizes.keys(), _Relatives(index, names_and_times(tag_files)[0])
        holding, derived = relatives.of_blobs(blobs, named, own.manifests)
        overrides = defaultdict(list)
        reaching = index.ancestors(blobs) if versions else {}
        for version in (version for version in versions if version.id in reaching):
            overrides[str(version.rule)].append(version.name)
        if any(name.startswith(KEEPER) for name in holding):
            notes.append("Another store has evicted this, so here may lie its only copy.")
        if manifests:
            notes.append(f"These files are also manifests, and stay: {some_of(sorted(manifests))}.")
        if others := relatives.names(own.beyond):
            notes.append(f"It refers to other artifacts, which stay: {some_of(others)}.")
        if printers := relatives.with_consoles(blobs, store):
            notes.append(
                "The commands of these runs may have printed it. Look with `casm show --console`, "
                f"and erase a run to remove its text: {some_of(printers)}."
            )
        with suppress(FormatError):  # verify reports damaged notes, which must not stop this.
            said = read_notes(store, {*blobs, *own.manifests})
            if noted := [short(oid) for oid in sorted(said) if any(n.value for n in said[oid])]:
                notes.append(f"Notes stay until `casm note ID --erase KEY`, on: {some_of(noted)}.")
        notes += _notes_on_limits(store, sizes, files)
        if dry_run:
            inventory, traces, copies = store.inventory(blobs), {}, []
        else:
            refusal = "Nothing can be erased inside a write to the same store."
            erasures = _erasures(store, sizes, files, reason)
            removed = Collector(store, refusal, progress).erase(erasures, is_new=True)
            copies = clear_cache(store, blobs)  # A read under way may have made new copies.
            inventory, traces = removed.inventory, removed.inventory.traces(removed.ids)
        if copies:
            notes.append(f"These copies on this machine could not be removed: {some_of(copies)}.")
        return EraseReport(
            erased=frozenset(blobs),
            bytes=sum(files[blob][0].size for blob in blobs & files.keys()),
            holders=holding,
            derived=derived,
            shared=relatives.by_holder(inventory.sharing(blobs)),
            remaining=frozenset[str]().union(*traces.values()),
            notes=(*inventory.notes, *notes),
            dry_run=dry_run,
            archived=inventory.archived,
            packs=tuple(sorted(traces)),
            copies=tuple(copies),
            overrides={rule: tuple(names) for rule, names in overrides.items()},
        )


def _console(manifest: Manifest | None) -> Link | None:
    links = manifest.links if manifest and shape_of(manifest).is_run else ()
    return next((link for link in links if link.path == "console"), None)


def _is_large(size: int | None) -> bool:
    return size is None or size > LARGE_BYTES


def _erasures(
    store: Store, sizes: Mapping[str, int | None], files: Files, reason: str
) -> dict[str, Absence]:
    """Return {blob id: the record of its erasure}.

    A large blob's record has a hash of its first bytes, so that storing it again is refused early.
    """

    def with_head(blob: str) -> Absence:
        with suppress(ArchivedError, IntegrityError, MissingObjectError):
            if blob in files:
                return erasure._replace(head=store.objects.head(files[blob][0]))
        return erasure._replace(head=size_as_head(sizes[blob]))

    erasure = Absence.now(ERASED, note=reason.strip())
    large = [blob for blob in sizes if _is_large(sizes[blob])]
    records = map_parallel(with_head, large, store.objects.workers)
    return dict.fromkeys(sizes, erasure) | dict(zip(large, records, strict=True))


def _notes_on_limits(store: Store, sizes: Mapping[str, int | None], files: Files) -> Iterator[str]:
    recorded = store.objects.absences.read(among=sizes.keys())
    absences = {blob: recorded[blob] for blob in sorted(recorded.keys() & sizes.keys())}
    if earlier := next((blob for blob in absences if absences[blob].reason == ERASED), None):
        yield f"{earlier} {absences[earlier].erasure}."
    if store.packed and any(_is_large(sizes[blob]) for blob in sizes.keys() - files.keys()):
        yield "Of a large blob that was absent already, shared chunks cannot be named."
    texts = {CONSOLE_SEGMENT, SOURCE_SEGMENT}
    if live := [short(run.id) for run in open_runs(store) if texts & run.segments.keys()]:
        yield (
            "Running and lost runs keep their own copies of their code and output. Tag a lost one "
            f"to make those erasable: {some_of(live)}."
        )
    yield "Manifests stay, with the names, sizes and hashes of files and the names of columns."
    places = {absence.kept_in for absence in absences.values()} - {""}
    known = f", such as {some_of(sorted(places))}," if places else ""
    yield f"Other stores{known} and other users' caches and files keep their copies."
    if (versioned := store.objects.keeps_old_versions()) is not False:
        feature = store.objects.old_versions
        has = f"has {feature}" if versioned else f"may have {feature} (this could not be read)"
        yield f"The bucket {has}: old versions hold the bytes until they expire."


@dataclass
class _Relatives:
    """Finds display names for the artifacts that contain some blobs, or were made from them."""

    index: Index
    tags: Mapping[str, list[str]]
    """Maps an id to its tags. An id with only a former tag gets a name such as `data~1`."""

    def names(self, ids: Collection[str]) -> list[str]:
        """Names to show for `ids`: first their tags, then the ids of the untagged ones."""
        tagged = sorted(name for object_id in ids for name in self.tags.get(object_id, ()))
        return tagged + sorted(object_id for object_id in ids if object_id not in self.tags)

    def of_blobs(
        self, blobs: Collection[str], named: Collection[Resolved], own: Collection[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return names of (other artifacts that contain `blobs`, artifacts made from them)."""
        index, tags = self.index, self.tags
        holding, wholes = holders(index, blobs), [part.within or part for part in named]
        asked = {*own, *(whole.id for whole in wholes)}
        others = [
            holder
            for holder, is_part in holding.items()
            if holder in tags or not (is_part or holder in asked)
        ]
        typed = {whole.tag or short(whole.id) for whole in wholes}
        untagged = (whole.id for whole in wholes if not whole.tag)
        typed.update(name for whole in untagged for name in tags.get(whole, ()) if "~" in name)
        names = self.names([*others, *filter(tags.get, blobs)])
        derived = [
            ancestor
            for ancestor in index.ancestors(blobs).keys() - holding.keys() - set(blobs)
            if not (shape := Shape(index.node(ancestor).type or "")).is_run
            and shape.type != LOCK
            and (ancestor in tags or shape.is_output or not shape.is_built_in)
        ]
        paths = islice(self._other_paths(set(blobs), named, holding), _MOST_PATHS)
        return (*paths, *(name for name in names if name not in typed)), tuple(self.names(derived))

    def with_consoles(self, blobs: Collection[str], store: Store) -> list[str]:
        """Return the runs that made or used `blobs`, and still have what their commands printed."""
        node, length = self.index.node, store.layout.digest_length
        ids = {
            shape_of(node(key).manifest).run(length) or key for key in self.index.ancestors(blobs)
        }
        consoles = {key: link.id for key in ids if (link := _console(node(key).manifest))}
        gone = (
            {*blobs, *store.objects.absences.read(among={*consoles.values()})} if consoles else ()
        )
        return sorted(short(key) for key in consoles if consoles[key] not in gone)

    def by_holder(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Add up the sizes of blobs for each artifact that holds them."""
        totals: Counter[str] = Counter()
        for blob, size in sizes.items():
            totals.update(dict.fromkeys(self.of_blobs([blob], (), ())[0] or [blob], size))
        return dict(totals)

    def _other_paths(
        self, blobs: Collection[str], named: Iterable[Resolved], holding: Collection[str]
    ) -> Iterator[str]:
        """Yield the other files in a folder that have the same bytes as the paths being erased.

        For example, erasing `data:a.csv` also erases its duplicate `data:b.csv`.
        """
        node, parts = self.index.node, [part for part in named if part.within]
        unseen = [(part.id, part.file and part.file.name) for part in parts]
        for whole in dict.fromkeys(part.within for part in parts if part.within):
            top = value_of(whole.id, lambda object_id: node(object_id).manifest)[0]
            folders = [(f"{whole.tag or short(whole.id)}:", top)]
            while folders:
                path, folder = folders.pop()
                for name, kind, target, _, _ in shape_of(node(folder).manifest).entries(len(top)):
                    if (entry := (target, name if kind == "file" else None)) in unseen:
                        unseen.remove(entry)
                    elif kind == "file" and target in blobs:
                        yield f"{path}{name}"
                    elif kind == "folder" and target in holding:
                        folders.append((f"{path}{name}/", target))
