"""Bringing a user's file or stream into a folder of objects, in one pass."""

import itertools
import os
from collections.abc import Callable
from contextlib import closing

from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import Layout
from cas_manifest.stores.local.backend import LocalBackend
from cas_manifest.stores.objects import Stored
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import CHUNK_BYTES, FilePath, Source, read_small, read_source
from cas_manifest.support.syncing import sync_path

Admit = Callable[[str, object], None]
"""Is given an id and its source before the bytes enter the store, and may raise."""


def _any(object_id: str, source: object) -> None:
    pass


def ingest(
    folder: LocalBackend,
    layout: Layout,
    source: Source,
    extension: str,
    meter: Meter = SILENT,
    *,
    replace: bool = False,
    admit: Admit = _any,
) -> tuple[Stored, bool]:
    """Store `source`, and say whether it was there already.

    The bytes that are hashed are the bytes that are written, so a source that changes meanwhile
    still gets the right id. A large file of the right size is trusted, unless `replace`.
    """
    with closing(read_source(source, meter)) as chunks:  # type: ignore[type-var]
        first = next(chunks, b"")
        second = next(chunks, None)
        if second is None:
            return _ingest_bytes(folder, layout, first, extension, admit, source)
        hashed = Hashed(itertools.chain((first, second), chunks), layout)
        staged = folder.stage(hashed)

    try:
        admit(hashed.id, source)
    except BaseException:
        folder.discard(staged)
        raise
    key = layout.key(hashed.id, extension)
    entry = folder.entry(key)
    duplicate = entry is not None and entry.size == hashed.size
    if duplicate and not replace and folder.touch(key):
        folder.discard(staged)
    else:
        if duplicate:
            sync_path(staged)  # never swap a file that is on disk for one that is not yet
        folder.publish(staged, key)
    return Stored(hashed.id, extension, hashed.size), duplicate


def ingest_file(
    folder: LocalBackend,
    layout: Layout,
    path: FilePath,
    likely_size: int,
    meter: Meter = SILENT,
    *,
    replace: bool = False,
    admit: Admit = _any,
) -> Stored:
    """`ingest` for one of many regular files, most of which are too small to be worth streaming."""
    data = read_small(path, likely_size) if likely_size < CHUNK_BYTES else None
    if data is None:
        return ingest(folder, layout, path, "", meter, replace=replace, admit=admit)[0]
    meter.add(len(data))
    return _ingest_bytes(folder, layout, data, "", admit, path)[0]


def _ingest_bytes(
    folder: LocalBackend, layout: Layout, data: bytes, extension: str, admit: Admit, source: object
) -> tuple[Stored, bool]:
    digest = layout.new_hash(data).hexdigest()
    admit(digest, source)
    key = layout.key(digest, extension)
    duplicate = False
    if os.access(folder.path(key), os.R_OK):  # for a new file, much cheaper than a failed read
        existing = folder.read(key, len(data))
        duplicate = bool(existing and existing.size == len(data) and existing.data == data)
    if not (duplicate and folder.touch(key)):
        folder.publish(folder.stage((data,), durable=duplicate), key)
    return Stored(digest, extension, len(data)), duplicate
