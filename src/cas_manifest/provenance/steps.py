"""Functions whose every call is recorded as a run."""

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, overload

from pydantic import BaseModel

from cas_manifest.errors import InvalidInputError, SourceError, UnstorableError
from cas_manifest.files.fingerprints import full_location
from cas_manifest.format.manifest import field_path
from cas_manifest.provenance.configs import name_of, settings_of
from cas_manifest.provenance.manifests import Reference
from cas_manifest.provenance.recording import Classes, Recorder, record_run
from cas_manifest.provenance.saving import Serializer, check_serializer
from cas_manifest.provenance.values import check_name, snapshot
from cas_manifest.ref import Ref
from cas_manifest.stores.opening import as_store
from cas_manifest.support.hashfs_types import HashAddress, HashFS

Function = Callable[..., Any]
Serializers = Serializer | Mapping[str, Serializer] | None

_RETURNS_LATER = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


@overload
def step(
    fs: HashFS,
    name: str | None = None,
    *,
    output: str = "result",
    serializer: Serializers = None,
    classes: Classes = (),
    source: bool = True,
) -> Callable[[Function], Callable[..., Ref]]: ...
@overload
def step(
    fs: HashFS,
    name: str | None = None,
    *,
    output: tuple[str, ...] | list[str],
    serializer: Serializers = None,
    classes: Classes = (),
    source: bool = True,
) -> Callable[[Function], Callable[..., tuple[Ref, ...]]]: ...
def step(
    fs: HashFS,
    name: str | None = None,
    *,
    output: str | tuple[str, ...] | list[str] = "result",
    serializer: Serializers = None,
    classes: Classes = (),
    source: bool = True,
) -> Callable[[Function], Function]:
    """Record each call of a function or method as a run, and return the Ref of its Output.

    A Ref or HashAddress among the arguments, also in a list, tuple or dict, arrives unpacked and
    becomes an input. The other arguments, defaults included, become parameters, and a `Path` is
    also referred to. What the function returns is saved as `output`. Given several names, it
    returns as many values and the call as many Refs. `serializer`, which may be a dict by output,
    and `classes` are those of `save` and `load`.
    """
    digest_length = as_store(fs).layout.digest_length
    several = isinstance(output, tuple | list)
    serializers = _serializers(
        [output] if isinstance(output, str) or not several else output, serializer
    )
    classes = list(classes)

    def decorate(function: Function) -> Function:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        title = name or getattr(function, "__name__", type(function).__name__)
        if any(test(function) for test in _RETURNS_LATER):
            raise InvalidInputError(
                f"{title} returns before its work is done, so it cannot be a step. "
                "Use record_run inside it."
            )
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Ref | tuple[Ref, ...]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with record_run(fs, title, _params(bound, digest_length), source=source) as run:
                _load_inputs(run, bound, classes)
                result = function(*bound.args, **bound.kwargs)
                values = _unpacked(title, result, list(serializers)) if several else [result]
                for (each, its), value in zip(serializers.items(), values, strict=True):
                    run.save(each, value, its)
            refs = tuple(run.outputs[each] for each in serializers)
            return refs if several else refs[0]

        return call

    return decorate


def _serializers(outputs: Sequence[Any], given: Serializers) -> dict[str, Serializer | None]:
    for each in outputs:
        check_name("An output's name", each)
    if not outputs or len(set(outputs)) < len(outputs):
        raise InvalidInputError(f"Give each output its own name, not {outputs!r:.80}.")
    by_name = dict(given) if isinstance(given, Mapping) else dict.fromkeys(outputs, given)
    for each, serializer in by_name.items():
        check_serializer(serializer)
        if each not in outputs:
            raise InvalidInputError(f"A serializer is given for {each!r}, which is no output.")
    return {each: by_name.get(each) for each in outputs}


def _unpacked(title: str, result: Any, names: list[str]) -> Sequence[Any]:
    if isinstance(result, Mapping) and result.keys() == set(names):
        return [result[each] for each in names]
    if isinstance(result, tuple | list) and len(result) == len(names):
        return result
    size = f" of {len(result)}" if isinstance(result, tuple | list | dict) else ""
    raise InvalidInputError(
        f"{title} must return {', '.join(names)}: a tuple in that order, or a dict with those "
        f"keys. It returned a {type(result).__name__}{size}."
    )


def _params(bound: inspect.BoundArguments, digest_length: int) -> dict[str, Any]:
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


def _load_inputs(run: Recorder, bound: inspect.BoundArguments, classes: Classes) -> None:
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

    load = functools.partial(run.load, classes=classes)
    for key, value in bound.arguments.items():
        name = "" if _is_keywords(bound, key) else key
        _replaced(value, name, refer, os.PathLike)
        bound.arguments[key] = _replaced(value, name, load)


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
    if isinstance(value, Ref | HashAddress):
        return True
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(items) and all(map(_only_artifacts, items))
    return False


def _replaced(
    value: Any, path: str, replace: Callable[[str, Any], Any], kind: Any = Ref | HashAddress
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
