"""A stored file or folder as one stream of known length, which is never complete if damaged."""

import re
import tarfile
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cas_manifest.errors import IntegrityError, LimitError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import content_at, read_tree
from cas_manifest.files.repeats import count_entries
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import not_a_folder
from cas_manifest.graph.names import Resolved
from cas_manifest.store.store import Store
from cas_manifest.support.streams import Chunk

ENTRIES_OF_AN_ARCHIVE = 20_000
"""An archive's files are read one after another, so `casm get` is far quicker for more."""
_BYTES_OF_A_NAME = 200
_TAR_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}


class Download(NamedTuple):
    size: int
    chunks: Iterator[bytes]


def file_download(store: Store, blob_id: str) -> Download:
    stored = store.locate(blob_id)
    return Download(stored.size, _exactly(stored.size, store.objects.chunks(stored), blob_id))


def folder_download(store: Store, folder_id: str, name: str) -> Download:
    """Return a tar archive of the folder, under `name`. Raise at once for a file known absent."""
    blobs = Blobs(store, cached=False)
    if isinstance(top := content_at(blobs, Resolved(folder_id)), Entry):
        raise not_a_folder(folder_id)
    tree = read_tree(blobs, top.value)
    if count_entries(tree) > ENTRIES_OF_AN_ARCHIVE:
        raise LimitError(
            f"A folder of over {ENTRIES_OF_AN_ARCHIVE:,} entries is not sent as an archive. "
            "`casm get` writes it."
        )
    members = [(name, Entry(name, "folder", ""))]
    for path, folder in members:  # The loop appends the entries of each folder that it meets.
        if folder.kind == "folder":
            members += [(f"{path}/{entry.name}", entry) for entry in tree[folder.target]]
    files = [entry for _, entry in members if entry.kind == "file"]
    ids = {file.target for file in files}
    for absent in ids & store.objects.absences.read(among=ids).keys():
        store.locate(absent)  # This raises the reason, unless the record is out of date.
    headers = [_header(*member) for member in members]

    def chunks() -> Iterator[bytes]:
        for header, (_, entry) in zip(headers, members, strict=True):
            yield header
            if entry.kind == "file":
                size = entry.size or 0
                yield from _exactly(size, blobs.chunks(entry.target, size), entry.target)
                yield _padding(entry)
        yield bytes(2 * tarfile.BLOCKSIZE)

    data = sum((file.size or 0) + len(_padding(file)) for file in files)
    return Download(sum(map(len, headers)) + data + 2 * tarfile.BLOCKSIZE, chunks())


def safe_name(name: str) -> str:
    """Return a file name that no system takes for a path, an option or a hidden file."""
    plain = "".join(char if char.isprintable() else "_" for char in name)
    plain = re.sub(r'[/\\:*?"<>|]', "_", plain)
    end = plain.encode()[-_BYTES_OF_A_NAME:].decode(errors="ignore")  # It has the extension.
    return end.lstrip(".- ").rstrip(". ") or "download"


def _header(path: str, entry: Entry) -> bytes:
    member = tarfile.TarInfo(path)
    member.type, member.mtime = _TAR_TYPES[entry.kind], int(time.time())
    member.mode = 0o644 if entry.kind == "file" and not entry.executable else 0o755
    member.size = entry.size or 0 if entry.kind == "file" else 0
    member.linkname = entry.target if entry.kind == "symlink" else ""
    return member.tobuf()


def _padding(file: Entry) -> bytes:
    return bytes(-(file.size or 0) % tarfile.BLOCKSIZE)


def _exactly(size: int, chunks: Iterable[Chunk], blob_id: str) -> Iterator[bytes]:
    """Yield `size` bytes. The last chunk waits for the end of `chunks`, which checks the hash."""
    held = b""
    for chunk in filter(len, chunks):
        if (size := size - len(chunk)) < 0:
            break
        if held:
            yield held
        held = bytes(chunk)
    if size:
        raise IntegrityError(f"Object {blob_id} does not have the size that is on record.")
    yield held
