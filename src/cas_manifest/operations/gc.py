"""Deleting what nothing refers to, while others go on writing."""

from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple

from cas_manifest.errors import UnsafeCollectionError
from cas_manifest.format.shapes import Shape
from cas_manifest.graph.closure import ManyRoots, find_closure, parents_first
from cas_manifest.graph.lookalikes import read_listed, scan_for_refs
from cas_manifest.graph.names import Names, Resolved, resolve_wholes
from cas_manifest.graph.nodes import Node, Nodes
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import (
    DEFAULT_GRACE,
    Roots,
    check_grace,
    check_keep_last,
    retained,
    retained_by,
)
from cas_manifest.store.absences import RECORDS
from cas_manifest.store.base import BaseStore
from cas_manifest.store.collector import Collector, Survey, clear_cache, stopping_gc
from cas_manifest.store.hints import drop_hints
from cas_manifest.store.notes import NOTES, noted_ids
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.summary import Outline, Summary, SummaryWriter, read_summary
from cas_manifest.store.tags.files import all_files, ids_of, tag_key
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.ids import IdSet, frozen
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable, format_bytes, some_of
from cas_manifest.support.waiting import log


class TypeTotal(NamedTuple):
    objects: int
    bytes: int


@public
@dataclass(frozen=True)
class GcReport(Report):
    """What gc deleted, or in a dry run would delete."""

    garbage: Set[str]
    """A frozenset, or for very many ids a compact set that equals one."""
    bytes: int
    by_type: Mapping[str, TypeTotal] = field(default_factory=dict)
    kept: int = 0
    leftovers: int = 0
    """How many temporary files and unfinished uploads were cleared."""
    notes: tuple[str, ...] = ()
    dry_run: bool = False
    freed: int = field(default=0, compare=False)
    """The stored bytes that were freed. In a packed store, they differ from `bytes`."""
    waste: int = field(default=0, compare=False)
    """The stored bytes that nothing needs, but that lie in packs not worth rewriting yet."""
    unread: int = field(default=0, compare=False)
    """How many unchanged tags and objects a dry run took from the last gc's summary, unread."""

    def table(self) -> TextTable:
        total = ("to delete" if self.dry_run else "deleted", (len(self.garbage), self.bytes))
        rows = [*self.by_type.items(), total]
        return ("type", "objects", "size"), [
            (label, objects, format_bytes(size)) for label, (objects, size) in rows
        ]


@public
def collect_garbage(
    fs: HashFS,
    keep: Names = (),
    *,
    grace: timedelta = DEFAULT_GRACE,
    keep_last: int = 1,
    dry_run: bool = False,
    allow_missing: bool = False,
    only: Collection[str] | None = None,
    progress: ProgressCallback | None = None,
) -> GcReport:
    """Delete every object that no root reaches, parents first.

    The roots are the last `keep_last` values of each tag, what the store's retention rules keep,
    `keep`, work in progress, and whatever was written, reused or untagged within `grace`. If an
    object under a root is unreadable, or one under a tag, a rule or `keep` is missing (unless
    `allow_missing`), nothing is deleted. `only` limits the deletion to those ids, such as the
    `garbage` of a dry run that someone has approved.
    """
    store = as_store(fs)
    check_grace(grace)
    check_keep_last(keep_last)
    if dry_run or keep:
        store.refresh()
    kept = resolve_wholes(store, [keep])
    collection = _Collection(store, kept, keep_last, allow_missing, only, progress)
    if dry_run:
        collection.summary = read_summary(store)
        return replace(collection.report(collection.plan(Survey.begin(store, grace))), dry_run=True)
    collector = Collector(store, "gc cannot run inside a write to the same store.", progress)
    with stopping_gc():
        collection.read_tags(store)  # Refuse before adding any file to a folder that is no store.
        erased = store.objects.absences.erased()
    # An interrupted erase may have left erased bytes, and a concurrent write may put some back.
    if copies := clear_cache(store, erased.keys()):
        log.warning(
            "These copies may hold erased bytes, and cannot be removed: %s", some_of(copies)
        )
    if unfinished := {blob: erased[blob] for blob in store.objects.find(erased)}:
        collector.erase(unfinished)
    with collector.sweeping():
        return collection.run(collector, collector.survey(grace))


