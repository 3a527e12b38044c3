"""Working out what a copy has to move."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.cells import holds_cells
from cas_manifest.graph.closure import Closure, find_closure, parents_first, reachable
from cas_manifest.graph.reader import Reader
from cas_manifest.manifest import Manifest, find_links
from cas_manifest.operations.spool import Spool
from cas_manifest.parallel import batched
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.stores.absences import Absence
from cas_manifest.stores.base import Store
from cas_manifest.stores.names import Resolved
from cas_manifest.stores.objects import Files, Stored, holds
from cas_manifest.stores.waiting import log
from cas_manifest.text import counted

_IDS_PER_SLICE = 50_000


class Cargo:
    """The closure at the source: which files to take, and which blobs to leave where."""

    def __init__(
        self,
        origin: Store,
        roots: Sequence[Resolved],
        without: Iterable[str],
        spool: Spool | None,
        progress: ProgressCallback | None,
    ) -> None:
        self._origin = origin
        self._without = {without} if isinstance(without, str) else set(without)
        self._thinned: dict[str, tuple[str, ...]] = {}
        self._fields: set[str] = set()
        self._with_cells: dict[str, list[str]] = {}
        self._spool = spool
        self.present: list[str] = []
        self.lacking: Files = {}

        reader = Reader(origin, visit=self._visit, meter=Meter(progress, "Reading"))
        self.closure = find_closure(reader, roots, list_files=True)
        self._files = reader.listing
        self.closure.require_readable()
        for root in roots:
            if root.id not in self._files:
                raise reader.error(root.id)
        self._check_field_names()
        self.left_out = dict.fromkeys(
            self._unwanted(self.closure), Absence.omitted_now(origin.location)
        )
        for each in self.closure.of_kind("omitted"):
            self.left_out[each] = reader.absences[each]
        self._warn_of_cells()

    def _visit(self, object_id: str, data: bytes, manifest: Manifest | None) -> None:
        if self._spool:
            self._spool.keep(object_id, data)
        if not (manifest and self._without):
            return
        self._fields.update(manifest.value)
        if holds_cells(manifest):
            self._with_cells[object_id] = [link.id for link in manifest.links]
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

    def _warn_of_cells(self) -> None:
        left_out = self.left_out.keys()
        if frames := [each for each, ids in self._with_cells.items() if left_out & set(ids)]:
            log.warning(
                "Values from the rows of %s travel with this copy, in manifests that cas-manifest "
                "1.0.0 wrote, such as %s. A frame that is stored again keeps them in its blob.",
                *(counted(len(frames), "frame"), min(frames)),
            )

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
                files = () if each in self.left_out else self._files.pop(each)
                if lacking := tuple(stored for stored in files if not holds(found, stored)):
                    self.lacking[each] = files if lacking == files else lacking
                elif each in found:
                    self.present.append(each)
                    self.left_out.pop(each, None)

    def children_first(self) -> Iterator[list[Stored]]:
        """The lacking files, in layers that depend only on earlier ones."""
        for layer in reversed(parents_first(self.closure.nodes)) if self.lacking else ():
            if files := [stored for each in layer for stored in self.lacking.get(each, ())]:
                yield files
