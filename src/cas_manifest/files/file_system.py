"""A store as a read-only fsspec file system, with paths such as `TAG:folder/file`."""

import errno
import io
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any, BinaryIO, NoReturn

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from cas_manifest.config import Config
from cas_manifest.errors import InvalidInputError, StoreNotFoundError, UnknownNameError
from cas_manifest.files.blobs import Blobs, RangeFile, SharedFile
from cas_manifest.files.url_tags import URL_TAGS, TagReading
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved, split, splits, whole_artifact
from cas_manifest.graph.noting import note_absence, part_to_note, read_of
from cas_manifest.ref import BlobRef
from cas_manifest.settings import Settings
from cas_manifest.store.journal import is_noting, note_read, unnoted
from cas_manifest.store.opening import bucket_options_of, open_store
from cas_manifest.store.tags.files import has_tags_from
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import FilePath

_PREFIX = "casm://"
_EPOCH = datetime(1980, 1, 2, tzinfo=UTC)
_LISTING_OPTIONS = ("use_listings_cache", "listings_expiry_time", "max_paths")


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, UnknownNameError):
        raise error


@public
class StoreFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A read-only fsspec file system over a store, with paths such as `TAG:folder/file`.

    Each tag is looked up once and then keeps that value, even in a pickled copy. `store` is an open
    store, or is passed to `open_store` with `options`. `pinned`, `asked` and `generation` are
    internal.
    """

    protocol = "casm"
    cachable = False  # A reused instance would never see a tag move.

    def __init__(
        self,
        store: HashFS | FilePath | None = None,
        *,
        verify: bool = True,
        pinned: Mapping[str, Sequence[Any]] | None = None,
        asked: Mapping[str, Sequence[Any]] | None = None,
        generation: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{key: options.pop(key) for key in _LISTING_OPTIONS if key in options})
        if store is None and not (Settings().store or Config.find()):
            raise StoreNotFoundError('Set CASM_STORE, or pass storage_options={"store": LOCATION}.')
        self._fs = store if isinstance(store, HashFS) else open_store(store, **options)
        self._verify = verify
        self._options = options
        self._blobs = blobs = Blobs(self._fs)
        self._folders = Folders(blobs.store)
        self._tops = {name: Entry(*fields) for name, fields in (pinned or {}).items()}
        """Maps the name of each artifact looked up so far to its top folder or file."""
        self._asked = {name: (found[0], found[1]) for name, found in (asked or {}).items()}
        """Maps the same names to (id, tag), for recording the artifact as a run's input."""
        self._respelled: dict[str, str] = {}
        """Maps each id that `_by_id` put into a path back to the name that it replaced."""
        self._starts_no_tag = cache(lambda name: not has_tags_from(blobs.store, f"{name}:"))
        self._is_from_url = generation is not None
        self._readings: list[TagReading] = []

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        """Return an option that changes when the URL's tag moves, to defeat fsspec's caching."""
        return {"generation": URL_TAGS.generation(cls._strip_protocol(path))}

    @property
    def storage_options(self) -> dict[str, Any]:
        return self._storage_options

    @storage_options.setter
    def storage_options(self, options: dict[str, Any]) -> None:
        # Clients pass these on with other URLs, and fsspec refuses an option that comes twice.
        self._storage_options = {key: options[key] for key in options if key != "generation"}

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), verify=self._verify, **self._options)
        return make, (self._fs,), {"_tops": self._tops, "_asked": self._asked}

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Describe this file system as JSON data: the store's location, and no credentials."""
        store = self._blobs.store
        options = bucket_options_of(store) | self._options
        if options.get("cache") is not None:
            options["cache"] = os.fspath(options["cache"])
        return {
            "cls": f"{type(self).__module__}.{type(self).__name__}",
            "protocol": self.protocol,
            "args": [store.location],
            "verify": self._verify,
            "pinned": {name: list(top) for name, top in self._tops.items()},
            "asked": {name: list(found) for name, found in self._asked.items()},
            **options,
        }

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

    def _parent(self, path: Any) -> str:
        # A tag may hold slashes and a file name may hold colons, so the name must be looked up.
        with suppress(UnknownNameError):
            name, inner = self._split(path)
            if inner:
                return f"{name}:{inner.rpartition('/')[0]}"
        return ""

    def _read(self, path: Any) -> tuple[str, str]:
        """Return (artifact name, path inside it), and record it as an input of any active run."""
        try:
            name, inner = self._split(path)
        except UnknownNameError:
            note_absence(self._blobs.store, self._strip_protocol(path))
            raise
        self._note(name, inner)
        return name, inner

    def _note(self, name: str, inner: str) -> None:
        if is_noting():
            store, top = self._blobs.store, self._tops[name]
            name = self._respelled.get(name, name) if inner.startswith("/.") else name
            object_id, tag = self._asked.get(name, (top.target, None))
            read = read_of(store, name, object_id, tag)
            note_read(read, part_to_note(self._folders, top, inner))

    @unnoted()
    def _split(self, path: Any) -> tuple[str, str]:
        """Split `path` into (artifact name, path inside it), and cache the name's lookup."""
        text = self._strip_protocol(path)
        for name, inner in splits(text):
            # Only the first look at a name asks the store, so reading a folder costs no lookups.
            top = self._tops.get(name)
            if top and (name == text or (self._holds(top, inner) and self._starts_no_tag(name))):
                return name, inner
            if name[:1] == "/" and name[1:] in self._tops:  # Dask joins a path to an empty base.
                return self._split(text[1:])

        def look_up(name: str) -> Resolved | None:
            top = self._tops.get(name)
            return Resolved(top.target) if top else whole_artifact(self._blobs.store, name)

        found, inner = split(self._blobs.store, text, look_up)
        name = text.removesuffix(inner)[:-1] if inner or text.endswith(":") else text
        name = found.pinned.name if found.pinned else name
        if name not in self._tops:
            # Of two threads that see the tag move, the first decides both of these.
            object_id, _ = self._asked.setdefault(name, (found.id, found.followed))
            self._tops.setdefault(name, self._folders.top(object_id))
            if self._is_from_url:
                self._readings.append(URL_TAGS.watch(self._blobs.store, name, found))
        return name, inner

    def _holds(self, top: Entry, inner: str) -> bool:
        try:
            return bool(self._folders.at(top, inner, follow=False))
        except UnknownNameError:
            return False

    def _entry(self, path: Any) -> Entry:
        name, inner = self._read(path)
        return self._folders.at(self._tops[name], inner)

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        return _info(self._strip_protocol(path), self._entry(path))

    def ls(self, path: Any, detail: bool = True, **kwargs: Any) -> list[Any]:
        """List a folder. A symlink appears as the file it leads to, or else not at all."""
        text, (name, inner) = self._strip_protocol(path), self._read(path)
        top = self._tops[name]
        if (folder := self._folders.at(top, inner)).kind != "folder":
            return [_info(text, folder) if detail else text]
        start, found = f"{text}:" if text == name else text, []
        for child, entry in self._folders.entries(folder.target).items():
            if entry.kind == "symlink":
                self._note(name, "")  # It may lead to any other folder.
                with suppress(UnknownNameError, InvalidInputError):
                    entry = self._folders.at(top, posixpath.join(inner, child))
                if entry.kind != "file":
                    continue
            found.append(_info(f"{start}/{child}", entry))
        return found if detail else [info["name"] for info in found]

    def _by_id(self, path: Any) -> Any:
        """Rewrite `TAG:PATH` in a stored folder as `ID:/./PATH`. Return other paths unchanged.

        fsspec splits paths at slashes and looks for wildcards in them, so it must not see a tag.
        It also names a copy after the last part, and the dot makes that safe for the top folder.
        """
        with suppress(UnknownNameError):
            name, inner = self._split(path)
            if (top := self._tops[name]).kind == "folder":
                if name != top.target:
                    self._respelled[top.target] = name
                slash = "/" if inner and os.fspath(path).endswith("/") else ""
                return f"{top.target}:/./{inner.lstrip('/')}{slash}"
        return path

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        detail, found = kwargs.pop("detail", False), dict[str, Any]()
        try:
            name, inner = self._split(path)
        except UnknownNameError:
            note_absence(self._blobs.store, self._strip_protocol(path))
            return found if detail else []
        with suppress(UnknownNameError):
            if not inner or self._tops[name].kind != "folder":
                found = {self._strip_protocol(path): self.info(path)}
            else:
                # Clients split at slashes to find a file's name or a partition such as `day=1`.
                needs_slash = inner[0] == "/" or set("*?[=") & set(inner.partition("/")[0])
                start = f"{name}:/" if needs_slash else f"{name}:"
                matches = super().glob(self._by_id(path), maxdepth, detail=True, **kwargs)
                for match, info in matches.items():
                    named = (start + match.partition(":/.")[2][1:]).rstrip("/")
                    found[named] = info | {"name": named}
        return found if detail else list(found)

    def get(self, rpath: Any, lpath: Any, *args: Any, **kwargs: Any) -> Any:
        is_one = isinstance(rpath, str | os.PathLike)
        rpath = self._by_id(rpath) if is_one else list(map(self._by_id, rpath))
        return super().get(rpath, lpath, *args, **kwargs)

    # fsspec's own versions of the next four would take a failure of the store for absence.

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = _raise_unless_absent,
        **kwargs: Any,
    ) -> Any:
        return super().walk(path, maxdepth, topdown, on_error, **kwargs)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._kind(path) == "folder"

    def isfile(self, path: Any) -> bool:
        with suppress(InvalidInputError):  # such as a link that leads out of its folder
            return self._kind(path) == "file"
        return False

    def _kind(self, path: Any) -> str | None:
        with suppress(UnknownNameError):
            return str(self._entry(path).kind)
        return None

    def modified(self, path: Any) -> datetime:
        """Return a fake mtime derived from the id, so that caching clients notice changes."""
        return _EPOCH + timedelta(seconds=int(self._entry(path).target[:7], 16))

    def _open(self, path: Any, mode: str = "rb", **kwargs: Any) -> io.IOBase:
        if mode != "rb":
            self._refuse()
        entry = self._entry(path)
        if entry.kind != "file":
            raise IsADirectoryError(errno.EISDIR, "It is a folder", os.fspath(path))
        file: Any = self._blobs.open(BlobRef(entry.target, entry.size or 0), verify=self._verify)
        file = io.BufferedReader(file) if isinstance(file, RangeFile) else file
        if kwargs.get("cache_type"):
            return _CacheableFile(self, path, file, **kwargs | {"size": entry.size})
        return SharedFile(file, entry.size or 0)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "casm:// is read-only. `casm put` stores a new version")

    mkdir = makedirs = rmdir = rm = rm_file = _rm = mv = cp_file = put_file = _refuse


class _CacheableFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file that one of fsspec's caches can wrap, as `blockcache::` does."""

    def __init__(self, fs: StoreFileSystem, path: str, file: BinaryIO, **options: Any) -> None:
        self._file = file
        super().__init__(fs, path, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def close(self) -> None:
        self._file.close()
        super().close()


def _info(path: str, entry: Entry) -> dict[str, Any]:
    if entry.kind == "folder":
        return {"name": path, "type": "directory", "size": 0, "id": entry.target}
    return {"name": path, "type": "file", "size": entry.size, "id": entry.target}


@public
def filesystem(store: HashFS | FilePath | None = None, *, verify: bool = True) -> StoreFileSystem:
    """A read-only fsspec file system, with paths such as `data/raw:images/1.png`.

    A tag is read once, so a reader never sees two versions. Without `verify`, a plain store gives
    ranges of a file without fetching and hashing all of it.

    The `get` of an fsspec cache names a copy after the text that follows the last slash, so give
    it `data/raw:/labels.csv`, with a slash after the colon.
    """
    return StoreFileSystem(store, verify=verify)
