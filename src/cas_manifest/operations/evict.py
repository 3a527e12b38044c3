"""Deleting an artifact's blobs from one store, after checking that another store has them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field

from cas_manifest.errors import IntegrityError, InvalidInputError, MissingObjectError
from cas_manifest.graph.closure import breadth_first, find_closure
from cas_manifest.graph.names import Names, Resolved, resolve_all
from cas_manifest.graph.ownership import also_manifests, own_bytes
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import DEFAULT_GRACE, retained_by
from cas_manifest.operations.copy import require_same_ids
from cas_manifest.operations.tag import Tags
from cas_manifest.operations.verify import rehash
from cas_manifest.store.absences import EVICTED, Absence
from cas_manifest.store.collector import Collector
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.tags.files import KEEPER, own_events, read_tags
from cas_manifest.store.tags.history import histories
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable, counted, format_bytes, some_of

_DIGITS = 16
IN_USE = "(work in progress)"
MANIFESTS = "(being manifests too)"


@public
@dataclass(frozen=True)
class EvictReport(Report):
    """What `evict` removed from the store, or in a dry run would remove."""

    evicted: frozenset[str]
    bytes: int
    freed: int
    """The stored bytes that were freed. In a packed store, chunks that others share stay."""
    keepers: tuple[str, ...]
    """The tags set in the other store to protect its copy from gc."""
    spared: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The blobs that were not evicted, by the tag or retention rule that still needs them."""
    dry_run: bool = False
    notes: tuple[str, ...] = ()
    """Why deleting may free no space, as in a versioned bucket."""

    def table(self) -> TextTable:
        verb = "to evict" if self.dry_run else "evicted"
        return ("", "blobs", "size"), [
            (verb, len(self.evicted), format_bytes(self.bytes)),
            *((f"spared for {name}", len(ids), "") for name, ids in self.spared.items()),
            *((note, "", "") for note in self.notes),
        ]


@public
def evict(
    fs: HashFS,
    *names: Names,
    kept_in: HashFS,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
) -> EvictReport:
    """Delete the named artifacts' blobs from `fs`, after verifying their copy in `kept_in`.

    A new tag in `kept_in` protects that copy from gc. Manifests and tags stay in `fs`, and copying
    back restores the blobs. A blob stays if a retention rule keeps it, or if another artifact that
    a tag reaches holds it too.
    """
    store, there = as_store(fs), as_store(kept_in)
    require_same_ids(store, there)
    if store.identity == there.identity:
        raise InvalidInputError(f"{store.location} cannot keep what it evicts. Name another store.")
    if not (named := resolve_all(store, names)):
        raise InvalidInputError("Name at least one artifact to evict.")
    refusal = "Nothing can be evicted inside a write to the same store."
    collector = Collector(store, refusal, progress)
    store.refresh()
    there.refresh()
    wholes = {(part.within or part).id for part in named}
    needs = Needs(store, wholes, progress)
    if not (blobs := own_bytes(needs.reader, named).blobs):
        raise InvalidInputError(
            "Nothing was evicted: that has no bytes of its own. Name the artifacts that it refers "
            "to, which `casm lineage` shows."
        )
    files = store.objects.find(blobs)
    spared = needs.on(files.keys())
    if manifests := also_manifests(store, files):
        spared[MANIFESTS] = frozenset(manifests)
    ids = set(files).difference(*spared.values())
    recorded = store.objects.absences.read(among=blobs.keys())
    is_kept_there = bool(ids) or any(
        absence.reason == EVICTED and absence.kept_in == there.location
        for blob, absence in recorded.items()
        if blob in blobs
    )
    keepers = {KEEPER + whole[:_DIGITS]: whole for whole in sorted(wholes) if is_kept_there}
    # The other store needs the manifests too: they keep the blobs from gc, and lead a copy to them.
    between = own_bytes(needs.reader, map(Resolved, keepers.values())).manifests
    _require_copies(there, {*ids, *between, *keepers.values()})
    if dry_run or not is_kept_there:
        inventory = store.inventory(ids)
        freed = inventory.freed(inventory.listing.keys() & ids)
    else:
        # Set these before this store's tags are read again. If two stores evict to each other at
        # once, one of them then sees the other's tag, and keeps its copy.
        for name, whole in keepers.items():
            Tags(there)[name] = whole
        _check_copies(there, ids | between, progress)
        eviction = Absence.now(EVICTED, there.location, some_of(list(keepers)))
        absences = store.objects.absences

        def approve(in_use: Set[str]) -> Set[str]:
            spared.update(needs.on(ids, in_use))
            going = ids.difference(*spared.values())
            absences.add_before_removal(dict.fromkeys(going, eviction))
            return going

        with collector.sweeping():
            removed = collector.remove(ids, approve)
            if removed.staying:
                spared[IN_USE] = spared.get(IN_USE, frozenset()) | removed.staying
                absences.end(removed.staying)
            ids, freed = set(removed.ids - removed.staying), removed.freed
            # A concurrent writer may have just removed an eviction record, so add it again.
            absences.add(dict.fromkeys(ids - absences.read().keys(), eviction))
    size = sum(files[blob][0].size for blob in ids)
    notes = store.objects.space_notes(dry_run=dry_run) if ids else ()
    return EvictReport(frozenset(ids), size, freed, tuple(keepers), spared, dry_run, notes=notes)


