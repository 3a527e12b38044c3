"""Looking up paths in stored folders."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache

from cas_manifest.errors import InvalidInputError, ManifestError, UnknownNameError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Manifest
from cas_manifest.format.shapes import Entry, content_of, shape_of, value_of
from cas_manifest.graph.reader import read_node
from cas_manifest.store.store import Store

_MOST_LINKS = 40
_FOLDERS_IN_MEMORY = 4096


class Folders:
    """Reads stored folders and caches them, which is safe because they never change."""

    def __init__(self, store: Store, read: Callable[[str], Manifest | None] | None = None) -> None:
        """`read` gives an id's manifest, for a caller that has read them already."""
        self._store = store
        self.entries = lru_cache(_FOLDERS_IN_MEMORY)(self._entries)
        self._manifest = read or lru_cache(2)(self._read)

    def top(self, object_id: str) -> Entry:
        """Return the `Entry` that describes the stored file or folder `object_id`.

        For a step's Output, describe the file or folder that it holds.
        """
        object_id, manifest = value_of(object_id, self._manifest)
        shape, link = shape_of(manifest), content_of(manifest)
        if shape.is_folder:
            return Entry("", "folder", object_id, shape.field("size", int))
        if link:
            name = shape.name if shape.is_file else ""
            return Entry(name, "file", link.id, link.blob_size, shape.is_executable)
        if manifest:
            raise no_file_or_folder(object_id, manifest)
        return Entry("", "file", object_id, self._store.locate(object_id).size)

    def at(self, top: Entry, path: str, *, follow: bool = True) -> Entry:
        """Return the entry at `path` in the folder `top`. Symlinks must stay inside `top`."""
        return self.trail(top, path, follow=follow)[-1]

    def trail(self, top: Entry, path: str, *, follow: bool = True) -> list[Entry]:
        """Like `at`, but return `top` and each folder on the way as well, outermost first."""
        trail, parts, links = [top], deque(path.split("/")), 0
        while parts:
            part = parts.popleft()
            if part in ("", "."):
                continue
            if trail[-1].kind != "folder":
                raise UnknownNameError(f"{path!r} leads through a file, which holds no {part!r}.")
            if part == "..":
                trail.pop()
            elif (entry := self.entries(trail[-1].target).get(part)) is None:
                raise UnknownNameError(f"There is no {path!r} in the folder {short(top.target)}.")
            elif entry.kind != "symlink" or not (follow or parts):
                trail.append(entry)
            elif (links := links + 1) > _MOST_LINKS or str(entry.target).startswith("/"):
                trail.clear()
            else:
                parts.extendleft(reversed(str(entry.target).split("/")))
            if not trail:
                raise InvalidInputError(f"{path!r} leads out of its folder, or round in a circle.")
        return trail

    def _read(self, object_id: str) -> Manifest | None:
        return read_node(self._store, object_id).manifest

    def _entries(self, folder: str) -> dict[str, Entry]:
        shape, layout = shape_of(self._manifest(folder)), self._store.layout
        if not shape.is_folder:
            raise not_a_folder(folder)
        entries = shape.entries(layout.digest_length)
        for name, kind, target, size, _ in entries:
            is_plain = isinstance(name, str) and name not in ("", ".", "..") and "/" not in name
            has_ref = kind == "folder" or (kind == "file" and size is not None)
            is_whole = kind == "symlink" or (has_ref and layout.digest_of(str(target)) == target)
            if not (is_plain and is_whole):
                raise ManifestError(f"The Directory {folder} has the malformed entry {name!r}.")
        return {entry.name: entry for entry in entries}


def no_file_or_folder(object_id: str, manifest: Manifest) -> ManifestError:
    return ManifestError(
        f"{short(object_id)} is a {manifest.title}, which is no file or folder. "
        "Open it with its class, or get one of the objects that `casm show` lists in it."
    )


def not_a_folder(object_id: str) -> ManifestError:
    return ManifestError(f"Object {object_id} is listed as a folder, but is not one.")
