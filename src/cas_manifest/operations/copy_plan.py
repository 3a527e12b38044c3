"""Working out what a copy has to move."""

import difflib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from cas_manifest.errors import IntegrityError, InvalidInputError
from cas_manifest.format.manifest import Manifest, find_links
from cas_manifest.format.runs import RUN_INPUTS, RUN_SOURCE
from cas_manifest.format.shapes import holds_cells, shape_of
from cas_manifest.graph.closure import (
    Closure,
    breadth_first,
    built_in_blobs,
    find_closure,
    parents_first,
)
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.spool import Spool
from cas_manifest.store.absences import ERASED, OMITTED, REASONS, Absence
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Files, Listing, Stored, holds
from cas_manifest.store.tags.files import survey_tags
from cas_manifest.support.ids import IdSet, in_id_order
from cas_manifest.support.parallel import batched
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import counted
from cas_manifest.support.waiting import log

_IDS_PER_SLICE = 25_000


@dataclass
class CopyPlan:
    """The objects of a copy, split into those to send, already present, and to leave out."""

    closure: Closure
    left_out: dict[str, Absence]
    packed: bool = False
    """Whether the destination is a packed store."""
    present: IdSet = field(default_factory=IdSet)
    lacking: Listing = field(default_factory=Listing)
    lacking_bytes: int = 0
    erased_at_source: list[str] = field(default_factory=list)
    """The blobs that the source has erased and that the destination still has."""
    lost: Set[str] = frozenset()
    """Blobs that the destination once had and has lost, but that this copy leaves out."""

    @cached_property
    def _extensions(self) -> Mapping[str, str]:
        return built_in_blobs(self.closure.nodes, (root.id for root in self.closure.roots))

    def _wanted(self, object_id: str) -> tuple[Stored, ...]:
        """Return the files that the destination needs for an object, packed or not."""
        files = self.closure.reader.listing[object_id]
        first = files[0]
        if first.packed == self.packed and (len(files) == 1 or not self.packed):
            return files
        if self.closure.nodes[object_id].kind == "manifest" or object_id not in self._extensions:
            return files
        if first.packed:
            return (first._replace(extension=self._extensions[object_id]),)
        return (first._replace(packed=True),)

    def compare(self, find: Callable[[list[str]], Files]) -> None:
        """Fill `present` and `lacking`, by asking `find` which ids the destination has."""
        for batch in batched(in_id_order(self.closure.nodes), _IDS_PER_SLICE):
            found = find(batch)
            for oid in batch:
                files = () if oid in self.left_out else self._wanted(oid)
                if lacking := tuple(stored for stored in files if not holds(found, stored)):
                    self.lacking[oid] = files if lacking == files else lacking
                    self.lacking_bytes += sum(stored.size for stored in lacking)
                elif oid in found:
                    self.present.add(oid)
                    if (absence := self.left_out.pop(oid, None)) and absence.reason == ERASED:
                        self.erased_at_source.append(oid)
        self.closure.reader.listing = Listing()  # This frees memory for the writing.

    def children_first(self, *, whole_layers: bool = False) -> Iterator[list[Stored]]:
        """The files to copy, in batches that refer only to earlier batches."""
        for layer in reversed(parents_first(self.closure.nodes)) if self.lacking else ():
            files = (stored for oid in layer for stored in self.lacking.get(oid, ()))
            yield from batched(files, sys.maxsize if whole_layers else _IDS_PER_SLICE)

    def find_losses(
        self, target: Store, unrecorded: Set[str], force: bool, progress: ProgressCallback | None
    ) -> set[str]:
        """Return the blobs that this copy leaves out, but that `target` once had and has lost.

        They must not be recorded as omitted, or verify would miss the loss. `unrecorded` holds the
        candidates: blobs absent from `target` with no record of why. One counts as lost if a
        manifest in `target` needs it, since a manifest is written after all that it reaches.
        """
        nodes, tagged = self.closure.nodes, set(survey_tags(target)[0].values())
        with open_index(target, tagged, progress) as index:
            needed = [
                oid
                for oid in itertools.chain(unrecorded, self.lacking)
                if oid in tagged
                or oid in index
                or any(not index.is_opaque(parent, tagged) for parent, _ in index.referrers(oid))
            ]
            # The index does not know what a damaged manifest refers to, but the source may.
            parents = (oid for oid in self.present if nodes[oid].children)
            needed += [parent for parent in parents if not index.is_opaque(parent, tagged)]
            unknown = {oid for oid in tagged if oid not in index}.union(
                index.dangling(), index.unreadable
            )
            unknown = {oid for oid in unknown if oid not in nodes}
            unknown = unknown.difference(target.objects.absences.read())
            for oid in () if force else sorted(unknown):
                if not tagged.isdisjoint(index.ancestors([oid])):
                    raise IntegrityError(
                        f"Object {oid} is missing or corrupt in {target.location}, so what a thin "
                        "copy leaves out cannot be told from what is lost there. Nothing was "
                        "copied. Run `casm verify --repair-from LOCATION` there first, "
                        "or use force."
                    )
        lost = breadth_first(needed, lambda oid: nodes[oid].children).keys() & unrecorded
        if lost:  # Another copy may have run meanwhile, and it writes its manifests last.
            lost -= target.objects.absences.read().keys()
            lost -= target.objects.find(lost).keys()
        return lost


