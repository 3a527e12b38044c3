"""A tag's older events, which are kept apart so that its own file stays small.

Each segment is a piece of the history, and never changes. Segments may overlap one another and the
tag's file; the first occurrence of an event fixes its position.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from urllib.parse import unquote

from cas_manifest.format.layout import TAGS
from cas_manifest.store.base import BaseStore
from cas_manifest.store.guards.pins import TAG_SUFFIX
from cas_manifest.store.tags.files import (
    TagEvent,
    TagFile,
    own_events,
    read_file,
    read_tag,
    tag_key,
)
from cas_manifest.support.parallel import map_parallel

HISTORY = ".cas/history/"


def pin_name(name: str) -> str:
    """Return the name that a writer registers with gc to protect a tag's file while changing it."""
    return hashlib.sha256(name.encode()).hexdigest() + TAG_SUFFIX


def whole_history(store: BaseStore, name: str, latest: Sequence[TagEvent]) -> tuple[TagEvent, ...]:
    """Return a tag's full history, oldest first: its older events, followed by `latest`.

    `latest` is the events in the tag's own file, which the caller must have read already.
    """
    keys = _segments(store, name) if name.isprintable() else []
    files = map_parallel(
        lambda key: read_file(store, key, tag_key(name)), keys, store.backend.workers
    )
    events: dict[str, TagEvent] = {}
    for event in (*(event for file in files if file for event in file.events), *latest):
        if (mark := event.marks[0]) not in events or not event.is_history_only:
            events[mark] = event
    return tuple(events.values()) if keys else tuple(latest)


def histories(store: BaseStore, wanted: Callable[[str], bool]) -> dict[str, tuple[TagEvent, ...]]:
    """Return {name: whole history} for each tag, even a deleted one, whose name is `wanted`."""

    def may_be_wanted(stem: str) -> bool:
        # A key with `=` holds only the start of a long name, so its file must be read.
        return bool(stem) and stem[0] != "." and ("=" in stem or wanted(unquote(stem)))

    def read(stem: str) -> TagFile | None:
        file = files.get(stem)
        if stem in older and (named := file or read_file(store, older[stem], TAGS + stem)):
            return TagFile(
                named.name, whole_history(store, named.name, file.events if file else ())
            )
        return file

    backend = store.backend
    listed = (entry.key.removeprefix(TAGS) for entry in backend.list(TAGS))
    stems = [stem for stem in listed if may_be_wanted(stem) and not stem.endswith("/")]
    latest = map_parallel(lambda stem: read_file(store, TAGS + stem), stems, backend.workers)
    files = dict(zip(stems, latest, strict=True))
    # List these last. Events are saved here before they leave a tag's file, so none is missed.
    older = {
        stem: entry.key
        for entry in backend.list(HISTORY)
        if _is_segment(entry.key) and may_be_wanted(stem := entry.key.split("/")[2])
    }
    found = map_parallel(read, sorted({*files, *older}), backend.workers)
    return {file.name: file.events for file in found if file and wanted(file.name)}


def values_of(store: BaseStore, name: str, count: int) -> list[str | None]:
    """Return the ids that a tag has pointed at, newest first. The first is None if it is deleted.

    Older ones may be left out once `count` different values have been found.
    """

    def newest_first(events: Sequence[TagEvent]) -> list[str | None]:
        own = [event.id for event in own_events(reversed(events))]
        return [*own[:1], *filter(None, own[1:])]

    latest = read_tag(store, name).events
    if len(set(values := newest_first(latest))) >= count and not any(
        event.is_history_only for event in latest
    ):
        return values
    return newest_first(whole_history(store, name, latest))


def set_aside(store: BaseStore, name: str, events: Sequence[TagEvent]) -> None:
    """Save `events` in a separate file of the tag's history, unless that file already exists."""
    data, keys = TagFile(name, tuple(events)).encode(), _segments(store, name)
    digest = hashlib.sha256(data).hexdigest()[:16]
    if not any(key.endswith(digest) for key in keys):
        store.backend.write(f"{_folder(name)}{len(keys):08}-{digest}", [data], len(data))


def make_own(store: BaseStore, name: str, marks: Collection[str]) -> None:
    """Make events that were copied from another store count in this store's history of a tag.

    Call this once their objects have been copied too. `marks` has the events' tokens.
    """
    if not marks:
        return
    latest = read_tag(store, name).events
    copied = (event for event in whole_history(store, name, latest) if event.is_history_only)
    chosen = (event for event in copied if event.marks[0] in marks)
    if own := [event._replace(token=event.token[1:]) for event in chosen]:
        set_aside(store, name, [*latest, *own])


def _folder(name: str) -> str:
    return f"{HISTORY}{tag_key(name).removeprefix(TAGS)}/"


def _segments(store: BaseStore, name: str) -> list[str]:
    keys = (entry.key for entry in store.backend.list(_folder(name)))
    return sorted(filter(_is_segment, keys))


def _is_segment(key: str) -> bool:
    return key.rpartition("/")[2][:1].isdigit()
