"""Storing a folder tree.

The manifests are built as plain JSON: a model for each entry would cost more than its file does.
"""

import io
from collections import defaultdict
from typing import Any

from cas_manifest.hashfs_types import HashAddress, HashFS
from cas_manifest.manifest import encode_manifest
from cas_manifest.parallel import map_parallel
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.serializers.blobs import Blobs
from cas_manifest.serializers.sources import scan_tree
from cas_manifest.serializers.titles import DIRECTORY
from cas_manifest.stores.objects import Stored, holds


def store_tree(
    fs: HashFS,
    path: object,
    progress: ProgressCallback | None = None,
    *,
    follow_symlinks: bool = False,
) -> HashAddress:
    """Store a folder, as one operation."""
    blobs = Blobs(fs)
    with blobs.store.writing() as writer:
        fields = store_contents(blobs, path, progress, follow_symlinks=follow_symlinks)
        writer.confirm()
        address = fs.put(io.BytesIO(encode_manifest(DIRECTORY, fields)))
    blobs.store.settle()
    return address


def store_contents(
    blobs: Blobs,
    path: object,
    progress: ProgressCallback | None = None,
    *,
    follow_symlinks: bool = False,
) -> dict[str, Any]:
    """Store all that is under a folder, and give the fields of the folder's own manifest."""
    store = blobs.store
    scan = scan_tree(path, store.root, Meter(progress, "Listing"), follow_symlinks=follow_symlinks)
    meter = Meter(progress, "Storing", sum(scan.sizes), "bytes")
    for entry, stored in zip(
        scan.files, blobs.add_files(scan.paths, scan.sizes, meter), strict=True
    ):
        entry["ref"] = {"hash_str": stored.id, "blob_size": stored.size}

    values: list[dict[str, Any]] = []
    for folder in scan.folders:
        sizes = [each["ref"]["blob_size"] for each in folder.entries if each["kind"] == "file"]
        values.append({"entries": folder.entries, "files": len(sizes), "size": sum(sizes)})

    heights = [0] * len(values)
    levels: defaultdict[int, dict[Stored, bytes]] = defaultdict(dict)
    for index in range(len(values) - 1, 0, -1):
        _, _, entry, parent = scan.folders[index]
        data = encode_manifest(DIRECTORY, values[index])
        stored = Stored(store.layout.new_hash(data).hexdigest(), "", len(data))
        levels[heights[index]][stored] = data
        entry["ref"] = {"hash_str": stored.id}
        heights[parent] = max(heights[parent], heights[index] + 1)
        values[parent]["files"] += values[index]["files"]
        values[parent]["size"] += values[index]["size"]
    if levels:
        _write_manifests(blobs, [levels[height] for height in sorted(levels)], progress)
    return values[0]


def _write_manifests(
    blobs: Blobs, levels: list[dict[Stored, bytes]], progress: ProgressCallback | None
) -> None:
    """Write each level in parallel. A level refers only to those before it."""
    store = blobs.store
    manifests = {stored: data for level in levels for stored, data in level.items()}
    meter = Meter(progress, "Storing folders", len(manifests))

    with store.writing() as writer:
        present = writer.claim({stored.id for stored in manifests})

        def write(stored: Stored) -> None:
            if blobs.foreign is not None:
                blobs.foreign.put(io.BytesIO(manifests[stored]))
            elif not holds(present, stored):
                store.objects.write(stored, [manifests[stored]])
            meter.add(1)

        for level in levels:
            writer.confirm()
            map_parallel(write, level, store.backend.workers)
            writer.wrote(stored.id for stored in level)
