"""Storing a file, a folder on disk, or a small tree of files that are held in memory."""

import json
import marshal
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cas_manifest.errors import FormatError
from cas_manifest.files.file_names import local_name, stored_name
from cas_manifest.files.intake.known import KnownFiles
from cas_manifest.files.intake.manifests import Levels, build_tree
from cas_manifest.files.intake.scan import Folder, scan_tree
from cas_manifest.format.layout import Layout
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import LARGE_BYTES, Stored, holds
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.hashfs_types import HashAddress, HashFS
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import unreadable

_FILES_WORTH_LOOKING_AHEAD = 50_000


def store_file(store: Store, path: str, meter: Meter, *, rehash: bool = False) -> Stored:
    known = KnownFiles(path, store.layout, rehash=rehash)
    with store.transaction(heal=rehash) as tx:
        (stored,) = _put_changed(tx, known, meter, [path], None)
    known.save()
    return stored


def store_tree(
    fs: HashFS, path: object, progress: ProgressCallback | None = None, **options: Any
) -> HashAddress:
    """Store a folder as a Directory. The options are those of `store_contents`."""
    store = as_store(fs)
    with store.transaction() as tx:
        data = store_contents(store, path, progress=progress, **options)
        # Its entries are stored already. Without `allow_missing`, a run would defer this write, and
        # then upload a manifest of any size without looking whether the store has it.
        return tx.put_manifest(data, allow_missing=True)


def store_contents(
    store: Store,
    path: object,
    *,
    progress: ProgressCallback | None = None,
    follow_symlinks: bool = False,
    exclude: Sequence[str] | None = (),
    rehash: bool = False,
    without_git: bool = False,
) -> bytes:
    """Store everything under a folder, and return the folder's own manifest without storing it.

    The options are those of `put_path`. With `exclude=None`, .casmignore files do not apply.
    """
    patterns = [exclude] if isinstance(exclude, str) else exclude
    meter = Meter(progress, "Listing")
    scan = scan_tree(
        path,
        store.root,
        meter,
        follow_symlinks=follow_symlinks,
        exclude=patterns,
        without_git=without_git,
    )
    scan.warn()
    meter = Meter(progress, "Storing", scan.size, "bytes")
    folders = Meter(progress, "Storing folders", len(scan.folders) - 1)
    known = KnownFiles(scan.folders[0].path, store.layout, rehash=rehash)
    with store.transaction(heal=rehash) as tx:
        if scan.files > _FILES_WORTH_LOOKING_AHEAD:
            tx.look_ahead(_small_and_changed(scan.folders, known, Meter(progress, "Hashing")))
        put_files = partial(_put_changed, tx, known, meter)
        put_folders = partial(tx.put_manifests, meter=folders)
        data = build_tree(scan.folders, store.layout, put_files, put_folders)
    known.save()
    return data


def _small_and_changed(folders: list[Folder], known: KnownFiles, meter: Meter) -> Iterator[str]:
    """Yield the paths of the files that must be read, and are quicker to read than to ask for."""
    for folder in folders:
        for name, kind, _, size, _ in folder.entries():
            if kind == "file" and (size or 0) <= LARGE_BYTES:
                meter.add(1)
                if not known.look_up(path := os.path.join(folder.path, local_name(name)))[1]:
                    yield path


def _put_changed(
    tx: Transaction, known: KnownFiles, meter: Meter, paths: list[str], sizes: list[int] | None
) -> list[Stored]:
    """Store files, without reading those that are unchanged and still in the store."""
    lookups = list(map(known.look_up, paths))
    ids = {found.id for _, found in lookups if found}
    present = tx.reuse(ids) if ids else {}
    unchanged = [found if found and holds(present, found) else None for _, found in lookups]
    meter.add(sum(found.size for found in unchanged if found))
    rest = [at for at, found in enumerate(unchanged) if not found]
    added: Iterator[Stored] = (tx.put_blob(paths[at], meter=meter) for at in rest)
    if sizes and rest:
        added = iter(tx.put_blobs([paths[at] for at in rest], [sizes[at] for at in rest], meter))
    files = [found or next(added) for found in unchanged]
    for (stamp, _), stored in zip(lookups, files, strict=True):
        known.keep(stamp, stored)
    return files


class FileContent(NamedTuple):
    """A file's bytes, or a symlink's target."""

    data: bytes
    executable: bool = False
    is_link: bool = False


def read_content(path: str) -> FileContent:
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return FileContent(os.fsencode(os.readlink(path)), is_link=True)
    with open(path, "rb", buffering=0) as file:
        return FileContent(file.readall(), bool(mode & stat.S_IXUSR))


