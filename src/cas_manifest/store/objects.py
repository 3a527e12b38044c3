"""Reading, writing and listing objects by id, wherever their bytes are kept."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from cas_manifest.backends.base import Backend, Content, KeyEntry, Tidied
from cas_manifest.errors import ArchivedError, IntegrityError, MissingObjectError
from cas_manifest.format.hashing import corrupt, verified
from cas_manifest.format.layout import Layout, is_hex
from cas_manifest.store.absences import Absences
from cas_manifest.store.journal import note_other_use
from cas_manifest.store.stored import LARGE_BYTES, AnyFiles, F, Files, Listing, Stored, grouped
from cas_manifest.support.ids import in_id_order
from cas_manifest.support.parallel import SMALL_BYTES, batched, map_by_size
from cas_manifest.support.streams import Chunk

_IDS_PER_SEARCH = 25_000
_MANY_OBJECTS = 10_000


Use = Callable[[int, Iterator[Chunk]], None]
"""A callback that gets a file's index in the list that was asked for, and its bytes."""

Parts = Callable[[int, int], tuple[int, bytes]]
"""A function from (start, length) to (offset, bytes), where the bytes cover at least that range."""


class Objects:
    """Reads and writes a plain store's objects by id. Use a `Transaction` to be safe from gc."""

    packed = False

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self.backend = backend
        self.layout = layout
        self.absences = Absences(backend, self.find)

    @property
    def workers(self) -> int:
        """How many small reads or writes are worth making at once."""
        return self.backend.workers

    @property
    def remote(self) -> bool:
        """Whether reads cross a network, and so are worth caching."""
        return self.backend.remote

    def metadata_among(self, *paths: str) -> Collection[str]:
        """Return those of these files and folders of `.cas/` that exist, by one request."""
        return self.backend.list_metadata(paths).keys()

    def now(self) -> float:
        """Return the current time by the storage's clock, which sets `Stored.modified`."""
        return self.backend.now()

    @property
    def old_versions(self) -> str:
        """The storage's own name for what keeps deleted bytes."""
        return self.backend.old_versions

    def keeps_old_versions(self) -> bool | None:
        """Whether the storage keeps deleted bytes, as a versioned bucket does. None if unknown."""
        return self.backend.keeps_old_versions()

    def space_notes(self, *, dry_run: bool = False) -> tuple[str, ...]:
        """Notes for the user on why deleting may free no space, as in a versioned bucket."""
        return self.backend.space_notes(dry_run=dry_run)

    def key(self, stored: Stored) -> str:
        return self.layout.key(stored.id, stored.extension)

    def scan(self, id_prefix: str = "") -> Iterator[Stored]:
        """Yield every stored copy of the objects whose ids start with `id_prefix`."""
        return self.loose(id_prefix)

    def loose(self, id_prefix: str = "") -> Iterator[Stored]:
        """Like `scan`, but without the blobs that are in packs."""
        note_other_use("asks what a store holds")
        return self._parsed(self.backend.list(self.layout.key(id_prefix), self.layout.is_shard))

    def ids_by_shard(self) -> Iterator[tuple[str, list[str]]]:
        """Yield (id prefix, sorted file names) for each folder of objects, without sizes.

        The prefix followed by a file name gives an id and its extension.
        """
        note_other_use("asks what a store holds")
        for folder, names in self.backend.names(self.layout.is_shard):
            if objects := self.layout.object_names(folder, names):
                yield folder.replace("/", ""), sorted(objects)

    def seem_many(self) -> bool:
        """Whether the store seems to hold over 10,000 objects, judged by a 256th of the ids."""
        return any(islice(self.scan("00"), _MANY_OBJECTS // 256, None))

    def listing(self) -> Listing:
        """The files of every object in the store."""
        return grouped(self.scan(), Listing())

    def find_into(self, found: F, ids: Iterable[str], *, every: bool = False) -> F:
        """Like `find`, but add the files to `found`, which for many ids should be a `Listing`."""
        for batch in batched(self.well_formed(ids), _IDS_PER_SEARCH):
            found.update(self.find(batch, every=every))
        return found

    def find(
        self, ids: Iterable[str], *, every: bool = False, loose: bool = False, online: bool = False
    ) -> Files:
        """Return the stored files of `ids`, by id. Without `every`, it may stop at one per id.

        `loose` leaves out packed blobs, and `online` leaves out files in cold storage.
        """
        found: Files = {}
        find = self.backend.find_online if online else self.backend.find
        for batch in batched(self.well_formed(ids), _IDS_PER_SEARCH):
            stems = {self.layout.key(object_id): object_id for object_id in batch}
            grouped(_named(find(stems, every=every), stems), found)
        return found

    def well_formed(self, ids: Iterable[str]) -> Iterator[str]:
        length = self.layout.digest_length
        return in_id_order(
            object_id for object_id in ids if len(object_id) == length and is_hex(object_id)
        )

    def lacking(self, blobs: Collection[str], likely_loose: Collection[str] = ()) -> set[str]:
        """Return the ids in `blobs` that are not in the store.

        `likely_loose` has those that are probably not in packs. It only serves to save requests.
        """
        return set(blobs) - self.find(blobs).keys()

    def complete(self, found: Files) -> Files:
        """Return `found` without any large packed blob that has lost one of its chunks."""
        return found

    def sound(self, found: Files) -> Files:
        """Read every file in `found`, and return those that are readable and undamaged."""

        def read(index: int, chunks: Iterator[Chunk]) -> None:
            with suppress(ArchivedError, IntegrityError, MissingObjectError):
                deque(chunks, maxlen=0)
                passed.append(files[index])

        files, passed = [stored for group in found.values() for stored in group], list[Stored]()
        self.read_each(files, read, strict=True)
        return grouped(passed, {})

    def known_blobs(self, ids: Collection[str]) -> Files:
        """Return the files of those `ids` that are in packs. A plain store has none.

        Packed manifests are left out, so the caller need not read these to look for Refs.
        """
        return {}

    def unsearched(self) -> ArchivedError | None:
        """Return the error for a pack that is unreadable in cold storage, if there is one.

        A blob that seems to be missing may be in that pack.
        """
        return None

    def range(self, object_id: str, extension: str, start: int, length: int) -> Content | None:
        """Read a byte range of an object without checking its hash. None if it is absent."""
        return self.backend.read(self.layout.key(object_id, extension), length, start)

    def parts(self, stored: Stored) -> Parts:
        """Return a function that reads byte ranges of an object.

        The bytes are checked for damage only if the object is packed.
        """

        def read(start: int, length: int) -> tuple[int, bytes]:
            if content := self.range(stored.id, stored.extension, start, length):
                return start, content.data
            raise self._gone(stored)

        return read

    def _gone(self, stored: Stored) -> MissingObjectError:
        return MissingObjectError(f"Object {stored.id} has gone from {self.backend.location}.")

    def read_each(
        self, files: Sequence[Stored], use: Use, workers: int = 1, *, strict: bool = False
    ) -> None:
        """Call `use` with the verified bytes of each file, in any order and on any thread.

        With `strict`, also raise if a pack's table of contents is damaged but its data is readable.
        """

        def read(index: int) -> None:
            use(index, self.loose_chunks(files[index]))

        workers = max(workers, self.workers)
        map_by_size(read, range(len(files)), lambda index: files[index].size, workers)

    def in_reading_order(self, files: AnyFiles) -> Iterable[str]:
        """Return the ids of `files` in an order that suits `read_each`, a batch at a time."""
        return files

    def loose_chunks(self, stored: Stored) -> Iterator[Chunk]:
        return self._streamed(stored) if stored.size > SMALL_BYTES else self._small(stored)

    def _small(self, stored: Stored) -> Iterator[Chunk]:
        key, where = self.key(stored), self.backend.location
        content = self.backend.read(key, stored.size + 1)
        if content is None:
            raise MissingObjectError(f"{where}/{key} has gone.")
        if content.size > len(content.data):  # larger than a manifest or a listing said
            yield from self._streamed(stored._replace(size=content.size))
        elif self.layout.id_of(content.data) == stored.id:
            yield content.data
        else:
            raise corrupt(stored.id, where)

    def chunks(self, stored: Stored) -> Iterator[Chunk]:
        """Yield an object's bytes, then raise `IntegrityError` if they do not hash to its id."""
        return self._streamed(stored)

    def patched(self, stored: Stored, path: str, held: Stored) -> Iterator[Chunk] | None:
        """Yield the bytes of `stored`, taking the chunks that it shares with `held` from a file.

        `held` is another blob, such as an older version, and `path` is a local copy of it. Return
        None if the store cannot reuse chunks, as a plain store cannot.
        """
        return None

    def _streamed(self, stored: Stored) -> Iterator[Chunk]:
        stream = self.backend.stream(self.key(stored), stored.size)
        return verified(stream, stored.id, self.layout, self.backend.location)

    def write(self, stored: Stored, chunks: Iterable[Chunk]) -> None:
        """Write an object as its own file. `chunks` must raise if it does not hash to the id."""
        self.backend.write(self.key(stored), chunks, stored.size)

    def shares_a_file(self, stored: Stored) -> bool:
        """Whether `stored` is a small packed blob. Deleting one means rewriting its pack."""
        return False

    def delete(self, files: Iterable[Stored]) -> None:
        self.backend.delete([self.key(stored) for stored in files])

    def head(self, stored: Stored) -> str:
        """Hash a large blob's first bytes, which lets a put recognise an erased blob early."""
        return self.head_digest(self.parts(stored)(0, LARGE_BYTES)[1])

    def head_digest(self, start: bytes) -> str:
        return self.layout.id_of(start[:LARGE_BYTES])

    def settle(self) -> None:
        """Add newly written packs to the store's index. Called at the end of every write."""

    def tidy(self, pinned: Callable[[], Collection[str]]) -> Tidied:
        """Remove the unfinished uploads of killed writers.

        `pinned()` returns the ids that running writers use. Their uploads are left alone.
        """

        def abandoned(keys: Collection[str]) -> set[str]:
            # A writer pins before it starts an upload, so pins read after the uploads show all.
            live, parsed = pinned(), {key: self.layout.parse(key) for key in keys}
            return {key for key, found in parsed.items() if found and found[0] not in live}

        return self.backend.tidy(abandoned)

    def _parsed(self, entries: Iterable[KeyEntry]) -> Iterator[Stored]:
        parse = self.layout.parse
        for key, size, modified, _, _ in entries:
            if parsed := parse(key):
                yield Stored(parsed[0], sys.intern(parsed[1]), size, modified)


def _named(entries: Iterable[KeyEntry], ids: dict[str, str]) -> Iterator[Stored]:
    # Reusing the caller's id strings saves a hundred megabytes in a million objects.
    for key, size, modified, _, _ in entries:
        stem, dot, extension = key.partition(".")
        yield Stored(ids[stem], sys.intern(dot + extension), size, modified)
