"""Removing objects while others go on writing. A pin is a writer's list of ids to keep.

Every removal takes the same steps, and a step out of order can lose data:

1. Become the store's only collector, and read its format again.
2. Set aside the pins that have expired, and only then list the store.
3. Copy the chunks that are still needed out of the packs that are to go.
4. Exclude writers from all that is to go.
5. Read the pins and then the tags again, and spare what they have come to need.
6. Delete in batches, checking before each batch that writers are still excluded.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from cas_manifest.backends.base import Tidied
from cas_manifest.errors import (
    FormatError,
    IntegrityError,
    InvalidInputError,
    LimitError,
    MissingObjectError,
    StoreError,
    UnreachableError,
    UnsafeCollectionError,
)
from cas_manifest.store.absences import Absence
from cas_manifest.store.base import BaseStore
from cas_manifest.store.guards.guard import Holder, Sweep
from cas_manifest.store.guards.pins import PinReader
from cas_manifest.store.inventory import Inventory, Weights
from cas_manifest.store.notes import drop_notes
from cas_manifest.store.operation import current_operation
from cas_manifest.store.segments import drop_segments
from cas_manifest.store.stored import AnyFiles, Listing, Stored
from cas_manifest.store.summary import drop_summary
from cas_manifest.store.tags.files import TagFile, tag_key, twin_key
from cas_manifest.store.tags.history import pin_name, set_aside
from cas_manifest.support.disk import NO_ROOM
from cas_manifest.support.ids import IdSet
from cas_manifest.support.parallel import batched, map_parallel
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.waiting import wait_until

_IDS_PER_DELETE = 4000
_LONGEST_PAUSE = 1.0


@dataclass
class Survey:
    """A read-only view of a store's contents, and of the ids that writers protect from gc."""

    store: BaseStore
    pins: PinReader
    cutoff: float
    """The time at which gc's grace period starts. Anything used since then is kept."""
    now: float

    @classmethod
    def begin(cls, store: BaseStore, grace: timedelta = timedelta(0)) -> "Survey":
        """Start a survey, and decide which pins (writers' lists of ids to keep) have expired.

        Call this before listing the store. The listing then includes every object that the writers
        of the expired pins stored.
        """
        now, pins = store.objects.now(), PinReader(store.objects)
        # With no grace period, a clock that counts whole seconds must not make anything look new.
        cutoff = now - grace.total_seconds() if grace else math.inf
        pins.expire(now, cutoff)
        return cls(store, pins, cutoff, now)

    @cached_property
    def inventory(self) -> Inventory:
        """A listing of the whole store, made on first use."""
        return self.store.inventory()

    def read_protected_ids(self) -> tuple[Set[str], Set[str]]:
        """Read which ids writers have protected from gc, and return two sets.

        The first has the ids of writes still running. The second also has those of writes that
        ended within gc's grace period.
        """
        used = self.pins.read()
        return self.pins.in_use, used

    def recent(self, files: AnyFiles) -> IdSet:
        """The ids among `files` that were written within the grace period."""
        return IdSet(oid for oid in files for file in files[oid] if file.modified > self.cutoff)

    def weigh(self, keepers: Mapping[str, int]) -> Weights:
        """Return the stored bytes, grouped by the tags or other gc roots that keep them.

        `keepers` maps each id to a bit mask of its roots. Call `read_protected_ids` first.
        """
        return self.inventory.weigh(keepers, self.pins.relied_on)

    def plan(self, garbage: Collection[str]) -> None:
        """Plan how to free the space of the ids in `garbage`. Call `read_protected_ids` first."""
        self.inventory.plan(garbage, self.cutoff, self.pins.relied_on)


class Removed(NamedTuple):
    """Which blobs `Collector.remove` removed, and how many bytes that freed."""

    ids: Set[str]
    """The blobs that were approved for removal."""
    staying: Set[str]
    """Those of `ids` that remain, at least in part, in a pack that is in use or damaged."""
    freed: int
    inventory: Inventory


