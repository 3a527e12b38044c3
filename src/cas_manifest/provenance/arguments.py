"""Sorting the arguments of a step into inputs, parameters and paths."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from cas_manifest.errors import InvalidInputError, SourceError, UnstorableError
from cas_manifest.files.fingerprints import full_location
from cas_manifest.format.manifest import field_path
from cas_manifest.provenance.configs import name_of, settings_of
from cas_manifest.provenance.manifests import Reference
from cas_manifest.provenance.recording import Recorder
from cas_manifest.provenance.values import snapshot
from cas_manifest.ref import Ref
from cas_manifest.support.hashfs_types import HashAddress

_ARTIFACT = Ref | HashAddress


def with_inputs(
    bound: inspect.BoundArguments, value_of: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """The arguments, with what `value_of` gives for the name and the Ref of each input."""
    return {
        key: _replaced(value, "" if _is_keywords(bound, key) else key, value_of)
        for key, value in bound.arguments.items()
    }


def refer_to_paths(run: Recorder, bound: inspect.BoundArguments) -> None:
    def refer(name: str, path: os.PathLike[str]) -> os.PathLike[str]:
        if os.path.exists(path):  # Otherwise it is where something will be written.
            try:
                run.reference(name, path)
            except SourceError as error:
                warnings.warn(f"The record lacks the content of {name}. {error}", stacklevel=1)
                kind = "folder" if os.path.isdir(path) else "file"
                run._refer(
                    name, Reference(location=full_location(path), kind=kind, fingerprint=None)
                )
        return path

    for key, value in bound.arguments.items():
        _replaced(value, "" if _is_keywords(bound, key) else key, refer, os.PathLike)


def params_of(bound: inspect.BoundArguments, digest_length: int) -> dict[str, Any]:
    def storable(value: Any) -> bool:
        try:
            snapshot("params", {"self": value}, digest_length)
        except (InvalidInputError, UnstorableError):
            return False
        return True

    params = {
        key: _replaced(value, key, lambda path, ref: None)
        for key, value in _by_name(bound)
        if not _only_artifacts(value)
    }
    # An object also holds what is no setting, such as a model, a logger or the store.
    if next(iter(bound.arguments), None) == "self" and "self" in params:
        owner = params["self"]
        if not (isinstance(owner, BaseModel) or is_dataclass(owner)) or not storable(owner):
            params["self"] = {"class": name_of(type(owner))} | {
                key: value if storable(value) else f"<{name_of(type(value))}>"
                for key, value in (settings_of(owner) or {}).items()
            }
    return params


def _is_keywords(bound: inspect.BoundArguments, key: str) -> bool:
    return bound.signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD


def _by_name(bound: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    """The arguments, with those in `**kwargs` under their own names."""
    for key, value in bound.arguments.items():
        if _is_keywords(bound, key):
            yield from value.items()
        elif bound.signature.parameters[key].kind is not inspect.Parameter.VAR_POSITIONAL or value:
            yield key, value


def _only_artifacts(value: Any) -> bool:
    if isinstance(value, _ARTIFACT):
        return True
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(items) and all(map(_only_artifacts, items))
    return False


def _replaced(
    value: Any, path: str, replace: Callable[[str, Any], Any], kind: Any = _ARTIFACT
) -> Any:
    """`value` with each `kind` in it replaced. Without any, it is the caller's own object."""
    if isinstance(value, kind):
        return replace(path, value)
    if isinstance(value, dict):
        fields = {
            key: _replaced(item, field_path(path, str(key)), replace, kind)
            for key, item in value.items()
        }
        if all(fields[key] is item for key, item in value.items()):
            return value
        changed = copy.copy(value)  # A copy keeps a subclass, such as OrderedDict.
        for key, item in fields.items():
            changed[key] = item
        return changed
    if isinstance(value, list | tuple):
        items = [
            _replaced(item, f"{path}[{index}]", replace, kind) for index, item in enumerate(value)
        ]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else getattr(value, "_make", type(value))(items)
    return value
