"""Turning parameters and metrics, config objects included, into the JSON that a Run holds."""

import dataclasses
import functools
import inspect
import io
import logging
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import KeysView, Mapping, Sequence, ValuesView
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel

from cas_manifest.errors import InvalidInputError, UnstorableError
from cas_manifest.format.manifest import encode_manifest, field_path, find_links, too_deep
from cas_manifest.format.shapes import RUN
from cas_manifest.masking.secret_patterns import is_a_secret_variable
from cas_manifest.models.encoding import check_refs_kept, encode_fields
from cas_manifest.ref import Ref
from cas_manifest.support.hashfs_types import HashAddress, HashFS

_MOST_ARRAY_ITEMS = 1000
_DEEPEST_OBJECT = 4
_NO_SETTINGS = (HashFS, logging.Logger, type(os.environ))
_LONGEST_DESCRIPTION = 10_000
_VARIABLES = re.compile(r"oc\.env: *(\w+)").findall
_HAVE_DTYPES = ("numpy", "pandas", "torch", "jax", "jaxlib", "tensorflow", "mlx")


class _Values(BaseModel):
    params: Any = None
    metrics: Any = None


def snapshot(field: str, values: object, digest_length: int) -> tuple[dict[str, Any], set[str]]:
    """Return a JSON copy of `values`, and the ids of the Refs in it.

    `field` is "params" or "metrics". Copying at once refuses an unstorable value before the work is
    done, and keeps later changes to a value out of the record.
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
    """Marks a parameter as the `self` of a method that is a step.

    Any part of it that JSON cannot hold is recorded as its class name, and raises no error.
    """

    value: Any


def _simplified(value: Any, path: str, inside: tuple[int, ...] = ()) -> Any:
    """Simplify a value for JSON encoding. `inside` has the `id()` of each enclosing object.

    Inside an object, a value that JSON cannot hold is replaced by the name of its class.
    """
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
    if _is_array(value) and math.prod(value.shape) <= _MOST_ARRAY_ITEMS:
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
    description = _described(value) if path.startswith("params") else None
    if description is None:
        return by_its_class if inside else value
    return _simplified(description, path, (*inside, id(value)))


def _key(key: object) -> object:
    """Convert a dict's key to text if it is a tuple or a class, which JSON does not allow."""
    plain = isinstance(key, tuple) and all(isinstance(part, str | int | float) for part in key)
    return str(key) if plain and not isinstance(key, HashAddress) else name_of(key) or key


def _has_a_json_form(value: Any) -> bool:
    try:
        encode_fields(_Values(params=value), ())
    except UnstorableError:
        return False
    return True


def _is_array(value: Any) -> bool:
    """Whether `value` is an array or tensor that `tolist` converts without loss (not a Series)."""
    if not all(hasattr(value, name) for name in ("tolist", "shape", "dtype")):
        return False
    return getattr(value.dtype, "kind", "f") in "biufUO" and not hasattr(value, "to_dict")


def resolved(value: Any) -> Any:
    """Convert an OmegaConf config to plain containers, and return any other value unchanged.

    Interpolations are resolved, except broken ones and those that read a secret variable.
    """
    omegaconf = sys.modules.get("omegaconf")
    if not (omegaconf and isinstance(value, omegaconf.Container)):
        return value
    written = omegaconf.OmegaConf.to_container(value)
    if not isinstance(written, dict | list):
        return written
    for key in written if isinstance(written, dict) else range(len(written)):
        names = _VARIABLES(written[key]) if isinstance(written[key], str) else ()
        with suppress(omegaconf.errors.OmegaConfBaseException):
            if not any(map(is_a_secret_variable, names)):
                written[key] = resolved(value[key])
    return written


def name_of(value: Any) -> str | None:
    """Return the name of a class, function, module, dtype, device or open file; otherwise None."""
    kind = type(value)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, io.IOBase):
        return name if isinstance(name := getattr(value, "name", None), str) else None
    endings = ("dtype", "device", "layout", "memory_format", "datetime64", "timedelta64")
    library = kind.__module__.partition(".")[0]
    if library in _HAVE_DTYPES and kind.__name__.lower().endswith(endings):
        return str(value)
    if isinstance(value, type) or inspect.isroutine(value) or kind.__name__ == "ufunc":
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        name = name or getattr(value, "__name__", None)
        return f"{module}.{name}" if name and module not in (None, "builtins") else name
    return None


def settings_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a config object, such as a dataclass, or None if it has none."""
    if isinstance(value, type) or hasattr(value, "shape"):
        return None
    if isinstance(value, BaseModel):
        excluded = {name for name, field in type(value).model_fields.items() if field.exclude}
        return {name: item for name, item in value if name not in excluded}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    for method, arguments in (("get_params", [False]), ("to_dict", []), ("_asdict", [])):
        if callable(getattr(type(value), method, None)):
            with suppress(TypeError):
                return dict(getattr(value, method)(*arguments))
    # A class's own attributes count, as in `class Config: rate = 0.1`.
    kinds = (kind for kind in reversed(type(value).__mro__) if kind is not object)
    defaults = {name: item for kind in kinds for name, item in vars(kind).items()}
    found = {
        name: getattr(value, name, None) if inspect.ismemberdescriptor(item) else item
        for name, item in defaults.items()
        if inspect.ismemberdescriptor(item) or not (hasattr(item, "__get__") or name[0] == "_")
    }
    found |= getattr(value, "__dict__", {})
    return {
        name: item
        for name, item in found.items()
        if not name.startswith("_") or (type(item) in (bool, int, float, str) and name[:2] != "__")
    } or None


def _described(value: Any) -> Any:
    """Describe an object such as an estimator or a loss by its settings. None if it has none."""
    kind = type(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return settings_of(value)
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    if hasattr(kind, "initial_seed"):
        return {"class": name_of(kind), "seed": value.initial_seed()}
    settings, text = settings_of(value), repr(value)
    # An address differs in every run, and a Ref in text would be hidden from gc.
    is_telling = len(text) <= _LONGEST_DESCRIPTION and " at 0x" not in text and "Ref(" not in text
    if settings is None:
        return text if is_telling else f"<{name_of(kind)}>" if hasattr(kind, "get_state") else None
    # A PyTorch module keeps its layers and its class weights apart from its attributes.
    settings |= getattr(value, "_buffers", {})
    if is_telling and getattr(value, "_modules", None):
        settings["layers"] = text
    return {"class": name_of(kind), **settings}
