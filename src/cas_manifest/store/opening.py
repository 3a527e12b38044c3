"""`open_store`, which opens a store by its location, and `LocalStore`, a store in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from cas_manifest.backends.base import Backend
from cas_manifest.backends.folder import FolderBackend
from cas_manifest.config import Config, Place, is_name, make_ignored_folder
from cas_manifest.errors import CasError, FormatError, InvalidInputError, StoreNotFoundError
from cas_manifest.format.layout import Layout
from cas_manifest.settings import LOCATION_ADVICE, Location, S3Options, Settings
from cas_manifest.store.cache import is_cache
from cas_manifest.store.config import find_layout
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import CHUNK_BYTES, Copy, FilePath
from cas_manifest.support.waiting import DEFAULT_TIMEOUT, log

_MISTYPED_URL = re.compile(r"(s3a?|gs|az|file|https?)(:|//)", re.IGNORECASE)


@public
def open_store(
    location: FilePath | bytes | Place | None = None,
    *,
    create: bool = False,
    packed: bool = False,
    cache: FilePath | None = None,
    durable: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    anonymous: bool = False,
    encryption: str | None = None,
    kms_key: str | None = None,
    requester_pays: bool = False,
    endpoint: str | None = None,
    region: str | None = None,
    profile: str | None = None,
) -> Store:
    """Open the store in a folder or a bucket, or a project's remote by its name.

    A bucket's location is `s3://bucket/prefix` or `az://container/prefix`.
    With no location, open the one in `CASM_STORE`, or else the project's store.

    A missing store is an error unless `create`. With `packed`, a new store keeps its data as
    compressed chunks that versions share, and an existing store must be packed already. `cache` is
    the local cache folder for a bucket, whose credentials are found as its cloud's own tools find
    them. With `durable`, every `put` and `dump` is synced to disk. `timeout` is how many seconds a
    writer waits for gc.

    `endpoint` names the S3 server or the Azure account, in place of the environment's.
    The other options are for S3 alone: `anonymous` sends no credentials, `encryption` (`AES256`,
    `aws:kms` or `aws:kms:dsse`) and `kms_key` ask the server to encrypt what is written, and
    `requester_pays` accepts the charges. `region` and `profile` replace boto3's choice.
    """
    place = location if isinstance(location, Place) else find_place(location, create=create)
    given = S3Options(anonymous, encryption, kms_key, requester_pays, endpoint, region, profile)
    chosen = {name: value for name, value in asdict(given).items() if value}
    text, options = place.location, S3Options(**{**place.options, **chosen})
    if place.is_own and not is_store(text):  # as in a fresh clone
        if not os.path.exists(text):
            make_ignored_folder(Path(text))
        create = packed = True
    store: Store | None = None
    where = Location.parse(text)
    where.check()
    where.check_options(options)
    if where.is_bucket:
        opener = import_module(where.cloud.module).open_in_bucket
        store = opener(where, create, cache, timeout, options)
    else:
        path = os.path.expanduser(text)
        folder = FolderBackend(os.path.realpath(path))
        if os.path.exists(folder.location) and not os.path.isdir(folder.location):
            raise StoreNotFoundError(f"{text} is a file, and a store is a folder. Name a folder.")
        found = find_layout(folder)
        if not found and (typo := _likely_typo(path)):
            # The location is not repeated, since a mistyped URL may hold a secret.
            raise (InvalidInputError if create else StoreNotFoundError)(
                f"There is no store at that location, which {typo}. {LOCATION_ADVICE} "
                "If a folder of just that name is meant, write it as ./NAME/."
            )
        if found or create or is_cache(folder):  # For a cache, LocalStore raises an error.
            layout = found or Layout()
            shape = (layout.depth, layout.width, layout.algorithm)
            store = LocalStore(folder.location, *shape, durable=durable, timeout=timeout)
    if store is None:
        raise StoreNotFoundError(
            f"There is no store at {text}. Check the location, or create one with `casm init` "
            "or open_store(..., create=True)."
        )
    if create:
        store.mark(packed=packed)
    if packed and not store.packed:
        raise FormatError(
            f"The store at {store.location} is plain, and was left so. `casm pack` converts it."
        )
    return store


def find_place(location: FilePath | bytes | None, *, create: bool = False) -> Place:
    """Return where the store is: at `location`, else in `CASM_STORE`, else the project's store.

    `location` may be the name of one of the project's remotes. A folder of the same name wins if it
    is a store, or if `create` is set.
    """
    if location is None and (location := Settings().store) is None:
        if config := Config.find():
            return config.place()
        raise StoreNotFoundError(
            "No store is named. Give a location, set CASM_STORE, or work in a project, which "
            "`casm init --project` starts."
        )
    text = os.fsdecode(location)
    if not (isinstance(location, str) and is_name(text)):
        return Place(text)
    if os.path.isdir(text) and (create or is_store(text)):
        with suppress(CasError):  # A fault in the project's files is not this folder's concern.
            if (config := Config.find()) and text in config.remotes:
                log.warning("%s means the folder here, and not the remote of that name.", text)
        return Place(text)
    config = Config.find()
    return config.place(text) if config and text in config.remotes else Place(text)


def is_store(path: str) -> bool:
    folder = FolderBackend(os.path.realpath(path))
    return os.path.isdir(path) and bool(find_layout(folder))


def list_bucket(url: str) -> Iterator[tuple[str, int, str]]:
    """Yield (key relative to `url`, size, ETag) for each object at or under a cloud's `url`."""
    (location := Location.parse(url)).check()
    if re.search(r"[?&]sig=", key := location.path):
        raise InvalidInputError("A location takes no SAS token. Set AZURE_STORAGE_SAS_TOKEN.")
    bucket: Backend = import_module(location.cloud.module).whole_bucket(location.bucket)
    if key and not key.endswith("/"):
        first = next(bucket.list(key), None)
        if first and first.key == key:
            yield "", first.size, str(first.version)
            return
    folder = f"{key.rstrip('/')}/" if key.rstrip("/") else ""
    for entry in bucket.list(folder):
        is_folder_marker = entry.key.endswith("/") and not entry.size
        if entry.key.startswith(folder) and not is_folder_marker:
            yield entry.key[len(folder) :], entry.size, str(entry.version)


