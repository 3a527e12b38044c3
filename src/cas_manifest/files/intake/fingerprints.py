"""Hashing a file, a folder or a bucket's prefix without storing it."""

import json
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cas_manifest.errors import SourceError
from cas_manifest.files.intake.known import KnownFiles
from cas_manifest.files.intake.manifests import Levels, build_tree
from cas_manifest.files.intake.scan import is_folder, path_text, scan_tree
from cas_manifest.format.hashing import Hashed
from cas_manifest.settings import Location
from cas_manifest.store.opening import list_bucket
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import read_source


class Fingerprint(NamedTuple):
    location: str
    kind: str
    """`file`, `folder`, or a bucket's scheme, such as `s3`."""
    fingerprint: str
    """The id of a file's bytes or of a folder. In a bucket, a hash of the keys, sizes and ETags."""
    files: int
    size: int


def is_in_bucket(location: object) -> bool:
    return isinstance(location, str) and Location.parse(location).is_bucket


def full_location(location: object) -> str:
    """Make a path absolute, or normalize a bucket's URL, so that locations can be compared."""
    if is_in_bucket(location):
        parsed = Location.parse(str(location))
        return f"{parsed.scheme}://{parsed.address}"
    return os.path.abspath(path_text(location))


def fingerprint(
    store: Store,
    location: object,
    progress: ProgressCallback | None = None,
    *,
    follow_symlinks: bool = True,
    exclude: Sequence[str] | None = None,
    keep: Callable[[Levels], None] | None = None,
) -> Fingerprint:
    """Hash the file, folder or bucket prefix at `location`, without storing it.

    By default, symlinks are followed and no file is left out. For a folder, the callback `keep`
    receives the manifests that are built to compute the hash.
    """
    if is_in_bucket(location):
        return _of_prefix(store, str(location))
    path, layout = full_location(location), store.layout
    known = KnownFiles(path, layout)

    def hashed(file: str) -> Stored:
        stamp, found = known.look_up(file)
        if found:
            meter.add(found.size)
        else:
            content = Hashed(read_source(file, meter), layout)
            found = Stored(content.drain(), "", content.size)
        known.keep(stamp, found)
        return found

    if is_folder(location):
        meter = Meter(progress, "Listing")
        scan = scan_tree(path, store.root, meter, follow_symlinks=follow_symlinks, exclude=exclude)
        meter = Meter(progress, "Hashing", scan.size, "bytes")
        data = build_tree(scan.folders, layout, lambda paths, _: list(map(hashed, paths)), keep)
        top = scan.folders[0]
        found = Fingerprint(path, "folder", layout.id_of(data), top.files, top.size)
        if keep:
            keep([{Stored(found.fingerprint, "", len(data)): data}])
    else:
        meter = Meter(progress, "Hashing", os.path.getsize(path), "bytes")
        stored = hashed(path)
        found = Fingerprint(path, "file", stored.id, 1, stored.size)
    known.save()
    return found


def _of_prefix(store: Store, url: str) -> Fingerprint:
    digest, files, size = store.layout.new_hash(b""), 0, 0
    for key, length, etag in list_bucket(url):
        digest.update(json.dumps([key, length, etag]).encode())
        files, size = files + 1, size + length
    if not files:
        raise SourceError(f"There is no object at {url}, or under it.")
    return Fingerprint(
        full_location(url), Location.parse(url).scheme, digest.hexdigest(), files, size
    )
