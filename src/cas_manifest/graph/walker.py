"""`walk`: the closure of some artifacts as a networkx graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cas_manifest.graph.closure import Closure, find_closure, find_nearest
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import readable_tags
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback

if TYPE_CHECKING:
    import networkx as nx


@public
def walk(fs: HashFS, *roots: Names, progress: ProgressCallback | None = None) -> nx.DiGraph[str]:
    """The graph of everything that `roots` reach. It needs none of the classes that wrote it.

    Nodes are ids, with `kind` (`manifest`, `blob`, `missing`, `omitted`, `evicted` or `erased`),
    `type`, `size`, `tags` and a manifest's fields as `value`. An edge goes from a manifest to what
    it refers to, and its `fields` lists the paths that hold the Ref. `graph.graph["roots"]` lists
    the roots' ids.
    """
    store = as_store(fs)
    closure = trace(store, roots, progress)
    return to_digraph(closure.nodes, tags_by_id(store), [root.id for root in closure.roots])


def trace(
    store: Store,
    roots: Iterable[Names | Resolved],
    progress: ProgressCallback | None = None,
    depth: int | None = None,
) -> Closure:
    """Like `walk`, but returns a `Closure` and so does not import networkx."""
    reader = Reader(store, keep_manifests=True, meter=Meter(progress, "Reading"))
    starts = resolve_all(store, roots)
    closure = find_closure(reader, starts) if depth is None else find_nearest(reader, starts, depth)
    closure.require_readable(allow_missing=True)
    for root in closure.roots:
        if root.tag is None and closure.nodes[root.id].kind == "missing":
            raise reader.error(root.id)
    return closure


def tags_by_id(store: Store) -> dict[str, list[str]]:
    """Return {id: the sorted names of its tags} for every tagged object."""
    return names_by_id(readable_tags(store, locks=False))


def names_by_id(targets: Mapping[str, str]) -> dict[str, list[str]]:
    tags = defaultdict(list)
    for name, target in targets.items():
        tags[target].append(name)
    return dict(tags)


def to_digraph(
    nodes: Mapping[str, Node], tags: Mapping[str, list[str]], roots: Iterable[str]
) -> nx.DiGraph[str]:
    """Build a networkx graph of `nodes`, which must have been read with `keep_manifests`."""
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph(roots=list(dict.fromkeys(roots)))
    with cycle_collector_paused():
        # Given (node, attributes) pairs, `add_nodes_from` raises and catches for each, slowly.
        graph.add_nodes_from(nodes)
        for oid, facts in graph.nodes(data=True):
            facts.update(node_facts(nodes[oid], tags.get(oid)))
        graph.add_edges_from(
            (oid, target, {"fields": fields})
            for oid, node in nodes.items()
            if node.refs or node.blobs
            for target, fields in fields_by_target(node).items()
            if target in nodes
        )
    return graph


def node_facts(node: Node, tags: list[str] | None) -> dict[str, Any]:
    return {
        "kind": node.kind,
        "type": node.type,
        "size": node.size,
        "tags": tags or [],
        "value": node.manifest.value if node.manifest else None,
    }


def fields_by_target(node: Node) -> dict[str, list[str]]:
    """Return {target id: the field paths that refer to it} for the Refs in `node`."""
    fields: dict[str, list[str]] = {}
    for target, path, _ in node.manifest.links if node.manifest else ():
        fields.setdefault(target, []).append(path)
    return fields
