"""From a path into a store, and from a store to a path: what `casm put` and `casm get` do."""

import os
from collections.abc import Iterator
from pathlib import Path

from cas_manifest.errors import InvalidInputError, ManifestError, MissingObjectError
from cas_manifest.graph import titles
from cas_manifest.graph.folders.scan import is_folder
from cas_manifest.graph.reader import read_node
from cas_manifest.hashfs_types import HashAddress, HashFS
from cas_manifest.ids import short
from cas_manifest.manifest import OUTPUT_TITLE, Link, Manifest
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.ref import BlobRef
from cas_manifest.serializers.blobs import Blobs
from cas_manifest.serializers.destination import deliver
from cas_manifest.serializers.file import File
from cas_manifest.serializers.tree_restoring import (
    Item,
    file_item,
    read_elsewhere,
    write_file,
    write_tree,
)
from cas_manifest.serializers.tree_storing import store_tree
from cas_manifest.stores.backend import Chunk
from cas_manifest.stores.ingest import FilePath
from cas_manifest.stores.local import as_store
from cas_manifest.stores.local_paths import local_path, names_a_folder
from cas_manifest.stores.names import Name, resolve


def put_path(
    fs: HashFS,
    path: FilePath,
    progress: ProgressCallback | None = None,
    *,
    follow_symlinks: bool = False,
) -> HashAddress:
    """Store a file as a `File`, or a folder as a `Directory`.

    With `follow_symlinks`, each symlink inside a folder is stored as what it leads to.
    """
    if is_folder(path):
        return store_tree(fs, path, progress, follow_symlinks=follow_symlinks)
    store = as_store(fs)
    with store.writing():
        address = File.pack(path, fs, progress).self_dump(fs)
    store.settle()
    return address


def get_path(
    fs: HashFS,
    name: Name,
    destination: FilePath,
    *,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write an artifact to `destination`, verified and all at once, and give the path written.

    A `Directory` becomes a folder. Any other built-in, or a bare blob, becomes a file of its stored
    bytes, and a `File` goes under its own name if `destination` is a folder. An Output stands for
    its value. Nothing is replaced unless `force`.
    """
    text = local_path(destination)
    blobs, path = Blobs(fs, cached=False), Path(text)
    content = _content(blobs, resolve(blobs.store, name).id)

    def write(staged: str) -> None:
        if isinstance(content, Manifest):
            write_tree(blobs, content.value, staged, progress)
        else:
            write_file(blobs, content, staged, Meter(progress, "Writing", content.size, "bytes"))

    if isinstance(content, Item) and (os.path.isdir(text) or names_a_folder(text)):
        if not content.name:
            raise InvalidInputError(
                f"{text} is a folder, and the artifact has no file name of its own. Name a file."
            )
        path /= content.name
    deliver(blobs.store, path, write, is_folder=isinstance(content, Manifest), force=force)
    return path


def file_chunks(fs: HashFS, name: Name) -> Iterator[Chunk]:
    """The bytes of the file that `get_path` would write, followed by an error if they are wrong."""
    blobs = Blobs(fs, cached=False)
    content = _content(blobs, object_id := resolve(blobs.store, name).id)
    if isinstance(content, Manifest):
        raise InvalidInputError(f"{short(object_id)} is a folder. Name a path to write it to.")
    return blobs.chunks(content.target, content.size)


def _content(blobs: Blobs, object_id: str) -> Manifest | Item:
    """The manifest of a folder, or the one blob that an artifact comes down to."""
    while True:
        try:
            node = read_node(blobs.store, object_id)
            manifest, size = node.manifest, node.size or 0
        except MissingObjectError:
            manifest, size = read_elsewhere(blobs, object_id), 0
        if manifest is None:
            return Item("", "file", object_id, size)
        if manifest.title == titles.DIRECTORY:
            return manifest
        if manifest.title not in (OUTPUT_TITLE, *titles.ONE_BLOB):
            raise ManifestError(
                f"{short(object_id)} is a {manifest.title}, which is no file or folder. "
                "Open it with its class, or get one of the objects that `casm show` lists in it."
            )
        link = _link(manifest, "value" if manifest.title == OUTPUT_TITLE else "data", object_id)
        if manifest.title == titles.FILE and blobs.store.layout.digest_of(link.id):
            data = BlobRef(link.id, max(link.blob_size or 0, 0))
            return file_item(blobs, manifest.value.get("name"), data)
        if manifest.title != OUTPUT_TITLE or link.blob_size is not None:
            return Item("", "file", link.id, link.blob_size or 0)
        object_id = link.id


def _link(manifest: Manifest, field: str, object_id: str) -> Link:
    for link in manifest.links:
        if link.path == field:
            return link
    raise ManifestError(f"The {manifest.title} {object_id} has no Ref in its field {field}.")
