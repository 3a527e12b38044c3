"""Asking for some of a value's columns or tensors."""

from collections.abc import Collection, Iterable
from typing import Any

from cas_manifest.errors import InvalidInputError
from cas_manifest.support.text import some_of


def chosen(what: str, wanted: Iterable[Any], present: Collection[Any]) -> list[Any]:
    if isinstance(wanted, str):
        raise InvalidInputError(f"Give a list of {what}s, such as [{wanted!r}].")
    names = list(wanted)
    for name in names:
        if name not in present:
            known = some_of(list(map(repr, present))) or "none"
            raise InvalidInputError(f"There is no {what} {name!r}. There are: {known}.")
    return names
