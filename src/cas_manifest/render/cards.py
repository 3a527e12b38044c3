"""Turning objects into cards (boxes in a lineage picture): which get one, and what it says."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from cas_manifest.format.layout import short
from cas_manifest.format.runs import DEFAULTS, RUN_SOURCE, StoredRun
from cas_manifest.format.shapes import BUILT_IN, OUTPUT_RUN, OUTPUT_VALUE
from cas_manifest.render.graphs import (
    ABSENT_STATES,
    FAILED,
    Card,
    Flow,
    Object,
    Objects,
    run_of,
    sources_first,
)
from cas_manifest.render.wording import arrow_label, clip, in_natural_order
from cas_manifest.store.notes import Note
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.text import counted, printable, some_of

_TOO_MANY_BYTES = 2**80  # Only a malformed manifest, or endlessly repeated folders, reach this.
_ABSENT_SOURCE_WORDS = {"erased": "erased", "evicted": "evicted", "omitted": "left out"}
_LEVELS_TO_FLATTEN = 3
_ITEMS_TO_LIST = 12
_EMPTY = {type(None): "null", bool: "false", str: '""', list: "[]", dict: "{}"}
_CHARACTERS_IN_A_VALUE = 200
_name_order = lru_cache(1024)(in_natural_order)  # The same few field names recur on every box.


@dataclass(slots=True)
class _Contents:
    """The blob bytes in an object and its parts (such as files), and whether any is absent."""

    blob_bytes: int | None
    has_absent: bool
    sources: dict[str, list[str]] = field(default_factory=dict)
    noted: dict[Note, str] = field(default_factory=dict)
    """The notes on its parts, each with the name of that part."""

    def add(self, inner: "_Contents") -> None:
        for source, names in inner.sources.items():
            self.sources.setdefault(source, names)
        self.noted |= inner.noted
        if inner.blob_bytes is not None:
            self.blob_bytes = min((self.blob_bytes or 0) + inner.blob_bytes, _TOO_MANY_BYTES)
        self.has_absent |= inner.has_absent


@cycle_collector_paused()
def make_cards(
    objects: Objects, roots: Collection[str], notes: Mapping[str, list[Note]], *, raw: bool
) -> Flow:
    """Make the cards (picture boxes) and arrows for `objects`. `raw` gives every object a card."""
    parts = set() if raw else _ids_of_parts(objects, roots)
    shown = objects.keys() - parts if parts else objects.keys()
    flow = Flow({}, {})
    folded: dict[str, _Contents] = {}
    built_in = {key: obj for key, obj in objects.items() if obj.type in BUILT_IN}
    asked_as, given = ({}, {}) if raw else _recorded_tags(built_in, objects)
    unusual = parts.union(asked_as, notes)
    kinds_in = cache(lambda top: {objects[held].kind for held in held_by({top}, objects, ())})
    links = {object_id: obj.links for object_id, obj in objects.items()}
    for object_id in sources_first(links):
        obj = objects[object_id]
        # Most of a large lineage is users' manifests with no parts, recorded tags or notes.
        is_plain = obj.value and obj.type and obj.type not in BUILT_IN and object_id not in unusual
        if is_plain and parts.isdisjoint(obj.links):
            flow.cards[object_id] = _plain_card(object_id, obj, object_id in roots)
            flow.sources[object_id] = _plain_arrows(obj) if obj.links else {}
            continue
        contents = _Contents(obj.size if obj.kind == "blob" else None, obj.kind in ABSENT_STATES)
        for child, paths in obj.links.items():
            if not raw and obj.is_run and paths == [RUN_SOURCE]:
                continue
            if child in shown:
                names = paths if raw else [obj.name_of_link(path) for path in paths]
                contents.sources[child] = _distinct(names)
            else:
                contents.add(folded[child])
                for note in notes.get(child, ()):
                    contents.noted.setdefault(note, obj.name_of_link(paths[0]) if paths else "")
        if object_id not in shown:
            folded[object_id] = contents
            continue
        card = describe(object_id, obj) if raw else _whole_card(object_id, objects, contents, shown)
        card.tags = [*map(printable, obj.tags), *card.tags]
        _set_title(card, asked_as.get(object_id, ()), given.get(object_id, ()))
        card.root = object_id in roots
        if notes:
            card.user_notes = _user_notes(notes.get(object_id, []), contents.noted)
        if contents.has_absent:
            _note_absences(card, objects, held_by({object_id}, objects, shown))
        if obj.is_run and not raw:
            _note_source(card, obj, objects, kinds_in)
        flow.cards[object_id], flow.sources[object_id] = card, _in_order_of_names(contents.sources)
    if not raw:
        _move_metrics_to_outputs(flow, built_in, objects)
    _add_differing_defaults(flow, built_in)
    return flow


def _plain_card(object_id: str, obj: Object, is_root: bool) -> Card:
    """Build the box of a user's manifest that shows nothing but itself."""
    assert obj.value and obj.type is not None
    params, name = plain_fields(obj.value), obj.value.get("name")
    if type(name) is str:
        del params["name"]
    name, kind = printable(name) if type(name) is str else "", printable(obj.type)
    card = Card(object_id, "artifact", name, name, kind, obj.size, [], params, root=is_root)
    if obj.tags or not name.strip():
        card.tags = list(map(printable, obj.tags))
        _set_title(card, (), ())
    return card


