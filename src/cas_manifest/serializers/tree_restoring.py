"""Writing stored files and folder trees out. A manifest is trusted with nothing."""

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, ManifestError
from cas_manifest.graph.folders.file_names import is_link_target, is_plain_name, local_name
from cas_manifest.graph.folders.repeats import ENTRIES_TO_WRITE, check_repeats, count_entries
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.titles import DIRECTORY
from cas_manifest.manifest import Manifest, parse_manifest
from cas_manifest.parallel import checkpoint, map_by_size
from cas_manifest.progress import Meter, ProgressCallback
from cas_manifest.ref import BlobRef
from cas_manifest.serializers.blobs import Blobs
from cas_manifest.stores.local_errors import explain

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Item(NamedTuple):
    """A checked entry. `target` is an id, or for a symlink its text."""

    name: str
    kind: str
    target: str
    size: int = 0
    executable: bool = False


def write_file(blobs: Blobs, item: Item, path: str, meter: Meter) -> None:
    """Create a file that is not there yet."""
    with open(os.open(path, _NEW_FILE, 0o777 if item.executable else 0o666), "wb") as file:
        for chunk in blobs.chunks(item.target, item.size):
            checkpoint()
            file.write(chunk)
            meter.add(len(chunk))


def write_tree(
    blobs: Blobs, fields: dict[str, Any], root: str, progress: ProgressCallback | None = None
) -> None:
    """Create the folder `root`, and in it all that a Directory with these fields holds."""
    top = _checked(blobs, fields, "The Directory")
    listings = _read_subfolders(blobs, top, Meter(progress, "Reading folders"))
    _check_size({"": top, **listings})

    files: list[tuple[str, Item]] = []
    links: list[tuple[str, Item]] = []
    folders = [("", top)]
    for folder, items in folders:  # which grows meanwhile
        _create(root, folder, os.mkdir)
        for item in items:
            inner = f"{folder}/{item.name}"
            if item.kind == "folder":
                folders.append((inner, listings[item.target]))
            else:
                (files if item.kind == "file" else links).append((inner, item))

    meter = Meter(progress, "Writing", sum(item.size for _, item in files), "bytes")

    def write(job: tuple[str, Item]) -> None:
        _create(root, job[0], lambda path: write_file(blobs, job[1], path, meter))

    def link(job: tuple[str, Item]) -> None:
        _create(root, job[0], lambda path: os.symlink(job[1].target, path))

    blobs.expect({item.target for _, item in files})
    map_by_size(write, files, lambda job: job[1].size, blobs.store.backend.workers)
    for job in links:  # last, so that nothing can be written through one
        link(job)


def _check_size(listings: dict[str, list[Item]]) -> None:
    folders = {
        each: [item.target if item.kind == "folder" else None for item in items]
        for each, items in listings.items()
    }
    listed = sum(map(len, folders.values()))
    check_repeats(count_entries(folders), listed, ENTRIES_TO_WRITE, "write")


def _create(root: str, inner: str, create: Callable[[str], None]) -> None:
    try:
        create(root + inner)
    except FileExistsError:
        raise InvalidInputError(
            f"This file system takes {inner[1:]!r} for another entry of its folder, as the names "
            "differ only in case or in how accents are spelled. Write the folder to a file system "
            "that tells them apart."
        ) from None
    except OSError as error:
        raise explain(error, "write", repr(inner[1:] or root)) from None


def _read_subfolders(blobs: Blobs, top: list[Item], meter: Meter) -> dict[str, list[Item]]:
    reader = Reader(blobs.store, keep_manifests=True, meter=meter)
    listings: dict[str, list[Item]] = {}
    level: Iterable[Item] = top
    while ids := {each.target for each in level if each.kind == "folder"} - listings.keys():
        for object_id, node in reader.read(ids).items():
            manifest = node.manifest
            if node.kind == "unreadable":
                raise reader.errors[object_id]
            if node.size is None:
                manifest = read_elsewhere(blobs, object_id)
            if manifest is None or manifest.title != DIRECTORY:
                raise ManifestError(f"Object {object_id} is listed as a folder, but is not one.")
            listings[object_id] = _checked(blobs, manifest.value, f"Directory {object_id}")
        level = [item for each in ids for item in listings[each]]
    return listings


def read_elsewhere(blobs: Blobs, object_id: str) -> Manifest | None:
    """A manifest that is not among the store's files: a subclass of `HashFS` may still have it."""
    data = b"".join(blobs.chunks(object_id, 0))
    return parse_manifest(data, blobs.store.layout.digest_length)


def _checked(blobs: Blobs, fields: dict[str, Any], owner: str) -> list[Item]:
    entries = fields.get("entries")
    if not isinstance(entries, list):
        raise ManifestError(f"{owner} has no list of entries. Nothing was written.")
    items: dict[str, Item] = {}
    for entry in entries:
        name = entry.get("name") if isinstance(entry, dict) else None
        if not (isinstance(name, str) and is_plain_name(name)):
            problem = "which is not a plain file name"
        elif (name := local_name(name)) in items:
            problem = "more than once"
        elif item := _item(blobs, name, entry):
            items[name] = item
            continue
        else:
            problem = "which is no file, folder or symlink"
        raise ManifestError(f"{owner} has the entry {name!r}, {problem}. Nothing was written.")
    return list(items.values())


def _item(blobs: Blobs, name: str, entry: dict[str, Any]) -> Item | None:
    kind, ref = entry.get("kind"), entry.get("ref")
    if kind == "symlink" and is_link_target(entry.get("target")):
        return Item(name, kind, local_name(entry["target"]))
    if not (isinstance(ref, dict) and isinstance(ref.get("hash_str"), str)):
        return None
    target, size = blobs.store.layout.digest_of(ref["hash_str"]), ref.get("blob_size")
    if target and kind == "folder":
        return Item(name, kind, target)
    if target and kind == "file" and type(size) is int and size >= 0:
        return Item(name, kind, target, size, entry.get("executable") is True)
    return None


def file_item(blobs: Blobs, name: object, data: BlobRef) -> Item:
    """The content of a File, under a name that is safe to write to."""
    if not (isinstance(name, str) and is_plain_name(name)):
        raise ManifestError(
            f"The File is named {name!r}, which is not a plain file name. Nothing was written."
        )
    return Item(local_name(name), "file", blobs.id_of(data), data.blob_size)
