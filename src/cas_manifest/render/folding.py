"""Merging ("folding") many cards (boxes) into one, so a large lineage picture stays readable.

A layer is the set of cards at one distance from the end of the lineage: a column of the picture.
A crowd is a set of cards that is about to become one group.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

from cas_manifest.render.graphs import ABSENT_STATES, FAILED, Card, Flow, sources_first
from cas_manifest.render.wording import arrow_label, clip, in_reading_order
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.text import counted, spell

SIMILAR_CARDS_IN_A_PICTURE = 6
SIMILAR_CARDS_IN_A_TREE = 20
CARDS_IN_A_LAYER = 12
CARDS_IN_A_PICTURE = 80
LAYERS_IN_A_PICTURE = 21  # This is enough for ten steps in a row, with their artifacts.
_LAYERS_AT_EACH_END = 3
_CARDS_TO_SPARE = 3
_NUMBERS = re.compile(r"[0-9]+")
_NAMES_TO_LIST = 5
_NOTES_OF_A_GROUP = 4


@cycle_collector_paused()
def fold_for_picture(flow: Flow) -> Flow:
    """Shrink a picture by merging its boxes into groups.

    Similar boxes are merged first, then the middle of a long chain, then crowded columns.
    """
    flow = _fold_middle(fold_fan_outs(flow, SIMILAR_CARDS_IN_A_PICTURE))
    flow = _fold(flow, _crowds(flow, lambda card: (card.role, card.type), CARDS_IN_A_LAYER))
    flow = fold_layers(flow, CARDS_IN_A_LAYER)
    return fold_layers(flow) if len(flow.cards) > CARDS_IN_A_PICTURE else flow


def fold_layers(flow: Flow, limit: int = 1) -> Flow:
    """In each column, merge the steps into one box, and the artifacts into another.

    A set of `limit` boxes or fewer is left as it is.
    """
    return _fold(flow, _crowds(flow, lambda card: card.role == "step", limit))


@cycle_collector_paused()
def fold_fan_outs(flow: Flow, limit: int) -> Flow:
    """Merge each set of over `limit` similar boxes in a column, such as a grid search's runs."""
    layers = flow.layers()

    def likeness(card: Card) -> Hashable:
        named = card.role == "step" or card.value_id
        name = _NUMBERS.sub("", card.name) if named else ""
        return layers[card.id], card.role, card.type, name, card.state

    crowds = _crowds(flow, likeness, limit)
    return _fold(flow, [cards for cards in crowds if not _worth_telling_apart(cards)])


def _worth_telling_apart(cards: list[Card]) -> bool:
    """Whether the boxes fit in one column, and most of their titles differ by more than numbers."""
    if len(cards) > CARDS_IN_A_LAYER:
        return False
    return len({_NUMBERS.sub("", card.title) for card in cards}) > len(cards) / 2


def _crowds(flow: Flow, likeness: Callable[[Card], Hashable], limit: int) -> list[list[Card]]:
    """Group the boxes by column and `likeness(box)`. Return the groups larger than `limit`."""
    layers = flow.layers_from_end()
    alike: dict[Hashable, list[Card]] = defaultdict(list)
    for card, layer in zip(flow.cards.values(), layers.values(), strict=True):
        alike[layer, likeness(card)].append(card)
    return [cards for cards in alike.values() if len(cards) > limit]


def _fold(flow: Flow, crowds: list[list[Card]]) -> Flow:
    """Return the picture with each list in `crowds` merged into one box.

    Tagged boxes, roots and the steps that made them stay separate, if there are only a few.
    """
    spared = {card_id for cards in crowds for card_id in _landmarks(cards)}
    makers = {source for card_id in spared for source in flow.sources[card_id]}
    for cards in crowds if makers else ():
        spared.update(_if_few(card for card in cards if card.role == "step" and card.id in makers))
    rests = ([card for card in cards if card.id not in spared] for cards in crowds)
    return _replace_by_groups(flow, map(in_reading_order, rests if spared else crowds))


