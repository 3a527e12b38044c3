"""Storing the curves of one of MLflow's runs, unless an earlier import has all their points."""

from typing import Any

from cas_manifest.format.curves import BLOCK_POINTS, EXTENSION, encode_block
from cas_manifest.importers.mlflow.client import Tracking
from cas_manifest.importers.mlflow.records import number_of
from cas_manifest.masking.secrets import Secrets
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.streams import ChunkStream


def store_curves(
    tx: Transaction, tracking: Tracking, run: Any, earlier: Any, lengths: list[int]
) -> tuple[dict[str, Any] | None, list[int]]:
    """Return (the BlobRef of a run's curves if it has any, their lengths in order of name).

    `earlier` and `lengths` are an earlier result. MLflow never changes or removes a point, so
    curves of the same lengths are the same. The run's end and its latest values would prove
    nothing, since a point can be added at any step after the run has ended.
    """
    run_id, keys = run.info.run_id, sorted(run.data.metrics)
    if not keys:
        return None, []
    if earlier and len(lengths) == len(keys) and not tx.missing([earlier["hash_str"]]):
        pairs = zip(keys, lengths, strict=True)
        if all(tracking.has_length(run_id, key, length) for key, length in pairs):
            return earlier, lengths
    secrets, points, lengths, blocks = Secrets(), [], [], []
    for key in keys:
        name, history = secrets.in_name(key), tracking.client.get_metric_history(run_id, key)
        own = [(name, at.step or 0, at.timestamp or 0, number_of(at.value)) for at in history]
        lengths.append(len(own))
        points += sorted(own, key=lambda point: (*point[1:3], repr(point[3])))
        whole = len(points) - len(points) % BLOCK_POINTS
        for start in range(0, whole, BLOCK_POINTS):
            blocks.append(encode_block(points[start : start + BLOCK_POINTS]))
        del points[:whole]
    if points:
        blocks.append(encode_block(points))
    if not blocks:
        return None, lengths
    blob = tx.put_blob(ChunkStream(iter(blocks)), EXTENSION)
    return {"hash_str": blob.id, "blob_size": blob.size}, lengths
