"""The view of a lineage that every format is rendered from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from cas_manifest.render.model.cards import held_by, make_cards
from cas_manifest.render.model.flow import Flow
from cas_manifest.render.model.folding import LIKE_CARDS_IN_A_TREE, fold_fan_outs, fold_for_picture
from cas_manifest.render.model.objects import Objects, from_digraph, only

if TYPE_CHECKING:
    import networkx as nx


class View:
    """The objects in scope, and the cards that a picture or a tree makes of them."""

    def __init__(
        self,
        objects: Objects,
        roots: Sequence[str],
        *,
        raw: bool = False,
        fold: bool = True,
        depth: int | None = None,
        downstream: Collection[str] | None = None,
    ) -> None:
        """With `downstream`, the ids that reach the roots, it shows what was made from them."""
        self.objects = objects
        self.roots = list(dict.fromkeys(roots))
        self.downstream = downstream is not None
        self._raw = raw
        self.folds = fold
        if depth is not None or downstream is not None:
            whole = self.flow
            if downstream is not None:
                self.flow = self.flow.only(downstream)
            if depth is not None:
                self.flow = self.flow.within(depth, downstream=self.downstream)
            tops = {each for card in self.flow.cards.values() for each in card.ids}
            self.objects = only(objects, held_by(tops, objects, whole.cards))

    @classmethod
    def of_graph(cls, graph: nx.DiGraph[str]) -> Self:
        """The view of what `walk` or `impact` gave, or of a subgraph."""
        objects = from_digraph(graph)
        subjects = graph.graph.get("subjects")  # Only a graph from `impact` has them.
        roots = [each for each in subjects or graph.graph.get("roots", ()) if each in objects]
        return cls(objects, roots, downstream=objects if subjects else None)

    @cached_property
    def flow(self) -> Flow:
        """Every card, with no groups."""
        return make_cards(self.objects, set(self.roots), raw=self._raw)

    @cached_property
    def picture(self) -> Flow:
        """The cards and groups that a picture shows."""
        return fold_for_picture(self.flow) if self.folds else self.flow

    @cached_property
    def tree(self) -> Flow:
        """The cards and groups that text shows. Text scrolls, so only a wide fan-out folds."""
        return fold_fan_outs(self.flow, LIKE_CARDS_IN_A_TREE) if self.folds else self.flow

    @property
    def heading(self) -> str:
        titles = [self.flow.cards[each].title for each in self.roots[:3]]
        if len(self.roots) > len(titles):
            titles.append(f"and {len(self.roots) - len(titles):,} more")
        if not titles:
            return "Lineage"
        return f"{'Made from' if self.downstream else 'Lineage of'} {', '.join(titles)}"
