"""Telling what a file, a folder or an S3 prefix holds, without storing it."""

import json
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import SourceError
from cas_manifest.files.manifests import build_tree
from cas_manifest.files.scan import is_folder, path_text, scan_tree
from cas_manifest.format.hashing import Hashed
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import Stored
from cas_manifest.stores.opening import list_outside
from cas_manifest.support.local_paths import user_cache_folder
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import read_source

_COARSEST_TICK_NS = 2 * 10**9
_BYTES_WORTH_REMEMBERING = 2**20


class Fingerprint(NamedTuple):
    location: str
    kind: str
    """`file`, `folder` or `s3`."""
    fingerprint: str
    """The id of a file's bytes or of a folder. On S3, a hash of the keys, sizes and ETags."""
    files: int
    size: int


def is_on_s3(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith("s3://")


def full_location(location: object) -> str:
    """One spelling of a URL or a path, which holds from any folder."""
    if is_on_s3(location):
        return f"s3://{str(location)[len('s3://') :].rstrip('/')}"
    return os.path.abspath(path_text(location))


def fingerprint(
    store: Store,
    location: object,
    progress: ProgressCallback | None = None,
    *,
    follow_symlinks: bool = True,
) -> Fingerprint:
    """Nothing is written to the store or to the location."""
    if is_on_s3(location):
        return _of_prefix(store, str(location))
    path, layout = full_location(location), store.layout
    known = _KnownFiles(path, store.algorithm)

    def hashed(file: str) -> Stored:
        stamp = known.stamp(file)
        if found := known.get(file, stamp):
            meter.add(found.size)
        else:
            content = Hashed(read_source(file, meter), layout)
            found = Stored(content.drain(), "", content.size)
        known.keep(file, stamp, found)
        return found

    if is_folder(location):
        meter = Meter(progress, "Listing")
        scan = scan_tree(path, store.root, meter, follow_symlinks=follow_symlinks)
        meter = Meter(progress, "Hashing", scan.size, "bytes")
        data = build_tree(scan.folders, layout, lambda paths, _: list(map(hashed, paths)))
        top = scan.folders[0]
        found = Fingerprint(path, "folder", layout.new_hash(data).hexdigest(), top.files, top.size)
    else:
        meter = Meter(progress, "Hashing", os.path.getsize(path), "bytes")
        stored = hashed(path)
        found = Fingerprint(path, "file", stored.id, 1, stored.size)
    if found.size >= _BYTES_WORTH_REMEMBERING:
        known.save()
    return found


def _of_prefix(store: Store, url: str) -> Fingerprint:
    digest, files, size = store.layout.new_hash(b""), 0, 0
    for key, length, etag in list_outside(url):
        digest.update(json.dumps([key, length, etag]).encode())
        files, size = files + 1, size + length
    if not files:
        raise SourceError(f"There is no object at {url}, or under it.")
    return Fingerprint(full_location(url), "s3", digest.hexdigest(), files, size)


class _KnownFiles:
    """The ids that the files under one path had, so that an unchanged one is not read again."""

    def __init__(self, path: str, algorithm: str) -> None:
        self._file = Path(user_cache_folder("fingerprints", f"{algorithm} {path}"))
        self._before: dict[str, str] | None = None
        self._now: dict[str, str] = {}

    def stamp(self, file: str) -> str | None:
        """None for a file so fresh that another change could get the same times."""
        with suppress(OSError):
            status = os.stat(file)
            if status.st_ctime_ns < time.time_ns() - _COARSEST_TICK_NS:
                return f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"
        return None

    def get(self, file: str, stamp: str | None) -> Stored | None:
        if self._before is None:
            self._before = self._read()
        then, _, digest = self._before.get(file, "").rpartition(" ")
        return Stored(digest, "", int(then.rpartition(" ")[2])) if then == stamp else None

    def keep(self, file: str, stamp: str | None, found: Stored) -> None:
        if stamp:
            self._now[file] = f"{stamp} {found.id}"

    def _read(self) -> dict[str, str]:
        with suppress(OSError, zlib.error):  # whose checksum also finds a write that was cut off
            return dict(json.loads(zlib.decompress(self._file.read_bytes())))
        return {}

    def save(self) -> None:
        if self._now != self._before:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_bytes(zlib.compress(json.dumps(self._now).encode(), 1))
