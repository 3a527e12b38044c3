"""Records of blobs that are absent on purpose: omitted from a copy, evicted or erased.

When an omitted or evicted blob is stored again, its record is rewritten without its id. The record
is not deleted, since writers may lack permission to delete. All erasures share one file, since
every write must read them and gc never drops one.
"""

import errno
import json
import math
import re
import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cas_manifest.backends.base import Backend, KeyEntry, MetadataListing
from cas_manifest.errors import (
    ErasedError,
    FormatError,
    MissingObjectError,
    OmittedError,
    StoreError,
)
from cas_manifest.store.swapping import Swapper
from cas_manifest.support.parallel import batched, map_parallel
from cas_manifest.support.waiting import whoami

RECORDS = ".cas/omitted/"
ERASURES = ".cas/erased.json"
OMITTED, EVICTED, ERASED = REASONS = ("omitted", "evicted", "erased")
"""If a blob is in two records, the reason that comes later here wins."""

_IDS_PER_RECORD = 10_000
_DIGITS = 8
_SPAN = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})\.").match
_FIELDS = ("reason", "from", "by", "time", "note", "head")


class Absence(NamedTuple):
    """Why a blob is absent on purpose, which store still has it, and who removed it and when."""

    reason: str
    kept_in: str
    by: str = ""
    time: str = ""
    note: str = ""
    """The user's reason for an erasure. For an eviction, the tags that keep the other copy."""
    head: str = ""
    """For a large erased blob, the hash of its first bytes, or else the text of `size_as_head`."""

    @classmethod
    def now(cls, reason: str, kept_in: str = "", note: str = "") -> "Absence":
        return cls(reason, kept_in, whoami(), datetime.now(UTC).isoformat(timespec="seconds"), note)

    def error(self, object_id: str, where: str) -> MissingObjectError:
        if self.reason == ERASED:
            return ErasedError(f"Object {object_id} {self.erasure}.")
        chosen = f" ({self.by}, {self.time})" if self.by else ""
        if self.reason == EVICTED:
            return OmittedError(
                f"Object {object_id} was evicted from {where}{chosen}, and is kept in "
                f"{self.kept_in}. A copy {f'of {self.note} ' if self.note else ''}from there "
                "restores it."
            )
        return OmittedError(
            f"Object {object_id} was left out of a thin copy to {where}{chosen}, from "
            f"{self.kept_in}. A full copy from there fills it in."
        )

    @property
    def erasure(self) -> str:
        return f"was erased by {self.by} at {self.time}, for the reason {self.note!r}"


def size_as_head(size: int | None) -> str:
    """Return a stand-in for `Absence.head`, the hash of an erased blob's first bytes.

    Use it when those bytes cannot be read. A put then suspects any file of the same size.
    """
    return f"size {'unknown' if size is None else size}"


class Record(NamedTuple):
    """One file that lists deliberately absent blobs. `absences` is None if it is damaged."""

    key: str
    absences: Mapping[str, Absence] | None
    version: object
    listed: KeyEntry | None = None
    """The file's listing entry when it was read. A different entry means that it has changed."""

    @property
    def ids(self) -> Set[str]:
        return (self.absences or {}).keys()


Present = Callable[[Collection[str]], Collection[str]]
_NO_ERASURES = Record(ERASURES, {}, None)


