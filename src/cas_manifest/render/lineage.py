"""Reading a lineage from a store."""

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.walker import tags_by_id, trace
from cas_manifest.hashfs_types import HashFS
from cas_manifest.progress import ProgressCallback
from cas_manifest.render.objects import from_nodes
from cas_manifest.render.view import Lineage
from cas_manifest.stores.local import as_store
from cas_manifest.stores.names import Names


def lineage(
    fs: HashFS,
    *names: Names,
    raw: bool = False,
    depth: int | None = None,
    downstream: bool = False,
    fold: bool = True,
    progress: ProgressCallback | None = None,
) -> Lineage:
    """The data, steps and parameters that made some artifacts, to display, print or `draw`.

    `downstream` shows what was made from them instead. `depth` stops that many artifacts away.
    `raw` gives every object a card of its own, and `fold=False` puts no cards into groups.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise InvalidInputError(f"depth must be a whole number from 0 up, not {depth!r}.")
    store = as_store(fs)
    reaching = None
    if downstream:
        from cas_manifest.graph.impact import find_affected

        affected = find_affected(store, names, progress)
        roots, reaching = affected.subjects, affected.nodes.keys()
        # A card also shows what its object holds, such as an Output's value, which lies upstream.
        held = {child for node in affected.nodes.values() for child in node.children}
        closure = trace(store, [each for each in reaching if each not in held], progress)
    else:
        closure = trace(store, names, progress)
        roots = [root.id for root in closure.roots]
    if not roots:
        raise InvalidInputError("Name an artifact to show the lineage of: a tag, an id or a Ref.")
    objects = from_nodes(closure.nodes, tags_by_id(store))
    return Lineage(objects, roots, raw=raw, fold=fold, depth=depth, downstream=reaching)
