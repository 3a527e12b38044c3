"""Turning the store reads logged during a run (its journal) into inputs and dependencies."""

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from cas_manifest.errors import CasError
from cas_manifest.files.intake.fingerprints import full_location, is_in_bucket
from cas_manifest.graph.names import resolve
from cas_manifest.provenance.draft import DraftInput, RunDraft, free_name
from cas_manifest.provenance.manifests import Reference, Run, StoreRead, StoreReads
from cas_manifest.queries.dependencies import NOT_THERE, Dependency, Kind, Workspace
from cas_manifest.queries.stored_names import NO_SUCH_PATH, content_at, read_value, store_at, url_of
from cas_manifest.ref import Ref
from cas_manifest.store.journal import Journal, Read, covers
from cas_manifest.store.lease import Lease
from cas_manifest.store.opening import find_place
from cas_manifest.store.store import Store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.waiting import log


def inputs_read(
    fs: HashFS, lease: Lease, draft: RunDraft, journal: Journal, checkpoints: Collection[str]
) -> tuple[dict[str, DraftInput], StoreReads | None]:
    """Return the undeclared inputs that the run read from stores, and a record of all its reads.

    Call it in the transaction that stores the Run. It sets `draft.cache` to None if a later call
    could not check these reads.
    """
    store, declared, inputs = lease.store, dict(draft.inputs), dict[str, DraftInput]()
    values = {ref.hash_str for ref in draft.values.values()}
    entries = list(draft.store_reads.reads) if draft.store_reads else []
    for read, part in _distinct(journal.reads()):
        is_here = read.identity == store.identity
        if is_here and (read.id in checkpoints or (read.id in values and not read.tag)):
            continue
        name = f"{read.name}:{part}" if part else read.name
        content = _content(store, read, part)
        # Where no fingerprint can be taken, the id is all that tells what was read.
        known_as = name if content or not read.id else f"{read.id}:{part}".removesuffix(":")
        url = url_of(known_as, None if is_here else read.location)
        entry = StoreRead(location=url, fingerprint=content, tag=read.tag, certain=read.is_certain)
        entries.append(entry)
        if not read.is_certain or not read.id or content == NO_SUCH_PATH:
            continue
        if is_here and _is_declared(store, declared.values(), read, part):
            continue
        entry.input = free_name(name, ChainMap(inputs, declared))
        if is_here and content and _is_kept(lease, read.id):
            inputs[entry.input] = DraftInput(Ref(read.id), read.tag, part)
        else:  # The data is not in this store, so record only its location and hash.
            if is_here:
                log.warning("%s read %s, which is no longer in the store.", draft.step, name)
            reference = Reference(location=url, kind="store", fingerprint=content)
            inputs[entry.input] = DraftInput(Ref(reference.self_dump(fs)), reference=reference)
    if draft.cache and not draft.reused and (obstacle := _obstacle(journal, entries)):
        log.warning("%s will run again next time: %s.", draft.step, obstacle)
        draft.cache = None
    other_use = journal.other_use.get("child") if draft.observed else None
    if journal.is_whole and not (entries or other_use):
        return inputs, None
    return inputs, StoreReads(
        reads=entries, default=_default(store), whole=journal.is_whole, other_use=other_use
    )


def _distinct(reads: Mapping[Read, Collection[str]]) -> Iterator[tuple[Read, str]]:
    """Yield (read, path inside the artifact) for each thing that was read.

    A read that may have come from code outside the run is left out if another read, which certainly
    came from the run, covers the same data.
    """
    for read in sorted(reads, key=lambda read: (read.name, read.location)):
        known = () if read.is_certain else reads.get(read._replace(is_certain=True), ())
        for part in sorted(reads[read]):
            if not any(covers(folder, part) for folder in known):
                yield read, part


def _content(store: Store, read: Read, part: str) -> str | None:
    if read.identity != store.identity and not read.is_found_by_location:
        return None
    if read.id is None:
        return NOT_THERE
    with suppress(CasError, OSError):
        source = store if read.identity == store.identity else store_at(read.location)
        return content_at(source, read.id, part)
    return None


def was_read(store: Store, journal: Journal, used: DraftInput) -> bool:
    """Whether `journal` shows that the run read the input `used`, as by calling `casm path`."""
    reads = _distinct(journal.reads())
    return any(_is_declared(store, [used], read, part) for read, part in reads)


def _is_declared(store: Store, inputs: Iterable[DraftInput], read: Read, part: str) -> bool:
    for used in inputs:
        if covers(used.part or "", part) and not used.reference:
            if used.ref.hash_str == read.id:
                return True
            with suppress(CasError):
                if not read.tag and read.id == read_value(store, used.ref.hash_str)[0]:
                    return True
    return False


def _is_kept(lease: Lease, object_id: str) -> bool:
    # gc deletes an object before what it refers to, so one that is present is whole.
    with lease.transaction() as tx:
        return not tx.missing([object_id])


def _obstacle(journal: Journal, entries: list[StoreRead]) -> str | None:
    if not journal.is_whole:
        return "what its processes read from a store is not known"
    if how := journal.other_use.get("child"):
        return f"it {how}"
    if lost := [entry.location for entry in entries if entry.fingerprint is None]:
        return f"{lost[0]} cannot be compared"
    return None


def _default(store: Store) -> str | None:
    """Return the location of the default store. None if there is none, or if it is `store`."""
    try:
        text = find_place(None).location
    except CasError:
        return None
    location = (
        full_location(text) if is_in_bucket(text) else os.path.realpath(os.path.expanduser(text))
    )
    return None if location == full_location(store.location) else location


def changed_read(store: Store, run: Run) -> Dependency | None:
    """Return the first of the Run's store reads that would give other data now, or None."""
    if not run.store_reads:
        return None
    if run.store_reads.default != _default(store):
        return Dependency(Kind.OTHER, "the default store")
    for read in run.store_reads.reads:
        dependency = Dependency(Kind.LOCATION, read.location)
        if dependency.compare([read.fingerprint or ""], Workspace(store, "/", "/").fingerprint):
            return dependency
    return None


def latest_equal(store: Store, ref: Ref, tag: str | None, part: str) -> str:
    """Return the tag's current target if its content equals that of `ref`, or else `ref`'s id."""
    with suppress(CasError):
        now = resolve(store, tag).id if tag else ref.hash_str
        if content_at(store, now, part) == content_at(store, ref.hash_str, part):
            return now
    return ref.hash_str
