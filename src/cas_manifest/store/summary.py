"""What the last gc read in a packed bucket, in one file, so that a dry run need not read it again.

Tags and small manifests are not packed, so each costs a request. An entry stands for its file only
while a listing shows the same version (ETag). That cannot reveal a disk that has decayed under the
server, so whatever deletes or verifies must read the files themselves.

The file is zlib-compressed JSON. `objects` has rows of id with extension, ETag, title or null,
size, Refs and BlobRefs. `tags` has rows of name, ETag, id and time.
"""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from cas_manifest.format.layout import INDEX
from cas_manifest.format.manifest import HEAD_BYTES
from cas_manifest.store.base import BaseStore
from cas_manifest.store.packs.table import DamagedError, unreadable_as_damaged
from cas_manifest.store.tags.files import TagEvent, TagFile, tag_key

SUMMARY = f"{INDEX}summary"
_FEWEST_FILES = 32
_MOST_OBJECT_BYTES = 16 * 1024 * 1024
_LEAST_BYTES_COUNTED = 256
_MOST_BYTES = 64 * 1024 * 1024

Outline = tuple[str | None, int, tuple[str, ...], tuple[str, ...]]
"""An object's title (None for a blob), its size, and the targets of its Refs and its BlobRefs."""


class Summary(NamedTuple):
    objects: dict[str, Outline]
    """By id and extension, joined."""
    tags: Mapping[str, TagFile]
    """By key. Each has only its last event, and holds only if its version is the listed one."""


def read_summary(store: BaseStore) -> Summary:
    """Return the summary, without the objects that have changed. A damaged one counts as empty."""
    with (
        suppress(DamagedError, zlib.error, ValueError, TypeError, KeyError, RecursionError),
        unreadable_as_damaged(),
    ):
        if _has_summaries(store) and (content := store.backend.read(SUMMARY, _MOST_BYTES)):
            unpacker = zlib.decompressobj()
            document = json.loads(unpacker.decompress(content.data, _MOST_BYTES))
            if unpacker.eof:  # Only then has zlib compared its checksum.
                versions = dict(_small_files(store))
                objects = {
                    name: (title, size, tuple(refs), tuple(blobs))
                    for name, version, title, size, refs, blobs in document["objects"]
                    if versions.get(name) == version
                }
                return Summary(objects, dict(_tag(*row) for row in document["tags"]))
    return Summary({}, {})


def drop_summary(store: BaseStore) -> None:
    """Delete the summary for an erase: it quotes a user's file that looks like a manifest."""
    if _has_summaries(store):
        store.backend.delete([SUMMARY])


def _tag(name: str, version: str, target: str | None, time: str) -> tuple[str, TagFile]:
    event = TagEvent(target, datetime.fromisoformat(time), "", "")
    return tag_key(name), TagFile(name, (event,), version)


class SummaryWriter:
    """Writes the summary for gc. Call `note_versions` before reading the objects."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self.versions: dict[str, str] = {}
        """The version of each object that fits in the summary, by id and extension."""

    def note_versions(self, objects: int) -> None:
        """List the versions, if a store of so many `objects` is worth it."""
        # Taken afterwards, a version could be that of damage done since the object was read.
        if _has_summaries(self._store) and objects >= _FEWEST_FILES:
            self.versions = dict(_small_files(self._store))

    def write(self, objects: Iterable[tuple[str, Outline]], tags: Iterable[TagFile]) -> None:
        """Replace the summary. A refusal is ignored, since it only slows the next dry run."""
        if not _has_summaries(self._store):
            return
        document: dict[str, list[object]] = {
            "objects": [(name, self.versions[name], *outline) for name, outline in objects],
            "tags": [
                (tag.name, tag.version, tag.id, tag.events[-1].time.isoformat())
                for tag in tags
                if tag.id and isinstance(tag.version, str)
            ],
        }
        with suppress(DamagedError), unreadable_as_damaged():
            if len(document["objects"]) + len(document["tags"]) < _FEWEST_FILES:
                self._store.backend.delete([SUMMARY])
            else:
                data = zlib.compress(json.dumps(document).encode())
                self._store.backend.write(SUMMARY, [data], len(data))


def _has_summaries(store: BaseStore) -> bool:
    return store.objects.packed and store.objects.remote


def _small_files(store: BaseStore) -> Iterator[tuple[str, str]]:
    """Yield (id and extension, version) for small loose objects, as many as fit in a summary."""
    room, layout = _MOST_OBJECT_BYTES, store.layout
    # The quick listing of a whole bucket shows neither versions nor what is archived.
    parts = (store.backend.list(layout.key(f"{digit:x}"), layout.is_shard) for digit in range(16))
    for key, size, _, version, archived in itertools.chain.from_iterable(parts):
        parsed = layout.parse(key)
        # Only an object of this size is always read whole, and so checked against its id.
        if parsed and size <= HEAD_BYTES and archived is False and isinstance(version, str):
            if (room := room - max(size, _LEAST_BYTES_COUNTED)) < 0:
                return
            yield "".join(parsed), version
