"""Asking git for a project's commit, remote and files."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from cas_manifest.errors import InvalidInputError
from cas_manifest.provenance.manifests import Code
from cas_manifest.support.git import Repository
from cas_manifest.support.local_paths import work_tree

_SECONDS_FOR_GIT = 60
_URL = re.compile(r"(?P<scheme>(?:\w+::)?[A-Za-z][\w+.-]*://)?(?P<user>.*@)?(?P<place>[^?#]*).*")


def find_code(folders: Iterable[str], store_root: str) -> Code | None:
    """Return the git commit, dirty flag and remote of the first folder that has a commit.

    Return None if none has. Changes inside `store_root` do not make the checkout dirty.
    """
    for tree in dict.fromkeys(filter(None, map(work_tree, folders))):
        if commit := _git(tree, "rev-parse", "--quiet", "--verify", "HEAD"):
            dirty = _is_dirty(tree, store_root)
            return Code(commit=commit.strip(), dirty=dirty, remote=_remote(tree))
    return None


def tracked_files(tree: Path) -> list[str] | None:
    """Return the paths that git tracks, in submodules too, or None if git fails."""
    return _paths(tree, "ls-files", "-z", "--cached", "--recurse-submodules")


def untracked_files(tree: Path, suffixes: Iterable[str]) -> list[str]:
    """Return the files with these suffixes that git neither tracks nor ignores."""
    patterns = (f"*{suffix}" for suffix in suffixes)
    return _paths(tree, "ls-files", "-z", "--others", "--exclude-standard", "--", *patterns) or []


def ignored_files(tree: Path, paths: Iterable[str]) -> list[str] | None:
    """Return those of the absolute `paths` that git ignores, or None if git fails."""
    return _paths(tree, "check-ignore", "-z", "--stdin", given="\0".join(paths))


def _paths(tree: Path, *arguments: str, given: str = "") -> list[str] | None:
    if (listed := _git(tree, *arguments, given=given)) is None:
        return None
    return [os.path.join(tree, name) for name in listed.split("\0") if name]


def _is_dirty(tree: Path, store_root: str) -> bool:
    # An untracked file counts, because it may be code. The store itself is not.
    store, paths = Path(store_root), ["."]
    if tree in store.parents:
        paths.append(f":(exclude,literal){store.relative_to(tree)}")
    options = ("--porcelain", "--untracked-files=normal", "--ignore-submodules=none")
    return _git(tree, "status", *options, "--", *paths) != ""


def _remote(tree: Path) -> str | None:
    listed = _git(tree, "config", "--null", "--get-regexp", r"^remote\..*\.url$") or ""
    urls = dict(entry.partition("\n")[::2] for entry in listed.split("\0") if entry)
    url = urls.get("remote.origin.url") or next(iter(urls.values()), None)
    return without_credentials(url) if url else None


def without_credentials(url: str) -> str | None:
    """Return a git remote's URL without user, password or query; None if they cannot be removed."""
    if url.startswith(("/", ".")):
        return url
    match = _URL.fullmatch(url)
    if not match or re.search(r"\s", url) or re.search("[?#]", match["user"] or ""):
        return None
    return (match["scheme"] or "") + match["place"]


def _git(tree: Path, *arguments: str, given: str = "") -> str | None:
    """Run git and return its output. If git fails or is not installed, warn and return None."""
    try:
        output = Repository(tree).run(
            *arguments, given=given, timeout=_SECONDS_FOR_GIT, search=True
        )
    except (InvalidInputError, OSError) as error:
        warnings.warn(f"The run's record lacks what git knows of {tree}. {error}", stacklevel=1)
        return None
    return os.fsdecode(output)
