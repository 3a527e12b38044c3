"""Collecting the source files of a step, whether it is Python in this process or a command."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from cas_manifest.files.ignore_files import ignore_files_above
from cas_manifest.files.intake.storing import FileContent
from cas_manifest.format.lock import CONFIG_FILE, LOCK_FILE
from cas_manifest.format.shapes import CELLS, HIDDEN
from cas_manifest.masking.secret_patterns import is_a_secret_variable
from cas_manifest.provenance.source.git import tracked_files, untracked_files
from cas_manifest.provenance.source.modules import Loaded, text_of
from cas_manifest.provenance.source.packages import spellings
from cas_manifest.provenance.source.scripts import (
    SCRIPT_SUFFIXES,
    mentioned,
    named_in,
    reached_from,
)
from cas_manifest.provenance.source.selection import (
    TYPED,
    UNTRACKED,
    Source,
    holds_variables,
    size_of,
)
from cas_manifest.support.local_paths import marked_project, work_tree, working_folder

_DESCRIBES_A_PROJECT = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|Pipfile(\.lock)?|(uv|poetry|pdm|pixi)\.lock|pixi\.toml"
    r"|pylock.*\.toml|(requirements|constraints).*\.(txt|in|lock)|(environment|conda-lock).*\.ya?ml"
    r"|\.python-version"
).fullmatch
_SETS_A_VARIABLE = re.compile(
    r"""get_ipython\(\)\.run_line_magic\('(?:set_)?env', ['"](\w+)[ =].*"""
)
_WRITES_A_FILE = re.compile(r"get_ipython\(\)\.run_cell_magic\('\w*file', '[^']*?([^' ]+)'").match


def root_of(script: str | None) -> str:
    """Return the root of the project around `script`. With no script, use the working folder.

    Outside any project, return the script's folder (above its package) or the working folder.
    """
    folder = above_package(script) if script else working_folder()
    return marked_project(folder) or folder


def above_package(module: str) -> str:
    """Return the folder that holds a module's top-level package, or else the module itself."""
    folder = Path(module).parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return str(folder)


def add_python(source: Source, modules: Loaded) -> None:
    """Add this process's script, notebook cells and project modules to `source`.

    Call it again to add what has been imported or run since.
    """

    def read(path: str) -> FileContent:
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
        source.keep(CELLS, FileContent(cells.encode(errors="backslashreplace")))
    elif modules.script is None and sys.argv[:1] in ([""], ["-"], ["-c"]):
        source.gaps["<typed code>"] = TYPED
    source.add(names, read, aliases={path: modules.own[path].origin.aliases for path in paths})
    # `sys.modules` lacks a module that only a worker imports, and a script run by its path.
    script = source.files.get(names[modules.script] if modules.script else CELLS)
    folder = os.path.dirname(modules.script or "") or working_folder()
    text = script.data.decode(errors="replace") if script else ""
    others = dict(mentioned(text, folder, [folder]))
    missed = {path: others[path] for path in others if spellings(path)[0] not in names}
    _add_as_spelled(source, missed)


def _add_as_spelled(source: Source, files: Mapping[str, str]) -> None:
    """Add files to `source`, resolving any symlinks among their folders.

    `files` maps each path to the name to store it under if it lies outside the project.
    """
    spelled = {path: spellings(path) for path in files}
    names = {real: source.name_of(real, files[path]) for path, (real, _) in spelled.items()}
    source.add(names, read_file, aliases=dict(spelled.values()))


def read_file(path: str) -> FileContent:
    """Return a file's bytes and whether it is executable.

    A symlink is followed and not kept as a link, because a restored link might point at nothing.
    """
    with open(path, "rb", buffering=0) as file:
        return FileContent(file.readall(), os.access(path, os.X_OK))


def _project_files(root: str, script: str | None) -> Iterator[str]:
    """Yield files such as pyproject.toml and lock files, from the script's folder up to `root`."""
    start = Path(script).parent if script else Path(working_folder())
    for folder in (parent for parent in (start, *start.parents) if parent.is_relative_to(root)):
        with suppress(OSError):
            found = (folder / name for name in filter(_DESCRIBES_A_PROJECT, os.listdir(folder)))
            yield from sorted(str(path) for path in found if path.is_file())


def add_program(
    source: Source, words: Sequence[str], not_source: Collection[str], *, is_watched: bool = False
) -> list[str]:
    """Add a command's scripts, and the files that git tracks, to `source`.

    Return the names of the scripts on the command line `words`. `not_source` are paths to leave
    out: outputs, referenced data and the store. If the command `is_watched`, its scripts are not
    guessed here, since what it reads is added after it has run.
    """
    inside: list[str] = []
    for path in not_source:
        with suppress(OSError):
            inside.append(os.path.join(os.path.realpath(path), ""))
    # A data folder may contain the whole project, whose scripts are still source.
    below = tuple(folder for folder in inside if not f"{source.root}/".startswith(folder))

    def named(paths: Iterable[str]) -> dict[str, str]:
        return {
            path: source.name_of(path)
            for path in paths
            if not f"{path}/".startswith(below if path.endswith(SCRIPT_SUFFIXES) else tuple(inside))
        }

    given = [] if is_watched else list(named_in(words))
    import_path = [working_folder(), *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    import_path.append(os.path.join(source.root, "src"))  # Editable installs import from here.
    reached = reached_from(given, import_path)
    scripts = {path: source.name_of(path) for path in given if not path.startswith(below)}
    _add_as_spelled(source, {path: reached[path] for path in scripts | named(reached)})
    tree = work_tree(source.root)
    tracked = tracked_files(tree) if tree else None
    if tree and tracked is not None:
        # Add the smallest first, so that the size limit leaves out data and not code.
        present = (path for path in tracked if os.path.isfile(path) or os.path.islink(path))
        code = filterfalse(_is_edited_by_add, present)
        source.add(named(sorted(code, key=size_of)), tracked=True)
    if tree and tracked is not None and not is_watched:
        repositories = filter(os.path.isdir, tracked)
        for name in named([*untracked_files(tree, SCRIPT_SUFFIXES), *repositories]).values():
            if name not in source.files:
                source.gaps.setdefault(name, UNTRACKED)
    source.add(named(_project_files(source.root, None)), read_file)
    # A redo needs these to leave the same files out of an output.
    ignoring = {file for path in not_source for file in ignore_files_above(path)}
    in_project = (file for file in sorted(ignoring) if Path(file).is_relative_to(source.root))
    source.add(named(filter(os.path.isfile, in_project)), read_file)
    return list(scripts.values())


def _is_edited_by_add(path: str) -> bool:
    """Whether this is the lock file or .gitignore that `casm add` edits.

    They must not count as source, or adding a result would make its own run out of date.
    """
    folder, name = os.path.split(path)
    return name in (LOCK_FILE, ".gitignore") and os.path.exists(os.path.join(folder, CONFIG_FILE))


def executed_cells() -> str | None:
    """Return the notebook cells run so far, in order, as one script. None outside IPython."""
    ipython = sys.modules.get("IPython")
    history = getattr(ipython and ipython.get_ipython(), "history_manager", None)
    if history is None:
        return None
    failed = getattr(history, "exceptions", ())  # IPython 8 keeps no list of them.
    cells = []
    for number, cell in enumerate(history.input_hist_parsed):
        text = _SETS_A_VARIABLE.sub(_without_its_value, cell)
        if (written := _WRITES_A_FILE(text)) and holds_variables(written[1]):
            text = f"pass  # %%writefile wrote {written[1]}, which is not recorded"
        if number in failed:  # What it did before it failed still counts.
            text = f"try:\n    exec({text!r})\nexcept Exception:\n    pass  # It failed then too."
        if text:
            cells.append(f"# %%\n{text}\n")
    return "\n".join(cells)


def _without_its_value(line: re.Match[str]) -> str:
    if is_a_secret_variable(line[1]):
        return f"pass  # %env {line[1]}={HIDDEN}"
    return f"pass  # %env set {line[1]}, whose value is not recorded"
