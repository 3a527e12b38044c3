"""Encoding a pydantic model's fields as plain JSON, exactly as pydantic 1 did.

Pydantic 2 writes times and floats differently and drops a subclass's fields, so it is asked only
about fields that have a serializer of their own, and about types that are unknown here.
A model's own `dict` method is used. `json_encoders` applies only to types that are unknown here.
"""

import copy
import dataclasses
import datetime as dt
import decimal
import enum
import json
import re
import sys
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, get_args

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.functional_serializers import PlainSerializer, WrapSerializer
from pydantic_core import PydanticSerializationError

from cas_manifest.errors import UnstorableError
from cas_manifest.format.layout import digest_of
from cas_manifest.format.manifest import MAX_NESTING, Link, field_path, too_deep
from cas_manifest.ref import BlobRef, Ref

_PLAIN = frozenset({str, int, float, bool, type(None)})
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
Exclusion = Collection[Any] | None
"""The fields to leave out: their names, or a nested dict as in pydantic's `exclude`."""


class _UnknownTypeError(UnstorableError):
    """A value of a type that is unknown here, which pydantic may still be able to serialize."""


def encode_fields(model: BaseModel, exclude: Exclusion) -> dict[str, Any]:
    """The fields of `model` as plain JSON, for the `value` of its manifest."""
    try:
        value = _Encoder(model.model_config.get("json_encoders") or {}).model(model, "", 1, exclude)
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, dict):
        raise UnstorableError(f"{type(model).__name__} must serialize to a dict to be stored.")
    return value


def encode_value(value: Any) -> Any:
    """Convert `value` to the plain JSON data that a manifest would hold for it."""
    return _Encoder({}).value(value, "value", 1)


