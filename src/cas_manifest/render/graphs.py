"""The two graphs of a lineage: objects with their Refs, and cards (the boxes that are drawn)."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.layout import short
from cas_manifest.format.shapes import OUTPUT_RUN, Shaped
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.walker import fields_by_target
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.pickles import public
from cas_manifest.support.text import format_bytes, printable

if TYPE_CHECKING:
    import networkx as nx

_T = TypeVar("_T")


class _Node(NamedTuple):
    kind: str
    type: str | None
    size: int | None
    tags: list[str]
    value: dict[str, Any] | None
    links: dict[str, list[str]]
    """Maps the id of each object that this one refers to, to the field paths that hold the Ref."""


@public
class Object(_Node, Shaped):
    """One stored object in a lineage graph, with its Refs to other objects (`links`)."""

    __slots__ = ()

    def target_of(self, path: str) -> str | None:
        return next((target for target, paths in self.links.items() if path in paths), None)


Objects = dict[str, Object]
"""Objects by id. They are sorted, so that no output depends on the order of reading."""


@cycle_collector_paused()
def from_nodes(nodes: Mapping[str, Node], tags: Mapping[str, list[str]]) -> Objects:
    """Convert graph nodes to `Object`s by id. The nodes must have their manifests loaded."""
    objects = {}
    for object_id, node in sorted(nodes.items(), key=itemgetter(0)):
        kind, title, size, refs, blobs, manifest = node
        links = dict(sorted(fields_by_target(node).items())) if refs or blobs else {}
        value = manifest.value if manifest else None
        objects[object_id] = Object(kind, title, size, tags.get(object_id) or [], value, links)
    return objects


@cycle_collector_paused()
def from_digraph(graph: "nx.DiGraph[str]") -> Objects:
    """Check and convert a graph that `walk` or `impact` returned, or a subgraph of it."""
    import networkx as nx

    advice = "Pass what `lineage`, `walk` or `impact` returned, or a subgraph of it."
    if not isinstance(graph, nx.DiGraph) or graph.is_multigraph():
        raise InvalidInputError(f"Cannot draw a {type(graph).__name__}. {advice}")
    for node, facts in graph.nodes(data=True):
        if not isinstance(node, str) or "kind" not in facts:
            raise InvalidInputError(f"The node {node!r} is no id with a `kind`. {advice}")
    if not nx.is_directed_acyclic_graph(graph):
        raise InvalidInputError(f"The graph has a cycle, and a lineage has none. {advice}")
    objects, edges = {}, dict(graph.adjacency())
    for node in sorted(graph):
        facts = graph.nodes[node]
        objects[node] = Object(
            facts["kind"],
            facts.get("type"),
            facts.get("size"),
            list(facts.get("tags") or ()),
            facts.get("value"),
            {to: list(edges[node][to].get("fields", ())) for to in sorted(edges[node])},
        )
    return objects


def only(objects: Objects, ids: Collection[str]) -> Objects:
    """Return the objects with these ids, keeping only the edges among them."""
    kept = _among(objects, ids)
    return {key: obj._replace(links=_among(obj.links, ids)) for key, obj in kept.items()}


def _among(by_id: dict[str, _T], ids: Collection[str]) -> dict[str, _T]:
    return {key: value for key, value in by_id.items() if key in ids}


def run_of(objects: Objects, object_id: str) -> str | None:
    """Return the id of the Run that made an Output, a Run's own id, or None for anything else."""
    obj = objects[object_id]
    run_id = obj.target_of(OUTPUT_RUN) if obj.is_output else object_id
    return run_id if run_id and objects[run_id].is_run else None


Role = Literal["artifact", "folder", "step"]
State = Literal["present", "omitted", "evicted", "erased", "missing"]
FAILED = "FAILED: "
"""The start of the alert on the box of a failed run."""
ABSENT_STATES: tuple[State, ...] = ("omitted", "evicted", "erased", "missing")
"""The ways that data can be absent. If several apply to a box, the last one sets its style."""

Freshness = Literal["outdated", "unknown", "unchecked", "current"]
"""Whether a box is up to date according to `status`, or "unchecked" if that was not run."""

Arrows = dict[str, dict[str, list[str]]]
"""{card id: {neighbour's id: the names on the arrow between them}}, for one direction."""


