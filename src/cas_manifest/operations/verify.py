"""Rehashing what is stored, and restoring what is damaged."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cas_manifest.errors import (
    ArchivedError,
    CasError,
    FormatError,
    IntegrityError,
    MissingObjectError,
    StoreError,
    UnreachableError,
    UnsafeCollectionError,
)
from cas_manifest.graph.closure import Closure, ManyRoots, find_closure, parents_first
from cas_manifest.graph.lookalikes import read_listed
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.nodes import NodeMap, parents_in
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import retained_by
from cas_manifest.operations.copy import require_same_ids
from cas_manifest.store.absences import ERASED, EVICTED
from cas_manifest.store.config import RULES
from cas_manifest.store.notes import read_notes
from cas_manifest.store.objects import Use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Files, Listing, Stored, grouped
from cas_manifest.store.tags.files import survey_tags
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.ids import IdSet
from cas_manifest.support.parallel import batched, map_by_size
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import SILENT, Meter, ProgressCallback
from cas_manifest.support.streams import Chunk
from cas_manifest.support.text import Report, TextTable
from cas_manifest.support.waiting import log

_IDS_PER_REHASH = 20_000
_DAMAGE = (MissingObjectError, IntegrityError, StoreError)


@public
@dataclass(frozen=True)
class VerifyReport(Report):
    """What verify found. `reasons` says why each `corrupt` or `archived` object failed."""

    checked: int
    missing: frozenset[str]
    corrupt: frozenset[str]
    omitted: frozenset[str] = frozenset()
    repaired: frozenset[str] = frozenset()
    reasons: Mapping[str, str] = field(default_factory=dict)
    bad_tags: Mapping[str, str] = field(default_factory=dict)
    """For each file of a tag or of the retention rules that cannot be read, why."""
    hurt: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Maps each damaged artifact's tag, or else its id, to one bad object that it reaches."""
    evicted: frozenset[str] = frozenset()
    erased: frozenset[str] = frozenset()
    archived: frozenset[str] = frozenset()
    """The objects that could not be checked, because they are in archive storage (Glacier)."""
    bad_notes: str | None = None
    """Why the store's notes cannot be read, if they cannot. Only a check of it all looks."""

    @property
    def ok(self) -> bool:
        return not (
            self.missing or self.corrupt or self.archived or self.bad_tags or self.bad_notes
        )

    def table(self) -> TextTable:
        states = {"missing": self.missing, "corrupt": self.corrupt, "repaired": self.repaired}
        states["archived"] = self.archived
        rows = [(state, oid) for state, ids in states.items() for oid in sorted(ids)]
        rows += [("bad tag", key) for key in sorted(self.bad_tags)]
        rows += [("bad notes", self.bad_notes)] if self.bad_notes else []
        return ("state", "objects"), [("checked", self.checked), *rows]


@public
def verify(
    fs: HashFS,
    *roots: Names,
    repair_from: HashFS | None = None,
    progress: ProgressCallback | None = None,
) -> VerifyReport:
    """Rehash every file that `roots` reach, or with no root every file in the store.

    With `repair_from`, what is missing or corrupt is restored from that store, as far as it has
    sound copies. The report is of the state afterwards.
    """
    store = as_store(fs)
    store.refresh()
    check = _Check(store, resolve_all(store, roots) if roots else None, progress)
    report = check.run()
    if not report.ok and store.refresh():
        report = check.run()
    repaired: set[str] = set()
    donor = None if repair_from is None else as_store(repair_from)
    # A restored manifest or a replaced one can bring more damage to light.
    while donor is not None and not report.ok:
        damaged = (report.missing | report.corrupt | report.archived) - repaired
        if not (restored := check.restore(damaged, donor)):
            break
        repaired |= restored
        report = check.run()
    try:
        read_notes(store, () if roots else None)
    except FormatError as error:
        report = replace(report, bad_notes=str(error))
    return replace(report, repaired=frozenset(repaired - report.missing - report.reasons.keys()))


