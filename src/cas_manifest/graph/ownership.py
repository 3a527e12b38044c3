"""Finding an artifact's "own bytes": its data, but not the inputs that it was made from.

Own bytes are the blobs of the artifact itself, of its subfolders, and of an Output's value.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from cas_manifest.format.shapes import OUTPUT_RUN, Shape
from cas_manifest.graph.index import Index
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.nodes import Node, Nodes
from cas_manifest.graph.reader import Reader
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Files


class OwnBytes(NamedTuple):
    blobs: dict[str, int | None]
    """The size of each blob, where that is known."""
    manifests: set[str]
    """The ids of its manifests: the top one, its subfolders and, for an Output, its value."""
    beyond: set[str]
    """The ids of other artifacts that `manifests` refer to. Only users' classes have any."""


def own_bytes(reader: Reader, artifacts: Iterable[Resolved]) -> OwnBytes:
    """Find the blobs and manifests that make up `artifacts`, but not their inputs.

    Raise if one is missing or unreadable. `reader` must have `keep_manifests` set.
    """
    return _own_bytes(reader.require, artifacts)


def own_blobs(object_id: str, node_of: Callable[[str], Node]) -> set[str]:
    """Return the ids of an artifact's blobs, but not its inputs'. Damage raises no error."""
    own = _own_bytes(lambda ids: {oid: node_of(oid) for oid in ids}, [Resolved(object_id)])
    return set(own.blobs)


def _own_bytes(read: Callable[[Collection[str]], Nodes], artifacts: Iterable[Resolved]) -> OwnBytes:
    own = OwnBytes({}, set(), set())
    is_part: dict[str, bool] = {}  # {id to read next: whether it is part of the artifact}
    for artifact in artifacts:
        if artifact.file:
            own.blobs[artifact.id] = artifact.file.size
        else:
            is_part[artifact.id] = True
    while is_part:
        onward: dict[str, bool] = {}
        for oid, node in read(is_part).items():
            if node.manifest is None:
                own.blobs[oid] = node.size or own.blobs.get(oid)
            elif not is_part[oid]:
                own.beyond.add(oid)
            elif oid not in own.manifests:
                own.manifests.add(oid)
                shape = Shape(node.type)
                for target, path, size in () if shape.is_run else node.manifest.links:
                    if shape.is_output and path == OUTPUT_RUN:
                        continue
                    if size is None:
                        onward[target] = onward.get(target) or shape.is_folder or shape.is_output
                    else:
                        own.blobs[target] = size
        is_part = onward
    own.beyond.difference_update(own.manifests)
    return own


def also_manifests(store: Store, files: Files) -> dict[str, Node]:
    """Return the blobs in `files` that also parse as manifests, and so are unsafe to remove."""
    nodes = Reader(store, listing=dict(files)).read(list(files))
    return {blob: node for blob, node in nodes.items() if node.kind == "manifest"}


def holders(index: Index, blobs: Iterable[str]) -> dict[str, bool]:
    """Find the artifacts that contain any of `blobs`.

    Return {id: whether that artifact is itself inside a folder or an Output}.
    """
    found: dict[str, bool] = {}
    shapes: dict[str, Shape] = {}
    pending = list(blobs)
    while pending:
        current = pending.pop()
        for parent, opaque in index.referrers(current):
            shape = shapes.get(parent) or shapes.setdefault(parent, Shape(index.node(parent).type))
            is_whole = not opaque and (shape.is_folder or shape.is_output)
            if not shape.is_run and (current not in found or is_whole):
                if current in found:
                    found[current] = True
                if parent not in found:
                    found[parent] = False
                    pending.append(parent)
    return found
