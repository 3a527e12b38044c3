"""What an edit puts into a folder: a local file or folder, bytes, or something stored."""

import io
import os
import stat
from typing import NamedTuple

from cas_manifest.errors import AmbiguousNameError, InvalidInputError, UnknownNameError
from cas_manifest.files.intake.scan import is_folder, path_text
from cas_manifest.files.intake.storing import store_file, store_tree
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Name, Resolved, resolve, split
from cas_manifest.store.store import Store
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.progress import Meter, ProgressCallback

Source = Name | os.PathLike[str] | bytes


class Taken(NamedTuple):
    """A source that is in the store now, and safe from gc."""

    entry: Entry
    artifact: str | None = None
    """The artifact that it is, or that it lies in at `part`. None for a file just stored."""
    part: str = ""
    holders: tuple[str, ...] = ()
    """The ids of the folders around `part`."""


def exists(store: Store, source: str) -> bool:
    """Whether `source` is a local path, or starts with the name of an artifact."""
    return bool(source) and bool(_is_here(source) or _stored(store, source))


def take(store: Store, tx: Transaction, source: Source, progress: ProgressCallback | None) -> Taken:
    if isinstance(source, bytes):
        blob = tx.put_blob(io.BytesIO(source))
        return Taken(Entry("", "file", blob.id, blob.size))
    if isinstance(source, os.PathLike):
        return _take_local(store, source, progress)
    if not isinstance(source, str):
        return _take_stored(store, tx, resolve(store, source), "")
    stored = _stored(store, source)
    if stored and _is_here(source):
        other = f"{stored[0].id}:{stored[1]}" if stored[1] else f"{source}:"
        raise AmbiguousNameError(
            f"{source!r} is both a local path and a name in the store. "
            f"Write {'./' + source!r} for the first, or {other!r} for the second."
        )
    if stored:
        return _take_stored(store, tx, *stored)
    if not _is_here(source):
        raise UnknownNameError(
            f"{source[:200]!r} is no local file or folder, and no tag or id in {store.location}."
        )
    return _take_local(store, source, progress)


def _is_here(source: str) -> bool:
    return bool(source) and os.path.lexists(os.path.expanduser(source))


def _stored(store: Store, source: str) -> tuple[Resolved, str] | None:
    """Return the artifact that `source` names and the path in it, unless it is spelled as local."""
    if source in ("", ".", "..") or source.startswith(("/", "./", "../", "~/")):
        return None
    try:
        return split(store, source)
    except UnknownNameError:
        return None


def _take_local(store: Store, source: object, progress: ProgressCallback | None) -> Taken:
    if is_folder(path := path_text(source)):
        folder = store_tree(store, path, progress).id
        return Taken(Entry("", "folder", folder), folder)
    status = os.stat(path)
    blob = store_file(store, path, Meter(progress, "Storing", status.st_size, "bytes"))
    return Taken(Entry("", "file", blob.id, blob.size, bool(status.st_mode & stat.S_IXUSR)))


def _take_stored(store: Store, tx: Transaction, artifact: Resolved, part: str) -> Taken:
    tx.require([artifact.id], allow_omitted=False)  # This protects all that lies in it.
    folders = Folders(store)
    *around, entry = folders.trail(folders.top(artifact.id), part)
    taken = Taken(entry, artifact.id, part.strip("/"), tuple(folder.target for folder in around))
    if entry.kind == "folder":
        return taken._replace(entry=Entry("", "folder", entry.target))
    if erasure := store.erasures().get(entry.target):
        raise erasure.error(entry.target, store.location)
    if entry.size is None:
        raise InvalidInputError(f"The manifest {artifact.id} does not state its file's size.")
    tx.require([entry.target])
    return taken
