"""The conditions of `--where`, such as `metrics.auc>=0.9`."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from cas_manifest.errors import InvalidInputError, UnknownNameError
from cas_manifest.format.manifest import ABSENT, as_dict, field_path, ref_target
from cas_manifest.format.shapes import shape_of
from cas_manifest.graph.index import Index
from cas_manifest.graph.names import resolve
from cas_manifest.graph.notes import subject_of
from cas_manifest.ref import Ref
from cas_manifest.store.notes import Note, in_force, read_notes
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashAddress
from cas_manifest.support.waiting import log

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r'((?:\["(?:[^"\\]|\\.)*"\]|[^=!<>])++)(==?|!=|<=?|>=?)(.*)', re.DOTALL)
_SIGN_REVERSED = re.compile(r"=[<>]\s*[-.\d]").match
_POSITION = re.compile(r"\[(\d{1,9})\](.*)", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}

Where = str | Iterable[str] | Mapping[str, Any]


class Filter:
    """Tests the fields of manifests against all the conditions in `where`."""

    def __init__(self, store: Store, where: Where) -> None:
        self._length = store.layout.digest_length
        self.notes = cache(partial(read_notes, store))
        self._conditions = list(_conditions(store, where))
        self.paths = [test.path for test in self._conditions]
        self._unseen = set(self.paths)

    def values_if_met(
        self, index: Index, object_id: str, value: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Return the value at each condition's path, or None unless every condition holds."""
        fields = _Fields(index, self._length, self.notes)
        found = {path: fields.at(object_id, value, path) for path in self.paths}
        self._unseen = {path for path in self._unseen if found[path] is ABSENT}
        if not all(test.holds(found[test.path]) for test in self._conditions):
            return None
        return {path: fields.plain(item) for path, item in found.items()}

    def note_unseen_fields(self, nothing: str) -> str | None:
        """Warn of a field in `where` that no tested manifest had, as it may be a typo.

        `nothing` starts the warning, as in "No run". The warning is also returned.
        """
        if not self._unseen:
            return None
        hint = "A field is a whole path, such as metrics.auc."
        log.warning("%s", warning := f"{nothing} has the field {min(self._unseen)!r}. {hint}")
        return warning


class _NoteText(str):
    """A note's value. It equals only the same text, but is ordered as a number if it is one."""


class _Conflict(list[_NoteText]):
    """The values of a key on which notes from different stores disagree. Any may meet a test."""


@dataclass
class _Condition:
    """One condition such as `n=1`. `readings` are the ways to parse its value: here 1 and '1'."""

    store: Store
    path: str
    sign: str
    readings: list[Any]
    _target: str | None = None

    def holds(self, value: Any) -> bool:
        if value is ABSENT:
            return False
        if isinstance(value, _Conflict):
            return any(map(self.holds, value))
        if isinstance(value, _NoteText):
            is_ordered = self.sign in _ORDERS and _json_type(_readings(value)[-1]) is float
            value = _readings(value)[-1] if is_ordered else str(value)
        if order := _ORDERS.get(self.sign):
            return any(
                order(value, wanted)
                for wanted in self.readings
                if _json_type(value) is _json_type(wanted) in (str, float)
            )
        return self._equals(value) == (self.sign != "!=")

    def _equals(self, value: Any) -> bool:
        if target := ref_target(value, self.store.layout.digest_length):
            name = self.readings[0]
            if not isinstance(name, str | Ref | HashAddress):
                return False
            try:
                self._target = self._target or resolve(self.store, name).id
            except UnknownNameError:
                if len(self.readings) == 1:  # Otherwise it may mean a number or null.
                    raise
                self._target = "none"
            return target == self._target
        return any(
            _json_type(value) is _json_type(wanted)
            and (value == wanted or (value != value and wanted != wanted))
            for wanted in self.readings
        )


def _json_type(value: Any) -> type[Any]:
    """Return the type of `value` for comparisons. An int counts as a float; a bool does not."""
    return float if type(value) is int else type(value)


def _conditions(store: Store, where: Where) -> Iterator[_Condition]:
    if isinstance(where, Mapping):
        for path, wanted in where.items():
            yield _Condition(store, str(path), "=", [_as_stored(path, wanted)])
        return
    for text in [where] if isinstance(where, str) else where or ():
        match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
        if not match or not match[1].strip() or _SIGN_REVERSED(match[2] + match[3]):
            raise InvalidInputError(
                f"{text!r} is no condition. Write FIELD=VALUE, such as params.C=0.1, or compare "
                "with !=, <, <=, > or >=."
            )
        path, sign, value = map(str.strip, match.groups())
        yield _Condition(store, path, sign, _readings(value))


def _readings(text: str) -> list[Any]:
    if text in _PYTHON_WORDS:
        return [text, _PYTHON_WORDS[text]]
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return [text, parse(text)]
    return [text]


def _as_stored(path: str, wanted: Any) -> Any:
    if isinstance(wanted, Ref | HashAddress):
        return wanted
    try:
        return json.loads(json.dumps(wanted, default=operator.methodcaller("tolist")))
    except (AttributeError, TypeError, ValueError):
        raise InvalidInputError(
            f"{path} cannot be compared with {wanted!r:.80}. Give the value as JSON holds it."
        ) from None


@dataclass
class _Fields:
    """Looks up a path such as `run.params.C` in a manifest's fields, following Refs on the way.

    Where an artifact has no such field, the rest of the path may be `KEY` or `notes.KEY` of a note.
    """

    index: Index
    digest_length: int
    notes: Callable[[], dict[str, list[Note]]]

    def of(self, object_id: str) -> dict[str, Any]:
        return shape_of(self.index.node(object_id).manifest).value or {}

    def plain(self, value: Any) -> Any:
        """Return the target id if `value` is a Ref. Otherwise return `value` unchanged."""
        if isinstance(value, _NoteText):
            return str(value)
        if isinstance(value, _Conflict):
            return list(map(str, value))
        return ref_target(value, self.digest_length) or value

    def at(self, object_id: str, value: Any, path: str) -> Any:
        rest = path if path.startswith("[") else f".{path}"
        passed = [(object_id, rest)]
        while rest and value is not ABSENT:
            found = self._step(value, rest)
            if found[0] is ABSENT and (target := ref_target(value, self.digest_length)):
                passed.append((target, rest))
                found = (ABSENT, "") if "blob_size" in value else self._step(self.of(target), rest)
            value, rest = found
        return self._noted(passed) if value is ABSENT and self.notes() else value

    def _noted(self, passed: list[tuple[str, str]]) -> Any:
        """Look for a note at each artifact that a path led through, under the rest of the path."""
        for object_id, rest in passed:
            notes = self.notes().get(subject_of(object_id, self.index.node), [])
            current = in_force(notes)
            for key in filter(None, (rest[1:], rest.removeprefix(".notes."))):
                if texts := [_NoteText(note.value) for note in current if note.key == key]:
                    return texts[0] if len(texts) == 1 else _Conflict(texts)
        return ABSENT

    def _step(self, value: Any, path: str) -> tuple[Any, str]:
        if isinstance(value, list) and (match := _POSITION.fullmatch(path)):
            position = int(match[1])
            return (value[position] if position < len(value) else ABSENT), match[2]
        # A key may itself hold a dot, so match whole keys against the path, longest first.
        for key in sorted(as_dict(value), key=len, reverse=True):
            for start in (f".{key}", field_path("_", key)[1:]):
                if path.startswith(start) and path[len(start) :][:1] in ("", ".", "["):
                    return value[key], path[len(start) :]
        return ABSENT, ""
