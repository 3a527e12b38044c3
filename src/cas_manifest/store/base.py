"""Opening a store over a backend: its format, its cache, and looking up objects by id."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, cast

from cas_manifest.backends.base import Backend
from cas_manifest.backends.folder import FolderBackend
from cas_manifest.errors import FormatError, InvalidInputError, MissingObjectError
from cas_manifest.format.layout import INDEX, Layout
from cas_manifest.ref import Ref, text_of
from cas_manifest.settings import Settings
from cas_manifest.store.absences import Absence
from cas_manifest.store.cache import Cache
from cas_manifest.store.config import (
    CONFIG,
    FIRST,
    WITH_PACKS_OR_ERASURES,
    WITH_RULES,
    Format,
    check_config,
    detect_layout,
    raise_format,
    write_config,
)
from cas_manifest.store.guards.bucket import BucketGuard
from cas_manifest.store.guards.folder import FolderGuard
from cas_manifest.store.guards.guard import Guard
from cas_manifest.store.inventory import Inventory
from cas_manifest.store.journal import note_opening, note_other_use
from cas_manifest.store.objects import Objects
from cas_manifest.store.operation import operating
from cas_manifest.store.stored import Files, Stored
from cas_manifest.support.disk import explain
from cas_manifest.support.hashfs_types import HashAddress, HashFS
from cas_manifest.support.waiting import DEFAULT_TIMEOUT, log

if TYPE_CHECKING:
    from cas_manifest.store.packs.objects import PackedObjects

STORE_EVENT = "cas_manifest.store"
"""The `sys.audit` event that is raised when a run starts. The step cache listens for it."""

_PACKED = Format(WITH_PACKS_OR_ERASURES, packed=True)

ObjectId = str | os.PathLike[str] | Ref | HashAddress


class BaseStore(HashFS):
    """The base class of `Store`, with its read methods. Tags and transactions are built on it."""

    foreign: HashFS | None = None
    """The user's own `HashFS` subclass instance, if this store wraps one. Writes use its `put`."""
    _is_guest = False
    """Whether this wraps a plain `HashFS`, in which case a put adds no config or lock file."""

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        *,
        cache: str | None = None,
        durable: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.guard: Guard
        if isinstance(backend, FolderBackend):
            self.guard = FolderGuard(backend, lambda: self._objects, timeout, self._is_guest)
            root = backend.location
        else:
            self.guard = BucketGuard(backend, timeout)
            root = cache or Settings().cache_folder("objects", backend.identity)
        super().__init__(root, layout.depth, layout.width, layout.algorithm)
        note_opening(self.root)
        self.layout = layout
        self.durable = durable
        self._timeout = timeout
        self._objects = Objects(backend, layout)
        self._marked: Format | None = None
        """The format in `.cas/config.json`, or None until it is read."""

    @property
    def location(self) -> str:
        """The store's path or URL."""
        return self._objects.backend.location

    @property
    def identity(self) -> str:
        """A name that differs between stores, even between two at one URL on different servers."""
        return self._objects.backend.identity

    @property
    def objects(self) -> Objects:
        """The reader and writer of objects by id. The first use reads the store's config file."""
        if self._marked is None:
            self.refresh()
        return self._objects

    @property
    def packed(self) -> bool:
        """Whether the blobs of the built-in classes are kept as chunks in packs."""
        return self.objects.packed

    def refresh(self) -> bool:
        """Reread the store's config file. Return True only if it newly shows a packed store."""
        return self._adopt(check_config(self._objects.backend, self.layout))

    def _adopt(self, found: Format) -> bool:
        if changed := found.packed and not self._objects.packed:
            from cas_manifest.store.packs.objects import PackedObjects

            self._objects = PackedObjects(self._objects.backend, self.layout, self._table_cache())
        self._marked = found
        return changed

    @property
    def _version(self) -> int:
        """The version in the config file as it was last read, or 0 if there was none."""
        return self._marked.version if self._marked else 0

    def _table_cache(self) -> Backend | None:
        if not self._objects.remote:
            return None
        return FolderBackend(Settings().cache_folder("tables", self.identity))

    def inventory(self, only: Collection[str] | None = None) -> Inventory:
        """Return a listing of the store's objects, for measuring or freeing space.

        With `only`, the result also has a plan for removing those ids, and may omit other objects.
        """
        if not self.packed:
            return Inventory(self.objects, only)
        from cas_manifest.store.packs.inventory import PackedInventory

        inventory = PackedInventory(cast("PackedObjects", self.objects), thorough=only is not None)
        if only is not None:
            inventory.plan(only, math.inf, frozenset())
        return inventory

    @property
    def backend(self) -> Backend:
        return self.objects.backend

    def mark(self, *, packed: bool = False) -> None:
        """Create `.cas/config.json`, which marks this location as a store, if it is missing.

        With `packed`, the file declares a packed store, and is written only if there are no objects
        yet.
        """
        backend = self.backend
        if not self._version and not (packed and detect_layout(backend)):
            self._check_storage()
            with operating(self.guard, self.objects):
                self._adopt(
                    write_config(backend, self.layout, _PACKED if packed else Format(FIRST))
                )

    def mark_if_own(self) -> None:
        """Write `.cas/config.json` if it is missing, unless this store wraps a plain `HashFS`."""
        if not (self._version or self._is_guest):
            self.mark()

    @property
    def format(self) -> int:
        """The version of the format that a release must know in order to open this store."""
        return max(WITH_PACKS_OR_ERASURES if self.packed else FIRST, self._version)

    def make_packed(self) -> None:
        """Mark the store as packed. Objects already stored as their own files stay that way."""
        self._raise_format(_PACKED)

    def allow_erasures(self) -> None:
        """Upgrade to format 2 to lock out release 1.0, which would store erased blobs again."""
        if self.format == FIRST:
            log.warning(
                "%s is raised to format 2, which cas-manifest 1.0 does not open. It stays plain.",
                self.location,
            )
            self._raise_format(Format(WITH_PACKS_OR_ERASURES))

    def raise_to_format_3(self) -> None:
        """Lock out each gc that knows no retention rules and no packed manifests."""
        if self.format < WITH_RULES:
            self._raise_format(Format(WITH_RULES))
            log.warning(
                "%s is raised to format 3, which cas-manifest 1.2 and earlier do not open.",
                self.location,
            )

    def may_pack_manifests(self) -> bool:
        """Whether a large manifest may be stored as chunks now.

        A gc that is running may be an earlier release's, which began before the format was raised.
        """
        return self.packed and self.format >= WITH_RULES and self.guard.holder() is None

    @property
    def may_have_rules(self) -> bool:
        """Whether to look for retention rules. In a bucket, an earlier format saves the request."""
        return not self.objects.remote or not FIRST <= self._version < WITH_RULES

    def erasures(self) -> Mapping[str, Absence]:
        """Return erasure records by blob id. Never serve these blobs, even if their bytes remain.

        A bucket in format 1 cannot have erasures, so no request is made for it.
        """
        has_none = self.objects.remote and self.format == FIRST
        return {} if has_none else self.objects.absences.erased()

    def retrievable(self, ids: Iterable[str]) -> Files:
        """Find those of `ids` that are whole and not erased, so that a user's own copy may go."""
        return self.objects.complete(self.objects.find(set(ids) - self.erasures().keys()))

    def _raise_format(self, least: Format) -> None:
        self._check_storage()
        with operating(self.guard, self.objects):
            found = raise_format(self.backend, self.layout, least)
        self._adopt(found)

    def _check_storage(self) -> None:
        # Check before writing the config file: later writers skip the check if that file exists.
        if self._objects.remote and not check_config(self._objects.backend, self.layout).version:
            self._objects.backend.require_conditional_writes()

    def use_local_clock(self) -> None:
        """Never write a temporary file to learn a folder's time. Only for those who just read."""
        if isinstance(folder := self._objects.backend, FolderBackend):
            folder.probes_clock = False

    def flush(self) -> None:
        """Sync the store to disk, so that everything in it survives a power cut."""
        with operating(self.guard, self.objects) as operation:
            operation.flush()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}>"

    def _repr_html_(self) -> str:
        from cas_manifest.support.text import as_text

        return (
            f"A {'packed' if self.packed else 'plain'} store at "
            f"<code>{as_text(self.location)}</code>. <code>Tags(store)</code> and "
            "<code>find(store)</code> show what it holds."
        )

    @cached_property
    def object_cache(self) -> Cache:
        """This machine's copies of remote or packed objects. The first use creates its folder."""
        cache = Cache(self._cache_folder, self.layout)
        cache.ensure()
        return cache

    def own_cache(self) -> Cache | None:
        """Return this store's local cache, or None if the cache folder does not exist yet."""
        return self.object_cache if os.path.isdir(self._cache_folder) else None

    @property
    def _cache_folder(self) -> str:
        is_folder = isinstance(self._objects.backend, FolderBackend)
        return Settings().cache_folder("objects", self.identity) if is_folder else self.root

    def local_file(self, stored: Stored, *, verify: bool = True) -> str:
        """Return the path of a local file with the object's bytes. Do not write to it.

        A remote or packed object is copied to the cache, and checked against its id. With `verify`,
        an existing copy is checked too. Any other object gives the store's own file, unchecked.
        """
        was_packed = self.packed
        if isinstance(folder := self.backend, FolderBackend) and not stored.packed:
            return folder.path(self._objects.key(stored))
        try:
            return self.object_cache.fetch(stored, self.objects.chunks(stored), verify=verify)
        except MissingObjectError:
            # `casm pack` may have moved it, and another thread may have noticed that already.
            if was_packed or not (self.refresh() or self.packed):
                raise
        return self.object_cache.fetch(stored, self.objects.chunks(stored), verify=verify)

    def get(self, file: ObjectId) -> HashAddress | None:
        """The address of an object, whose `abspath` is a readable file. None if it is absent."""
        try:
            if stored := self._lookup(file):
                return self.address_of(stored)._replace(abspath=self.local_file(stored))
        except MissingObjectError:
            pass
        return None

    def locate(self, file: ObjectId) -> Stored:
        """Return how an object is stored, or raise an error that says why it is absent."""
        if stored := self._lookup(file):
            return stored
        if not self.packed and any(self.backend.list(INDEX)):
            raise FormatError(
                f"{self.location} has packs, but {CONFIG} does not say so. `casm pack` mends that."
            )
        text = text_of(file)
        if digest := self.layout.digest_of(text):
            raise self.objects.absences.error(digest)
        raise MissingObjectError(
            f"Object {text!r} is not in {self.location}: that is no id. For the value of a tag, "
            "call SerializableRegistry(store, BUILTINS).open(name)."
        )

    def open(self, file: ObjectId, mode: str = "rb") -> IO[Any]:
        """Open an object for reading. Raises an `OSError` if it is absent."""
        if set(mode) - set("rbt"):
            raise InvalidInputError(f"Objects are immutable: mode {mode!r} would write to one.")
        # 0.4.1 opened through `get`, so a subclass may find more there, as in a second store.
        address = self.get(file) if type(self).get is not BaseStore.get else None
        path = address.abspath if address else self.local_file(self.locate(file))
        try:
            return open(path, mode, encoding=None if "b" in mode else "utf-8")
        except FileNotFoundError:
            raise MissingObjectError(f"{path} has gone.") from None
        except OSError as error:
            raise explain(error, "read", path) from error

    def exists(self, file: ObjectId) -> bool:
        note_other_use("asks what a store holds")
        return self._lookup(file) is not None

    def realpath(self, file: ObjectId) -> str | None:
        address = self.get(file)
        return address.abspath if address else None

    def _files_of(self, file: ObjectId, *, every: bool) -> tuple[Stored, ...]:
        digest = self.layout.digest_of(text_of(file))
        objects = self.objects
        files = objects.find([digest], every=every).get(digest, ()) if digest else ()
        if digest and not (files or objects.packed) and (self.refresh() or self.packed):
            return self._files_of(file, every=every)
        return files

    def _lookup(self, file: ObjectId) -> Stored | None:
        # An id can be stored under several extensions. If `file` has one, prefer that file.
        text = file.relpath if isinstance(file, HashAddress) else text_of(file)
        files = self._files_of(file, every="." in text)
        if files and files[0].id in self.erasures():
            return None
        named = (stored for stored in files if stored.extension and text.endswith(stored.extension))
        return next(named, files[0] if files else None)

    def address_of(self, stored: Stored, duplicate: bool = False) -> HashAddress:
        key = self._objects.key(stored)
        return HashAddress(stored.id, key, os.path.join(self.root, key), duplicate)
