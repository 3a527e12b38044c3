"""Edits and merges by all writers of one tag, and the check that none of them is lost."""

import hashlib
import json
import random
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import cas_manifest as cas
from cas_manifest.errors import MissingObjectError
from support import invariants
from support.stress_journal import Journal

PREFIX = "edited/"
_SHARED = f"{PREFIX}by-all"
_LONG_LINKS = 1500


def begin(store: cas.Store, scratch: Path) -> None:
    """Tag the first version. In a packed store its manifest is large enough to be packed."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, store.writing():
        Path(folder, "untouched").mkdir()
        Path(folder, "untouched/file").write_text("Only the version that is edited keeps this.")
        for number in range(_LONG_LINKS * store.packed):
            Path(folder, f"link-{number}").symlink_to(f"{number:010}" * 110)
        cas.Tags(store)[_SHARED] = cas.Directory.dump(Path(folder), store)


def _add_a_file(store: cas.Store, tag: str, chance: random.Random) -> str:
    """Add a file that holds its own path, which no other edit uses, and return that path."""
    name = uuid.uuid4().hex
    path = f"{chance.choice('ab')}/{name}"
    with cas.edit(store, tag) as folder:
        folder.put(name, path.encode())
        folder.move(name, path)
    return path


def edit(store: cas.Store, journal: Journal, chance: random.Random) -> None:
    journal.note("edited", _add_a_file(store, _SHARED, chance))
    journal.note("count", "edits acknowledged", 1)


def merge(store: cas.Store, journal: Journal, chance: random.Random, slot: int) -> None:
    tags, base, branch = cas.Tags(store), f"{PREFIX}base-{slot}", f"{PREFIX}branch-{slot}"
    try:
        tags[base] = _SHARED  # Otherwise gc would take the base at once.
    except MissingObjectError:
        journal.note("count", "tags refused because gc came first", 1)
        return
    tags[branch] = base
    path = _add_a_file(store, branch, chance)
    cas.merge(store, _SHARED, branch, tag=_SHARED)
    journal.note("edited", path)
    journal.note("count", "merges acknowledged", 1)


def lost_edits(snapshot: invariants.Snapshot, journal: Journal) -> Iterator[str]:
    """The acknowledged files that the shared tag lacks, by the store's raw keys."""
    objects, files = invariants.readable_objects(snapshot), {}
    pending = [("", invariants.tag_histories(snapshot)[_SHARED][-1])]
    for prefix, folder in pending:
        if folder not in objects:
            yield f"the edited folder {folder} is lost"
            continue
        for entry in json.loads(objects[folder])["value"]["entries"]:
            if entry["kind"] == "folder":
                pending.append((f"{prefix}{entry['name']}/", entry["ref"]["hash_str"]))
            elif entry["kind"] == "file":
                files[prefix + entry["name"]] = entry["ref"]["hash_str"]
    for (path,) in journal.entries("edited"):
        if files.get(path) != hashlib.sha256(path.encode()).hexdigest():
            yield f"the acknowledged edit of {path} is lost"
