"""A backend's keys, seen as objects with ids."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cas_manifest.errors import MissingObjectError
from cas_manifest.ids import is_hex
from cas_manifest.parallel import batched
from cas_manifest.stores.absences import Absences
from cas_manifest.stores.backend import Backend, Chunk, Entry
from cas_manifest.stores.hashing import corrupt, verified
from cas_manifest.stores.layout import Layout

_IDS_PER_SEARCH = 50_000


class Stored(NamedTuple):
    """One file of an object. The same bytes can be stored under several extensions."""

    id: str
    extension: str
    size: int
    modified: float = 0.0


Files = dict[str, tuple[Stored, ...]]
"""The files of each id, in order of extension."""


class Objects:
    """Reads, writes and deletes objects. It takes no precautions against gc: `Writer` does."""

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self.backend = backend
        self.layout = layout
        self.absences = Absences(backend, self.find)

    def key(self, stored: Stored) -> str:
        return self.layout.key(stored.id, stored.extension)

    def scan(self, id_prefix: str = "") -> Iterator[Stored]:
        """Every file of every object whose id starts with `id_prefix`, and no other file."""
        return self._parsed(self.backend.list(self.layout.key(id_prefix), self.layout.is_shard))

    def ids_by_shard(self) -> Iterator[tuple[str, list[str]]]:
        """A listing without sizes: each shard's digits, and the sorted names of its files.

        The digits and a name, joined, are an id and its extension.
        """
        for folder, names in self.backend.names(self.layout.is_shard):
            if objects := self.layout.object_names(folder, names):
                yield folder.replace("/", ""), sorted(objects)

    def listing(self) -> Files:
        """The whole store."""
        return _grouped(self.scan(), {})

    def find(self, ids: Iterable[str], *, every: bool = False) -> Files:
        """Those of `ids` that are present. Unless `every`, perhaps with only one file each."""
        length = self.layout.digest_length
        found: Files = {}
        well_formed = sorted(each for each in ids if len(each) == length and is_hex(each))
        for batch in batched(well_formed, _IDS_PER_SEARCH):
            stems = {self.layout.key(each): each for each in batch}
            _grouped(_named(self.backend.find(stems, every=every), stems), found)
        return found

    def read(self, stored: Stored) -> bytes:
        """The verified bytes of a small file, at less cost than `chunks`."""
        key, where = self.key(stored), self.backend.location
        content = self.backend.read(key, stored.size + 1)  # so that one that has grown fails
        if content is None:
            raise MissingObjectError(f"{where}/{key} has gone.")
        if self.layout.new_hash(content.data).hexdigest() != stored.id:
            raise corrupt(stored.id, where)
        return content.data

    def chunks(self, stored: Stored) -> Iterator[Chunk]:
        """The bytes of a file, followed by an `IntegrityError` if they are not its id's."""
        stream = self.backend.stream(self.key(stored), stored.size)
        return verified(stream, stored.id, self.layout, self.backend.location)

    def write(self, stored: Stored, chunks: Iterable[Chunk]) -> None:
        """Write a file from chunks that are known to be right, or that raise if they are not."""
        self.backend.write(self.key(stored), chunks, stored.size)

    def delete(self, files: Iterable[Stored]) -> None:
        self.backend.delete([self.key(stored) for stored in files])

    def _parsed(self, entries: Iterable[Entry]) -> Iterator[Stored]:
        parse = self.layout.parse
        for key, size, modified in entries:
            if parsed := parse(key):
                yield Stored(parsed[0], sys.intern(parsed[1]), size, modified)


def holds(files: Files, wanted: Stored) -> bool:
    """Whether a file is present: there under its extension, and at its size."""
    return any(
        stored.extension == wanted.extension and stored.size == wanted.size
        for stored in files.get(wanted.id, ())
    )


def _named(entries: Iterable[Entry], ids: dict[str, str]) -> Iterator[Stored]:
    # Reusing the caller's id strings saves a hundred megabytes in a million objects.
    for key, size, modified in entries:
        stem, dot, extension = key.partition(".")
        yield Stored(ids[stem], sys.intern(dot + extension), size, modified)


def _grouped(files: Iterable[Stored], into: Files) -> Files:
    for stored in files:
        others = into.get(stored.id)
        into[stored.id] = tuple(sorted({*others, stored})) if others else (stored,)
    return into
