"""Erasing an artifact's own bytes for good, while every manifest stays."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from cas_manifest.errors import IntegrityError, InvalidInputError, MissingObjectError
from cas_manifest.format.shapes import Shape
from cas_manifest.graph.index import Index, open_index
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.ownership import holders, own_bytes
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.walker import tags_by_id
from cas_manifest.operations.removing.erasure import remove_erased
from cas_manifest.stores.absences import ERASED, Absence
from cas_manifest.stores.base import Store
from cas_manifest.stores.objects import HEAD_BYTES, Files, Stored
from cas_manifest.stores.opening import as_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.reports import Report, Table
from cas_manifest.support.text import counted, format_bytes, some_of

_LONGEST_REASON = 1000


@dataclass(frozen=True)
class EraseReport(Report):
    """What `erase` removed, or in a dry run would. An artifact is named by its tags, or its id."""

    erased: frozenset[str]
    bytes: int
    holders: tuple[str, ...] = ()
    """The other artifacts that hold the same bytes, and lose them too."""
    derived: tuple[str, ...] = ()
    """What was made from them. It keeps its own bytes."""
    shared: Mapping[str, int] = field(default_factory=dict)
    """The artifacts that need some of the same chunks, with the bytes that stay for each."""
    remaining: frozenset[str] = frozenset()
    """Blobs that still lie in a pack which is in use or damaged."""
    notes: tuple[str, ...] = ()
    """What else an erase cannot remove."""
    dry_run: bool = False

    def table(self) -> Table:
        what = f"{counted(len(self.erased), 'blob')}, {format_bytes(self.bytes)}"
        return ("", ""), [
            ("to erase" if self.dry_run else "erased", what),
            *(("also held by", name) for name in self.holders),
            *(("made from it", name) for name in self.derived),
            *(("stays for", f"{name}: {format_bytes(size)}") for name, size in self.shared.items()),
            *(("still in a pack", each) for each in sorted(self.remaining)),
            *(("note", note) for note in self.notes),
        ]


def erase(
    fs: HashFS,
    *names: Names | Iterable[Resolved],
    reason: str,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
) -> EraseReport:
    """Remove the own bytes of artifacts, or of their parts, from every artifact that holds them.

    It never follows a Run into its inputs. The store records who erased them, when, and the
    `reason`, and refuses them from then on. Run it again if it was stopped.
    """
    store = as_store(fs)
    if not isinstance(reason, str) or not 0 < len(reason.strip()) <= _LONGEST_REASON:
        raise InvalidInputError(f"Give the reason as text of up to {_LONGEST_REASON:,} characters.")
    store.refresh()
    named = resolve_all(store, names)
    own = own_bytes(Reader(store, keep_manifests=True, meter=Meter(progress, "Reading")), named)
    blobs = set(store.objects.well_formed(own.blobs)) - {store.layout.new_hash(b"").hexdigest()}
    tags, notes = tags_by_id(store), list[str]()
    with open_index(store, tags, progress) as index:
        if manifests := {each for each in blobs if _is_manifest(index, each, tags)}:
            notes.append(f"These files are also manifests, and stay: {some_of(sorted(manifests))}.")
        if not (blobs := blobs - manifests):
            raise InvalidInputError(
                "Nothing was erased: that has no bytes of its own. Name the files, folders or "
                "outputs that hold them. `casm lineage` shows those."
            )
        files = store.objects.find(blobs)
        naming = _Naming(index, tags)
        within = {each.within.id for each in named if each.within}
        holding, derived = naming.relatives(blobs, own.manifests | within)
        if own.beyond:
            notes.append(
                f"It refers to other artifacts, which stay: {some_of(naming.of(own.beyond))}."
            )
        notes += _elsewhere(store, blobs)
        if dry_run:
            stock, remaining = store.stock(blobs), frozenset[str]()
            stock.plan(blobs, float("inf"), frozenset())
        else:
            removed = remove_erased(
                store, _records(store, blobs, files, reason), progress, record=True
            )
            stock, remaining = removed.stock, frozenset(removed.staying)
            notes += _clear_cache(store, {*blobs, *holders(index, blobs)})
        shared: dict[str, int] = {}
        for blob, size in stock.sharing(blobs).items():
            for name in naming.relatives([blob], ())[0] or [blob]:
                shared[name] = shared.get(name, 0) + size
    size = sum(files[each][0].size for each in files)
    report = EraseReport(frozenset(blobs), size, holding, derived, shared, remaining)
    return replace(report, notes=(*stock.notes, *notes), dry_run=dry_run)


def _is_manifest(index: Index, object_id: str, tags: Collection[str]) -> bool:
    return index.node(object_id).kind == "manifest" and not index.is_opaque(object_id, tags)


def _records(store: Store, blobs: Collection[str], files: Files, reason: str) -> dict[str, Absence]:
    def record(stored: Stored) -> Absence:
        try:
            return erasure._replace(head=store.objects.head(stored))
        except (IntegrityError, MissingObjectError):
            return erasure

    erasure = Absence.now(ERASED, note=reason.strip())
    large = [found[0] for found in files.values() if found[0].size > HEAD_BYTES]
    records = map_parallel(record, large, store.objects.workers)
    return dict.fromkeys(blobs, erasure) | {
        it.id: at for it, at in zip(large, records, strict=True)
    }


class _Naming:
    def __init__(self, index: Index, tags: Mapping[str, list[str]]) -> None:
        self._index = index
        self._tags = tags

    def of(self, ids: Collection[str]) -> list[str]:
        """Tags first."""
        tagged = sorted(name for each in ids for name in self._tags.get(each, ()))
        return tagged + sorted(each for each in ids if each not in self._tags)

    def relatives(
        self, blobs: Collection[str], named: Collection[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The artifacts besides `named` that hold `blobs`, and those that were made from them."""
        index, tags = self._index, self._tags
        holding = holders(index, blobs)
        wholes = [it for it in holding if it not in named and (it in tags or not holding[it])]
        derived = [
            each
            for each in index.ancestors(blobs).keys() - holding.keys() - set(blobs)
            if not (shape := Shape(index.node(each).type or "")).is_run
            and (each in tags or shape.is_output or not shape.is_built_in)
        ]
        return tuple(self.of(wholes)), tuple(self.of(derived))


def _elsewhere(store: Store, blobs: Collection[str]) -> Iterator[str]:
    yield "Manifests stay, with the names, sizes and hashes of files and the names of columns."
    absences = store.objects.absences.read()
    places = {absences[each].kept_in for each in blobs if each in absences} - {""}
    known = f", such as {some_of(sorted(places))}," if places else ""
    yield f"Other stores{known} and other users' caches and files keep their copies."
    if (versioned := store.objects.keeps_old_versions()) is not False:
        has = "has versioning" if versioned else "may have versioning (this could not be read)"
        yield f"The bucket {has}: old versions hold the bytes until a lifecycle rule expires them."


def _clear_cache(store: Store, ids: set[str]) -> Iterator[str]:
    cache = store.own_cache()
    if staying := cache and cache.forget(ids):
        yield f"These copies on this machine could not be removed: {some_of(staying)}."
