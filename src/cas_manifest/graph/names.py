"""The one way to name an artifact: a Ref, an address, an id, an id prefix or a tag.

A tag may be followed by `~N` or `@TIME`, and any text by `:PATH`. In a project, `git:REV:PATH`
is what a commit pinned.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

from cas_manifest.errors import (
    AmbiguousNameError,
    InvalidInputError,
    ManifestError,
    MissingObjectError,
    UnknownNameError,
)
from cas_manifest.format.layout import is_hex
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.git_names import Pinned, pinned_in_git
from cas_manifest.ref import Ref, text_of
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import TagEvent, check_tag_name, own_events, read_tag
from cas_manifest.store.tags.history import values_of, whole_history
from cas_manifest.support.hashfs_types import HashAddress

T = TypeVar("T")

MIN_PREFIX_LENGTH = 6
_MOST_COLONS = 8
_OPERATOR = re.compile(r"[:~@]/*")
_EARLIER = re.compile(r"(?s)(.+)(?:~([0-9]{1,9})|@([0-9]{4}-[0-9]{2}-[0-9]{2}[^@]*))").fullmatch

Name = str | Ref | HashAddress
Names = Name | Iterable[Name]


class Resolved(NamedTuple):
    """A resolved name: its object id and, if it named a tag, that tag and its history."""

    id: str
    tag: str | None = None
    history: tuple[TagEvent, ...] = ()
    pinned: Pinned | None = None
    """For `git:REV:PATH`, the whole pinned artifact, which PATH may lead into."""
    within: "Resolved | None" = None
    """For a name with a path, the artifact that the path is in."""
    file: Entry | None = None
    """For a path that leads to a file, its entry. A file is never read as a manifest."""
    path: str = ""
    """For a name with a path, that path."""

    @property
    def followed(self) -> str | None:
        """The tag or `git:REV:PATH` name by which the object was asked for, or None.

        A Run records this name, so `status` can tell when it points at something else.
        """
        return self.pinned.rooted_name if self.pinned else self.tag


def resolve(store: Store, name: Name | Resolved) -> Resolved:
    """Resolve `name` to an object id. A full id is not checked, so its object may be absent."""
    if isinstance(name, Resolved):
        return name
    if isinstance(name, Ref | HashAddress):
        text = text_of(name)
        return Resolved(store.layout.digest_of(text) or text)
    if not isinstance(name, str):
        raise InvalidInputError(
            f"An artifact is named by a tag, an id, a Ref or a HashAddress, "
            f"not by {type(name).__name__}."
        )
    whole, path = split(store, name)
    if not path.strip("/"):
        return whole
    folders = Folders(store)
    entry = folders.at(folders.top(whole.id), path)
    file = entry if entry.kind == "file" else None
    return Resolved(entry.target, within=whole, file=file, path=path.strip("/"))


def split(
    store: Store, name: str, look_up: Callable[[str], Resolved | None] | None = None
) -> tuple[Resolved, str]:
    """Split `artifact:path`, and return (the resolved artifact, the path).

    A tag may contain colons, so the longest possible artifact name is tried first.
    """
    look_up = look_up or partial(whole_artifact, store)
    for start, path in splits(name):
        # A file may be named after its hash, which would pass for an id with an extension.
        if not (":" in start and store.layout.digest_of(start)) and (found := look_up(start)):
            return found, path
    if pinned := pinned_in_git(store, name):  # After the tags, one of which may start with `git:`.
        return Resolved(pinned.id, pinned=pinned), pinned.inner_path
    if digest := store.layout.digest_of(name):
        return Resolved(digest), ""
    hint = "`casm tag` lists the tags."
    if name.startswith("git:"):
        hint = "What a commit pinned is git:REV:PATH, in a folder at or below a casm.toml."
    if is_hex(name.lower()) and len(name) < MIN_PREFIX_LENGTH:
        hint = f"An id prefix needs {MIN_PREFIX_LENGTH} digits or more."
    elif is_hex(name):
        hint += " A running or lost run's id works only in `show`, `curves` and `tag`."
    error = UnknownNameError(f"{name[:200]!r} is no tag or id in {store.location}. {hint}")
    error._name = name
    raise error


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split `name` at a colon into (artifact, path), longest artifact first."""
    yield name, ""
    colons = [found.start() for found in re.finditer(":", name)][:_MOST_COLONS]
    yield from ((name[:at], name[at + 1 :]) for at in reversed(colons))


def whole_artifact(store: Store, name: str) -> Resolved | None:
    """Resolve a name that has no `:PATH` part. Return None if nothing has that name."""
    if digest := store.layout.digest_of(name):
        return Resolved(digest)
    file = read_tag(store, name)
    tagged = file.id
    prefix, matches = name.lower(), []
    if is_hex(prefix) and MIN_PREFIX_LENGTH <= len(prefix) < store.layout.digest_length:
        matches = sorted({stored.id for stored in store.objects.scan(prefix)})
    if tagged and matches:
        raise AmbiguousNameError(
            f"{name!r} is both a tag (of {tagged}) and the start of the id {matches[0]}. "
            "Give the full id."
        )
    if len(matches) > 1:
        raise AmbiguousNameError(
            f"{name!r} starts {len(matches)} ids, such as {matches[0]} and {matches[1]}. "
            "Give more digits."
        )
    if tagged:
        return Resolved(tagged, name, file.events)
    if matches:
        return Resolved(matches[0])
    return _earlier_value(store, name)


