"""Storing the files at one of MLflow's artifact locations as a folder."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.files.file_names import is_plain_name
from cas_manifest.files.intake.storing import read_listing, store_listing
from cas_manifest.files.scratch import temporary_folder
from cas_manifest.graph.folders import Folders
from cas_manifest.project.comparing import parents_of
from cas_manifest.store.store import Store
from cas_manifest.support.parallel import batched_by_size, map_parallel
from cas_manifest.support.progress import SILENT

_DOWNLOADS_AT_ONCE = 8
_FILES_IN_A_BATCH, _BYTES_IN_A_BATCH = 256, 2**30


class Fetched(NamedTuple):
    folder: str | None
    """The id of the stored folder, or None if there are no files."""
    failures: dict[str, Exception]
    """Why each file or folder that is missing or out of date could not be read, by path."""


def fetch_folder(store: Store, repository: Any, earlier: str | None, *, reuse: bool) -> Fetched:
    """Store the repository's files over those of the folder `earlier`. Call it in a transaction.

    MLflow has no checksums. With `reuse`, a file of the same path and size is not downloaded.
    A file that MLflow no longer has is kept, since this may be the only copy.
    """
    failures: dict[str, Exception] = {}
    listed = dict(_listing(repository, None, failures))
    entries = read_listing(Folders(store), earlier) if earlier else {}
    wanted = {
        path: size
        for path, size in listed.items()
        if not (reuse and path in entries and size == entries[path].size)
    }
    # In batches, so that the temporary folder holds only a part of a large run.
    limits = _FILES_IN_A_BATCH, _BYTES_IN_A_BATCH
    for batch in batched_by_size(wanted, lambda path: wanted[path] or 0, *limits):
        with temporary_folder("mlflow") as scratch, store.transaction() as tx:
            download = partial(_download, repository, scratch, wanted)
            errors = zip(batch, map_parallel(download, batch, _DOWNLOADS_AT_ONCE), strict=True)
            failures |= {path: error for path, error in errors if error}
            paths = [path for path in batch if path not in failures]
            files = [os.path.join(scratch, path) for path in paths]
            blobs = tx.put_blobs(files, list(map(os.path.getsize, files)), SILENT) if files else []
        entries.update(zip(paths, blobs, strict=True))
    if not (fetched := wanted.keys() - failures.keys()):
        return Fetched(earlier, failures)
    # A file that took the place of a folder would otherwise be hidden by what that folder held.
    entries = {path: at for path, at in entries.items() if fetched.isdisjoint(parents_of(path))}
    with store.transaction() as tx:
        top = store_listing(tx, store.layout, entries)
        return Fetched(tx.put_manifest(top, allow_missing=True).id, failures)


def _listing(
    repository: Any, folder: str | None, failures: dict[str, Exception]
) -> Iterator[tuple[str, int | None]]:
    """Yield (path, size) of each file. A bad entry goes to `failures`, and the rest still come."""
    for item in repository.list_artifacts(folder):
        if item.path in (".", folder):  # Some buckets list a folder as its own entry.
            continue
        if not all(map(is_plain_name, item.path.split("/"))):
            failures[item.path] = InvalidInputError("That is no path within a folder.")
        elif not item.is_dir:
            yield item.path, item.file_size
        else:
            try:
                yield from _listing(repository, item.path, failures)
            except Exception as error:
                failures[item.path] = error


def _download(
    repository: Any, scratch: str, sizes: dict[str, int | None], path: str
) -> Exception | None:
    try:
        size = os.path.getsize(repository.download_artifacts(path, scratch))
    except Exception as error:
        return error
    if sizes[path] not in (None, size):
        return InvalidInputError(f"MLflow lists {sizes[path]:,} bytes, and sent {size:,}.")
    return None
