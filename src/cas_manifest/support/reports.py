"""Results that show themselves as a table in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from cas_manifest.support.text import printable

_ROWS_TO_SHOW = 200

Table = tuple[Sequence[str], Sequence[Sequence[object]]]
"""A header and rows."""


class Report(ABC):
    """Base class of what operations and questions return."""

    @abstractmethod
    def table(self) -> Table:
        """The result in brief, for people."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the fields that were added since.
        self.__init__(**state)

    def _repr_html_(self) -> str:
        return as_html(self.table())


def as_html(table: Table, caption: str = "") -> str:
    header, rows = table
    body = [_row("td", row) for row in rows[:_ROWS_TO_SHOW]]
    if len(rows) > _ROWS_TO_SHOW:
        body.append(_row("td", [f"and {len(rows) - _ROWS_TO_SHOW:,} more"]))
    head = f"<caption>{as_text(caption)}</caption>" if caption else ""
    head += f"<thead>{_row('th', header)}</thead>" if any(header) else ""
    return f"<table>{head}<tbody>{''.join(body)}</tbody></table>"


def as_text(value: object) -> str:
    return html.escape(printable(str(value)))


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = map(as_text, cells)
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"