class Collector:
    """Does all deleting from a store. Call its methods, except `erase`, in `with sweeping()`.

    Creating one inside a write to the same store would deadlock, so that raises an error whose
    message is `refusal`.
    """

    _sweep: Sweep

    def __init__(
        self, store: BaseStore, refusal: str, progress: ProgressCallback | None = None
    ) -> None:
        refuse_inside_a_write(store, refusal)
        self._store = store
        self._progress = progress
        self._deleted_tags: set[TagFile] = set()

    @contextmanager
    def sweeping(self) -> Iterator["Collector"]:
        """Take the store's gc lock for the block, so that no other gc or removal can run."""
        with self._store.guard.sweep() as self._sweep:
            self._store.refresh()  # A `casm pack` that just released the lock may have moved blobs.
            yield self

    def exclude_writers(self, ids: Collection[str]) -> None:
        """Block new writes that need `ids`. Writes already running may still be using them."""
        self._sweep.exclude_writers(ids, Listing())

    def confirm(self) -> None:
        """Raise if we have lost the gc lock, as after a mistaken `casm unlock`."""
        self._sweep.confirm()

    def delete(self, files: Iterable[Stored]) -> None:
        self.confirm()
        self._store.objects.delete(files)

    def remove(
        self,
        ids: Set[str],
        approve: Callable[[Set[str]], Set[str]] | None = None,
        *,
        erasures: Mapping[str, Absence] | None = None,
    ) -> Removed:
        """Delete the blobs `ids`, even if a manifest refers to them, and return what was removed.

        `approve` can narrow the choice: it gets the ids that running writers use, and returns the
        blobs to delete. Pass `erasures` when erasing. Each blob's list of chunks is then deleted
        last, so that a retry can still find the chunks.
        """
        survey = Survey.begin(self._store)
        inventory = self._store.inventory(ids)
        if erasures:
            inventory.include_leftovers([blob for blob in ids if erasures[blob].head])
        packs = inventory.prepare(self._store.flush, self._progress)
        self._sweep.exclude_writers([*ids, *packs], inventory.listing)
        in_use, _ = survey.read_protected_ids()
        dead = approve(in_use) if approve else ids
        inventory.settle(dead, survey.pins.relied_on)
        files = self._store.objects.find(dead, every=True)
        if erasures:
            inventory.finish(self.confirm)
            staying: Set[str] = set[str]().union(*inventory.traces(dead).values())
        else:
            staying = inventory.staying(dead)
        doomed = (file for group in files.values() for file in group)
        self.delete(file for file in doomed if not (file.packed and file.id in staying))
        if not erasures:
            inventory.finish(self.confirm)
        return Removed(dead, staying, inventory.freed(inventory.listing.keys() & dead), inventory)

    def erase(self, erasures: Mapping[str, Absence], *, is_new: bool = False) -> Removed:
        """Delete the bytes of erased blobs. If `is_new`, first record them as erased."""
        store, ids = self._store, erasures.keys()
        with self.sweeping():
            absences = store.objects.absences
            if is_new:
                store.allow_erasures()
                absences.add_before_removal(erasures)  # From now on, writers refuse these blobs.
                clear_cache(store, ids)  # What follows is slow, and may fail or be killed.
            removed = self.remove(ids, lambda _: ids & absences.erased().keys(), erasures=erasures)
            # Whoever undid an erasure meanwhile may have relied on the bytes that have now gone.
            absences.add({blob: erasures[blob] for blob in removed.ids - absences.read().keys()})
            self._clear_leftovers()
            drop_segments(store)  # A run that could not delete them has left its output there.
            drop_summary(store)
        store.flush()
        return removed

    # gc calls the next five methods, in this order.

    def survey(self, grace: timedelta) -> Survey:
        """Return a new `Survey`, and delete expired pins (markers that protect objects from gc)."""
        survey = Survey.begin(self._store, grace)
        survey.pins.drop_expired()
        return survey

    def prepare(
        self, survey: Survey, ids: Collection[str], tag_files: Iterable[TagFile]
    ) -> set[str] | None:
        """Get ready to delete `ids`: save the chunks that are still needed, then block writers.

        Writers are also kept from the packs to be deleted, and from the files of deleted tags.
        Return the ids written since the survey's listing, or None if there is nothing to delete.
        """
        store, inventory = self._store, survey.inventory
        doomed = IdSet(ids)
        doomed.update(inventory.prepare(store.flush, self._progress))
        # The files of deleted tags slow down every listing, but their histories must outlive them.
        if deleted := list({file for file in tag_files if file.id is None}):
            with _unless_full():
                workers = store.objects.workers
                map_parallel(lambda tag: set_aside(store, tag.name, tag.events), deleted, workers)
                store.flush()
                self._deleted_tags = set(deleted)
        doomed.update(pin_name(file.name) for file in self._deleted_tags)
        written = self._sweep.exclude_writers(doomed, inventory.listing)
        return written if doomed else None

    def free(
        self, survey: Survey, garbage: Collection[str], layers: Iterable[Iterable[str]]
    ) -> None:
        """Delete `garbage` in the order of `layers`, and then the packs that held it."""
        inventory, meter = survey.inventory, Meter(self._progress, "Deleting", len(garbage))
        with stopping_gc():
            inventory.settle(garbage, survey.pins.relied_on)
        for layer in layers:
            for batch in batched(layer, _IDS_PER_DELETE):
                self.delete(file for object_id in batch for file in inventory.listing[object_id])
                meter.add(len(batch))
        inventory.finish(self.confirm)

    def drop_notes(self, subjects: Set[str]) -> None:
        """Delete the notes of those `subjects` that are gone. Exclude writers from them first."""
        # A lone put to a bucket makes no pin, so only another look shows that its object is back.
        if subjects and (gone := subjects - self._store.objects.find(subjects).keys()):
            self.confirm()
            with _unless_full():
                drop_notes(self._store, gone)

    def tidy(self, survey: Survey, tag_files: Iterable[TagFile]) -> Tidied:
        """Clean up after gc: delete the files of deleted tags and the leftovers of killed writes.

        This also merges the pins of finished writers. Read `tag_files` only after blocking writers
        and calling `read_protected_ids`.
        """
        pins = survey.pins
        if self._deleted_tags:
            self.confirm()
            unchanged = () if pins.any_tag else self._deleted_tags.intersection(tag_files)
            names = (tag.name for tag in unchanged if pin_name(tag.name) not in pins.relied_on)
            keys = list(map(tag_key, names))
            self._store.backend.delete([*keys, *map(twin_key, keys)])
        with _unless_full():
            pins.fold()
        drop_segments(self._store, survey.now, survey.cutoff)
        return self._clear_leftovers()

    def _clear_leftovers(self) -> Tidied:
        objects = self._store.objects
        return objects.tidy(lambda: PinReader(objects).read(only_open=True))


