"""Copying artifacts, with all that they depend on, from one store to another."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from cas_manifest.errors import FormatError, InvalidInputError, TagConflictError
from cas_manifest.graph.closure import Closure, find_closure, parents_first, reachable
from cas_manifest.graph.reader import Reader
from cas_manifest.hashfs_types import HashFS
from cas_manifest.manifest import Manifest, find_links
from cas_manifest.operations.transfer import transfer, transfer_on
from cas_manifest.parallel import batched
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.reports import Report, Table
from cas_manifest.stores.base import Store
from cas_manifest.stores.local import as_store
from cas_manifest.stores.names import Names, Resolved, resolve_all
from cas_manifest.stores.objects import Files, holds
from cas_manifest.stores.omitted import Omissions
from cas_manifest.stores.tag_files import read_tag
from cas_manifest.stores.tags import Tags
from cas_manifest.stores.waiting import log
from cas_manifest.text import format_bytes

if TYPE_CHECKING:
    from concurrent.futures import Executor

_BYTES_TO_KEEP = 32 * 1024 * 1024
_IDS_PER_SLICE = 50_000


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
    cargo = _Cargo(origin, resolved, without, progress)

    if dry_run:
        cargo.compare(partial(target.objects.find, every=True))
        return cargo.report(tags, dry_run)
    with target.writing() as writer:
        cargo.compare(partial(writer.claim, every=True))
        report = cargo.report(tags, dry_run)
        omissions = Omissions(target.backend)
        omissions.add(cargo.left_at)
        meter = Meter(progress, "Copying", report.bytes, "bytes")
        for layer in reversed(parents_first(cargo.closure.nodes)) if report.copied else ():
            if files := [stored for each in layer for stored in cargo.lacking.get(each, ())]:
                writer.confirm()
                if executor is None:
                    transfer(origin, target, files, cargo.bytes_read, meter)
                else:
                    transfer_on(executor, origin, target, files, cargo.closure.nodes, meter)
                writer.wrote(stored.id for stored in files)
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


class _Cargo:
    """The closure at the source: which files to take, and which blobs to leave where."""

    def __init__(
        self,
        origin: Store,
        roots: Sequence[Resolved],
        without: Iterable[str],
        progress: ProgressCallback | None,
    ) -> None:
        self._origin = origin
        self._without = {without} if isinstance(without, str) else set(without)
        self._thinned: dict[str, tuple[str, ...]] = {}
        self._fields: set[str] = set()
        self._room = _BYTES_TO_KEEP
        self._present: list[str] = []
        self.lacking: Files = {}
        self.bytes_read: dict[str, bytes] = {}

        reader = Reader(origin, visit=self._visit, meter=Meter(progress, "Reading"))
        self.closure = find_closure(reader, roots, list_files=True)
        self._files = reader.listing
        self.closure.require_readable()
        for root in roots:
            if root.id not in self._files:
                raise reader.omissions.absence(root.id)
        self._check_field_names()
        self.left_at = dict.fromkeys(self._unwanted(self.closure), origin.location)
        for each in self.closure.of_kind("omitted"):
            self.left_at[each] = reader.omissions.origins[each]

    def _visit(self, object_id: str, data: bytes, manifest: Manifest | None) -> None:
        if self._room >= len(data):
            self._room -= len(data) + 200  # what a dict entry and a bytes object cost
            self.bytes_read[object_id] = data
        if not (manifest and self._without):
            return
        self._fields.update(manifest.value)
        if not self._without.isdisjoint(manifest.value):
            kept = {key: item for key, item in manifest.value.items() if key not in self._without}
            links = find_links(kept, self._origin.layout.digest_length)
            self._thinned[object_id] = tuple(link.id for link in links)

    def _check_field_names(self) -> None:
        """A misspelt field would ship the very data that was to stay behind."""
        for name in sorted(self._without - self._fields):
            problem = f"No manifest that is to be copied has a field {name!r}"
            if meant := difflib.get_close_matches(
                name.lower(), self._fields - self._without, 1, 0.8
            ):
                raise InvalidInputError(
                    f"{problem}. Did you mean {meant[0]!r}? Nothing was copied."
                )
            log.warning("%s, so it leaves nothing out.", problem)

    def _unwanted(self, closure: Closure) -> list[str]:
        if not self._thinned:
            return []
        nodes = closure.nodes | {
            each: closure.nodes[each]._replace(refs=children, blobs=())
            for each, children in self._thinned.items()
        }
        wanted = reachable(nodes, (root.id for root in closure.roots))
        return [each for each in closure.of_kind("blob") if each not in wanted]

    def compare(self, find: Callable[[list[str]], Files]) -> None:
        """Learn from `find` what the destination has, a slice at a time to bound the memory."""
        for batch in batched(sorted(self.closure.nodes), _IDS_PER_SLICE):
            found = find(batch)
            for each in batch:
                files = () if each in self.left_at else self._files.pop(each)
                if lacking := tuple(stored for stored in files if not holds(found, stored)):
                    self.lacking[each] = files if lacking == files else lacking
                elif each in found:
                    self._present.append(each)
                    self.left_at.pop(each, None)

    def report(self, tags: Mapping[str, str], dry_run: bool) -> CopyReport:
        return CopyReport(
            copied=frozenset(self.lacking),
            present=frozenset(self._present),
            bytes=sum(stored.size for files in self.lacking.values() for stored in files),
            omitted=frozenset(self.left_at),
            tags=tags,
            dry_run=dry_run,
        )
