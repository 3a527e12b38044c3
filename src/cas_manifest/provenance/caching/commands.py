"""What a cached command depends on besides the files that watching finds.

That is its environment variables and working folder, and also its code if it is not watched.
"""

import os
import re
import select
import shutil
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from cas_manifest.provenance.source.capture import add_program
from cas_manifest.provenance.source.scripts import SCRIPT_SUFFIXES, parts_of
from cas_manifest.provenance.source.selection import UNTRACKED, Source
from cas_manifest.queries.dependencies import (
    WORKING_FOLDER,
    Dependency,
    IncomparableError,
    Kind,
    Known,
    digest,
)
from cas_manifest.queries.path_states import prefix_of, program_state
from cas_manifest.store.store import Store

_LIKE_A_VARIABLE = re.compile(
    r"""(?:\$(?:\{[#!]?|\()?|["']|env[.:] ?|ENV\{|(?:printenv|ifn?def|origin|-v) +)([A-Za-z_]\w*)"""
).findall
_ARITHMETIC = re.compile(r"\(\((?<![\w)\]]\(\()(.{0,200})\)\)").findall  # A shell needs no $ there.
_NAMES_A_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,6})\b").findall
# These variables differ between machines, but only say where things are.
_IS_A_PLACE = re.compile(r"PATH|HOME|PWD|TMPDIR|SHELL|_|CASM_\w+").fullmatch
# These count even if no script mentions them. They decide which code is loaded, or how
# text and times are read.
_ALWAYS_COMPARED = (
    *("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "R_LIBS", "NODE_PATH"),
    *("PERL5LIB", "CLASSPATH", "MAKEFLAGS", "TZ", "LANG", "LC_ALL", "LC_COLLATE", "LC_NUMERIC"),
)


def unlisted_variable(texts: Iterable[str], listed: Collection[str]) -> str | None:
    """Return an environment variable that the scripts use but --env does not list, or None.

    `texts` are the scripts' contents. Only variables that are currently set count.
    """
    names: set[str] = set()
    for text in texts:
        names.update(_LIKE_A_VARIABLE(text), re.findall(r"\w+", " ".join(_ARITHMETIC(text))))
    unlisted = names.intersection(os.environ).difference(listed, _ALWAYS_COMPARED)
    return min((name for name in unlisted if not _IS_A_PLACE(name)), default=None)


def check_variables(texts: Iterable[str], listed: Collection[str]) -> None:
    if name := unlisted_variable(texts, listed):
        raise IncomparableError(f"its code names the variable {name}, which --env does not list")


def named_descriptors(words: Iterable[str]) -> list[int]:
    """Return each inherited descriptor N that the command line names as `/dev/fd/N`.

    A shell passes such paths for `<(...)`.
    """
    numbers = []
    for number in map(int, _NAMES_A_DESCRIPTOR(" ".join(words))):
        with suppress(OSError):
            numbers += [number] * (number > 2 and os.get_inheritable(number))
    return numbers


def unseen_input(words: Iterable[str]) -> str | None:
    """Return a message if the command may get data from stdin or `/dev/fd/N`, or else None.

    Such data cannot be fingerprinted, so the command must not be cached.
    """
    if _has_input():
        return "its standard input is a pipe or a file. Add </dev/null if unused"
    return next((f"it is given /dev/fd/{number}" for number in named_descriptors(words)), None)


def surroundings(root: str, words: Iterable[str]) -> Known:
    """Fingerprint the working folder, and variables such as TZ that affect any command.

    Raise `IncomparableError` if the command may get data from stdin or another descriptor.
    """
    if reason := unseen_input(words):
        raise IncomparableError(reason)
    known = {WORKING_FOLDER: os.path.relpath(os.getcwd(), root)}
    for name in filter(os.environ.get, _ALWAYS_COMPARED):
        known[Dependency(Kind.VARIABLE, name)] = digest(os.environ[name].replace(f"{root}/", "./"))
    return known


def declared_code(
    store: Store, root: str, words: list[str], not_source: Collection[str], listed: Collection[str]
) -> Known:
    """Fingerprint the source and the programs of a command that is not watched."""
    source = Source(root)
    scripts = add_program(source, words, [*not_source, store.root])
    code = (name for name in source.files if name in scripts or name.endswith(SCRIPT_SUFFIXES))
    check_variables((source.files[name].data.decode(errors="replace") for name in code), listed)
    needed = (name for name, why in source.gaps.items() if why != UNTRACKED)
    if lacking := [name for name in needed if name in scripts or name.endswith(SCRIPT_SUFFIXES)]:
        raise IncomparableError(f"it is not watched, and its source lacks {lacking[0]}")
    known = {
        Dependency(Kind.SOURCE_FILE, name): digest(repr(content[1:]), content.data)
        for name, content in source.files.items()
    }
    for word in filter(shutil.which, filter(str.isprintable, parts_of(words))):
        known[Dependency(Kind.PROGRAM, os.path.basename(word))] = program_state(store, word)
        if os.path.basename(word).startswith("python"):
            for info in Path(prefix_of(word) or "/").glob("lib/python*/*-packages/*-info"):
                known[Dependency(Kind.PACKAGE, info.stem.partition("-")[0])] = info.stem
    return known


def _has_input() -> bool:
    """Whether standard input may hold data. A pipe that is empty and closed does not."""
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        if stat.S_ISFIFO(mode):
            waiting = select.poll()
            waiting.register(0, select.POLLIN)
            return [event for _, event in waiting.poll(0)] != [select.POLLHUP]
        return stat.S_ISREG(mode) and os.fstat(0).st_size > 0
    return False
