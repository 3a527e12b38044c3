"""`casm path`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, NameArgument, StoreOption, open_location
from cas_manifest.cli.output import progress_bar, say, say_json, warn


def path(
    name: NameArgument,
    offline: Annotated[
        bool, typer.Option("--offline", help="Give what was last fetched, with no request.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the path of a read-only copy in the cache, which is made once.

    \b
    Example:
      serve --model "$(casm path prod/model)"
    """
    from cas_manifest.files.keeping import fetch, last_fetched

    if offline and store is not None:
        found = last_fetched(store, name)
        warn(f"{name} is as it was {found.age}.")
    else:
        with progress_bar() as progress:
            found = fetch(open_location(store), name, progress)
    facts = {"path": str(found.path), "id": found.id, "time": found.time.isoformat()}
    say_json(facts) if as_json else say(str(found.path))
