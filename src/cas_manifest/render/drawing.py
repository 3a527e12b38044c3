"""Writing a graph to a file, in the format that its suffix names."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from cas_manifest.errors import InvalidInputError, RenderError
from cas_manifest.ids import short
from cas_manifest.text import printable

if TYPE_CHECKING:
    import networkx as nx

_FORMATS = ("svg", "png", "pdf", "dot")


def draw(graph: nx.DiGraph[str], path: str | os.PathLike[str]) -> Path:
    """Draw what `walk` gave, as SVG, PNG, PDF or DOT."""
    import graphviz

    path = Path(path)
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise InvalidInputError(f"Cannot draw {path}: the suffix must be one of {_FORMATS}.")
    picture = graphviz.Digraph(graph_attr={"rankdir": "RL"}, node_attr={"shape": "box"})
    names = {each: f"n{index}" for index, each in enumerate(graph)}
    for each, facts in graph.nodes(data=True):
        label = " ".join([*facts["tags"], facts["type"] or facts["kind"], short(each)])
        picture.node(names[each], graphviz.escape(printable(label)))
    for parent, child, edge in graph.edges(data=True):
        fields = edge["fields"]
        picture.edge(names[parent], names[child], graphviz.escape(printable(", ".join(fields))))
    if suffix == "dot":
        path.write_text(picture.source, encoding="utf-8")
    elif shutil.which("dot"):
        path.write_bytes(picture.pipe(format=suffix))
    else:
        try:
            import pygraphviz
        except ImportError:
            raise RenderError("Install Graphviz, or this package's extra `render`.") from None
        pygraphviz.AGraph(string=picture.source).draw(str(path), format=suffix, prog="dot")
    return path
