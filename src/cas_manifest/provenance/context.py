"""The code and the packages that a run uses. No environment variable is ever recorded."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from cas_manifest.provenance.manifests import Code, Environment

_SECONDS_FOR_GIT = 60
_URL = re.compile(r"(?P<scheme>(?:\w+::)?[A-Za-z][\w+.-]*://)?(?P<user>.*@)?(?P<place>[^?#]*).*")


def code_folders() -> list[Path]:
    """Where to look for the code: beside the running script, then in the working folder."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if not isinstance(script, str):
        return [Path()]
    path = Path(os.path.realpath(script))
    # An installed launcher, such as pytest or a notebook's kernel, is not the user's code.
    installed = path.is_relative_to(os.path.realpath(os.path.join(sys.prefix, "bin"))) or (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    )
    return [Path()] if installed else [path.parent, Path()]


def find_code(folders: Iterable[Path], store_root: str) -> Code | None:
    """The state of the first git work tree that holds one of `folders` and has a commit."""
    for folder in folders:
        if found := _git(folder, "rev-parse", "--show-toplevel", "HEAD"):
            top, _, commit = found.rpartition("\n")
            tree = Path(top)
            return Code(commit=commit, dirty=_is_dirty(tree, store_root), remote=_remote(tree))
    return None


def _is_dirty(tree: Path, store_root: str) -> bool:
    # An untracked file counts, because it may be code. The store itself is not.
    store, paths = Path(store_root), ["."]
    if tree in store.parents:
        paths.append(f":(exclude,literal){store.relative_to(tree)}")
    return _git(tree, "status", "--porcelain", "--untracked-files=normal", "--", *paths) != ""


def _remote(tree: Path) -> str | None:
    listed = _git(tree, "config", "--null", "--get-regexp", r"^remote\..*\.url$") or ""
    urls = dict(entry.partition("\n")[::2] for entry in listed.split("\0") if entry)
    url = urls.get("remote.origin.url") or next(iter(urls.values()), None)
    return without_credentials(url) if url else None


def without_credentials(url: str) -> str | None:
    """A remote's URL with no user, password or query. None where they cannot be told apart."""
    if url.startswith(("/", ".")):
        return url
    match = _URL.fullmatch(url)
    if not match or re.search(r"\s", url) or re.search("[?#]", match["user"] or ""):
        return None
    return (match["scheme"] or "") + match["place"]


def _git(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_FOR_GIT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).removesuffix("\n")


def find_environment(*, with_packages: bool) -> Environment:
    """This process. With `with_packages`, every distribution that it has imported from."""
    names = {"cas-manifest"}
    if with_packages:
        modules = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
        # An editable install lists no modules, but mostly has its module's name.
        names.update(name for each in modules for name in _distributions().get(each, [each]))
    packages = dict(sorted(found for name in names if name and (found := _installed(name))))
    return Environment(python=platform.python_version(), host=platform.node(), packages=packages)


@cache
def _distributions() -> Mapping[str, list[str]]:
    try:
        return metadata.packages_distributions()
    except Exception:  # A broken package must not stop finished work from being recorded.
        return {}


@cache
def _installed(name: str) -> tuple[str, str] | None:
    try:
        facts = metadata.metadata(name)
        title, version = facts["Name"], facts["Version"]
    except Exception:  # no such distribution, or a broken one
        return None
    return (title, version) if title and version else None
