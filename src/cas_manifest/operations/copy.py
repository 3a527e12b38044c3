"""Copying artifacts, with all that they depend on, from one store to another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from cas_manifest.errors import FormatError, InvalidInputError, MissingObjectError, StoreError
from cas_manifest.graph.names import Names, Resolved, flattened, resolve_all
from cas_manifest.operations.copy_plan import CopyPlan, plan_copy
from cas_manifest.operations.spool import Spool
from cas_manifest.operations.tag import TagMove
from cas_manifest.store.absences import ERASED
from cas_manifest.store.notes import NOTES, copy_notes
from cas_manifest.store.objects import Use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.tags.history import HISTORY
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.ids import frozen
from cas_manifest.support.parallel import batched_by_size
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import Chunk
from cas_manifest.support.text import Report, TextTable, counted, format_bytes
from cas_manifest.support.waiting import log

_FILES_PER_BATCH = 500
_FILES_PER_PACKED_BATCH = 20_000  # Larger, because each batch makes at least one pack.
_BYTES_PER_BATCH = 256 * 1024 * 1024


@public
@dataclass(frozen=True)
class CopyReport(Report):
    """What a copy moved, or in a dry run would move."""

    copied: Set[str]
    """Like `present`, a frozenset, or for very many ids a compact set that equals one."""
    present: Set[str]
    bytes: int
    omitted: frozenset[str] = frozenset()
    tags: Mapping[str, str] = field(default_factory=dict)
    dry_run: bool = False
    replaced: Mapping[str, str] = field(default_factory=dict)
    """The earlier value of each tag that the copy moved at the destination."""
    missing: frozenset[str] = frozenset()
    """Blobs that the destination once had and has lost, but that this copy leaves out."""
    stored_bytes: int | None = field(default=None, compare=False)
    """The bytes written at the destination. None in a dry run to a packed store."""
    erased: frozenset[str] = frozenset()
    """Blobs that were left out because either store has erased them."""
    failed: Mapping[str, str] = field(default_factory=dict)
    """For each tag that `mirror` could not set, why."""
    notes: int = 0
    """How many notes the destination gained, or had erased."""
    rules: tuple[str, ...] = ()
    """The source's retention rules, which `mirror` also stores at the destination."""

    def table(self) -> TextTable:
        return ("", "objects", "size"), [
            ("to copy" if self.dry_run else "copied", len(self.copied), format_bytes(self.bytes)),
            ("already there", len(self.present), ""),
            ("left out", len(self.omitted | self.erased), ""),
            *((f"not set: {name}", "", "") for name in self.failed),
        ]


