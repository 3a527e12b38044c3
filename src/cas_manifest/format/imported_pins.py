"""The text of `casm.imported`, which stands in for `casm.lock` in commits that another tool made.

Each line is a JSON list: a commit, an earlier line's commit or null, and how its pins differ from
that one's, with null for a path that is gone. So the file grows with what changed, and not with
commits times paths.
"""

import json
import re
from collections.abc import Mapping

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.lock import check_path, lines_of

WORK_TREE = "work tree"
"""Stands in place of a commit, for what the last import found in the work tree."""
_HEADING = "# The data of commits that were made with DVC. `casm import dvc` writes this file."
_IS_AN_ID = re.compile(r"[0-9a-f]{32,128}").fullmatch

ImportedPins = dict[str, dict[str, str]]
"""{commit: {path: id}}. Commits may share one dict, so never change it."""


def parse_imported(data: bytes, source: str) -> ImportedPins:
    commits = ImportedPins()
    for number, line in enumerate(lines_of(data, source), 1):
        if line.lstrip()[:1] in ("", "#"):
            continue
        try:
            commit, base, changes = json.loads(line)
            pins = commits[base] if base else {}
            for path, target in changes.items():
                check_path(path)
                if not (target is None or _IS_AN_ID(target)):
                    raise ValueError(target)
            if changes:
                pins = {path: target for path, target in (pins | changes).items() if target}
            commits[commit] = pins
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, InvalidInputError):
            raise InvalidInputError(
                f"{source}, line {number} is damaged. Restore the file from git."
            ) from None
    return commits


def encode_imported(commits: ImportedPins) -> bytes:
    lines, base = [_HEADING], None
    for commit, pins in commits.items():
        before: Mapping[str, str] = commits[base] if base else {}
        paths = [] if pins == before else sorted({*pins, *before})
        changes = {path: pins.get(path) for path in paths if pins.get(path) != before.get(path)}
        lines.append(json.dumps([commit, base, changes], ensure_ascii=False))
        base = commit
    return "".join(f"{line}\n" for line in lines).encode()
