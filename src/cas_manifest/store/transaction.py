"""Transactions, through which every write to a store goes.

Each method protects an object from gc before looking for it, refuses erased bytes, and writes only
what is missing. A manifest or tag is written only after everything that it refers to.
"""

import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from cas_manifest.errors import AccessDeniedError, MissingObjectError
from cas_manifest.format.manifest import Link
from cas_manifest.store.absences import ERASED
from cas_manifest.store.base import BaseStore
from cas_manifest.store.objects import Use
from cas_manifest.store.operation import Operation
from cas_manifest.store.stored import PACKED_MANIFEST, Files, Stored
from cas_manifest.store.tags.changing import Decide, change_tag
from cas_manifest.store.writer import ObjectWriter, ReadEach
from cas_manifest.support.hashfs_types import HashAddress
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.progress import SILENT, Meter
from cas_manifest.support.streams import ChunkStream, Source, can_be_read_twice, read_source

DEFERRED_BYTES = 64 * 1024
"""The largest blob whose write can be queued. It is not packed, which saves requests."""
LARGEST_WHOLE_VERSION = 1536 * 1024
"""The largest edited manifest that a packed store keeps in its own file: about 9,000 entries."""
Levels = Sequence[Mapping[Stored, bytes]]
"""Manifests in groups, in writing order: each refers only to manifests of earlier groups."""


