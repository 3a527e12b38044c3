"""What derives from an artifact: the edges of the graph, reversed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.index import open_index
from cas_manifest.graph.names import flattened
from cas_manifest.graph.reader import Node
from cas_manifest.graph.walker import tags_by_id, to_digraph
from cas_manifest.questions.subjects import Subject, identify, unknown
from cas_manifest.stores.base import Store
from cas_manifest.stores.opening import as_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.progress import ProgressCallback

if TYPE_CHECKING:
    import networkx as nx


class Affected(NamedTuple):
    """What `impact` gives, without networkx."""

    subjects: list[str]
    nodes: dict[str, Node]
    """The subjects, and then all that derives from them, nearest first."""
    tags: dict[str, list[str]]
    unreadable: list[str]


def impact(
    fs: HashFS, *subjects: Subject | Iterable[Subject], progress: ProgressCallback | None = None
) -> nx.DiGraph[str]:
    """The graph of `subjects` and everything in the store that reaches them, tagged or not.

    A subject is an artifact, or a local file or folder, matched by content. Nodes and edges are
    those of `walk`. In `graph.graph`, `subjects` lists their ids, `roots` the nodes that no other
    refers to, `tags` the affected tags, and `unreadable` the objects that might also be affected.
    """
    found = find_affected(as_store(fs), subjects, progress)
    graph = to_digraph(found.nodes, found.tags, ())
    graph.graph.update(
        roots=[each for each, referrers in graph.in_degree if not referrers],
        subjects=found.subjects,
        tags=sorted(name for names in found.tags.values() for name in names),
        unreadable=found.unreadable,
    )
    return graph


def find_affected(
    store: Store,
    subjects: Iterable[Subject | Iterable[Subject]],
    progress: ProgressCallback | None = None,
) -> Affected:
    given: list[Subject] = flattened(subjects)
    asked = {identify(store, subject, progress): subject for subject in given}
    if not asked:
        raise InvalidInputError("Name at least one artifact or file.")
    tags = tags_by_id(store)  # Read first, so that the index lists every tagged object.
    with open_index(store, progress) as index:
        for each, subject in asked.items():
            if not (each in index or each in tags or index.referrers(each)):
                raise unknown(store, subject, each)
        nodes = {}
        for each in index.ancestors(asked):
            node = index.node(each)
            if node.kind != "manifest" or not index.is_opaque(each, tags):
                nodes[each] = node
            elif each in asked:
                nodes[each] = Node("blob", None, node.size)
    affected_tags = {each: tags[each] for each in nodes if each in tags}
    return Affected(list(asked), nodes, affected_tags, sorted(index.unreadable))
