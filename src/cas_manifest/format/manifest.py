"""Encoding and parsing manifest JSON, and finding the Refs in a manifest of any class."""

import json
import re
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from cas_manifest.errors import LimitError
from cas_manifest.format.layout import digest_of

MAX_MANIFEST_BYTES = 256 * 1024 * 1024
MAX_NESTING = 256
HEAD_BYTES = 64 * 1024
"""How much of an object is read to decide whether it may be a manifest."""

_DECODER = json.JSONDecoder()
_JSON_SPACE = " \t\n\r"
_OPENS_AN_OBJECT = re.compile(rb"\s*\{").match
_TOKEN = re.compile(rb'\s*("(?:[^"\\]|\\.)*+"|[{:,])')
_OPENINGS = (("{", "class", ":", None, ",", "value", ":", "{"), ("{", "value", ":", "{"))
ABSENT: Any = object()
"""Stands for a field that is not there, which is not the same as null."""


class Link(NamedTuple):
    """A Ref found in a manifest: its target's id, and the field that it is in."""

    id: str
    path: str
    """The field path of the Ref, such as `folds[0].train`."""
    blob_size: int | None
    """Set only for a BlobRef, whose target is never read as a manifest."""


class Manifest(NamedTuple):
    """A parsed manifest: its class name (`title`), its fields as plain JSON, and its Refs."""

    title: str
    value: dict[str, Any]
    links: list[Link]


def encode_manifest(title: str, value: dict[str, Any]) -> bytes:
    """Serialize a manifest. Changing any option of `json.dumps` here would change every id."""
    try:
        data = json.dumps({"class": title, "value": value}).encode("ascii")
    except ValueError as error:
        raise _number_too_long() from error
    check_size(len(data))
    return data


def parse_manifest(data: bytes, digest_length: int = 64) -> Manifest | None:
    """Parse a manifest, or return None for a blob. Raise `LimitError` if too deep or large."""
    try:
        return _parse(data, digest_length) if _OPENS_AN_OBJECT(data) else None
    except MemoryError:
        pass  # Raise outside this block, because its traceback keeps the parsed data in memory.
    raise too_large_for_memory(len(data))


def _parse(data: bytes, digest_length: int) -> Manifest | None:
    try:
        text = data.decode().strip(_JSON_SPACE)
        document, end = _DECODER.raw_decode(text)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    except (RecursionError, ValueError) as error:
        if not opens_like_manifest(data[:HEAD_BYTES]):
            return None
        raise (too_deep() if isinstance(error, RecursionError) else _number_too_long()) from None
    title, value = document.get("class"), document.get("value")
    if end < len(text) or type(title) is not str or type(value) is not dict:
        return None
    # A short manifest cannot be nested too deeply, and a Ref's key is spelled out or escaped.
    if len(data) <= 2 * MAX_NESTING and b"hash_str" not in data and b"\\" not in data:
        return Manifest(title, value, [])
    return Manifest(title, value, find_links(value, digest_length))


def may_be_manifest(start: bytes) -> bool:
    """Whether an object could be a manifest, judged from its first bytes.

    `start` must be the whole object, or be longer than `HEAD_BYTES`.
    """
    if len(start) > HEAD_BYTES:
        return opens_like_manifest(start[:HEAD_BYTES])
    try:
        return parse_manifest(start) is not None
    except LimitError:
        return True


def opens_like_manifest(head: bytes) -> bool:
    """Whether `head`, an object's first bytes, could be the start of a manifest's JSON."""
    if not any(_starts_with(head, opening) for opening in _OPENINGS):
        return False
    text = head.decode(errors="replace").lstrip()
    try:
        _, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return True
    return not text[end:].strip()  # More text follows in JSON Lines, which is no manifest.


def _starts_with(head: bytes, opening: tuple[str | None, ...]) -> bool:
    position = 0
    for expected in opening:
        token = _TOKEN.match(head, position)
        if token is None:
            # The head may end inside white space or a string, which rules nothing out.
            start = head[position:].lstrip()[:1]
            return not start or (start == b'"' and expected not in ("{", ":", ","))
        text = token[1]
        if expected in ("{", ":", ","):
            matches = text.decode(errors="replace") == expected
        else:
            matches = text.startswith(b'"') and expected in (None, _string_or_none(text))
        if not matches:
            return False
        position = token.end()
    return True


