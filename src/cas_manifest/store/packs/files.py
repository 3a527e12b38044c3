"""Reading and writing pack files, and recipes, which list the chunks of a large blob."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.format.hashing import corrupt
from cas_manifest.format.layout import PACKS, RECIPES, Layout
from cas_manifest.store.guards.pins import PACK_SUFFIX
from cas_manifest.store.packs.table import (
    PACK_NAME_BYTES,
    DamagedError,
    Place,
    encode_table,
    parse_table,
    row_format,
)
from cas_manifest.store.stored import PACKED_MANIFEST, Stored
from cas_manifest.support.streams import Chunk

_LENGTH_BYTES = 4
_TAIL_BYTES = 64 * 1024
_IS_PACK_NAME = re.compile(f"[0-9a-f]{{{2 * PACK_NAME_BYTES}}}").fullmatch


def pack_key(pack: bytes) -> str:
    return PACKS + pack.hex()


def pin_name(pack: bytes) -> str:
    """Return the name under which writers protect a pack from gc, and gc lists it for deletion."""
    return pack.hex() + PACK_SUFFIX


class Packs:
    """Reads and writes a store's pack files.

    A pack contains chunks, then a table that lists them, then the length of that table.
    """

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self.backend = backend
        self.layout = layout
        self.row = row_format(layout)

    def listed(self) -> dict[bytes, KeyEntry]:
        return _by_name(self.backend.list(PACKS))

    def existing(self, packs: Collection[bytes]) -> dict[bytes, KeyEntry]:
        """Return the listing entry of each of `packs` that exists now."""
        names = [pack.hex() for pack in packs]
        return _by_name(self.backend.find(names, every=False, folder=PACKS))

    def online(self, packs: Mapping[bytes, KeyEntry]) -> dict[bytes, KeyEntry]:
        """Return those of `packs` that are not archived in cold storage."""
        return _by_name(self.backend.online(packs.values()))

    def table(self, pack: bytes, size: int) -> list[Place] | None:
        """Read the chunk list at the end of a pack of `size` bytes. None if the pack is gone."""
        key = pack_key(pack)
        tail = self.backend.read(key, _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        length = int.from_bytes(tail.data[-_LENGTH_BYTES:]) + _LENGTH_BYTES if tail else 0
        if length > size:
            raise DamagedError
        if tail and length > len(tail.data):
            tail = self.backend.read(key, length, size - length)
        return tail and parse_table(key, tail.data[-length:-_LENGTH_BYTES], self.row)

    def write(self, pack: bytes, chunks: list[Chunk], places: Sequence[Place]) -> int:
        """Write a pack and return its size. It empties `chunks`, to halve the memory needed."""
        table = encode_table(pack_key(pack), (self.row.pack(*place) for place in places))
        data = b"".join([*chunks, table, len(table).to_bytes(_LENGTH_BYTES)])
        chunks.clear()
        self.backend.write(pack_key(pack), [data], len(data))
        return len(data)


def _by_name(entries: Iterable[KeyEntry]) -> dict[bytes, KeyEntry]:
    named = ((entry.key.removeprefix(PACKS), entry) for entry in entries)
    return {bytes.fromhex(name): entry for name, entry in named if _IS_PACK_NAME(name)}


class Recipes:
    """Reads and writes recipes: the files that list the chunks of a large blob.

    A recipe's key is made of the blob's id and size. That of a manifest has an extension too.
    """

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self._backend = backend
        self._row = row_format(layout)
        digits = layout.digest_length - 2
        stem = rf"([0-9a-f]{{2}})/([0-9a-f]{{{digits}}})"
        self._pattern = re.compile(rf"{stem}\.([1-9]\d{{0,18}})((?:{re.escape(PACKED_MANIFEST)})?)")

    def key(self, stored: Stored) -> str:
        extension = PACKED_MANIFEST if stored.is_packed_manifest else ""
        return f"{RECIPES}{_stem(stored.id)}.{stored.size}{extension}"

    def scan(self, id_prefix: str = "") -> Iterator[tuple[Stored, int]]:
        """Yield (blob, size of its chunk-list file) for each blob that is split into chunks."""
        return self._parsed(self._backend.list(RECIPES + _stem(id_prefix)))

    def find(self, ids: Iterable[str], *, online: bool = False) -> Iterator[Stored]:
        entries = self._backend.find(list(map(_stem, ids)), every=True, folder=RECIPES)
        entries = self._backend.online(entries) if online else entries
        return (stored for stored, _ in self._parsed(entries))

    def read(self, stored: Stored) -> list[Place] | None:
        """Return the chunks that a blob's recipe lists, or None if it has no recipe.

        The locations date from when the recipe was written. gc may have moved the chunks since.
        """
        content = self._backend.read(key := self.key(stored))
        if content is None:
            return None
        try:
            places = parse_table(key, content.data, self._row)
            if sum(place.size for place in places) == stored.size:
                return places
        except DamagedError:
            pass
        raise corrupt(stored.id, self._backend.location, f"its recipe {key} is damaged")

    def write(self, stored: Stored, places: Iterable[Place]) -> int:
        """Write the file that lists a blob's chunks, and return that file's size."""
        data = encode_table(self.key(stored), (self._row.pack(*place) for place in places))
        self._backend.write(self.key(stored), [data], len(data))
        return len(data)

    def _parsed(self, entries: Iterable[KeyEntry]) -> Iterator[tuple[Stored, int]]:
        for key, size, modified, _, _ in entries:
            if match := self._pattern.fullmatch(key, len(RECIPES)):
                yield Stored(match[1] + match[2], match[4], int(match[3]), modified, True), size


def _stem(object_id: str) -> str:
    return f"{object_id[:2]}/{object_id[2:]}" if len(object_id) > 2 else object_id