class Absences:
    """Tracks the blobs that a store lacks on purpose.

    `present` is a function that takes ids, and returns those that are in the store.
    """

    def __init__(self, backend: Backend, present: Present) -> None:
        self._backend = backend
        self._present = present
        self._known: dict[str, Record] = {}
        self._unread: list[str] | None = None
        self._erasures = _NO_ERASURES

    def read(self, *, among: Set[str] | None = None) -> dict[str, Absence]:
        """Return the `Absence` of each blob that is absent on purpose, by id.

        Pass `among` if only those ids matter. The result may then leave out others.
        """
        seen = self._backend.list_metadata((RECORDS, ERASURES))
        found: dict[str, Absence] = {}
        for record in self.records(among) if RECORDS in seen else ():
            _merge(found, self._sound(record))
        # Undoing an erasure writes an "omitted" record first, so the blob is always in one.
        return found | dict(self.erased(seen))

    def knows_none_of(self, ids: Set[str]) -> bool:
        """Whether the records already read prove that none of `ids` is omitted or evicted.

        This makes no request, so False can also mean that the answer is not known.
        """
        known, unread = self._known, self._unread
        if unread is None or not (known or unread):
            return False
        starts = sorted(blob[:_DIGITS] for blob in ids)
        in_doubt = any(_covers(key, starts) for key in unread)
        return not in_doubt and all(record.ids.isdisjoint(ids) for record in known.values())

    def erased(self, metadata: MetadataListing | None = None) -> Mapping[str, Absence]:
        """Return erasures by blob id. Pass a recent listing of `.cas/` to save a request."""
        seen = self._backend.list_metadata((ERASURES,)) if metadata is None else metadata
        if (entry := seen.get(ERASURES)) is None:
            return {}
        record = self._erasures
        if record.listed != entry or record.absences is None:
            record = self._erasures = self._read(ERASURES, entry) or _NO_ERASURES
        return self._sound(record)

    def error(self, object_id: str) -> MissingObjectError:
        """Return the error for a missing object, with the reason if it was removed on purpose."""
        where = self._backend.location
        if absence := self.read(among={object_id}).get(object_id):
            return absence.error(object_id, where)
        return MissingObjectError(f"Object {object_id} is not in {where}.")

    def add(self, absences: Mapping[str, Absence]) -> None:
        """Record blobs as absent on purpose, except any that the store turns out to have.

        Call this before writing a manifest that refers to them.
        """
        self.add_before_removal(absences)
        # A writer that stored one of them just now may have looked before the record existed.
        present = set(self._present(absences))
        if erased := {blob for blob in present if absences[blob].reason == ERASED}:
            self._change_erasures({}, erased)
        self.end(present)

    def add_before_removal(self, absences: Mapping[str, Absence]) -> None:
        """Mark blobs as deliberately absent, before removing them.

        Unlike `add`, this marks them even if they are still stored.
        """
        places: defaultdict[str | None, dict[str, Absence]] = defaultdict(dict)
        for blob, absence in absences.items():
            places[None if absence.reason == ERASED else absence.kept_in][blob] = absence
        if erased := places.pop(None, None):
            self._change_erasures(erased, set())
        for place in places.values():
            for ids in batched(sorted(place), _IDS_PER_RECORD):
                data = _encode({blob: place[blob] for blob in ids})
                self._backend.write(_key_for(ids[0], ids[-1]), [data], len(data))

    def undo_erasure(self, ids: Set[str], kept_in: str) -> None:
        """Let erased `ids` be stored again. Until then, they count as omitted, not as lost."""
        self.add_before_removal(dict.fromkeys(ids, Absence.now(OMITTED, kept_in)))
        self._change_erasures({}, ids)

    def _change_erasures(self, added: Mapping[str, Absence], ended: Set[str]) -> None:
        """Add `added` to the erasures file and remove `ended`. Existing entries win over new."""
        swapper = Swapper(self._backend, ERASURES, ERASURES)
        while True:
            record = self._read(ERASURES) or _NO_ERASURES
            before = self._sound(record)
            after = _without({**added, **before}, ended)
            if after == before or swapper.swap(_encode(after), record.version):
                self._erasures = _NO_ERASURES
                return

    def end(self, ids: Set[str], sync: Callable[[], None] = lambda: None) -> None:
        """Remove `ids` from the records of omitted and evicted blobs, once they are stored again.

        `sync` is called before a record changes, to put the blobs safely on disk.
        """
        refused: set[tuple[str, object]] = set()
        while ids and (
            stale := [record for record in self.records(ids) if not record.ids.isdisjoint(ids)]
        ):
            sync()  # or a power cut could leave neither the bytes nor the record
            for record in stale:
                if (record.key, record.version) in refused:
                    raise self._refusal(record.key)
                if not self._shrink(record, ids):
                    refused.add((record.key, record.version))
                    self._known, self._unread = {}, None
            if not any((record.key, record.version) in refused for record in stale):
                return

    def fold(self, before: Collection[Record], ended: Set[str]) -> None:
        """Merge the record files in `before` into fewer, dropping the ids in `ended`. For gc."""
        keys = {record.key for record in before}
        places: defaultdict[str | None, list[Record]] = defaultdict(list)
        for record in self.records():
            if record.absences is not None and record.key in keys:
                first = next(iter(record.absences.values()), None)
                places[first.kept_in if first else None].append(record)
        for records in places.values():
            found: dict[str, Absence] = {}
            for record in records:
                _merge(found, self._sound(record))
            is_scattered = len(records) > math.ceil(len(found) / _IDS_PER_RECORD)
            if is_scattered or not ended.isdisjoint(found):
                self.add(_without(found, ended))
                self._backend.delete([record.key for record in records])

    def records(self, among: Set[str] | None = None) -> list[Record]:
        """Read the files that list omitted and evicted blobs.

        With `among`, skip the files that cannot contain any of those ids.
        """
        vanished: set[str] = set()
        while True:
            listing = self._backend.list(RECORDS)
            entries = {entry.key: entry for entry in listing if entry.key.endswith(".json")}
            found = {key: old for key, old in self._known.items() if old.listed == entries.get(key)}
            starts = sorted(blob[:_DIGITS] for blob in among) if among and entries else None
            wanted = [key for key in sorted(entries) if starts is None or _covers(key, starts)]
            unread = [entries[key] for key in wanted if key not in found]
            read = map_parallel(lambda new: self._read(new.key, new), unread, self._backend.workers)
            found |= {record.key: record for record in read if record}
            if (gone := set(wanted) - found.keys()) <= vanished:
                break
            vanished |= gone  # gc has just merged them into a record that was not yet listed.
        self._known = {key: record for key, record in found.items() if record.absences is not None}
        self._unread = [key for key in entries if key not in self._known]
        return [found[key] for key in wanted if key in found]

    def _sound(self, record: Record) -> Mapping[str, Absence]:
        """Return a record's absences, or raise if the record is damaged."""
        if record.absences is None:
            raise FormatError(
                f"{record.key} in {self._backend.location} is damaged. Restore it from a "
                "backup. If it is removed, the blobs that it named count as missing."
            )
        return record.absences

    def _refusal(self, key: str) -> StoreError:
        return StoreError(
            f"Cannot update {key} in {self._backend.location}: it refuses the "
            "conditional write, though nobody else has changed it."
        )

    def _shrink(self, record: Record, ended: Set[str]) -> bool:
        data = _encode(_without(self._sound(record), ended))
        try:
            return self._backend.swap(record.key, data, record.version)
        except StoreError as error:
            if error.errno != errno.ENOLCK:
                raise
        self._backend.write(record.key, [data], len(data))  # objects can be stored without locks
        return True

    def _read(self, key: str, listed: KeyEntry | None = None) -> Record | None:
        content = self._backend.read(key)
        if content is None:
            return None
        try:
            absences = _decode(content.data, (ERASED,) if key == ERASURES else (OMITTED, EVICTED))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            absences = None
        return Record(key, absences, content.version, listed)


