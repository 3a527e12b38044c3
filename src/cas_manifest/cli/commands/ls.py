"""`casm ls`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, StoreOption, open_location
from cas_manifest.cli.output import progress_bar, say_json, say_report


def ls(
    title: Annotated[
        str | None,
        typer.Option("--type", metavar="TYPE", help="Only this class, such as Run or Frame."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            "--where",
            metavar="FIELD=VALUE",
            help="Only where this holds. Also takes !=, <, <=, > and >=. Repeatable.",
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="List blobs too.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the artifacts and runs in a store, or those that match.

    A FIELD is a path such as params.C or folds[0].rows, and goes on through Refs.

    \b
    Example:
      casm ls --type Run --where step=train --where 'metrics.auc>=0.9'
      casm ls --type Output --where run.inputs.data=data/train
    """
    from cas_manifest.questions.find import find

    fs = open_location(store)
    with progress_bar() as progress:
        matches = find(fs, title, where or (), blobs=everything, progress=progress)
    say_json(matches.matches) if as_json else say_report(matches, right=["SIZE"])