def _landmarks(cards: list[Card]) -> list[str]:
    """Return the ids of boxes to keep visible: tagged ones and roots, if there are only a few."""
    cards = [card for card in cards if card.tags or card.root]
    tagged = _if_few(card for card in cards if card.tags)
    return tagged + _if_few(card for card in cards if card.root and not card.members)


def _if_few(cards: Iterable[Card]) -> list[str]:
    ids = [card.id for card in cards]
    return ids if len(ids) <= _CARDS_TO_SPARE else []


def _fold_middle(flow: Flow) -> Flow:
    """Merge the middle columns of a long picture, except those with a few tagged or root boxes."""
    layers = flow.layers_from_end()
    count = max(layers.values(), default=0) + 1
    if count <= LAYERS_IN_A_PICTURE:
        return flow
    first, last = _LAYERS_AT_EACH_END - 1, count - _LAYERS_AT_EACH_END
    middle = [card for card in flow.cards.values() if first < layers[card.id] < last]
    kept = sorted({first, last, *(layers[card_id] for card_id in _landmarks(middle))})
    bands = {layer: low for low, high in pairwise(kept) for layer in range(low + 1, high)}
    band_of = {card.id: bands[layers[card.id]] for card in middle if layers[card.id] in bands}
    parts = _connected_parts(flow, band_of)
    return _replace_by_groups(flow, ([flow.cards[card_id] for card_id in part] for part in parts))


def _connected_parts(flow: Flow, band_of: dict[str, int]) -> Iterable[list[str]]:
    """Return lists of box ids that are joined by arrows and lie in the same band.

    A band is a range of columns to merge. `band_of` maps each box id to its band.
    """
    part_of: dict[str, str] = {}
    parts: dict[str, list[str]] = defaultdict(list)
    for start, band in band_of.items():
        pending = [] if start in part_of else [start]
        parts[part_of.setdefault(start, start)].append(start)
        while pending:
            card_id = pending.pop()
            for neighbour in (*flow.sources[card_id], *flow.targets[card_id]):
                if band_of.get(neighbour) == band and neighbour not in part_of:
                    part_of[neighbour] = start
                    pending.append(neighbour)
    return parts.values()


def _replace_by_groups(flow: Flow, crowds: Iterable[list[Card]]) -> Flow:
    """Replace each list of boxes by one group box.

    No path of arrows may leave a list and come back to it, because that would make a cycle.
    """
    groups: dict[str, Card] = {}
    group_of: dict[str, str] = {}
    for crowd in (crowd for crowd in crowds if len(crowd) > 1):
        group = _group([member for part in crowd for member in part.members or (part,)])
        groups[group.id] = group
        group_of.update(dict.fromkeys([card.id for card in crowd], group.id))
    if not group_of:
        return flow
    cards = {key: card for key, card in flow.cards.items() if key not in group_of} | groups
    names: dict[str, dict[str, dict[str, None]]] = {card_id: {} for card_id in cards}
    for card_id in flow.with_sources:
        target = group_of.get(card_id, card_id)
        for source_id, carried in flow.sources[card_id].items():
            if (source := group_of.get(source_id, source_id)) != target:
                on_arrow = names[target].setdefault(source, {})
                for name in carried:
                    on_arrow[name] = None
    return Flow(
        {card_id: cards[card_id] for card_id in sources_first(names)},
        {target: {source: list(on) for source, on in names[target].items()} for target in cards},
    )