@dataclass
class _Check:
    """Does the work of `verify`: rehashes a store's files, and restores damaged ones.

    When it runs again after a repair, it skips the files that already passed.
    """

    store: Store
    roots: Sequence[Resolved] | None
    progress: ProgressCallback | None
    _sound: defaultdict[tuple[str, bool], IdSet] = field(default_factory=lambda: defaultdict(IdSet))
    """The ids that have passed, by their files' extension and whether those are packed."""
    _bad_tags: dict[str, str] = field(default_factory=dict)

    def run(self) -> VerifyReport:
        closure, objects = self._closure(), self.store.objects
        nodes, listing = closure.nodes, closure.reader.listing
        # Only the objects that a root or a plain Ref reaches can have a closure.
        self._expanded = IdSet(root.id for root in closure.roots)
        self._expanded.update(ref for _, node in parents_in(nodes) for ref in node.refs)
        reasons = {oid: closure.reader.errors[oid] for oid in closure.of_kind("unreadable")}
        erasures = objects.absences.erased()
        if unfinished := [blob for blob in erasures if blob in listing and blob in nodes]:
            log.warning("Some of the erased blob %s is still stored. gc removes it.", unfinished[0])
        gone = set(closure.of_kind("missing"))
        # A copy never leaves out a tag's own target, so an absent one has been lost.
        tagged = (root.id for root in closure.roots if root.tag and root.id not in listing)
        gone.update(oid for oid in tagged if nodes[oid].kind not in (EVICTED, ERASED))
        listed = (file for oid in nodes if oid not in erasures for file in listing.get(oid, ()))
        errors = self._rehash(file for file in listed if file.id not in self._sound[_form(file)])
        vanished = {file for file in errors if isinstance(errors[file], MissingObjectError)}
        self._bad_files = [file for file in errors if file not in vanished]
        reasons.update((file.id, errors[file]) for file in self._bad_files)
        gone.update(file.id for file in vanished)
        removed = self._removed_meanwhile(gone | reasons.keys())
        gone -= removed
        reasons = {oid: reason for oid, reason in reasons.items() if oid not in removed}
        if gone and self.roots is None:
            gone = self._still_needed(closure, gone)
        omitted = frozenset(closure.of_kind("omitted")) - gone
        if unsearched := self.store.objects.unsearched():
            reasons, gone = dict.fromkeys(gone, unsearched) | reasons, set()
        archived = frozenset(oid for oid in reasons if isinstance(reasons[oid], ArchivedError))
        return VerifyReport(
            checked=sum(oid in listing for oid in nodes),
            missing=frozenset(gone),
            corrupt=frozenset(reasons) - archived,
            omitted=omitted,
            reasons={oid: str(error) for oid, error in reasons.items()},
            bad_tags=self._bad_tags,
            hurt=hurt_by(closure, gone | reasons.keys()) if gone or reasons else {},
            evicted=frozenset(closure.of_kind(EVICTED)),
            erased=frozenset(closure.of_kind(ERASED).union(unfinished)),
            archived=archived,
        )

    def _rehash(self, files: Iterable[Stored]) -> dict[Stored, CasError]:
        due = grouped(files, Listing())
        meter = Meter(
            self.progress, "Hashing", sum(f.size for oid in due for f in due[oid]), "bytes"
        )
        errors: dict[Stored, CasError] = {}
        for ids in batched(self.store.objects.in_reading_order(due), _IDS_PER_REHASH):
            batch = [file for oid in ids for file in due[oid]]
            errors |= rehash(self.store, batch, meter, _DAMAGE)
            for file in batch:
                if file not in errors:
                    self._sound[_form(file)].add(file.id)
        return errors

    def _removed_meanwhile(self, ids: set[str]) -> set[str]:
        """Return the `ids` that another process erased or evicted while this check ran."""
        objects = self.store.objects
        recorded = objects.absences.read() if ids else {}
        evicted = {blob for blob in ids & recorded.keys() if recorded[blob].reason == EVICTED}
        erased = {blob for blob in ids & recorded.keys() if recorded[blob].reason == ERASED}
        return erased | (evicted - objects.find(evicted).keys())

    def _closure(self) -> Closure:
        meter = Meter(self.progress, "Reading")
        if self.roots is not None:
            return find_closure(Reader(self.store, meter=meter), self.roots, list_files=True)
        targets, self._bad_tags = self._named()
        tags = [Resolved(target, name) for name, target in targets.items()]
        listing = self.store.objects.listing()
        reader = Reader(self.store, listing=listing, remember=True, meter=meter)
        # A packed blob that nothing refers to is no root: it is waste, which may outlast a gc.
        files = IdSet(
            oid for oid in listing for file in listing[oid] if not file.as_a_file().packed
        )
        # Nor is a user's file that looks like a manifest: its "Refs" were never edges.
        nodes, _ = read_listed(reader, files)
        opaque = IdSet(
            blob for _, node in parents_in(nodes) for blob in node.blobs if blob in files
        )
        return find_closure(reader, ManyRoots(tags, files - opaque))

    def _named(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return ({name: id} for the tags and retained versions, {unreadable file: why})."""
        targets, errors = survey_tags(self.store)
        try:
            versions = retained_by(self.store)
        except FormatError as error:
            versions, errors[RULES] = [], error
        targets |= {version.name: version.id for version in versions if version.must_be_present}
        return targets, {key: str(error) for key, error in errors.items()}

    def _still_needed(self, closure: Closure, gone: set[str]) -> set[str]:
        """Return the missing ids in `gone` that a tag or manifest still refers to."""
        nodes, find = closure.nodes, self.store.objects.find
        referrers = [oid for oid, node in parents_in(nodes) if not gone.isdisjoint(node.children)]
        needed = set(self._named()[0].values())
        for parent in find(referrers):
            needed.update(gone.intersection(nodes[parent].children))
        needed &= gone
        return needed - find(needed).keys()  # One may have been deleted and then written again.

    def restore(self, damaged: Set[str], donor: Store) -> set[str]:
        """Write sound copies of `damaged` objects from `donor`, and return the ids restored.

        Absent objects under a damaged manifest are restored too, and before it, as in any other
        write. A replacement keeps the corrupt file's extension, and is packed if that was.
        """
        store = self.store
        require_same_ids(donor, store)
        donor.refresh()
        reader = Reader(donor, meter=Meter(self.progress, "Reading"))
        roots = list(map(Resolved, damaged & self._expanded))
        nodes = NodeMap(reader.locate(damaged - self._expanded))
        nodes.update(find_closure(reader, roots).nodes)
        bad: Files = grouped(self._bad_files, {})

        def read(forms: Sequence[Stored], use: Use) -> None:
            def restore_one(at: int) -> None:
                meter.add(1)
                for offered in donated[forms[at].id]:
                    with suppress(IntegrityError, MissingObjectError):
                        use(at, donor.objects.chunks(offered))
                        restored.add(offered.id)
                        return

            workers = max(store.objects.workers, donor.objects.workers)
            map_by_size(restore_one, range(len(forms)), lambda at: forms[at].size, workers)

        restored: set[str] = set()
        with store.transaction(sync=True) as tx:
            wanted = tx.missing(nodes).union(damaged) - donor.erasures().keys()
            donated = donor.objects.find(wanted, every=True)
            total = sum(len(bad.get(oid, files)) for oid, files in donated.items())
            meter = Meter(self.progress, "Repairing", total)
            for layer in reversed(parents_first(nodes)):
                offers = [donated[object_id] for object_id in layer if object_id in donated]
                forms = [
                    form._replace(size=size)
                    for files in offers
                    for size in [_sound_size(donor, files)]
                    for form in bad.get(files[0].id, files)
                ]
                tx.put_objects(forms, read, replace=True)
        return restored


def rehash(
    store: Store,
    files: Sequence[Stored],
    meter: Meter = SILENT,
    tolerated: tuple[type[CasError], ...] = (),
) -> dict[Stored, CasError]:
    """Reread and hash `files`, bypassing caches. Return {file: error} for those that fail.

    An error whose type is not in `tolerated` is raised instead.
    """

    def read(index: int, chunks: Iterator[Chunk]) -> None:
        try:
            for chunk in chunks:
                meter.add(len(chunk))
        except UnreachableError:
            raise
        except tolerated as error:
            errors[files[index]] = error.with_traceback(None)

    errors: dict[Stored, CasError] = {}
    store.objects.read_each(files, read, strict=True)
    return errors


def _sound_size(donor: Store, files: tuple[Stored, ...]) -> int:
    """Return an object's true size in `donor`, ignoring any damaged copy among its `files`."""
    object_id = files[0].id
    if len({stored.size for stored in files}) > 1:
        files = donor.objects.sound({object_id: files}).get(object_id, files)
    return files[0].size


def _form(stored: Stored) -> tuple[str, bool]:
    """Return what tells the stored copies of one object apart, whatever their size or mtime."""
    return stored.extension, stored.packed


def hurt_by(closure: Closure, damaged: set[str]) -> dict[str, str]:
    """Return {root: one `damaged` id that it reaches} for the roots that reach any.

    A root is named by its tag. An untagged one is named by its id, unless another object refers to
    it, in which case it is left out.
    """
    reaches, inner = {oid: oid for oid in damaged}, IdSet()
    for layer in reversed(parents_first(closure.nodes)):
        for oid in layer:
            node = closure.nodes[oid]
            inner.update(node.children)
            below = [reaches[ref] for ref in node.refs if ref in reaches]
            if below := below + [blob for blob in node.blobs if blob in damaged]:
                reaches.setdefault(oid, min(below))
    inner.update(root.id for root in closure.roots if root.tag)
    roots = (root for root in closure.roots if root.tag or root.id not in inner)
    return {root.tag or root.id: reaches[root.id] for root in roots if root.id in reaches}


def verify_kept(
    store: Store, garbage: Collection[str], progress: ProgressCallback | None = None
) -> None:
    """Rehash the store before a gc, and raise if any object outside `garbage` is damaged."""
    report = verify(store, progress=progress)
    if damaged := (report.corrupt | report.archived).difference(garbage):
        raise UnsafeCollectionError(f"gc deleted nothing. {report.reasons[min(damaged)]}")
