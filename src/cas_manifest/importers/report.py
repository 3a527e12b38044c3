"""The result of an import, from whichever tool."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cas_manifest.support.text import Report, TextTable


class Item(NamedTuple):
    """Something that is now in the store. `kind` is a noun in the singular, such as `run`."""

    kind: str
    name: str
    id: str


class Skipped(NamedTuple):
    """Something that could not be brought. `reason` is a sentence."""

    kind: str
    name: str
    reason: str
    is_error: bool = True
    """False if the tool never kept it either, so that leaving the tool loses nothing."""


@dataclass
class ImportReport(Report):
    """What an import brought, found already there, and could not bring."""

    brought: list[Item] = field(default_factory=list)
    present: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, kind: str, name: str, object_id: str, *, is_new: bool) -> None:
        (self.brought if is_new else self.present).append(Item(kind, name, object_id))

    def skip(self, kind: str, name: str, reason: str, *, is_error: bool = True) -> None:
        self.skipped.append(Skipped(kind, name, reason, is_error))

    def table(self) -> TextTable:
        lists = (self.brought, self.present, self.skipped)
        counts = [Counter(item.kind for item in items) for items in lists]
        kinds = dict.fromkeys(kind for count in counts for kind in count)
        rows = [(kind, *(f"{count[kind]:,}" for count in counts)) for kind in kinds]
        return ("KIND", "BROUGHT", "ALREADY THERE", "NOT BROUGHT"), rows
