"""What a store holds at one moment, how much room that takes, and how to free some of it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass

from cas_manifest.store.objects import Objects
from cas_manifest.store.stored import Listing
from cas_manifest.support.progress import ProgressCallback


@dataclass
class Weights:
    """The stored bytes of each group of objects that the same gc roots (such as tags) keep.

    A group is a bit mask with one bit for each root. Group 0 is what no root keeps.
    """

    stored: Counter[int]
    waste: int = 0
    """The bytes of garbage that are not worth freeing yet."""

    def frees(self, groups: Iterable[int]) -> int:
        """Return the extra bytes that gc would free if the objects in `groups` became garbage."""
        return sum(self.stored[group] for group in groups)


class Inventory:
    """A listing of a plain store's objects, with the steps for freeing their space.

    Most steps do nothing here, since deleting an object's file frees its bytes. `PackedInventory`
    overrides them. A `Collector` calls `plan`, `prepare` and `settle`, deletes the objects, and
    calls `finish`. In all methods, `dead` is the ids to delete and `pinned` is the packs in use.
    """

    archived: tuple[str, ...] = ()
    """Packs that gc must keep because they are in cold storage. `notes` has restore commands."""

    def __init__(self, objects: Objects, only: Collection[str] | None = None) -> None:
        self.listing = (
            objects.listing() if only is None else objects.find_into(Listing(), only, every=True)
        )
        self.notes: list[str] = []

    @property
    def waste(self) -> int:
        """The bytes of garbage that gc will leave in packs. A plain store has none."""
        return 0

    def weigh(self, keepers: Mapping[str, int], pinned: Set[str]) -> Weights:
        """Return the stored bytes, grouped by the gc roots (such as tags) that keep them.

        `keepers` maps each id to a bit mask of its roots.
        """
        stored: Counter[int] = Counter()
        for object_id in self.listing:
            stored[keepers.get(object_id, 0)] += self._own_bytes(object_id)
        return Weights(stored)

    def plan(self, dead: Collection[str], cutoff: float, pinned: Set[str]) -> None:
        """Choose the packs to rewrite or delete to free `dead`. A plain store has nothing to do.

        Packs written after `cutoff` lose nothing, though small ones may be merged.
        """

    def include_leftovers(self, dead: Collection[str]) -> None:
        """Plan to delete every unused chunk, if the chunk list of a `dead` blob is missing.

        An erase needs this, as any of them could be that blob's. A plain store has no chunks.
        """

    def require_complete(self) -> None:
        """Check that no blob to be kept has lost a chunk. A plain store has nothing to check.

        `PackedInventory` overrides this, and raises if a chunk is lost.
        """

    def prepare(self, flush: Callable[[], None], progress: ProgressCallback | None) -> list[str]:
        """Copy needed chunks out of the packs to be deleted, and return those packs' names."""
        return []

    def settle(self, dead: Collection[str], pinned: Set[str]) -> None:
        """Spare the packs that writers have started to use. Call once writers are blocked."""

    def finish(self, confirm: Callable[[], None]) -> None:
        """Delete the packs that the plan chose, calling `confirm` before each batch."""

    def staying(self, dead: Collection[str]) -> Set[str]:
        """Return the `dead` blobs that are still stored, because their pack is being kept."""
        return set()

    def traces(self, dead: Collection[str]) -> dict[str, set[str]]:
        """Return {pack: ids of `dead` blobs whose data it may still hold}, for packs that stay.

        Chunks that a live blob also uses do not count.
        """
        return {}

    def sharing(self, dead: Collection[str]) -> dict[str, int]:
        """Map each live blob that shares chunks with a `dead` one to the bytes shared."""
        return {}

    def freed(self, dead: Collection[str]) -> int:
        return sum(map(self._own_bytes, dead))

    def _own_bytes(self, object_id: str) -> int:
        """Return an object's stored size, without what it refers to or its chunks in packs."""
        return sum(stored.size for stored in self.listing[object_id])
