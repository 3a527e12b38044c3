"""Notes: what people say about an object after it was stored.

A note is an event, and is never changed except by erasing its text. The notes lie in up to 16
files, by the first digit of their subject's id. Each change is one conditional write of one file,
as for a tag. So no writer can lose another's note, and any number of notes costs few reads.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cas_manifest.errors import FormatError
from cas_manifest.format.layout import is_hex, short
from cas_manifest.store.base import BaseStore
from cas_manifest.store.journal import note_other_use
from cas_manifest.store.swapping import Swapper
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log, whoami

NOTES = ".cas/notes/"
_DIGITS = "0123456789abcdef"


@public
class Note(NamedTuple):
    """One thing that was said about the object `subject`."""

    subject: str
    key: str
    """Empty for a message, and for a note that was erased."""
    value: str | None
    """None if this note retracts its key, or was erased."""
    by: str
    time: datetime
    token: str
    """Identifies the note in every store."""
    order: int
    """Microseconds since 1970, raised to exceed all that its writer saw of this subject."""
    is_erased: bool = False
    replaces: tuple[str, ...] = ()
    """The tokens of the notes of this key that its writer saw, and that nothing had replaced."""

    @classmethod
    def new(cls, subject: str, key: str, value: str | None, seen: Sequence["Note"]) -> "Note":
        """Make a note that follows the subject's notes `seen`, even if a clock has run ahead."""
        order = max([time.time_ns() // 1000, *(note.order + 1 for note in seen)])
        replaces = tuple(note.token for note in _unreplaced(seen) if key and note.key == key)
        now, token = datetime.now(UTC), uuid.uuid4().hex
        return cls(subject, key, value, whoami(), now, token, order, replaces=replaces)

    @property
    def text(self) -> str:
        """The note as it is shown to people: `license=MIT`, or a message."""
        if self.value is None:
            return "(erased)" if self.is_erased else f"({self.key} retracted)"
        return f"{self.key}={self.value}" if self.key else self.value

    def erased(self) -> "Note":
        """Return what stays of this note once it is erased. That replaces it in every store."""
        return self._replace(key="", value=None, is_erased=True)


def in_force(notes: Sequence[Note]) -> list[Note]:
    """Of one subject's notes, oldest first, return the messages and each key's present value.

    A key has several values if they were written in different stores, neither having seen the
    other. No clock can say which of them is right.
    """
    standing = (note for note in _unreplaced(notes) if note.value is not None)
    distinct = {(note.key, note.value) if note.key else note.token: note for note in standing}
    return sorted(distinct.values(), key=_position)


def warn_of_conflicts(store: BaseStore, notes: Iterable[Note]) -> None:
    """Warn of each key that has several values among `notes`, which are in force."""
    values = defaultdict(list)
    for note in (note for note in notes if note.key):
        values[note.subject, note.key].append(note.text)
    for (subject, key), texts in values.items():
        if len(texts) > 1:
            log.warning(
                "Notes from different stores disagree in %s: %s. All of them hold until you run "
                "`casm note %s %s=VALUE`.",
                *(store.location, some_of(texts), short(subject), key),
            )


def read_notes(store: BaseStore, subjects: Collection[str] | None = None) -> dict[str, list[Note]]:
    """Return every note of `subjects`, or of the whole store, by subject and oldest first."""
    files = _read_files(store, subjects)
    return _by_subject(note for file in files for note in _notes_in(store, file, subjects))


def has_notes(store: BaseStore) -> bool:
    """Whether the store may have any note."""
    return any(store.backend.list(NOTES))


def change_notes(
    store: BaseStore, subject: str, decide: Callable[[list[Note]], list[Note]]
) -> list[Note]:
    """Store and return the notes that `decide` makes, given those that `subject` has.

    It is called again if a rival writes first. Call this in a transaction that protects `subject`
    from gc.
    """
    made: list[Note] = []

    def change(notes: list[Note]) -> list[Note]:
        if not (made and _united(notes, made) == notes):  # Else only the answer was lost.
            made[:] = decide(notes)
        return _united(notes, made)

    note_other_use("reads notes")
    _update(store, subject[0], {subject}, change)
    if any(note.is_erased for note in made):
        _warn_of_old_versions(store)
    return made


def copy_notes(origin: BaseStore, target: BaseStore, subjects: Set[str], *, dry_run: bool) -> int:
    """Give `target` the notes on `subjects` that it lacks, and return how many those are.

    What `origin` has erased is erased in `target` too, whatever its subject. Call this in a
    transaction that protects `subjects` from gc.
    """
    offered = {}
    for file in _read_files(origin, None):
        erased = {row["subject"] for row in file.rows if row.get("is_erased")}
        wanted = {row["subject"] for row in file.rows if row["subject"] in subjects} | erased
        notes = _notes_in(origin, file, wanted)
        if notes := [note for note in notes if note.subject in subjects or note.is_erased]:
            offered[file.digit] = notes
    if offered and not dry_run:
        target.mark()

    def unite(digit: str) -> set[Note]:
        new, united = set[Note](), list[Note]()

        def change(ours: list[Note]) -> list[Note]:
            held = {note.token for note in ours}
            due = (n for n in offered[digit] if n.subject in subjects or n.token in held)
            united[:] = _united(ours, due)
            new.update(set(united).difference(ours))
            return ours if dry_run else united

        _update(target, digit, {note.subject for note in offered[digit]}, change)
        for notes in _by_subject(united).values():
            warn_of_conflicts(target, in_force(notes))
        return new

    new = set[Note]().union(*map_parallel(unite, list(offered), target.backend.workers))
    if not dry_run and any(note.is_erased for note in new):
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

    def only_erased(notes: list[Note]) -> list[Note]:
        # The mark of an erasure stays, or a copy from a mirror would bring the text back.
        return [note for note in notes if note.is_erased]

    digits, workers = sorted({subject[0] for subject in subjects}), store.backend.workers
    map_parallel(lambda digit: _update(store, digit, subjects, only_erased), digits, workers)


def _warn_of_old_versions(store: BaseStore) -> None:
    if store.backend.keeps_old_versions() is not False:
        log.warning(
            "If %s has %s, erased text stays in the old versions of %s until they expire.",
            *(store.location, store.backend.old_versions, NOTES),
        )


def _position(note: Note) -> tuple[int, str]:
    return note.order, note.token


def _by_subject(notes: Iterable[Note]) -> dict[str, list[Note]]:
    found = defaultdict(list)
    for note in notes:
        found[note.subject].append(note)
    return dict(found)


def _unreplaced(notes: Sequence[Note]) -> list[Note]:
    replaced = {token for note in notes for token in note.replaces}
    return [note for note in notes if note.token not in replaced]


def _united(ours: Iterable[Note], theirs: Iterable[Note]) -> list[Note]:
    """Return each note once, oldest first, and erased if either side has erased it."""
    notes = sorted([*theirs, *ours], key=lambda note: note.is_erased)
    return sorted({note.token: note for note in notes}.values(), key=_position)


class _File(NamedTuple):
    """One file of notes. Making a `Note` of every row is slow, so callers choose their subjects."""

    digit: str
    rows: list[dict[str, Any]]
    version: object


def _update(
    store: BaseStore, digit: str, subjects: Set[str], change: Callable[[list[Note]], list[Note]]
) -> None:
    """Apply `change` to the notes of `subjects` in one file, again if a rival writes first."""
    swapper = Swapper(store.backend, NOTES + digit, NOTES + digit)
    while True:
        notes = _notes_in(store, file := _read(store, digit), subjects)
        if (changed := change(notes)) == notes:
            return
        rows = [row for row in file.rows if row["subject"] not in subjects]
        rows += [note._asdict() | {"time": note.time.isoformat()} for note in changed]
        if swapper.swap(json.dumps({"notes": rows}).encode(), file.version):
            return


def _read_files(store: BaseStore, subjects: Collection[str] | None) -> list[_File]:
    note_other_use("reads notes")
    digits = set(_DIGITS) if subjects is None else {oid[:1] for oid in subjects} & set(_DIGITS)
    if len(digits) > 1:  # Most stores have no notes, and one listing shows that.
        digits &= {entry.key.removeprefix(NOTES) for entry in store.backend.list(NOTES)}
    return map_parallel(lambda digit: _read(store, digit), sorted(digits), store.backend.workers)


def _read(store: BaseStore, digit: str) -> _File:
    if (content := store.backend.read(NOTES + digit)) is None:
        return _File(digit, [], None)
    with _parsing(store, digit):
        rows = json.loads(content.data)["notes"]
        if not (isinstance(rows, list) and all(row["subject"].startswith(digit) for row in rows)):
            raise ValueError("it holds something other than these subjects' notes")
    return _File(digit, rows, content.version)


def _notes_in(store: BaseStore, file: _File, subjects: Collection[str] | None) -> list[Note]:
    """Return the file's notes on `subjects`, or all of them, oldest first."""
    with _parsing(store, file.digit):
        rows = (row for row in file.rows if subjects is None or row["subject"] in subjects)
        return sorted(map(_decoded, rows), key=_position)


@contextmanager
def _parsing(store: BaseStore, digit: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"The notes in {NOTES}{digit} of {store.location} are unreadable. Restore that file "
            "from a backup, or remove it and copy from a mirror again."
        ) from error


def _decoded(row: dict[str, Any]) -> Note:
    fields = row.copy()
    fields.update(time=datetime.fromisoformat(row["time"]), replaces=tuple(row.get("replaces", ())))
    note = Note(**fields)
    texts = (note.key, note.by, note.token, "" if note.value is None else note.value)
    is_typed = (
        all(isinstance(text, str) for text in texts + note.replaces) and type(note.order) is int
    )
    if not (is_typed and type(note.is_erased) is bool and is_hex(note.subject)):
        raise ValueError("a note has a wrong value")
    return note
