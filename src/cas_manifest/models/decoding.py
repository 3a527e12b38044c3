"""Making pydantic 2 read classes and stored fields as pydantic 1 read them.

JSON keeps no types, so a value in a union loads as the first member that would be stored in the
same way. A `list` member goes before a tuple or a set, and pydantic chooses among models that have
the same fields.
"""

import collections.abc
import dataclasses
import enum
import json
import types
import typing
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar, cast, get_type_hints

from pydantic import BaseModel, PydanticUserError, RootModel

from cas_manifest.models.encoding import adapter_for, encode_value, resolved_fields

_RENAMED_SETTINGS = {
    "allow_population_by_field_name": "validate_by_name",
    "anystr_lower": "str_to_lower",
    "anystr_strip_whitespace": "str_strip_whitespace",
    "anystr_upper": "str_to_upper",
    "max_anystr_length": "str_max_length",
    "min_anystr_length": "str_min_length",
    "orm_mode": "from_attributes",
    "validate_all": "validate_default",
}
_UNIONS = (typing.Union, types.UnionType)
_NO_MATCH = object()


def rename_settings(config: Any) -> None:
    """Rename pydantic 1's settings, which pydantic 2 would ignore with a warning."""
    for old, new in _RENAMED_SETTINGS.items():
        if old in config:
            config[new] = config.pop(old)
    if "allow_mutation" in config:
        config["frozen"] = not config.pop("allow_mutation")


def make_fields_optional(cls: type[BaseModel]) -> None:
    """As in pydantic 1, default `Optional[X]` fields to None, and let `x: X = None` hold None."""
    changed = False
    for field in cls.model_fields.values():
        annotation: Any = field.annotation
        if _is_nullable(annotation):
            if field.is_required():
                field.default, changed = None, True
        elif field.default is None and not isinstance(annotation, typing.ForwardRef):
            field.annotation, changed = cast(Any, typing.Optional)[annotation], True
    if changed and cls.__pydantic_complete__:
        cls.model_rebuild(force=True, raise_errors=False)


def with_optional_fields(cls: type[BaseModel], data: dict[str, Any], *, by_alias: bool) -> Any:
    """Return `data` adjusted so that `cls` treats missing and None fields as pydantic 1 did."""
    implied, defaulted = _optional_fields(cls, by_alias)
    if not (implied or defaulted):
        return data
    data = {key: item for key, item in data.items() if not (item is None and key in defaulted)}
    for keys in implied:
        if not any(key in data for key in keys):
            data[keys[0]] = None
    return data


@lru_cache(maxsize=1024)
def _optional_fields(cls: type[BaseModel], by_alias: bool) -> tuple[list[list[str]], set[str]]:
    """Return (input keys to set to None if missing, input keys to drop if they are None).

    The first lists [alias, name] for each `Optional` field with no default. The second has the
    aliases and names of fields like `x: int = None`, for which pydantic 2 refuses None.
    """
    implied, defaulted = [], set()
    for name, field in cls.model_fields.items():
        alias = field.validation_alias if by_alias else None
        if alias is not None and not isinstance(alias, str):
            continue
        keys = [alias, name] if alias else [name]
        nullable = _is_nullable(field.annotation)
        if (nullable or isinstance(field.annotation, TypeVar)) and field.is_required():
            implied.append(keys)
        elif not nullable and field.default is None:
            defaulted.update(keys)
    return implied, defaulted


