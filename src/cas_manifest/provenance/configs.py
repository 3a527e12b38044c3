"""What training scripts pass as settings and JSON has no form for."""

import dataclasses
import functools
import inspect
import io
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from pydantic import BaseModel

_LONGEST_DESCRIPTION = 10_000


def resolved(value: Any) -> Any:
    """An OmegaConf config as plain containers. What it cannot resolve stays as it was written."""
    omegaconf = sys.modules.get("omegaconf")
    if not (omegaconf and isinstance(value, omegaconf.Container)):
        return value
    written = omegaconf.OmegaConf.to_container(value)
    if not isinstance(written, dict | list):
        return written
    for key in written if isinstance(written, dict) else range(len(written)):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            written[key] = resolved(value[key])
    return written


def name_of(value: Any) -> str | None:
    """The name of a class, a function, a module, a dtype, a device or an open file."""
    kind = type(value)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, io.IOBase):
        return name if isinstance(name := getattr(value, "name", None), str) else None
    if kind.__name__.lower().endswith(("dtype", "device")) and " at 0x" not in str(value):
        return str(value)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "layout", "memory_format"):
        return str(value)
    if isinstance(value, type) or inspect.isroutine(value) or kind.__name__ == "ufunc":
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        name = name or getattr(value, "__name__", None)
        return f"{module}.{name}" if name and module not in (None, "builtins") else name
    return None


def settings_of(value: Any) -> dict[str, Any] | None:
    """The fields of a config object. None for anything else."""
    if isinstance(value, type) or hasattr(value, "shape"):
        return None
    if isinstance(value, BaseModel):
        return {name: item for name, item in value if not _is_excluded(value, name)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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
        if inspect.ismemberdescriptor(item) or not hasattr(item, "__get__")
    }
    found |= getattr(value, "__dict__", {})
    return {name: item for name, item in found.items() if not name.startswith("_")} or None


def _is_excluded(model: BaseModel, name: str) -> bool:
    return bool(getattr(type(model).model_fields.get(name), "exclude", False))


def described(value: Any) -> Any:
    """What tells this setting from another, such as an estimator, a loss or a transform."""
    kind = type(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return settings_of(value)
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    is_config = hasattr(kind, "get_params") or hasattr(kind, "to_dict")
    if not is_config and kind.__module__ != "types":
        text = repr(value)
        # An address differs in every run, and a Ref in text would be hidden from gc.
        if len(text) <= _LONGEST_DESCRIPTION and " at 0x" not in text and "Ref(" not in text:
            return text
    settings = settings_of(value)
    return None if settings is None else {"class": name_of(kind), **settings}
