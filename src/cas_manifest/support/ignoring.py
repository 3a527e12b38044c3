"""Patterns in the syntax of .gitignore."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Rules(NamedTuple):
    """The patterns for what lies below `folder`, which ends in a slash."""

    folder: str
    spec: Any


def rules_of(folder: str, lines: Iterable[str]) -> Rules:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError):  # git skips a line that is no pattern
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return Rules(folder, GitIgnoreSpec(patterns))


def read_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8-sig", "surrogateescape").split("\n")


def is_ignored(rules: Iterable[Rules], path: str, *, is_folder: bool) -> bool:
    """The first of `rules` that says anything of `path` decides."""
    for folder, spec in rules:
        answer: bool | None = spec.check_file(path[len(folder) :] + "/" * is_folder).include
        if answer is not None:
            return answer
    return False
