"""The source of a step: that of this process, or of a program that it starts."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cas_manifest.files.snapshots import Content
from cas_manifest.format.shapes import CELLS
from cas_manifest.provenance.source.git import tracked_files, untracked_files
from cas_manifest.provenance.source.modules import Loaded, text_of
from cas_manifest.provenance.source.notebook import executed_cells
from cas_manifest.provenance.source.packages import is_installed
from cas_manifest.provenance.source.selection import TYPED, Source, size_of
from cas_manifest.support.local_paths import marked_project, work_tree

_DESCRIBES_A_PROJECT = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?|(uv|poetry|pdm|pixi)\.lock|pixi\.toml"
    r"|pylock.*\.toml|(requirements|constraints).*\.(txt|in|lock)|(environment|conda-lock).*\.ya?ml"
    r"|\.python-version"
).fullmatch
SCRIPT_SUFFIXES = (
    *(".py", ".ipynb", ".sh", ".bash", ".zsh", ".R", ".r", ".Rmd", ".qmd", ".jl", ".js", ".mjs"),
    *(".ts", ".rb", ".pl", ".lua", ".m", ".sql", ".awk", ".sed", ".jq"),
)
_NAMES_A_PROGRAM = ("-m", "--module")


def root_of(script: str | None) -> str:
    """The project of a script, or without one that of the working folder."""
    folder = Path(script).parent if script else Path.cwd()
    while script and (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return marked_project(str(folder)) or str(folder)


def add_python(source: Source, modules: Loaded) -> None:
    """Add what this process runs. Called again, it adds what has been imported or run since."""

    def read(path: str) -> Content:
        if path not in modules.own:
            return read_file(path)
        content, certain = text_of(modules.own[path])
        if not certain:
            source.gaps[names[path]] = "edited since it was imported"
        return content

    paths = sorted(modules.own, key=lambda path: (path != modules.script, path))
    names = {path: source.name_of(path, modules.own[path].origin.import_path) for path in paths}
    names |= {path: source.name_of(path) for path in _project_files(source.root, modules.script)}
    if cells := executed_cells():
        source.keep(CELLS, Content(cells.encode(errors="backslashreplace")))
    elif modules.script is None and sys.argv[:1] in ([""], ["-"], ["-c"]):
        source.gaps["<typed code>"] = TYPED
    source.add(names, read)


def read_file(path: str) -> Content:
    """With what a symlink leads to, since a link alone may lead nowhere once it is restored."""
    with open(path, "rb", buffering=0) as file:
        return Content(file.readall(), os.access(path, os.X_OK))


def _project_files(root: str, script: str | None) -> Iterator[str]:
    """From the script's folder up to the root, since one repository can hold many projects."""
    start = Path(script).parent if script else Path.cwd()
    for folder in (each for each in (start, *start.parents) if each.is_relative_to(root)):
        with suppress(OSError):
            found = (folder / name for name in filter(_DESCRIBES_A_PROJECT, os.listdir(folder)))
            yield from sorted(str(path) for path in found if path.is_file())


def add_program(source: Source, words: Sequence[str], not_source: Collection[str]) -> list[str]:
    """Add the scripts that `words` name, and all that git tracks. Gives the scripts' names.

    `not_source` are the paths of outputs, of data that stays where it is, and of the store.
    """
    inside = tuple(os.path.join(os.path.realpath(each), "") for each in not_source)

    def named(paths: Iterator[str] | list[str]) -> dict[str, str]:
        return {path: source.name_of(path) for path in paths if not f"{path}/".startswith(inside)}

    scripts = named(_scripts(words))
    source.add(scripts)
    tree = work_tree(source.root)
    tracked = tracked_files(tree) if tree else None
    if tree and tracked is not None:
        # The smallest first, so that it is data and not code which meets the limit.
        present = (path for path in tracked if os.path.isfile(path) or os.path.islink(path))
        source.add(named(sorted(present, key=size_of)), tracked=True)
        for name in named(untracked_files(tree, SCRIPT_SUFFIXES)).values():
            if name not in source.files:
                source.gaps.setdefault(name, "not tracked by git")
    source.add(named(_project_files(source.root, None)), read_file)
    return list(scripts.values())


def parts_of(words: Sequence[str]) -> list[str]:
    """The words, and those inside each, as in `sh -c 'python train.py > log'`."""
    return [part for word in words for part in dict.fromkeys([word, *_split(word)])]


def _scripts(words: Sequence[str]) -> Iterator[str]:
    parts = parts_of(words)
    for before, part in zip(["", *parts], parts, strict=False):
        stem = part.replace(".", "/")
        modules = [f"{stem}.py", f"{stem}/__main__.py"] if before in _NAMES_A_PROGRAM else []
        for each in (part, part.partition("=")[2], *modules):
            with suppress(OSError, ValueError):
                if os.path.isfile(each) and _is_script(path := os.path.realpath(each)):
                    yield path


def _split(word: str) -> list[str]:
    reader = shlex.shlex(word, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    with suppress(ValueError):
        return list(reader)
    return word.split()


def _is_script(path: str) -> bool:
    if is_installed(path):
        return False
    with open(path, "rb") as file:
        return path.endswith(SCRIPT_SUFFIXES) or file.read(2) == b"#!"
