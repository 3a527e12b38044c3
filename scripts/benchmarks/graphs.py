"""Large stores, written directly because a million `dump` calls would take too long."""

import hashlib
from pathlib import Path

from cas_manifest import Tags, open_store
from cas_manifest.format.manifest import encode_manifest

_FAN_OUT = 10


def write_tree(root: Path, count: int, label: str, tag: str | None = None) -> tuple[str, int]:
    """Write `count` manifests as a tree. Gives a leaf's id, and the length of its path to the top.

    Each has a few parameters and metrics, as a run or a model would.
    """
    store = open_store(root, create=True)
    for shard in range(256):
        (root / f"{shard:02x}").mkdir(exist_ok=True)
    ids = [""] * count
    for number in reversed(range(count)):
        first = number * _FAN_OUT + 1
        value = {
            "name": f"{label} {number}",
            "params": {"rate": number / count, "depth": number % 12},
            "metrics": {"auc": 1 - number / count},
            "inputs": [{"hash_str": each} for each in ids[first : first + _FAN_OUT]],
        }
        data = encode_manifest("Model", value)
        ids[number] = digest = hashlib.sha256(data).hexdigest()
        with open(f"{root}/{digest[:2]}/{digest[2:]}", "wb") as file:
            file.write(data)
    if tag:
        Tags(store)[tag] = ids[0]
    number, length = count - 1, 1
    while number:
        number, length = (number - 1) // _FAN_OUT, length + 1
    return ids[-1], length