def _plain_arrows(obj: Object) -> dict[str, list[str]]:
    return _in_order_of_names({child: _distinct(paths) for child, paths in obj.links.items()})


def _distinct(names: list[str]) -> list[str]:
    return [printable(names[0])] if len(names) == 1 else list(dict.fromkeys(map(printable, names)))


def _user_notes(own: list[Note], on_parts: Mapping[Note, str]) -> list[tuple[str, str]]:
    """Return a box's notes as keys and values. Messages come last, as pictures show only a few."""
    texts = dict.fromkeys(own, "")
    texts |= {note: f" (on {part})" for note, part in on_parts.items() if note not in texts}
    pairs = [(printable(note.key), printable(f"{note.value}{on}")) for note, on in texts.items()]
    return sorted(pairs, key=lambda pair: not pair[0])


def _recorded_tags(
    built_in: Objects, objects: Objects
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the tags that Runs recorded, as two maps from an object's id to tag names.

    The first has the tags by which runs loaded inputs. The second has those they set on outputs.
    """
    asked_as, given = defaultdict[str, list[str]](list), {}
    for object_id, obj in built_in.items():
        for child, paths in obj.links.items() if obj.is_run else ():
            tags = (obj.as_run.tag_of_input(obj.name_of_link(path)) for path in paths)
            asked_as[child] += () if objects[child].is_run else filter(None, tags)
        if obj.is_output and (run := obj.target_of(OUTPUT_RUN)):
            given[object_id] = objects[run].as_run.tags_of_output(obj.name)
    return asked_as, given


def _set_title(card: Card, asked_as: Collection[str], given: Collection[str]) -> None:
    """Set the title of a picture's box, and add a note about any tags that it once had.

    `asked_as` has the tags by which runs loaded the object, and `given` those that its run set.
    """
    former = dict.fromkeys(map(printable, (*asked_as, *given)))
    names = [name for name in former if name not in card.tags]
    card.title = next(filter(str.strip, [*card.tags, card.name, card.type]), "(no name)")
    if asked_as and not card.tags:
        card.title = names.pop(0)
        card.notes += [] if card.title.startswith("git:") else ["former tag"]
    if names:
        card.notes.append(f"was {arrow_label(names)}")


def _note_source(
    card: Card, run: Object, objects: Objects, kinds_in: Callable[[str], set[str]]
) -> None:
    if source := run.target_of(RUN_SOURCE):
        files, kinds = objects[source].field("files", int), kinds_in(source)
        size = "" if files is None else counted(files, "file")
        absences = (word for kind, word in _ABSENT_SOURCE_WORDS.items() if kind in kinds)
        state = next(absences, "not whole" if run.as_run.source_gaps else "")
        card.source = " ".join(filter(None, [printable(source[:7]), size, state and f"({state})"]))
        if "missing" in kinds:
            card.state = "missing"
            card.alerts.append("MISSING: source")


def held_by(tops: set[str], objects: Objects, shown: Collection[str]) -> set[str]:
    """Return `tops` and all ids that they reach through Refs, without entering any in `shown`."""
    held = set(tops)
    pending = list(held)
    while pending:
        for child in objects[pending.pop()].links:
            if child not in held and child not in shown:
                held.add(child)
                pending.append(child)
    return held


def _ids_of_parts(objects: Objects, roots: Collection[str]) -> set[str]:
    """Return the ids that get no box of their own, as all that refer to them hold them."""
    others = {key for key, obj in objects.items() if obj.kind != "manifest"}
    parts = {
        child
        for holder in objects.values()
        if holder.links and (holder.type in BUILT_IN or not others.isdisjoint(holder.links))
        for child, paths in holder.links.items()
        if _is_part_of(objects[child], holder, paths)
    }
    separate = [
        child
        for holder in (objects.values() if parts else ())
        for child, paths in holder.links.items()
        if child in parts and not _is_part_of(objects[child], holder, paths)
    ]
    return parts.difference(roots, separate)


def _is_part_of(child: Object, holder: Object, paths: list[str]) -> bool:
    """Whether `child` is drawn inside `holder`'s box. `paths` are the fields that refer to it."""
    if holder.is_output and paths == [OUTPUT_VALUE]:
        return not (child.is_output or child.is_run)
    if holder.is_run and paths == [RUN_SOURCE]:
        return True
    if child.tags or any(map(holder.works_from, paths)):
        return False
    if child.kind == "missing":  # It may have been a manifest, unless a data class holds it.
        return bool(holder.is_data)
    return child.kind != "manifest" or (holder.is_folder and child.is_folder)


def _whole_card(
    object_id: str, objects: Objects, contents: _Contents, shown: Collection[str]
) -> Card:
    """Build the picture box for an object and its parts. A step's output is shown as its value."""
    obj = objects[object_id]
    value_id = obj.target_of(OUTPUT_VALUE) if obj.is_output else None
    if value_id is None or objects[value_id].is_run:
        card = describe(object_id, obj)
    else:
        output_name = printable(obj.name)
        obj = objects[value_id]
        card = describe(object_id, obj)
        if card.name and output_name and card.name != output_name:
            card.notes.insert(0, card.name)
        card.name, card.value_id = output_name or card.name, value_id
        card.tags = [] if value_id in shown else list(map(printable, obj.tags))
    if not obj.is_run:
        stated = obj.stated_size
        if not (type(stated) is int and 0 <= stated < _TOO_MANY_BYTES):
            stated = None
        sizes = (stated, contents.blob_bytes, None if obj.is_output else obj.size)
        size = next((size for size in sizes if size is not None), None)
        card.size = None if size == _TOO_MANY_BYTES else size
    return card


def _note_absences(card: Card, objects: Objects, held: set[str]) -> None:
    """Add an alert such as `ERASED: 3 objects` to `card` if objects in `held` are absent."""
    for state in ABSENT_STATES:
        if absent := [object_id for object_id in held if objects[object_id].kind == state]:
            count, example = len(absent), card.id if card.id in absent else absent[0]
            what = counted(count, "object") if count > 1 else printable(short(example))
            card.state = state
            card.alerts.insert(0, state.upper() + ("" if example == card.id else f": {what}"))


def _in_order_of_names(sources: dict[str, list[str]]) -> dict[str, list[str]]:
    if len(sources) < 2:
        return sources
    return dict(sorted(sources.items(), key=lambda item: _name_order(" ".join(item[1]))))


def _move_metrics_to_outputs(flow: Flow, built_in: Objects, objects: Objects) -> None:
    """Show a run's metrics on its output, unless the picture has several outputs of that run."""
    outputs = (key for key, obj in built_in.items() if obj.is_output and key in flow.cards)
    runs = {output: run_of(objects, output) for output in outputs}
    output_counts = Counter(runs.values())
    for output, run in runs.items():
        if run in flow.cards and output_counts[run] == 1:
            flow.cards[output].metrics, flow.cards[run].metrics = flow.cards[run].metrics, {}


def _add_differing_defaults(flow: Flow, built_in: Objects) -> None:
    """Add a default parameter to a run's box if another run in the picture used another value."""
    runs = {key: obj.as_run for key, obj in built_in.items() if obj.is_run and key in flow.cards}
    if not any(DEFAULTS in run.params for run in runs.values()):
        return
    params = {key: plain_fields(run.all_params) for key, run in runs.items()}
    values = Counter(
        name
        for name, _ in {
            (name, str(value)) for own in params.values() for name, value in own.items()
        }
    )
    for key, own in params.items():
        if DEFAULTS in runs[key].params:  # A picture shows only the first few.
            differing = {name: value for name, value in own.items() if values[name] > 1}
            flow.cards[key].params = differing | flow.cards[key].params


def describe(object_id: str, obj: Object) -> Card:
    """Build a picture box from one object, without following Refs. The caller sets the title."""
    card = Card(object_id, "artifact", "", printable(obj.name), _type_of(obj), obj.size)
    if obj.is_run:
        card.role, card.type, card.size = "step", "step", None
        run = obj.as_run
        card.params, card.metrics = plain_fields(run.chosen_params), plain_fields(run.metrics)
        if obj.is_failed_run:
            cause = clip((run.error or "").partition("\n")[0], _CHARACTERS_IN_A_VALUE)
            card.alerts.append(printable(FAILED + cause))
        card.script = _script(run)
        if run.commit is not None:
            card.commit = f"commit {printable(run.commit[:7])}{' (dirty)' if run.dirty else ''}"
        card.notes = ["at a checkpoint"] * run.is_checkpoint + ["resumed"] * bool(run.resumed_from)
        card.notes += [f"reused {printable(short(run.reused))}"] if run.reused else []
        if run.imported_from:
            card.notes.append(f"imported from {printable(run.imported_from)}")
        card.notes += ["declared, not observed"] * bool(run.not_observed)
        card.notes += ["used the network or a server"] * bool(run.connections)
        card.notes += ["not all observed"] * any(text not in run.connections for text in run.unseen)
        if run.unread_inputs:
            card.notes.append(f"never read {some_of(list(map(str, run.unread_inputs)))}")
    elif obj.is_reference:
        files = obj.field("files", int)
        card.notes = [counted(files, "file")] if files and files > 1 else []
        card.notes.append("not stored")
    elif obj.is_data:
        card.role = "folder" if obj.is_folder else "artifact"
        card.notes = [printable(note)] if (note := _note(obj)) else []
    elif obj.value and not obj.is_output:
        card.params = plain_fields(obj.value)
        if obj.field("name", str) is not None:
            del card.params["name"]
    return card


def plain_fields(fields: dict[str, Any]) -> dict[str, object]:
    """Flatten fields into numbers and short texts with dotted names. Refs are left out."""
    flat: dict[str, object] = {}
    _flatten(fields, "", 1, flat)
    return flat


@lru_cache(1024)
def _dotted(prefix: str, key: str) -> str:
    return f"{prefix}{printable(key)}"


def _flatten(fields: dict[str, Any], prefix: str, level: int, flat: dict[str, object]) -> None:
    for key, value in fields.items():
        name, kind = _dotted(prefix, key), type(value)
        if kind is float or kind is int:
            flat[name] = value
        elif kind is str and value:
            flat[name] = printable(clip(value, _CHARACTERS_IN_A_VALUE))
        elif not value and kind in _EMPTY:
            flat[name] = _EMPTY[kind]
        elif (kind is dict and "hash_str" in value) or (kind is list and _holds_ref(value[0])):
            continue
        elif kind is dict and level < _LEVELS_TO_FLATTEN:
            _flatten(value, _dotted(name, "."), level + 1, flat)
        elif kind in (list, dict) and len(value) > _ITEMS_TO_LIST:
            flat[name] = f"({counted(len(value), 'item')})"
        else:
            text = json.dumps(value, ensure_ascii=False)
            flat[name] = printable(clip(text, _CHARACTERS_IN_A_VALUE))


def _is_ref(value: object) -> bool:
    return type(value) is dict and "hash_str" in value


def _holds_ref(value: object) -> bool:
    return _is_ref(value) or (type(value) is dict and any(map(_is_ref, value.values())))


def _type_of(obj: Object) -> str:
    if obj.type is None:
        return "blob" if obj.kind in ("blob", "omitted", "evicted", "erased") else "object"
    is_built_in = obj.is_data or obj.is_output or obj.is_reference
    return printable(obj.short_type if is_built_in else obj.type)


def _note(obj: Object) -> str:
    rows, columns = obj.field("rows", int), obj.field("columns", list)
    shape, files = obj.field("shape", list), obj.field("files", int)
    if obj.is_frame and rows is not None and columns is not None:
        return f"{counted(rows, 'row')} × {counted(len(columns), 'column')}"
    if obj.is_array and shape is not None:
        lengths = " × ".join(f"{length:,}" for length in shape if type(length) is int)
        return f"{lengths or 'scalar'} {obj.field('dtype', str) or ''}".strip()
    if obj.is_pickled:
        return str(obj.field("type", str) or "").rpartition(".")[2]
    return counted(files, "file") if obj.is_folder and files is not None else ""


def _script(run: StoredRun) -> str:
    words = [run.script, *(run.arguments or ())] if run.script else []
    line = clip(shlex.join(map(str, words)), _CHARACTERS_IN_A_VALUE)
    return printable(f"{line} by {run.user}".strip() if run.user else line)
