"""Reading chunks: each is checked, and one that is damaged or gone is looked for elsewhere."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from cas_manifest.errors import StoreError, UnreachableError
from cas_manifest.stores.packs.codec import Decoder, has_checksum
from cas_manifest.stores.packs.files import Packs, pack_key
from cas_manifest.stores.packs.index import ChunkIndex
from cas_manifest.stores.packs.table import MAX_CHUNK_BYTES, DamagedError, Place
from cas_manifest.support.parallel import batched_by_size, map_parallel
from cas_manifest.support.streams import Chunk

_WINDOW_BYTES = 4 * 1024 * 1024
_WINDOW_CHUNKS = 4096
_GAP_WORTH_READING = 64 * 1024


class Read(NamedTuple):
    """A sound chunk: where it was, as it lay there, and decoded."""

    place: Place
    stored: Chunk
    data: Chunk


def windows(places: Iterable[Place]) -> list[list[Place]]:
    """Runs of chunks that are small enough to read at once, with the gaps between neighbours."""

    def cost(place: Place) -> int:
        gap = place.offset - ends.get(place.pack, place.offset)
        ends[place.pack] = _end(place)
        return place.size + (gap if 0 < gap <= _GAP_WORTH_READING else 0)

    ends: dict[bytes, int] = {}
    return list(batched_by_size(places, cost, _WINDOW_CHUNKS, _WINDOW_BYTES))


def in_pack_order(places: Iterable[Place]) -> list[Place]:
    return sorted(places, key=lambda place: place[1:4])


class ChunkReader:
    """For one operation, on any thread.

    If `strict`, a chunk counts only in a pack whose own table is sound, as it must be if the
    index is ever lost.
    """

    def __init__(self, packs: Packs, index: ChunkIndex, *, strict: bool = False) -> None:
        self._packs = packs
        self._index = index
        self.strict = strict
        self._gone: set[bytes] = set()
        self._sound_tables: dict[bytes, bool] = {}
        self.faults: dict[bytes, str | StoreError] = {}
        """By key, what was wrong with a copy that was there."""

    def read(self, places: Collection[Place], *, hashed_later: bool = False) -> dict[bytes, Read]:
        """By key, the chunks that are sound at their place or at any other.

        For a caller that hashes the whole blob, a chunk's checksum is enough to find damage.
        """
        found = self.read_at(places, hashed_later=hashed_later and not self.strict)
        tried, discovered = set(places), False
        while lacking := {place.key for place in places if place.key not in found}:
            known = self._index.lookup(lacking).values()
            others = {each.key: each for group in known for each in group if each not in tried}
            if others:
                tried.update(others.values())
                found |= self.read_at(others.values())
            elif discovered:
                break
            else:
                self._index.discover()
            discovered = not others
        return found

    def read_at(
        self, places: Collection[Place], *, hashed_later: bool = False
    ) -> dict[bytes, Read]:
        """By key, the chunks that are sound at exactly these places."""
        spans = list(_spans(place for place in places if place.pack not in self._gone))
        fetched = map_parallel(self._fetch, spans, self._packs.backend.workers)
        decode, new_hash, found = Decoder().decode, self._packs.layout.new_hash, {}
        for span, data in zip(spans, fetched, strict=True):
            first, view = span[0].offset, memoryview(data or b"")
            for place in span if data is not None else ():
                stored = view[place.offset - first : place.offset - first + place.stored]
                try:
                    decoded = decode(stored, place)
                    checked = hashed_later and has_checksum(stored, place)
                    if not checked and new_hash(decoded).digest() != place.key[:-1]:
                        raise DamagedError
                    found[place.key] = Read(place, stored, decoded)
                except DamagedError:
                    self.faults[place.key] = f"a chunk of it in {pack_key(place.pack)} is damaged"
        return found

    def _fetch(self, span: list[Place]) -> bytes | None:
        pack, start = span[0].pack, span[0].offset
        fault: str | StoreError
        try:
            length = max(_end(span[-1]) - start, 1)
            content = self._packs.backend.read(pack_key(pack), length, start)
            if content is None:
                self._gone.add(pack)
                return None
            if not self.strict or self._has_sound_table(pack, content.size):
                return content.data
            fault = f"the table of {pack_key(pack)} is damaged"
        except UnreachableError:
            raise
        except StoreError as error:
            fault = error
        self.faults.update((place.key, fault) for place in span)
        return None

    def _has_sound_table(self, pack: bytes, size: int) -> bool:
        if pack not in self._sound_tables:
            try:
                self._packs.table(pack, size)
                self._sound_tables[pack] = True
            except DamagedError:
                self._sound_tables[pack] = False
        return self._sound_tables[pack]


def _spans(places: Iterable[Place]) -> Iterator[list[Place]]:
    """Neighbours, to be read in one request."""
    span: list[Place] = []
    for place in in_pack_order(set(places)):
        if span and (
            place.pack != span[0].pack or place.offset > _end(span[-1]) + _GAP_WORTH_READING
        ):
            yield span
            span = []
        span.append(place)
    if span:
        yield span


def _end(place: Place) -> int:
    return place.offset + min(place.stored, MAX_CHUNK_BYTES)
