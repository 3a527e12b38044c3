"""Telling manifests from users' files that only look like them, in a listing of the store."""

import re
from collections.abc import Collection

from cas_manifest.graph.nodes import Node, Nodes
from cas_manifest.graph.reader import Reader

_OWN_MANIFEST_START = b'{"class": "'
_REF = re.compile(rb'"hash_str": "([^"]{32,400})"(, "blob_size": \d)?')
_LONGEST_REF = 512


def read_listed(reader: Reader, ids: Collection[str]) -> tuple[Nodes, set[str]]:
    """Read objects that were found by listing the store, rather than by following Refs.

    Return ({id: node}, the ids of large user files that only look like manifests). Those are known
    by a BlobRef to them, and are not parsed, which could take gigabytes. `reader` must have
    `remember` set.
    """
    nodes = reader.read(ids, cautious=True)
    sizes = {oid: node.size or 0 for oid, node in nodes.items() if node.kind == "unparsed"}
    known = reader.known.parents() if sizes else ()
    blobs = {blob for _, node in known for blob in node.blobs if blob in sizes}
    for object_id in sorted(sizes, key=sizes.__getitem__):
        if object_id not in blobs:
            nodes.update(reader.read([object_id]))
            blobs.update(blob for blob in nodes[object_id].blobs if blob in sizes)
    files = {blob for blob in sizes if nodes[blob].kind != "manifest" and blob in blobs}
    nodes.update((blob, Node("blob", None, sizes[blob])) for blob in files)
    return nodes, files


def scan_for_refs(reader: Reader, object_id: str) -> Node:
    """Search a user's file that resembles a manifest for Refs, and return a node with them.

    Someone can save a manifest as a file while a run still relies on it, so gc keeps what the file
    seems to refer to. A search takes no memory, and can only keep too much.
    """
    objects, (_, node) = reader.store.objects, next(reader.locate([object_id]))
    if node.size is None:
        return node
    stored = reader.listing[object_id][0]
    refs: set[str] = set()
    blobs: set[str] = set()
    head = objects.range(stored.id, stored.extension, 0, len(_OWN_MANIFEST_START))
    is_own = stored.is_packed_manifest or (head and head.data == _OWN_MANIFEST_START)
    window = b""
    for chunk in objects.chunks(stored) if is_own else ():
        window = window[-_LONGEST_REF:] + chunk
        for text, sized in _REF.findall(window):
            if target := objects.layout.digest_of(text.decode(errors="replace")):
                (blobs if sized else refs).add(target)
    return node._replace(refs=tuple(refs), blobs=tuple(blobs))
