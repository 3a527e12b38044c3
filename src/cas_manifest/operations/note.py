"""Adding, reading and erasing the notes on an artifact."""

import re
from collections.abc import Callable, Mapping

from cas_manifest.errors import InvalidInputError, LimitError
from cas_manifest.format.layout import short
from cas_manifest.graph.names import Name, resolve
from cas_manifest.graph.notes import subject_of, values_in
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.store.notes import Note, change_notes, in_force, read_notes, warn_of_conflicts
from cas_manifest.store.opening import as_store
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.waiting import log

MAX_KEY_CHARACTERS = 100
MAX_TEXT_CHARACTERS = 10_000
TOKEN_DIGITS = 8
"""How many digits of a note's token are shown, and are enough to name it."""
_IS_A_KEY = re.compile(r"\w[\w./-]*").fullmatch


@public
class Notes:
    """What was said about a store's artifacts after they were made, read afresh at every access.

    A note changes no id, and keeps nothing from gc. A run's output shares the notes of its value,
    and a file those of its bytes.
    """

    def __init__(self, fs: HashFS) -> None:
        self._store = as_store(fs)

    def __repr__(self) -> str:
        return f"Notes({self._store!r})"

    def add(
        self,
        name: Name,
        values: Mapping[str, str | None] | None = None,
        *,
        message: str | None = None,
    ) -> list[Note]:
        """Give keys new values and add a message, all or none. Return the new notes.

        A value of None or "" retracts its key. Earlier values stay in `history`.
        """
        if not isinstance(values, Mapping | None):
            raise InvalidInputError(f"Notes are a dict of keys and values, not {values!r:.80}.")
        texts = {
            _checked_key(key): None if value is None or value == "" else fit_to_store(value, key)
            for key, value in (values or {}).items()
        }
        if message is not None:
            texts[""] = fit_to_store(message)
        if not texts:
            raise InvalidInputError("Give at least one key and value, or a message.")

        def decide(subject: str, notes: list[Note]) -> list[Note]:
            held, made = values_in(in_force(notes)), list[Note]()
            for key, text in texts.items():
                if text is None and key not in held:
                    raise InvalidInputError(f"{name} has no note {key!r} to retract.")
                made.append(Note.new(subject, key, text, [*notes, *made]))
            return made

        added = self._change(name, decide)
        if any(key and text for key, text in texts.items()):
            self._warn_if_a_checkpoint(name)
        return added

    def values(self, name: Name) -> dict[str, str]:
        """Return each key's present value. Values in conflict are joined by ` | `."""
        return values_in(self.current(name))

    def current(self, name: Name) -> list[Note]:
        """Return the messages, and the note that gives each key its value, oldest first."""
        warn_of_conflicts(self._store, notes := in_force(self.history(name)))
        return notes

    def history(self, name: Name) -> list[Note]:
        """Return every note, oldest first, with those that are superseded or erased."""
        subject = self._subject(name)
        return read_notes(self._store, [subject]).get(subject, [])

    def erase(self, name: Name, which: str) -> list[Note]:
        """Remove for good all notes of the key `which`, or else the note with that token.

        Return what stays of them: who wrote them and when. A copy erases them at its destination.
        """

        def decide(subject: str, notes: list[Note]) -> list[Note]:
            chosen = [note for note in notes if which and note.key == which]
            if not chosen and len(which) >= TOKEN_DIGITS:
                chosen = [note for note in notes if note.token.startswith(which)]
            if not chosen:
                raise InvalidInputError(
                    f"{name} has no note with the key or token {which!r:.120}. "
                    "`casm note NAME --log` lists them."
                )
            return [note.erased() for note in chosen]

        return self._change(name, decide)

    def _change(self, name: Name, decide: Callable[[str, list[Note]], list[Note]]) -> list[Note]:
        store, subject = self._store, self._subject(name)
        with store.transaction() as tx:
            tx.require([subject])  # Otherwise gc could take the subject, and drop the new note.
            store.mark()
            return change_notes(store, subject, lambda notes: decide(subject, notes))

    def _warn_if_a_checkpoint(self, name: Name) -> None:
        found, shapes = resolve(self._store, name), ShapeReader(self._store)
        run = None if found.file else shapes.shape(found.id).run(shapes.length)
        if run and shapes.run(run).is_checkpoint:
            log.warning(
                "Later checkpoints refer to this one's run, and not to its value. For the note to "
                "reach them, add it to the run too: `casm note %s KEY=VALUE`.",
                short(run),
            )

    def _subject(self, name: Name) -> str:
        found, reader = resolve(self._store, name), Reader(self._store, keep_manifests=True)
        if found.file:
            return found.id
        return subject_of(found.id, lambda oid: reader.require([oid])[oid])


def fit_to_store(text: object, key: str = "", most: int = MAX_TEXT_CHARACTERS) -> str:
    """Check a message, or the value of `key`, and return it with any secret hidden."""
    from cas_manifest.masking.secrets import Secrets

    what = f"The value of {key!r}" if key else "The message"
    if not isinstance(text, str):
        raise InvalidInputError(f"{what} must be text, not {type(text).__name__}.")
    if len(text) > most:
        raise LimitError(f"{what} has {len(text):,} characters, and the limit is {most:,}.")
    if not text.strip():
        raise InvalidInputError(f"{what} is blank.")
    hidden: str = Secrets().in_value(text, key)
    if hidden != text:
        log.warning("%s seems to hold a secret, which is stored as <hidden>.", what)
    return hidden


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and len(key) <= MAX_KEY_CHARACTERS and _IS_A_KEY(key)):
        raise InvalidInputError(
            f"{key!r:.120} cannot be a note's key. A key has up to {MAX_KEY_CHARACTERS} letters, "
            "digits and `_`, and after the first also `.`, `/` and `-`."
        )
    return key
