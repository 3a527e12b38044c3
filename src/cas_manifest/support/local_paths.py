"""Checking the local paths that users give, and finding the project and cache folders."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cas_manifest.errors import InvalidInputError

# `Path` turns `s3://` into `s3:/`, so the known schemes also count with one slash.
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|(s3|az|gs|https?|file):/", re.IGNORECASE).match


def local_path(
    path: object, *, file: bool = False, error: type[InvalidInputError] = InvalidInputError
) -> str:
    """Return `path` as text, with `~` expanded. Raise `error` if it is empty, a URL or ambiguous.

    With `file`, also refuse a path that can only be a folder, such as one that ends in `/`.
    """
    if not isinstance(path, str | os.PathLike):
        raise error(f"Expected a path, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise error("'' is no path: it is empty. No such file or folder can exist.")
    if "\0" in text:
        raise error(f"{text!r} is no path: it holds a null character.")
    if _URL(text):
        raise error(
            f"{text!r} is a URL, and a path on this machine is needed here. "
            "If it is such a path, start it with ./ or give it in full."
        )
    # Without a slash, `~draft.txt` is the name of a file.
    if text == "~" or (text.startswith("~") and os.sep in text):
        text = _from_home(text, error)
    if names_a_folder(text) and (file or os.path.isfile(os.path.normpath(text))):
        raise error(
            f"{text!r} is spelled as a folder, but names a file. End it in the file's name."
        )
    return text


def names_a_folder(path: str) -> bool:
    """Whether `path` ends in `/`, `.` or `..`. Pass text, since `Path` drops such endings."""
    return os.path.basename(path) in ("", ".", "..")


def _from_home(text: str, error: type[InvalidInputError]) -> str:
    head = text.partition(os.sep)[0]
    expanded, is_here = os.path.expanduser(text), os.path.lexists(head)
    if expanded != text and is_here:
        raise error(
            f"{text!r} could mean {expanded} or {os.path.abspath(text)}, because the working "
            f"folder holds something named {head}. Give the path in full."
        )
    if expanded == text and not is_here:
        raise error(f"No home folder is known for the {head} of {text!r}. Give the path in full.")
    return expanded


def paths_under(folder: str | Path, *, folders: bool = False) -> Iterator[str]:
    """Yield the path of each file below `folder`, and of each subfolder if `folders` is true."""
    for top, subfolders, files in os.walk(folder):
        yield from (os.path.join(top, name) for name in (subfolders + files if folders else files))


def work_tree(folder: str) -> Path | None:
    """Return the nearest folder at or above `folder` that contains `.git`, or None."""
    return nearest_with(folder, ".git")


def marked_project(folder: str) -> str | None:
    """Return the root of the git checkout that contains `folder`.

    Outside git, return the root of the enclosing Python project, or None if there is none.
    """
    found = work_tree(folder) or nearest_with(folder, "pyproject.toml", "setup.py", "setup.cfg")
    return str(found) if found else None


def nearest_with(folder: str, *names: str) -> Path | None:
    """Return the nearest folder at or above `folder` that contains one of `names`, or None."""
    places = (Path(folder), *Path(folder).parents)
    return next((place for place in places for name in names if os.path.exists(place / name)), None)


def working_folder() -> str:
    """The current folder, or `/` if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return os.sep


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by folder. For example, `a/x` and `a/y` give `{"a": ["x", "y"]}`."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        folders.setdefault(folder, []).append(name)
    return folders


def folders_above(paths: Iterable[str]) -> set[str]:
    """Return all the parent folders of relative `paths`: `a/b/x` gives `a/b`, `a` and ""."""
    found: set[str] = set()
    for folder in by_folder(paths):
        while folder not in found:
            found.add(folder)
            folder = folder.rpartition("/")[0]
    return found


def is_below(path: str, tops: Iterable[str]) -> bool:
    """Whether `path` is one of the folders `tops`, or lies inside one."""
    return any(f"{path}/".startswith(f"{top}/") for top in tops)
