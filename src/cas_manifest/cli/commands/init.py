"""`casm init`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import (
    JsonOption,
    PackedOption,
    StoreOption,
    note_value,
    open_location,
)
from cas_manifest.cli.output import say, say_json


def init(
    ctx: typer.Context,
    location: Annotated[
        str | None, typer.Argument(metavar="LOCATION", help="A folder or s3://bucket/prefix.")
    ] = None,
    packed: PackedOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create a store, or adopt an existing hashfs folder.

    A bucket must exist already. An existing store is left as it is. A packed store keeps only
    the bytes that are new; a plain one can also be read by hashfs.

    \b
    Example:
      casm init --packed ./store
      export CASM_STORE=./store
    """
    from cas_manifest.format.layout import Layout

    if location is not None:
        note_value(ctx, "--store", location)
    fs = open_location(store if location is None else location, create=True, packed=packed)
    if as_json:
        layout = {"depth": fs.depth, "width": fs.width, "algorithm": fs.algorithm}
        say_json({"location": fs.location, "format": fs.format, "packed": fs.packed, **layout})
    else:
        unusual = "" if fs.layout == Layout() else f", with {fs.layout}"
        say(f"The {'packed ' * fs.packed}store at {fs.location} is ready{unusual}.")
