"""How an object is stored, and listings of many objects' files."""

import struct
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeVar

from cas_manifest.format.layout import Layout
from cas_manifest.support.ids import IdMap

LARGE_BYTES = 256 * 1024
PACKED_MANIFEST = ".cas-manifest"
"""The extension of a large manifest that is stored as chunks. Nothing else in packs has Refs."""


class Stored(NamedTuple):
    """One stored copy of an object. The same bytes can be stored under several file extensions."""

    id: str
    extension: str
    size: int
    modified: float = 0.0
    packed: bool = False
    """Whether the bytes are in packs. In a request, True means that either form will do."""

    @classmethod
    def of(cls, data: bytes, layout: Layout, extension: str = "") -> "Stored":
        return cls(layout.id_of(data), extension, len(data))

    @property
    def is_packed_manifest(self) -> bool:
        return self.packed and self.extension == PACKED_MANIFEST and self.size > LARGE_BYTES

    def as_a_file(self) -> "Stored":
        """Return a packed manifest's plain form, which every release reads. Leave others alone."""
        return self._replace(extension="", packed=False) if self.is_packed_manifest else self


Files = dict[str, tuple[Stored, ...]]
"""The stored copies of each object, by id, sorted by extension, size and age."""
AnyFiles = Mapping[str, tuple[Stored, ...]]
"""`Files` or a `Listing`."""
F = TypeVar("F", bound=MutableMapping[str, tuple[Stored, ...]])


class Listing(IdMap[tuple[Stored, ...]]):
    """Like `Files`, but compact enough for a whole store."""

    row = struct.Struct("=HQd?")

    def __init__(self, files: AnyFiles | Iterable[tuple[str, tuple[Stored, ...]]] = ()) -> None:
        self._extensions: list[str] = []
        self._codes: dict[str, int] = {}
        super().__init__(files)

    def to_row(self, value: tuple[Stored, ...]) -> tuple[Any, ...]:
        if len(value) != 1:
            return ()
        _, extension, size, modified, packed = value[0]
        if extension not in self._codes:
            self._codes[extension] = len(self._extensions)
            self._extensions.append(extension)
        return self._codes[extension], size, modified, packed

    def from_row(self, key: str, fields: tuple[Any, ...]) -> tuple[Stored, ...]:
        code, size, modified, packed = fields
        return (Stored(key, self._extensions[code], size, modified, packed),)


def holds(files: Files, wanted: Stored) -> bool:
    """Whether `files` has a copy of the object `wanted`, with the right size.

    Unless `wanted.packed` is set, the copy must also be unpacked and have the same extension.
    """
    return any(
        stored.size == wanted.size
        and (wanted.packed or (stored.extension == wanted.extension and not stored.packed))
        for stored in map(Stored.as_a_file, files.get(wanted.id, ()))
    )


def grouped(files: Iterable[Stored], into: F) -> F:
    for stored in files:
        others = into.get(stored.id)
        into[stored.id] = tuple(sorted({*others, stored})) if others else (stored,)
    return into
