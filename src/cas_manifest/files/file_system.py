"""A store as a read-only fsspec file system, whose paths are names."""

import errno
import io
import os
import posixpath
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any, NoReturn

from fsspec import AbstractFileSystem

from cas_manifest.errors import InvalidInputError, StoreNotFoundError, UnknownNameError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.ranges import RangeFile, SharedFile
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved, split, splits, whole_artifact
from cas_manifest.ref import BlobRef
from cas_manifest.stores.opening import open_store
from cas_manifest.stores.tags.files import has_tags_from
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.streams import FilePath

_PREFIX = "casm://"
_EPOCH = datetime(1980, 1, 2, tzinfo=UTC)


class StoreFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Each name keeps the value that it first had here, in copies of this object too.

    `store` is a store or its location, by default CASM_STORE, and `options` are `open_store`'s.
    """

    protocol = "casm"
    cachable = False  # or a notebook would never see a tag move

    def __init__(
        self, store: HashFS | FilePath | None = None, *, verify: bool = True, **options: Any
    ) -> None:
        super().__init__()
        store = os.environ.get("CASM_STORE") if store is None else store
        if store is None:
            raise StoreNotFoundError('Set CASM_STORE, or pass storage_options={"store": LOCATION}.')
        self._fs = store if isinstance(store, HashFS) else open_store(store, **options)
        self._verify = verify
        self._blobs = Blobs(self._fs)
        self._folders = Folders(self._blobs.store)
        self._tops: dict[str, Entry] = {}
        """By name, without a path."""
        self._starts_no_tag = cache(lambda name: not has_tags_from(self._blobs.store, f"{name}:"))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), verify=self._verify), (self._fs,), {"_tops": self._tops}

    def __dask_tokenize__(self) -> object:
        return self._blobs.store.identity, sorted(self._tops.items())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, StoreFileSystem)
            and self.__dask_tokenize__() == other.__dask_tokenize__()
        )

    def __hash__(self) -> int:
        return hash(self._blobs.store.identity)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return list(map(cls._strip_protocol, path))
        return os.fspath(path).removeprefix(_PREFIX).rstrip("/")

    @classmethod
    def _parent(cls, path: Any) -> str:
        text: str = cls._strip_protocol(path)
        return text[: max(text.rfind("/"), text.rstrip(":").rfind(":") + 1, 0)]

    def _split(self, path: Any) -> tuple[str, str]:
        """The name of the whole artifact, which is then known, and the path inside it."""
        text = self._strip_protocol(path)
        for name, inner in splits(text):
            # Only the first look at a name asks the store, so reading a folder costs no lookups.
            top = self._tops.get(name)
            if top and (name == text or (self._holds(top, inner) and self._starts_no_tag(name))):
                return name, inner
            if name[:1] == "/" and name[1:] in self._tops:  # Dask joins a path to an empty base.
                return self._split(text[1:])
        starts = []

        def look_up(name: str) -> Resolved | None:
            starts.append(name)
            top = self._tops.get(name)
            return Resolved(top.target) if top else whole_artifact(self._blobs.store, name)

        found, inner = split(self._blobs.store, text, look_up)
        name = starts[-1] if inner or text.endswith(":") else text
        if name not in self._tops:
            self._tops.setdefault(name, self._folders.top(found.id))
        return name, inner

    def _holds(self, top: Entry, inner: str) -> bool:
        try:
            return bool(self._folders.at(top, inner, follow=False))
        except UnknownNameError:
            return False

    def _entry(self, path: Any) -> Entry:
        name, inner = self._split(path)
        return self._folders.at(self._tops[name], inner)

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        return _info(self._strip_protocol(path), self._entry(path))

    def ls(self, path: Any, detail: bool = True, **kwargs: Any) -> list[Any]:
        """A symlink is listed as its file, and left out if it leads nowhere or to a folder."""
        text, (name, inner) = self._strip_protocol(path), self._split(path)
        top = self._tops[name]
        if (folder := self._folders.at(top, inner)).kind != "folder":
            return [_info(text, folder) if detail else text]
        start, found = f"{text}:" if text == name else text, []
        for child, entry in self._folders.entries(folder.target).items():
            if entry.kind == "symlink":
                with suppress(UnknownNameError, InvalidInputError):
                    entry = self._folders.at(top, posixpath.join(inner, child))
                if entry.kind != "file":
                    continue
            found.append(_info(f"{start}/{child}", entry))
        return found if detail else [each["name"] for each in found]

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        # fsspec starts from the last slash before a wildcard, which must not lie in the tag.
        try:
            name, inner = self._split(path)
        except UnknownNameError:
            return {} if kwargs.get("detail") else []
        if inner and any(each in inner.partition("/")[0] for each in "*?[="):
            path = f"{name}:/{inner}"
        return super().glob(path, maxdepth, **kwargs)

    def get(self, rpath: Any, lpath: Any, *args: Any, **kwargs: Any) -> Any:
        # fsspec names a copy after what follows the last slash, which must not be part of a tag.
        if isinstance(rpath, str):
            with suppress(UnknownNameError):
                name, inner = self._split(rpath)
                if self._tops[name].kind == "folder":
                    rpath = f"{name}:/{inner.lstrip('/')}" + "/" * (
                        bool(inner) and rpath[-1] == "/"
                    )
        return super().get(rpath, lpath, *args, **kwargs)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        # fsspec's own would take a failure of the store for absence.
        with suppress(UnknownNameError):
            return bool(self._entry(path))
        return False

    def modified(self, path: Any) -> datetime:
        """A store keeps no times. This one differs with the content, for clients that cache."""
        return _EPOCH + timedelta(seconds=int(self._entry(path).target[:7], 16))

    def _open(self, path: Any, mode: str = "rb", **kwargs: Any) -> SharedFile:
        if mode != "rb":
            self._refuse()
        entry = self._entry(path)
        if entry.kind != "file":
            raise IsADirectoryError(errno.EISDIR, "It is a folder", os.fspath(path))
        file: Any = self._blobs.open(BlobRef(entry.target, entry.size or 0), verify=self._verify)
        file = io.BufferedReader(file) if isinstance(file, RangeFile) else file
        return SharedFile(file, entry.size or 0)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "casm:// is read-only. `casm put` stores a new version")

    mkdir = makedirs = rmdir = rm = rm_file = _rm = mv = cp_file = put_file = _refuse


def _info(path: str, entry: Entry) -> dict[str, Any]:
    if entry.kind == "folder":
        return {"name": path, "type": "directory", "size": 0, "id": entry.target}
    return {"name": path, "type": "file", "size": entry.size, "id": entry.target}


def filesystem(store: HashFS | FilePath | None = None, *, verify: bool = True) -> StoreFileSystem:
    """A read-only fsspec file system, with paths such as `data/raw:images/1.png`.

    A tag is read once, so a reader never sees two versions. Without `verify`, a plain store gives
    ranges of a file without fetching and hashing all of it.
    """
    return StoreFileSystem(store, verify=verify)
