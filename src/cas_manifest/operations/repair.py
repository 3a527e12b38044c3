"""Restoring damaged objects from another store."""

from collections.abc import Collection, Sequence

from cas_manifest.errors import IntegrityError, MissingObjectError
from cas_manifest.operations.copy import require_same_ids
from cas_manifest.parallel import map_by_size
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored


def restore(
    store: Store, donor: Store, damaged: Collection[str], bad_files: Sequence[Stored]
) -> set[str]:
    """Write sound copies of `damaged` objects from `donor`, and give the ids that it could.

    A corrupt file is replaced under its own extension. The order does not matter: their referrers
    are incomplete already, and every object that arrives makes them less so.
    """
    require_same_ids(donor, store)
    donated = donor.objects.find(damaged, every=True)
    extensions: dict[str, set[str]] = {}
    for stored in bad_files:
        extensions.setdefault(stored.id, set()).add(stored.extension)

    def restore_one(files: tuple[Stored, ...]) -> bool:
        for offered in files:
            try:
                for extension in extensions.get(offered.id) or {each.extension for each in files}:
                    wanted = offered._replace(extension=extension)
                    store.objects.write(wanted, donor.objects.chunks(offered))
            except (IntegrityError, MissingObjectError):
                continue
            return True
        return False

    with store.writing() as writer:
        writer.announce(donated)
        workers = max(store.backend.workers, donor.backend.workers)
        done = map_by_size(restore_one, list(donated.values()), lambda each: each[0].size, workers)
        store.backend.sync()
    return {each for each, restored in zip(donated, done, strict=True) if restored}
