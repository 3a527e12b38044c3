"""Checking the lineage in a signed statement against the Refs in a store's manifests.

Nothing here asks `find_upstream`, so an attestation holds when a later release traces differently.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from cas_manifest.format.layout import short
from cas_manifest.format.manifest import as_dict, as_list
from cas_manifest.format.shapes import shape_of
from cas_manifest.graph.closure import breadth_first
from cas_manifest.graph.nodes import Node

Place = tuple[str, str]
"""An id, and a path in that artifact or else ""."""


def place_of(uri: object) -> Place:
    object_id, _, part = str(uri).removeprefix("casm://").partition(":")
    return object_id, unquote(part, errors="surrogatepass")


class ClaimedLineage:
    """The runs and artifacts that a statement lists, each with its role and its sources."""

    def __init__(self, dependencies: list[Any], nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self.roles: dict[Place, str] = {}
        self.sources: dict[Place, list[Place]] = {}
        for listed in map(as_dict, dependencies):
            facts = as_dict(listed.get("annotations"))
            if str(listed.get("uri")).startswith("casm://") and facts.get("role") != "source":
                place = place_of(listed["uri"])
                self.roles[place] = str(facts.get("role"))
                self.sources[place] = list(map(place_of, as_list(facts.get("madeFrom"))))

    def faults(self, top: str) -> Iterator[str]:
        """Yield a phrase for each claim about the lineage of `top` that the manifests deny."""
        if unknown := [object_id for object_id, _ in self.roles if object_id not in self._nodes]:
            yield from (f"{short(object_id)}, which is not in the closure" for object_id in unknown)
            return
        listed = {object_id for object_id, _ in self.roles}
        used = {source for sources in self.sources.values() for source in sources}
        nearest = {object_id for object_id, _ in self.roles.keys() - used}
        if self._hides_a_source(top, listed) or not nearest <= self._held(top, listed).keys():
            yield f"what {short(top)} was made from"
        for place in self.roles:
            if not self._has_its_sources(place):
                yield f"what {short(place[0])} was made from"
            elif not self._has_its_role(place):
                yield f"the role of {short(place[0])}"

    def _has_its_sources(self, place: Place) -> bool:
        """Whether it refers to each source that is claimed, and no input is left out."""
        node, sources = self._nodes[place[0]], set(self.sources[place])
        shape, ids = shape_of(node.manifest), {object_id for object_id, _ in sources}
        if not sources <= self.roles.keys():
            return False
        if not (node.manifest and shape.is_run):
            is_held = ids <= self._held(place[0], ids).keys()
            return is_held and not self._hides_a_source(place[0], ids)
        inputs = {
            (link.id, shape.as_run.part_of_input(shape.name_of_link(link.path)).strip("/"))
            for link in node.manifest.links
            if link.path.startswith("inputs")
        }
        given = {link.id for link in node.manifest.links if shape.works_from(link.path)}
        return inputs <= sources and given <= ids <= set(node.children)

    def _has_its_role(self, place: Place) -> bool:
        role, shape = self.roles[place], shape_of(self._nodes[place[0]].manifest)
        if shape.is_run:
            return role == "run"
        if not shape.is_output:
            return role == "original" or (role == "collection" and bool(self.sources[place]))
        runs = [source for source in self.sources[place] if self.roles[source] == "run"]
        return role == "made" or (role == "original" and not any(map(self.sources.get, runs)))

    def _held(self, top: str, apart: set[str]) -> Mapping[str, object]:
        """Return the ids that `top` leads to without passing through one of `apart`."""
        return breadth_first(
            [top], lambda at: self._nodes[at].refs if at == top or at not in apart else ()
        )

    def _hides_a_source(self, top: str, apart: set[str]) -> bool:
        """Whether `top` leads to a Run, a Reference or another artifact that is not in `apart`.

        The other manifests in an Output or a folder are its own pieces.
        """
        whole = shape_of(self._nodes[top].manifest)
        has_pieces = whole.is_output or whole.is_folder
        pieces = self._held(top, apart).keys() - apart - {top}
        shapes = (shape_of(self._nodes[piece].manifest) for piece in pieces)
        return any(
            shape.is_run or shape.is_reference or (shape.type is not None and not has_pieces)
            for shape in shapes
        )
