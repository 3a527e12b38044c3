"""The edge index: a store's manifests and their edges, for questions that run against the Refs.

Objects never change, so the listing alone shows what the index lacks and what it must forget. It
keeps a fingerprint of each shard's names, and looks closer only where that has changed.

A large object is judged by its head alone, so it may be a damaged manifest that is repaired later.
Unless a BlobRef vouches for it, it is `watched`, and is read again when its files have changed.
A large file that only opens like a manifest stays `unparsed` until a tag or a plain Ref names it.
Manifests are read before their blobs, so most blobs stay `unread` on the same terms.
"""

import hashlib
import math
import os
import sqlite3
import time
from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import CasError
from cas_manifest.format.ids import is_hex
from cas_manifest.format.manifest import HEAD_BYTES, Manifest, parse_manifest
from cas_manifest.graph import index_file
from cas_manifest.graph.reader import Node, Reader
from cas_manifest.stores.base import Store
from cas_manifest.support.local_paths import user_cache_folder
from cas_manifest.support.parallel import batched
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
_GUESSES_PER_READ = 32
_SECONDS_PER_TICK = 2.0  # S3 keeps times in whole seconds, and FAT in twos


def index_path(store: Store) -> Path:
    """Named by schema and layout: another version may share it, and a store may be made anew."""
    shape = f"{store.layout.depth}x{store.layout.width}-{store.layout.digest_length}"
    return Path(user_cache_folder("index", store.identity), f"v{_SCHEMA_VERSION}-{shape}.sqlite")


class Index:
    """A store as it was just listed. `unreadable` holds the objects whose edges are unknown."""

    def __init__(
        self, store: Store, database: sqlite3.Connection, unreadable: dict[str, CasError]
    ) -> None:
        self.unreadable = unreadable
        self._database = database
        self._digest_length = store.layout.digest_length
        self._reader = Reader(store)

    def __contains__(self, object_id: str) -> bool:
        found = self._database.execute("SELECT 1 FROM objects WHERE id = ?", [_key(object_id)])
        return found.fetchone() is not None or object_id in self.unreadable

    def node(self, object_id: str) -> Node:
        """An object as a root or a plain Ref finds it, with its manifest."""
        row = self._database.execute(
            "SELECT size, manifest FROM objects WHERE id = ?", [_key(object_id)]
        ).fetchone()
        if row is None:
            unreadable = object_id in self.unreadable
            return Node("unreadable") if unreadable else self._reader.absent(object_id)
        size, data = row
        manifest = parse_manifest(data, self._digest_length) if data else None
        if manifest is None:
            return Node("blob", None, size)
        refs = tuple(link.id for link in manifest.links if link.blob_size is None)
        blobs = tuple(link.id for link in manifest.links if link.blob_size is not None)
        return Node("manifest", manifest.title, size, refs, blobs, manifest)

    def objects(self) -> Iterator[tuple[str, str | None, int]]:
        """The id, title and size of every readable object. A blob has no title."""
        for key, title, size in self._database.execute("SELECT id, title, size FROM objects"):
            yield key.hex(), None if title is None else title.decode(errors="surrogatepass"), size

    def referrers(self, object_id: str) -> list[tuple[str, bool]]:
        """Each manifest that refers to an object, and whether it does so by a BlobRef."""
        rows = self._database.execute(
            "SELECT id, opaque FROM edges JOIN objects ON number = parent WHERE child = ?",
            [_key(object_id)],
        )
        return sorted((key.hex(), bool(opaque)) for key, opaque in rows)

    def dangling(self) -> set[str]:
        """The targets of plain Refs that are absent or unreadable."""
        query = "SELECT child FROM edges WHERE NOT opaque EXCEPT SELECT id FROM objects"
        return {key.hex() for (key,) in self._database.execute(query)}

    def ancestors(self, targets: Iterable[str]) -> dict[str, str | None]:
        """All whose closure holds a target, nearest first, each with its next step towards it."""
        towards: dict[str, str | None] = dict.fromkeys(targets)
        queue = deque(towards)
        while queue:
            current = queue.popleft()
            for parent, opaque in self.referrers(current):
                # A BlobRef reaches its target and nothing beyond, so it can only be the last step.
                if parent not in towards and (not opaque or towards[current] is None):
                    towards[parent] = current
                    queue.append(parent)
        return towards

    def is_opaque(self, object_id: str, tagged: Container[str]) -> bool:
        """Whether an object is only someone's file, whatever it looks like.

        That is so if BlobRefs lead to it, and neither a tag nor the plain Ref of an artifact does.
        """
        pending, seen = [object_id], {object_id}
        while pending:
            current = pending.pop()
            as_blob = self._database.execute(
                "SELECT 1 FROM edges WHERE child = ? AND opaque", [_key(current)]
            ).fetchone()
            if current in tagged or not as_blob:
                return False
            plain = {parent for parent, opaque in self.referrers(current) if not opaque} - seen
            seen |= plain
            pending += plain
        return True


