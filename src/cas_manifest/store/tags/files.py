"""Checking tag names, and reading tag files. A tag's file lists its latest changes ("events").

Deleting a tag adds an event and keeps the file. Every change is thus one conditional write, which
S3 servers honour more reliably than a conditional delete.
"""

import hashlib
import json
import re
import string
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote

from cas_manifest.backends.base import KeyEntry
from cas_manifest.errors import (
    CasError,
    FormatError,
    InvalidInputError,
    LimitError,
    StoreError,
    UnreachableError,
)
from cas_manifest.format.layout import TAGS, Layout, is_hex
from cas_manifest.store.base import BaseStore
from cas_manifest.store.journal import note_other_use
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.waiting import log, whoami

MAX_TAG_CHARACTERS = 512
KEEPER = "last-copy/"
"""The name prefix of tags that protect blobs which another store has evicted to this one."""
_LOCK_TAG = re.compile(r"locks/([^/]+)/lock-[0-9a-f]{20}").fullmatch
_PLAIN = frozenset((string.ascii_lowercase + string.digits + "-_").encode())
_LONGEST_FILE_NAME = 200
KEPT_OF_A_LONG_NAME = 128


def check_tag_name(name: object, layout: Layout) -> None:
    """Raise unless `name` can be a tag."""
    if not isinstance(name, str):
        raise InvalidInputError(f"A tag's name is text, not {type(name).__name__}.")
    if len(name) > MAX_TAG_CHARACTERS:
        raise LimitError(
            f"The tag name {name[:40]!r}... has {len(name):,} characters, "
            f"and the limit is {MAX_TAG_CHARACTERS}."
        )
    if not name or name != name.strip() or not name.isprintable():
        raise InvalidInputError(
            f"{name!r} cannot be a tag: a name is printable, not empty, "
            "and has no space at either end."
        )
    if layout.digest_of(name):
        raise InvalidInputError(f"{name!r} cannot be a tag, because it spells an id.")


def lock_tag(project: str, manifest: str) -> str:
    """Return the name of the tag that keeps one version of a project's lock file from gc.

    `manifest` is the id of the manifest that lists what that version pins.
    """
    return f"locks/{project}/lock-{manifest[:20]}"


def project_of_tag(name: str) -> str | None:
    """Return the project in a name that `lock_tag` made. None for any other name."""
    return match[1] if (match := _LOCK_TAG(name)) else None


def group_of_tag(name: str) -> str:
    """Return `locks/PROJECT/*` for a tag that `lock_tag` named, and `name` for any other tag.

    Reports use this to show a project's many lock tags as one.
    """
    return f"locks/{project}/*" if (project := project_of_tag(name)) else name


def tag_key(name: str) -> str:
    """The key of a tag's file. Names that differ only in case get different keys."""
    raw = name.encode()
    encoded = "".join(chr(byte) if byte in _PLAIN else f"%{byte:02x}" for byte in raw)
    if len(encoded) > _LONGEST_FILE_NAME:
        encoded = f"{encoded[:KEPT_OF_A_LONG_NAME]}={hashlib.sha256(raw).hexdigest()}"
    return TAGS + encoded


@public
class TagEvent(NamedTuple):
    """One change of a tag. `id` is the new value, or None if the tag was deleted."""

    id: str | None
    time: datetime
    by: str
    token: str
    """Identifies the event in every store. A forced copy appends `/` and the source's token.

    A leading `~` means that this store got the event by a copy, and never had its value.
    A message follows a space. It lies here because earlier releases drop any other field.
    """

    @classmethod
    def new(
        cls, target: str | None, adopting: "TagEvent | None" = None, message: str = ""
    ) -> "TagEvent":
        token = str(uuid.uuid4())
        token += " " + message.replace("%", "%25").replace("/", "%2f") if message else ""
        token += f"/{adopting.token}" if adopting else ""
        return cls(target, datetime.now(UTC), whoami(), token)

    @property
    def message(self) -> str | None:
        """Why the tag moved, if its writer said so. A forced copy has the source's message."""
        return unquote(self.marks[-1].partition(" ")[2]) or None

    @property
    def marks(self) -> list[str]:
        """The unique ids in `token`, by which this event is recognised in other stores.

        The first is the event's own. If a forced copy made the event, the source event's follow.
        """
        return self.token.removeprefix("~").split("/")

    @property
    def is_history_only(self) -> bool:
        """Whether the tag had this value only in another store, whose history was copied here."""
        return self.token.startswith("~")

    def as_history_only(self) -> "TagEvent":
        return self._replace(token="~" + self.token.removeprefix("~"))

    @property
    def may_be_a_copy(self) -> bool:
        """Whether release 1.0.0 wrote this event. It recorded a copied tag like one set by hand."""
        return "-" not in self.token


