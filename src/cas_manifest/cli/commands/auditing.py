"""The commands for an audit: note and attest; and the gate of `lineage --require`."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import typer

import cas_manifest as cas
from cas_manifest.cli import options
from cas_manifest.cli.options import argument, flag, like, option
from cas_manifest.cli.output import can_ask, exit_on_errors, fail, say, say_table, with_progress
from cas_manifest.cli.session import Session
from cas_manifest.support.text import counted, printable, some_of

if TYPE_CHECKING:
    from cas_manifest.store.notes import Note

_MOST_BYTES_FOR_COSIGN = 128 * 2**20
_GAPS_TO_SHOW = 10


def note(
    session: Session,
    name: str = options.NAME,
    pairs: list[str] | None = argument("KEY=VALUE", "Facts to add. KEY= retracts one.", None),
    message: str | None = like(options.MESSAGE, "It becomes a note."),
    log: bool = options.LOG,
    upstream: bool = flag("--upstream", "List the notes of all that it was made from too."),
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
    if adding + log + upstream + (erase is not None) > 1:
        raise typer.BadParameter("give only one of new notes, --log, --upstream and --erase.")
    values = options.parse_pairs(pairs, "KEY=VALUE", allow_empty=True)
    notes = cas.Notes(session.store)
    if erase is not None:
        found = notes.erase(name, erase)
        done = f"Erased {counted(len(found), 'note')}. A copy to a mirror does the same there."
        session.result(list(map(_facts, found)), done)
    elif upstream:
        _say_upstream_notes(session, name)
    elif adding:
        _say_notes(session, notes.add(name, values, message=message))
    elif (found := notes.history(name) if log else notes.current(name)) or session.as_json:
        _say_notes(session, found)
    else:
        say(f"{name} has no notes.")


def _say_upstream_notes(session: Session, name: str) -> None:
    from cas_manifest.queries.upstream import find_upstream

    upstream = with_progress(find_upstream, session.store, name)
    found = [(on, note) for on, notes in upstream.notes().items() for note in notes]
    facts = ({"id": on.id, "part": on.part, "name": on.name} | _facts(note) for on, note in found)
    if not session.said_json(facts):
        rows = ((on.label, note.time, note.by, on.quote(note)) for on, note in found)
        nothing = f"Nothing in the lineage of {name} has a note."
        say_table(("ON", "TIME", "BY", "NOTE"), rows, empty=nothing)
    lost = upstream.with_role("unknown")
    exit_on_errors([f"Notes may be lacking beyond {on.label}. {on.gaps[0]}" for on in lost])


def _facts(note: "Note") -> dict[str, object]:
    facts = note._asdict() | {"key": note.key or None, "erased": note.is_erased}
    del facts["order"], facts["is_erased"], facts["replaces"]
    return facts


def _say_notes(session: Session, notes: Sequence["Note"]) -> None:
    from cas_manifest.operations.note import TOKEN_DIGITS

    if not session.said_json(map(_facts, notes)):
        rows = ((note.token[:TOKEN_DIGITS], note.time, note.by, note.text) for note in notes)
        say_table(("TOKEN", "TIME", "BY", "NOTE"), rows)


def say_gate(session: Session, names: list[str], require: list[str]) -> None:
    """Carry out `casm lineage --require`."""
    pairs = options.parse_pairs(require, "--require").items()
    allowed = {key: [value.strip() for value in values.split(",")] for key, values in pairs}
    report = with_progress(cas.check_lineage, session.store, names, require=allowed)
    rule = " and ".join(require)
    if not session.said_json(report):
        for violation in report.violations:
            say(violation.route, f"  {violation.reason}")
        if report.ok:
            say(f"The lineage meets {rule}: {counted(report.original_inputs, 'original input')}.")
            if report.unwatched_runs:
                runs = counted(report.unwatched_runs, "unwatched run")
                say(f"Not known: whether {runs} read more than was declared.")
    if not report.ok:
        fail(f"The lineage does not meet {rule}: {counted(len(report.violations), 'problem')}.")


def attest(
    session: Session,
    name: str | None = argument(
        "NAME", "What to sign, or what the attestation must be about.", None
    ),
    key: str = option(
        "--key", "FILE", "A PEM file: private to sign, public to verify.", options.REQUIRED
    ),
    output: str | None = like(options.OUTPUT, "That is the signed attestation."),
    verify: str | None = option("--verify", "FILE", "Check this attestation against the store."),
    model_signing: bool = flag("--model-signing", "Sign only the files, in OpenSSF's format."),
    force: bool = options.FORCE,
) -> None:
    """Sign a statement of how an artifact was made, or verify one.

    Both rehash the whole closure. A key's password is asked for, or is read from
    $CASM_KEY_PASSWORD or $COSIGN_PASSWORD.

    \b
    Example:
      casm attest prod/model --key cosign.key -o model.intoto.json
      casm attest prod/model --key cosign.pub --verify model.intoto.json
    """
    if output == "-":
        raise typer.BadParameter("name a file. --json prints the statement.", param_hint="--output")
    if verify is not None and output is None and not (model_signing or force):
        report = with_progress(cas.verify_attestation, session.store, verify, key, name)
        done, advice = "The signature is valid, and the store agrees on", []
    elif verify is None and output is not None and name is not None:
        sign = partial(cas.attest, password=lambda: _password(key), model_signing=model_signing)
        report = with_progress(sign, session.store, name, key, output, force=force)
        done = f"Wrote {output}, which signs"
        advice = ["To check a FILE from `casm get` with no store and no network:"]
        advice.append(f"  {_outside_command(report, key, output, model_signing)}")
    else:
        raise typer.BadParameter("give NAME and -o FILE to sign, or else only --verify FILE.")
    files, objects = counted(len(report.files), "file"), counted(report.checked, "object")
    lines = [f"{done} {files} of {report.id[:12]}. Rehashed {objects}."]
    for reason, count in Counter(report.unchecked.values()).items():
        lines.append(f"Not checked: {counted(count, f'{reason} blob')} upstream.")
    lines += [f"Not known: {gap}" for gap in report.gaps[:_GAPS_TO_SHOW]]
    if len(report.gaps) > _GAPS_TO_SHOW:
        lines.append(f"Not known: {len(report.gaps) - _GAPS_TO_SHOW:,} more, which --json lists.")
    if report.later_notes:
        lines.append(f"Noted since, and not signed: {some_of(report.later_notes)}.")
    session.result(report, *lines, *advice)


def _password(key: str) -> str:
    for variable in ("CASM_KEY_PASSWORD", "COSIGN_PASSWORD"):
        if variable in os.environ:
            return os.environ[variable]
    if not can_ask():
        fail(f"The key {key} needs a password. Set CASM_KEY_PASSWORD, or run this on a terminal.")
    from getpass import getpass

    return getpass(f"Password for {printable(key)}: ")


def _outside_command(report: "cas.Attestation", key: str, output: str, model_signing: bool) -> str:
    beside = f"{os.path.splitext(key)[0]}.pub"
    public = shlex.quote(beside) if os.path.isfile(beside) else "PUBLIC_KEY"
    signature = f"--signature {shlex.quote(output)}"
    if model_signing:  # By default it passes over files such as .gitattributes, which we sign.
        return (
            f"model_signing verify key --public_key {public} {signature} --no-ignore-git-paths FILE"
        )
    file = "FILE"
    if report.largest > _MOST_BYTES_FOR_COSIGN:
        file = '--digestAlg sha256 --digest "$(sha256sum < FILE | cut -c1-64)"'
    return (
        f"cosign verify-blob-attestation --key {public} {signature} "
        f"--type slsaprovenance1 --insecure-ignore-tlog {file}"
    )
