"""Resolving `git:REV:PATH`: the artifact that the lock file pinned at PATH in the commit REV."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cas_manifest.config import Config, read_own_file
from cas_manifest.errors import CasError, InvalidInputError, MissingObjectError, UnknownNameError
from cas_manifest.format.imported_pins import parse_imported
from cas_manifest.format.lock import IMPORTED_FILE, LOCK_FILE, holder_of, parse_lock, pins_mentioned
from cas_manifest.store.store import Store
from cas_manifest.support.git import Repository
from cas_manifest.support.text import some_of

# A revision may hold a colon only in braces, as `main@{2026-03-01 12:00}` does.
_GIT_NAME = re.compile(r"git:((?:[^:{]|\{[^}]*\})+):(.+)", re.DOTALL).fullmatch


class Pinned(NamedTuple):
    """The result of resolving `git:REV:PATH`: the artifact that the commit pinned.

    If PATH names something inside that artifact, `inner_path` is the rest of PATH.
    """

    id: str
    name: str
    """The whole artifact's name, as `git:REV:PATH` with PATH relative to the working folder."""
    rooted_name: str
    """The same name as `git:REV:/PATH`, from the project's root, so it works in any folder."""
    inner_path: str


def pinned_in_git(store: Store, name: str) -> Pinned | None:
    """Resolve a `git:REV:PATH` name, or return None if `name` is not one.

    Raise if the store lacks the pinned artifact.
    """
    if (pinned := _look_up(name)) and not store.exists(pinned.id):
        raise MissingObjectError(
            f"{name} is {pinned.id}, which is not in {store.location}. Read it from "
            "a remote with --store REMOTE, or fetch it with `casm copy NAME --from REMOTE`."
        )
    return pinned


def id_in_git(name: str) -> str | None:
    """Return the id that a `git:REV:PATH` name refers to now, or None if the lookup fails."""
    with suppress(InvalidInputError, UnknownNameError):
        return pinned.id if (pinned := _look_up(name)) else None
    return None


def pinned_path(typed: str, *, or_inside: bool = False) -> str | None:
    """Return a typed path as `casm.lock` spells it, if that pins it now. Otherwise return None.

    With `or_inside`, a path that exists in a pinned folder counts too.
    """
    with suppress(CasError, OSError, ValueError):
        if config := Config.find():
            pins = {
                pin.path: pin.id for pin in pins_mentioned(read_own_file(config.root / LOCK_FILE))
            }
            path = os.path.relpath(typed, config.root)
            is_inside = or_inside and holder_of(path, pins) and os.path.lexists(typed)
            return path if path in pins or is_inside else None
    return None


def _look_up(name: str) -> Pinned | None:
    if not (match := _GIT_NAME(name)) or not (config := Config.find()):
        return None
    revision, typed = match.groups()
    start = config.root if typed.startswith("/") else "."
    typed = typed.lstrip("/")
    # As in any other name, a colon may stand between the artifact and the path in it.
    spellings = (typed, typed.replace(":", "/", 1))
    paths = [os.path.relpath(os.path.join(start, text), config.root) for text in spellings]
    pinned: dict[str, str] = {}
    for pins in _pins_at(config, revision):
        for path in paths:
            if holder := holder_of(path, pins):
                whole = f"git:{revision}:{os.path.relpath(config.root / holder)}"
                inner_path = path[len(holder) + 1 :]
                return Pinned(pins[holder], whole, f"git:{revision}:/{holder}", inner_path)
        pinned |= pins
    raise UnknownNameError(
        f"At {revision}, {LOCK_FILE} does not pin {paths[0]!r}. "
        f"It pins {some_of(list(pinned)) or 'nothing'}."
    )


def _pins_at(config: Config, revision: str) -> Iterator[dict[str, str]]:
    """Yield the pins of a commit's lock, and then those that an import found in that commit."""
    repository = Repository.around(config.root)
    [commit] = repository.ids([f"{revision}^{{commit}}"])
    if commit is None:
        raise UnknownNameError(f"git knows no commit {revision!r} in {repository.top}.")
    path = (config.root / LOCK_FILE).relative_to(repository.top).as_posix()
    [lock] = repository.ids([f"{commit}:{path}"])
    if lock:
        yield parse_lock(repository.contents([lock])[0], f"{revision}:{path}")
    imported = config.root / IMPORTED_FILE
    yield parse_imported(read_own_file(imported), str(imported)).get(commit, {})