@public
def copy_closure(
    source: HashFS,
    destination: HashFS,
    *roots: Names,
    dry_run: bool = False,
    force: bool = False,
    without: Iterable[str] = (),
    restore_erased: bool = False,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> CopyReport:
    """Copy what `roots` reach and `destination` lacks, children first. Run it again to resume.

    A root given as a tag sets that tag at the destination, last. Overwriting a change to the tag
    that the source has not seen needs `force`. `without` lists manifest field names: blobs
    that are reached only through them are left out, and recorded as omitted. What was erased at
    the destination is left out too, unless `restore_erased`. With an `executor`, its workers move
    the objects in batches.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    resolved = resolve_all(origin, roots)
    if not resolved:
        raise InvalidInputError("Name at least one artifact to copy.")
    moves = [TagMove(origin, target, root, force) for root in resolved if root.tag]
    # One listing of `.cas/` saves looking for notes, and for the older events of each tag.
    there = origin.objects.metadata_among(HISTORY, NOTES)
    for move in moves:
        if HISTORY not in there:
            move.history = tuple(move.root.history)
        move.check()
    fields: list[str] = flattened([without])
    copier = Copier(origin, target, dry_run, force, fields, restore_erased, executor, progress)
    copier = copier._replace(may_find_notes=NOTES in there)
    return with_tags(copier.copy(resolved, moves, TagMove.make), moves)


class Copier(NamedTuple):
    """The two stores and the options of a copy, which `copy_closure` describes."""

    origin: Store
    target: Store
    dry_run: bool = False
    force: bool = False
    without: Sequence[str] = ()
    restore_erased: bool = False
    executor: Executor | None = None
    progress: ProgressCallback | None = None
    checks_fields: bool = True
    """Whether `without` was typed by a user, and so may hold a typo."""
    may_find_notes: bool = True
    """False if a listing has shown that `origin` has no notes."""

    def copy(
        self, roots: Sequence[Resolved], moves: Sequence[TagMove], make: Callable[[TagMove], None]
    ) -> CopyReport:
        """Copy the closure of `roots`. Then set the tags, by calling `make` on each of `moves`."""
        origin, target, executor = self.origin, self.target, self.executor

        def read(files: Sequence[Stored], use: Use) -> None:
            def prefer_spooled(at: int, chunks: Iterator[Chunk]) -> None:
                data = spool.take(files[at])
                use(at, chunks if data is None else iter([data]))

            origin.objects.read_each(files, prefer_spooled, target.objects.workers)

        with closing(Spool(origin.layout)) as spool:
            plan, to_restore = self._plan(roots, spool)
            if self.dry_run:
                find = partial(target.objects.find, every=True, online=True)
                plan.compare(lambda ids: target.objects.complete(find(ids)))
                return replace(self._settle(plan), notes=self._copy_notes(plan))
            with target.transaction(sync=True, tags=[move.name for move in moves]) as tx:
                if to_restore:
                    tx.undo_erasure(to_restore, origin.location)
                plan.compare(tx.adopt)
                report = self._settle(plan)
                meter, sent = Meter(self.progress, "Copying", report.bytes, "bytes"), 0
                for files in plan.children_first(whole_layers=executor is not None):
                    if executor is None:
                        sent += tx.put_objects(files, read, origin=origin, meter=meter)
                        continue
                    with tx.delegating(files):
                        sent += self._delegate(executor, plan, files, meter)
                spool.close()  # Otherwise the sync would write its temporary file to disk.
                # Notes go before tags, or a tagged model could be seen without its restrictions.
                report = replace(report, notes=self._copy_notes(plan))
                for move in moves:
                    make(move)
        return replace(report, stored_bytes=sent)

    def _copy_notes(self, plan: CopyPlan) -> int:
        if not self.may_find_notes:
            return 0
        return copy_notes(self.origin, self.target, plan.closure.nodes.keys(), dry_run=self.dry_run)

    def _delegate(self, pool: Executor, plan: CopyPlan, files: list[Stored], meter: Meter) -> int:
        """Have `pool`'s workers copy `files` in batches. Wait, and return the bytes written."""
        origin, target, nodes = self.origin, self.target, plan.closure.nodes
        most = _FILES_PER_PACKED_BATCH if target.packed else _FILES_PER_BATCH
        futures, sent, samples = [], 0, set()
        try:
            for batch in batched_by_size(files, lambda file: file.size, most, _BYTES_PER_BATCH):
                children = {child for stored in batch for child in nodes[stored.id].children}
                future = pool.submit(_Batch(origin, target, batch, children - plan.lost))
                futures.append((future, sum(stored.size for stored in batch)))
                samples.add(batch[0].id)
            for future, size in futures:
                sent += future.result()
                meter.add(size)
        except BaseException:
            for future, _ in futures:
                future.cancel()
            raise
        # A worker finds the store by its own environment, and so may have written to another one.
        if samples - target.objects.find(samples).keys():
            raise StoreError(
                f"What the workers wrote is not in {target.location}. Give them the same "
                "AWS_ENDPOINT_URL or Azure account as this process, or the same file system."
            )
        return sent

    def _plan(self, roots: Sequence[Resolved], spool: Spool) -> tuple[CopyPlan, set[str]]:
        """Return (the copy plan, the blobs erased at the destination that are to be restored)."""
        origin, target = self.origin, self.target
        is_spooled = origin.objects.remote and not self.dry_run and self.executor is None
        walk = partial(plan_copy, origin, roots, self.without, spool if is_spooled else None)
        try:
            plan = walk(self.progress, self.checks_fields)
        except MissingObjectError:
            if origin.packed or not origin.refresh():
                raise
            # `casm pack` has moved the blobs meanwhile.
            plan = walk(self.progress, self.checks_fields)
        plan.packed = target.packed
        erased = target.objects.absences.erased()
        refused = {blob for blob in erased if blob in plan.closure.nodes} - plan.left_out.keys()
        if self.restore_erased:
            return plan, refused
        if named := refused.intersection(root.id for root in roots):
            raise erased[min(named)].error(min(named), target.location)
        plan.left_out.update((blob, erased[blob]) for blob in refused)
        return plan, set()

    def _settle(self, plan: CopyPlan) -> CopyReport:
        """Record at the destination which blobs the copy leaves out, and return the report.

        A dry run records nothing.
        """
        target, left_out = self.target, plan.left_out
        recorded = target.objects.absences.read() if left_out else {}
        if unrecorded := left_out.keys() - recorded.keys():
            plan.lost = plan.find_losses(target, unrecorded, self.force, self.progress)
        if lost := plan.lost:
            log.warning(
                "%s has lost %s that this copy leaves out, such as %s. That is still a loss: "
                "`casm verify --repair-from LOCATION` restores it.",
                *(target.location, counted(len(lost), "blob"), min(lost)),
            )
        if surviving := set(plan.erased_at_source) - recorded.keys():
            log.warning(
                "%s still has %s that the source has erased, such as %s. A copy deletes nothing: "
                "run `casm erase` there too.",
                *(target.location, counted(len(surviving), "blob"), min(surviving)),
            )
        erased = {blob for blob in left_out.keys() - unrecorded if recorded[blob].reason == ERASED}
        arriving = {blob for blob in left_out if left_out[blob].reason == ERASED} - erased - lost
        if not self.dry_run:
            if arriving:
                target.allow_erasures()
            to_record = (unrecorded - lost) | arriving
            target.objects.absences.add({blob: left_out[blob] for blob in to_record})
        elif arriving and target.format == 1:
            log.warning(
                "This copy brings an erasure, which raises %s to format 2.", target.location
            )
        size = plan.lacking_bytes
        return CopyReport(
            copied=frozen(plan.lacking),
            present=frozen(plan.present),
            bytes=size,
            stored_bytes=None if target.packed else size,
            omitted=frozenset(left_out.keys() - lost - erased - arriving),
            erased=frozenset(erased | arriving),
            missing=frozenset(lost),
            dry_run=self.dry_run,
        )


class _Batch:
    """A task that copies one batch. It is a class so that Dask does not scan its arguments."""

    def __init__(self, origin: Store, target: Store, files: list[Stored], children: set[str]):
        self._job = (origin, target, files, children)

    def __call__(self) -> int:
        origin, target, files, children = self._job
        # A worker can outlive the caller, so it needs its own transaction to be safe from gc.
        with target.transaction(sync=True) as tx:
            tx.protect({*children, *(stored.id for stored in files)})
            tx.require(children)
            read = partial(origin.objects.read_each, workers=target.objects.workers)
            return tx.put_objects(files, read, origin=origin)


def with_tags(report: CopyReport, moves: Sequence[TagMove]) -> CopyReport:
    """Add to a report the tags that were set, and the values that they replaced."""
    tags = {move.name: move.root.id for move in moves}
    before = {move.name: move.before for move in moves}
    replaced = {name: old for name, old in before.items() if old and old != tags[name]}
    return replace(report, tags=tags, replaced=replaced)


def refused_by(target: Store, restore_erased: bool) -> Set[str]:
    """Return the blobs that a copy must not name as roots, because `target` has erased them."""
    return set() if restore_erased else target.objects.absences.erased().keys()


def require_same_ids(one: Store, other: Store) -> None:
    if not one.layout.same_ids_as(other.layout):
        raise FormatError(
            f"{one.location} hashes with {one.algorithm} and {other.location} with "
            f"{other.algorithm}, so the Refs of one mean nothing in the other."
        )