def _group(members: list[Card]) -> Card:
    steps = [member for member in members if member.role == "step"]
    artifacts = [member for member in members if member.role != "step"] if steps else members
    leading = steps or artifacts
    group = Card(f"group of {members[0].id}", leading[0].role, "", members=members)
    names = Counter([member.name or member.type for member in leading])
    types = Counter(map(attrgetter("type"), leading))
    if len(names) == 1:
        group.name = leading[0].name
        group.title = f"{len(leading):,} × {next(iter(names))}"
    elif len(types) == 1 and not steps:
        group.title = f"{len(leading):,} × {leading[0].type}"
        group.notes = [arrow_label(list(names))]
    else:
        group.title = counted(len(leading), "step" if steps else "artifact")
        group.notes = _tally(names if steps else types)
    if len(types) == 1 and not group.title.endswith((leading[0].type, " steps")):
        group.type = "steps" if steps else leading[0].type
    if len(names) == 1 or (len(types) == 1 and not steps):
        group.params = _spreads([member.params for member in leading])
        group.metrics = _spreads([member.metrics for member in members])
    if steps and artifacts:
        group.notes.append(f"with {counted(len(artifacts), 'artifact')} between")
    elif artifacts:
        sizes = [member.size for member in members if member.size is not None]
        group.size = sum(sizes) if sizes else None
        if all(member.notes == members[0].notes for member in members):
            group.notes += [note + " each" * note[0].isdigit() for note in members[0].notes]
    _mark_members(group)
    return group


def _mark_members(group: Card) -> None:
    """Note on a group box which of its members are absent, tagged, noted, roots or at the limit."""
    marked = [
        card
        for card in group.members
        if card.state != "present"
        or (card.alerts or card.tags or card.user_notes or card.root or card.beyond)
    ]
    states = Counter(member.state for member in marked)
    for state in ABSENT_STATES:
        if states[state]:
            group.state = state
            group.alerts.insert(0, f"{state.upper()}: {states[state]:,} of {len(group.members):,}")
    alerts = (alert for member in marked for alert in member.alerts)
    if failed := [alert for alert in alerts if alert.startswith(FAILED)]:
        group.alerts.append(FAILED + counted(len(failed), "run"))
    if tags := [tag for member in marked for tag in member.tags]:
        group.notes.append(f"{counted(len(tags), 'tag')}: {arrow_label(tags)}")
    noted = Counter(pair for member in marked for pair in member.user_notes)
    # The rarest come first, since the one dataset with another licence is what a reader looks for.
    for (key, value), count in sorted(noted.items(), key=lambda item: (not item[0][0], item[1])):
        group.user_notes.append((key, f"{value} ({count:,} of {len(group.members):,})"))
    del group.user_notes[_NOTES_OF_A_GROUP:]
    if more := len(noted) - len(group.user_notes):
        group.notes.append(f"{counted(len(noted), 'note')}, {more:,} not shown")
    group.root = any(member.root for member in marked)
    group.beyond = sum(member.beyond for member in marked)


def _tally(names: Counter[str]) -> list[str]:
    lines = [name if count == 1 else f"{count:,} × {name}" for name, count in names.items()]
    if len(lines) > _NAMES_TO_LIST + 1:
        lines[_NAMES_TO_LIST - 2 : -2] = ["…"]
    return lines


def _spreads(settings: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """Return {name: a summary of its values} over many boxes' parameters or metrics.

    The names whose values vary come first.
    """
    values: dict[str, dict[object, None]] = defaultdict(dict)
    for setting in settings:
        for name, value in setting.items():
            values[name][value] = None
    ordered = sorted(values.items(), key=lambda item: len(item[1]) == 1)
    return {name: _spread(list(taken)) for name, taken in ordered}


def _spread(values: list[object]) -> object:
    """Summarize values as a range such as `1 … 9`, a short list, or a count."""
    if len(values) == 1:
        return values[0]
    # NaN differs from itself. It has no place in a range, so it is listed with the words.
    numbers = [value for value in values if isinstance(value, (int, float)) and value == value]
    has_words = len(numbers) < len(values)
    words = sorted(set(map(spell, values)) - set(map(spell, numbers))) if has_words else []
    if numbers:
        words.insert(0, " … ".join(dict.fromkeys(map(spell, (min(numbers), max(numbers))))))
    listed = ", ".join(words)
    return listed if clip(listed, 24) == listed else f"{len(values):,} values"