def bucket_reader(location: Location, options: S3Options) -> Callable[[str], Copy | None]:
    """Return a function that opens a key below `location`, which need not be a store.

    That function returns None if the key is absent.
    """
    bucket: Backend = import_module(location.cloud.module).whole_bucket(location.bucket, options)

    def open_key(name: str) -> Copy | None:
        key = f"{location.path.strip('/')}/{name}".lstrip("/")
        if (start := bucket.read(key, CHUNK_BYTES)) is None:
            return None
        data, size, _ = start
        return Copy(size, lambda: iter([data]) if len(data) == size else bucket.stream(key, size))

    return open_key


def bucket_options_of(store: Store) -> dict[str, Any]:
    """The options that `open_store` needs to open this store again. A folder has none."""
    given = getattr(store.backend, "options", None)
    options = asdict(given) if given else {}
    unset = [name for name in ("endpoint", "region", "profile") if not options.get(name)]
    return {name: value for name, value in options.items() if name not in unset}


def is_found_by_location(store: Store) -> bool:
    """Whether the store can be reopened from its path or URL alone.

    That is not so if it was opened with its own client, endpoint or profile.
    """
    has_own_client = getattr(store.backend, "has_own_client", False)
    return not (has_own_client or bucket_options_of(store).keys() & {"endpoint", "profile"})


def as_store(fs: HashFS) -> Store:
    """Return `fs` if it is a `Store`. Wrap a plain `HashFS` in a store on the same folder."""
    if isinstance(fs, Store):
        return fs
    if not isinstance(fs, HashFS):
        raise InvalidInputError(
            f"Expected a store, not {type(fs).__name__}. open_store(location) gives one."
        )
    guest = _Guest(fs.root, fs.depth, fs.width, fs.algorithm, fs.fmode, fs.dmode)
    guest.foreign = None if type(fs) is HashFS else fs
    return guest


def _likely_typo(path: str) -> str | None:
    """Say why a path is probably mistyped. None if it looks right."""
    if path != path.strip():
        return "starts or ends with white space"
    if path.startswith("~"):
        return "starts with the home of an unknown user"
    return "looks like a mistyped URL" if _MISTYPED_URL.match(path) else None


@public
class LocalStore(Store):
    """A store in a folder, which is created if need be.

    `depth`, `width` and `algorithm` default to those of the existing store, if there is one. Modes
    default to the folder's own, plus whatever the umask allows. With `durable`, every `put` and
    `dump` is synced to disk. `timeout` is how many seconds a writer and gc wait for each other.

    Bookkeeping gets the folder's group and at least its modes, as do objects if others can write
    there. What root writes gets the folder's owner.
    """

    def __init__(
        self,
        root: FilePath,
        depth: int | None = None,
        width: int | None = None,
        algorithm: str | None = None,
        fmode: int | None = None,
        dmode: int | None = None,
        *,
        durable: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        folder = FolderBackend(os.path.realpath(local_path(root)), fmode, dmode)
        if is_cache(folder):
            raise FormatError(
                f"{folder.location} is the cache of a bucket, and may be emptied at any time. "
                "It cannot be used as a store."
            )
        base = Layout()
        if None in (depth, width, algorithm):
            base = find_layout(folder) or base
        layout = Layout(
            base.depth if depth is None else depth,
            base.width if width is None else width,
            base.algorithm if algorithm is None else algorithm,
        )
        super().__init__(folder, layout, durable=durable, timeout=timeout)
        self.refresh()
        self._modes = (fmode, dmode)
        self.fmode = self.fmode if fmode is None else fmode
        self.dmode = self.dmode if dmode is None else dmode
        if not self._is_guest:
            try:
                os.makedirs(folder.location, exist_ok=True)
            except OSError as error:
                raise explain(error, "create", folder.location) from error

    def __getstate__(self) -> dict[str, Any]:
        arguments = (self.root, self.depth, self.width, self.algorithm, *self._modes)
        options = {"durable": self.durable, "timeout": self._timeout}
        return {"arguments": arguments, **options, "attributes": self._carried()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LocalStore.__init__(
            self, *state["arguments"], durable=state["durable"], timeout=state["timeout"]
        )
        self._receive(state.get("attributes", {}))  # A pickle from 1.0.0 has none.


@public
class _Guest(LocalStore):
    """A store that wraps a plain `HashFS`. It adds no `.cas/` files until tags or gc need them."""

    _is_guest = True
