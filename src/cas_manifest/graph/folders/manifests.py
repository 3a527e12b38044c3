"""The manifests of a folder tree.

They are built as plain JSON: a model for each entry would cost more than its file does.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from cas_manifest.graph import titles
from cas_manifest.graph.folders.scan import Scan
from cas_manifest.manifest import encode_manifest
from cas_manifest.stores.layout import Layout
from cas_manifest.stores.objects import Stored


class Tree(NamedTuple):
    fields: dict[str, Any]
    """Those of the top folder's manifest."""
    levels: list[dict[Stored, bytes]]
    """The manifests of its subfolders. A level refers only to those before it."""


def build_tree(scan: Scan, files: Iterable[Stored], layout: Layout) -> Tree:
    """Fill in the Refs of a scan, given the id and size of each of its files."""
    for entry, stored in zip(scan.files, files, strict=True):
        entry["ref"] = {"hash_str": stored.id, "blob_size": stored.size}

    values: list[dict[str, Any]] = []
    for folder in scan.folders:
        sizes = [each["ref"]["blob_size"] for each in folder.entries if each["kind"] == "file"]
        values.append({"entries": folder.entries, "files": len(sizes), "size": sum(sizes)})

    heights = [0] * len(values)
    levels: defaultdict[int, dict[Stored, bytes]] = defaultdict(dict)
    for index in range(len(values) - 1, 0, -1):
        _, _, entry, parent = scan.folders[index]
        data = encode_manifest(titles.DIRECTORY, values[index])
        stored = Stored(layout.new_hash(data).hexdigest(), "", len(data))
        levels[heights[index]][stored] = data
        entry["ref"] = {"hash_str": stored.id}
        heights[parent] = max(heights[parent], heights[index] + 1)
        values[parent]["files"] += values[index]["files"]
        values[parent]["size"] += values[index]["size"]
    return Tree(values[0], [levels[height] for height in sorted(levels)])