def _require_copies(there: Store, ids: Set[str]) -> list[Stored]:
    """Return one file for each of `ids` in the store `there`. Raise if any is absent or erased."""
    found = there.objects.find(ids)
    sound = found.keys() - there.objects.absences.erased().keys()
    if lacking := ids - sound:
        raise MissingObjectError(
            f"Nothing was evicted: {there.location} lacks {counted(len(lacking), 'object')} of it, "
            f"such as {min(lacking)}. Copy it there first, with `casm copy NAME --to LOCATION`."
        )
    return [files[0] for files in found.values()]


def _check_copies(there: Store, ids: Set[str], progress: ProgressCallback | None) -> None:
    """Raise unless the store `there` has all of `ids`, and each passes its hash check."""
    files = _require_copies(there, ids)
    meter = Meter(progress, "Hashing the copy", sum(stored.size for stored in files), "bytes")
    try:
        rehash(there, files, meter)
    except (IntegrityError, MissingObjectError) as error:
        raise type(error)(f"Nothing was evicted. {error}") from error


class Needs:
    """Finds the blobs that evict must keep because other artifacts use them.

    `evicted` holds the ids of the artifacts that are being evicted.
    """

    def __init__(self, store: Store, evicted: Set[str], progress: ProgressCallback | None) -> None:
        self._store = store
        self._evicted = evicted
        meter = Meter(progress, "Reading")
        self.reader = Reader(store, keep_manifests=True, remember=True, meter=meter)

    def on(self, blobs: Set[str], in_use: Collection[str] = ()) -> dict[str, frozenset[str]]:
        """Return {tag or rule: the `blobs` it needs}. Running writers have the key `IN_USE`."""
        tags, earlier = self._tag_values()
        present = self._store.objects.find({*in_use, *earlier.values()}).keys()
        roots = {name: {value} for name, value in tags.items()}
        roots |= {name: {value} & present for name, value in earlier.items()}
        roots[IN_USE] = present & set(in_use)
        held, onward = self._routes(set().union(*roots.values()), blobs)
        found = {}
        for name, ids in roots.items():
            # Work in progress, and a tag that keeps a last copy, need even the evicted artifacts.
            is_strict = name == IN_USE or (name in tags and name.startswith(KEEPER))
            owners = map(Resolved, ids if is_strict else ids - self._evicted)
            needed = own_bytes(self.reader, owners).blobs.keys() & blobs
            for reached in breadth_first(ids, lambda parent: onward.get(parent, ())):
                needed.update(held.get(reached, ()))
            found[name] = frozenset(needed)
        found[IN_USE] |= blobs & set(in_use)
        return {name: ids for name, ids in (found | self._by_rule(blobs)).items() if ids}

    def _by_rule(self, blobs: Set[str]) -> dict[str, frozenset[str]]:
        """Return the `blobs` that each rule keeps. Unlike a tag, it keeps all that it reaches."""
        roots = defaultdict(list)
        for version in retained_by(self._store):
            roots[f"the rule {version.rule}"].append(Resolved(version.id))
        found = {}
        for rule, versions in roots.items():
            closure = find_closure(self.reader, versions)
            closure.require_readable(allow_missing=True)
            found[rule] = frozenset(closure.nodes.keys() & blobs)
        return found

    def _tag_values(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return ({tag: id}, {`tag~N`: id} for old values still in gc's default grace period)."""
        tags = read_tags(self._store)
        earlier, cutoff = {}, self._store.objects.now() - DEFAULT_GRACE.total_seconds()
        for name, history in histories(self._store, lambda _: True).items():
            newest_first = own_events(reversed(history))
            ends = [(old.id, new.time) for new, old in itertools.pairwise(newest_first) if old.id]
            for back, (value, ended) in enumerate(ends, 1):
                if ended.timestamp() > cutoff:
                    earlier[f"{name}~{back}"] = value
        return tags, earlier

    def _routes(
        self, roots: Set[str], blobs: Set[str]
    ) -> tuple[dict[str, set[str]], dict[str, list[str]]]:
        """Find the paths from `roots` to `blobs`, ignoring the evicted artifacts' own data.

        Return ({id: the `blobs` that it holds directly}, {id: its children that lead to `blobs`}).
        """
        held: dict[str, set[str]] = {}
        referrers: defaultdict[str, list[str]] = defaultdict(list)
        seen, level = set(roots), set(roots)
        while level:
            nodes, level = self.reader.read(level), set()
            for object_id, node in nodes.items():
                if node.kind == "unreadable":
                    raise self.reader.error(object_id)
                refs: Iterable[str] = node.refs
                if object_id in self._evicted:
                    refs = self._refs_beyond_own_bytes(object_id)
                elif own := {object_id, *node.blobs} & blobs:
                    held[object_id] = own
                for ref in refs:
                    referrers[ref].append(object_id)
                    level.add(ref)
            level -= seen
            seen |= level
        onward: defaultdict[str, list[str]] = defaultdict(list)
        for child in breadth_first(held, lambda child: referrers.get(child, ())):
            for parent in referrers.get(child, ()):
                onward[parent].append(child)
        return held, onward

    def _refs_beyond_own_bytes(self, artifact: str) -> set[str]:
        own = own_bytes(self.reader, [Resolved(artifact)])
        refs = {ref for node in self.reader.read(own.manifests).values() for ref in node.refs}
        return refs - own.manifests - own.blobs.keys()
