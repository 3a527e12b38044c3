"""What an edit and a merge share: their report, their Run, and the warning about notes."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import RUN
from cas_manifest.format.writing import encode_output, required_run_fields
from cas_manifest.store.notes import in_force, read_notes
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.pickles import public
from cas_manifest.support.text import Report, TextTable, some_of
from cas_manifest.support.waiting import log

_OUTPUT_NAME = "folder"


@public
@dataclass(frozen=True)
class EditReport(Report):
    """The result of an edit or a merge."""

    id: str
    """The new version: a folder, or an Output that holds it."""
    folder: str
    """The id that a put of the same files gives."""
    changed: bool
    """Whether the files differ from those of the version that was edited, or merged into."""
    tag: str | None = None
    base: str | None = None
    """The version that was edited, or the one that both sides of a merge came from."""
    settled: tuple[str, ...] = ()
    """The paths of a merge's conflicts that `prefer` settled."""

    def table(self) -> TextTable:
        return (), [(self.tag or "id", self.id), *(("settled", path) for path in self.settled)]


def record_step(
    store: Store,
    tx: Transaction,
    folder: str,
    *,
    step: str,
    params: dict[str, Any],
    inputs: Mapping[str, tuple[str, str]],
    tag: str | None,
) -> str:
    """Store a Run that made `folder`, and return the id of its Output.

    `inputs` maps a name to an artifact that `tx` protects, and the path that was taken from it.
    Their tags are not recorded: an edit is not out of date because a branch has moved on.
    """
    now, ids = datetime.now(UTC), {name: target for name, (target, _) in inputs.items()}
    fields = required_run_fields(step, params, ids, now, now) | {
        "environment": {
            "python": platform.python_version(),
            "host": platform.node(),
            "packages": {},
        },
        "source_gaps": {},  # It ran none of the user's code, so none is lacking.
        "input_parts": {name: part for name, (_, part) in inputs.items() if part},
        "output_tags": {_OUTPUT_NAME: [tag] if tag else []},
    }
    run = Stored.of(run_data := encode_manifest(RUN, fields), store.layout)
    output = Stored.of(data := encode_output(folder, run.id, _OUTPUT_NAME), store.layout)
    tx.put_manifests([{run: run_data}, {output: data}])
    return output.id


def warn_of_notes_left(store: Store, earlier: set[str], folder: str) -> None:
    """Say which notes of the `earlier` folders the new one lacks, as it has no lineage to them.

    They are not copied: a licence of the old files says nothing of the new ones.
    """

    def texts(subjects: set[str]) -> set[str]:
        notes = read_notes(store, subjects).values()
        return {note.text for said in notes for note in in_force(said) if note.key}

    if (old := texts(earlier)) and (lacking := old - texts({folder})):
        log.warning(
            "The new version has files from folders with %s. Notes stay with the version that "
            "they are on, so add those that still hold with `casm note`.",
            some_of(sorted(lacking)),
        )
