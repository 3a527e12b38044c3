"""`casm lineage`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, NamesArgument, StoreOption, open_location
from cas_manifest.cli.output import progress_bar, say, say_json


def lineage(
    names: NamesArgument,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Draw to this file.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what an artifact was made from.

    \b
    Example:
      casm lineage prod/model -o lineage.svg
    """
    from cas_manifest.graph.walker import tags_by_id, to_digraph, trace
    from cas_manifest.render.drawing import draw
    from cas_manifest.render.tree import tree_lines

    fs = open_location(store)
    with progress_bar() as progress:
        closure = trace(fs, names, progress)
    tags = tags_by_id(fs)
    if output or as_json:
        import networkx as nx

        graph = to_digraph(closure.nodes, tags, [root.id for root in closure.roots])
        if output:
            draw(graph, output)
        say_json(nx.node_link_data(graph, edges="edges")) if as_json else say(f"Drew {output}.")
    else:
        for line in tree_lines(closure, tags):
            say(line)
