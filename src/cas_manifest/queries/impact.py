"""Finding all that derives from an artifact, by following Refs backwards."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from cas_manifest.errors import InvalidInputError, SourceError, UnknownNameError
from cas_manifest.format.layout import short
from cas_manifest.format.shapes import FAILED_RUN, LOCK, shape_of
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import flattened
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.walker import node_facts, tags_by_id, to_digraph
from cas_manifest.queries.subjects import Subject, identify, references_to, unknown
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import TextTable

if TYPE_CHECKING:
    import networkx as nx


class Affected(NamedTuple):
    """The answer of `impact` as plain data, for callers that need not import networkx."""

    subjects: list[str]
    nodes: dict[str, Node]
    """The nodes of `subjects`, and then of all that was made from them, nearest first."""
    tags: dict[str, list[str]]
    unreadable: list[str]

    @property
    def tag_names(self) -> list[str]:
        return sorted(name for names in self.tags.values() for name in names)

    def facts(self) -> dict[str, Any]:
        """Return the data that `casm impact --json` prints."""
        nodes = [
            {"id": key, **node_facts(node, self.tags.get(key))} for key, node in self.nodes.items()
        ]
        return self._asdict() | {"nodes": nodes, "tags": self.tag_names}

    def table(self) -> TextTable:
        """Return a table with a row for each artifact that derives from the ones asked about."""
        rows = []
        for object_id, node in self.nodes.items():
            if object_id not in self.subjects:
                shape, tags = shape_of(node.manifest), self.tags.get(object_id, ())
                rows.append((short(object_id), shape.type, shape.name, ", ".join(tags)))
        return ("id", "type", "name", "tags"), rows


@public
def impact(
    fs: HashFS, *subjects: Subject | Iterable[Subject], progress: ProgressCallback | None = None
) -> nx.DiGraph[str]:
    """Return a graph of `subjects` and every stored object that depends on them, tagged or not.

    A subject is an artifact, or a local file or folder, matched by content, or the location of
    a run's external input. Nodes and edges are as in `walk`. In `graph.graph`, `subjects` lists
    their ids, `roots` the nodes that no other refers to, `tags` the affected tags, and `unreadable`
    the objects that might also be affected.
    """
    found = find_affected(as_store(fs), subjects, progress)
    graph = to_digraph(found.nodes, found.tags, ())
    graph.graph.update(
        roots=[key for key, referrers in graph.in_degree if not referrers],
        subjects=found.subjects,
        tags=found.tag_names,
        unreadable=found.unreadable,
    )
    return graph


def find_affected(
    store: Store,
    subjects: Iterable[Subject | Iterable[Subject]],
    progress: ProgressCallback | None = None,
) -> Affected:
    given: list[Subject] = flattened(subjects)
    if not given:
        raise InvalidInputError("Name at least one artifact or file.")
    contents = [_content(store, subject, progress) for subject in given]
    tags = tags_by_id(store)  # Read first, so that the index lists every tagged object.
    with open_index(store, tags, progress) as index:
        asked: list[str] = []
        for subject, outcome in zip(given, contents, strict=True):
            content = outcome if isinstance(outcome, str) else None
            found = list(references_to(index, subject, content))
            if content and (content in index or content in tags or index.referrers(content)):
                found.insert(0, content)
            if not found:
                raise unknown(store, subject, outcome) if isinstance(outcome, str) else outcome
            asked = list(dict.fromkeys(asked + found))
        nodes = {}
        for object_id in index.ancestors(asked):
            node = index.node(object_id)
            if node.type == LOCK and object_id not in asked:  # It pins data, and derives nothing.
                continue
            is_wanted = object_id in asked or object_id in tags
            if node.type == FAILED_RUN and not (is_wanted or index.referrers(object_id)):
                continue
            if node.kind != "manifest" or not index.is_opaque(object_id, tags):
                nodes[object_id] = node
            elif object_id in asked:
                nodes[object_id] = Node("blob", None, node.size)
    affected_tags = {key: tags[key] for key in nodes if key in tags}
    return Affected(asked, nodes, affected_tags, sorted(index.unreadable))


def _content(
    store: Store, subject: Subject, progress: ProgressCallback | None
) -> str | UnknownNameError | SourceError:
    """Return the id of `subject`. If it has none, return the error, for the caller to raise."""
    try:
        return identify(store, subject, progress).id
    except (UnknownNameError, SourceError) as error:
        return error
