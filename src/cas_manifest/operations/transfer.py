"""Having an executor's workers move files that do not depend on one another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import Executor

from cas_manifest.graph.reader import Node
from cas_manifest.stores.base import Store
from cas_manifest.stores.batches import write_from
from cas_manifest.stores.objects import Stored
from cas_manifest.support.progress import SILENT, Meter

_FILES_PER_BATCH = 500
_BYTES_PER_BATCH = 256 * 1024 * 1024


def transfer_on(
    executor: Executor,
    origin: Store,
    target: Store,
    files: Sequence[Stored],
    nodes: Mapping[str, Node],
    lost: Set[str],
    meter: Meter,
) -> None:
    """Move `files` in batches. Returns once all have arrived."""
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
        with target.writing(sync=True) as writer:
            writer.announce({*children, *(stored.id for stored in files)})
            writer.require(children)
            write_from(origin, target, files, SILENT)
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
