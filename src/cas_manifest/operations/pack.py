"""Converting a plain store to a packed one, in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cas_manifest.errors import IntegrityError, MissingObjectError
from cas_manifest.graph.closure import built_in_blobs
from cas_manifest.graph.lookalikes import read_listed
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import Roots
from cas_manifest.operations.verify import rehash
from cas_manifest.store.collector import Collector, Survey
from cas_manifest.store.objects import Use
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Files, Stored
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import batched_by_size
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import Chunk
from cas_manifest.support.text import Report, TextTable, format_bytes

# Blobs are packed in rounds. A large round needs much free space, because its blobs are stored
# twice for a while. Many small rounds are slow, because each lists the whole store.
_FILES_PER_ROUND = 50_000
_LEAST_BYTES_PER_ROUND = 1024**3
_MOST_BYTES_PER_ROUND = 16 * 1024**3
_ROUNDS = 8


@public
@dataclass(frozen=True)
class PackReport(Report):
    """What `pack_store` moved into packs, or in a dry run would try to."""

    blobs: int
    bytes: int
    stored_bytes: int | None = None
    """The bytes that were written to packs. None in a dry run."""
    corrupt: frozenset[str] = frozenset()
    """Blobs that were left as they are, because they do not hash to their ids."""
    dry_run: bool = False
    notes: tuple[str, ...] = ()
    """Warnings that deleting the original files may free no space, as in a versioned bucket."""

    def table(self) -> TextTable:
        row = ("to pack" if self.dry_run else "packed", self.blobs, format_bytes(self.bytes))
        return ("", "blobs", "size"), [row, *((note, "", "") for note in self.notes)]


@public
def pack_store(
    fs: HashFS, *, dry_run: bool = False, progress: ProgressCallback | None = None
) -> PackReport:
    """Make a store packed, and move the blobs of the built-in classes into packs.

    A blob's own file is deleted only once its packed copy is flushed to disk and read back. This
    can be stopped at any point and run again.
    """
    store = as_store(fs)
    collector = Collector(store, "A store cannot be packed inside a write to it.")
    store.refresh()
    loose = _movable(store, progress)
    total = sum(files[0].size for files in loose.values())
    notes = store.objects.space_notes(dry_run=dry_run) if loose else ()
    if dry_run:
        return PackReport(len(loose), total, dry_run=True, notes=notes)
    store.make_packed()
    meter = Meter(progress, "Packing", total, "bytes")
    most = min(max(_LEAST_BYTES_PER_ROUND, total // _ROUNDS), _MOST_BYTES_PER_ROUND)
    moved: list[Stored] = []
    corrupt: set[str] = set()
    written = 0
    firsts = (files[0] for files in loose.values())
    for batch in batched_by_size(firsts, lambda stored: stored.size, _FILES_PER_ROUND, most):
        written += _write_packed(store, batch, meter, corrupt)
        moved += _delete_loose(store, collector, {stored.id: loose[stored.id] for stored in batch})
    size = sum(stored.size for stored in moved)
    return PackReport(len(moved), size, written, frozenset(corrupt), notes=notes)


def _named(store: Store) -> set[str]:
    """Return the ids that a tag, a rule or a running writer names. These must stay unpacked."""
    roots = Roots.read(Survey.begin(store))
    return {*roots.tags.values(), *roots.in_use, *(version.id for version in roots.versions)}


def _movable(store: Store, progress: ProgressCallback | None) -> Files:
    """Return {blob id: its unpacked files} for each blob that may be moved into a pack."""
    listing = store.objects.listing()
    meter = Meter(progress, "Reading", len(listing))
    reader = Reader(store, listing=listing.copy(), remember=True, meter=meter)
    nodes, _ = read_listed(reader, listing)
    loose = {
        blob: tuple(stored for stored in listing[blob] if not stored.packed)
        for blob in built_in_blobs(nodes, _named(store))
        if blob in nodes and nodes[blob].kind != "manifest"
    }
    erased = store.objects.absences.erased()  # gc removes any that an erase left behind.
    return {blob: files for blob, files in loose.items() if files and blob not in erased}


def _write_packed(store: Store, files: Sequence[Stored], meter: Meter, corrupt: set[str]) -> int:
    """Copy `files` into packs, and return the bytes written. Add damaged ids to `corrupt`."""

    def read(batch: Sequence[Stored], use: Use) -> None:
        def write(at: int, chunks: Iterator[Chunk]) -> None:
            try:
                use(at, chunks)
            except IntegrityError:
                corrupt.add(batch[at].id)
            except MissingObjectError:
                pass  # gc has deleted it meanwhile.
            meter.add(batch[at].size)

        store.objects.read_each([stored._replace(packed=False) for stored in batch], write)

    wanted = [stored._replace(packed=True) for stored in files]
    with store.transaction(sync=True) as tx:
        return tx.put_objects(wanted, read, origin=store, replace=True)


def _delete_loose(store: Store, collector: Collector, loose: Files) -> list[Stored]:
    """Delete the unpacked files of the blobs whose packed copy verifies. Return those blobs."""
    with collector.sweeping():  # Otherwise a gc could delete the packed form after the check.
        packed = [files[0] for files in store.objects.known_blobs(loose).values()]
        errors = rehash(store, packed, tolerated=(IntegrityError, MissingObjectError))
        sound = [stored for stored in packed if stored not in errors]
        collector.exclude_writers([stored.id for stored in sound])
        named = _named(store)
        moved = [stored for stored in sound if stored.id not in named]
        collector.delete(file for stored in moved for file in loose[stored.id])
    return moved
