"""The files that an attestation is about, and their sha256."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from cas_manifest.errors import InvalidInputError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import content_at, read_tree
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import Manifest
from cas_manifest.format.shapes import Entry, content_of, shape_of, value_of
from cas_manifest.graph.closure import Closure
from cas_manifest.graph.names import Resolved
from cas_manifest.store.stored import Stored
from cas_manifest.support.streams import Chunk
from cas_manifest.support.text import some_of


@dataclass
class Subjects:
    """An artifact's files, by the paths at which `casm get` writes them."""

    blobs: Blobs
    closure: Closure
    files: dict[str, Stored] = field(default_factory=dict)
    symlinks: dict[str, str] = field(default_factory=dict)
    kind: str = "file"
    """`file`, `folder`, or `manifest` for a class that `casm get` cannot write."""

    def collect(self, found: Resolved, inputs: Collection[str]) -> None:
        """List the files of `found`, and raise unless all of them are in the store.

        For a user's manifest they are its own bytes and the data in its fields. Other manifests
        in its fields count too, unless they are among `inputs`, which it was made from.
        """
        nodes = self.closure.nodes
        object_id, manifest = value_of(found.id, lambda oid: nodes[oid].manifest)
        shape = shape_of(manifest)
        if found.file or manifest is None or _can_be_written(manifest):
            content = content_at(self.blobs, found)
            if isinstance(content, Manifest):
                self.kind = "folder"
                self._add("", content)
            else:
                self._add(content.name or content.target, content)
        elif shape.is_run:
            raise InvalidInputError(f"{short(object_id)} is a run. Name one of its outputs.")
        elif shape.is_reference:
            raise InvalidInputError(f"{short(object_id)} only refers to data outside the store.")
        else:
            self.kind = "manifest"
            self._add(object_id, Entry("", "file", object_id))
            self._add_fields(object_id, manifest, inputs)
        if not self.files:
            raise InvalidInputError(f"{short(found.id)} holds no file to attest.")
        if absent := [path for path, file in self.files.items() if nodes[file.id].size is None]:
            error = self.closure.reader.error(self.files[absent[0]].id)
            raise type(error)(f"Cannot check the artifact's own {some_of(absent)}. {error}")

    def sha256s(self) -> dict[str, str]:
        """Return {path: sha256}. In a sha256 store these are the ids, which the caller rehashed."""

        def read(index: int, chunks: Iterator[Chunk]) -> None:
            digest = hashlib.sha256()
            for chunk in chunks:
                digest.update(chunk)
            digests[wanted[index].id] = digest.hexdigest()

        wanted = list(set(self.files.values()))
        digests = {file.id: file.id for file in wanted}
        if self.blobs.store.layout.algorithm != "sha256":
            self.blobs.read_each(wanted, read)
        return {path: digests[self.files[path].id] for path in sorted(self.files)}

    def _add_fields(self, top: str, manifest: Manifest, inputs: Collection[str]) -> None:
        pending, seen = [("", manifest)], {top, *inputs}
        for prefix, holder in pending:  # The loop appends each inner manifest that it meets.
            for target, path, blob_size in holder.links:
                inner = self.closure.nodes[target].manifest if blob_size is None else None
                if inner is None:
                    self._add(prefix + path, Entry("", "file", target))
                elif _can_be_written(inner) and not shape_of(inner).is_output:
                    self._add(prefix + path, content_at(self.blobs, Resolved(target)))
                elif target not in seen:
                    seen.add(target)
                    pending.append((f"{prefix}{path}.", inner))

    def _add(self, path: str, content: Manifest | Entry) -> None:
        if isinstance(content, Entry):
            size = self.closure.nodes[content.target].size or 0
            self.files[path] = Stored(content.target, "", size, packed=True)
            return
        listings = read_tree(self.blobs, content.value)
        folders = [(path and f"{path}/", listings[""])]
        for folder, entries in folders:  # The loop appends each subfolder that it meets.
            for entry in entries:
                if entry.kind == "folder":
                    folders.append((f"{folder}{entry.name}/", listings[entry.target]))
                elif entry.kind == "file":
                    self._add(folder + entry.name, entry)
                else:
                    self.symlinks[folder + entry.name] = entry.target


def _can_be_written(manifest: Manifest) -> bool:
    return bool(shape_of(manifest).is_folder or content_of(manifest))
