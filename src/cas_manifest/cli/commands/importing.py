"""`casm import`, with a subcommand for each tool that a team may come from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cas_manifest.cli import options
from cas_manifest.cli.options import argument
from cas_manifest.cli.output import exit_on_errors, say, say_table, warn, with_progress
from cas_manifest.cli.session import Session, open_location

if TYPE_CHECKING:
    from cas_manifest.importers.report import ImportReport


def import_() -> None:
    """Bring in the data and runs that another tool has kept.

    It changes nothing of that tool's. Run it again to resume or catch up. The exit code is 1 if
    something that it kept could not be brought.

    \b
    Example:
      casm import dvc --all-commits
    """


def dvc(
    session: Session,
    repository: str = argument("REPO", "A folder with DVC's files.  [default: here]", "."),
    all_commits: bool = options.ALL_COMMITS,
    accept: bool = options.ACCEPT,
) -> None:
    """Bring a DVC repository's data and stages into a project in the same folder.

    Data comes from DVC's cache, its remotes in folders or buckets, or the work tree, and is checked
    against its md5. DVC need not be installed.

    \b
    Example:
      casm import dvc --all-commits
      git add --all && git commit -m "Move to casm"
    """
    from cas_manifest.importers.dvc.importing import import_dvc, project_for
    from cas_manifest.project.project import Project

    config = project_for(repository)
    project = Project(config, open_location(session.location or config.place()))
    _finish(session, with_progress(import_dvc, project, all_commits=all_commits, accept=accept))
    if not (config.remotes or session.as_json):
        say(
            "Next, add a remote with `casm init --project --remote origin=LOCATION`, commit the "
            f"new files, and run `casm push{' --all-commits' if all_commits else ''}`."
        )


def mlflow(
    session: Session,
    uri: str = argument("URI", "MLflow's server, its database, or an mlruns folder."),
) -> None:
    """Bring in MLflow's runs, curves, artifacts and registered models.

    Each version and alias of a model becomes a tag, such as models/churn/champion.

    \b
    Example:
      casm import mlflow http://localhost:5000
      casm import mlflow sqlite:///mlflow.db
    """
    from cas_manifest.importers.mlflow.importing import import_mlflow

    _finish(session, with_progress(import_mlflow, session.store, uri))


def _finish(session: Session, report: "ImportReport") -> None:
    """Print the report, and exit with 1 if something that the tool kept was not brought."""
    if not session.said_json(report):
        header, rows = report.table()
        say_table(header, rows, right=header[1:], empty="There is nothing to import.")
    errors: list[str] = []
    for kind, name, reason, is_error in report.skipped:
        (errors.append if is_error else warn)(f"Not brought: {kind} {name}. {reason}")
    exit_on_errors(errors)


SOURCES: list[Callable[..., None]] = [dvc, mlflow]
