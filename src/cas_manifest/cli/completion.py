"""Answering the scripts that `casm --install-completion` installs.

Typer works out what is being typed. Its own answers are not used, because a shell would expand or
run parts of them, and a tag's name is written by whoever can write to the store.
"""

import glob
import json
import os
import re
import shlex
import signal
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any

import typer
from typer._completion_classes import PowerShellComplete

from cas_manifest.cli.session import given_store, open_location, place_of

SECONDS_TO_WAIT = 3
_CURSOR = "\0"
_is_plain = re.compile(r"[\w./:=+-]*").fullmatch
_is_word_break = re.compile(r"[:=@]+").fullmatch


def candidates(ctx: typer.Context, metavar: str, kinds: Collection[str], typed: str) -> list[str]:
    """Return the tags, remotes and paths, as `kinds` asks, that could be meant by `typed`."""
    from cas_manifest.config import Config

    is_pair = "=" in metavar or (metavar, ctx.info_name, "=" in typed) == ("TAG", "run", True)
    label, sign, start = typed.partition("=") if is_pair else ("", "", typed)
    if is_pair and not sign:
        return []
    if "tags" in kinds:
        is_fetched = metavar == "THEIRS" or ctx.info_name == "copy"
        location = ctx.params.get("from_") if is_fetched else None
        location = location or given_store(ctx, ctx.params.get("store"))
        names = _unattended(lambda: _tags(location and os.path.expandvars(location), start))
    else:
        config = Config.find()
        names = [name for name in (config.remotes if config else ()) if name.startswith(start)]
    if names and "paths" in kinds:  # The shell offers paths by itself only if it gets no answer.
        paths = glob.glob(f"{glob.escape(start)}*")
        names += [path + "/" * os.path.isdir(path) for path in paths]
    return sorted({label + sign + name for name in names if name.isprintable()})


def _tags(location: str | None, start: str) -> list[str]:
    from cas_manifest.store.tags.files import likely_tags

    # Opening a project's own store would create it in a fresh clone.
    return likely_tags(open_location(place_of(location)._replace(is_own=False)), start)


def _unattended(list_names: Callable[[], list[str]]) -> list[str]:
    """Call `list_names` in a process that has little time. If it fails, there are no names.

    That process has no terminal, so a helper for credentials cannot ask for a password.
    """
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(SECONDS_TO_WAIT)
            _silence(0, 1)
            with open(writing, "w") as pipe:
                json.dump(list_names(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # A helper that it started may still be waiting.
    os.waitpid(child, 0)
    try:
        return list(json.loads(text))
    except ValueError:
        return []


def _silence(*descriptors: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor)


def answer(command: Any, shell: str) -> int:
    """Print what the script for `shell` expects, and return the exit code that it expects."""
    _silence(2)  # Any error or warning would land in the middle of the line being typed.
    # Each shell's class resolves words alike, and only PowerShell's reading of the line is needed.
    resolver = PowerShellComplete(command, {}, "casm", "_CASM_COMPLETE")
    if shell == "bash":
        line, last_piece = _line_of_bash()
    else:
        line, last_piece = os.environ.get("_TYPER_COMPLETE_ARGS", ""), ""
    words, quote = _split(line)
    before, typed = words[1:-1], words[-1]
    if shell not in ("bash", "zsh", "fish"):
        before, typed = resolver.get_completion_args()
    found: dict[str, str] = {}
    with suppress(Exception):
        option = "".join(typed.partition("=")[:2]) if re.match(r"-.*=", typed) else ""
        for item in resolver.get_completions(before, typed):
            found[option + item.value] = item.help or ""
    if shell == "bash":
        print(*_for_bash(found, typed, last_piece, quote), sep="\n")
    elif shell == "zsh":
        print(_for_zsh(found))
    elif shell != "fish":
        print(*(f"{word}:::{found[word] or ' '}" for word in filter(_is_plain, found)), sep="\n")
    elif os.environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        return 0 if found else 1
    else:  # fish quotes what it inserts.
        print(*(f"{word}\t{text}" for word, text in found.items()), sep="\n")
    return 0


def _split(line: str) -> tuple[list[str], str]:
    """Return the words of an unfinished line, and any open quote. The last word may be empty."""
    for quote in ("", "'", '"'):
        with suppress(ValueError):
            *words, last = shlex.split(line + _CURSOR + quote)
            return [*words, last.removesuffix(_CURSOR)], quote
    return [""], ""


def _line_of_bash() -> tuple[str, str]:
    """Return the line up to the cursor, and its last piece.

    Bash cuts words into pieces at `:`, `=` and `@`, as in `s3://bucket`. This joins them again.
    """
    text = os.environ["COMP_WORDS"]
    pieces = [*text.split("\n" if "\n" in text else " "), ""][: int(os.environ["COMP_CWORD"]) + 1]
    line = pieces[0]
    for previous, piece in pairwise(pieces):
        continues = _is_word_break(previous) and piece and not piece.startswith("-")
        line += piece if continues or _is_word_break(piece) else f" {piece}"
    return line, pieces[-1]


def _for_bash(words: Collection[str], typed: str, last_piece: str, quote: str) -> list[str]:
    """Return the text that bash should put in place of the last piece. It inserts that as it is."""
    if quote:
        replaced = last_piece.rpartition(quote)[2]
    else:
        replaced = "" if _is_word_break(last_piece) else _split(last_piece)[0][-1]
    kept = typed.removesuffix(replaced)
    if kept.endswith("@") and not quote:  # Bash replaces this one sign too.
        kept = kept[:-1]
    ends = [word.removeprefix(kept) for word in words]
    if quote:  # Inside quotes, no one way of escaping holds for all of these.
        return [end for end in ends if not re.search(r"""['"\\$`!*?[(]""", end)]
    return ["".join(char if _is_plain(char) else f"\\{char}" for char in end) for end in ends]


def _for_zsh(found: dict[str, str]) -> str:
    """Return the code that the script evaluates, with all text spelled as numbers."""
    if not found:
        return "_files || { compset -P 1 '*=' && _files }"
    entries = (
        re.sub(r"[\\:]", r"\\\g<0>", word) + (text and f":{text}") for word, text in found.items()
    )
    spelled = ("".join(f"\\x{byte:02x}" for byte in entry.encode()) for entry in entries)
    array = " ".join(f"$'{entry}'" for entry in spelled)
    return f"local -a found=({array}); _describe casm found"
