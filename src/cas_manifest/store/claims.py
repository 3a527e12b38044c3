"""Tracking the ids that a write has protected from gc, and which of them are in the store."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field

from cas_manifest.backends.base import MetadataListing
from cas_manifest.errors import ErasedError
from cas_manifest.store.absences import RECORDS, Absence
from cas_manifest.store.guards.guard import Protection
from cas_manifest.store.guards.pins import PACK_SUFFIX, stalled_writer_error
from cas_manifest.store.objects import Objects
from cas_manifest.store.stored import Files, Stored
from cas_manifest.support.ids import SharedIdSet
from cas_manifest.support.waiting import log

_MOST_WRITTEN_IDS = 50_000


@dataclass
class Ledger:
    """What a write has protected from gc, and which ids it knows to be in the store.

    All the writes of one `Lease` share a ledger.
    """

    protection: Protection
    present: SharedIdSet = field(default_factory=SharedIdSet)
    written: set[str] = field(default_factory=set)
    """Ids just written, which may still be listed as omitted or evicted."""
    metadata: MetadataListing | None = None
    """The latest listing of `.cas/`, which shows whether any blob is omitted, evicted or erased."""
    settled: bool = True
    """False once a request has timed out or been interrupted, and so may still take effect."""


class Claims:
    """The ids that one write operation has protected. gc keeps them, and all that they refer to."""

    def __init__(self, objects: Objects, protection: Protection, leased: Ledger | None) -> None:
        self._objects = objects
        self.own = Ledger(protection)
        self.ledger = leased or self.own
        self.pending: set[str] = set()
        """Ids and tags that the next `announce` call will also protect, which saves a request."""
        self._erased: Mapping[str, Absence] | None = None
        self.rechecks: list[Callable[[], None]] = []
        """Checks to run if our protection from gc has expired. Each raises if a pack has gone."""
        self.restores_erased = False
        self.heals = False
        """Whether a stored copy is read back before it is reused, and replaced if damaged."""
        self.unsynced = False

    def announce(self, ids: Collection[str]) -> None:
        """Protect `ids` from gc from now on, whether or not they are present."""
        ledger, is_leased = self.ledger, self.ledger is not self.own
        pending = self.pending.copy()  # Another thread may add more during the request.
        ids = {*ids, *pending} if pending else ids
        written = tuple(ledger.written) if is_leased else ()
        if is_leased and (packs := {name for name in ids if name.endswith(PACK_SUFFIX)}):
            # A lease can last for days, and gc may rewrite a pack once this operation has ended.
            self._note(self.own.protection.announce(packs))
            ids = set(ids) - packs
        self._note(metadata := ledger.protection.announce(ids))
        self.pending -= pending
        if metadata is not None and RECORDS not in metadata:
            ledger.written.difference_update(written)

    def _note(self, metadata: MetadataListing | None) -> None:
        if metadata is not None:
            self.own.metadata = self.ledger.metadata = metadata
            self._erased = None

    def claim(
        self, ids: Collection[str], *, every: bool = False, loose: bool = False, online: bool = True
    ) -> Files:
        """Protect `ids` from gc, then return the files of those that are in the store.

        Without `every`, it may return only one file per id. `loose` leaves out packed blobs, and
        `online` leaves out files in cold storage.
        """
        self.announce(ids)
        found = self._objects.find(ids, every=every, loose=loose, online=online)
        if self.heals:
            found = self._objects.sound(found)
        self.own.protection.reuse(found)
        self.ledger.present.update(found)
        return found

    def restart_grace(self, stored: Stored) -> None:
        """Restart gc's grace period for an object that is known to be present and protected."""
        self.announce([stored.id])
        self.own.protection.reuse({stored.id: (stored,)})

    def absent(self, ids: Iterable[str]) -> set[str]:
        """Protect `ids` from gc, and return those that are not in the store."""
        unknown = {object_id for object_id in ids if object_id not in self.ledger.present}
        return unknown and unknown - self.claim(unknown, online=False).keys()

    def confirm(self) -> None:
        """Renew gc protection if it expired; raise if gc deleted an object that we rely on.

        Call this before writing a manifest or a tag.
        """
        lapsed = self.own.protection.renew()
        if (self.ledger is not self.own and self.ledger.protection.renew()) or lapsed:
            for recheck in self.rechecks:
                recheck()
            known = self.ledger.present.copy()
            self.ledger.present.clear()
            absent = self.absent(known)
            if lost := absent and absent - self._objects.absences.read(among=absent).keys():
                raise stalled_writer_error(min(lost), self._objects.backend.location)

    def erased(self) -> Mapping[str, Absence]:
        """Return erasure records by blob id, as this operation last read them."""
        if (erased := self._erased) is None:
            erased = self._erased = self._objects.absences.erased(self.own.metadata)
        return erased

    def admit(self, object_id: str, source: object = None) -> None:
        """Check that a blob may be stored: raise `ErasedError` if it was erased from this store.

        If `restores_erased` is set, undo the erasure instead. Call this before storing any blob.
        """
        if absence := self.erased().get(object_id):
            what = f"Object {object_id}"
            if isinstance(source, str | os.PathLike):
                what = f"The content of {os.fspath(source)}"
            if not self.restores_erased:
                raise ErasedError(
                    f"{what} {absence.erasure}, so {self._objects.backend.location} does not take "
                    "it again. Leave it out, or undo the erasure with --restore-erased."
                )
            self.undo_erasure({object_id}, "the machine of a put that did not finish")

    def undo_erasure(self, ids: Set[str], kept_in: str) -> None:
        self._objects.absences.undo_erasure(ids, kept_in)
        self.own.metadata = self._erased = None

    def may_be_on_record(self, ids: Set[str]) -> bool:
        """Whether some of `ids` could be omitted or evicted. It makes no request."""
        if (metadata := self.own.metadata) is None:
            return True
        return RECORDS in metadata and not self._objects.absences.knows_none_of(ids)

    def wrote(self, ids: Iterable[str], *, manifests: bool = False) -> None:
        """Note that the objects `ids`, already protected from gc, are now in the store."""
        ids = tuple(ids)
        self.ledger.present.update(ids)
        # Manifests are almost never recorded as absent, and gc corrects the record if one is.
        if not manifests or self.may_be_on_record(set(ids)):
            self.ledger.written.update(ids)
        self.unsynced = True

    def wrote_to_packs(self, ids: Iterable[str]) -> None:
        """Like `wrote`, but do not remember that `ids` are present, which saves time and memory.

        They stay safe from gc, because their packs are protected.
        """
        self.ledger.written.update(ids)
        self.unsynced = True

    def end_batch(self) -> None:
        """Call this between the batches of a long write, so that `written` stays small."""
        if len(self.ledger.written) > _MOST_WRITTEN_IDS:
            self.end_absences()

    def end_absences(self) -> None:
        """Remove the ids that were just written from the lists of omitted and evicted blobs."""
        if written := self.ledger.written.copy():
            self._objects.absences.end(written, self.sync)
            self.ledger.written -= written
            if self.own.metadata and (late := written & self.erased().keys()):
                log.warning("Object %s was erased during this write. gc removes it.", min(late))

    def sync(self) -> None:
        self.unsynced = False
        self._objects.backend.sync()
