"""Building the manifests of a folder tree, a batch of files at a time to limit memory.

They are built as text: a model for each entry would cost more than its file does.
"""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from os.path import join

from cas_manifest.files.file_names import local_name
from cas_manifest.files.intake.scan import Folder
from cas_manifest.format.layout import Layout
from cas_manifest.format.manifest import check_size
from cas_manifest.format.shapes import Entry
from cas_manifest.format.writing import FOLDER_HEAD, folder_tail
from cas_manifest.store.stored import Stored

ENTRIES_PER_ROUND = 25_000

Levels = list[dict[Stored, bytes]]
"""Manifests grouped in levels. A manifest refers only to those in earlier levels."""


def build_tree(
    folders: list[Folder],
    layout: Layout,
    identify: Callable[[list[str], list[int]], Sequence[Stored]],
    keep: Callable[[Levels], None] | None = None,
) -> bytes:
    """Build the manifests of a scanned tree, and return the top one. This empties `folders`.

    `identify` turns files' paths and sizes into blobs. `keep` receives the subfolders' manifests.
    """
    ids: dict[int, str] = {}
    text = io.BytesIO()  # It grows in place. Joining a list of parts would double the memory.
    for parts in _rounds(folders):
        files = [
            (at, entry) for at, entries, _ in parts for entry in entries if entry.kind == "file"
        ]
        paths = [join(folders[at].path, local_name(entry.name)) for at, entry in files]
        found = iter(identify(paths, [entry.size or 0 for _, entry in files]))
        levels: defaultdict[int, dict[Stored, bytes]] = defaultdict(dict)
        for at, entries, is_last in parts:
            folder, encoded = folders[at], []
            for entry in entries:
                if entry.kind == "file":
                    stored = next(found)
                    entry = Entry(entry.name, "file", stored.id, stored.size, entry.executable)
                    folder.files, folder.size = folder.files + 1, folder.size + stored.size
                elif entry.kind == "folder":
                    inner = folders[entry.target]
                    entry = entry._replace(target=ids.pop(entry.target))
                    folder.files, folder.size = folder.files + inner.files, folder.size + inner.size
                    folder.height = max(folder.height, inner.height + 1)
                encoded.append(entry.encoded())
            if encoded:
                text.write(b", " if text.tell() else FOLDER_HEAD)
                text.write(json.dumps(encoded)[1:-1].encode())
            if is_last:
                data, text = _finished(folder, text), io.BytesIO()
                if at:
                    ids[at] = layout.id_of(data)
                    levels[folder.height][Stored(ids[at], "", len(data))] = data
        if levels and keep:
            keep([levels[height] for height in sorted(levels)])
    return data


def _finished(folder: Folder, text: io.BytesIO) -> bytes:
    if not text.tell():
        text.write(FOLDER_HEAD)
    text.write(folder_tail(folder.files, folder.size))
    check_size(text.tell())
    return text.getvalue()


def _rounds(folders: list[Folder]) -> Iterator[list[tuple[int, list[Entry], bool]]]:
    """Yield the tree's entries in batches of limited size, subfolders before their parents.

    Each item of a batch is (index in `folders`, some entries, whether they are the folder's last).
    """
    parts, room = [], ENTRIES_PER_ROUND
    for at in reversed(range(len(folders))):
        entries, is_last = folders[at].take_entries(), False
        while not is_last:
            taken = list(islice(entries, room))
            parts.append((at, taken, is_last := len(taken) < room))
            if not (room := room - len(taken)):
                yield parts
                parts, room = [], ENTRIES_PER_ROUND
    if parts:
        yield parts
