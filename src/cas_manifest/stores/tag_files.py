"""The stored form of a tag: one file with its name and its whole history.

Deleting a tag adds an event and keeps the file. Every change is thus one conditional write, which
S3 servers honour more reliably than a conditional delete.
"""

import json
from datetime import datetime
from typing import NamedTuple

from cas_manifest.errors import FormatError, InvalidInputError
from cas_manifest.ids import is_hex
from cas_manifest.parallel import map_parallel
from cas_manifest.stores.base import Store
from cas_manifest.stores.tag_names import TAGS, check_tag_name, tag_key


class TagEvent(NamedTuple):
    """One change of a tag. `id` is None where it was deleted."""

    id: str | None
    time: datetime
    by: str
    token: str
    """Unique, so that a writer whose answer was lost can recognise its own change."""


class TagFile(NamedTuple):
    name: str
    events: tuple[TagEvent, ...] = ()
    version: object | None = None

    @property
    def id(self) -> str | None:
        return self.events[-1].id if self.events else None

    def encode(self) -> bytes:
        history = [event._asdict() | {"time": event.time.isoformat()} for event in self.events]
        return json.dumps({"name": self.name, "history": history}).encode()


def read_tag(store: Store, name: str) -> TagFile:
    """A tag's file, which is empty if there never was such a tag."""
    try:
        check_tag_name(name, store.layout)
    except InvalidInputError:
        return TagFile(name)
    return _read(store, tag_key(name)) or TagFile(name)


def read_tags(store: Store) -> dict[str, str]:
    """The id of every tag, by name. One unreadable tag raises: it could point at anything."""
    backend = store.backend
    keys = [entry.key for entry in backend.list(TAGS)]
    keys = [key for key in keys if not key.endswith("/") and not key.startswith(f"{TAGS}.")]
    files = map_parallel(lambda key: _read(store, key), keys, backend.workers)
    return dict(sorted((file.name, file.id) for file in files if file and file.id))


def _is_sound(event: TagEvent) -> bool:
    return (event.id is None or bool(is_hex(event.id))) and isinstance(event.by, str)


def _read(store: Store, key: str) -> TagFile | None:
    content = store.backend.read(key)
    if content is None:
        return None
    try:
        document = json.loads(content.data)
        events = tuple(
            TagEvent(each["id"], datetime.fromisoformat(each["time"]), each["by"], each["token"])
            for each in document["history"]
        )
        file = TagFile(document["name"], events, content.version)
        if not events or tag_key(file.name) != key or not all(map(_is_sound, events)):
            raise ValueError("it does not hold this tag")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"The tag file {key} in {store.location} is unreadable. Restore it from a backup, "
            "or remove it and set the tag again."
        ) from error
    return file
