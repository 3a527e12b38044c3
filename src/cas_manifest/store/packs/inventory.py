"""Freeing space in packs: copy the needed chunks out of a wasteful pack, then delete the pack.

A chunk is needed if it is a live small blob, or is in the recipe (chunk list) of a live large one.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from operator import attrgetter

from cas_manifest.backends.base import KeyEntry
from cas_manifest.errors import ArchivedError, MissingObjectError, StoreError
from cas_manifest.store.inventory import Inventory, Weights
from cas_manifest.store.packs.contents import PackContents, chunk_keys, chunk_name
from cas_manifest.store.packs.files import pack_key, pin_name
from cas_manifest.store.packs.filling import PackFiller
from cas_manifest.store.packs.objects import PackedObjects, has_recipe, small_blobs
from cas_manifest.store.packs.reading import Read, windows
from cas_manifest.store.packs.table import Place
from cas_manifest.store.stored import Listing, Stored, grouped
from cas_manifest.support.disk import NO_ROOM
from cas_manifest.support.ids import IdList, IdSet, IdTable
from cas_manifest.support.parallel import batched, map_ahead, map_parallel
from cas_manifest.support.progress import Meter, ProgressCallback

_TOLERATED_WASTE = 0.1
_SMALL_PACK_BYTES = 1024 * 1024
_SMALL_PACKS_TO_MERGE = 8
_YOUNG_PACKS_TO_MERGE = 32
_AT_ONCE = 1000
_CHUNKS_AT_ONCE = 32_768
_WINDOWS_AHEAD = 4


class PackedInventory(Inventory):
    """A listing of a packed store, with the steps for freeing its space. See `Inventory`.

    Normally a pack is rewritten only if enough of it is garbage. With `thorough`, every pack that
    has an unneeded chunk of a blob to be deleted is rewritten.
    """

    def __init__(self, objects: PackedObjects, *, thorough: bool = False) -> None:
        self._objects = objects
        self._thorough = thorough
        self._packs, unknown = objects.index.discover()
        self._length = objects.layout.digest_length
        known = objects.index.whole(self._packs)
        objects.index.scan(lambda places: self._take_in(places, known, unknown))
        self._recipe_bytes = dict(objects.recipes.scan())
        grouped(itertools.chain(self._recipe_bytes, objects.loose()), self.listing)
        self.notes = [
            f"{pack_key(pack)} is damaged, and was kept. Once `casm verify` finds all sound, "
            "nothing needs it and it can be removed."
            for pack in sorted(unknown - objects.index.archived.keys())
        ]
        self._note_archived(objects.index.archived)
        self._needed = IdSet()
        self._read: set[Stored] = set()
        """The large blobs whose chunks have been added to `_needed`."""
        self._wasted: Counter[bytes] = Counter()
        self._doomed: set[bytes] = set()
        """The packs that are to be deleted."""
        self._secured = IdSet()
        """The chunks known to have an intact copy in a pack that is being kept."""
        self._filler: PackFiller | None = None
        self._dead_chunks: dict[str, Collection[str]] = {}

    def _take_in(
        self, places: Iterable[Place], known: Mapping[bytes, KeyEntry], unknown: Set[bytes]
    ) -> None:
        """Note what the packs hold, from `places` in key order. Chunks go by `chunk_name`."""
        self.listing = Listing()
        self._rows: dict[bytes, PackContents] = {}
        self._held = IdSet()
        """The chunks that an undamaged pack holds."""
        self._damaged = {pack: IdSet() for pack in unknown}
        """The chunks that each damaged pack held. An empty set means that they are unknown."""
        for key, group in itertools.groupby(places, attrgetter("key")):
            name, copies = chunk_name(key), []
            for place in group:
                if place.pack in unknown:
                    self._damaged[place.pack].add(name)
                if place.pack in known:
                    copies.append(place)
            if not copies:
                continue
            self._held.add(name)
            home = max(copies, key=self._preference)
            for place in copies:
                if place.pack not in self._rows:
                    self._rows[place.pack] = PackContents(place.pack, self._length)
                self._rows[place.pack].add(name, place, is_home=place is home)
            for blob in small_blobs(copies, known):
                self.listing[name] = (blob,)

    def _preference(self, place: Place) -> tuple[bool, float, bytes]:
        """Rank the copies of a chunk: the newest is best, preferring those not archived."""
        entry = self._packs[place.pack]
        return not entry.archived, entry.modified, place.pack

    def _note_archived(self, packs: Mapping[bytes, ArchivedError]) -> None:
        self.archived += tuple(map(pack_key, sorted(packs)))
        self.notes += [f"A pack was kept. {packs[pack]}" for pack in sorted(packs)]

    def weigh(self, keepers: Mapping[str, int], pinned: Set[str]) -> Weights:
        groups = IdTable[int]()
        for blob, names in self._chunks_of(self._packed(blob for blob in keepers if keepers[blob])):
            for name in names:
                groups[name] = groups.get(name, 0) | keepers[blob]
        shares: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        for pack, rows in self._rows.items():
            for name, stored, _, is_home in rows.sizes():
                shares[groups.get(name, 0) if is_home else 0][pack] += self._cost(stored)

        def gain(pack: bytes, waste: int) -> int:
            return waste if pin_name(pack) not in pinned and self._is_wasteful(pack, waste) else 0

        return _PackedWeights(super().weigh(keepers, pinned).stored, shares, gain)

    def plan(self, dead: Collection[str], cutoff: float, pinned: Set[str]) -> None:
        self._note_needs(self._packed(blob for blob in self.listing if blob not in dead))
        for pack, rows in self._rows.items():
            self._wasted[pack] = sum(
                self._cost(stored)
                for name, stored, _, is_home in rows.sizes()
                if not (is_home and name in self._needed)
            )
        old = (pack for pack in self._rows if self._packs[pack].modified <= cutoff)
        free = [pack for pack in old if pin_name(pack) not in pinned]
        if self._thorough:
            self._dead_chunks = dict(self._chunks_of(self._packed(dead)))
            unneeded = IdSet().union(*self._dead_chunks.values()) - self._needed
            self._doomed = self._holding(unneeded, free)
            return
        self._doomed = {pack for pack in free if self._is_wasteful(pack, self._wasted[pack])}
        self._doomed.update(self._worth_merging(free, _SMALL_PACKS_TO_MERGE))
        # A young pack must lose nothing. Merging restarts its blobs' grace period, so it is rare.
        full = (pack for pack in self._rows if not self._wasted[pack])
        unused = [pack for pack in full if pin_name(pack) not in pinned]
        self._doomed.update(self._worth_merging(unused, _YOUNG_PACKS_TO_MERGE))

    def _worth_merging(self, packs: Iterable[bytes], fewest: int) -> list[bytes]:
        """Return the small ones among `packs`, if there are at least `fewest`.

        A pack that outweighs all smaller ones together is left out. So a merge at least doubles
        the pack that a chunk lies in, and no gc rewrites what the last one did for little gain.
        """
        sizes = {pack: self._packs[pack].size for pack in packs}
        small = sorted((p for p in sizes if sizes[p] < _SMALL_PACK_BYTES), key=sizes.__getitem__)
        total = sum(sizes[pack] for pack in small)
        while small and 2 * sizes[small[-1]] > total:
            total -= sizes[small.pop()]
        return small if len(small) >= fewest else []

    def include_leftovers(self, dead: Collection[str]) -> None:
        if unknown := [blob for blob in dead if blob not in self._dead_chunks]:
            unneeded = self._held.union(*self._damaged.values()) - self._needed
            pieces = IdSet(name for name in unneeded if len(name) > self._length)
            self._dead_chunks |= dict.fromkeys(unknown, pieces)
            self._doomed |= self._holding(pieces, self._rows)

    def require_complete(self) -> None:
        unseen = self._needed - self._held  # Lost, or in packs newer than the listing.
        keys = set(chunk_keys(unseen, self._length))
        if lost := {chunk_name(key) for key in (self._objects.lost_chunks(keys) if keys else ())}:
            if archived := self._objects.unsearched():
                raise archived
            erased = self._objects.absences.erased()
            files = [file for file in self._read if file.id not in erased]
            for blob, names in self._chunks_of(files):
                if not lost.isdisjoint(names):
                    where = self._objects.backend.location
                    raise MissingObjectError(f"A pack with part of {blob} is not in {where}.")

    def prepare(self, flush: Callable[[], None], progress: ProgressCallback | None) -> list[str]:
        objects = self._objects
        self._filler = PackFiller(objects.packs, objects.index)
        names = IdSet(name for pack in self._doomed for name in self._rows[pack].names)
        names &= self._needed
        rows = (row for pack in self._rows.values() for row in pack.sizes()) if names else ()
        total = sum(size for name, _, size, is_home in rows if is_home and name in names)
        meter = Meter(progress, "Repacking", total, "bytes")
        elsewhere = self._homes(names, self._rows.keys() - self._doomed)
        for found in _read_ahead(objects.reader(strict=True).read_at, elsewhere):
            self._secured.update(map(chunk_name, found))
            meter.add(sum(read.place.size for read in found.values()))
        unread = names - self._secured
        moved = defaultdict[bytes, IdList](IdList)
        reader = objects.reader()
        try:
            for found in _read_ahead(reader.read, self._homes(unread.copy(), self._rows)):
                reads = sorted(found.values(), key=lambda read: read.place[1:4])
                for place in self._filler.add((a.key, a.size, a.codec, raw) for a, raw, _ in reads):
                    moved[place.pack].append(name := chunk_name(place.key))
                    unread.discard(name)
                meter.add(sum(read.place.size for read in reads))
            self._filler.close()
        except StoreError as error:
            if error.errno not in NO_ROOM:
                raise
            self.notes.append("There was no room to rewrite packs. Run gc again to free more.")
        else:
            faults = reader.faults.items()
            cold = unread & {
                chunk_name(key) for key, why in faults if isinstance(why, ArchivedError)
            }
            kept = self._holding(cold, reader.archived.keys() & self._rows.keys())
            self._note_archived({pack: reader.archived[pack] for pack in kept})
            if unread - cold:
                self.notes.append("Packs with damaged chunks were kept. See `casm verify`.")
        self._secured.update(*(moved[pack] for pack in self._filler.written))
        if self._doomed:
            flush()  # The copies must be on disk, and in the index, before the originals go.
        return [pin_name(pack) for pack in self._doomed]

    def settle(self, dead: Collection[str], pinned: Set[str]) -> None:
        if self._doomed:
            self._doomed = {pack for pack in self._doomed if pin_name(pack) not in pinned}
            self._spare_only_copies(dead)

    def _spare_only_copies(self, dead: Collection[str]) -> None:
        """Cancel the deletion of any pack that holds the only intact copy of a needed chunk."""
        small = (file for file in self._packed(self.listing) if not has_recipe(file))
        recipes = (stored for stored, _ in self._objects.recipes.scan())
        self._note_needs(file for file in itertools.chain(small, recipes) if file.id not in dead)
        self._doomed -= self._holding(self._needed - self._secured, self._doomed)

    def finish(self, confirm: Callable[[], None]) -> None:
        for batch in batched(self._doomed, _AT_ONCE):
            confirm()
            self._objects.backend.delete([pack_key(pack) for pack in batch])
        index = self._objects.index
        with suppress(StoreError):  # The index can be rebuilt, and the disk may be full.
            covered = index.covered()  # Read this first, or a new pack would look deleted.
            gone = covered - self._objects.packs.listed().keys()
            # While a needed chunk is lost, the rows of gone packs tell writers to check recipes.
            nothing_is_lost = self._needed <= self._held
            index.compact(self._doomed | gone if nothing_is_lost else self._doomed)

    def staying(self, dead: Collection[str]) -> Set[str]:
        kept = self._rows.keys() - self._doomed if dead else ()
        return IdSet(name for pack in kept for name in self._rows[pack].names if name in dead)

    def traces(self, dead: Collection[str]) -> dict[str, set[str]]:
        owners: defaultdict[str, set[str]] = defaultdict(set)
        for blob in dead:
            for name in (blob, *self._dead_chunks.get(blob, ())):
                if name not in self._needed:
                    owners[name].add(blob)
        found = {pack: set(dead) for pack, names in self._damaged.items() if not names}
        kept = ((pack, self._rows[pack].names) for pack in self._rows.keys() - self._doomed)
        for pack, names in itertools.chain(kept, self._damaged.items()):
            if left := {blob for name in names for blob in owners.get(name, ())}:
                found[pack] = left
        return {pack_key(pack): blobs for pack, blobs in found.items()}

    def sharing(self, dead: Collection[str]) -> dict[str, int]:
        names = self._needed.intersection(n for b in dead for n in self._dead_chunks.get(b, ()))
        sizes = {chunk_name(place.key): place.size for place in self._homes(names, self._rows)}
        others = self._chunks_of(list(self._read)) if sizes else ()
        found = ((blob, sizes.keys() & own) for blob, own in others)
        return {blob: sum(sizes[name] for name in own) for blob, own in found if own}

    def freed(self, dead: Collection[str]) -> int:
        if self._filler is None:
            return super().freed(dead) + sum(self._wasted[pack] for pack in self._doomed)
        deleted = sum(self._packs[pack].size for pack in self._doomed)
        return max(0, super().freed(dead) + deleted - sum(self._filler.written.values()))

    @property
    def waste(self) -> int:
        return sum(size for pack, size in self._wasted.items() if pack not in self._doomed)

    def _own_bytes(self, object_id: str) -> int:
        files = self.listing[object_id]
        return sum(self._recipe_bytes.get(file, 0) if file.packed else file.size for file in files)

    def _is_wasteful(self, pack: bytes, waste: int) -> bool:
        size = self._packs[pack].size
        return waste > (0 if size < _SMALL_PACK_BYTES else size * _TOLERATED_WASTE)

    def _cost(self, stored: int) -> int:
        return stored + self._objects.packs.row.size

    def _holding(self, names: Set[str], packs: Iterable[bytes]) -> set[bytes]:
        """Return those of `packs` that hold one of the chunks `names`."""
        return {pack for pack in packs if names and not names.isdisjoint(self._rows[pack].names)}

    def _homes(self, names: Set[str], packs: Iterable[bytes]) -> Iterator[Place]:
        """Yield, in pack order, the places of those chunks `names` whose home is in `packs`."""
        return (place for pack in sorted(packs) if names for place in self._rows[pack].homes(names))

    def _packed(self, ids: Iterable[str]) -> Iterator[Stored]:
        return (stored for blob in ids for stored in self.listing.get(blob, ()) if stored.packed)

    def _note_needs(self, files: Iterable[Stored]) -> None:
        def unread() -> Iterator[Stored]:
            for file in files:
                if file not in self._read:
                    yield file
                    if has_recipe(file):
                        large.append(file)

        large: list[Stored] = []
        self._needed.update(name for _, names in self._chunks_of(unread()) for name in names)
        self._read.update(large)

    def _chunks_of(self, files: Iterable[Stored]) -> Iterator[tuple[str, list[str]]]:
        large = []
        for file in files:
            if has_recipe(file):
                large.append(file)
            else:
                yield file.id, [file.id]
        for batch in batched(large, self._objects.workers * 4):
            recipes = map_parallel(self._objects.recipes.read, batch, self._objects.workers)
            for stored, places in zip(batch, recipes, strict=True):
                yield stored.id, [chunk_name(place.key) for place in places or ()]


def _read_ahead(
    read: Callable[[list[Place]], dict[bytes, Read]], places: Iterable[Place]
) -> Iterator[dict[bytes, Read]]:
    for batch in batched(places, _CHUNKS_AT_ONCE):
        yield from map_ahead(read, windows(batch), _WINDOWS_AHEAD)


class _PackedWeights(Weights):
    """`Weights` for a packed store, where garbage is freed only if its pack is worth rewriting.

    `gain(pack, waste)` returns the bytes that gc would free if `pack` had `waste` bytes of garbage.
    """

    def __init__(
        self,
        own: Counter[int],
        shares: defaultdict[int, Counter[bytes]],
        gain: Callable[[bytes, int], int],
    ) -> None:
        super().__init__(own + Counter({group: share.total() for group, share in shares.items()}))
        self._own, self._shares, self._gain = own, shares, gain
        self.waste = sum(size - gain(pack, size) for pack, size in shares[0].items())

    def frees(self, groups: Iterable[int]) -> int:
        total, more, dead = 0, Counter[bytes](), self._shares[0]
        for group in groups:
            total += self._own[group]
            more.update(self._shares[group])
        gain = self._gain
        return total + sum(gain(p, dead[p] + size) - gain(p, dead[p]) for p, size in more.items())
