"""Updating the edge index, a local SQLite cache of which manifests refer to which objects.

Objects never change, so a listing shows what the index lacks and what it must forget. The index
keeps a hash of the file names in each shard (a folder of objects, such as `ab/`), and compares
names only where that hash differs.

Three tables hold objects that may have to be read later:
- `watched`: large objects that were taken for blobs by their first bytes, and that no BlobRef
  confirms. One may be a damaged manifest, so it is read again when its files change.
- `unparsed`: large files that start like a manifest. One is parsed once a tag or a Ref names it.
- `unread`: blobs that were known from a BlobRef. One is read once a tag or a Ref names it.
"""

import hashlib
import heapq
import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import CasError, StoreError
from cas_manifest.format.manifest import HEAD_BYTES, Manifest
from cas_manifest.format.shapes import Shape
from cas_manifest.graph.index import Index, key_of, load_database, save_database
from cas_manifest.graph.nodes import Node, Nodes
from cas_manifest.graph.reader import Reader
from cas_manifest.settings import Settings
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Listing, Stored
from cas_manifest.support.ids import IdMap, IdSet
from cas_manifest.support.parallel import batched_by_size
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import counted
from cas_manifest.support.waiting import log

_SCHEMA_VERSION = 4
_SCHEMA = """
CREATE TABLE shards (shard TEXT PRIMARY KEY, fingerprint BLOB) WITHOUT ROWID;
CREATE TABLE objects (
    number INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, size INTEGER, title BLOB, manifest BLOB
);
CREATE TABLE edges (
    child BLOB, parent INTEGER, opaque INTEGER, PRIMARY KEY (child, parent, opaque)
) WITHOUT ROWID;
CREATE TABLE watched (id BLOB PRIMARY KEY, stamp TEXT) WITHOUT ROWID;
CREATE TABLE unparsed (id BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE unread (id BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_IDS_PER_READ = 2000
_BYTES_PER_READ = 4 * 1024 * 1024
_GUESSES_PER_READ = 32
_MOST_GUESSES_RANKED = 50_000
_KIB_IN_MEMORY = 32 * 1024
_SECONDS_PER_TICK = 2.0  # S3 keeps times in whole seconds, and FAT in steps of two.


def index_path(store: Store) -> Path:
    """Return the path of the store's cached index. Each schema and layout has its own file."""
    shape = f"{store.layout.depth}x{store.layout.width}-{store.layout.digest_length}"
    folder = Settings().cache_folder("index", store.identity)
    return Path(folder, f"v{_SCHEMA_VERSION}-{shape}.sqlite")


@contextmanager
def open_index(
    store: Store, named: Collection[str], progress: ProgressCallback | None = None
) -> Iterator[Index]:
    """Update and yield the index of the Refs in `store`. Only objects new to it are read.

    `named` holds ids, such as tags' targets, to parse as manifests even if BlobRefs point at them.
    """
    path = index_path(store)
    with closing(load_database(path) or _empty()) as saved:
        changes = _changes(store, saved)
        is_behind = changes.fingerprints or _among(saved, "unread", named)
        if not (is_behind or any(_to_parse(store, saved, named))):
            yield Index(Reader(store), saved)
            return
        with _working_copy(saved) as database:
            try:
                unreadable = _IndexUpdate(store, database, changes, progress).run(named)
            finally:  # Save even after an interruption, so that the work is not repeated.
                if database.total_changes:
                    save_database(database, path)
            if unreadable:
                log.warning(
                    "The answer may be incomplete, because %s cannot be read. %s",
                    counted(len(unreadable), "object"),
                    unreadable[min(unreadable)],
                )
            yield Index(Reader(store), database, unreadable)


