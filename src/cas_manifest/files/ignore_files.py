"""The .casmignore files that apply to a folder: its own, and those above it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cas_manifest.errors import SourceError
from cas_manifest.support.ignoring import Rules, ignored_by, read_lines, rules_of
from cas_manifest.support.local_paths import work_tree
from cas_manifest.support.streams import unreadable
from cas_manifest.support.waiting import log

IGNORE_FILE = ".casmignore"
_UNDECODED = re.compile(r"[\udc80-\udcff]").search


def rules_in(folder: str | Path) -> list[Rules]:
    """Read the folder's own .casmignore. The list is empty if it has none."""
    if not os.path.isfile(file := os.path.join(folder, IGNORE_FILE)):
        return []
    try:
        lines = read_lines(file)
    except OSError as error:
        raise unreadable(repr(file), error) from error
    if any("\0" in line for line in lines):
        raise SourceError(f"{file!r} is not UTF-8 text. Save it as that.")
    for number, line in enumerate(lines, 1):
        if _UNDECODED(line) and not line.startswith("#"):
            log.warning(
                "Line %d of %r is not UTF-8, so it matches no name that is. Save it as UTF-8.",
                number,
                file,
            )
    return [rules_of(os.path.join(folder, ""), lines, file)]


def rules_above(folder: str) -> list[Rules]:
    """Read the .casmignore files above `folder`, nearest first, to match paths inside it."""
    return [
        rules._replace(folder=os.path.join(folder, ""), prefix=f"{place.relative_to(parent)}/")
        for place in _spellings(folder)
        for parent in _parents(place)
        for rules in rules_in(parent)
    ]


def ignore_files_above(folder: str) -> list[str]:
    """List every path above `folder` where a .casmignore would apply, even if none is there."""
    return [str(parent / IGNORE_FILE) for place in _spellings(folder) for parent in _parents(place)]


def file_that_ignores(folder: str, above: list[Rules]) -> str | None:
    """Return the path of the .casmignore that ignores `folder` or a parent of it, or None.

    `above` holds the rules that `rules_above` read.
    """
    from_their_folders = [
        rules._replace(folder=rules.file.removesuffix(IGNORE_FILE), prefix="") for rules in above
    ]
    for place in _spellings(folder):
        for path in map(str, (place, *_parents(place))):
            applying = [rules for rules in from_their_folders if path.startswith(rules.folder)]
            if rules := ignored_by(applying, path, is_folder=True):
                return rules.file
    return None


def _spellings(folder: str) -> Iterator[Path]:
    """Yield the folder's path as it was named and, if a symlink makes it differ, its real path."""
    named, real = os.path.abspath(folder), os.path.realpath(folder)
    if named != real and os.path.realpath(named) == real:
        yield Path(named)
    yield Path(real)


def _parents(place: Path) -> list[Path]:
    """List the parents of `place`, stopping at the top of a git work tree, as git does."""
    top = work_tree(str(place)) or place.anchor
    return [parent for parent in place.parents if parent.is_relative_to(top)]
