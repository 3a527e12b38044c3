"""Parameters and metrics as the plain JSON that a Run holds."""

import logging
import math
import os
from argparse import Namespace
from collections.abc import KeysView, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

from pydantic import BaseModel

from cas_manifest.errors import InvalidInputError, UnstorableError
from cas_manifest.format.manifest import encode_manifest, field_path, find_links, too_deep
from cas_manifest.format.shapes import RUN
from cas_manifest.models.encoding import check_refs_kept, encode_fields
from cas_manifest.provenance.configs import described, name_of, resolved, settings_of
from cas_manifest.ref import Ref
from cas_manifest.support.hashfs_types import HashAddress, HashFS

_MOST_ARRAY_ITEMS = 1000
_DEEPEST_OBJECT = 4
_NO_SETTINGS = (HashFS, logging.Logger, type(os.environ))


class _Values(BaseModel):
    params: Any = None
    metrics: Any = None


def snapshot(field: str, values: object, digest_length: int) -> tuple[dict[str, Any], set[str]]:
    """`params` or `metrics` as they will be stored, and the ids that they refer to.

    It is taken when they are given: a value that cannot be stored is then refused before the work
    is done, and one that is changed later stays as it was.
    """
    given = resolved(values)
    if field == "params" and not isinstance(given, Mapping):
        given = settings_of(given)
    if not isinstance(given, Mapping):
        raise InvalidInputError(
            f"{field} must be a dict, not {type(values).__name__}. "
            "vars(), dataclasses.asdict() or model_dump() makes one."
        )
    plain: dict[str, Any] = {}
    for name, value in given.items():
        check_name(f"A name in {field}", name)
        try:
            holder = _Values(**{field: {name: _simplified(value, field_path(field, name))}})
        except RecursionError:
            raise too_deep() from None
        encoded = encode_fields(holder, ())
        check_refs_kept(holder, (), find_links(encoded, digest_length), digest_length)
        plain |= encoded[field]
    encode_manifest(RUN, plain)
    return plain, {link.id for link in find_links({field: plain}, digest_length)}


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"{what} must be a string that is not empty, not {name!r:.80}.")


class Owner(NamedTuple):
    """The object of a method, which may also hold data."""

    value: Any


def _simplified(value: Any, path: str, inside: tuple[int, ...] = ()) -> Any:
    """`inside` are the objects that hold it. What those hold and JSON cannot is only named."""
    if isinstance(value, HashAddress):  # As a tuple it would be stored as a list, not a Ref.
        return Ref(value)
    if isinstance(value, Owner):
        return _simplified(value.value, path, (id(value),))
    if value is None or isinstance(value, str | int | float | Ref):
        return value
    by_its_class = f"<{name_of(type(value))}>"
    is_a_collection = isinstance(value, Mapping | Sequence | KeysView | ValuesView)
    is_too_much = len(inside) > _DEEPEST_OBJECT or (
        is_a_collection and len(value) > _MOST_ARRAY_ITEMS
    )
    if inside and (id(value) in inside or is_too_much or isinstance(value, _NO_SETTINGS)):
        return by_its_class
    if isinstance(value, bytes | bytearray):
        return by_its_class if inside else value
    value = vars(value) if isinstance(value, Namespace) else resolved(value)
    if isinstance(value, Mapping):
        keys = {key: _key(key) for key in value}
        if inside and not all(map(_has_a_json_form, keys.values())):
            return by_its_class
        return {
            keys[key]: _simplified(item, field_path(path, str(key)), inside)
            for key, item in value.items()
        }
    if isinstance(value, Sequence | KeysView | ValuesView):
        return [_simplified(item, f"{path}[{index}]", inside) for index, item in enumerate(value)]
    if name := name_of(value):
        return name
    if _is_small_array(value):
        items = value.tolist()
        return _simplified(items, path, inside) if isinstance(items, list) else items
    if inside and (hasattr(value, "__next__") or hasattr(value, "shape")):
        return by_its_class
    if hasattr(value, "__next__"):
        raise UnstorableError(f"{path} is an iterator, which storing would use up. Pass a list.")
    if _has_a_json_form(value):
        return value
    if hasattr(value, "shape"):
        limit = f" of over {_MOST_ARRAY_ITEMS:,} items" if _is_array(value) else ""
        raise UnstorableError(
            f"{path} holds a {type(value).__name__}{limit}, which is data and no setting. Store it "
            "with Array.dump or Frame.dump and keep a Ref, or in a run call save."
        )
    description = described(value) if path.startswith("params") else None
    if description is None:
        return by_its_class if inside else value
    return _simplified(description, path, (*inside, id(value)))


def _key(key: object) -> object:
    """JSON has no tuples as keys, which a table of class weights or sizes may have."""
    plain = isinstance(key, tuple) and all(isinstance(each, str | int | float) for each in key)
    return str(key) if plain and not isinstance(key, HashAddress) else name_of(key) or key


def _has_a_json_form(value: Any) -> bool:
    try:
        encode_fields(_Values(params=value), ())
    except UnstorableError:
        return False
    return True


def _is_array(value: Any) -> bool:
    """Such as a tensor that holds a loss, or a frame's columns. A Series would lose its index."""
    if not all(hasattr(value, name) for name in ("tolist", "shape", "dtype")):
        return False
    return getattr(value.dtype, "kind", "f") in "biufUO" and not hasattr(value, "to_dict")


def _is_small_array(value: Any) -> bool:
    return _is_array(value) and math.prod(value.shape) <= _MOST_ARRAY_ITEMS
