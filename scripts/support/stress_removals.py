"""What the stress run's collector erases and evicts: the very blobs that the writers share."""

import random
from collections.abc import Iterator

import cas_manifest as cas


def remove_something(store: cas.Store, archive: cas.Store, chance: random.Random) -> str | None:
    """Erase one blob of a writer's artifact, or evict the artifact. Says what it did."""
    tags = [ref for name, ref in cas.Tags(store).items() if name.startswith("writer")]
    if not tags:
        return None
    root = chance.choice(tags)
    graph = cas.walk(store, root)
    blobs = sorted(each for each, kind in graph.nodes(data="kind") if kind == "blob")
    if blobs and chance.random() < 0.3:
        cas.erase(store, chance.choice(blobs), reason="stress")
        return "erases finished"
    cas.copy_closure(store, archive, root)
    parts = [each for each, kind in graph.nodes(data="kind") if kind == "manifest"]
    report = cas.evict(store, parts, kept_in=archive)
    return "evictions that removed blobs" if report.evicted else None


def lost_by_eviction(store: cas.Store, archive: cas.Store) -> Iterator[str]:
    for each, absence in store.objects.absences.read().items():
        if absence.reason == "evicted" and not archive.exists(each):
            yield f"the evicted blob {each} is in neither store"
