"""`casm diff`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import JsonOption, StoreOption, name_argument, open_location
from cas_manifest.cli.output import progress_bar, say, say_json, say_report


def diff(
    a: Annotated[str, name_argument("A", "A tag, an id or an id prefix.")],
    b: Annotated[str, name_argument("B", "Another.")],
    first: Annotated[
        bool, typer.Option("--first", help="Leave out all that follows an earlier difference.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where two histories or two folders differ.

    \b
    Example:
      casm diff baseline prod/model
    """
    from cas_manifest.questions.diff import diff as compare
    from cas_manifest.questions.differences import DiffReport

    fs = open_location(store)
    with progress_bar() as progress:
        report = compare(fs, a, b, progress=progress)
    if first:
        report = DiffReport(tuple(report.first))
    if as_json:
        say_json(report)
    elif report:
        say_report(report)
        if len(report.first) < len(report.differences):
            say("* marks where the histories first differ.")
    else:
        say(f"{a} and {b} do not differ in data, steps, parameters, code or metrics.")
