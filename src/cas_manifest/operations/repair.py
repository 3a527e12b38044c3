"""Restoring damaged objects from another store."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cas_manifest.errors import IntegrityError, MissingObjectError
from cas_manifest.graph.closure import find_closure, parents_first
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.copy import require_same_ids
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored
from cas_manifest.support.parallel import map_by_size
from cas_manifest.support.progress import Meter, ProgressCallback


class Damage(NamedTuple):
    """What a check found."""

    ids: Collection[str]
    opaque: Collection[str]
    """Those of `ids` that only BlobRefs reach, and that therefore have no closure."""
    bad_files: Sequence[Stored]


def restore(
    store: Store, donor: Store, damage: Damage, progress: ProgressCallback | None = None
) -> set[str]:
    """Write sound copies of damaged objects from `donor`, and give the ids that it could.

    What a damaged manifest hid is restored too if it is absent, and before that manifest, as in
    any other write. A corrupt file is replaced under its own extension.
    """
    require_same_ids(donor, store)
    reader = Reader(donor, meter=Meter(progress, "Reading"))
    roots = [Resolved(each) for each in damage.ids if each not in damage.opaque]
    nodes = reader.locate(damage.opaque) | find_closure(reader, roots).nodes
    extensions: dict[str, set[str]] = {}
    for stored in damage.bad_files:
        extensions.setdefault(stored.id, set()).add(stored.extension)

    def restore_one(files: tuple[Stored, ...]) -> bool:
        meter.add(1)
        for offered in files:
            try:
                for extension in extensions.get(offered.id) or {each.extension for each in files}:
                    wanted = offered._replace(extension=extension)
                    store.objects.write(wanted, donor.objects.chunks(offered))
            except (IntegrityError, MissingObjectError):
                continue
            writer.wrote([offered.id])
            return True
        return False

    restored: set[str] = set()
    workers = max(store.objects.workers, donor.objects.workers)
    with store.writing(sync=True) as writer:
        donated = donor.objects.find(writer.absent(nodes).union(damage.ids), every=True)
        meter = Meter(progress, "Repairing", len(donated))
        for layer in reversed(parents_first(nodes)):
            offers = [donated[each] for each in layer if each in donated]
            writer.confirm()
            done = map_by_size(restore_one, offers, lambda files: files[0].size, workers)
            restored.update(files[0].id for files, ok in zip(offers, done, strict=True) if ok)
    return restored
