"""Folders as dicts, and what a real put of their files gives.

A dict is a folder, bytes are a file, `Script` is an executable one, and a string is a symlink.
"""

import tempfile
from pathlib import Path

import cas_manifest as cas
from cas_manifest.serializers import put_path


class Script(bytes):
    def __eq__(self, other):
        return isinstance(other, Script) and bytes(self) == bytes(other)

    def __ne__(self, other):
        return not self == other

    __hash__ = bytes.__hash__


def write(path, item):
    if isinstance(item, dict):
        path.mkdir()
        for name, inner in item.items():
            write(path / name, inner)
    elif isinstance(item, str):
        path.symlink_to(item)
    else:
        path.write_bytes(item)
        path.chmod(0o755 if isinstance(item, Script) else 0o644)
    return path


def put(store, tree, *tags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = put_path(store, write(Path(scratch, "folder"), tree)).id
    for tag in tags:
        cas.Tags(store)[tag] = folder
    return folder


def value(store, tag):
    return cas.Tags(store)[tag].hash_str


def change(store, tag, **files):
    """Edit a tag: put each file, or remove it if it is None."""
    with cas.edit(store, tag) as folder:
        for name, data in files.items():
            folder.remove(name) if data is None else folder.put(name, data)
    return folder.report
