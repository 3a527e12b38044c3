"""`casm ls`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, StoreOption, open_location
from cas_manifest.cli.output import progress_bar, say_json, say_table
from cas_manifest.text import format_bytes


def ls(
    everything: Annotated[bool, typer.Option("--all", "-a", help="List blobs too.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the artifacts in a store.

    \b
    Example:
      casm ls --all
    """
    from cas_manifest.graph.reader import Reader
    from cas_manifest.graph.walker import tags_by_id
    from cas_manifest.ids import short
    from cas_manifest.progress import Meter

    fs = open_location(store)
    tags, listing = tags_by_id(fs), fs.objects.listing()
    with progress_bar() as progress:
        reader = Reader(fs, listing=listing, meter=Meter(progress, "Reading", len(listing)))
        nodes = reader.read(sorted(listing))
    shown = {
        each: node
        for each, node in nodes.items()
        if everything or node.kind != "blob" or each in tags
    }
    if as_json:
        say_json(
            {"id": each, "kind": kind, "type": title, "size": size, "tags": tags.get(each, [])}
            for each, (kind, title, size, *_) in shown.items()
        )
    else:
        rows = (
            (short(each), title or kind, format_bytes(size or 0), ", ".join(tags.get(each, ())))
            for each, (kind, title, size, *_) in shown.items()
        )
        say_table(("ID", "TYPE", "SIZE", "TAGS"), rows, right=["SIZE"])
