"""`casm redo`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cas_manifest.cli.options import (
    DryRunOption,
    JsonOption,
    NameArgument,
    StoreOption,
    YesOption,
    open_location,
)
from cas_manifest.cli.output import confirm, progress_bar, say, say_json, saying_warnings, warn

if TYPE_CHECKING:
    from cas_manifest.provenance.programs.redo import Step


def redo(
    name: NameArgument,
    latest: Annotated[
        bool,
        typer.Option("--latest", help="Run what is out of date here, and move the tags."),
    ] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the commands that made an artifact again.

    Each runs in a temporary folder, from its recorded source and inputs, and its outputs are
    compared with those on record. With --latest they run in this project, on the tags' present
    values. The commands come from the store, so they are shown first.

    \b
    Example:
      casm redo prod/model
      casm redo prod/model --latest --yes
    """
    from cas_manifest.graph.names import resolve_wholes
    from cas_manifest.provenance.programs.executing import CommandFailedError
    from cas_manifest.provenance.programs.recording import record_command
    from cas_manifest.provenance.programs.redo import Update
    from cas_manifest.provenance.programs.replay import Replay

    fs, stdout, show = open_location(store), 2 if as_json else None, warn if as_json else say
    work = (Update if latest else Replay)(fs, resolve_wholes(fs, [name])[0])
    steps = plan = work.plan()
    _show_plan(plan, show)
    if not plan:
        show(f"Nothing is known to be out of date for {name}.")
    if not dry_run and any(step.state == "planned" for step in plan):
        if not yes:
            confirm("Run these commands?")
        sys.stdout.flush()
        execute = partial(record_command, fs, stdout=stdout, stage=progress_bar)
        done = (
            work.carry_out(plan, execute)
            if isinstance(work, Update)
            else work.carry_out(plan, stdout)
        )
        try:
            with saying_warnings():
                steps = list(_shown(done, show))
        except CommandFailedError as error:
            warn(f"Error: {error}{' The steps that had finished are kept.' * latest}")
            raise typer.Exit(error.exit_code) from None
    if as_json:
        say_json(
            {"steps": steps, "dry_run": dry_run}
            | ({"id": work.result} if isinstance(work, Update) else {})
        )
    states = {step.state for step in steps}
    unfinished = "manual" in states and (latest or states == {"manual"})
    if not dry_run and (unfinished or states & {"different", "failed"}):
        raise typer.Exit(1)


def _show_plan(plan: "list[Step]", show: Callable[[str], None]) -> None:
    for step in plan:
        show(f"{step.step}: {step.detail}" if step.detail else f"{step.step}:")
        where = "" if step.folder == "." else f"  (in {step.folder})"
        if step.command:
            show(
                f"  {'Run it yourself: ' if step.state == 'manual' else '$ '}{step.command}{where}"
            )
        if step.writes:
            show(f"  writes {', '.join(step.writes)}")
        if step.tags:
            show(f"  moves {', '.join(step.tags)}")


def _shown(steps: "Iterator[Step]", show: Callable[[str], None]) -> "Iterator[Step]":
    for step in steps:
        show(f"{step.step}: {'not run' if step.state == 'manual' else step.state} ({step.detail})")
        sys.stdout.flush()
        yield step
