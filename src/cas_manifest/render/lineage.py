"""Reading a lineage from a store into a `Lineage`, from which every output format is made."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Self

from cas_manifest.errors import FormatError, InvalidInputError, RenderError
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.nodes import MISSING
from cas_manifest.graph.notes import current_notes
from cas_manifest.graph.walker import tags_by_id, trace
from cas_manifest.ref import Ref
from cas_manifest.render.cards import held_by, make_cards
from cas_manifest.render.diagrams import lay_out, to_dot
from cas_manifest.render.folding import SIMILAR_CARDS_IN_A_TREE, fold_fan_outs, fold_for_picture
from cas_manifest.render.graphs import Card, Flow, Objects, from_digraph, from_nodes, only
from cas_manifest.render.tree import tree_lines
from cas_manifest.store.notes import Note, has_notes
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import printable
from cas_manifest.support.waiting import log

if TYPE_CHECKING:
    import networkx as nx

_LINES_IN_A_REPR = 60
_MANY_OBJECTS = 1000


@public
class Lineage:
    """What some artifacts were made from, or what was made from them.

    A notebook shows it as a picture, `print` as a tree, and `draw` writes it in any format.
    `objects` holds every object of the lineage by id, even those merged in a picture.
    """

    notes: Mapping[str, list[Note]] = {}
    """The notes in force, by the id of each object that has any."""
    _asked: Sequence[Resolved] = ()
    _store: Store | None = None
    _why_unchecked = "it was drawn without its store"

    def __init__(
        self,
        objects: Objects,
        roots: Sequence[str],
        *,
        raw: bool = False,
        fold: bool = True,
        depth: int | None = None,
        downstream: Collection[str] | None = None,
        notes: Mapping[str, list[Note]] | None = None,
    ) -> None:
        """Build the lineage of `roots` from `objects`. By default it shows what made them.

        To show what was made from them instead, pass the ids of those results as `downstream`.
        """
        self.objects = objects
        self.notes = notes or {}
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
            tops = {top for card in self.flow.cards.values() for top in card.ids}
            self.objects = only(objects, held_by(tops, objects, whole.cards))

    @classmethod
    def of_graph(cls, graph: "nx.DiGraph[str]") -> Self:
        """The lineage of a graph that `walk` or `impact` returned, or of a subgraph."""
        objects = from_digraph(graph)
        subjects = graph.graph.get("subjects")  # Only a graph from `impact` has them.
        roots = [root for root in subjects or graph.graph.get("roots", ()) if root in objects]
        return cls(objects, roots, downstream=objects if subjects else None)

    @cached_property
    def flow(self) -> Flow:
        """The full graph of cards (boxes) and arrows, before any are merged into groups."""
        return make_cards(self.objects, set(self.roots), self.notes, raw=self._raw)

    @cached_property
    def picture(self) -> Flow:
        """The boxes and arrows for a picture. Crowded boxes are merged, unless `fold` is off."""
        return fold_for_picture(self.flow) if self.folds else self.flow

    @cached_property
    def tree(self) -> Flow:
        """The boxes and arrows for the text tree. Only large sets of similar boxes are merged."""
        return fold_fan_outs(self.flow, SIMILAR_CARDS_IN_A_TREE) if self.folds else self.flow

    @property
    def heading(self) -> str:
        titles = [self.flow.cards[root].title for root in self.roots[:3]]
        if len(self.roots) > len(titles):
            titles.append(f"and {len(self.roots) - len(titles):,} more")
        if not titles:
            return "Lineage"
        return f"{'Made from' if self.downstream else 'Lineage of'} {', '.join(titles)}"

    def with_status(self) -> Self:
        """Return a copy in which each step and its outputs are marked as up to date or not."""
        cards = self.flow.cards | {card.id: card for card in self._marked_cards()}
        marked = copy(self)
        marked.flow = Flow(cards, self.flow.sources)
        vars(marked).pop("picture", None)
        return marked

    def _marked_cards(self) -> Iterator[Card]:
        from cas_manifest.queries.status import status

        cards, objects = self.flow.cards, self.objects
        recorded = {key for key in cards if objects[key].is_run or objects[key].is_output}
        if self._store is None:
            for key in recorded:
                yield replace(cards[key], freshness="unchecked", cause=self._why_unchecked)
            return
        manifests = [Ref(key) for key in cards if objects[key].value]
        for found in status(self._store, manifests).artifacts if manifests else ():
            if found.id in recorded or found.state != "current":
                where = f"{found.step} (upstream): " if found.upstream and found.step else ""
                cause = printable(where + found.cause)
                yield replace(cards[found.id], freshness=found.state, cause=cause)

    def bill_of_materials(self) -> str:
        """Return the CycloneDX document of the one artifact whose whole lineage this is."""
        from cas_manifest.queries.upstream import find_upstream
        from cas_manifest.render.bill_of_materials import to_cyclonedx

        if self._store is None or len(self._asked) != 1:
            raise InvalidInputError(
                "A bill of materials lists all that one artifact was made from. Ask `lineage` for "
                "one name, with no depth and not downstream."
            )
        return to_cyclonedx(find_upstream(self._store, *self._asked), self._store.layout)

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_store", "_asked")
        }

    def tree_lines(self, *, width: int | None = None, colour: bool = False) -> Iterator[str]:
        """Yield the lines of the tree that `print` shows, wrapped at `width`."""
        return tree_lines(self.tree, self.roots, self.downstream, width, colour)

    def __str__(self) -> str:
        return "\n".join(self.tree_lines())

    def __repr__(self) -> str:
        lines = list(islice(self.tree_lines(), _LINES_IN_A_REPR + 1))
        if len(lines) > _LINES_IN_A_REPR:
            lines[-1] = "… print() shows the rest."
        return "\n".join(lines)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            picture = lay_out(to_dot(self.picture), "svg").decode()
        except RenderError as error:
            return {"text/plain": f"{self!r}\n\n{error}"}
        return {"image/svg+xml": picture[picture.index("<svg") :], "text/plain": repr(self)}


@public
def lineage(
    fs: HashFS,
    *names: Names,
    raw: bool = False,
    depth: int | None = None,
    downstream: bool = False,
    fold: bool = True,
    progress: ProgressCallback | None = None,
) -> Lineage:
    """Return the data, steps and parameters that made some artifacts, to display or `draw`.

    `downstream` shows what was made from them instead. `depth` stops that many artifacts away.
    `raw` gives every object its own box, and `fold=False` never merges boxes into groups.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise InvalidInputError(f"depth must be a whole number from 0 up, not {depth!r}.")
    store = as_store(fs)
    reaching, asked = None, list[Resolved]()
    if downstream:
        from cas_manifest.queries.impact import find_affected

        affected = find_affected(store, names, progress)
        roots, reaching = affected.subjects, affected.nodes.keys()
        # A card also shows what its object holds, such as an Output's value, which lies upstream.
        held = {child for node in affected.nodes.values() for child in node.children}
        closure = trace(store, [top for top in reaching if top not in held], progress)
    else:
        asked = resolve_all(store, names)
        closure = trace(store, [found.within or found for found in asked], progress, depth)
        roots = [root.id for root in closure.roots]
    if not roots:
        raise InvalidInputError("Name an artifact to show the lineage of: a tag, an id or a Ref.")
    objects = from_nodes(closure.nodes, tags_by_id(store))
    try:
        # Most stores have no notes, and asking is quicker than finding each object's subject.
        noted = objects if len(objects) < _MANY_OBJECTS or has_notes(store) else ()
        notes = current_notes(store, noted, lambda key: closure.nodes.get(key, MISSING))
    except FormatError as error:
        log.warning("This lineage is shown without its notes. %s", error)
        notes = {}
    view = Lineage(
        objects, roots, raw=raw, fold=fold, depth=depth, downstream=reaching, notes=notes
    )
    if depth is None:
        view._store, view._asked = store, asked
    else:  # `status` would read the whole history, which a depth is there to avoid.
        view._why_unchecked = "it was drawn with a depth"
    return view
