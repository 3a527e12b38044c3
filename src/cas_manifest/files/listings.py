"""The entries of a stored folder, kept small enough to hold those of a whole large tree."""

import marshal
import zlib
from collections.abc import Iterator

from cas_manifest.format.shapes import Entry


class Listing:
    """A folder's entries, in order. With `compress`, a file takes about 45 bytes, and not 300."""

    __slots__ = ("_count", "_entries", "folders", "links", "size")

    def __init__(self, entries: list[Entry], *, compress: bool = False) -> None:
        self.folders = tuple(entry for entry in entries if entry.kind == "folder")
        self.links = tuple(entry for entry in entries if entry.kind == "symlink")
        self.size = sum(entry.size or 0 for entry in entries if entry.kind == "file")
        """The bytes of the folder's own files."""
        self._count = len(entries)
        self._entries: list[Entry] | bytes = entries
        if compress:
            self._entries = zlib.compress(marshal.dumps(list(map(tuple, entries))), 1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        if isinstance(self._entries, list):
            return iter(self._entries)
        return map(Entry._make, marshal.loads(zlib.decompress(self._entries)))
