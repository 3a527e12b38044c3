"""Parsing ids, and mapping each id to its object's path (key) in a store."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from cas_manifest.errors import FormatError, InvalidInputError
from cas_manifest.support.pickles import public

SHORT_ID_LENGTH = 12
TAGS = ".cas/tags/"
PACKS = ".cas/packs/"
RECIPES = ".cas/recipes/"
INDEX = ".cas/index/"
_MAX_EXTENSION_BYTES = 120

is_hex = re.compile(r"[0-9a-f]+").fullmatch
_SEPARATORS = re.compile(r"[/\\]")


def digest_of(text: str, length: int) -> str | None:
    """Extract an id of `length` digits from `ID`, `ID.ext` or `ab/cdef…`, or return None.

    Only the text is looked at. A path is never opened.
    """
    if len(text) == length and is_hex(text):
        return text
    *folders, name = _SEPARATORS.split(text.lower())
    digest = name.partition(".")[0]
    while digest and folders and len(digest) < length:
        digest = folders.pop() + digest
    return digest if len(digest) == length and is_hex(digest) else None


def short(object_id: str) -> str:
    """The prefix of an id that is shown to people."""
    return object_id[:SHORT_ID_LENGTH]


@public
@dataclass(frozen=True)
class Layout:
    """How an id becomes a key, as in hashfs: `depth` folders of `width` digits, then the rest."""

    depth: int = 1
    width: int = 2
    algorithm: str = "sha256"

    def __post_init__(self) -> None:
        try:
            usable = min(self.depth, self.width) >= 0 and self._sharded < self.digest_length
        except (ValueError, TypeError):
            usable = False
        if not usable:
            raise FormatError(f"No store can have {self}.")

    def __str__(self) -> str:
        return f"depth {self.depth}, width {self.width} and algorithm {self.algorithm}"

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.depth, self.width, self.algorithm)

    def agrees_with(self, other: "Layout") -> bool:
        """Whether both layouts give every object the same id and path."""
        return self._slashes == other._slashes and self.same_ids_as(other)

    def same_ids_as(self, other: "Layout") -> bool:
        return self.id_of(b"") == other.id_of(b"")

    def id_of(self, data: bytes | memoryview) -> str:
        return self.new_hash(data).hexdigest()

    @cached_property
    def new_hash(self) -> "Callable[[bytes | memoryview], hashlib._Hash]":
        if self.algorithm in hashlib.algorithms_guaranteed:
            return getattr(hashlib, self.algorithm)  # type: ignore[no-any-return]
        return partial(hashlib.new, self.algorithm)

    @cached_property
    def digest_length(self) -> int:
        return len(self.id_of(b""))

    def digest_of(self, text: str) -> str | None:
        """Extract the id from an id, file name or object path. None if `text` has no id."""
        return digest_of(text, self.digest_length)

    def key(self, object_id: str, extension: str = "") -> str:
        """Return an object's path in the store. An id prefix gives a path prefix."""
        for slash in self._slashes:
            if slash < len(object_id):
                object_id = f"{object_id[:slash]}/{object_id[slash:]}"
        return object_id + extension

    def parse(self, key: str) -> tuple[str, str] | None:
        """Split `key` into an id and an extension. None if it is not an object's key."""
        match = self._key_pattern.fullmatch(key)
        return (match[1].replace("/", ""), match[2] or "") if match else None

    def is_shard(self, folder: str) -> bool:
        """Whether `folder`, which ends in `/`, is one that can hold objects, such as `ab/`."""
        return bool(self._shard_pattern.fullmatch(folder))

    def shard_of(self, object_id: str) -> str:
        """Return the leading digits of an id, which name the folders that its file lies in."""
        return object_id[: self._sharded]

    def is_reserved(self, path: str) -> bool:
        """Whether `path`, relative to the store's root, is reserved for objects or metadata."""
        top = path.partition("/")[0]
        return top == ".cas" or self.is_shard(f"{top}/") or bool(self.parse(path))

    def object_names(self, folder: str, names: Iterable[str]) -> list[str]:
        """Return the file `names` that are valid names for objects in `folder`."""
        if not self.is_shard(folder) or folder.count("/") != len(self._slashes):
            return []
        name = rf"[0-9a-f]{{{self.digest_length - self._sharded}}}(?:\.[^/]*)?"
        return list(filter(re.compile(name).fullmatch, names))

    @cached_property
    def _slashes(self) -> tuple[int, ...]:
        """The positions at which slashes are inserted to turn an id into a path, last first."""
        return tuple(range(self._sharded, 0, -self.width)) if self._sharded else ()

    @property
    def _sharded(self) -> int:
        return self.depth * self.width

    @cached_property
    def _key_pattern(self) -> re.Pattern[str]:
        folders = f"[0-9a-f]{{{self.width}}}/" * len(self._slashes)
        return re.compile(rf"({folders}[0-9a-f]{{{self.digest_length - self._sharded}}})(\.[^/]*)?")

    @cached_property
    def _shard_pattern(self) -> re.Pattern[str]:
        return re.compile(f"(?:[0-9a-f]{{{self.width}}}/){{0,{len(self._slashes)}}}")


def dotted(extension: str | None) -> str:
    """Check an extension, and return it with its leading dot, or "" if there is none."""
    if not extension:
        return ""
    if (
        not extension.isprintable()
        or {"/", "\\"} & set(extension)
        or len(extension.encode()) > _MAX_EXTENSION_BYTES
    ):
        raise InvalidInputError(
            f"{extension!r} cannot be an extension: it must be printable, hold no slash, "
            f"and have at most {_MAX_EXTENSION_BYTES} bytes."
        )
    return extension if extension.startswith(".") else f".{extension}"
