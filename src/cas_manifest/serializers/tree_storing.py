"""Storing a folder tree."""

import io
from typing import Any

from cas_manifest.graph.folders.manifests import build_tree
from cas_manifest.graph.folders.scan import scan_tree
from cas_manifest.graph.titles import DIRECTORY
from cas_manifest.hashfs_types import HashAddress, HashFS
from cas_manifest.manifest import encode_manifest
from cas_manifest.parallel import map_parallel
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.serializers.blobs import Blobs
from cas_manifest.stores.objects import Stored, holds
from cas_manifest.stores.waiting import log
from cas_manifest.text import counted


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
    if scan.outward_links:
        log.warning(
            "Stored only the link, not the data, for %s leading out of the folder, such as %r. "
            "`casm put --follow-symlinks` stores the data.",
            counted(len(scan.outward_links), "symlink"),
            min(scan.outward_links),
        )
    meter = Meter(progress, "Storing", sum(scan.sizes), "bytes")
    tree = build_tree(scan, blobs.add_files(scan.paths, scan.sizes, meter), store.layout)
    if tree.levels:
        _write_manifests(blobs, tree.levels, progress)
    return tree.fields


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
