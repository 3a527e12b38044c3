"""Which objects get a card and what it says, and which fold into the card of what holds them."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from cas_manifest.format.ids import short
from cas_manifest.format.shapes import OUTPUT_RUN, OUTPUT_VALUE
from cas_manifest.graph.reader import cycle_collector_paused
from cas_manifest.render.model.flow import ABSENT_STATES, Card, Flow
from cas_manifest.render.model.objects import Object, Objects
from cas_manifest.render.model.wording import clip, in_natural_order
from cas_manifest.support.text import counted, printable

_TOO_MANY_BYTES = 2**80  # Only a malformed manifest, or endless repeats, can come to this.
_LEVELS_TO_FLATTEN = 3
_ITEMS_TO_LIST = 12
_CHARACTERS_IN_A_VALUE = 200


@dataclass(slots=True)
class _Contents:
    """What an object and all that folds into it amount to."""

    sources: dict[str, list[str]] = field(default_factory=dict)
    blob_bytes: int | None = None
    has_absent: bool = False

    def add(self, inner: "_Contents") -> None:
        for source, names in inner.sources.items():
            self.sources.setdefault(source, names)
        if inner.blob_bytes is not None:
            self.blob_bytes = min((self.blob_bytes or 0) + inner.blob_bytes, _TOO_MANY_BYTES)
        self.has_absent |= inner.has_absent


@cycle_collector_paused()
def make_cards(objects: Objects, roots: Collection[str], *, raw: bool) -> Flow:
    """The cards of `objects`. With `raw`, each object has one."""
    shown = set(objects) if raw else _with_a_card(objects, roots)
    flow = Flow({}, {})
    folded: dict[str, _Contents] = {}
    links = {each: found.links for each, found in objects.items()}
    for each in TopologicalSorter(links).static_order():
        found = objects[each]
        contents = _Contents(blob_bytes=found.size if found.kind == "blob" else None)
        contents.has_absent = found.kind in ABSENT_STATES
        for child, paths in found.links.items():
            if child in shown:
                names = paths if raw else [found.name_of_link(path) for path in paths]
                contents.sources[child] = list(dict.fromkeys(map(printable, names)))
            else:
                contents.add(folded[child])
        if each not in shown:
            folded[each] = contents
            continue
        card = describe(each, found) if raw else _whole_card(each, objects, contents, shown)
        card.tags = [*map(printable, found.tags), *card.tags]
        card.title = next(filter(str.strip, [*card.tags, card.name, card.type]), "(no name)")
        card.root = each in roots
        if contents.has_absent:
            _note_absences(card, objects, held_by({each}, objects, shown))
        flow.cards[each], flow.sources[each] = card, _in_order_of_names(contents.sources)
    if not raw:
        _move_metrics_to_outputs(flow, objects)
    return flow


def held_by(tops: set[str], objects: Objects, every_card: Collection[str]) -> set[str]:
    """These ids, and those of all that folds into their cards."""
    held = set(tops)
    pending = list(held)
    while pending:
        for child in objects[pending.pop()].links:
            if child not in held and child not in every_card:
                held.add(child)
                pending.append(child)
    return held


def _with_a_card(objects: Objects, roots: Collection[str]) -> set[str]:
    shown = set(roots)
    referred: set[str] = set()
    for holder in objects.values():
        referred.update(holder.links)
        shown.update(
            child
            for child, paths in holder.links.items()
            if not _folds(objects[child], holder, paths)
        )
    return shown | (objects.keys() - referred)


def _folds(child: Object, holder: Object, paths: list[str]) -> bool:
    if holder.is_output and paths == [OUTPUT_VALUE]:
        return not (child.is_output or child.is_run)
    if child.tags or any(map(holder.works_from, paths)):
        return False
    if child.kind == "missing":  # It may have been a manifest, unless a data class holds it.
        return bool(holder.is_data)
    return child.kind != "manifest" or (holder.is_folder and child.is_folder)


def _whole_card(each: str, objects: Objects, contents: _Contents, shown: set[str]) -> Card:
    """The card of an object with all that folds into it. An Output is shown as its value."""
    found = objects[each]
    value_id = found.target_of(OUTPUT_VALUE) if found.is_output else None
    if value_id is None or objects[value_id].is_run:
        card = describe(each, found)
    else:
        output_name = printable(found.name)
        found = objects[value_id]
        card = describe(each, found)
        if card.name and output_name and card.name != output_name:
            card.notes.insert(0, card.name)
        card.name, card.value_id = output_name or card.name, value_id
        card.tags = [] if value_id in shown else list(map(printable, found.tags))
    if not found.is_run:
        stated = found.stated_size
        if not (type(stated) is int and 0 <= stated < _TOO_MANY_BYTES):
            stated = None
        sizes = (stated, contents.blob_bytes, None if found.is_output else found.size)
        size = next((size for size in sizes if size is not None), None)
        card.size = None if size == _TOO_MANY_BYTES else size
    return card


def _note_absences(card: Card, objects: Objects, held: set[str]) -> None:
    """An object counts once, however many of a folder's subfolders list it."""
    for state in ABSENT_STATES:
        if absent := [each for each in held if objects[each].kind == state]:
            count, example = len(absent), card.id if card.id in absent else absent[0]
            what = counted(count, "object") if count > 1 else printable(short(example))
            card.state = state
            card.alerts.insert(0, state.upper() + ("" if example == card.id else f": {what}"))


