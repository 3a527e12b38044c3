"""Reading a manifest's fields as plain JSON, where any shape may turn up."""

import json
from collections.abc import Iterator
from typing import Any

from cas_manifest.format.ids import digest_of
from cas_manifest.format.manifest import field_path

ABSENT: Any = object()
"""Stands for a field that is not there, which is not the same as null."""


def ref_target(value: Any, digest_length: int) -> str | None:
    """The id that `value` refers to, if it is a Ref and nothing more."""
    if isinstance(value, dict) and value.keys() <= {"hash_str", "blob_size"}:
        text = value.get("hash_str")
        if isinstance(text, str):
            return digest_of(text, digest_length) or text
    return None


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def flattened(value: Any, path: str, digest_length: int) -> Iterator[tuple[str, Any]]:
    """The path and value of each leaf of nested dicts. A Ref is a leaf, and gives its id."""
    if target := ref_target(value, digest_length):
        yield path, target
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, field_path(path, key), digest_length)
    else:
        yield path, value


def spelled(value: Any) -> str:
    """A value as a cell of a table."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
