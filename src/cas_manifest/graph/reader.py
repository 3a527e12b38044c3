"""Reading objects to learn whether they are manifests, and what they refer to.

An object of up to 64 KiB is read whole and its hash checked, so a damaged manifest cannot pass for
a blob. Of a larger one the first 64 KiB are read, and the rest only if they are all zeros or open
like a manifest, in any spacing or key order.

A listing also finds objects that no Ref has led to. One that opens like a manifest, and is over
64 KiB or past a limit, is not parsed if only BlobRefs name it. If it starts exactly as our own
manifests do, gc still searches its bytes for Refs, and keeps their targets while it is recent or
in use.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial

from cas_manifest.errors import (
    CasError,
    IntegrityError,
    LimitError,
    MissingObjectError,
    StoreError,
    UnreachableError,
)
from cas_manifest.format.hashing import corrupt
from cas_manifest.format.layout import is_hex
from cas_manifest.format.manifest import (
    HEAD_BYTES,
    Manifest,
    check_size,
    opens_like_manifest,
    parse_manifest,
    too_large_for_memory,
)
from cas_manifest.graph.nodes import MISSING, ON_PURPOSE, UNREADABLE, Node, NodeMap, Nodes
from cas_manifest.store.absences import Absence
from cas_manifest.store.lease import leased_cache
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Listing, Stored
from cas_manifest.store.summary import Outline
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.parallel import batched, map_parallel
from cas_manifest.support.progress import SILENT, Meter

_IDS_PER_BATCH = 5000
_MOST_BYTES_PARSED_FREELY = 16 * 1024


@dataclass(eq=False, repr=False)
class Reader:
    """Reads objects into `Node`s in bulk. `errors` maps each unreadable id to its error."""

    store: Store
    listing: MutableMapping[str, tuple[Stored, ...]] = field(default_factory=Listing)
    """Files already listed, by id, to save lookups. Other ids are still looked up."""
    keep_manifests: bool = False
    remember: bool = False
    """Whether to keep nodes in `known`, so that no object is read twice."""
    visit: Callable[[str, bytes, Manifest | None], None] | None = None
    """Called with the id, verified bytes and manifest of each object that is read whole."""
    meter: Meter = SILENT
    outlines: dict[str, Outline] = field(default_factory=dict)
    """Listed files that need not be read, by id and extension. See `store/summary.py`."""

    def __post_init__(self) -> None:
        self.errors: dict[str, CasError] = {}
        self.known = NodeMap()
        self.outlined: set[str] = set()
        """The ids that were taken from `outlines`, and not read."""
        self._parsing = threading.Lock()
        self._objects, self._layout = self.store.objects, self.store.layout
        self._cache = leased_cache(self.store)

    @cached_property
    def absences(self) -> dict[str, Absence]:
        return self._objects.absences.read()

    def forget_absences(self) -> None:
        """Drop the cached list of omitted, evicted and erased blobs, so that it is reread."""
        vars(self).pop("absences", None)

    def error(self, object_id: str) -> CasError:
        """The error that says why an object is unreadable or absent."""
        return self.errors.get(object_id) or self._objects.absences.error(object_id)

    def new_nodes(self) -> Nodes:
        """Return an empty map for nodes. It is compact, unless manifests are kept anyway."""
        return {} if self.keep_manifests else NodeMap()

    def read(self, ids: Iterable[str], *, cautious: bool = False) -> Nodes:
        """Read the objects `ids`, and return {id: node}.

        With `cautious`, an object that starts like a manifest but is large is left `unparsed`.
        """

        def unknown() -> Iterator[str]:
            for oid in ids:
                if node := known.get(oid):
                    nodes[oid] = node
                else:
                    yield oid

        known, nodes = self.known, self.new_nodes()
        for batch in batched(unknown() if known else ids, _IDS_PER_BATCH):
            with cycle_collector_paused():
                found = self._read_batch(batch, cautious)
            if self.remember:
                known.update(pair for pair in found.items() if pair[1].kind in ("manifest", "blob"))
            nodes.update(found)
            self.meter.add(len(batch))
        return nodes

    def node(self, object_id: str) -> Node:
        return self.read([object_id])[object_id]

    def require(self, ids: Iterable[str]) -> Nodes:
        """Like `read`, but raise for an object that is unreadable, or absent by no one's choice."""
        nodes = self.read(ids)
        for oid, node in nodes.items():
            if node.kind in ("missing", "unreadable"):
                raise self.error(oid)
        return nodes

    def locate(self, ids: Collection[str]) -> Iterator[tuple[str, Node]]:
        """Look up the sizes of `ids` without reading them, and yield (id, blob node)."""
        listed = self.listing
        self._objects.find_into(listed, (oid for oid in ids if oid not in listed), every=True)
        for oid in ids:
            files = listed.get(oid)
            yield oid, Node("blob", None, files[0].size) if files else self.absent(oid)

    def _read_batch(self, ids: list[str], cautious: bool) -> dict[str, Node]:
        # Try the file name without an extension first. Manifests have none, so it mostly works.
        workers = self._objects.workers
        guesses = map_parallel(partial(self._read_likely_file, cautious), ids, workers)
        nodes = {oid: node for oid, node in zip(ids, guesses, strict=True) if node is not None}
        if len(nodes) < len(ids):
            found = self._objects.find(oid for oid in ids if oid not in nodes)
            files = [stored[0] for stored in found.values()]
            read = map_parallel(partial(self._read_file, cautious), files, workers)
            nodes |= {file.id: node for file, node in zip(files, read, strict=True) if node}
            return {oid: nodes.get(oid) or self.absent(oid) for oid in ids}
        return nodes

    def absent(self, object_id: str) -> Node:
        """Return a node that says why an object is absent: missing, omitted, evicted, erased."""
        absence = self.absences.get(object_id)
        return ON_PURPOSE[absence.reason] if absence else MISSING

    def _read_likely_file(self, cautious: bool, object_id: str) -> Node | None:
        if files := self.listing.get(object_id):
            return self._read_file(cautious, files[0])
        if len(object_id) == self._layout.digest_length and is_hex(object_id):
            return self._read(object_id, "", cautious)
        return None

    def _read_file(self, cautious: bool, stored: Stored) -> Node | None:
        if stored.is_packed_manifest:
            return self._read(stored.id, stored.extension, cautious, stored)
        if stored.packed:  # Nothing else that may be a manifest is ever packed.
            return Node("blob", None, stored.size)
        if self.outlines and (outline := self.outlines.get(stored.id + stored.extension)):
            self.outlined.add(stored.id)
            return Node("blob" if outline[0] is None else "manifest", *outline)
        return self._read(stored.id, stored.extension, cautious)

    def _read(
        self, object_id: str, extension: str, cautious: bool, packed: Stored | None = None
    ) -> Node | None:
        try:
            held = self._cache and self._cache.held(Stored(object_id, "", HEAD_BYTES))
            if packed:
                data, size = b"", packed.size
            elif held:
                data, size = held, len(held)
            elif head := self._objects.range(object_id, extension, 0, HEAD_BYTES):
                data, size = head.data, head.size
            else:
                return None
            if size > HEAD_BYTES:
                stored = packed or Stored(object_id, extension, size)
                if not packed and not opens_like_manifest(data):
                    if not data.strip(b"\0"):  # A crash can leave zeros, so check the hash.
                        deque(self._objects.chunks(stored), maxlen=0)
                    return Node("blob", None, size)
                if cautious:
                    return Node("unparsed", None, size)
                data = self._whole(stored)
            elif self._layout.id_of(data) != object_id:
                raise corrupt(object_id, self.store.location)
            # Parsed JSON is ten times as large, and threads would not parse it any faster.
            with self._parsing if size > _MOST_BYTES_PARSED_FREELY else nullcontext():
                manifest = parse_manifest(data, self._layout.digest_length)
                node = Node.of(manifest, len(data), keep=self.keep_manifests)
        except MissingObjectError:
            return None
        except UnreachableError:
            raise
        except LimitError as error:
            if cautious:
                return Node("unparsed", None, size)
            self.errors[object_id] = LimitError(f"Object {object_id} cannot be read. {error}")
            return UNREADABLE
        except (IntegrityError, StoreError) as error:
            self.errors[object_id] = error.with_traceback(None)
            return UNREADABLE
        if self.visit:
            self.visit(object_id, data, manifest)
        if manifest and self._cache and not held and size <= HEAD_BYTES:
            self._cache.keep(Stored(object_id, "", size), data)
        return node

    def _whole(self, stored: Stored) -> bytes:
        check_size(stored.size)
        try:
            return b"".join(self._objects.chunks(stored))
        except MemoryError:
            raise too_large_for_memory(stored.size) from None


def read_node(store: Store, object_id: str) -> Node:
    """Read one object into a `Node` with its manifest. Raise if it is absent or unreadable."""
    reader = Reader(store, keep_manifests=True)
    node = reader.node(object_id)
    if node.size is None:
        raise reader.error(object_id)
    return node
