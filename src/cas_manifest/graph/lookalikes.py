"""Users' files that open like manifests, met in a listing and not through a Ref.

Parsing one could take gigabytes, or fail at a limit. A BlobRef to it shows that it is a file.
"""

import re
from collections.abc import Collection

from cas_manifest.graph.reader import Node, Reader

_WRITTEN_HERE = b'{"class": "'
_REF = re.compile(rb'"hash_str": "([^"]{32,400})"(, "blob_size": \d)?')
_LONGEST_REF = 512


def survey(reader: Reader, ids: Collection[str]) -> tuple[dict[str, Node], set[str]]:
    """A node for each of `ids`, and those that were taken for files without being parsed.

    `reader` must remember, so that the BlobRefs that it has read before count too.
    """
    nodes = reader.read(ids, cautious=True)
    doubtful = {each: node.size or 0 for each, node in nodes.items() if node.kind == "unparsed"}
    known = reader.known.values() if doubtful else ()
    named = {blob for node in known for blob in node.blobs if blob in doubtful}
    for each in sorted(doubtful, key=doubtful.__getitem__):
        if each not in named:
            nodes |= reader.read([each])
            named.update(nodes[each].blobs)
    files = {each for each in doubtful if nodes[each].kind != "manifest" and each in named}
    return nodes | {each: Node("blob", None, doubtful[each]) for each in files}, files


def with_mentions(reader: Reader, object_id: str) -> Node:
    """A file, with whatever it would refer to if it were also one of the store's own manifests.

    Someone can save a manifest as a file while a run still relies on it. So gc searches the bytes
    for Refs, which takes no memory and errs on the side of keeping.
    """
    objects, node = reader.store.objects, reader.locate([object_id])[object_id]
    if node.size is None:
        return node
    stored = reader.listing[object_id][0]
    refs: set[str] = set()
    blobs: set[str] = set()
    head = objects.range(stored.id, stored.extension, 0, len(_WRITTEN_HERE))
    window = b""
    for chunk in objects.chunks(stored) if head and head.data == _WRITTEN_HERE else ():
        window = window[-_LONGEST_REF:] + chunk
        for text, sized in _REF.findall(window):
            if target := objects.layout.digest_of(text.decode(errors="replace")):
                (blobs if sized else refs).add(target)
    return node._replace(refs=tuple(refs), blobs=tuple(blobs))