@public
@dataclass(slots=True)
class Card:
    """One box of a picture: an artifact, a step, or a group of them. Its text is safe to print."""

    id: str
    role: Role
    title: str
    name: str = ""
    """The name of the step, output or file. It is also the title, unless the card has a tag."""
    type: str = ""
    size: int | None = None
    notes: list[str] = field(default_factory=list)
    params: dict[str, object] = field(default_factory=dict)
    """A step's parameters, or the plain fields of a user's manifest."""
    metrics: dict[str, object] = field(default_factory=dict)
    commit: str = ""
    source: str = ""
    script: str = ""
    """How a step was started, and by whom."""
    tags: list[str] = field(default_factory=list)
    root: bool = False
    state: State = "present"
    alerts: list[str] = field(default_factory=list)
    """Warnings, such as `MISSING: 3 objects` or the error of a failed run."""
    freshness: Freshness | None = None
    """Set only for the HTML page, and not for data that no step made."""
    cause: str = ""
    """Why the card is out of date, or why that is unknown."""
    beyond: int = 0
    """How many of this card's neighbours were left out by a depth limit."""
    value_id: str | None = None
    """For an Output, the id of its value."""
    members: list["Card"] = field(default_factory=list)
    """If this card is a group, the cards that were merged into it."""
    user_notes: list[tuple[str, str]] = field(default_factory=list)
    """The key and value of each note that `casm note` added. A message has no key."""

    def __setstate__(self: Any, state: tuple[None, dict[str, Any]]) -> None:
        # An earlier release's pickle lacks the fields that were added since.
        self.__init__(**state[1])

    @property
    def ids(self) -> list[str]:
        """The ids of the object shown and, for a step's output, its value. Empty for a group."""
        return [] if self.members else list(filter(None, (self.value_id, self.id)))

    @property
    def is_output(self) -> bool:
        """Whether this card shows a step's output, or is a group made up only of outputs."""
        return all(card.value_id for card in self.members or [self])

    @property
    def short_id(self) -> str:
        return "" if self.members else printable(short(self.id))

    @property
    def size_text(self) -> str:
        if self.size is None:
            return ""
        return format_bytes(self.size) + (" in all" if self.members else "")

    @property
    def beyond_text(self) -> str:
        return f"{self.beyond:,} more beyond" if self.beyond else ""

    @property
    def look(self) -> str:
        """The card's colour scheme: the prefix of its `-fill` and `-line` keys in `COLOURS`."""
        if self.state != "present":
            return self.state
        return "step" if self.role == "step" else "artifact"


@public
@dataclass
class Flow:
    """A picture's cards (boxes), in dependency order, and the arrows from inputs to results."""

    cards: dict[str, Card]
    sources: Arrows

    @cached_property
    def targets(self) -> Arrows:
        targets: Arrows = {card_id: {} for card_id in self.cards}
        for source, target, names in self.arrows():
            targets[source][target] = names
        return targets

    @cached_property
    def with_sources(self) -> list[str]:
        """The ids of the cards that an arrow leads to, in order."""
        return list(filter(self.sources.get, self.cards))

    def arrows(self) -> Iterable[tuple[str, str, list[str]]]:
        for target in self.with_sources:
            for source, names in self.sources[target].items():
                yield source, target, names

    def only(self, ids: Collection[str]) -> "Flow":
        cards = _among(self.cards, ids)
        return Flow(cards, {card_id: _among(self.sources[card_id], ids) for card_id in cards})

    def layers(self) -> dict[str, int]:
        """Map each card's id to its column: the length of the longest path that ends at it."""
        lengths = dict.fromkeys(self.cards, 0)
        for card_id in self.with_sources:
            lengths[card_id] = 1 + max(map(lengths.__getitem__, self.sources[card_id]))
        return lengths

    def layers_from_end(self) -> dict[str, int]:
        """Map each card's id to the length of the longest path that starts at it."""
        lengths = dict.fromkeys(self.cards, 0)
        for card_id in reversed(self.with_sources):
            length = lengths[card_id] + 1
            for source in self.sources[card_id]:
                if lengths[source] < length:
                    lengths[source] = length
        return lengths

    def within(self, depth: int, *, downstream: bool) -> "Flow":
        """Return the part of the picture within `depth` artifacts of a root. Steps do not count."""
        onward = self.targets if downstream else self.sources
        distances = {card_id: 0 for card_id, card in self.cards.items() if card.root}
        queue = deque(distances)
        while queue:
            card_id = queue.popleft()
            card = self.cards[card_id]
            distance = distances[card_id] + (card.role != "step" or card.root)
            for neighbour in onward[card_id]:
                if distance < distances.get(neighbour, depth + 1):
                    distances[neighbour] = distance
                    queue.append(neighbour)
        for card_id in distances:
            self.cards[card_id].beyond = sum(other not in distances for other in onward[card_id])
        return self.only(distances)


def sources_first(sources: Mapping[str, Collection[str]]) -> list[str]:
    """Order the ids of a graph with no cycles exactly as `graphlib` would, but faster.

    The leaves come first, as they are met. Any other id follows once its last source has come.
    """
    inner = {key: own for key, own in sources.items() if own}
    met = dict.fromkeys(chain.from_iterable((key, *own) for key, own in sources.items()))
    for key in inner:
        del met[key]
    leaves = dict(zip(met, count()))
    targets: defaultdict[str, list[str]] = defaultdict(list)
    waiting: dict[str, int] = {}
    for key, own in inner.items():
        waiting[key] = len(others := list(filter(inner.__contains__, own)))
        for source in others:
            targets[source].append(key)
    order = [key for key, left in waiting.items() if not left]
    order.sort(key=lambda key: max(map(leaves.__getitem__, inner[key])))
    for key in order:
        for target in targets.get(key, ()):
            waiting[target] -= 1
            if not waiting[target]:
                order.append(target)
    return [*leaves, *order]