def _earlier_value(store: Store, name: str) -> Resolved | None:
    """Resolve `tag~N` or `tag@TIME`. None if the name has neither form, or the tag is unknown."""
    if not (match := _EARLIER(name)):
        return None
    tag, back, moment = match.groups()
    try:
        limit = None if back else _end_of(moment)
    except ValueError:
        return None
    if limit:
        events = own_events(whole_history(store, tag, read_tag(store, tag).events))
        known = [event.id for event in events]
        values = [event.id for event in events if event.time <= limit][-1:]
    else:
        known = values_of(store, tag, int(back) + 1)
        values = known[int(back) :]
    if not known:
        return None
    if not (values and values[0]):
        raise UnknownNameError(
            f"The tag {tag!r} had no value at {name[len(tag) :]}. `casm tag --log` lists them."
        )
    if not store.exists(values[0]):
        raise MissingObjectError(
            f"{name} was {values[0]}, which is no longer in {store.location}. "
            "An old value stays only for gc's grace period, "
            "unless another tag, `casm retain` or --keep-last keeps it."
        )
    return Resolved(values[0])


def _end_of(text: str) -> datetime:
    """The last instant of the day, minute or second in `text`, which is UTC by default."""
    if len(text) == len("2026-03-01"):
        return datetime.combine(date.fromisoformat(text), time.max, UTC)
    moment = datetime.fromisoformat(text)
    if not re.match(r".{11}\d\d:\d\d:", text):
        moment = moment.replace(second=59)
    if "." not in text:
        moment = moment.replace(microsecond=999_999)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def resolve_all(
    store: Store, names: Iterable[Names | Resolved | Iterable[Resolved]]
) -> list[Resolved]:
    """Resolve names, each of which may also be a collection of names."""
    given: list[Any] = flattened(list[Any](names))
    return list(dict.fromkeys(resolve(store, name) for name in given))


def resolve_wholes(store: Store, names: Iterable[Names]) -> list[Resolved]:
    """Like `resolve_all`, but `artifact:path` resolves to the artifact, not to the path in it."""
    return list(dict.fromkeys(found.within or found for found in resolve_all(store, names)))


def flattened(arguments: Iterable[T | Iterable[T]]) -> list[T]:
    """Flatten `arguments` into one list. Each is a name or a collection of names."""
    found: list[T] = []
    for argument in arguments:
        single = isinstance(argument, Name | Resolved | bytes) or not isinstance(argument, Iterable)
        found += [argument] if single else argument  # type: ignore[list-item,arg-type]
    return found


def check_settable(store: Store, tag: str, folders: Mapping[str, str] = {}) -> None:
    """Raise if creating `tag` would hide another valid name, such as `data~1` or `data:sub`.

    `folders` maps tags that are about to be set to the local folders that they will name.
    """
    check_tag_name(tag, store.layout)
    if not _OPERATOR.search(tag) or read_tag(store, tag).id:
        return
    if _is_an_earlier_value(store, tag):
        meaning: str | None = "an earlier value of a tag"
    else:
        meaning = _meaning_as_a_path(store, tag, folders)
    if meaning:
        raise InvalidInputError(
            f"{tag!r} cannot be a new tag, because it would hide {meaning}. "
            f"Choose another name, such as `{shlex.quote(_OPERATOR.sub('/', tag))}`."
        )


def _is_an_earlier_value(store: Store, name: str) -> bool:
    try:
        return whole_artifact(store, name) is not None
    except UnknownNameError:
        # A tag gains a value at `~N` as it moves, but never one at a time before it began.
        return name.rpartition("~")[2].isdigit()
    except MissingObjectError:
        return True


def _meaning_as_a_path(store: Store, name: str, folders: Mapping[str, str]) -> str | None:
    """Return a phrase such as `the path 'sub' in 'data'` if `name` already names a path.

    Return None otherwise. The phrase goes in the error that refuses `name` as a new tag.
    """
    with suppress(InvalidInputError, MissingObjectError, UnknownNameError):
        if pinned_in_git(store, name):
            return "a path that a commit pinned"
    for start, path in list(splits(name))[1:]:
        meaning, first = f"the path {path or '/'!r} in {start!r}", path.strip("/").split("/")[0]
        if start in folders and os.path.lexists(os.path.join(folders[start], first)):
            return meaning
        with suppress(AmbiguousNameError, ManifestError, MissingObjectError, UnknownNameError):
            found, stored = whole_artifact(store, start), Folders(store)
            if found and (not first or stored.at(stored.top(found.id), first, follow=False)):
                return meaning
    return None


def matches(name: str, pattern: str) -> bool:
    """Whether `name` is `pattern` itself, or fits its wildcards. `*` also matches a slash."""
    return name == pattern or fnmatchcase(name, pattern)


def is_pattern(store: Store, name: str) -> bool:
    """Whether `name` has wildcards, and does not name an artifact when it is taken literally."""
    try:
        return not set("*?[").isdisjoint(name) and not resolve(store, name)
    except UnknownNameError:
        return True