class Transaction:
    """A group of writes. gc keeps every object that the transaction writes or reuses.

    Transactions can be nested, and this protection lasts until the outermost one ends.
    """

    def __init__(self, store: BaseStore, operation: Operation) -> None:
        self._store = store
        self._operation = operation
        self._claims = operation.claims
        self._writer = ObjectWriter(store, operation.claims)
        self.missing = operation.missing
        """Keeps ids from gc, and returns the absent ones."""
        self.require = operation.require
        """Keeps ids from gc, and raises if one is absent."""

    def protect(self, ids: Collection[str]) -> None:
        """Protect `ids` from gc in one request, which saves later calls a request each."""
        self._claims.announce(ids)

    def reuse(self, ids: Collection[str]) -> Files:
        """Protect `ids` from gc, and return the files of those that are stored and not erased.

        A put can skip writing these.
        """
        if self._store.foreign is not None:  # Its `put` must see every blob.
            return {}
        found = self._store.objects.complete(self._claims.claim(ids))
        for left_by_an_erase in found.keys() & self._claims.erased().keys():
            del found[left_by_an_erase]
        return found

    def adopt(self, ids: Collection[str]) -> Files:
        """Protect `ids` from gc, and return all the files of those that are already stored.

        A copy can skip sending these. They also stop being recorded as omitted or evicted.
        """
        found = self._store.objects.complete(self._claims.claim(ids, every=True))
        self._claims.wrote(found)
        self._claims.end_batch()
        return found

    def put_file(self, source: Source, extension: str, *, is_last: bool) -> tuple[Stored, bool]:
        """Store a file or stream, never in a pack. Return (object, whether it already existed).

        With a remote store, a copy stays in the local cache. Set `is_last` if no other write
        follows in this transaction: that can save the request that protects the object from gc.
        """
        is_alone = is_last and not self._operation.hosts
        return self._writer.write_file(source, extension, is_alone=is_alone)

    def put_blob(self, source: Source, extension: str = "", meter: Meter = SILENT) -> Stored:
        """Store the blob of a built-in class. It is packed if the store is."""
        if self._operation.defers:
            chunks, start, size = read_source(source, meter), [], 0
            for chunk in chunks:
                start.append(bytes(chunk))
                if (size := size + len(chunk)) > DEFERRED_BYTES:
                    break
            else:
                return self._put_later(b"".join(start), extension, source)
            if not can_be_read_twice(source):
                source, meter = ChunkStream(map(bytes, itertools.chain(start, chunks))), SILENT
        return self.put_blobs([source], None, meter, extension)[0]

    def look_ahead(self, sources: Iterable[Source]) -> None:
        """Prepare for `put_blobs` to store very many small files, in many calls.

        Each call's ids lie all over a plain bucket, so each call would list all of it. This hashes
        the files first, and lists it once. Other stores need no help, and do not take `sources`.
        """
        if self._store.objects.remote and not self._store.packed:
            self._writer.look_ahead(sources)

    def put_blobs(
        self,
        sources: Sequence[Source],
        sizes: Sequence[int] | None,
        meter: Meter,
        extension: str = "",
    ) -> list[Stored]:
        """Store many blobs, and return them in the order of `sources`.

        `sizes` helps to schedule the work. Pass it only if every source can be read twice.
        """
        store = self._store
        packs = store.packed and store.foreign is None
        write = self._writer.write_packed if packs else self._writer.write_loose
        files = write(sources, sizes, extension, meter)
        self._claims.end_batch()
        if store.foreign is not None:  # whose `put` may send objects on to somewhere else
            for stored in files:
                store.foreign.put(store.local_file(stored), extension or None)
        return files

    def _put_later(self, data: bytes, extension: str | None, source: object = None) -> Stored:
        """Queue a small object for writing, without checking whether the store has it.

        Pass None as the `extension` of a manifest.
        """

        def write() -> None:
            self._claims.admit(stored.id, source)
            store.objects.write(stored, [data])
            self._claims.wrote([stored.id], manifests=extension is None)
            store.object_cache.keep(stored, data)

        store = self._store
        stored = Stored.of(data, store.layout, extension or "")
        self._operation.write_soon([stored.id], write)
        return stored

    def put_manifest(
        self,
        data: bytes,
        links: Sequence[Link] = (),
        owner: str = "",
        *,
        allow_missing: bool = False,
    ) -> HashAddress:
        """Store a manifest of class `owner`, after checking that the ids in `links` are stored."""
        store, targets = self._store, {link.id for link in links}
        defers = self._operation.defers and not allow_missing
        if not defers:
            self._claims.announce({store.layout.id_of(data), *targets})
        absent = self.missing(targets, allow_omitted=not allow_missing)
        for link in links if absent and not allow_missing else ():
            if link.id in absent and (store.foreign is None or not store.foreign.get(link.id)):
                raise MissingObjectError(
                    f"{owner}.{link.path} refers to {link.id}, which is not in {store.location}. "
                    "Store that first, or pass allow_missing=True."
                )
        if defers:
            return store.address_of(self._put_later(data, None))
        self._claims.confirm()
        return (store if store.foreign is None else store.foreign).put(io.BytesIO(data))

    def put_manifests(self, levels: Levels, meter: Meter = SILENT) -> None:
        """Store many manifests. This transaction must already have stored their blobs."""
        if (foreign := self._store.foreign) is not None:
            for data in (data for level in levels for data in level.values()):
                foreign.put(io.BytesIO(data))
            return
        contents = [{key: partial(iter, [level[key]]) for key in level} for level in levels]
        self._writer.write_lacking(contents, lambda stored: meter.add(1))

    def put_next_version(self, data: bytes, previous: str | None) -> str:
        """Store a manifest that is a changed copy of the manifest `previous`, and return its id.

        This transaction must already protect `previous` and all that `data` refers to. In a packed
        store a very large one is stored as chunks, which it shares with `previous`. That raises the
        store to format 3.
        """
        store = self._store
        stored = Stored.of(data, store.layout)
        if (
            previous
            and len(data) > LARGEST_WHOLE_VERSION
            and store.packed
            and store.foreign is None
        ):
            store.raise_to_format_3()
            if store.may_pack_manifests():
                self._pack_manifest(previous)
                if self.missing([stored.id], allow_omitted=False):
                    self.put_objects(
                        [_chunked(stored)], lambda _, use: use(0, read_source(io.BytesIO(data)))
                    )
                return stored.id
        self.put_manifests([{stored: data}])
        return stored.id

    def _pack_manifest(self, object_id: str) -> None:
        """Move a manifest from its own file into packs, if it has one and is very large."""
        objects = self._store.objects
        files = self._claims.claim([object_id], loose=True).get(object_id, ())
        if not files or files[0].extension or files[0].size <= LARGEST_WHOLE_VERSION:
            return
        packed = _chunked(files[0])
        self.put_objects([packed], lambda _, use: use(0, objects.chunks(files[0])))
        self._operation.flush()
        if objects.sound({object_id: (packed,)}):  # The file goes only once its copy is read back.
            self._claims.confirm()
            with suppress(AccessDeniedError):
                objects.delete(files[:1])

    def put_tree(self, blobs: Mapping[Stored, bytes], levels: Levels) -> None:
        """Store a small folder whose files (`blobs`) and manifests (`levels`) are in memory.

        Nothing is written if the store has the folder already. Erased blobs are skipped.
        """

        def write() -> None:
            store, claims, ids = self._store, self._claims, {stored.id for stored in blobs}
            if not self.missing(top):
                in_doubt = claims.may_be_on_record(ids)
                absent = store.objects.absences.read(among=ids) if in_doubt else {}
                if all(absent[blob].reason == ERASED for blob in ids & absent.keys()):
                    return
            if store.foreign is not None:
                self.put_manifests([blobs, *levels])
                return
            lacking = claims.absent(ids) - claims.erased().keys()
            self.put_objects([stored for stored in blobs if stored.id in lacking], read)
            self.put_manifests(levels)

        def read(files: Sequence[Stored], use: Use) -> None:
            workers = self._store.objects.workers
            map_parallel(lambda at: use(at, iter([blobs[files[at]]])), range(len(files)), workers)

        top = [stored.id for stored in levels[-1]]
        self._operation.write_soon(top, write)

    def put_objects(
        self,
        files: Sequence[Stored],
        read: ReadEach,
        *,
        origin: BaseStore | None = None,
        meter: Meter = SILENT,
        replace: bool = False,
    ) -> int:
        """Write objects whose ids are known, and return the number of bytes written.

        All that they refer to must be in the store. `read` supplies their bytes, and must raise if
        those are wrong. If `origin`, the store they come from, is packed, its chunks are copied
        without decoding. With `replace`, nothing already stored is reused, as it may be damaged.
        """
        if not replace:  # A killed `casm pack` would leave a pin that keeps its blobs unpacked.
            self._claims.announce([stored.id for stored in files])
        self._claims.confirm()
        written = self._writer.write_known(files, read, origin, meter, replace)
        self._claims.end_batch()
        return written

    @contextmanager
    def delegating(self, files: Sequence[Stored]) -> Iterator[None]:
        """Return a context in which other processes, such as a copy's workers, write `files`.

        When it ends, this transaction treats the files as if it had written them itself.
        """
        self._claims.confirm()
        yield
        self._claims.wrote(stored.id for stored in files)

    def undo_erasure(self, ids: Set[str], kept_in: str) -> None:
        """Let erased `ids` be stored again. Until then, they count as omitted, not as lost.

        `kept_in` tells users where the bytes can be found meanwhile.
        """
        self._claims.undo_erasure(ids, kept_in)

    def set_tag(self, name: str, target: str | None, decide: Decide) -> str | None:
        """Sync all writes to disk, then point the tag at `target`. Return its previous id."""
        return change_tag(self._store, self._operation, name, target, decide)

    def hosting_threads(self) -> AbstractContextManager[None]:
        """Return a context in which other threads' writes are also protected from gc.

        That protection lasts until this transaction ends.
        """
        return self._operation.hosting()

    def write_deferred(self) -> None:
        """Make the deferred writes now, so that the caller sees their errors."""
        self._operation.write_waiting()


def _chunked(manifest: Stored) -> Stored:
    return Stored(manifest.id, PACKED_MANIFEST, manifest.size, packed=True)
