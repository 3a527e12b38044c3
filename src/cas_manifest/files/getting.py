"""Writing stored files and folders to disk, as `casm get` does. Manifests are untrusted input."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cas_manifest.errors import ErasedError, InvalidInputError, ManifestError, MissingObjectError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.destination import deliver
from cas_manifest.files.file_names import is_link_target, is_plain_name, local_name
from cas_manifest.files.listings import Listing
from cas_manifest.files.repeats import ENTRIES_TO_WRITE, check_repeats, count_entries
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Manifest, parse_manifest
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import DIRECTORY, Entry, Shape, content_of, shape_of, value_of
from cas_manifest.graph.folders import no_file_or_folder, not_a_folder
from cas_manifest.graph.names import Name, Resolved, resolve
from cas_manifest.graph.reader import Reader, read_node
from cas_manifest.ref import BlobRef
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.support.disk import explain, write_to_disk
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.local_paths import local_path, names_a_folder
from cas_manifest.support.parallel import batched, map_parallel, stop_if_cancelled
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import Chunk, FilePath, write_each
from cas_manifest.support.text import counted, some_of
from cas_manifest.support.waiting import log

_FILES_AT_ONCE = 25_000


def get_path(
    fs: HashFS,
    name: Name | Resolved,
    destination: FilePath,
    *,
    force: bool = False,
    source: bool = False,
    skip_erased: bool = False,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write an artifact to `destination` atomically, checking hashes. Return the path written.

    A `Directory` becomes a folder. Any other built-in, or a bare blob, becomes a file of its stored
    bytes, and a `File` goes under its own name if `destination` is a folder. An Output stands for
    its value. With `source`, it writes the code that made the artifact. Nothing is replaced
    unless `force`, and even then a folder keeps its .git and what a .casmignore leaves out. With
    `skip_erased`, a folder comes without its erased files.
    """
    text = local_path(destination)
    blobs, path = Blobs(fs, cached=False), Path(text)
    if source:
        name = source_of(fs, name)
    content = content_at(blobs, resolve(blobs.store, name))

    def write(staged: str) -> None:
        if isinstance(content, Manifest):
            write_tree(blobs, content.value, staged, progress, skip_erased=skip_erased)
        else:
            write_file(blobs, content, staged, progress, eager=True)

    if isinstance(content, Entry) and (os.path.isdir(text) or names_a_folder(text)):
        if not content.name:
            raise InvalidInputError(
                f"{text} is a folder, and the artifact has no file name of its own. Name a file."
            )
        path /= content.name
    deliver(blobs.store, path, write, is_folder=isinstance(content, Manifest), force=force)
    return path


def find_run(store: Store, name: Name | Resolved) -> tuple[str, StoredRun]:
    """Return the id and record of the named Run, or of the Run that made the named Output."""
    object_id = resolve(store, name).id
    run = shape_of(read_node(store, object_id).manifest)
    if run_id := run.run(store.layout.digest_length):
        run = shape_of(read_node(store, run_id).manifest)
    if not run.is_run:
        raise InvalidInputError(f"{short(object_id)} is no Output or Run, so no run is on record.")
    return run_id or object_id, run.as_run


def source_of(fs: HashFS, name: Name | Resolved) -> str:
    """Return the id of the Directory that holds the code which made an artifact."""
    store = as_store(fs)
    run, length = find_run(store, name)[1], store.layout.digest_length
    if source := run.source(length):
        if gaps := [f"{file} ({reason})" for file, reason in run.source_gaps.items()]:
            log.warning("This source is not whole: %s.", some_of(gaps))
        return source
    raise InvalidInputError(
        f"The run of {run.step!r} recorded no source, so its code is unknown"
        + (f", but for the commit {run.commit}." if run.commit else ".")
    )


