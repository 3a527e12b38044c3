"""Copying artifacts, with all that they depend on, from one store to another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from cas_manifest.errors import FormatError, InvalidInputError, TagConflictError
from cas_manifest.hashfs_types import HashFS
from cas_manifest.operations.cargo import Cargo
from cas_manifest.operations.spool import Spool
from cas_manifest.operations.transfer import transfer, transfer_on
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.reports import Report, Table
from cas_manifest.stores.base import Store
from cas_manifest.stores.local import as_store
from cas_manifest.stores.names import Names, resolve_all
from cas_manifest.stores.omitted import Omissions
from cas_manifest.stores.tag_files import read_tag
from cas_manifest.stores.tags import Tags
from cas_manifest.text import format_bytes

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

    A root given as a tag sets that tag at the destination, last. If the tag there holds a value
    that the source's tag never had, that takes `force`. `without` names top-level fields: blobs
    that are reached only through them are left out, and recorded as omitted. With an `executor`,
    its workers move the objects in batches.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    resolved = resolve_all(origin, roots)
    if not resolved:
        raise InvalidInputError("Name at least one artifact to copy.")
    tags = {root.tag: root.id for root in resolved if root.tag}
    expected = {} if force else {name: _replaceable(origin, target, name) for name in tags}
    with closing(Spool(origin.layout)) as spool:
        worth_keeping = origin.backend.remote and not dry_run and executor is None
        cargo = Cargo(origin, resolved, without, spool if worth_keeping else None, progress)
        if dry_run:
            cargo.compare(partial(target.objects.find, every=True))
            return _report(cargo, tags, dry_run)
        with target.writing() as writer:
            cargo.compare(partial(writer.claim, every=True))
            report = _report(cargo, tags, dry_run)
            omissions = Omissions(target.backend)
            omissions.add(cargo.left_at)
            meter = Meter(progress, "Copying", report.bytes, "bytes")
            for files in cargo.children_first():
                writer.confirm()
                if executor is None:
                    transfer(origin, target, files, spool, meter)
                else:
                    transfer_on(executor, origin, target, files, cargo.closure.nodes, meter)
                writer.wrote(stored.id for stored in files)
            spool.close()  # or the sync would write it out
            if not tags or omissions.origins:
                target.backend.sync()  # setting a tag syncs too
            if omissions.origins:
                omissions.remove(report.copied | report.present)
            for name, root in tags.items():
                if force:
                    Tags(target)[name] = root
                else:
                    _set_tag(target, name, expected[name], root)
    return report


def _report(cargo: Cargo, tags: Mapping[str, str], dry_run: bool) -> CopyReport:
    return CopyReport(
        copied=frozenset(cargo.lacking),
        present=frozenset(cargo.present),
        bytes=sum(stored.size for files in cargo.lacking.values() for stored in files),
        omitted=frozenset(cargo.left_at),
        tags=tags,
        dry_run=dry_run,
    )


def require_same_ids(one: Store, other: Store) -> None:
    if not one.layout.same_ids_as(other.layout):
        raise FormatError(
            f"{one.location} hashes with {one.algorithm} and {other.location} with "
            f"{other.algorithm}, so the Refs of one mean nothing in the other."
        )


def _replaceable(origin: Store, target: Store, name: str) -> str | None:
    """The tag's value at the destination, if replacing it loses nothing."""
    current = read_tag(target, name).id
    if current and all(event.id != current for event in read_tag(origin, name).events):
        raise TagConflictError(
            f"The tag {name!r} is {current} in {target.location}, a value that it never had in "
            f"{origin.location}. Nothing was copied. Use force to replace it."
        )
    return current


def _set_tag(target: Store, name: str, expected: str | None, root: str) -> None:
    try:
        Tags(target).compare_and_set(name, expected, root)
    except TagConflictError:
        if read_tag(target, name).id != root:  # the same copy, run twice at once, is no conflict
            raise
