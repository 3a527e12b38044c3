"""The commands for an audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

import cas_manifest as cas
from cas_manifest.cli import options
from cas_manifest.cli.options import argument, flag, option
from cas_manifest.cli.output import say, say_table
from cas_manifest.cli.session import Session
from cas_manifest.support.text import counted

if TYPE_CHECKING:
    from cas_manifest.store.notes import Note


def note(
    session: Session,
    name: str = options.NAME,
    pairs: list[str] | None = argument("KEY=VALUE", "Facts to add. KEY= retracts one.", None),
    message: str | None = option("--message -m", "TEXT", "Add a message."),
    log: bool = flag("--log", "List the superseded notes too."),
    erase: str | None = option(
        "--erase", "KEY", "Remove for good every note of a key, or the one with this token."
    ),
) -> None:
    """Add or list notes on an artifact, such as a licence or an approval.

    A note changes no id, and travels with every copy.

    \b
    Example:
      casm note data/raw license=CC-BY-4.0
      casm note prod/model -m 'Approved for the EU.'
      casm note prod/model
    """
    adding = bool(pairs) or message is not None
    if adding + log + (erase is not None) > 1:
        raise typer.BadParameter("give only one of new notes, --log and --erase.")
    values = options.parse_pairs(pairs, "KEY=VALUE", allow_empty=True)
    notes = cas.Notes(session.store)
    if erase is not None:
        found = notes.erase(name, erase)
        done = f"Erased {counted(len(found), 'note')}. A copy to a mirror does the same there."
        session.result(list(map(_facts, found)), done)
    elif adding:
        _say_notes(session, notes.add(name, values, message=message))
    elif (found := notes.history(name) if log else notes.current(name)) or session.as_json:
        _say_notes(session, found)
    else:
        say(f"{name} has no notes.")


def _facts(note: "Note") -> dict[str, object]:
    facts = note._asdict() | {"key": note.key or None, "erased": note.is_erased}
    del facts["order"], facts["is_erased"]
    return facts


def _say_notes(session: Session, notes: Sequence["Note"]) -> None:
    from cas_manifest.operations.note import TOKEN_DIGITS

    if not session.said_json(map(_facts, notes)):
        rows = (
            (note.token[:TOKEN_DIGITS], note.time.isoformat(timespec="seconds"), note.by, note.text)
            for note in notes
        )
        say_table(("TOKEN", "TIME", "BY", "NOTE"), rows)
