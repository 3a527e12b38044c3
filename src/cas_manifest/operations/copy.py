"""Copying artifacts, with all that they depend on, from one store to another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from cas_manifest.errors import FormatError, InvalidInputError, MissingObjectError, TagConflictError
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.operations.cargo import Cargo, find_cargo
from cas_manifest.operations.losses import find_losses
from cas_manifest.operations.spool import Spool
from cas_manifest.operations.transfer import transfer_on
from cas_manifest.stores.base import Store
from cas_manifest.stores.batches import write_from
from cas_manifest.stores.opening import as_store
from cas_manifest.stores.tags.files import TagEvent, TagFile, change_tag, read_tag
from cas_manifest.stores.tags.merging import events_to_add
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.reports import Report, Table
from cas_manifest.support.text import counted, format_bytes
from cas_manifest.support.waiting import log

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class CopyReport(Report):
    """What a copy moved, or in a dry run would move."""

    copied: frozenset[str]
    present: frozenset[str]
    bytes: int
    omitted: frozenset[str] = frozenset()
    tags: Mapping[str, str] = field(default_factory=dict)
    dry_run: bool = False
    replaced: Mapping[str, str] = field(default_factory=dict)
    """The value that each tag had at the destination, where that was another."""
    missing: frozenset[str] = frozenset()
    """Blobs that were to be left out, but that the destination has lost. They stay missing."""
    stored_bytes: int | None = field(default=None, compare=False)
    """What `bytes` came to at the destination. A dry run cannot tell that of a packed store."""

    def table(self) -> Table:
        return ("", "objects", "size"), [
            ("to copy" if self.dry_run else "copied", len(self.copied), format_bytes(self.bytes)),
            ("already there", len(self.present), ""),
            ("left out", len(self.omitted), ""),
        ]


def copy_closure(
    source: HashFS,
    destination: HashFS,
    *roots: Names,
    dry_run: bool = False,
    force: bool = False,
    without: Iterable[str] = (),
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> CopyReport:
    """Copy what `roots` reach and `destination` lacks, children first. Run it again to resume.

    A root given as a tag sets that tag at the destination, last. If someone has changed the tag
    there in a way that the source has not seen, that takes `force`. `without` names fields: blobs
    that are reached only through them are left out, and recorded as omitted. With an `executor`,
    its workers move the objects in batches.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    resolved = resolve_all(origin, roots)
    if not resolved:
        raise InvalidInputError("Name at least one artifact to copy.")
    moves = {root.tag: _TagMove(origin, target, root, force) for root in resolved if root.tag}
    before = {name: move.check(name) for name, move in moves.items()}
    with closing(Spool(origin.layout)) as spool:
        worth_keeping = origin.objects.remote and not dry_run and executor is None
        fields = [without] if isinstance(without, str) else list(without)
        look = partial(find_cargo, origin, resolved, fields, spool if worth_keeping else None)
        try:
            cargo = look(progress)
        except MissingObjectError:
            if origin.packed or not origin.refresh():
                raise
            cargo = look(progress)
        complete = target.objects.complete
        cargo.choose_forms(packed=target.packed)
        if dry_run:
            cargo.compare(lambda ids: complete(target.objects.find(ids, every=True)))
            return _with_tags(_plan(cargo, target, force, progress, dry_run=True), moves, before)
        with target.writing(sync=True) as writer:
            cargo.compare(lambda ids: complete(writer.claim(ids, every=True)))
            report = _plan(cargo, target, force, progress, dry_run=False)
            writer.wrote(report.present)
            meter = Meter(progress, "Copying", report.bytes, "bytes")
            sent = 0
            for files in cargo.children_first():
                writer.confirm()
                if executor is None:
                    sent += write_from(origin, target, files, meter, spool.take)
                else:
                    nodes = cargo.closure.nodes
                    sent += transfer_on(
                        executor, origin, target, files, nodes, report.missing, meter
                    )
                    writer.wrote(stored.id for stored in files)
            spool.close()  # before the sync, which would write its temporary file to disk
            for name, move in moves.items():
                before[name] = change_tag(target, name, move.root.id, move.decide)
    return _with_tags(replace(report, stored_bytes=sent), moves, before)


def _plan(
    cargo: Cargo, target: Store, force: bool, progress: ProgressCallback | None, *, dry_run: bool
) -> CopyReport:
    """Settle what is left out, and unless this is a dry run put that on record."""
    absences = target.objects.absences
    unrecorded = cargo.left_out.keys() - (absences.read() if cargo.left_out else ())
    lost = find_losses(target, cargo, unrecorded, force, progress) if unrecorded else set()
    if lost:
        log.warning(
            "%s has lost %s that this copy leaves out, such as %s. That is still a loss: "
            "`casm verify --repair-from LOCATION` restores it.",
            *(target.location, counted(len(lost), "blob"), min(lost)),
        )
    if not dry_run:
        absences.add({each: cargo.left_out[each] for each in unrecorded - lost})
    size = sum(stored.size for files in cargo.lacking.values() for stored in files)
    return CopyReport(
        copied=frozenset(cargo.lacking),
        present=frozenset(cargo.present),
        bytes=size,
        stored_bytes=None if target.packed else size,
        omitted=frozenset(cargo.left_out.keys() - lost),
        missing=frozenset(lost),
        dry_run=dry_run,
    )


def _with_tags(
    report: CopyReport, moves: Mapping[str, _TagMove], before: Mapping[str, str | None]
) -> CopyReport:
    tags = {name: move.root.id for name, move in moves.items()}
    replaced = {name: old for name, old in before.items() if old and old != tags[name]}
    return replace(report, tags=tags, replaced=replaced)


def require_same_ids(one: Store, other: Store) -> None:
    if not one.layout.same_ids_as(other.layout):
        raise FormatError(
            f"{one.location} hashes with {one.algorithm} and {other.location} with "
            f"{other.algorithm}, so the Refs of one mean nothing in the other."
        )


@dataclass(frozen=True)
class _TagMove:
    origin: Store
    target: Store
    root: Resolved
    force: bool

    def check(self, name: str) -> str | None:
        """Refuse a conflict before anything is copied. Gives the value at the destination."""
        file = read_tag(self.target, name)
        self.decide(file)
        return file.id

    def decide(self, file: TagFile) -> list[TagEvent]:
        events = events_to_add(file.events, self.root.history, force=self.force)
        if events is None:
            last = file.events[-1]
            raise TagConflictError(
                f"The tag {file.name!r} in {self.target.location} was "
                f"{f'set to {last.id}' if last.id else 'deleted'} by {last.by} at "
                f"{last.time.isoformat(timespec='seconds')}, and the tag in {self.origin.location} "
                "does not follow from that. It was left as it is. Use force to replace it."
            )
        return events