@dataclass
class _Collection:
    """One run of gc: marks what the roots reach, and has a `Collector` delete the rest."""

    store: Store
    keep: list[Resolved]
    keep_last: int
    allow_missing: bool
    only: Collection[str] | None
    progress: ProgressCallback | None
    summary: Summary = field(default_factory=lambda: Summary({}, {}))
    """What the last gc read. Only a dry run may rely on it."""

    def read_tags(self, store: BaseStore) -> dict[str, str]:
        """Return {tag: id}. Raise if a tag is unreadable, or if gc would keep nothing at all."""
        self._tag_files = all_files(store, deleted=True, known=self.summary.tags)
        tags = ids_of(self._tag_files)
        if tags or self.keep:
            return tags
        store.refresh()
        if not any(version.must_be_present for version in retained_by(store)):
            raise UnsafeCollectionError(
                f"gc deleted nothing: {store.location} has no tags, so all of it would "
                "count as garbage. Tag what you need (`casm tag NAME ID`), or name it with keep."
            )
        return tags

    def plan(self, survey: Survey, next_summary: SummaryWriter | None = None) -> Nodes:
        """Return the candidates for deletion: the objects that no root reaches now.

        `run` checks them again, because a writer may start to use some in the meantime.
        """
        self._survey = survey
        # Read the records of absent blobs before the listing. A blob that is in both has then come
        # back since its record was made.
        there = self.store.objects.metadata_among(RECORDS, NOTES)
        self._records = self.store.objects.absences.records() if RECORDS in there else []
        self._listing = listing = survey.inventory.listing
        if next_summary:
            next_summary.note_versions(len(listing))
        self._recorded = {blob for record in self._records for blob in record.ids}
        # Notes on an absent object end as its record of absence does, once nothing refers to it.
        self._noted = noted_ids(self.store) if NOTES in there else set()
        self._unneeded_absences = (self._recorded | self._noted) - listing.keys()
        self._eligible = listing if self.only is None else IdSet(self.only)
        self._spared = survey.recent(listing)
        meter = Meter(self.progress, "Reading", len(listing))
        # What the reader finds later must not get into the listing, which it therefore only reads.
        self._reader = Reader(self.store, listing=ChainMap({}, listing), remember=True, meter=meter)
        self._reader.outlines = self.summary.objects
        with stopping_gc():
            candidates = self._unreachable(listing)
            survey.plan(candidates)
            if not self.allow_missing:
                survey.inventory.require_complete()
        return candidates

    def run(self, collector: Collector, survey: Survey) -> GcReport:
        """Find the garbage, check it again with writers locked out, delete it, and report."""
        summary = SummaryWriter(self.store)
        candidates, garbage = self.plan(survey, summary), self._reader.new_nodes()
        doomed = candidates.keys() | self._unneeded_absences
        written = collector.prepare(survey, doomed, self._tag_files)
        if written is not None:
            self._spared |= written
            with stopping_gc():
                garbage = self._unreachable(candidates)
        collector.free(survey, garbage, _deletion_order(garbage))
        if any(Shape(node.type).is_run for node in garbage.values()):
            drop_hints(self.store, self._listing.keys() - garbage.keys(), survey.cutoff)
        collector.drop_notes(self._noted & (garbage.keys() | self._unneeded_absences))
        if self._records:
            # A record of absence ends when its blob is present, or when nothing refers to it.
            collector.confirm()
            ended = (self._recorded & self._listing.keys()) | self._unneeded_absences
            self.store.objects.absences.fold(self._records, ended)
        summary.write(self._outlines(summary.versions, garbage), self._tag_files)
        tidied, report = collector.tidy(survey, self._tag_files), self.report(garbage)
        return replace(report, leftovers=tidied.leftovers, notes=(*report.notes, *tidied.notes))

    def _outlines(
        self, names: Iterable[str], garbage: Collection[str]
    ) -> Iterator[tuple[str, Outline]]:
        """Yield what was read of the files `names` that stay. A name is an id and an extension."""
        for name in names:
            object_id = name.partition(".")[0]
            node, files = self._reader.known.get(object_id), self._listing.get(object_id)
            # Of an object with several files, only the first was read.
            is_read = files and not files[0].packed and object_id + files[0].extension == name
            if is_read and node and node.size is not None and object_id not in garbage:
                yield name, (node.type, node.size, node.refs, tuple(node.blobs))

    def _unreachable(self, ids: Iterable[str]) -> Nodes:
        """Reread the tags and other roots, and return the `ids` that no root reaches."""
        tags, _, used, versions = Roots.read(self._survey, self.read_tags)
        named = [*(Resolved(target, name) for name, target in tags.items()), *self.keep]
        # A version that gc took before its rule was added must not stop every later gc.
        named += (
            Resolved(version.id, version.name)
            for version in versions
            if version.must_be_present
            or version.id in self._listing
            or version.id in self._recorded
        )
        self._reader.forget_absences()  # A copy lists what it omits before it sets its tag.
        unmarked = self._outside(ManyRoots(named, ()), ids, allow_missing=self.allow_missing)
        unapproved = (oid for oid in unmarked if oid not in self._eligible)
        earlier = retained(self.store, tags, self.keep_last).values()
        others = self._spared.union(used, earlier, unapproved)
        lookalikes = self._read_listed(others)[1]
        roots = others.difference(lookalikes).union(*(node.refs for node in lookalikes.values()))
        unmarked = self._outside(ManyRoots((), roots), unmarked, allow_missing=True)
        kept = set(lookalikes).union(*(node.blobs for node in lookalikes.values()))
        self._unneeded_absences -= kept
        return self._read_listed(unmarked - kept)[0]

    def _outside(self, roots: ManyRoots, ids: Iterable[str], *, allow_missing: bool) -> IdSet:
        """Return the `ids` that are outside the closure of `roots`."""
        closure = find_closure(self._reader, roots)
        closure.require_readable(allow_missing=allow_missing)
        self._unneeded_absences.difference_update(closure.nodes)
        if any(root.tag for root in roots.named) and closure.of_kind("missing"):
            self._unneeded_absences.clear()  # A lost manifest may refer to any of them.
        return IdSet(oid for oid in ids if oid not in closure.nodes)

    def _read_listed(self, ids: Collection[str]) -> tuple[Nodes, dict[str, Node]]:
        """Read `ids`, and return two {id: node} maps.

        The first has all of them. The second has only the user files that look like manifests.
        """
        nodes, files = read_listed(self._reader, ids)
        lookalikes = {blob: scan_for_refs(self._reader, blob) for blob in files}
        nodes.update(lookalikes)
        return nodes, lookalikes

    def report(self, garbage: Nodes) -> GcReport:
        inventory = self._survey.inventory
        deleted = frozen(garbage.keys() - inventory.staying(garbage))
        counts, sizes = Counter[str](), Counter[str]()
        for oid, node in garbage.items():
            if oid in deleted:
                label = node.type or ("unreadable" if node.kind == "unreadable" else "blob")
                counts[label] += 1
                sizes[label] += sum(stored.size for stored in self._listing[oid])
        return GcReport(
            garbage=deleted,
            bytes=sizes.total(),
            by_type={label: TypeTotal(counts[label], size) for label, size in sizes.most_common()},
            kept=len(self._listing) - len(deleted),
            notes=tuple(inventory.notes),
            freed=inventory.freed(garbage),
            waste=inventory.waste,
            unread=len(self._reader.outlined)
            + sum(file is self.summary.tags.get(tag_key(file.name)) for file in self._tag_files),
        )


def _deletion_order(garbage: Nodes) -> Iterator[IdSet]:
    """Yield the garbage in batches to delete, each object before those that it refers to."""
    layers = parents_first(garbage)
    # An unreadable object may refer to anything, so it goes as soon as its referrers have gone.
    if early := {oid for oid, node in garbage.items() if node.kind == "unreadable"}:
        for layer in reversed(layers):
            early.update(parent for parent in layer if early.intersection(garbage[parent].children))
        for layer in layers:
            yield IdSet(oid for oid in layer if oid in early)
    for layer in layers:
        yield IdSet(oid for oid in layer if oid not in early)