def file_chunks(fs: HashFS, name: Name | Resolved) -> Iterator[Chunk]:
    """Yield the bytes of a single-file artifact. Raise at the end if their hash is wrong."""
    blobs = Blobs(fs, cached=False)
    content = content_at(blobs, found := resolve(blobs.store, name))
    if isinstance(content, Manifest):
        raise InvalidInputError(f"{short(found.id)} is a folder. Name a path to write it to.")
    return blobs.chunks(content.target, content.size or 0)


def content_at(blobs: Blobs, found: Resolved) -> Manifest | Entry:
    """Return what would be written for an artifact: a folder's manifest, or a file's entry."""
    if file := found.file:
        data = BlobRef(file.target, file.size or 0)
        return file_item(blobs, file.name, data)._replace(executable=file.executable)
    sizes: dict[str, int | None] = {}

    def read(object_id: str) -> Manifest | None:
        try:
            node = read_node(blobs.store, object_id)
        except MissingObjectError:
            return _read_elsewhere(blobs, object_id)
        sizes[object_id] = node.size
        return node.manifest

    object_id, manifest = value_of(found.id, read)
    shape, link = shape_of(manifest), content_of(manifest)
    if manifest is None or shape.is_folder:
        return manifest or Entry("", "file", object_id, sizes.get(object_id))
    if shape.is_state or not (shape.is_output or shape.is_data):
        raise no_file_or_folder(object_id, manifest)
    if link is None:
        field = shape.content_field
        raise ManifestError(f"The {manifest.title} {object_id} has no Ref in its field {field}.")
    size = max(link.blob_size or 0, 0)
    if shape.is_file and blobs.store.layout.digest_of(link.id):
        item = file_item(blobs, manifest.value.get("name"), BlobRef(link.id, size))
        return item._replace(executable=shape.is_executable)
    return Entry("", "file", link.id, size)


def write_file(
    blobs: Blobs, item: Entry, path: str, progress: ProgressCallback | None, eager: bool = False
) -> None:
    """Write `item`'s blob to the new file `path`. If `eager`, use direct I/O when large."""
    meter = Meter(progress, "Writing", item.size, "bytes")
    _write(item, blobs.chunks(item.target, item.size or 0), path, meter, eager)


def _write(item: Entry, chunks: Iterable[Chunk], path: str, meter: Meter, eager: bool) -> None:
    def metered() -> Iterator[Chunk]:
        for chunk in chunks:
            stop_if_cancelled()
            yield chunk
            meter.add(len(chunk))

    mode = 0o777 if item.executable else 0o666
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        (write_to_disk if eager else write_each)(descriptor, metered())
    finally:
        os.close(descriptor)


def read_tree(
    blobs: Blobs, fields: dict[str, Any], progress: ProgressCallback | None = None
) -> dict[str, Listing]:
    """Read a Directory and all its subfolders, and return {folder id: its validated entries}.

    `fields` are the top Directory's fields. Its entries are under the key "".
    """
    listed = 0

    def read(object_id: str) -> Listing:
        nonlocal listed
        node = reader.node(object_id)
        if node.kind == "unreadable":
            raise reader.errors[object_id]
        manifest = _read_elsewhere(blobs, object_id) if node.size is None else node.manifest
        if manifest is None or not shape_of(manifest).is_folder:
            raise not_a_folder(object_id)
        entries = _checked(blobs, manifest.value, f"Directory {object_id}")
        listed += len(entries)
        return Listing(entries, compress=listed > _FILES_AT_ONCE)

    reader = Reader(blobs.store, keep_manifests=True, meter=Meter(progress, "Reading folders"))
    level = [Listing(_checked(blobs, fields, "The Directory"))]
    tree = {"": level[0]}
    while ids := list({sub.target for up in level for sub in up.folders if sub.target not in tree}):
        level = map_parallel(read, ids, blobs.store.objects.workers)
        tree.update(zip(ids, level, strict=True))
    check_repeats(count_entries(tree), sum(map(len, tree.values())), ENTRIES_TO_WRITE, "write")
    return tree


