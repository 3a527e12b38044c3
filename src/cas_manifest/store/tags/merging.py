"""Deciding how a copy updates a tag, by comparing its history in the two stores.

`ours` is the history at the destination, and `theirs` the one at the source.

A tag's events are copied with it, and each has a token that identifies it in every store. A forced
copy adds an event whose token includes the source event's, so that later copies need no force.
"""

from cas_manifest.store.tags.files import History, TagEvent


def events_to_add(ours: History, theirs: History, *, force: bool) -> list[TagEvent] | None:
    """Return the events to append to the destination's history (`ours`), or None on a conflict.

    `theirs` is the source's history. With `force`, the source wins any conflict.
    """
    events = _unknown_events(ours, theirs, force) if ours else list(theirs)
    return events and [*(event.as_history_only() for event in events[:-1]), events[-1]]


def _unknown_events(ours: History, theirs: History, force: bool) -> list[TagEvent] | None:
    known = {mark for event in ours for mark in event.marks}
    newest, agreed = theirs[-1].marks[0], ours[-1].id == theirs[-1].id
    if newest in ours[-1].marks:
        return []
    if newest not in known and (position := _position(ours, theirs, known)) is not None:
        return [event for event in theirs[position + 1 :] if event.marks[0] not in known]
    if not force and not agreed:
        return None
    # To adopt the source's event would let it bring back a value that was given up here.
    if not force and (
        newest in known or {event.id for event in ours} - {event.id for event in theirs}
    ):
        return []
    earlier = [event for event in theirs[:-1] if event.marks[0] not in known]
    return [*earlier, TagEvent.new(theirs[-1].id, adopting=theirs[-1])]


def _position(ours: History, theirs: History, known: set[str]) -> int | None:
    """Return the index in `theirs` of our latest event, or None if the histories have diverged."""
    own, *adopted = ours[-1].marks
    for position, event in enumerate(theirs):
        if own in event.marks:
            return position
    for position, event in enumerate(theirs):
        if not set(adopted).isdisjoint(event.marks):
            # A later event that we know is one that the forced copy overruled.
            later = (mark for event in theirs[position + 1 :] for mark in event.marks)
            return position if known.isdisjoint(later) else None
    return _position_by_value(ours, theirs)


def _position_by_value(ours: History, theirs: History) -> int | None:
    """Like `_position`, but match events by the id that they set, and not by their token.

    A tag that was set by hand, or copied by release 1.0.0, shares no tokens with the source.
    """
    *before, value = (event.id for event in ours)
    values = [event.id for event in theirs]
    is_rollback = value in before and not ours[-1].may_be_a_copy
    if value is None or value not in values or is_rollback:
        return None
    position = len(values) - 1 - values[::-1].index(value)
    remaining, shared = iter(values), [seen for seen in (*before, value) if seen in values]
    in_order = ours[-1].may_be_a_copy and all(seen in remaining for seen in shared)
    return position if in_order or set(values[position + 1 :]).isdisjoint(before) else None
