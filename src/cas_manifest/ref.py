"""References from a manifest to other objects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from cas_manifest.format.layout import digest_of, is_hex, short
from cas_manifest.support.hashfs_types import HashAddress

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

_DIGEST_LENGTHS = (64, 32, 40, 56, 96, 128)


@dataclass(init=False, unsafe_hash=True)
class Ref:
    """An edge to another object, made from its hex digest or its `HashAddress`."""

    hash_str: str
    _tag: ClassVar[str | None] = None
    _path: ClassVar[str] = ""
    """The tag and path that this Ref was looked up by. They are neither stored nor compared."""

    def __init__(self, hash_str: str | HashAddress) -> None:
        text = hash_str.id if isinstance(hash_str, HashAddress) else hash_str
        if not isinstance(text, str) or not _spells_digest(text):
            expected = "a hex digest or a HashAddress. Tags(store)[name] gives the Ref of a tag"
            _reject(type(self), "hash_str", hash_str, expected)
        self.hash_str = text

    def _repr_html_(self) -> str:
        from cas_manifest.support.text import as_text

        name = f"{self._tag}{':' * bool(self._path)}{self._path}" if self._tag else ""
        code = f'<code title="{as_text(self.hash_str)}">{as_text(short(self.hash_str))}</code>'
        return f"Ref to {as_text(name)} ({code})" if name else f"Ref to {code}"

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[Any], handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        # Pydantic fills a dataclass without calling __init__, so whatever text an old manifest
        # holds still loads.
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(cls._coerce, handler(source))

    @classmethod
    def _coerce(cls, value: object) -> object:
        if cls is Ref:
            if isinstance(value, HashAddress):
                return Ref(value)
            if isinstance(value, dict) and value.keys() == {"hash_str", "blob_size"}:
                return BlobRef(**value)
        return value


@dataclass(init=False, unsafe_hash=True)
class BlobRef(Ref):
    """An edge to opaque bytes: the target is never read for Refs, whatever it looks like."""

    blob_size: int

    def __init__(self, hash_str: str | HashAddress, blob_size: int) -> None:
        super().__init__(hash_str)
        if type(blob_size) is not int or blob_size < 0:
            _reject(type(self), "blob_size", blob_size, "a number of bytes")
        self.blob_size = blob_size


def ref_of_tag(tag: str | None, target: str, path: str = "") -> Ref:
    """Return a Ref to the id `target` that remembers the `TAG:PATH` it was looked up by.

    A run that takes the Ref as an input can then record that tag and path.
    """
    ref = Ref(target)
    vars(ref).update({name: text for name, text in (("_tag", tag), ("_path", path)) if text})
    return ref


def asked_as(ref: Ref) -> tuple[str | None, str]:
    """Return the tag and path that `ref` was looked up by, or `(None, "")` if it has none."""
    return ref._tag, ref._path


def text_of(name: object) -> str:
    """Return the id in a Ref or an address, and any other name as it is spelled."""
    if isinstance(name, Ref):
        return name.hash_str
    return name.id if isinstance(name, HashAddress) else str(name)


def _spells_digest(text: str) -> bool:
    return bool(is_hex(text)) or any(digest_of(text, length) for length in _DIGEST_LENGTHS)


def _reject(cls: type, field: str, value: object, expected: str) -> NoReturn:
    from pydantic_core import PydanticCustomError, ValidationError

    problem = PydanticCustomError("ref", "Input should be {expected}", {"expected": expected})
    raise ValidationError.from_exception_data(
        cls.__name__, [{"type": problem, "loc": (field,), "input": value}]
    )
