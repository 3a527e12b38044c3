"""Which of a model's fields are stored."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

Exclusion = Collection[Any] | None
"""Names of fields, or as in pydantic a dict from each to True or to what to leave out inside it."""


def stored_fields(model: BaseModel, exclude: Exclusion = ()) -> Iterator[tuple[str, Any]]:
    """The name and value of each, in order."""
    return _without(_fields(model), [exclude]) if exclude else _fields(model)


def _fields(model: BaseModel) -> Iterator[tuple[str, Any]]:
    values = model.__dict__
    for name in _names(type(model)):
        if name in values:
            yield name, values[name]
    if model.__pydantic_extra__:
        yield from model.__pydantic_extra__.items()


@lru_cache(maxsize=1024)
def _names(cls: type[BaseModel]) -> tuple[str, ...]:
    settings: Any = cls.model_config.get("fields") or {}  # pydantic 1's other place for `exclude`
    hidden = {name for name, each in settings.items() if type(each) is dict and each.get("exclude")}
    return tuple(
        name for name, field in cls.model_fields.items() if not (field.exclude or name in hidden)
    )


def _without(items: Iterable[tuple[Any, Any]], rules: list[Any], length: int = 0) -> Iterator[Any]:
    """`items` less what any of `rules` leaves out. `length` is a list's, for negative indexes."""
    for key, item in items:
        spellings = (key, "__all__", key - length) if length else (key, "__all__")
        inner = [
            rule[each] if isinstance(rule, Mapping) else True
            for rule in rules
            for each in spellings
            if each in rule
        ]
        if not any(each is True or each is ... for each in inner):
            yield key, _pruned(item, [each for each in inner if each])


def _pruned(value: Any, rules: list[Any]) -> Any:
    if not rules:
        return value
    if isinstance(value, BaseModel):
        kept = dict(_without(_fields(value), rules))
        value = copy.copy(value)  # still a model, so that its serializers apply
        for values in (value.__dict__, value.__pydantic_extra__ or {}):
            remaining = {name: kept[name] for name in values if name in kept}
            values.clear()
            values.update(remaining)
    elif isinstance(value, Mapping):
        return dict(_without(value.items(), rules))
    elif isinstance(value, list | tuple | deque):
        return [item for _, item in _without(enumerate(value), rules, len(value))]
    return value