@contextmanager
def _working_copy(saved: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Yield a copy of `saved`. SQLite moves it to a temporary file only if it outgrows memory."""
    with closing(sqlite3.connect("")) as database:
        try:
            database.execute(f"PRAGMA cache_size = -{_KIB_IN_MEMORY}")
            saved.backup(database)
            yield database
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"Cannot build the index of this store in a temporary file: {error}. "
                "Set TMPDIR to a folder with more room."
            ) from error


def _empty() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    return database


class _Changes(NamedTuple):
    """How the shards (folders of objects, such as `ab/`) differ from what the index has."""

    fingerprints: dict[str, bytes | None]
    """By shard. None for one that is now empty."""
    new: IdSet
    gone: IdSet


def _changes(store: Store, database: sqlite3.Connection) -> _Changes:
    def known(shard: str) -> set[str]:
        bounds = [key_of(shard.ljust(store.layout.digest_length, digit)) for digit in "0f"]
        rows = database.execute("SELECT id FROM objects WHERE id BETWEEN ? AND ?", bounds)
        return {key.hex() for (key,) in rows}

    fingerprints = dict(database.execute("SELECT shard, fingerprint FROM shards"))
    rewritten, changes = _rewritten(store, database), _Changes({}, IdSet(), IdSet())
    for shard, names in store.objects.ids_by_shard():
        stale = rewritten.get(shard, set())
        fingerprint = hashlib.sha256(os.fsencode("/".join(names))).digest()
        if fingerprints.pop(shard, None) != fingerprint or stale:
            listed, before = {shard + name.partition(".")[0] for name in names}, known(shard)
            changes.fingerprints[shard] = fingerprint
            changes.new.update(listed - (before - stale))
            changes.gone.update(before - (listed - stale))
    for shard in fingerprints:
        changes.fingerprints[shard] = None
        changes.gone.update(known(shard))
    return changes


def _rewritten(store: Store, database: sqlite3.Connection) -> dict[str, set[str]]:
    """Return {shard: ids} for suspected damaged manifests whose files have since changed."""
    before = {key.hex(): stamp for key, stamp in database.execute("SELECT * FROM watched")}
    now, shards = _stamps(store, before), dict[str, set[str]]()
    for oid, stamp in before.items():
        if stamp is None or now.get(oid) != stamp:
            shards.setdefault(store.layout.shard_of(oid), set()).add(oid)
    return shards


def _stamps(store: Store, ids: Iterable[str], before: float = math.inf) -> dict[str, str]:
    """Return {id: its files' sizes and mtimes as text}, for objects older than `before`."""
    return {
        oid: repr([(file.extension, file.size, file.modified) for file in files])
        for oid, files in store.objects.find(ids, every=True).items()
        if all(stored.modified < before for stored in files)
    }


def _among(database: sqlite3.Connection, table: str, ids: Iterable[str]) -> IdSet:
    query = f"SELECT 1 FROM {table} WHERE id = ?"
    return IdSet(oid for oid in ids if database.execute(query, [key_of(oid)]).fetchone())


def _to_parse(store: Store, database: sqlite3.Connection, named: Collection[str]) -> Iterator[str]:
    """Yield the large, still unparsed objects that a tag or Ref treats as manifests."""
    rows = database.execute("SELECT id FROM unparsed JOIN objects USING (id) ORDER BY size")
    ids = [key.hex() for (key,) in rows]
    index, tagged = Index(Reader(store), database), set(named)
    return (oid for oid in ids if not index.is_opaque(oid, tagged))


@dataclass
class _IndexUpdate:
    """Adds new objects to a working copy of the index, and removes deleted ones."""

    store: Store
    database: sqlite3.Connection
    changes: _Changes
    progress: ProgressCallback | None

    def __post_init__(self) -> None:
        self._new = self.changes.new
        self._meter = Meter(self.progress, "Indexing", len(self._new))
        self._reader = Reader(self.store, visit=self._keep)
        self._manifests: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._known_blobs = IdMap[int | None]()

    def run(self, named: Collection[str]) -> dict[str, CasError]:
        """Apply the changes, and return the errors of the objects that could not be read."""
        database, started = self.database, time.monotonic()
        gone = self.changes.gone
        with database:
            # Clear the shards' hashes first, so that an interrupted update is finished next time.
            self._mark_incomplete(self.changes.fingerprints)
            _forget(database, gone)
        files = self._reader.listing = self.store.objects.find_into(Listing(), self._new)
        self._failed = self._new - files.keys()
        self._new -= self._failed

        self._follow(named, sure=True)
        if gone:  # A blob that was never read must be read now, if the last BlobRef to it has gone.
            query = "SELECT id FROM unread EXCEPT SELECT child FROM edges WHERE opaque"
            self._follow(IdSet(key.hex() for (key,) in database.execute(query)), sure=False)
        # Try likely manifests first: they have no extension, and are newer than their blobs.
        firsts = (files[oid][0].as_a_file() for oid in self._new)
        loose = (file for file in firsts if not file.packed)
        likely = heapq.nsmallest(_MOST_GUESSES_RANKED, loose, lambda f: (f.extension, -f.modified))
        order = chain((file.id for file in likely), self._new.copy())
        guesses = (oid for oid in order if oid in self._new)
        while some := list(islice(guesses, _GUESSES_PER_READ)):
            self._follow(some, sure=False)
        # A manifest that is parsed now may hold a plain Ref to one that was passed over.
        while oid := next(_to_parse(self.store, database, named), None):
            self._follow([oid], sure=True)
        with database:
            self._mark_complete(time.monotonic() - started)
        return self._reader.errors

    def _follow(self, ids: Collection[str], *, sure: bool) -> None:
        """Read `ids` and all that they reach, and add them to the index.

        Set `sure` if a tag or Ref names `ids`. Without it, large objects are left unparsed, since
        they may be users' JSON files rather than manifests.
        """
        levels = deque([(ids, sure)])
        while levels:
            ids, sure = levels.popleft()
            onward: dict[bool, set[str]] = {True: set(), False: set()}
            due = self._due(ids, sure)
            for batch in batched_by_size(due, self._size, _IDS_PER_READ, _BYTES_PER_READ):
                nodes = self._reader.read(batch, cautious=not sure)
                for node in nodes.values():
                    onward[sure or Shape(node.type or "").is_built_in].update(node.refs)
                self._store_nodes(nodes)
            levels += [(refs, is_sure) for is_sure, refs in onward.items() if refs]

    def _size(self, oid: str) -> int:
        """Return how many of an object's bytes a read may keep in memory."""
        files = map(Stored.as_a_file, self._reader.listing.get(oid, ())[:1])
        return sum(file.size for file in files if not (file.packed or file.extension))

    def _due(self, ids: Collection[str], sure: bool) -> IdSet:
        """Return the `ids` that still need reading, and take them off the pending lists."""
        tables = ("unread", "unparsed") if sure else ("unread",)
        again = IdSet(oid for table in tables for oid in _among(self.database, table, ids))
        if again:
            _forget(self.database, again, leaves=True)
            self._mark_incomplete(map(self.store.layout.shard_of, again))
        new = self._new.intersection(ids)
        self._new -= new
        return again.union(new)

    def _store_nodes(self, nodes: Nodes) -> None:
        database, files = self.database, self._reader.listing
        blobs = self._new.intersection(blob for node in nodes.values() for blob in node.blobs)
        self._new -= blobs
        with database:
            for oid, node in nodes.items():
                if node.size is None:
                    self._failed.add(oid)
                else:
                    _add(database, oid, node, self._manifests.pop(oid, None))
            sizes = [(key_of(oid), files[oid][0].size) for oid in blobs]
            database.executemany("INSERT INTO objects VALUES (NULL, ?, ?, NULL, NULL)", sizes)
            database.executemany("INSERT INTO unread VALUES (?)", ([key] for key, _ in sizes))
        self._meter.add(len(nodes) + len(blobs))

    def _keep(self, oid: str, data: bytes, manifest: Manifest | None) -> None:
        if manifest:
            self._manifests[oid] = data
            large = (link for link in manifest.links if (link.blob_size or 0) > HEAD_BYTES)
            with self._lock:
                self._known_blobs.update((link.id, link.blob_size) for link in large)

    def _mark_incomplete(self, shards: Iterable[str]) -> None:
        rows = [[shard] for shard in set(shards)]
        self.database.executemany("INSERT OR IGNORE INTO shards VALUES (?, NULL)", rows)
        self.database.executemany(
            "UPDATE shards SET fingerprint = NULL WHERE shard = ? AND fingerprint NOT NULL", rows
        )

    def _mark_complete(self, seconds_taken: float) -> None:
        """Record which shards are now fully indexed, and the mtimes of the `watched` objects."""
        store, database = self.store, self.database
        database.executemany(
            "DELETE FROM watched WHERE id = (SELECT id FROM objects WHERE id = ? AND size = ?)",
            ((key_of(oid), size) for oid, size in self._known_blobs.items()),
        )
        rows = database.execute("SELECT id FROM watched WHERE stamp IS NULL").fetchall()
        # Skip files written just before this update. Mtimes are coarse, so such a file could change
        # again and keep its mtime.
        began = store.objects.now() - seconds_taken if rows else 0.0
        stamps = _stamps(store, (key.hex() for (key,) in rows), began - _SECONDS_PER_TICK)
        database.executemany(
            "REPLACE INTO watched VALUES (?, ?)", ((key_of(oid), stamps[oid]) for oid in stamps)
        )
        incomplete = set(map(store.layout.shard_of, self._failed))
        for shard, fingerprint in self.changes.fingerprints.items():
            if fingerprint is None:
                database.execute("DELETE FROM shards WHERE shard = ?", [shard])
            elif shard not in incomplete:
                database.execute("REPLACE INTO shards VALUES (?, ?)", [shard, fingerprint])


def _add(database: sqlite3.Connection, oid: str, node: Node, data: bytes | None) -> None:
    title = None if node.type is None else node.type.encode(errors="surrogatepass")
    number = database.execute(
        "INSERT INTO objects VALUES (NULL, ?, ?, ?, ?)", [key_of(oid), node.size, title, data]
    ).lastrowid
    edges = [(key_of(child), number, False) for child in node.refs]
    edges += [(key_of(child), number, True) for child in node.blobs]
    database.executemany("INSERT OR IGNORE INTO edges VALUES (?, ?, ?)", edges)
    if node.kind == "unparsed":
        database.execute("REPLACE INTO unparsed VALUES (?)", [key_of(oid)])
    elif data is None and (node.size or 0) > HEAD_BYTES:
        database.execute("REPLACE INTO watched VALUES (?, NULL)", [key_of(oid)])


def _forget(database: sqlite3.Connection, ids: Collection[str], *, leaves: bool = False) -> None:
    for table in ("objects", "watched", "unparsed", "unread"):
        database.executemany(f"DELETE FROM {table} WHERE id = ?", ([key_of(oid)] for oid in ids))
    if ids and not leaves:
        database.execute("DELETE FROM edges WHERE parent NOT IN (SELECT number FROM objects)")
