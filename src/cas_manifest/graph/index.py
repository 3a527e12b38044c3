"""The edge index: a store's manifests and their Refs in SQLite, to find what refers to an object.

It is cached in a file that is never changed in place: a new one is renamed over it. So readers need
no lock, writers cannot disturb each other, and a checksum can cover every byte. SQLite itself would
not notice a flipped bit in a row, and would give a wrong answer.
"""

import json
import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from cas_manifest.errors import CasError
from cas_manifest.format.layout import is_hex
from cas_manifest.format.manifest import as_dict, parse_manifest
from cas_manifest.graph.closure import breadth_first
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader

_CHECKSUM_AT = 60  # This is the header's `user_version`, which applications may use freely.
_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 256 * 1024
_SECONDS_BEFORE_ABANDONED = 3600


@dataclass
class Index:
    """An SQLite index of objects and their Refs, for finding what refers to an object.

    Objects that could not be read are listed in `unreadable`, and their Refs are not indexed.
    """

    _reader: Reader
    _database: sqlite3.Connection
    unreadable: dict[str, CasError] = field(default_factory=dict)

    def __contains__(self, object_id: str) -> bool:
        found = self._database.execute("SELECT 1 FROM objects WHERE id = ?", [key_of(object_id)])
        return found.fetchone() is not None or object_id in self.unreadable

    def node(self, object_id: str) -> Node:
        """Return an object's `Node`. For a manifest, the node includes the parsed JSON."""
        row = self._database.execute(
            "SELECT size, manifest FROM objects WHERE id = ?", [key_of(object_id)]
        ).fetchone()
        if row is None:
            unreadable = object_id in self.unreadable
            return Node("unreadable") if unreadable else self._reader.absent(object_id)
        size, data = row
        return Node.of(parse_manifest(data, len(object_id)) if data else None, size)

    def fields(self, manifest_id: str) -> dict[str, Any]:
        """Return the fields of an indexed manifest. Unlike `node`, this looks for no Refs."""
        query = "SELECT manifest FROM objects WHERE id = ?"
        [data] = self._database.execute(query, [key_of(manifest_id)]).fetchone()
        return as_dict(json.loads(data.decode())["value"])

    def objects(self) -> Iterator[tuple[str, str | None, int]]:
        """Yield (id, class name, size) for every readable object. A blob's class name is None."""
        for key, title, size in self._database.execute("SELECT id, title, size FROM objects"):
            yield key.hex(), None if title is None else title.decode(errors="surrogatepass"), size

    def referrers(self, object_id: str) -> list[tuple[str, bool]]:
        """Return (manifest id, is it a BlobRef) for each reference to `object_id`."""
        rows = self._database.execute(
            "SELECT id, opaque FROM edges JOIN objects ON number = parent WHERE child = ?",
            [key_of(object_id)],
        )
        return sorted((key.hex(), bool(opaque)) for key, opaque in rows)

    def dangling(self) -> set[str]:
        """Return the absent or unreadable ids that Refs, other than BlobRefs, point at."""
        query = "SELECT child FROM edges WHERE NOT opaque EXCEPT SELECT id FROM objects"
        return {key.hex() for (key,) in self._database.execute(query)}

    def ancestors(self, targets: Iterable[str]) -> dict[str, str | None]:
        """Find all objects that reach one of `targets` through Refs, nearest first.

        Return {id: the next id on its path to a target}. The targets themselves map to None.
        """
        starts = dict.fromkeys(targets)

        def parents(child: str) -> list[str]:
            # A BlobRef reaches its target and nothing beyond, so it can only be the last step.
            return [oid for oid, opaque in self.referrers(child) if not opaque or child in starts]

        return breadth_first(starts, parents)

    def is_opaque(self, object_id: str, tagged: Container[str]) -> bool:
        """Whether an object is just a user's file, even if its bytes look like a manifest.

        True if BlobRefs point at the object, and no tag or real manifest's plain Ref does.
        """
        pending, seen = [object_id], {object_id}
        while pending:
            current = pending.pop()
            as_blob = self._database.execute(
                "SELECT 1 FROM edges WHERE child = ? AND opaque", [key_of(current)]
            ).fetchone()
            if current in tagged or not as_blob:
                return False
            plain = {parent for parent, opaque in self.referrers(current) if not opaque} - seen
            seen |= plain
            pending += plain
        return True


def key_of(object_id: str) -> bytes:
    """Encode an id as a compact database key. Non-hex text from an old Ref is accepted too."""
    if is_hex(object_id) and len(object_id) % 2 == 0:
        return bytes.fromhex(object_id)
    return b"?" + object_id.encode(errors="surrogatepass")


def load_database(path: Path) -> sqlite3.Connection | None:
    """Open the cached database read-only. None if it is absent or fails its checksum."""
    with suppress(OSError, sqlite3.Error), open(path, "rb") as file:
        stated, actual = _checksums(file)
        if stated == actual:
            return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
    return None


def save_database(database: sqlite3.Connection, path: Path) -> None:
    """Save `database` at `path` atomically. Ignore errors, which only slow the next query."""
    with suppress(OSError, sqlite3.Error):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, staged = tempfile.mkstemp(".tmp", dir=path.parent)
        address = f"{Path(staged).absolute().as_uri()}?nolock=1"
        try:
            with open(descriptor, "r+b") as file:
                with closing(sqlite3.connect(address, uri=True)) as copy:
                    # No sync is needed, because a file that a crash damaged fails its checksum.
                    copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                    database.backup(copy)
                _, checksum = _checksums(file)
                file.seek(_CHECKSUM_AT)
                file.write(checksum)
            os.replace(staged, path)
        finally:
            Path(staged).unlink(missing_ok=True)
        for leftover in path.parent.glob("*.tmp"):
            if leftover.stat().st_mtime < time.time() - _SECONDS_BEFORE_ABANDONED:
                leftover.unlink()


def _checksums(file: IO[bytes]) -> tuple[bytes, bytes]:
    """Return (the checksum stored in the file's header, the one computed from the rest)."""
    checksum = zlib.crc32(file.read(_CHECKSUM_AT))
    stated = file.read(_CHECKSUM_BYTES)
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return stated, checksum.to_bytes(_CHECKSUM_BYTES)
