"""Storing a folder tree."""

import io
from functools import partial

from cas_manifest.files.blobs import Blobs
from cas_manifest.files.manifests import Levels, build_tree
from cas_manifest.files.scan import scan_tree
from cas_manifest.stores.batches import write_manifests
from cas_manifest.support.hashfs_types import HashAddress
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import counted
from cas_manifest.support.waiting import log


def store_tree(
    blobs: Blobs, path: object, progress: ProgressCallback | None = None, follow: bool = False
) -> HashAddress:
    """Store a folder, as one operation. With `follow`, a symlink is what it leads to."""
    with blobs.store.writing() as writer:
        data = store_contents(blobs, path, progress, follow)
        writer.confirm()
        return (blobs.store if blobs.foreign is None else blobs.foreign).put(io.BytesIO(data))


def store_contents(
    blobs: Blobs, path: object, progress: ProgressCallback | None = None, follow: bool = False
) -> bytes:
    """Store all that is under a folder, and give the folder's own manifest."""
    store = blobs.store
    scan = scan_tree(path, store.root, Meter(progress, "Listing"), follow_symlinks=follow)
    if scan.outward_links:
        log.warning(
            "Stored only the link, not the data, for %s leading out of the folder, such as %r. "
            "`casm put --follow-symlinks` stores the data.",
            counted(len(scan.outward_links), "symlink"),
            min(scan.outward_links),
        )
    meter = Meter(progress, "Storing", scan.size, "bytes")
    folders = Meter(progress, "Storing folders", len(scan.folders) - 1)

    def keep(levels: Levels) -> None:
        if blobs.foreign is None:
            return write_manifests(store, levels, folders)
        for data in (data for level in levels for data in level.values()):
            blobs.foreign.put(io.BytesIO(data))
        return None

    with store.writing():
        return build_tree(scan.folders, store.layout, partial(blobs.add_files, meter=meter), keep)