def _key_for(first: str, last: str) -> str:
    """Return a key for a new record file. It shows the id range, so readers can skip the file."""
    span = f"{first[:_DIGITS]}-{last[:_DIGITS]}"
    return f"{RECORDS}{f'{span}.' if _SPAN(f'{span}.') else ''}{uuid.uuid4().hex}.json"


def _covers(key: str, starts: Sequence[str]) -> bool:
    """Whether the id range in a record file's `key` includes one of the id prefixes `starts`."""
    span = _SPAN(key.removeprefix(RECORDS))
    return not span or bisect_left(starts, span[1]) < bisect_right(starts, span[2])


def _without(absences: Mapping[str, Absence], ended: Set[str]) -> dict[str, Absence]:
    return {blob: absence for blob, absence in absences.items() if blob not in ended}


def _merge(found: dict[str, Absence], more: Mapping[str, Absence]) -> None:
    def rank(absence: Absence) -> tuple[int, str]:
        return REASONS.index(absence.reason), absence.time

    later = {blob: max(found[blob], more[blob], key=rank) for blob in found.keys() & more.keys()}
    found |= more
    found |= later


def _encode(absences: Mapping[str, Absence]) -> bytes:
    """Return the JSON bytes of a record file, which lists absent blobs and why each is absent.

    The top-level `ids` lists every blob, because release 1.0 reads only that key.
    """
    groups: defaultdict[Absence, list[str]] = defaultdict(list)
    for blob in sorted(absences):
        groups[absences[blob]].append(blob)
    written: list[dict[str, object]] = []
    for absence, ids in groups.items():
        fields = {name: text for name, text in zip(_FIELDS, absence, strict=True) if text}
        written.append({"from": "", **fields, "ids": ids})
    first, others = written[0] if written else {"from": ""}, written[1:]
    rest = {"others": others} if others else {}
    return json.dumps({**first, "ids": sorted(absences), **rest}).encode()


def _decode(data: bytes, reasons: Collection[str]) -> dict[str, Absence]:
    document: dict[str, Any] = json.loads(data)
    absences: dict[str, Absence] = {}
    for group in (document, *document.get("others", ())):
        fields = {"reason": OMITTED, "by": "", "time": "", "note": "", "head": ""} | group
        absence, ids = Absence(*(str(fields[name]) for name in _FIELDS)), fields["ids"]
        if not isinstance(ids, list) or absence.reason not in (reasons if ids else REASONS):
            raise ValueError("not a record")
        absences |= dict.fromkeys(map(str, ids), absence)
    return absences
