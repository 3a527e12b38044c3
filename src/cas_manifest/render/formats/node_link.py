"""A lineage as node-link JSON: every object in scope, as `walk` gives it."""

import json

from cas_manifest.render.model.view import View
from cas_manifest.support.text import finite

_encode = json.JSONEncoder(allow_nan=False).encode


def to_node_link(view: View) -> str:
    """Strict JSON that `networkx.node_link_graph(data, edges="edges")` reads, an item a line."""
    nodes = (
        {"id": each} | {name: fact for name, fact in found._asdict().items() if name != "links"}
        for each, found in view.objects.items()
    )
    edges = (
        {"source": each, "target": target, "fields": paths}
        for each, found in view.objects.items()
        for target, paths in found.links.items()
    )
    head = json.dumps({"directed": True, "multigraph": False, "graph": {"roots": view.roots}})
    node_lines, edge_lines = (",\n".join(map(strict_json, items)) for items in (nodes, edges))
    return f'{head[:-1]},\n"nodes": [\n{node_lines}\n],\n"edges": [\n{edge_lines}\n]}}\n'


def strict_json(value: object) -> str:
    """JSON that any parser reads: `NaN` and `Infinity` become strings."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(finite(value))
