"""Opening a store by its location."""

import os
import re

from cas_manifest.errors import InvalidInputError, StoreNotFoundError
from cas_manifest.stores.base import Store
from cas_manifest.stores.cache import is_cache
from cas_manifest.stores.config import detect_layout, read_config
from cas_manifest.stores.ingest import FilePath
from cas_manifest.stores.layout import Layout
from cas_manifest.stores.local import LocalStore
from cas_manifest.stores.local_backend import LocalBackend
from cas_manifest.stores.waiting import DEFAULT_TIMEOUT

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(s3):/", re.IGNORECASE)


def open_store(
    location: FilePath,
    *,
    create: bool = False,
    cache: FilePath | None = None,
    durable: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Store:
    """Open the store in a folder or at `s3://bucket/prefix`.

    A missing store is an error unless `create`. `cache` is the local folder of an S3 store, whose
    endpoint and credentials are found as boto3 finds them. With `durable`, every `put` and `dump`
    is synced to disk. `timeout` is how many seconds a writer waits for gc.
    """
    text = os.fspath(location)
    store: Store | None = None
    if text.lower().startswith("s3://"):
        from cas_manifest.stores.s3_opening import open_s3

        store = open_s3(text[len("s3://") :], create, cache, timeout)
    elif scheme := _SCHEME.match(text):
        raise InvalidInputError(
            f"A store cannot be at a location that starts with {scheme[0]!r}. "
            "Give a folder or s3://bucket/prefix."
        )
    elif not text or "\0" in text:
        raise InvalidInputError(f"{text!r} is no location. Give a folder or s3://bucket/prefix.")
    else:
        folder = LocalBackend(os.path.realpath(os.path.expanduser(text)))
        found = read_config(folder) or detect_layout(folder)
        if found or create or is_cache(folder):  # LocalStore says why a cache is no store
            layout = found or Layout()
            shape = (layout.depth, layout.width, layout.algorithm)
            store = LocalStore(folder.location, *shape, durable=durable, timeout=timeout)
    if store is None:
        raise StoreNotFoundError(
            f"There is no store at {text}. Check the location, or create one with `casm init` "
            "or open_store(..., create=True)."
        )
    if create:
        store.mark()
    return store
