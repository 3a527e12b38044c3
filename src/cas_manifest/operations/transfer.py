"""Moving files that do not depend on one another between two stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Executor

from cas_manifest.graph.reader import Node
from cas_manifest.operations.spool import Spool
from cas_manifest.parallel import SMALL_BYTES, map_by_size
from cas_manifest.progress import SILENT, Meter
from cas_manifest.stores.backend import Chunk
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored

_FILES_PER_BATCH = 500
_BYTES_PER_BATCH = 256 * 1024 * 1024


def transfer(
    origin: Store,
    target: Store,
    files: Sequence[Stored],
    spool: Spool | None,
    meter: Meter,
) -> None:
    """Move `files`, hashing each. Those in `spool` need not be read again."""
    source, destination = origin.objects, target.objects
    arrived: list[str] = []

    def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield chunk
            meter.add(len(chunk))

    def move(stored: Stored) -> None:
        data = spool.take(stored) if spool else None
        if data is None and stored.size > SMALL_BYTES:
            destination.write(stored, counted(source.chunks(stored)))
        else:
            destination.write(stored, (source.read(stored) if data is None else data,))
            meter.add(stored.size)
        arrived.append(stored.id)

    workers = max(source.backend.workers, destination.backend.workers)
    with target.writing() as writer:
        try:
            map_by_size(move, files, lambda stored: stored.size, workers)
        finally:
            writer.wrote(arrived)


def transfer_on(
    executor: Executor,
    origin: Store,
    target: Store,
    files: Sequence[Stored],
    nodes: Mapping[str, Node],
    lost: Set[str],
    meter: Meter,
) -> None:
    """`transfer`, in batches on an executor's workers. Returns once all have arrived."""
    futures = []
    try:
        for batch in _batches(files):
            children = {child for stored in batch for child in nodes[stored.id].children}
            futures.append(executor.submit(_Batch(origin, target, batch, children - lost)))
        for future in futures:
            meter.add(future.result())
    except BaseException:
        for future in futures:
            future.cancel()
        raise


class _Batch:
    """One worker's task. It is a callable because Dask would search through plain arguments."""

    def __init__(self, origin: Store, target: Store, files: list[Stored], children: set[str]):
        self._job = (origin, target, files, children)

    def __call__(self) -> int:
        origin, target, files, children = self._job
        # A worker can outlive the caller and its protection, so it makes its own claim.
        with target.writing() as writer:
            writer.announce({*children, *(stored.id for stored in files)})
            writer.require(children)
            transfer(origin, target, files, None, SILENT)
            target.backend.sync()
        return sum(stored.size for stored in files)


def _batches(files: Sequence[Stored]) -> Iterator[list[Stored]]:
    batch: list[Stored] = []
    size = 0
    for stored in files:
        batch.append(stored)
        size += stored.size
        if len(batch) >= _FILES_PER_BATCH or size >= _BYTES_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
