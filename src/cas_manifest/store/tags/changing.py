"""Changing a tag, by one conditional write of its file."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from cas_manifest.errors import AccessDeniedError, CasError
from cas_manifest.store.base import BaseStore
from cas_manifest.store.operation import Operation
from cas_manifest.store.swapping import Swapper
from cas_manifest.store.tags.files import (
    TagEvent,
    TagFile,
    check_tag_name,
    read_tag,
    tag_key,
    twin_key,
)
from cas_manifest.store.tags.history import pin_name, set_aside

MOST_EVENTS, _EVENTS_TO_KEEP = 256, 32

Decide = Callable[[TagFile], list[TagEvent]]


def change_tag(
    store: BaseStore, operation: Operation, name: str, target: str | None, decide: Decide
) -> str | None:
    """Point a tag at `target` (None deletes it), and return the id that it had before.

    `decide` gets the tag's current file, and returns the events to add to its history, or raises to
    refuse. The last event must set `target`. It is called again if the tag changes meanwhile.
    """
    check_tag_name(name, store.layout)
    claims = operation.claims
    file = read_tag(store, name)
    events = decide(file)
    claims.announce({pin_name(name), *filter(None, (target, file.id))})
    operation.require([target] if target else [], allow_omitted=False)
    store.mark()
    operation.flush()
    swapper = Swapper(store.backend, tag_key(name), f"the tag {name!r}")
    while events:
        if file.id is not None:
            # Restart gc's grace period for the old value. In a bucket, announcing it does that.
            (claims.claim if store.guard.covers_every_id else claims.announce)([file.id])
        claims.confirm()
        data = file._replace(events=(*_shortened(store, operation, file), *events)).encode()
        if swapper.swap(data, file.version):
            if target is None and store.backend.remote:
                with suppress(CasError):  # This duplicate only speeds up listings.
                    store.backend.write(twin_key(tag_key(name)), [data], len(data))
            break
        current = read_tag(store, name)
        if any(event.token == events[-1].token for event in current.events):
            break  # it was written, and the answer was lost
        file, events = current, decide(current)
    return file.id


def _shortened(store: BaseStore, operation: Operation, file: TagFile) -> Sequence[TagEvent]:
    """Return the events to keep in a tag's file, moving older ones out if there are too many."""
    if len(file.events) < MOST_EVENTS:
        return file.events
    try:
        set_aside(store, file.name, file.events[:-_EVENTS_TO_KEEP])
    except AccessDeniedError:
        return file.events
    operation.flush()
    return file.events[-_EVENTS_TO_KEEP:]