def _parts_of(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Split an annotation into its type and arguments, ignoring any `Annotated` around it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    return _parts_of(arguments[0]) if origin is Annotated else (origin or annotation, arguments)


def _is_nullable(annotation: Any) -> bool:
    kind, arguments = _parts_of(annotation)
    if kind in _UNIONS or kind is Literal:
        return any(map(_is_nullable, arguments))
    return any(kind is nullable for nullable in (Any, object, None, type(None)))


def decode_fields(cls: type[BaseModel], fields: dict[str, Any]) -> dict[str, Any]:
    """Turn stored `fields` into the input from which pydantic 2 builds a `cls`."""
    declared = resolved_fields(cls)
    # A custom `__init__` validates the input again, and expects aliases in place of names.
    by_alias = cls.__pydantic_custom_init__ and not cls.model_config.get("validate_by_name")
    decoded = {}
    for name, item in with_optional_fields(cls, fields, by_alias=False).items():
        if field := declared.get(name):
            item = _decode(field.annotation, item)
            name = (by_alias and field.alias) or name
        decoded[name] = item
    return decoded


def _decode(annotation: Any, value: Any) -> Any:
    if value is None or type(value) is annotation:
        return value
    kind, arguments = _parts_of(annotation)
    if kind in _UNIONS:
        return _decode_union(arguments, value)
    if kind is str and type(value) in (int, float, bool):
        return str(value)  # Defaults are not validated, so one may have been stored as a number.
    if not isinstance(kind, type) or kind is BaseModel:
        return value
    if issubclass(kind, RootModel):
        return _decode(resolved_fields(kind)["root"].annotation, value)
    if type(value) is dict:
        if issubclass(kind, BaseModel):
            return decode_fields(kind, value)
        if issubclass(kind, collections.abc.Mapping) and len(arguments) == 2:
            keys, items = arguments
            return {_decode_key(keys, key): _decode(items, item) for key, item in value.items()}
        if hints := _record_fields(cast(Any, kind)):
            return {key: _decode(hints.get(key, Any), item) for key, item in value.items()}
    elif type(value) is list and (hints := _record_fields(cast(Any, kind))):
        return [*map(_decode, hints.values(), value), *value[len(hints) :]]
    elif type(value) is list and arguments:
        if kind is tuple and arguments[-1] is not ...:
            return [*map(_decode, arguments, value), *value[len(arguments) :]]
        if issubclass(kind, collections.abc.Collection):
            return [_decode(arguments[0], item) for item in value]
    return value


@lru_cache(maxsize=1024)
def _record_fields(kind: type) -> dict[str, Any]:
    """The types of the fields of a dataclass, a `TypedDict` or a `NamedTuple`."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple):
        with suppress(NameError, TypeError):  # Only pydantic can resolve some names.
            return get_type_hints(kind)
    return {}


def _decode_union(members: tuple[Any, ...], value: Any) -> Any:
    """Decode `value` as the first type in a union that would encode back to the same JSON.

    Pydantic 2 would pick the `str` of a `datetime | str`, and so return a time as text.
    """
    members = tuple(member for member in members if member is not type(None))
    if len(members) == 1:
        return _decode(members[0], value)
    for member in members:
        kind, arguments = _parts_of(member)
        if _may_take(member, value):
            rivals = [other for other in members if _may_take(other, value)]
            return _decode(member, value) if len(rivals) == 1 else value
        is_scalar = isinstance(kind, type) and not arguments and not issubclass(kind, BaseModel)
        if kind is Literal or is_scalar:
            match = _if_stored_as(kind if is_scalar else member, value)
            if match is not _NO_MATCH:
                return match
    return value


def _may_take(member: Any, value: Any) -> bool:
    """Whether the JSON `value` has exactly the type `member`, one of the types in a union.

    If `member` is a pydantic model, `value` must be a dict whose keys are that model's fields.
    """
    kind, _ = _parts_of(member)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return type(value) is dict and value.keys() == kind.model_fields.keys()
    return kind is type(value)


def _decode_key(annotation: Any, key: str) -> Any:
    if annotation is str:
        return key
    kind, arguments = _parts_of(annotation)
    for member in arguments if kind in _UNIONS else (kind,):
        if member is str:
            break
        if member is int or (isinstance(member, type) and issubclass(member, enum.Enum)):
            for stored in _meanings(key):
                if (match := _if_stored_as(member, stored)) is not _NO_MATCH:
                    return match
    return key


def _meanings(key: str) -> list[Any]:
    """The values that a JSON key may stand for: its text, and any number that it spells."""
    with suppress(ValueError):
        if json.dumps(number := json.loads(key)) == key and isinstance(number, int | float):
            return [key, number]
    return [key]


def _if_stored_as(kind: Any, stored: Any) -> Any:
    """Parse `stored` as the type `kind`, or return `_NO_MATCH`.

    The parsed value counts only if encoding it gives `stored` again.
    """
    with suppress(ValueError, TypeError, PydanticUserError):
        value = adapter_for(kind).validate_python(stored)
        again = encode_value(value)
        if type(again) is type(stored) and again == stored:
            return value
    return _NO_MATCH
