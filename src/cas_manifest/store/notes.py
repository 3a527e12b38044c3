"""Notes: what people say about an object after it was stored.

A note is an event, and is never changed except by erasing its text. The notes lie in up to 16
files, by the first digit of their subject's id. Each change is one conditional write of one file,
as for a tag. So no writer can lose another's note, and any number of notes costs few reads.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from datetime import UTC, datetime
from typing import NamedTuple

from cas_manifest.errors import FormatError, StoreError
from cas_manifest.format.layout import is_hex
from cas_manifest.store.base import BaseStore
from cas_manifest.store.journal import note_other_use
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.waiting import log, whoami

NOTES = ".cas/notes/"
_DIGITS = "0123456789abcdef"
_REFUSALS_WITHOUT_A_RIVAL = 5


@public
class Note(NamedTuple):
    """One thing that was said about the object `subject`."""

    subject: str
    key: str
    """Empty for a message, and for a note that was erased with its key."""
    value: str | None
    """None if this note retracts its key, or was erased."""
    by: str
    time: datetime
    token: str
    """Identifies the note in every store."""
    order: int
    """Microseconds since 1970, raised to exceed all that its writer saw of this subject."""
    is_erased: bool = False

    @classmethod
    def new(cls, subject: str, key: str, value: str | None, seen: Iterable["Note"]) -> "Note":
        """Make a note that comes after those `seen`, even if their writers' clocks ran ahead."""
        later = (note.order + 1 for note in seen if note.subject == subject)
        order = max([time.time_ns() // 1000, *later])
        return cls(subject, key, value, whoami(), datetime.now(UTC), uuid.uuid4().hex, order)

    @property
    def text(self) -> str:
        """The note as it is shown to people: `license=MIT`, or a message."""
        if self.value is None:
            fate = "erased" if self.is_erased else "retracted"
            return f"({self.key} {fate})" if self.key else f"({fate})"
        return f"{self.key}={self.value}" if self.key else self.value

    def erased(self, *, keep_key: bool) -> "Note":
        """Return what stays of this note once it is erased. That replaces it in every store."""
        return self._replace(key=self.key if keep_key else "", value=None, is_erased=True)


def in_force(notes: Sequence[Note]) -> list[Note]:
    """Of one subject's notes, oldest first, return the messages and each key's last value."""
    last = {note.key or (note.token,): note for note in notes}
    return sorted((note for note in last.values() if note.value is not None), key=_position)


def read_notes(store: BaseStore, subjects: Collection[str] | None = None) -> dict[str, list[Note]]:
    """Return every note of `subjects`, or of the whole store, by subject and oldest first."""
    note_other_use("reads notes")
    digits = set(_DIGITS) if subjects is None else {oid[:1] for oid in subjects} & set(_DIGITS)
    if len(digits) > 1:  # Most stores have no notes, and one listing shows that.
        digits &= {entry.key.removeprefix(NOTES) for entry in store.backend.list(NOTES)}
    files = map_parallel(lambda digit: _read(store, digit), sorted(digits), store.backend.workers)
    found = defaultdict(list)
    for note in (note for notes, _ in files for note in notes):
        if subjects is None or note.subject in subjects:
            found[note.subject].append(note)
    return dict(found)


def change_notes(
    store: BaseStore, subject: str, decide: Callable[[list[Note]], list[Note]]
) -> list[Note]:
    """Store and return the notes that `decide` makes, given those that `subject` has.

    Call this in a transaction that protects `subject` from gc.
    """
    made = decide(read_notes(store, [subject]).get(subject, []))
    _update(store, subject[0], lambda notes: _united(notes, made))
    if any(note.is_erased for note in made):
        _warn_of_old_versions(store)
    return made


def copy_notes(origin: BaseStore, target: BaseStore, subjects: Set[str], *, dry_run: bool) -> int:
    """Give `target` the notes on `subjects` that it lacks, and return how many those are.

    What `origin` has erased is erased in `target` too, whatever its subject. Call this in a
    transaction that protects `subjects` from gc.
    """
    offered = defaultdict[str, list[Note]](list)
    for subject, notes in read_notes(origin).items():
        offered[subject[0]] += [note for note in notes if subject in subjects or note.is_erased]

    digits = [digit for digit in offered if offered[digit]]
    if digits and not dry_run:
        target.mark()

    def unite(digit: str) -> set[Note]:
        def change(ours: list[Note]) -> list[Note]:
            held = {note.token for note in ours}
            due = (n for n in offered[digit] if n.subject in subjects or n.token in held)
            return _united(ours, due)

        if not dry_run:
            return _update(target, digit, change)
        ours, _ = _read(target, digit)
        return set(change(ours)).difference(ours)

    new = set[Note]().union(*map_parallel(unite, digits, target.backend.workers))
    if any(note.is_erased for note in new):
        _warn_of_old_versions(target)
    return len(new)


def noted_ids(store: BaseStore) -> set[str]:
    """Return the subjects whose notes gc drops once they are gone. Damage only gives a warning."""
    try:
        notes = read_notes(store)
    except FormatError as error:
        log.warning("gc drops no notes. %s", error)
        return set()
    return {subject for subject in notes if not all(note.is_erased for note in notes[subject])}


def drop_notes(store: BaseStore, subjects: Set[str]) -> None:
    """Delete the notes of `subjects`, which gc has found gone and keeps writers away from."""

    def without(notes: list[Note]) -> list[Note]:
        # The mark of an erasure stays, or a copy from a mirror would bring the text back.
        return [note for note in notes if note.subject not in subjects or note.is_erased]

    digits = sorted({subject[0] for subject in subjects})
    map_parallel(lambda digit: _update(store, digit, without), digits, store.backend.workers)


def _warn_of_old_versions(store: BaseStore) -> None:
    if store.backend.keeps_old_versions() is not False:
        log.warning(
            "If %s has versioning, erased text stays in the old versions of %s until they expire.",
            *(store.location, NOTES),
        )


def _position(note: Note) -> tuple[int, str]:
    return note.order, note.token


def _united(ours: Iterable[Note], theirs: Iterable[Note]) -> list[Note]:
    """Return each note once, oldest first, in the form that has the most erased."""
    notes = sorted([*theirs, *ours], key=lambda note: (note.is_erased, not note.key))
    return sorted({note.token: note for note in notes}.values(), key=_position)


def _update(store: BaseStore, digit: str, change: Callable[[list[Note]], list[Note]]) -> set[Note]:
    """Apply `change` to a file, again if a rival writes first. Return the notes that it added."""
    notes, version = _read(store, digit)
    refusals, added = 0, set[Note]()
    while (changed := change(notes)) != notes:
        added = set(changed).difference(notes)
        rows = [note._asdict() | {"time": note.time.isoformat()} for note in changed]
        if store.backend.swap(NOTES + digit, json.dumps({"notes": rows}).encode(), version):
            break
        refused, (notes, version) = version, _read(store, digit)
        refusals += version == refused
        if refusals == _REFUSALS_WITHOUT_A_RIVAL:
            raise StoreError(
                f"Cannot write notes: {store.location} refuses the conditional write, though "
                "nobody else has changed them. Check that the server supports If-Match."
            )
    return added


def _read(store: BaseStore, digit: str) -> tuple[list[Note], object]:
    """Return the notes in one file, oldest first, and the file's version."""
    if (content := store.backend.read(NOTES + digit)) is None:
        return [], None
    try:
        rows = json.loads(content.data)["notes"]
        notes = [Note(**row | {"time": datetime.fromisoformat(row["time"])}) for row in rows]
        if not all(_is_sound(note) and note.subject[0] == digit for note in notes):
            raise ValueError("it holds something other than these subjects' notes")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(
            f"The notes in {NOTES}{digit} of {store.location} are unreadable. Restore that file "
            "from a backup, or remove it and copy from a mirror again."
        ) from error
    return sorted(notes, key=_position), content.version


def _is_sound(note: Note) -> bool:
    texts = (note.key, note.by, note.token, "" if note.value is None else note.value)
    is_typed = all(isinstance(text, str) for text in texts) and type(note.order) is int
    is_typed &= type(note.is_erased) is bool
    return is_typed and bool(is_hex(note.subject))