def write_tree(
    blobs: Blobs,
    fields: dict[str, Any],
    root: str,
    progress: ProgressCallback | None = None,
    *,
    skip_erased: bool = False,
) -> Iterator[tuple[str, Entry]]:
    """Create the folder `root` from a Directory's fields. Return each file's path and entry."""

    def every_file() -> Iterator[tuple[str, Entry]]:
        for folder, listing in folders:
            yield from ((f"{folder}/{item.name}", item) for item in listing if item.kind == "file")

    def files() -> Iterator[tuple[str, Entry]]:
        return (file for file in every_file() if file[1].target not in erased)

    def write(batch: list[tuple[str, Entry]], at: int, chunks: Iterable[Chunk]) -> None:
        inner, item = batch[at]
        try:
            _create(root, inner, lambda path: _write(item, chunks, path, meter, eager=False))
        except ErasedError as error:
            raise ErasedError(
                f"{error} It is the file {inner[1:]!r}. `casm get --skip-erased` writes the rest."
            ) from None

    def write_all(batch: list[tuple[str, Entry]]) -> None:
        wanted = [Stored(item.target, "", item.size or 0, packed=True) for _, item in batch]
        blobs.read_each(wanted, partial(write, batch), total)

    listings = read_tree(blobs, fields, progress)
    folders = [("", listings[""])]
    for folder, listing in folders:  # The loop appends each subfolder that it meets.
        _create(root, folder, os.mkdir)
        folders += ((f"{folder}/{item.name}", listings[item.target]) for item in listing.folders)

    erased = blobs.erasures()
    gone = [file for file in every_file() if file[1].target in erased] if erased else []
    total = sum(listing.size for _, listing in folders) - sum(item.size or 0 for _, item in gone)
    meter = Meter(progress, "Writing", total, "bytes")
    if gone and skip_erased:
        names = some_of([inner[1:] for inner, _ in gone])
        log.warning("Left out %s: %s.", counted(len(gone), "erased file"), names)
    elif gone:
        write_all(gone)  # This raises, before any time is spent on the other files.
    for batch in batched(files(), _FILES_AT_ONCE):
        write_all(batch)
    # Links come last, so that nothing is written through one.
    for folder, listing in folders:
        for link in listing.links:
            _create(root, f"{folder}/{link.name}", partial(os.symlink, link.target))
    return files()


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


def _read_elsewhere(blobs: Blobs, object_id: str) -> Manifest | None:
    """Read a manifest that the store's files lack, in case a `HashFS` subclass can fetch it."""
    data = b"".join(blobs.chunks(object_id, 0))
    return parse_manifest(data, blobs.store.layout.digest_length)


def _checked(blobs: Blobs, fields: dict[str, Any], owner: str) -> list[Entry]:
    """Return a Directory's entries. Raise if one is malformed or could lead out of the folder."""
    folder, layout = Shape(DIRECTORY, fields), blobs.store.layout
    if folder.field("entries", list) is None:
        raise ManifestError(f"{owner} has no list of entries. Nothing was written.")
    items: dict[str, Entry] = {}
    for name, kind, target, size, executable in folder.entries(layout.digest_length):
        is_link = kind == "symlink" and is_link_target(target)
        has_ref = target and (kind == "folder" or (kind == "file" and size is not None))
        if not is_plain_name(name):
            problem = "which is not a plain file name"
        elif (name := local_name(name)) in items:
            problem = "more than once"
        elif is_link or (has_ref and layout.digest_of(target)):
            items[name] = Entry(name, kind, local_name(target), size, executable)
            continue
        else:
            problem = "which is no file, folder or symlink"
        raise ManifestError(f"{owner} has the entry {name!r}, {problem}. Nothing was written.")
    return list(items.values())


def file_item(blobs: Blobs, name: object, data: BlobRef) -> Entry:
    """Return the entry for a File's name and blob. Raise if the name is unsafe to write to."""
    if not (isinstance(name, str) and is_plain_name(name)):
        raise ManifestError(
            f"The File is named {name!r}, which is not a plain file name. Nothing was written."
        )
    return Entry(local_name(name), "file", blobs.id_of(data), data.blob_size)