def store_snapshot(store: Store, files: Mapping[str, FileContent]) -> str:
    """Store `files`, which are keyed by their paths, as a Directory, and return its id."""
    levels, blobs = Levels(), dict[Stored, bytes]()
    by_path = {local_name(name): content.data for name, content in files.items()}

    def identify(path: str) -> Stored:
        data = by_path[path]
        stored = Stored.of(data, store.layout)._replace(packed=store.packed)
        blobs[stored] = data
        return stored

    folders = _as_scanned({name: _entry_of(content) for name, content in files.items()})
    top = build_tree(
        folders, store.layout, lambda paths, _: list(map(identify, paths)), levels.extend
    )
    stored = Stored.of(top, store.layout)
    with store.transaction() as tx:
        tx.put_tree(blobs, [*levels, {stored: top}])
    return stored.id


def encode_snapshot(files: Mapping[str, FileContent]) -> bytes:
    """Serialize files as compressed JSON, which `decode_snapshot` reads back."""
    texts = {name: (file.data.decode("latin-1"), *file[1:]) for name, file in files.items()}
    return zlib.compress(json.dumps(texts).encode(), 1)


def decode_snapshot(data: bytes) -> dict[str, FileContent]:
    try:
        files = json.loads(zlib.decompress(data)).items()
        return {name: FileContent(text.encode("latin-1"), *kind) for name, (text, *kind) in files}
    except (zlib.error, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"The source of an open run is damaged: {error}.") from error


def _entry_of(content: FileContent) -> Entry:
    if content.is_link:
        return Entry("", "symlink", stored_name(os.fsdecode(content.data)))
    return Entry("", "file", None, len(content.data), content.executable)


def store_paths(
    store: Store, root: str, paths: Iterable[str], progress: ProgressCallback | None = None
) -> str:
    """Store only the given `paths` below `root` as a Directory, and return its id."""
    entries = {}
    for path in paths:
        try:
            status = os.lstat(path)
            entry = Entry("", "file", None, status.st_size, bool(status.st_mode & stat.S_IXUSR))
            if stat.S_ISLNK(status.st_mode):
                entry = _entry_of(read_content(path))
        except OSError as error:
            raise unreadable(repr(path), error) from error
        name = stored_name(path[len(root) + 1 :])
        entries[name] = Entry("", "folder") if stat.S_ISDIR(status.st_mode) else entry
    folders = _as_scanned(entries)
    for folder in folders:
        folder.path = f"{root}/{folder.path}"
    meter = Meter(progress, "Storing", sum(entry.size or 0 for entry in entries.values()), "bytes")
    with store.transaction() as tx:

        def put_files(files: list[str], sizes: list[int]) -> list[Stored]:
            return tx.put_blobs(files, sizes, meter) if files else []

        data = build_tree(folders, store.layout, put_files, tx.put_manifests)
        return str(tx.put_manifest(data, allow_missing=True).id)


def store_listing(tx: Transaction, layout: Layout, blobs: Mapping[str, Stored]) -> bytes:
    """Like `store_contents`, for a folder whose files are stored already. Keys are local paths."""
    entries = {stored_name(path): Entry("", "file", None, at.size) for path, at in blobs.items()}
    folders = _as_scanned(entries)
    return build_tree(
        folders, layout, lambda paths, _: [blobs[at] for at in paths], tx.put_manifests
    )


def read_listing(folders: Folders, artifact: str, part: str = "") -> dict[str, Stored]:
    """Return the files at or below `part` of a stored folder, as `store_listing` takes them.

    If that is a single file, its path is "".
    """
    pending, blobs = [("", folders.at(folders.top(artifact), stored_name(part)))], {}
    for path, entry in pending:  # The list grows during the loop.
        if entry.kind == "folder":
            inner = folders.entries(entry.target).items()
            pending += ((os.path.join(path, local_name(name)), at) for name, at in inner)
        elif entry.kind == "file":
            blobs[path] = Stored(entry.target, "", entry.size or 0, packed=True)
    return blobs


def _as_scanned(entries: Mapping[str, Entry]) -> list[Folder]:
    """Return the folders that `scan_tree` would find if only these paths were on disk."""
    listings: dict[str, dict[str, Entry]] = {"": {}}

    def listing_of(folder: str) -> dict[str, Entry]:
        if folder not in listings:
            parent, _, name = folder.rpartition("/")
            siblings = listing_of(parent)  # A parent must get its position first.
            siblings[name] = Entry(name, "folder", len(listings))
            listings[folder] = {}
        return listings[folder]

    for path, entry in sorted(entries.items()):
        parent, _, name = path.rpartition("/")
        if entry.kind == "folder":
            listing_of(path)
        else:
            listing_of(parent)[name] = entry._replace(name=name)
    return [
        Folder(local_name(path), [marshal.dumps(sorted(map(tuple, listing.values())))])
        for path, listing in listings.items()
    ]
