"""Which object a note is about, and reading the notes of many artifacts at once."""

from collections.abc import Callable, Iterable

from cas_manifest.format.shapes import content_of, shape_of, value_of
from cas_manifest.graph.nodes import Node
from cas_manifest.store.base import BaseStore
from cas_manifest.store.notes import Note, in_force, read_notes


def subject_of(object_id: str, node_of: Callable[[str], Node]) -> str:
    """Return the id under which an artifact's notes lie.

    An Output stands for its value, and a File for its bytes. So a note is seen by every name that
    leads to the same content: a run's tag, the value's id, or a path in a folder.
    """
    object_id, manifest = value_of(object_id, lambda oid: node_of(oid).manifest)
    shape = shape_of(manifest)
    content = content_of(manifest) if shape.is_file or shape.is_output else None
    return content.id if content else object_id


def current_notes(
    store: BaseStore, ids: Iterable[str], node_of: Callable[[str], Node]
) -> dict[str, list[Note]]:
    """Return the notes in force, oldest first, for those of `ids` that have any.

    It takes at most 17 requests. `node_of` gives nodes with their manifests, from a walk that has
    read them already. A message is a note with an empty key. Any other key comes once, unless
    its values are in conflict.
    """
    subjects = {oid: subject_of(oid, node_of) for oid in ids}
    notes = read_notes(store, set(subjects.values()))
    current = {oid: in_force(notes[key]) for oid, key in subjects.items() if key in notes}
    return {oid: found for oid, found in current.items() if found}


def values_in(notes: Iterable[Note]) -> dict[str, str]:
    """Return {key: value} for notes that are in force, without the messages.

    Values in conflict are joined by ` | `, so that a caller's test for either one fails.
    """
    values: dict[str, str] = {}
    for note in notes:
        if note.key and note.value is not None:
            earlier = f"{values[note.key]} | " if note.key in values else ""
            values[note.key] = earlier + note.value
    return values
