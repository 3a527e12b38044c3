"""The record of blobs that are absent on purpose.

Writers have no right to delete, so they end an absence by rewriting its record without that id.
A record only ever shrinks, so its key and size tell whether a copy in memory is still good.
"""

import errno
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Set
from datetime import UTC, datetime
from typing import NamedTuple

from cas_manifest.errors import FormatError, MissingObjectError, OmittedError, StoreError
from cas_manifest.stores.backend import Backend
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.waiting import whoami

RECORDS = ".cas/omitted/"
_OMITTED = "omitted"


class Absence(NamedTuple):
    """Why a blob is absent, where it lies, and who chose that when. Older records lack the last."""

    reason: str
    kept_in: str
    by: str = ""
    time: str = ""

    @classmethod
    def omitted_now(cls, kept_in: str) -> "Absence":
        return cls(_OMITTED, kept_in, whoami(), datetime.now(UTC).isoformat(timespec="seconds"))


class Record(NamedTuple):
    """One file. A damaged one has no `absence`."""

    key: str
    absence: Absence | None
    ids: frozenset[str]
    size: int
    version: object


Present = Callable[[Collection[str]], Collection[str]]


class Absences:
    """A store's records. `present` gives those of some ids that are in the store now."""

    def __init__(self, backend: Backend, present: Present) -> None:
        self._backend = backend
        self._present = present
        self._known: dict[str, Record] = {}

    def read(self) -> dict[str, Absence]:
        """Each blob that is now on record as absent."""
        return {each: absence for absence, record in self._sound() for each in record.ids}

    def error(self, object_id: str) -> MissingObjectError:
        """The error for an object that is not in the store."""
        where = self._backend.location
        for absence, record in self._sound():
            if object_id in record.ids:
                chosen = f" ({absence.by}, {absence.time})" if absence.by else ""
                return OmittedError(
                    f"Object {object_id} was left out of a thin copy to {where}{chosen}, from "
                    f"{absence.kept_in}. A full copy from there fills it in."
                )
        return MissingObjectError(f"Object {object_id} is not in {where}.")

    def add(self, absences: Mapping[str, Absence]) -> None:
        """Record blobs as absent, before writing a manifest that refers to them."""
        grouped: defaultdict[Absence, list[str]] = defaultdict(list)
        for object_id, absence in absences.items():
            grouped[absence].append(object_id)
        for absence, ids in grouped.items():
            data = _encode(absence, ids)
            self._backend.write(f"{RECORDS}{uuid.uuid4().hex}.json", [data], len(data))
        # Whoever stored one of them just now may have looked for its record too early.
        self.end(set(self._present(absences)))

    def end(self, ids: Set[str], sync: Callable[[], None] = lambda: None) -> None:
        """Take `ids` off the record, so that from now on the absence of one is a loss."""
        refused: set[tuple[str, object]] = set()
        while ids and (stale := [each for each in self.records() if not each.ids.isdisjoint(ids)]):
            sync()  # or a power cut could leave neither the bytes nor the record
            for record in stale:
                if (record.key, record.version) in refused:
                    raise StoreError(
                        f"Cannot update {record.key} in {self._backend.location}: it refuses the "
                        "conditional write, though nobody else has changed it."
                    )
                if not self._shrink(record, record.ids - ids):
                    refused.add((record.key, record.version))
                    self._known = {}
            if not any((record.key, record.version) in refused for record in stale):
                return

    def fold(self, before: Collection[Record], ended: Set[str]) -> None:
        """For gc: end `ended` in the records `before`, and make one record of those alike."""
        keys = {record.key for record in before}
        alike: defaultdict[Absence, list[Record]] = defaultdict(list)
        for record in self.records():
            if record.absence and record.key in keys:
                alike[record.absence._replace(time="")].append(record)
        for absence, records in alike.items():
            ids = frozenset().union(*(record.ids for record in records))
            if len(records) > 1 or not ids or not ids.isdisjoint(ended):
                latest = max(record.absence.time for record in records if record.absence)
                self.add(dict.fromkeys(ids - ended, absence._replace(time=latest)))
                self._backend.delete([record.key for record in records])

    def records(self) -> list[Record]:
        """Every record, damaged ones too."""
        vanished: set[str] = set()
        while True:
            known = self._known
            sizes = {
                key: size for key, size, _ in self._backend.list(RECORDS) if key[-5:] == ".json"
            }
            changed = [key for key in sizes if key not in known or known[key].size != sizes[key]]
            read = map_parallel(self._read, changed, self._backend.workers)
            found = known | dict(zip(changed, read, strict=True))
            gone = {key for key in sizes if found[key] is None}
            if gone <= vanished:
                records = [record for key in sorted(sizes) if (record := found[key])]
                self._known = {record.key: record for record in records if record.absence}
                return records
            vanished |= gone  # gc has just folded them into a record that was not yet listed

    def _sound(self) -> list[tuple[Absence, Record]]:
        sound = []
        for record in self.records():
            if record.absence is None:
                raise FormatError(
                    f"{record.key} in {self._backend.location} is damaged. Restore it from a "
                    "backup. If it is removed, the blobs that it named count as missing."
                )
            sound.append((record.absence, record))
        return sound

    def _shrink(self, record: Record, ids: Collection[str]) -> bool:
        assert record.absence is not None  # a damaged record has no ids to end
        data = _encode(record.absence, ids)
        try:
            return self._backend.swap(record.key, data, record.version)
        except StoreError as error:
            if error.errno != errno.ENOLCK:
                raise
        self._backend.write(record.key, [data], len(data))  # objects can be stored without locks
        return True

    def _read(self, key: str) -> Record | None:
        content = self._backend.read(key)
        if content is None:
            return None
        try:
            fields = {"reason": _OMITTED, "by": "", "time": ""} | json.loads(content.data)
            absence = Absence(*(str(fields[name]) for name in ("reason", "from", "by", "time")))
            if absence.reason == _OMITTED and isinstance(ids := fields["ids"], list):
                return Record(key, absence, frozenset(map(str, ids)), content.size, content.version)
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        return Record(key, None, frozenset(), content.size, content.version)


def _encode(absence: Absence, ids: Collection[str]) -> bytes:
    fields = {"reason": absence.reason, "by": absence.by, "time": absence.time}
    known = {name: text for name, text in fields.items() if text}
    return json.dumps({"from": absence.kept_in, **known, "ids": sorted(ids)}).encode()
