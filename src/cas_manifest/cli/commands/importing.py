"""`casm import`, with a subcommand for each tool that a team may come from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cas_manifest.cli.output import exit_on_errors, say, say_table
from cas_manifest.cli.session import Session

if TYPE_CHECKING:
    from cas_manifest.importers.report import ImportReport


def import_() -> None:
    """Bring in the data and runs that another tool has kept.

    It changes nothing of that tool's. Run it again to resume or catch up. The exit code is 1 if
    something could not be brought.

    \b
    Example:
      casm import dvc --all-commits
    """


def _finish(session: Session, report: "ImportReport") -> None:
    """Print the report, and exit with 1 if something was not brought."""
    if not session.said_json(report):
        header, rows = report.table()
        say_table(header, rows, right=header[1:]) if rows else say("There is nothing to import.")
    exit_on_errors([f"Not brought: {kind} {name}. {why}" for kind, name, why in report.skipped])


SOURCES: list[Callable[..., None]] = []