History = Sequence[TagEvent]


def own_events(history: Iterable[TagEvent]) -> list[TagEvent]:
    """Return the events whose values the tag really had in this store."""
    return [event for event in history if not event.is_history_only]


class TagFile(NamedTuple):
    name: str
    events: tuple[TagEvent, ...] = ()
    version: object | None = None

    @property
    def id(self) -> str | None:
        return self.events[-1].id if self.events else None

    def encode(self) -> bytes:
        history = [event._asdict() | {"time": event.time.isoformat()} for event in self.events]
        return json.dumps({"name": self.name, "history": history}).encode()


def read_tag(store: BaseStore, name: str) -> TagFile:
    """Read a tag's file. The result has no events if there is no such file."""
    try:
        check_tag_name(name, store.layout)
    except InvalidInputError:
        return TagFile(name)
    note_other_use("looks up a tag itself")
    return read_file(store, tag_key(name)) or TagFile(name)


def has_tags_from(store: BaseStore, start: str) -> bool:
    """Whether any tag, even a deleted one, may have a name that starts with `start`."""
    return any(store.backend.list(_key_prefix(start)))


def _key_prefix(start: str) -> str:
    return tag_key(start)[: len(TAGS) + KEPT_OF_A_LONG_NAME]


def twin_key(key: str) -> str:
    """Return the key for a duplicate of the tag file at `key`, which marks the tag as deleted.

    If a listing shows that both files are equal, readers can skip the tag without opening it.
    """
    return f"{TAGS}.{key.removeprefix(TAGS)}"


def survey_tags(store: BaseStore) -> tuple[dict[str, str], dict[str, CasError]]:
    """Return ({tag name: id} for readable tags, {file key: error} for unreadable ones)."""
    files, errors = survey_files(store, deleted=False)
    return ids_of(files), errors


def ids_of(files: Iterable[TagFile]) -> dict[str, str]:
    return dict(sorted((file.name, file.id) for file in files if file.id))


def survey_files(
    store: BaseStore,
    *,
    deleted: bool,
    locks: bool = True,
    known: Mapping[str, TagFile] | None = None,
) -> tuple[list[TagFile], dict[str, CasError]]:
    """Read the store's tag files. Return (readable files, {key: error} for the others).

    If `deleted` is False, the files of deleted tags may be left out. If `locks` is False, the tags
    of projects' lock files are left out, since there may be thousands. A file in `known`, by
    key, is not read again if the listing shows the same version.
    """
    errors: dict[str, CasError] = {}

    def read(key: str) -> TagFile | None:
        file, entry = (known or {}).get(key), listed[key]
        if file and file.version == entry.version and entry.archived is False:
            return file
        try:
            return read_file(store, key)
        except UnreachableError:
            raise
        except (FormatError, StoreError) as error:
            errors[key] = error
            return None

    listed = _listing(store)
    keys = _keys_of_tags(listed, deleted=deleted, locks=locks)
    return list(filter(None, map_parallel(read, keys, store.backend.workers))), errors


def _listing(store: BaseStore, start: str = "") -> dict[str, KeyEntry]:
    """List the files, with their twins, of the tags whose names may begin with `start`."""
    note_other_use("lists the tags of a store")
    prefixes = (_key_prefix(start), twin_key(_key_prefix(start))) if start else (TAGS,)
    return {entry.key: entry for prefix in prefixes for entry in store.backend.list(prefix)}


