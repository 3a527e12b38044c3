"""The commands that keep a project's data files and `casm.lock` in step: add and checkout."""

from typing import TYPE_CHECKING

import typer

from cas_manifest.cli import options, output
from cas_manifest.cli.options import argument, flag
from cas_manifest.cli.output import say, say_table, warn, with_progress
from cas_manifest.cli.session import Session, open_remote
from cas_manifest.support.compat import reuse_buffers
from cas_manifest.support.text import counted, some_of

if TYPE_CHECKING:
    from cas_manifest.project.checkout import CheckoutReport
    from cas_manifest.project.status import PathStatus


def add(
    session: Session,
    paths: list[str] | None = argument(
        "PATH", "Files or folders.  [default: all that are pinned]", None
    ),
    unpin: bool = flag("--unpin", "Unpin them instead. The files stay."),
) -> None:
    """Store data, pin it in casm.lock, and have git ignore it.

    Commit casm.lock, and the data belongs to that commit. If a recorded run made the bytes, the
    commit has their lineage too.

    \b
    Example:
      casm add data model.pt
      git add casm.lock .gitignore
    """
    from cas_manifest.project import add as adding

    if unpin and not paths:
        raise typer.BadParameter("name what to unpin.", param_hint="--unpin")
    reuse_buffers()
    project = session.project
    chosen = list(map(project.pinned_form, paths or ()))
    with output.saying_warnings():
        done = (
            adding.remove(project, chosen) if unpin else with_progress(adding.add, project, chosen)
        )
    if session.said_json({"paths": done}):
        return
    for path, _, state, step in done:
        note = " (its pin is kept)" if state == "missing" else f" (made by {step})" if step else ""
        say(f"{state:<9}  {path}{note}")
    if not done:
        say("Nothing is pinned yet. Name a file or folder.")


def checkout(
    session: Session,
    paths: list[str] | None = argument(
        "PATH", "Pinned paths, or paths in or around them.  [default: all]", None
    ),
    force: bool = options.FORCE_CHECKOUT,
) -> None:
    """Make the project's data match casm.lock.

    It writes only the files that differ, and removes those that are no longer pinned. If that
    would destroy anything that the store lacks, it changes nothing.

    \b
    Example:
      git checkout v1.0 && casm checkout
    """
    from cas_manifest.project.checkout import checkout as check_out

    reuse_buffers()
    project = session.project
    report = with_progress(check_out, project, list(map(project.pinned_form, paths or ())), force)
    if not session.said_json(report):
        say_checked_out(report)


def say_checked_out(report: "CheckoutReport") -> None:
    say(f"Wrote {counted(len(report.written), 'file')} and removed {len(report.removed):,}.")
    if report.kept:
        say(f"Kept {some_of(report.kept)}, which no lock is known to have pinned.")


def show_status(session: Session, *, allow_missing: bool, offline: bool) -> bool:
    """Carry out `casm status` for a whole project. Return whether `--check` passes."""
    from cas_manifest.project.status import project_status

    project = session.project
    remote = None if offline else project.config.default_remote
    report = with_progress(
        project_status, project, remote, lambda name: open_remote(project.config.place(name))
    )
    if not session.said_json(report):
        if report.artifacts:
            from cas_manifest.queries.status import StatusReport

            say_table(*StatusReport(report.artifacts).table())
            say("")
        shared = {True: "pushed", False: "not pushed", None: "not known"}
        rows = [
            (at.path, at.state, shared[at.pushed] if report.remote and at.id else "", _details(at))
            for at in report.paths
        ]
        say_table(("path", "state", "remote", "details"), rows, empty="Nothing is pinned.")
    if report.remote_error:
        warn(f"What is pushed is not known. {report.remote_error}")
    return report.passes(allow_missing=allow_missing)


def _details(status: "PathStatus") -> str:
    changes = {"added": status.added, "modified": status.modified, "deleted": status.deleted}
    listed = (f"{verb} {some_of(paths)}" for verb, paths in changes.items() if paths)
    return status.cause or "; ".join(listed)