def _in_order_of_names(sources: dict[str, list[str]]) -> dict[str, list[str]]:
    if len(sources) < 2:
        return sources
    return dict(sorted(sources.items(), key=lambda item: in_natural_order(" ".join(item[1]))))


def _move_metrics_to_outputs(flow: Flow, objects: Objects) -> None:
    """A run's metrics go with its output if only one is shown, and else stay on the step."""
    made = (each for each in flow.cards if objects[each].is_output)
    runs = {each: objects[each].target_of(OUTPUT_RUN) for each in made}
    outputs = Counter(runs.values())
    for each, run in runs.items():
        if run in flow.cards and outputs[run] == 1 and objects[run].is_run:
            flow.cards[each].metrics, flow.cards[run].metrics = flow.cards[run].metrics, {}


def describe(object_id: str, found: Object) -> Card:
    """A card for one object alone, without its title."""
    card = Card(
        object_id, "artifact", "", printable(found.name), type=_type_of(found), size=found.size
    )
    if found.is_run:
        card.role, card.type, card.size = "step", "step", None
        card.params = plain_fields(found.field("params", dict) or {})
        card.metrics = plain_fields(found.field("metrics", dict) or {})
        card.commit = _commit(found.field("code", dict) or {})
        return card
    if found.is_data:
        card.role = "folder" if found.is_folder else "artifact"
        card.notes = [printable(note)] if (note := _note(found)) else []
    elif found.value and not found.is_output:
        card.params = plain_fields(found.value)
        if found.field("name", str) is not None:
            del card.params["name"]
    return card


def plain_fields(fields: dict[str, Any], prefix: str = "", level: int = 1) -> dict[str, object]:
    """Numbers and printable text under dotted names. Refs are left to the arrows."""
    flat: dict[str, object] = {}
    for key, value in fields.items():
        name = prefix + printable(key)
        if _is_ref(value) or (type(value) is list and value and _holds_ref(value[0])):
            continue
        if type(value) is dict and value and level < _LEVELS_TO_FLATTEN:
            flat |= plain_fields(value, f"{name}.", level + 1)
        elif type(value) in (int, float):
            flat[name] = value
        elif type(value) in (list, dict) and len(value) > _ITEMS_TO_LIST:
            flat[name] = f"({counted(len(value), 'item')})"
        else:
            text = value if type(value) is str and value else json.dumps(value, ensure_ascii=False)
            flat[name] = printable(clip(text, _CHARACTERS_IN_A_VALUE))
    return flat


def _is_ref(value: object) -> bool:
    return type(value) is dict and "hash_str" in value


def _holds_ref(value: object) -> bool:
    return _is_ref(value) or (type(value) is dict and any(map(_is_ref, value.values())))


def _type_of(found: Object) -> str:
    if found.type is None:
        return "blob" if found.kind in ("blob", "omitted") else "object"
    return printable(found.short_type if found.is_data or found.is_output else found.type)


def _note(found: Object) -> str:
    rows, columns = found.field("rows", int), found.field("columns", list)
    shape, files = found.field("shape", list), found.field("files", int)
    if found.is_frame and rows is not None and columns is not None:
        return f"{counted(rows, 'row')} × {counted(len(columns), 'column')}"
    if found.is_array and shape is not None:
        lengths = " × ".join(f"{each:,}" for each in shape if type(each) is int)
        return f"{lengths or 'scalar'} {found.field('dtype', str) or ''}".strip()
    if found.is_pickled:
        return str(found.field("type", str) or "").rpartition(".")[2]
    return counted(files, "file") if found.is_folder and files is not None else ""


def _commit(code: dict[str, Any]) -> str:
    commit = code.get("commit")
    if type(commit) is not str:
        return ""
    return f"commit {printable(commit[:7])}{' (dirty)' if code.get('dirty') else ''}"
