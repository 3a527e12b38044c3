"""What `diff` finds, and how two plain values or two folders differ."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cas_manifest.graph.fields import ABSENT, as_dict, ref_target, spelled
from cas_manifest.ids import is_hex, short
from cas_manifest.manifest import field_path
from cas_manifest.reports import Report, Table

Kind = Literal["data", "step", "params", "code", "environment", "metrics", "result"]
Change = Literal["changed", "added", "removed"]

_SHORTEST_ID = 32
_LONGEST_CELL = 60


class Difference(NamedTuple):
    """One field or file that differs. A Ref is given as its id, and what is absent as None."""

    kind: Kind
    step: str
    """The step of the run that has the field, or that used or made the artifact that has it."""
    field: str
    change: Change
    a: Any
    b: Any
    file: str | None = None
    """A path inside the folder at `field`."""
    first: bool = False
    """Whether the histories agree on all that came before it."""


@dataclass(frozen=True)
class DiffReport(Report):
    """The differences, from the earliest step to the last. It is false if there are none."""

    differences: tuple[Difference, ...]

    def __bool__(self) -> bool:
        return bool(self.differences)

    @property
    def first(self) -> list[Difference]:
        """Where the histories first part. Each branch of them can have such a place."""
        return [each for each in self.differences if each.first]

    def table(self) -> Table:
        return ("", "step", "kind", "field", "a", "b"), [
            (
                *("*" if each.first else "", each.step, each.kind),
                ": ".join(filter(None, (each.field, each.file))),
                "(absent)" if each.change == "added" else _cell(each.a),
                "(absent)" if each.change == "removed" else _cell(each.b),
            )
            for each in self.differences
        ]


def _cell(value: Any) -> str:
    text = spelled(value)
    if isinstance(value, str) and len(text) >= _SHORTEST_ID and is_hex(text):
        return short(text)
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."


class Unequal(NamedTuple):
    path: str
    a: Any
    b: Any


def unequal_fields(a: Any, b: Any, path: str, digest_length: int) -> Iterator[Unequal]:
    """The innermost parts in which two JSON values differ. NaN equals NaN, and 1 is not True."""
    if ref_target(a, digest_length) or ref_target(b, digest_length):
        if ref_target(a, digest_length) != ref_target(b, digest_length):
            yield Unequal(path, a, b)
    elif isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            pair = a.get(key, ABSENT), b.get(key, ABSENT)
            yield from unequal_fields(*pair, field_path(path, key), digest_length)
    elif isinstance(a, list) and isinstance(b, list) and dict in map(type, a + b):
        for index in range(max(len(a), len(b))):
            left, right = (side[index] if index < len(side) else ABSENT for side in (a, b))
            yield from unequal_fields(left, right, f"{path}[{index}]", digest_length)
    elif ABSENT in (a, b):
        if a is not b:
            yield Unequal(path, a, b)
    elif json.dumps(a, sort_keys=True) != json.dumps(b, sort_keys=True):
        yield Unequal(path, a, b)


def unequal_files(
    a: str, b: str, read_folder: Callable[[str], dict[str, Any] | None], digest_length: int
) -> Iterator[Unequal]:
    """The files in which two folders differ. Subfolders with equal ids are not read.

    `read_folder` gives the fields of a folder, or None if it is missing.
    """
    pending = [("", a, b)]
    while pending:
        prefix, *ids = pending.pop()
        folders = [{} if each is ABSENT else read_folder(each) for each in ids]
        ours, theirs = (_entries(as_dict(folder), digest_length) for folder in folders)
        if None in folders or not (ours or theirs):
            yield Unequal(prefix, *ids)
            continue
        below = []
        for name in sorted(ours | theirs):
            # A file that became a folder is one that went and one that came.
            left, right = ours.get(name, _Entry()), theirs.get(name, _Entry())
            if left.content != right.content:
                yield Unequal(prefix + name, left.content, right.content)
            if left.mode and right.mode and left.mode != right.mode:
                yield Unequal(prefix + name, left.mode, right.mode)
            if left.folder != right.folder:
                below.append((f"{prefix}{name}/", left.folder, right.folder))
        pending += reversed(below)


class _Entry(NamedTuple):
    content: Any = ABSENT
    mode: str | None = None
    folder: Any = ABSENT


def _entries(folder: dict[str, Any], digest_length: int) -> dict[str, _Entry]:
    listed, entries = folder.get("entries"), {}
    for item in map(as_dict, listed if isinstance(listed, list) else ()):
        name, target = str(item.get("name")), ref_target(item.get("ref"), digest_length)
        if item.get("kind") == "symlink":
            entries[name] = _Entry(f"-> {item.get('target')}")
        elif item.get("kind") == "folder" and target:
            entries[name] = _Entry(folder=target)
        else:
            mode = "executable" if item.get("executable") else "not executable"
            entries[name] = _Entry(target, mode)
    return entries
