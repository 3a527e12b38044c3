"""One object as the graph sees it, and a compact map of many."""

import struct
import sys
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, Literal, NamedTuple, cast, get_args

from cas_manifest.format.manifest import Manifest
from cas_manifest.store.absences import REASONS
from cas_manifest.support.ids import IdList, IdMap

_MOST_BLOBS_AS_STRINGS = 8

Kind = Literal[
    "manifest", "blob", "missing", "omitted", "evicted", "erased", "unreadable", "unparsed"
]


class Node(NamedTuple):
    """One object in the graph: its kind, class name, size and the ids that it refers to."""

    kind: Kind
    type: str | None = None
    size: int | None = None
    refs: tuple[str, ...] = ()
    """The ids that its Refs point at, except BlobRefs. A walk reads these next."""
    blobs: Collection[str] = ()
    """The targets of its BlobRefs."""
    manifest: Manifest | None = None
    """The parsed manifest, if the reader was made with `keep_manifests`."""

    @classmethod
    def of(cls, manifest: Manifest | None, size: int, *, keep: bool = True) -> "Node":
        """Build the node for `manifest`, or for a blob if `manifest` is None."""
        if manifest is None:
            return cls("blob", None, size)
        title = sys.intern(manifest.title)
        if not manifest.links:
            return cls("manifest", title, size, (), (), manifest if keep else None)
        refs: list[str] = []
        blobs: list[str] = []
        for target, _, blob_size in manifest.links:
            (refs if blob_size is None else blobs).append(target)
        held = tuple(blobs) if keep or len(blobs) <= _MOST_BLOBS_AS_STRINGS else IdList(blobs)
        return cls("manifest", title, size, tuple(refs), held, manifest if keep else None)

    @property
    def children(self) -> tuple[str, ...]:
        return (*self.refs, *self.blobs)


MISSING = Node("missing")
ON_PURPOSE = {reason: Node(cast(Kind, reason)) for reason in REASONS}
UNREADABLE = Node("unreadable")
_KINDS: tuple[Kind, ...] = get_args(Kind)
Nodes = MutableMapping[str, Node]


class NodeMap(IdMap[Node]):
    """Nodes by id. Those that are not manifests take a few bytes each."""

    row = struct.Struct("=Bq")

    def to_row(self, value: Node) -> tuple[Any, ...]:
        if value.type is not None or value.refs or value.blobs:
            return ()
        return _KINDS.index(value.kind), -1 if value.size is None else value.size

    def from_row(self, key: str, fields: tuple[Any, ...]) -> Node:
        kind, size = fields
        return Node(_KINDS[kind], None, None if size < 0 else size)

    def of_kind(self, kinds: Collection[str]) -> Iterator[str]:
        yield from (oid for oid, node in self._plain.items() if node.kind in kinds)
        yield from self.where({code for code, kind in enumerate(_KINDS) if kind in kinds})

    def parents(self) -> Iterator[tuple[str, Node]]:
        """Yield (id, node) for the nodes that refer to something, without visiting the blobs."""
        return ((oid, node) for oid, node in self._plain.items() if node.refs or node.blobs)


def parents_in(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Node]]:
    """Yield (id, node) for those of `nodes` that refer to something."""
    if isinstance(nodes, NodeMap):
        return nodes.parents()
    return ((oid, node) for oid, node in nodes.items() if node.refs or node.blobs)
