"""A store in a cloud bucket, with its local cache."""

import os
from pathlib import Path
from typing import Any, Self

from cas_manifest.backends.bucket import Bucket
from cas_manifest.errors import InvalidInputError, StoreNotFoundError
from cas_manifest.format.layout import Layout
from cas_manifest.settings import Location
from cas_manifest.store.cache import Cache
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import FilePath


@public
class BucketStore(Store):
    """A store in a bucket. The paths that `put` and `get` return are in its cache, `local_path`."""

    _MADE_BY_OPENING = Store._MADE_BY_OPENING | {"local_path"}

    @classmethod
    def over(cls, backend: Bucket, layout: Layout, cache: FilePath | None, timeout: float) -> Self:
        """Make a store from a backend. Without `cache`, it uses the user's cache folder."""
        store = cls.__new__(cls)
        store._attach(backend, layout, cache, timeout)
        return store

    def _attach(
        self, backend: Bucket, layout: Layout, cache: FilePath | None, timeout: float
    ) -> None:
        cache = cache if cache is None else local_path(cache)
        self._chosen_cache = cache if cache is None else os.path.realpath(cache)
        super().__init__(backend, layout, cache=self._chosen_cache, timeout=timeout)
        self.local_path = Path(self.root if cache is None else cache)
        self.object_cache = Cache(self.root, layout)
        self.object_cache.ensure()

    def __getstate__(self) -> tuple[Any, ...]:
        backend = self._objects.backend
        return self._carried(), backend, self.layout, self._chosen_cache, self._timeout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._attach(*state[1:])
        self._receive(state[0])


def refuse_mistyped_prefix(location: Location, create: bool) -> None:
    """Raise if the location's prefix is probably mistyped, though a server might accept it."""
    prefix = location.path.rstrip("/")
    if prefix and (typo := _likely_typo(prefix)):
        # The prefix is not repeated, since what was meant as a query may hold a secret.
        raise (InvalidInputError if create else StoreNotFoundError)(
            f"There is no store at that prefix of the bucket {location.bucket}, and none can be "
            f"created there: it has {typo}. Write the location as {location.cloud.form} without "
            "that."
        )


def _likely_typo(prefix: str) -> str | None:
    """Say why a prefix is probably mistyped. None if it looks right."""
    parts = prefix.split("/")
    if "" in parts:
        return "two slashes in a row"
    if "." in parts or ".." in parts:
        return "a part that is `.` or `..`"
    if "?" in prefix or "#" in prefix:
        return "a `?` or `#`, and a location takes no query or fragment"
    if not prefix.isprintable() or any(part != part.strip() for part in parts):
        return "an unprintable character, or white space at the edge of a part"
    return None