def plan_copy(
    origin: Store,
    roots: Sequence[Resolved],
    without: Sequence[str],
    spool: Spool | None,
    progress: ProgressCallback | None,
    checks_fields: bool = True,
) -> CopyPlan:
    """Plan a copy of `roots`, leaving out blobs that only the fields in `without` reach."""
    unwanted, fields = set(without), set[str]()
    thinned: dict[str, list[str]] = {}  # What a manifest refers to, apart from unwanted fields.
    frames: list[str] = []

    def visit(object_id: str, data: bytes, manifest: Manifest | None) -> None:
        if spool:
            spool.keep(object_id, data)
        if not (manifest and unwanted):
            return
        fields.update(manifest.value)
        if holds_cells(manifest):
            frames.append(object_id)
        skipped = unwanted
        if RUN_INPUTS in unwanted and shape_of(manifest).is_run:  # A run's code is an input too.
            skipped = unwanted | {RUN_SOURCE}
        if not skipped.isdisjoint(manifest.value):
            kept = {key: item for key, item in manifest.value.items() if key not in skipped}
            thinned[object_id] = [link.id for link in find_links(kept, len(object_id))]

    reader = Reader(origin, visit=visit, meter=Meter(progress, "Reading"))
    closure = find_closure(reader, roots, list_files=True)
    closure.require_readable()
    nodes, erased = closure.nodes, origin.erasures()
    for root in roots:
        if root.id not in reader.listing or root.id in erased:
            raise reader.error(root.id)
    if checks_fields:
        _check_field_names(unwanted, fields)
    left_out: dict[str, Absence] = {}
    if thinned:
        starts = (root.id for root in roots)
        wanted = breadth_first(starts, lambda oid: thinned.get(oid, nodes[oid].children))
        omitted = (blob for blob in closure.of_kind("blob") if blob not in wanted)
        left_out = dict.fromkeys(omitted, Absence.now(OMITTED, origin.location))
    for blob in closure.of_kind(*REASONS):
        absence = reader.absences[blob]
        left_out[blob] = absence if absence.reason == ERASED else absence._replace(reason=OMITTED)
    # An erase that has not finished leaves bytes, which must not spread.
    left_out.update((blob, erased[blob]) for blob in erased if blob in nodes)
    if leaking := [frame for frame in frames if left_out.keys() & nodes[frame].children]:
        log.warning(
            "Values from the rows of %s travel with this copy, in manifests that cas-manifest "
            "1.0.0 wrote, such as %s. A frame that is stored again keeps them in its blob.",
            *(counted(len(leaking), "frame"), min(leaking)),
        )
    return CopyPlan(closure, left_out)


def _check_field_names(unwanted: set[str], fields: set[str]) -> None:
    """Raise if an `unwanted` name looks like a typo of one in `fields`. Warn if it is unknown."""
    for name in sorted(unwanted - fields):
        problem = f"No manifest that is to be copied has a field {name!r}"
        if meant := difflib.get_close_matches(name.lower(), fields - unwanted, 1, 0.8):
            raise InvalidInputError(f"{problem}. Did you mean {meant[0]!r}? Nothing was copied.")
        log.warning("%s, so it leaves nothing out.", problem)