@lru_cache(maxsize=1024)
def adapter_for(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def resolved_fields(cls: type[BaseModel]) -> dict[str, FieldInfo]:
    """The fields of `cls` with forward references resolved, which pydantic does on first use."""
    if not cls.__pydantic_complete__:
        cls.model_rebuild(raise_errors=False)
    return cls.model_fields


def check_refs_kept(
    model: BaseModel, exclude: Exclusion, links: list[Link], digest_length: int
) -> None:
    """Raise if a Ref in `model` is missing from `links`, the Refs found in the model's JSON.

    A custom pydantic serializer can cause that, and gc would then delete the Ref's target.
    """
    stored = {link.id for link in links}
    for name, value in stored_fields(model, exclude):
        for ref in _refs_in(value):
            if (digest_of(ref.hash_str, digest_length) or ref.hash_str) not in stored:
                raise UnstorableError(
                    f"The field {name} of {type(model).__name__} holds {ref}, which its stored "
                    "form would hide, so gc would delete the target. "
                    'A serializer must leave a Ref as {"hash_str": id}.'
                )


class _Encoder:
    def __init__(self, json_encoders: Mapping[Any, Any]) -> None:
        self._json_encoders = json_encoders

    def model(self, model: BaseModel, path: str, depth: int, exclude: Exclusion = ()) -> Any:
        if type(model).dict is not BaseModel.dict:  # 0.4.1 stored an overridden `dict()`.
            return self.value(model.dict(exclude=_for_pydantic(exclude)), path, depth)
        whole, custom = _custom_serializers(type(model))
        if whole:
            return self.value(_dump(model, path, exclude), path, depth)
        if isinstance(model, RootModel):
            return self.value(_dump(model, path) if custom else model.root, path, depth)
        encoded = {}
        for name, value in stored_fields(model, exclude):
            here = field_path(path, name)
            if name in custom:
                value = _dump(model, here, exclude, include={name}).get(name)
            try:
                encoded[name] = self.value(value, here, depth + 1)
            except _UnknownTypeError as unknown:
                try:
                    dumped = _dump(model, here, exclude, include={name}, mode="json")
                except UnstorableError:
                    raise UnstorableError(str(unknown)) from None
                encoded[name] = dumped.get(name)
        return encoded

    def value(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if depth > MAX_NESTING + 1:
            raise too_deep()
        if kind is BlobRef:
            return {"hash_str": value.hash_str, "blob_size": value.blob_size}
        if isinstance(value, BaseModel):
            return self.model(value, path, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._mapping(_dataclass_fields(value), path, depth)
        if isinstance(value, Mapping):
            return self._mapping(value.items(), path, depth)
        if isinstance(value, _SEQUENCES + _SETS):
            items = []  # A comprehension would add a stack frame to each level of nesting.
            for index, item in enumerate(value):
                items.append(self.value(item, f"{path}[{index}]", depth + 1))
            return sorted(items, key=_set_order) if isinstance(value, _SETS) else items
        return self.value(self._scalar(value, path), path, depth + 1)

    def _mapping(self, items: Iterable[tuple[Any, Any]], path: str, depth: int) -> dict[str, Any]:
        encoded: dict[str, Any] = {}
        for key, item in items:
            text = key if type(key) is str else self._key(key, path, depth)
            if text in encoded:
                raise UnstorableError(f"Two keys of {path} would both be stored as {text!r}.")
            encoded[text] = self.value(item, field_path(path, text), depth + 1)
        return encoded

    def _key(self, key: Any, path: str, depth: int) -> str:
        if next(_refs_in(key), None):
            raise UnstorableError(
                f"{path} has a Ref as a dict key, which JSON would hide from gc. "
                "Use a list of pairs, or make the Ref the value."
            )
        plain = self.value(key, path, depth)
        if type(plain) not in _PLAIN:
            raise UnstorableError(
                f"{path} has the key {key!r}, and JSON keys are text. Use a list of pairs."
            )
        return plain if isinstance(plain, str) else json.dumps(plain)

    def _scalar(self, value: Any, path: str) -> Any:
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, str | int | float):
            return json.loads(json.dumps(value))  # This makes a subclass its plain base type.
        if isinstance(value, dt.date | dt.time):
            return value.isoformat()
        if isinstance(value, dt.timedelta):
            return value.total_seconds()
        if isinstance(value, decimal.Decimal | uuid.UUID | PurePath):
            return str(value)
        if isinstance(value, bytes | bytearray):
            with suppress(UnicodeDecodeError):
                return value.decode()
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
            return float(value) if value.dtype.kind == "f" else value.item()
        return self._other(value, path)

    def _other(self, value: Any, path: str) -> Any:
        # `json_encoders` never apply to the types above: 0.4.1 ignored them, and ids must not move.
        for base in type(value).__mro__[:-1]:
            if encoder := self._json_encoders.get(base):
                return encoder(value)
        if isinstance(value, bytes | bytearray):
            raise _UnknownTypeError(
                f"{path} holds bytes that are not UTF-8. Put them as a blob, and keep a Ref."
            )
        if isinstance(value, Iterator):
            raise UnstorableError(f"{path} is an iterator, which storing would use up. Use a list.")
        if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
            return value.pattern
        # Give pydantic only this value. It would write the rest of the field differently.
        kind: type = type(value)
        with suppress(PydanticUserError, PydanticSerializationError, TypeError, UnicodeError):
            if isinstance(text := adapter_for(kind).dump_python(value, mode="json"), str):
                return text
        raise _UnknownTypeError(
            f"{path} holds a {type(value).__name__}, which has no JSON form. "
            "Store it as an artifact of its own, and keep a Ref."
        )


def _for_pydantic(exclude: Exclusion) -> Any:
    return exclude if isinstance(exclude, Mapping) else set(exclude or ())


def _dump(model: BaseModel, path: str, exclude: Exclusion = (), **options: Any) -> Any:
    options["exclude"] = _for_pydantic(exclude)
    try:
        return model.model_dump(by_alias=False, round_trip=True, warnings=False, **options)
    except (PydanticSerializationError, TypeError, UnicodeError) as error:
        raise UnstorableError(
            f"{path or type(model).__name__} cannot be stored: {error}"
        ) from error


def _set_order(item: Any) -> tuple[int, Any, str]:
    if isinstance(item, int | float) and item == item:
        return 0, item, ""
    return (1, item, "") if isinstance(item, str) else (2, 0, json.dumps(item))


def _dataclass_fields(value: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]


@lru_cache(maxsize=1024)
def _custom_serializers(cls: type[BaseModel]) -> tuple[bool, frozenset[str]]:
    """Return (whether `cls` has a model serializer, the fields with custom serializers)."""
    decorators = cls.__pydantic_decorators__
    serializers = decorators.field_serializers.values()
    named = {name for serializer in serializers for name in serializer.info.fields}
    return bool(decorators.model_serializers), frozenset(
        name
        for name, field in resolved_fields(cls).items()
        if {name, "*"} & named or _mentions_serializer([field.annotation, *field.metadata])
    )


def _mentions_serializer(annotations: Iterable[Any]) -> bool:
    return any(
        isinstance(hint, PlainSerializer | WrapSerializer) or _mentions_serializer(get_args(hint))
        for hint in annotations
    )


def _refs_in(value: Any) -> Iterator[Ref]:
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Ref):
            yield value
        elif isinstance(value, BaseModel):
            pending += [item for _, item in stored_fields(value)]
        elif isinstance(value, Mapping):
            pending += [*value.keys(), *value.values()]
        elif isinstance(value, _SEQUENCES + _SETS):
            pending += value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            pending += [item for _, item in _dataclass_fields(value)]
        elif not isinstance(value, type | enum.Enum) and not callable(value):
            pending += getattr(value, "__dict__", {}).values()


def stored_fields(model: BaseModel, exclude: Exclusion = ()) -> Iterable[tuple[str, Any]]:
    """Return (name, value) for each field of `model` that is not excluded, in order."""
    values = model.__dict__
    fields = [(name, values[name]) for name in _names(type(model)) if name in values]
    fields += (model.__pydantic_extra__ or {}).items()
    return _without(fields, [exclude]) if exclude else fields


@lru_cache(maxsize=1024)
def _names(cls: type[BaseModel]) -> tuple[str, ...]:
    settings: Any = cls.model_config.get("fields") or {}  # Pydantic 1 also took `exclude` here.
    hidden = {name for name, rule in settings.items() if type(rule) is dict and rule.get("exclude")}
    return tuple(
        name for name, field in cls.model_fields.items() if not (field.exclude or name in hidden)
    )


def _without(items: Iterable[tuple[Any, Any]], rules: list[Any], length: int = 0) -> Iterator[Any]:
    """Yield the (key, item) pairs that remain after applying pydantic's `exclude` `rules`.

    For a list, pass its `length` so that rules may use negative indexes.
    """
    for key, item in items:
        spellings = (key, "__all__", key - length) if length else (key, "__all__")
        inner = [
            rule[spelling] if isinstance(rule, Mapping) else True
            for rule in rules
            for spelling in spellings
            if spelling in rule
        ]
        if not any(rule is True or rule is ... for rule in inner):
            yield key, _pruned(item, [rule for rule in inner if rule])


def _pruned(value: Any, rules: list[Any]) -> Any:
    if not rules:
        return value
    if isinstance(value, BaseModel):
        kept = dict(_without(stored_fields(value), rules))
        value = copy.copy(value)  # It stays a model, so that its serializers still apply.
        for values in (value.__dict__, value.__pydantic_extra__ or {}):
            remaining = {name: kept[name] for name in values if name in kept}
            values.clear()
            values.update(remaining)
    elif isinstance(value, Mapping):
        return dict(_without(value.items(), rules))
    elif isinstance(value, list | tuple | deque):
        return [item for _, item in _without(enumerate(value), rules, len(value))]
    return value
