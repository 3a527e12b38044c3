"""Keeping an artifact at a stable path in the cache, for programs that can only take a path."""

import hashlib
import json
import os
import threading
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from cas_manifest.errors import CasError, InvalidInputError, UnknownNameError, UnreachableError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import content_at, write_file, write_tree
from cas_manifest.files.scratch import staging_file_name
from cas_manifest.format.manifest import Manifest, encode_manifest
from cas_manifest.format.shapes import EXTENSIONS, shape_of, value_of
from cas_manifest.graph.names import Name, Resolved, resolve
from cas_manifest.graph.noting import resolve_to_read
from cas_manifest.graph.reader import read_node
from cas_manifest.ref import text_of
from cas_manifest.settings import Location, Settings
from cas_manifest.store.journal import Read, note_other_use, note_read, unnoted
from cas_manifest.store.kept_paths import KeptPaths, PathSource
from cas_manifest.store.opening import as_store, find_place, open_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.streams import FilePath
from cas_manifest.support.text import age

_SECONDS_FOR_AN_ANSWER = 10.0


class Fetched(NamedTuple):
    path: Path
    id: str
    time: datetime
    """When the store last confirmed that the name points to this id."""

    @property
    def age(self) -> str:
        return f"{age(self.time)} ago, at {self.time.isoformat(timespec='seconds')}"


@public
def local_path(
    store: HashFS | FilePath,
    name: Name,
    *,
    offline: bool | Literal["if needed"] = False,
    progress: ProgressCallback | None = None,
) -> Path:
    """Return an artifact as a read-only path in the cache, which lasts while this process lives.

    With `offline=True`, return the version last fetched, make no request, and warn of its age.
    Pass `store` as a location then, since opening a store contacts its server.
    With `offline="if needed"`, do so only if the server does not answer in ten seconds.
    """
    if isinstance(offline, str) and offline != "if needed":
        raise InvalidInputError(f"offline is True, False or 'if needed', not {offline!r}.")
    falls_back = offline == "if needed" and _note(_location(store), name).exists()
    try:
        if not offline or (offline == "if needed" and (not falls_back or _answers(store, name))):
            return fetch(_opened(store), name, progress).path
    except UnreachableError:
        if not falls_back:
            raise
    found = last_fetched(store, name)
    warnings.warn(f"{text_of(name)} is as it was {found.age}.", stacklevel=2)
    return found.path


def _opened(store: HashFS | FilePath) -> HashFS:
    return store if isinstance(store, HashFS) else open_store(store)


def _answers(store: HashFS | FilePath, name: Name) -> bool:
    """Whether the server answers within seconds. The usual retries would wait for minutes."""

    @unnoted()
    def ask() -> None:
        try:
            resolve(as_store(_opened(store)), name)
        except UnreachableError:
            return
        except CasError:
            pass  # An error is an answer too, and the fetch will raise it.
        answered.set()

    answered, thread = threading.Event(), threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SECONDS_FOR_AN_ANSWER)
    return answered.is_set()


def fetch(fs: HashFS, name: Name, progress: ProgressCallback | None = None) -> Fetched:
    """Put an artifact in the cache if it is not there, and record its path for offline use."""
    blobs, now = Blobs(fs, cached=False), datetime.now(UTC)
    found, read, part = resolve_to_read(blobs.store, name)
    with unnoted():
        path, key, inner = _keep(blobs, found, progress)
    with suppress(OSError):
        note = _note(blobs.store.location, name)
        _write_note(_beside(note), [found.id, part, *read])
        _write_note(
            note, [blobs.store.object_cache.paths.folder, key, inner, found.id, now.isoformat()]
        )
    return Fetched(path, found.id, now)


def _write_note(note: Path, fields: list[object]) -> None:
    note.parent.mkdir(parents=True, exist_ok=True)
    staged = note.with_name(staging_file_name())
    staged.write_text(json.dumps(fields))
    staged.replace(note)


def _keep(
    blobs: Blobs, found: Resolved, progress: ProgressCallback | None
) -> tuple[Path, str, str]:
    """Write an artifact to the cache unless it is there. Return (path, cache key, file name).

    The file name is "" for a folder.
    """
    cache = blobs.store.object_cache
    content = content_at(blobs, found)
    if isinstance(content, Manifest):
        key = blobs.store.layout.id_of(encode_manifest(content.title, content.value))
        inner = ""
    else:
        if not (inner := content.name):
            _, value = value_of(found.id, lambda target: read_node(blobs.store, target).manifest)
            inner = "data" + EXTENSIONS.get(shape_of(value).type, "")
        spelling = hashlib.sha256(ascii((inner, content.executable)).encode())
        key = f"{content.target}-{spelling.hexdigest()[:8]}"

    def write(folder: str) -> dict[str, str]:
        if isinstance(content, Manifest):
            files = write_tree(blobs, content.value, folder, progress)
            return {path[1:]: file.target for path, file in files}
        os.mkdir(folder)
        write_file(blobs, content, os.path.join(folder, inner), progress)
        return {inner: content.target}

    if erased := blobs.store.objects.absences.erased():  # Another machine may have erased them.
        cache.paths.forget(key, erased.keys())
    folder, written = cache.paths.get(key, PathSource(write, blobs.store.algorithm)) or (Path(), 0)
    if written:
        cache.added(written)
    return folder / inner, key, inner


def last_fetched(store: HashFS | FilePath, name: Name) -> Fetched:
    location = _location(store)
    with suppress(OSError, ValueError, TypeError):
        folder, key, inner, object_id, time = json.loads(_note(location, name).read_bytes())
        if os.path.isdir(folder) and (kept := KeptPaths(folder).get(key, None)):
            _note_offline_read(_note(location, name), object_id)
            return Fetched(kept[0] / inner, object_id, datetime.fromisoformat(time))
    raise UnknownNameError(
        f"The cache has no path for {text_of(name)!r} from {location}. Fetch it once while online."
    )


def _beside(note: Path) -> Path:
    """Return the path of `note`'s companion file, which lets a run record an offline read.

    `note` says which version of the artifact was last fetched.
    """
    return note.parent.with_name("reads") / note.name


def _note_offline_read(note: Path, object_id: str) -> None:
    with suppress(OSError, ValueError, TypeError):  # Release 1.1.0 writes no such file.
        fetched, part, *fields = json.loads(_beside(note).read_bytes())
        if fetched == object_id:
            note_read(Read(*fields), part)
    note_other_use("reads a store offline")


def _location(store: HashFS | FilePath) -> str:
    return (as_store(store) if isinstance(store, HashFS) else find_place(store)).location


def _note(location: str, name: Name) -> Path:
    """Return the file that records what `name` pointed to when it was last fetched."""
    if (parsed := Location.parse(location)).is_bucket:
        place = [parsed.address, *map(os.environ.get, parsed.cloud.server_variables)]
    else:
        place = [os.path.realpath(os.path.expanduser(location))]
    return Path(Settings().cache_folder("names", json.dumps([*place, text_of(name)])))
