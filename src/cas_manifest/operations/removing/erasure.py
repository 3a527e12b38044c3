"""Removing the bytes of blobs that are on record as erased."""

from collections.abc import Mapping, Set

from cas_manifest.stores.absences import Absence
from cas_manifest.stores.base import Store
from cas_manifest.stores.guards.pins import PinReader
from cas_manifest.stores.removal import Removed, remove, sweeping
from cas_manifest.support.progress import ProgressCallback


def unfinished_erasures(store: Store) -> Mapping[str, Absence]:
    """Those whose erase was killed or kept from a pack, or that a write under way has put back."""
    erased = store.objects.absences.erased()
    return {each: erased[each] for each in store.objects.find(erased)}


def remove_erased(
    store: Store,
    erasures: Mapping[str, Absence],
    progress: ProgressCallback | None,
    *,
    record: bool = False,
) -> Removed:
    """With `record`, they are put on record first, so that writers refuse them from then on."""

    def still_erased(pins: PinReader) -> Set[str]:
        return erasures.keys() & absences.erased().keys()

    with sweeping(store.guard, "Nothing can be erased") as sweep:
        store.refresh()
        objects, absences = store.objects, store.objects.absences
        if record:
            store.allow_erasures()
            absences.foretell(erasures)
        ids = erasures.keys()
        removed = remove(
            objects,
            store.stock,
            sweep,
            ids,
            store.flush,
            still_erased,
            progress,
            traceless=True,
            large=[each for each in ids if erasures[each].head],
        )
        # Whoever undid an erasure meanwhile may have relied on the bytes that have now gone.
        absences.add({each: erasures[each] for each in removed.ids - absences.read().keys()})
        objects.tidy(lambda: PinReader(objects).read(only_open=True))
    store.flush()
    return removed
