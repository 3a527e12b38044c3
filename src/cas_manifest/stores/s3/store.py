"""A store in a bucket."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cas_manifest.errors import ErasedError, MissingObjectError, SourceError, StoreError
from cas_manifest.format.hashing import Hashed
from cas_manifest.format.layout import Layout
from cas_manifest.stores.base import Store
from cas_manifest.stores.config import check_config
from cas_manifest.stores.guards.nesting import current_writer, is_packing
from cas_manifest.stores.local.backend import LocalBackend
from cas_manifest.stores.local.cache import Cache
from cas_manifest.stores.local.ingest import ingest
from cas_manifest.stores.objects import Stored, holds
from cas_manifest.stores.s3.backend import S3Backend
from cas_manifest.stores.s3.guard import S3Guard
from cas_manifest.stores.s3.multipart import PART_BYTES
from cas_manifest.stores.s3.options import S3Options
from cas_manifest.stores.s3.requests import Connection
from cas_manifest.support.local_paths import local_path, user_cache_folder
from cas_manifest.support.parallel import batched, map_by_size, map_parallel
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import Chunk, FilePath, Source, can_be_read_twice, read_source
from cas_manifest.support.waiting import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_FILES_PER_BATCH = 20_000


@dataclass
class S3CasInfo:
    """Where a store lies. Its keys start with `prefix`, exactly as given, and a `/`."""

    bucket: str
    prefix: str


class S3HashFS(Store):
    """A store in a bucket, reached through the boto3 client `s3_conn`.

    `local_path` is a folder, created if need be, for the files that `put` and `get` point to.
    `timeout` is how many seconds a writer waits for gc. The other options are `open_store`'s.
    """

    _MADE_BY_OPENING = Store._MADE_BY_OPENING | {"_s3", "cache", "local_path"}

    def __init__(
        self,
        local_path: FilePath,
        s3_conn: S3Client,
        s3_cas_info: S3CasInfo,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        encryption: str | None = None,
        kms_key: str | None = None,
        requester_pays: bool = False,
    ) -> None:
        options = S3Options(encryption=encryption, kms_key=kms_key, requester_pays=requester_pays)
        connection = Connection(s3_conn, options)
        backend = S3Backend(connection, s3_cas_info.bucket, f"{s3_cas_info.prefix}/")
        self._attach(backend, Layout(), local_path, timeout)
        self._info = s3_cas_info

    @classmethod
    def over(
        cls, backend: S3Backend, layout: Layout, cache: FilePath | None, timeout: float
    ) -> Self:
        """A store over a ready backend. Without `cache`, it uses the user's cache folder."""
        store = cls.__new__(cls)
        store._attach(backend, layout, cache, timeout)
        return store

    def _attach(
        self, backend: S3Backend, layout: Layout, cache: FilePath | None, timeout: float
    ) -> None:
        cache = cache if cache is None else local_path(cache)
        self._s3 = backend
        self._chosen_cache = cache if cache is None else os.path.realpath(cache)
        self._timeout = timeout
        folder = self._chosen_cache or user_cache_folder("objects", self.identity)
        super().__init__(folder, backend, layout)
        self.local_path = Path(folder if cache is None else cache)
        self._info = S3CasInfo(backend.bucket, backend.prefix.removesuffix("/"))
        self.cache = Cache(self.root, layout)
        self.guard = S3Guard(backend, timeout)

    @property
    def s3_conn(self) -> S3Client:
        return self._s3.connection.client

    @s3_conn.setter
    def s3_conn(self, client: S3Client) -> None:
        if hasattr(self, "_s3"):  # a subclass may set it before it calls `__init__`
            connection = Connection(client, self._s3.connection.options)
            self._move(S3Backend(connection, self._s3.bucket, self._s3.prefix))

    @property
    def s3_cas_info(self) -> S3CasInfo:
        return self._info

    @s3_cas_info.setter
    def s3_cas_info(self, info: S3CasInfo) -> None:
        if hasattr(self, "_s3"):
            self._move(S3Backend(self._s3.connection, info.bucket, f"{info.prefix}/"))
        self._info = info

    def _move(self, backend: S3Backend) -> None:
        self._attach(backend, self.layout, self._chosen_cache, self._timeout)

    @property
    def identity(self) -> str:
        return f"{self._s3.connection.endpoint} {self._s3.location}"

    def _check_storage(self) -> None:
        # Before the marker, which later writers take as proof that the server was probed.
        if not check_config(self._s3, self.layout):
            self._s3.require_conditional_writes()

    def _table_cache(self) -> LocalBackend:
        return LocalBackend(user_cache_folder("tables", self.identity))

    def add(self, source: Source, extension: str, meter: Meter = SILENT) -> tuple[Stored, bool]:
        self.cache.ensure()
        stored, _ = ingest(self.cache.folder, self.layout, source, extension, meter, replace=True)
        # A new blob is young enough to need no pin, unless it goes up in parts: then it is dated
        # from the start of the upload.
        alone = current_writer(self.guard) is None and not is_packing(self.guard)
        cached = {stored: partial(self._cached_chunks, stored)}
        try:
            if alone and stored.size <= PART_BYTES and self._is_new(stored.id):
                self.objects.write(stored, cached[stored]())
                self.objects.absences.end({stored.id})
                is_new = True
            else:
                is_new = bool(self._publish(cached, {stored: source}))
        except ErasedError:
            self.cache.evict([stored])
            raise
        self.cache.added(stored.size, stored.id)
        return stored, not is_new

    def _is_new(self, object_id: str) -> bool:
        """Whether an object is neither there nor erased. Both are asked at once."""
        objects = self.objects
        questions: Sequence[Callable[[], Container[str]]] = (
            lambda: objects.find([object_id], loose=True),
            objects.absences.erased,
        )
        answers = map_parallel(lambda ask: object_id in ask(), questions, objects.workers)
        return not any(answers)

    def add_without_copy(self, source: Source, extension: str, meter: Meter = SILENT) -> Stored:
        if not can_be_read_twice(source):
            return self.add(source, extension, meter)[0]
        stored = self._hashed(source, extension, meter)
        self._publish({stored: partial(self._same_chunks, source, stored)}, {stored: source})
        return stored

    def add_files(
        self, paths: Sequence[FilePath], sizes: Sequence[int], meter: Meter = SILENT
    ) -> list[Stored]:
        files: list[Stored] = []
        with self.writing():
            for batch in batched(range(len(paths)), _FILES_PER_BATCH):
                found = map_by_size(
                    lambda at: self._hashed(paths[at], ""), batch, sizes.__getitem__, 1
                )
                sources = dict(zip(found, (paths[at] for at in batch), strict=True))
                reads = {
                    each: partial(self._same_chunks, path, each) for each, path in sources.items()
                }
                uploaded = self._publish(reads, sources, meter)
                meter.add(sum(each.size for each in found) - sum(each.size for each in uploaded))
                files += found
        return files

    def _hashed(self, source: Source, extension: str, meter: Meter = SILENT) -> Stored:
        content = Hashed(read_source(source, meter), self.layout)
        return Stored(content.drain(), extension, content.size)

    def _publish(
        self,
        files: Mapping[Stored, Callable[[], Iterable[Chunk]]],
        sources: Mapping[Stored, object],
        meter: Meter = SILENT,
    ) -> list[Stored]:
        """Upload the files that the bucket lacks, and give those."""

        def upload(stored: Stored) -> None:
            self.objects.write(stored, files[stored]())
            meter.add(stored.size)
            writer.wrote([stored.id])  # at once, for the next may fail

        with self.writing() as writer:
            writer.announce(ids := {stored.id for stored in files})
            for stored, source in sources.items():
                writer.admit(stored.id, source)
            present = writer.claim(ids, every=True, loose=True)
            absent = [stored for stored in files if not holds(present, stored)]
            writer.confirm()
            map_by_size(upload, absent, lambda stored: stored.size, self._s3.workers)
            writer.wrote(stored.id for stored in files)
        return absent

    def _cached_chunks(self, stored: Stored) -> Iterator[Chunk]:
        try:
            yield from self.cache.objects.chunks(stored)
        except MissingObjectError:
            raise StoreError(
                f"The cache {self.root} was emptied during this put. Run it again."
            ) from None

    def _same_chunks(self, source: Source, stored: Stored) -> Iterator[Chunk]:
        """A source's bytes once more, followed by an error unless they are as they were hashed."""
        content = Hashed(read_source(source), self.layout)
        yield from itertools.takewhile(lambda _: content.size <= stored.size, content)
        if (content.size, content.id) != (stored.size, stored.id):
            name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "A stream"
            raise SourceError(f"{name} changed while it was being stored. Run the put again.")

    def local_file(self, stored: Stored, *, verify: bool = True) -> str:
        was_packed = self.packed
        try:
            return self.cache.fetch(stored, self.objects.chunks(stored), verify=verify)
        except MissingObjectError:
            # `casm pack` may have moved it, and another thread may have noticed that already.
            if was_packed or not (self.refresh() or self.packed):
                raise
        return self.cache.fetch(stored, self.objects.chunks(stored), verify=verify)

    def prefetch(self, files: Sequence[Stored]) -> None:
        def keep(at: int, chunks: Iterable[Chunk]) -> None:
            self.cache.objects.write(lacking[at], chunks)

        cached = self.cache.objects.find({each.id for each in files if each.packed})
        lacking = [each for each in files if each.packed and each.id not in cached]
        self.cache.ensure()
        self.objects.read_each(lacking, keep)
        self.cache.added(sum(each.size for each in lacking))

    def own_cache(self) -> Cache:
        return self.cache

    def __getstate__(self) -> tuple[Any, ...]:
        return self._carried(), self._s3, self.layout, self._chosen_cache, self._timeout

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._attach(*state[1:])
        self._receive(state[0])
