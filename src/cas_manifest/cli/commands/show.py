"""`casm show`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, NameArgument, StoreOption, open_location
from cas_manifest.cli.output import say, say_json
from cas_manifest.support.text import format_bytes


def show(
    name: NameArgument,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List every column of a frame or entry of a folder.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an artifact's type, size, tags and fields.

    For a frame it shows the schema, and for a folder the entries. --json has all their fields.

    \b
    Example:
      casm show prod/model
    """
    from cas_manifest.cli.previews import say_fields
    from cas_manifest.format.shapes import shape_of, value_of
    from cas_manifest.graph.names import resolve
    from cas_manifest.graph.reader import Node, Reader, read_node
    from cas_manifest.graph.walker import node_facts, tags_by_id

    fs = open_location(store)
    object_id, *_, file = resolve(fs, name)
    node = Node("blob", None, file.size) if file else read_node(fs, object_id)
    tags = tags_by_id(fs).get(object_id, [])
    if as_json:
        say_json({"id": object_id, **node_facts(node, tags)})
        return
    say(f"id    {object_id}")
    say(f"type  {node.type or node.kind}")
    say(f"size  {format_bytes(node.size or 0)}")
    if tags:
        say(f"tags  {', '.join(tags)}")
    if node.manifest is None:
        return
    say_fields(node.manifest, len(object_id), everything=everything)
    if shape_of(node.manifest).is_output:
        reader = Reader(fs, keep_manifests=True)
        value_id, value = value_of(object_id, lambda each: reader.read([each])[each].manifest)
        if value and value_id != object_id:
            say()
            say(f"Its value is a {value.title}.")
            say_fields(value, len(object_id), everything=everything)