def _keys_of_tags(listed: Mapping[str, KeyEntry], *, deleted: bool, locks: bool) -> list[str]:
    def is_deleted(entry: KeyEntry) -> bool:
        twin = listed.get(twin_key(entry.key))
        return bool(
            twin and twin.version and (twin.version, twin.size) == (entry.version, entry.size)
        )

    keys = [key for key in listed if not key.endswith("/") and not key.startswith(f"{TAGS}.")]
    keys = [key for key in keys if deleted or not is_deleted(listed[key])]
    return [key for key in keys if locks or not _LOCK_TAG(unquote(key.removeprefix(TAGS)))]


def likely_tags(store: BaseStore, start: str) -> list[str]:
    """Return the names of the tags that begin with `start`, quickly, for a shell to offer.

    In a bucket the listing alone gives most names, so a tag whose deletion left no twin may be
    among them. Projects' lock tags are left out until `start` asks for them.
    """

    def live_name(key: str) -> str | None:
        name = unquote(key.removeprefix(TAGS))
        if store.backend.remote and tag_key(name) == key and twin_key(key) not in listed:
            return name
        with suppress(CasError):
            if (file := read_file(store, key)) and file.id:
                return file.name
        return None

    listed = _listing(store, start)
    keys = _keys_of_tags(listed, deleted=False, locks=start.startswith("locks/"))
    names = map_parallel(live_name, keys, store.backend.workers)
    return [name for name in names if name and name.startswith(start)]


def all_files(
    store: BaseStore, *, deleted: bool, known: Mapping[str, TagFile] | None = None
) -> list[TagFile]:
    """Like `survey_files`, but raise if a tag is unreadable, since it could point at anything."""
    files, errors = survey_files(store, deleted=deleted, known=known)
    if errors:
        raise errors[min(errors)]
    return files


def read_tags(store: BaseStore) -> dict[str, str]:
    return ids_of(all_files(store, deleted=False))


def readable_tags(store: BaseStore, *, locks: bool = True) -> dict[str, str]:
    """Return {tag name: id}, skipping unreadable tags with a warning. Unsafe as a basis for gc."""
    return ids_of(readable_files(store, locks=locks))


def newest_locks(files: Iterable[TagFile]) -> list[TagFile]:
    """Return, of each project's live lock tags, the one that was set last."""
    locks = [file for file in files if file.id and project_of_tag(file.name)]
    locks.sort(key=lambda file: file.events[-1].time)
    return list({project_of_tag(file.name): file for file in locks}.values())


def readable_files(store: BaseStore, *, locks: bool = True) -> list[TagFile]:
    files, errors = survey_files(store, deleted=False, locks=locks)
    for key in sorted(errors):
        log.warning("One tag is left out. %s", errors[key])
    return files


def _is_sound(event: TagEvent) -> bool:
    texts = isinstance(event.by, str) and isinstance(event.token, str)
    return texts and (event.id is None or bool(is_hex(event.id)))


def read_file(store: BaseStore, key: str, tag: str | None = None) -> TagFile | None:
    """Read the tag file at `key`. Return None if it is absent, and raise if it is damaged.

    To read a file of a tag's older history, also pass the key of the tag's own file as `tag`.
    """
    content = store.backend.read(key)
    if content is None:
        return None
    try:
        document = json.loads(content.data)
        events = tuple(
            TagEvent(
                event["id"], datetime.fromisoformat(event["time"]), event["by"], event["token"]
            )
            for event in document["history"]
        )
        file = TagFile(document["name"], events, content.version)
        if not events or tag_key(file.name) != (tag or key) or not all(map(_is_sound, events)):
            raise ValueError("it does not hold this tag")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"The tag file {key} in {store.location} is unreadable. Restore it from a backup, "
            "or remove it and set the tag again."
        ) from error
    return file
