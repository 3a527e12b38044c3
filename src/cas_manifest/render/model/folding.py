"""Which cards fold into groups, so that a lineage of any size can be read at a glance."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

from cas_manifest.render.model.flow import Card, Flow
from cas_manifest.render.model.groups import merge
from cas_manifest.render.model.wording import reading_order
from cas_manifest.support.bulk import cycle_collector_paused

LIKE_CARDS_IN_A_PICTURE = 6
LIKE_CARDS_IN_A_TREE = 20
CARDS_IN_A_LAYER = 12
CARDS_IN_A_PICTURE = 80
LAYERS_IN_A_PICTURE = 21
"""Ten steps in a row, with their artifacts."""

_LAYERS_AT_EACH_END = 3
_CARDS_TO_SPARE = 3
_NUMBERS = re.compile(r"[0-9]+")


@cycle_collector_paused()
def fold_for_picture(flow: Flow) -> Flow:
    """Fold wide fan-outs, then the middle of a long chain, then whatever layer is still crowded."""
    flow = _fold_middle(fold_fan_outs(flow, LIKE_CARDS_IN_A_PICTURE))
    flow = _fold(flow, _crowds(flow, lambda card: (card.role, card.type), CARDS_IN_A_LAYER))
    flow = _fold(flow, _crowds(flow, lambda card: card.role == "step", CARDS_IN_A_LAYER))
    if len(flow.cards) > CARDS_IN_A_PICTURE:
        flow = fold_layers(flow)
    return flow


def fold_layers(flow: Flow) -> Flow:
    """Fold all that stands side by side, but for its landmarks."""
    return _fold(flow, _crowds(flow, lambda card: card.role == "step", 1))


@cycle_collector_paused()
def fold_fan_outs(flow: Flow, limit: int) -> Flow:
    """Group like cards that are equally far from both ends. A sweep's winner thus stays out."""
    layers = flow.layers()

    def likeness(card: Card) -> Hashable:
        named = card.role == "step" or card.value_id
        name = _NUMBERS.sub("", card.name) if named else ""
        return layers[card.id], card.role, card.type, name, card.state

    crowds = _crowds(flow, likeness, limit)
    return _fold(flow, [cards for cards in crowds if not _worth_telling_apart(cards)])


def _worth_telling_apart(cards: list[Card]) -> bool:
    """Whether the cards fit in a layer, and most of their titles differ by more than numbers."""
    if len(cards) > CARDS_IN_A_LAYER:
        return False
    return len({_NUMBERS.sub("", card.title) for card in cards}) > len(cards) / 2


def _crowds(flow: Flow, likeness: Callable[[Card], Hashable], limit: int) -> list[list[Card]]:
    """Each set of more than `limit` like cards in one layer, where no path joins two cards."""
    layers = flow.layers_from_end()
    alike: dict[Hashable, list[Card]] = defaultdict(list)
    for each, card in flow.cards.items():
        alike[layers[each], likeness(card)].append(card)
    return [cards for cards in alike.values() if len(cards) > limit]


def _fold(flow: Flow, crowds: list[list[Card]]) -> Flow:
    """Make a group of each crowd, but for its landmarks and the steps that made them."""
    spared = {each for cards in crowds for each in _landmarks(cards)}
    makers = {source for each in spared for source in flow.sources[each]}
    for cards in crowds:
        spared.update(_if_few(card for card in cards if card.role == "step" and card.id in makers))
    rests = (
        sorted((card for card in cards if card.id not in spared), key=reading_order)
        for cards in crowds
    )
    return merge(flow, ([card.id for card in rest] for rest in rests if len(rest) > 1))


def _landmarks(cards: list[Card]) -> list[str]:
    """The few cards of a crowd that a reader would look for."""
    tagged = _if_few(card for card in cards if card.tags)
    return tagged + _if_few(card for card in cards if card.root and not card.members)


def _if_few(cards: Iterable[Card]) -> list[str]:
    ids = [card.id for card in cards]
    return ids if len(ids) <= _CARDS_TO_SPARE else []


def _fold_middle(flow: Flow) -> Flow:
    """Keep both ends of a long lineage and the layers of its landmarks, and fold the rest."""
    layers = flow.layers_from_end()
    count = max(layers.values(), default=0) + 1
    if count <= LAYERS_IN_A_PICTURE:
        return flow
    first, last = _LAYERS_AT_EACH_END - 1, count - _LAYERS_AT_EACH_END
    middle = [card for each, card in flow.cards.items() if first < layers[each] < last]
    kept = sorted({first, last, *(layers[each] for each in _landmarks(middle))})
    bands = {layer: low for low, high in pairwise(kept) for layer in range(low + 1, high)}
    band_of = {card.id: bands[layers[card.id]] for card in middle if layers[card.id] in bands}
    return merge(flow, (part for part in _connected_parts(flow, band_of) if len(part) > 1))


def _connected_parts(flow: Flow, band_of: dict[str, int]) -> Iterable[list[str]]:
    """The cards of each band, split so that chains which never meet stay apart."""
    part_of: dict[str, str] = {}
    parts: dict[str, list[str]] = defaultdict(list)
    for start, band in band_of.items():
        pending = [] if start in part_of else [start]
        parts[part_of.setdefault(start, start)].append(start)
        while pending:
            each = pending.pop()
            for neighbour in (*flow.sources[each], *flow.targets[each]):
                if band_of.get(neighbour) == band and neighbour not in part_of:
                    part_of[neighbour] = start
                    pending.append(neighbour)
    return parts.values()
