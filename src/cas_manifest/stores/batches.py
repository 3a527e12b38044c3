"""Writing many objects that do not refer to one another, as part of one operation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored, holds
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.progress import Meter
from cas_manifest.support.streams import Chunk


def write_from(
    origin: Store,
    target: Store,
    files: Sequence[Stored],
    meter: Meter,
    at_hand: Callable[[Stored], bytes | None] = lambda stored: None,
) -> None:
    """Copy `files`, which are announced, hashing each. Those `at_hand` are not read again."""
    arrived: list[str] = []

    def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield chunk
            meter.add(len(chunk))

    def write(index: int, chunks: Iterable[Chunk]) -> None:
        data = at_hand(stored := files[index])
        target.objects.write(stored, counted(chunks if data is None else [data]))
        arrived.append(stored.id)

    with target.writing() as writer:
        try:
            origin.objects.read_each(files, write, target.objects.workers)
        finally:
            writer.wrote(arrived)


def write_manifests(store: Store, levels: Sequence[Mapping[Stored, bytes]], meter: Meter) -> None:
    """Write those that are absent. A level refers only to the levels before it."""

    def write(manifest: tuple[Stored, bytes]) -> None:
        if not holds(present, manifest[0]):
            store.objects.write(manifest[0], [manifest[1]])
        meter.add(1)

    with store.writing() as writer:
        present = writer.claim({stored.id for level in levels for stored in level})
        for level in levels:
            writer.confirm()
            map_parallel(write, level.items(), store.objects.workers)
            writer.wrote(stored.id for stored in level)
