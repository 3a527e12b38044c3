"""Expanding the `foreach`, `matrix` and `${...}` of a `dvc.yaml`, to learn where outputs lie.

Commands and parameters need none of this, because `dvc.lock` has them written out.
"""

import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from cas_manifest.format.manifest import as_dict, as_list

_REFERENCE = re.compile(r"(?<!\\)\$\{([^}]*)\}")
_MOST_STAGES = 100_000


class Variables:
    """What `${...}` can name: `params.yaml` and `vars`. Files are read only if they are needed."""

    def __init__(self, load: Callable[[str], Any], sources: Iterable[Any]) -> None:
        """`load` parses a file, or gives None if it is absent. A source is a path or a dict."""
        self._load, self._sources = load, sources

    @cached_property
    def _scopes(self) -> list[Any]:
        return [
            self._load(source.partition(":")[0]) if isinstance(source, str) else source
            for source in self._sources
        ]

    def fill(self, value: Any, loop: dict[str, Any]) -> Any:
        """Replace each reference in `value`. `loop` holds `item` and `key`, in a repeated stage."""
        if isinstance(value, dict):
            return {key: self.fill(item, loop) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, loop) for item in value]
        if not isinstance(value, str):
            return value
        if whole := _REFERENCE.fullmatch(value):
            return self._look_up(whole[1], loop)
        return _REFERENCE.sub(lambda match: _text(self._look_up(match[1], loop)), value)

    def _look_up(self, name: str, loop: dict[str, Any]) -> Any:
        parts = re.findall(r"[^.\[\]\s]+", name)
        for found in [loop] if parts and parts[0] in loop else self._scopes:
            try:
                for part in parts:
                    found = found[int(part)] if isinstance(found, list) else found[part]
            except (LookupError, TypeError, ValueError):
                continue
            return found
        raise ValueError(f"${{{name}}} has no value")


def variables_of(load: Callable[[str], Any], pipeline: Any, stage: Any = None) -> Variables:
    """Return the variables of a whole `dvc.yaml`, or of one stage in it."""
    wdir = str(as_dict(stage).get("wdir", "."))
    own = [
        posixpath.join(wdir, source) if isinstance(source, str) else source
        for source in as_list(as_dict(stage).get("vars"))
    ]
    return Variables(load, ["params.yaml", *as_list(pipeline.get("vars")), *own])


def repeats(name: str, stage: Any, variables: Variables) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each name that `dvc.lock` may have for a stage, with the values of its loop."""
    if "foreach" in stage:
        items = variables.fill(stage["foreach"], {})
        if isinstance(items, dict):
            for key, item in items.items():
                yield f"{name}@{key}", {"key": key, "item": item}
        else:
            by_index = any(isinstance(item, dict | list) for item in items)
            for index, item in enumerate(items):
                yield f"{name}@{index if by_index else _text(item)}", {"item": item}
    elif "matrix" in stage:
        axes = variables.fill(stage["matrix"], {})
        if math.prod(map(len, axes.values())) > _MOST_STAGES:
            raise ValueError(f"the matrix of {name} has over {_MOST_STAGES:,} stages")
        for chosen in itertools.product(*map(enumerate, axes.values())):
            key = "-".join(
                f"{axis}{index}" if isinstance(item, dict | list) else _text(item)
                for axis, (index, item) in zip(axes, chosen, strict=True)
            )
            values = dict(zip(axes, (item for _, item in chosen), strict=True))
            yield f"{name}@{key}", {"key": key, "item": values}
    else:
        yield name, {}


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
