"""Patterns in the syntax of .gitignore."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_INSIDE_A_MATCH = "ps_d"


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool


class Rules(NamedTuple):
    """The patterns for what lies below `folder`, which ends in a slash. The last comes first."""

    folder: str
    patterns: list[_Pattern]


def rules_of(folder: str, lines: Iterable[str]) -> Rules:
    from pathspec import GitIgnoreSpec

    patterns: list[_Pattern] = []
    for line in lines:
        only_folders = line.rstrip(" ").endswith("/")
        text = line.rstrip(" ").removesuffix("/") if only_folders else line
        with suppress(ValueError, re.error):  # git skips a line that is no pattern
            found: Any = GitIgnoreSpec.from_lines([text]).patterns
            patterns += [
                _Pattern(each.regex, each.include, only_folders) for each in found if each.regex
            ]
    return Rules(folder, patterns[::-1])


def read_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8-sig", "surrogateescape").split("\n")


def is_ignored(rules: Iterable[Rules], path: str, *, is_folder: bool) -> bool:
    """The first of `rules` that says anything of `path` decides."""
    for folder, patterns in rules:
        for regex, ignores, only_folders in patterns:
            match = regex.search(path[len(folder) :]) if is_folder or not only_folders else None
            # pathspec also matches all that is in a matching folder, where git decides afresh.
            if match and not match.groupdict().get(_INSIDE_A_MATCH):
                return ignores
    return False
