"""One card that stands for many, and what it says of them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

from cas_manifest.render.model.flow import ABSENT_STATES, Card, Flow
from cas_manifest.render.model.wording import arrow_label, clip, spell
from cas_manifest.support.text import counted

_NAMES_TO_LIST = 5


def merge(flow: Flow, crowds: Iterable[Sequence[str]]) -> Flow:
    """`flow` with a group in place of each crowd. No path may leave a crowd and come back."""
    cards = dict(flow.cards)
    homes: dict[str, str] = {}
    for crowd in crowds:
        parts = [cards.pop(each) for each in crowd]
        group = _group([member for part in parts for member in part.members or [part]])
        cards[group.id] = group
        homes.update(dict.fromkeys(crowd, group.id))
    if not homes:
        return flow
    names: dict[str, dict[str, dict[str, None]]] = {each: {} for each in cards}
    for source, target, carried in flow.arrows():
        source, target = homes.get(source, source), homes.get(target, target)
        if source != target:
            names[target].setdefault(source, {}).update(dict.fromkeys(carried))
    return Flow(
        {each: cards[each] for each in TopologicalSorter(names).static_order()},
        {each: {source: list(on) for source, on in names[each].items()} for each in cards},
    )


def _group(members: list[Card]) -> Card:
    steps = [member for member in members if member.role == "step"]
    artifacts = [member for member in members if member.role != "step"]
    leading = steps or artifacts
    group = Card(f"group of {members[0].id}", leading[0].role, "", members=members)
    names = Counter(member.name or member.type for member in leading)
    types = Counter(member.type for member in leading)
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
    _mark(group)
    return group


def _mark(group: Card) -> None:
    """Show the members' absences, tags, roots and cut-off neighbours on their group."""
    states = Counter(member.state for member in group.members)
    for state in ABSENT_STATES:
        if states[state]:
            group.state = state
            group.alerts.insert(0, f"{state.upper()}: {states[state]:,} of {len(group.members):,}")
    if tags := [tag for member in group.members for tag in member.tags]:
        group.notes.append(f"{counted(len(tags), 'tag')}: {arrow_label(tags)}")
    group.root = any(member.root for member in group.members)
    group.beyond = sum(member.beyond for member in group.members)


def _tally(names: Counter[str]) -> list[str]:
    lines = [name if count == 1 else f"{count:,} × {name}" for name, count in names.items()]
    if len(lines) > _NAMES_TO_LIST + 1:
        lines[_NAMES_TO_LIST - 2 : -2] = ["…"]
    return lines


def _spreads(settings: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """For each name, the values that it takes. Those that vary come first."""
    values: dict[str, dict[object, None]] = {}
    for each in settings:
        for name, value in each.items():
            values.setdefault(name, {})[value] = None
    ordered = sorted(values.items(), key=lambda item: len(item[1]) == 1)
    return {name: _spread(list(taken)) for name, taken in ordered}


def _spread(values: list[object]) -> object:
    if len(values) == 1:
        return values[0]
    numbers = [each for each in values if isinstance(each, int | float)]
    numbers = [each for each in numbers if isinstance(each, int) or not math.isnan(each)]
    words = sorted({spell(each) for each in values} - {spell(each) for each in numbers})
    if numbers:
        words.insert(0, " … ".join(dict.fromkeys(map(spell, (min(numbers), max(numbers))))))
    listed = ", ".join(words)
    return listed if clip(listed, 24) == listed else f"{len(values):,} values"
