"""`casm copy`."""

from typing import Annotated

import typer

from cas_manifest.cli.options import (
    DryRunOption,
    JsonOption,
    NamesArgument,
    PackedOption,
    StoreOption,
    open_location,
    was_given,
)
from cas_manifest.cli.output import progress_bar, say, say_json
from cas_manifest.support.text import counted, format_bytes


def copy(
    ctx: typer.Context,
    names: NamesArgument,
    to: Annotated[
        str | None, typer.Option("--to", metavar="LOCATION", help="Copy from the store to here.")
    ] = None,
    from_: Annotated[
        str | None, typer.Option("--from", metavar="LOCATION", help="Copy from here to the store.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD", help="Leave out blobs reached only through this field. Repeatable."
        ),
    ] = None,
    create: Annotated[
        bool, typer.Option("--create", help="Create the destination store if there is none.")
    ] = False,
    packed: PackedOption = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Overrule a change to the tag there.")
    ] = False,
    dry_run: DryRunOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy artifacts, with all they depend on, to another store.

    Only what is missing is moved, so running it again resumes. A tag is set at the destination
    once all else has arrived.

    \b
    Example:
      casm copy prod/model --to s3://bucket/models
      casm copy prod/model --from s3://bucket/models
    """
    from cas_manifest.operations.copy import copy_closure

    if to is None and from_ is None:
        raise typer.BadParameter("say where, with --to or --from.")
    if None not in (to, from_) and was_given(ctx, "--store"):
        raise typer.BadParameter("--from and --to name both stores already.", param_hint="--store")
    if create and dry_run:
        raise typer.BadParameter("a dry run creates no store.", param_hint="--create")
    if packed and not create:
        raise typer.BadParameter("it is for a new store, with --create.", param_hint="--packed")
    source = open_location(store if from_ is None else from_)
    destination = open_location(store if to is None else to, create=create, packed=packed)
    with progress_bar() as progress:
        report = copy_closure(
            source,
            destination,
            names,
            dry_run=dry_run,
            force=force,
            without=without or (),
            progress=progress,
        )
    if as_json:
        say_json(report)
        return
    size = format_bytes(report.bytes)
    if destination.packed and report.stored_bytes is not None:
        size += f", stored in {format_bytes(report.stored_bytes)}"
    say(
        f"{'Would copy' if dry_run else 'Copied'} {counted(len(report.copied), 'object')} "
        f"({size}) to {destination.location}; "
        f"{len(report.present):,} already there."
    )
    if report.omitted:
        say(f"{'Would leave' if dry_run else 'Left'} out {counted(len(report.omitted), 'blob')}.")
    for name, target in report.tags.items():
        old = report.replaced.get(name)
        say(f"{name} -> {target}{f' (was {old})' if old else ''}")
