"""Functions whose every call is recorded as a run."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.manifest import field_path
from cas_manifest.provenance.recording import Classes, Serializer, check_serializer, record_run
from cas_manifest.provenance.values import check_name
from cas_manifest.ref import Ref
from cas_manifest.stores.opening import as_store
from cas_manifest.support.hashfs_types import HashAddress, HashFS

_RETURNS_LATER = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


def step(
    fs: HashFS,
    name: str | None = None,
    *,
    output: str = "result",
    serializer: Serializer | None = None,
    classes: Classes = (),
) -> Callable[[Callable[..., Any]], Callable[..., Ref]]:
    """Record each call of a function as a run, and return the Ref of its Output.

    A Ref or HashAddress among the arguments, also in a list, tuple or dict, arrives unpacked and
    becomes an input. The other arguments, defaults included, become parameters. What the function
    returns is saved as `output`. `serializer` and `classes` are those of `save` and `load`.
    """
    as_store(fs)
    check_name("An output's name", output)
    check_serializer(serializer)
    classes = list(classes)

    def decorate(function: Callable[..., Any]) -> Callable[..., Ref]:
        title = name or getattr(function, "__name__", type(function).__name__)
        if any(test(function) for test in _RETURNS_LATER):
            raise InvalidInputError(
                f"{title} returns before its work is done, so it cannot be a step. "
                "Use record_run inside it."
            )
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Ref:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            params = {
                key: _replaced(value, key, lambda path, ref: None)
                for key, value in _by_name(bound)
                if not _only_artifacts(value)
            }
            with record_run(fs, title, params) as run:
                load = functools.partial(run.load, classes=classes)
                for key, value in bound.arguments.items():
                    path = "" if _is_keywords(bound, key) else key
                    bound.arguments[key] = _replaced(value, path, load)
                run.save(output, function(*bound.args, **bound.kwargs), serializer)
            return run.outputs[output]

        return call

    return decorate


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


def _replaced(value: Any, path: str, replace: Callable[[str, Ref | HashAddress], Any]) -> Any:
    """`value` with each artifact in it replaced. Without any, it is the caller's own object."""
    if isinstance(value, Ref | HashAddress):
        return replace(path, value)
    if isinstance(value, dict):
        fields = {
            key: _replaced(item, field_path(path, str(key)), replace) for key, item in value.items()
        }
        if all(fields[key] is item for key, item in value.items()):
            return value
        changed = copy.copy(value)  # A copy keeps a subclass, such as OrderedDict.
        for key, item in fields.items():
            changed[key] = item
        return changed
    if isinstance(value, list | tuple):
        items = [_replaced(item, f"{path}[{index}]", replace) for index, item in enumerate(value)]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else getattr(value, "_make", type(value))(items)
    return value