@contextmanager
def open_index(
    store: Store, named: Collection[str], progress: ProgressCallback | None = None
) -> Iterator[Index]:
    """The index of `store`, brought up to date. Only objects that are new to it are read.

    `named` are the tags' targets, and any others that count as manifests if they read as such.
    """
    path = index_path(store)
    with closing(index_file.open_sound(path) or _empty()) as saved:
        changes = list(_changes(store, saved))
        if not (changes or _among(saved, "unread", named) or any(_to_parse(store, saved, named))):
            yield Index(store, saved, {})
            return
        with closing(sqlite3.connect(":memory:")) as database:
            saved.backup(database)
            try:
                unreadable = _apply(store, database, changes, named, progress)
            finally:  # what was read before an interruption need not be read again
                if database.total_changes:
                    index_file.save(database, path)
            if unreadable:
                log.warning(
                    "The answer may be incomplete, because %s cannot be read. %s",
                    counted(len(unreadable), "object"),
                    unreadable[min(unreadable)],
                )
            yield Index(store, database, unreadable)


def _empty() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    return database


class _Change(NamedTuple):
    shard: str
    fingerprint: bytes | None
    """None for a shard that is now empty."""
    new: set[str]
    gone: set[str]


def _changes(store: Store, database: sqlite3.Connection) -> Iterator[_Change]:
    def known(shard: str) -> set[str]:
        bounds = [_key(shard.ljust(store.layout.digest_length, digit)) for digit in "0f"]
        rows = database.execute("SELECT id FROM objects WHERE id BETWEEN ? AND ?", bounds)
        return {key.hex() for (key,) in rows}

    fingerprints = dict(database.execute("SELECT shard, fingerprint FROM shards"))
    rewritten = _rewritten(store, database)
    for shard, names in store.objects.ids_by_shard():
        stale = rewritten.get(shard, set())
        fingerprint = hashlib.sha256(os.fsencode("/".join(names))).digest()
        if fingerprints.pop(shard, None) != fingerprint or stale:
            listed, before = {shard + name.partition(".")[0] for name in names}, known(shard)
            yield _Change(shard, fingerprint, listed - (before - stale), before - (listed - stale))
    for shard in fingerprints:
        yield _Change(shard, None, set(), known(shard))


def _rewritten(store: Store, database: sqlite3.Connection) -> dict[str, set[str]]:
    """By shard, the watched objects whose files are not those that were read."""
    before = {key.hex(): stamp for key, stamp in database.execute("SELECT * FROM watched")}
    now, shards = _stamps(store, before), dict[str, set[str]]()
    for each, stamp in before.items():
        if stamp is None or now.get(each) != stamp:
            shards.setdefault(store.layout.shard_of(each), set()).add(each)
    return shards


def _stamps(store: Store, ids: Iterable[str], before: float = math.inf) -> dict[str, str]:
    """What changes when a file is rewritten, for the objects that were last written `before`."""
    return {
        each: repr([stored[1:4] for stored in files])
        for each, files in store.objects.find(ids, every=True).items()
        if all(stored.modified < before for stored in files)
    }


def _among(database: sqlite3.Connection, table: str, ids: Iterable[str]) -> list[str]:
    query = f"SELECT 1 FROM {table} WHERE id = ?"
    return [each for each in ids if database.execute(query, [_key(each)]).fetchone()]


def _to_parse(store: Store, database: sqlite3.Connection, named: Collection[str]) -> Iterator[str]:
    """The unparsed objects that are more than someone's file, judged in turn, smallest first."""
    rows = database.execute("SELECT id FROM unparsed JOIN objects USING (id) ORDER BY size")
    ids = [key.hex() for (key,) in rows]
    index, tagged = Index(store, database, {}), set(named)
    return (each for each in ids if not index.is_opaque(each, tagged))