def _string_or_none(token: bytes) -> str | None:
    try:
        return str(json.loads(token))
    except ValueError:
        return None


def find_links(value: dict[str, Any], digest_length: int) -> list[Link]:
    """Return every Ref in a manifest's fields, in order of appearance."""
    links: list[Link] = []
    _search_object(value, "", 1, digest_length, links)
    return links


def _search_object(
    fields: dict[str, Any], path: str, depth: int, digest_length: int, links: list[Link]
) -> None:
    if depth > MAX_NESTING:
        raise too_deep()
    target = fields.get("hash_str")
    if type(target) is str:
        digest = digest_of(target, digest_length)
        if len(fields) == 1:
            links.append(Link(digest or target, path or "hash_str", None))
            return
        if digest:
            size = fields.get("blob_size")
            links.append(Link(digest, path or "hash_str", size if type(size) is int else None))
    for key, item in fields.items():
        if type(item) is dict:
            _search_object(item, field_path(path, key), depth + 1, digest_length, links)
        elif type(item) is list:
            _search_array(item, field_path(path, key), depth + 1, digest_length, links)


def _search_array(
    items: list[Any], path: str, depth: int, digest_length: int, links: list[Link]
) -> None:
    if depth > MAX_NESTING:
        raise too_deep()
    for index, item in enumerate(items):
        if type(item) is dict:
            _search_object(item, f"{path}[{index}]", depth + 1, digest_length, links)
        elif type(item) is list:
            _search_array(item, f"{path}[{index}]", depth + 1, digest_length, links)


def field_path(parent: str, key: str) -> str:
    """Join a field path and a key: `a.b`, or `a["b c"]` if the key is not an identifier."""
    if not (key.isidentifier() and key.isprintable()):  # Python 3.13 admits joiners to names.
        return f"{parent}[{json.dumps(key, ensure_ascii=False)}]"
    return f"{parent}.{key}" if parent else key


def check_size(size: int) -> None:
    """Raise `LimitError` if a manifest of `size` bytes is too large."""
    if size > MAX_MANIFEST_BYTES:
        raise LimitError(
            f"The manifest has {size:,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            "Keep bulk data in a blob, or split the manifest."
        )


def too_large_for_memory(size: int) -> LimitError:
    """The error for a valid manifest that does not fit into memory."""
    return LimitError(
        f"There is not enough memory for a manifest of {size:,} bytes, which can take ten times "
        "that to read. Give this process more memory, or split the manifest."
    )


def too_deep() -> LimitError:
    return LimitError(
        f"The manifest is nested more than {MAX_NESTING} levels deep, or contains itself. "
        "Store the inner parts as manifests of their own and link them with Refs."
    )


def _number_too_long() -> LimitError:
    return LimitError("The manifest holds an integer with more digits than Python will convert.")


def title_of(cls: type[Any]) -> str:
    """Return the class name to store for the pydantic model `cls`, without importing pydantic."""
    extra = cls.model_config.get("schema_extra")  # 0.4.1 took the title from the JSON schema
    if title := as_dict(extra).get("title") or cls.model_config.get("title"):
        return str(title)
    origin: type = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
    # In pydantic 1 only a `GenericModel` (now `BaseModel`) had its type arguments in its name.
    named = any(
        (parent.__module__, parent.__name__) == ("pydantic.main", "BaseModel")
        for base in origin.__mro__
        if Generic in base.__mro__
        for parent in base.__bases__
    )
    return cls.__name__ if named else origin.__name__


def ref_target(value: Any, digest_length: int) -> str | None:
    """Return the target id if `value` is a Ref's JSON dict with no extra keys, or else None."""
    if isinstance(value, dict) and value.keys() <= {"hash_str", "blob_size"}:
        text = value.get("hash_str")
        if isinstance(text, str):
            return digest_of(text, digest_length) or text
    return None


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def flattened(value: Any, path: str, digest_length: int) -> Iterator[tuple[str, Any]]:
    """Yield (field path, value) for each leaf of nested dicts. A Ref's value is its id."""
    if target := ref_target(value, digest_length):
        yield path, target
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, field_path(path, key), digest_length)
    else:
        yield path, value


def spelled(value: Any) -> str:
    """A value as text for a table: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
