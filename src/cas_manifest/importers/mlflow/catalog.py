"""What earlier imports brought, in tagged manifests that also keep it all from gc.

Each is a `cas.Import`, with `details`, and with `records` that hold Refs by MLflow's ids.

An imported Run has `details` too: its `parent`, `tags`, `datasets` and `models`, the ids of its
folders in `files`, and in `incomplete` the names of those that lack files.
"""

from dataclasses import dataclass
from typing import Any

from cas_manifest.errors import TagConflictError
from cas_manifest.format.manifest import as_dict, encode_manifest, find_links
from cas_manifest.format.shapes import IMPORT
from cas_manifest.graph.names import check_settable
from cas_manifest.graph.reader import read_node
from cas_manifest.operations.tag import Tags
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import read_tag

MESSAGE = "imported from MLflow"
"""The message of each change that the import makes to a tag. It tells them from a user's."""


@dataclass
class Catalog:
    """The records of one experiment, or of the registry, by MLflow's ids."""

    tag: str
    id: str | None
    details: dict[str, Any]
    records: dict[str, Any]

    @classmethod
    def read(cls, store: Store, tag: str) -> "Catalog":
        check_settable(store, tag)
        if (target := read_tag(store, tag).id) is None:
            return cls(tag, None, {}, {})
        manifest = read_node(store, target).manifest
        if manifest is None or manifest.title != IMPORT:
            raise TagConflictError(f"The tag {tag!r} is not at an import. Rename or delete it.")
        details, records = (as_dict(manifest.value.get(key)) for key in ("details", "records"))
        return cls(tag, target, details, records)

    def save(self, store: Store) -> None:
        fields = {"details": self.details, "records": dict(sorted(self.records.items()))}
        if store.layout.id_of(encode_manifest(IMPORT, fields)) != self.id:
            with store.transaction(sync=True):
                new = put_fields(store, IMPORT, fields)
                Tags(store).compare_and_set(self.tag, self.id, new, message=MESSAGE)
            self.id = new


def put_fields(store: Store, title: str, fields: dict[str, Any]) -> str:
    with store.transaction() as tx:
        links = find_links(fields, store.layout.digest_length)
        return str(tx.put_manifest(encode_manifest(title, fields), links, title).id)


def follow_tag(store: Store, name: str, target: str | None) -> bool:
    """Point a tag where MLflow does, or delete it for None, and return whether it changed.

    A user's change stands. If MLflow has changed too, that raises `TagConflictError`.
    """
    file = read_tag(store, name)
    imported = next((event.id for event in file.events[::-1] if event.message == MESSAGE), None)
    if target in (file.id, imported):
        return False
    if file.id != imported:
        advice = f"casm tag {name} {target}" if target else f"casm tag --delete {name}"
        raise TagConflictError(f"Someone changed this tag here. To follow MLflow: {advice}")
    Tags(store).compare_and_set(name, file.id, target, message=MESSAGE)
    return True
