"""Printing a report as the table that it is in a notebook."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from cas_manifest.cli.output import say_table

if TYPE_CHECKING:
    from cas_manifest.reports import Report


def say_report(report: "Report", right: Collection[str] = ()) -> None:
    """Fixed headings are in capitals. Those in `right` are aligned to the right."""
    header, rows = report.table()
    headings = [each.upper() if each.isalpha() else each for each in header]
    say_table(headings, (list(map(str, row)) for row in rows), right)