def clear_cache(store: BaseStore, blobs: Set[str]) -> list[str]:
    """Remove this machine's copies of `blobs`. Returns the paths that could not be removed."""
    cache = store.own_cache() if blobs else None
    return cache.forget(blobs) if cache else []


def running_collector(store: BaseStore) -> Holder | None:
    """Return the process that holds the store's gc lock, if any. In a bucket it may have died."""
    return store.guard.holder()


def refuse_inside_a_write(store: BaseStore, refusal: str) -> None:
    """Raise if the caller is writing to `store`, where waiting for the gc lock would deadlock."""
    if current_operation(store.guard):
        raise InvalidInputError(refusal)


def outwait_collector(store: BaseStore, advice: str) -> None:
    """Wait until the process that now holds the gc lock, if any, has released it."""
    guard = store.guard
    if holder := guard.holder():
        if_dead = "" if guard.frees_itself else " If that gc is dead, run `casm unlock`."
        reason = f"gc to finish in {store.location}. It is run by {holder}.{if_dead} {advice}"
        wait_until(lambda: guard.holder() != holder, lambda: reason, guard.timeout, _LONGEST_PAUSE)


def release_sweep(store: BaseStore, holder: Holder, confirm_dead: Callable[[], None]) -> bool:
    """Release the gc lock of a dead `holder`. Return False if it no longer holds the lock.

    A bucket cannot tell whether the holder is dead, so there `confirm_dead` is called first. It
    should raise to keep the lock.
    """
    if not store.guard.frees_itself:
        confirm_dead()
    return store.guard.unlock(holder)


@contextmanager
def stopping_gc() -> Iterator[None]:
    """Turn an error about the store's content into one that says that gc deleted nothing."""
    try:
        yield
    except UnreachableError:
        raise
    except MissingObjectError as error:
        raise UnsafeCollectionError(
            f"gc deleted nothing. {error} Restore it, or allow missing objects."
        ) from error
    except (FormatError, IntegrityError, LimitError, StoreError) as error:
        raise UnsafeCollectionError(f"gc deleted nothing. {error}") from error


@contextmanager
def _unless_full() -> Iterator[None]:
    """Ignore a disk-full error in the block, since gc must be able to run on a full disk."""
    try:
        yield
    except StoreError as error:
        if error.errno not in NO_ROOM:
            raise