def _apply(
    store: Store,
    database: sqlite3.Connection,
    changes: Collection[_Change],
    named: Collection[str],
    progress: ProgressCallback | None,
) -> dict[str, CasError]:
    """Make the changes, and give the objects that could not be read."""
    with database:
        # Until a shard is complete it has no fingerprint, so an interruption loses nothing.
        unsettled = [[change.shard] for change in changes]
        database.executemany("INSERT OR IGNORE INTO shards VALUES (?, NULL)", unsettled)
        database.executemany(
            "UPDATE shards SET fingerprint = NULL WHERE shard = ? AND fingerprint NOT NULL",
            unsettled,
        )
        _forget(database, [each for change in changes for each in change.gone])

    manifests: dict[str, bytes] = {}
    vouched: set[tuple[str, int | None]] = set()

    def keep(object_id: str, data: bytes, manifest: Manifest | None) -> None:
        if manifest:
            manifests[object_id] = data
            large = (link for link in manifest.links if (link.blob_size or 0) > HEAD_BYTES)
            vouched.update((link.id, link.blob_size) for link in large)

    new = {each for change in changes for each in change.new}
    meter = Meter(progress, "Indexing", len(new))
    reader, failed, started = Reader(store, visit=keep), set[str](), time.monotonic()
    files = reader.listing = store.objects.find(new)
    # Newest first, because a manifest is written after its blobs. One has no extension.
    guesses = iter(sorted(files, key=lambda it: (files[it][0].extension, -files[it][0].modified)))
    failed.update(new - files.keys())
    new -= failed

    def add(nodes: dict[str, Node]) -> None:
        for each, node in nodes.items():
            if node.size is None:
                failed.add(each)
            else:
                _add(database, each, node, manifests.pop(each, None))

    def due(ids: Collection[str]) -> list[str]:
        """Those of `ids` that have yet to be read."""
        unread = _among(database, "unread", ids)
        _forget(database, unread, leaves=True)
        database.executemany("REPLACE INTO shards VALUES (?, NULL)", _shards(store, unread))
        return [*unread, *new.intersection(ids)]

    query = "SELECT id FROM unread EXCEPT SELECT child FROM edges WHERE opaque"
    orphans = database.execute(query) if any(change.gone for change in changes) else ()
    level = due({*named, *(key.hex() for (key,) in orphans)})
    while level := level or list(islice((it for it in guesses if it in new), _GUESSES_PER_READ)):
        refs: set[str] = set()
        new.difference_update(level)
        for batch in batched(level, _IDS_PER_READ):
            nodes = reader.read(batch, cautious=True)
            refs.update(ref for node in nodes.values() for ref in node.refs)
            blobs = new.intersection(blob for node in nodes.values() for blob in node.blobs)
            new -= blobs
            with database:
                add(nodes)
                sizes = [(_key(each), files[each][0].size) for each in blobs]
                database.executemany("INSERT INTO objects VALUES (NULL, ?, ?, NULL, NULL)", sizes)
                database.executemany("INSERT INTO unread VALUES (?)", (it[:1] for it in sizes))
            meter.add(len(batch) + len(blobs))
        level = due(refs)
    again = True
    while again:  # a manifest that is parsed now may hold a plain Ref to one that was passed over
        again = False
        for each in _to_parse(store, database, named):
            nodes, again = reader.read([each]), True
            with database:
                database.execute("DELETE FROM objects WHERE id = ?", [_key(each)])
                database.execute("DELETE FROM unparsed WHERE id = ?", [_key(each)])
                add(nodes)
                database.executemany("REPLACE INTO shards VALUES (?, NULL)", _shards(store, failed))
    with database:
        database.executemany(
            "DELETE FROM watched WHERE id = (SELECT id FROM objects WHERE id = ? AND size = ?)",
            ((_key(each), size) for each, size in vouched),
        )
        rows = database.execute("SELECT id FROM watched WHERE stamp IS NULL").fetchall()
        # A file from the tick in which it was read could change again and keep its time.
        settled = store.objects.now() - (time.monotonic() - started) if rows else 0.0
        stamps = _stamps(store, (key.hex() for (key,) in rows), settled - _SECONDS_PER_TICK)
        database.executemany(
            "REPLACE INTO watched VALUES (?, ?)", ((_key(each), stamps[each]) for each in stamps)
        )
        incomplete = {store.layout.shard_of(each) for each in failed}
        for shard, fingerprint, _, _ in changes:
            if fingerprint is None:
                database.execute("DELETE FROM shards WHERE shard = ?", [shard])
            elif shard not in incomplete:
                database.execute("REPLACE INTO shards VALUES (?, ?)", [shard, fingerprint])
    return reader.errors


def _add(database: sqlite3.Connection, object_id: str, node: Node, data: bytes | None) -> None:
    title = None if node.type is None else node.type.encode(errors="surrogatepass")
    number = database.execute(
        "INSERT INTO objects VALUES (NULL, ?, ?, ?, ?)", [_key(object_id), node.size, title, data]
    ).lastrowid
    edges = [(_key(child), number, False) for child in node.refs]
    edges += [(_key(child), number, True) for child in node.blobs]
    database.executemany("INSERT OR IGNORE INTO edges VALUES (?, ?, ?)", edges)
    if node.kind == "unparsed":
        database.execute("REPLACE INTO unparsed VALUES (?)", [_key(object_id)])
    elif data is None and (node.size or 0) > HEAD_BYTES:
        database.execute("REPLACE INTO watched VALUES (?, NULL)", [_key(object_id)])


def _shards(store: Store, ids: Iterable[str]) -> set[tuple[str]]:
    return {(store.layout.shard_of(each),) for each in ids}


def _forget(database: sqlite3.Connection, ids: Collection[str], *, leaves: bool = False) -> None:
    keys = [[_key(each)] for each in ids]
    for table in ("objects", "watched", "unparsed", "unread"):
        database.executemany(f"DELETE FROM {table} WHERE id = ?", keys)
    if ids and not leaves:
        database.execute("DELETE FROM edges WHERE parent NOT IN (SELECT number FROM objects)")


def _key(object_id: str) -> bytes:
    """An id in half the room. An old manifest's Ref may hold text that is no digest."""
    if is_hex(object_id) and len(object_id) % 2 == 0:
        return bytes.fromhex(object_id)
    return b"?" + object_id.encode(errors="surrogatepass")
