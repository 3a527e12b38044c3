"""Finding the version that two tags both came from, by their histories."""

from collections.abc import Callable
from itertools import takewhile

from cas_manifest.store.tags.files import History, TagEvent, own_events


def line_of_descent(history: History) -> History:
    """Return the events that a tag's value follows from.

    A deletion ends that line, and so does a forced copy, which replaces the tag's own values.
    """
    start, own = 0, None
    for at, event in enumerate(history):
        if event.id is None:
            start = at + 1
        elif len(event.marks) > 1 and event.is_history_only:
            start = at  # It was forced elsewhere, so which earlier values it replaced is unknown.
        elif len(event.marks) > 1 and own is not None and history[own].id != event.id:
            start = max(start, own + 1)
        own = own if event.is_history_only else at
    return history[start:]


def common_version(ours: History, theirs: History) -> str | None:
    """Return the latest value in both lines of descent, or None if they do not agree on one.

    A tag may return to an earlier value, so events that a merge or a copy shared count first.
    """
    echoes = _echoes(ours), _echoes(theirs)
    if shared := _last_shared(ours, theirs, lambda event: event.marks[0]):
        if _was_undone(ours, shared[0]) or _was_undone(theirs, shared[1]):
            return None
        ours, theirs = ours[shared[0] :], theirs[shared[1] :]
        if ours[0].marks[0] != theirs[0].marks[0]:
            # Each has merged the other, so only a value that both have had since is a base.
            ours, theirs = (own_events(side[1:]) for side in (ours, theirs))
    ours, theirs = (
        [*side[:1], *(event for event in side[1:] if event not in skipped)]
        for side, skipped in zip((ours, theirs), echoes, strict=True)
    )
    equal = _last_shared(ours, theirs, lambda event: event.id)
    return ours[equal[0]].id if equal and ours[equal[0]].id == theirs[equal[1]].id else None


def _was_undone(history: History, at: int) -> bool:
    """Whether the tag merged the event `at`, and then went back to a value from before that.

    Whether the merged changes are unwanted, or are to be merged again, is then unknown.
    """
    before, since = (
        [event.id for event in own_events(part)] for part in (history[:at], history[at:])
    )
    if not history[at].is_history_only or not since:
        return False
    after_result = takewhile(lambda value: value != since[0], reversed(since))
    return not set(before).isdisjoint(after_result)


def merged_whole(lines: tuple[History, History], base: str) -> list[History]:
    """Return the lines of which a merge from `base` takes every change.

    A base that is later than their common version leaves out what its line changed until then.
    """
    common = common_version(*lines)

    def is_skipping(line: History) -> bool:
        later = takewhile(lambda event: event.id != common, reversed(line))
        return common is not None and any(event.id == base for event in later)

    return [line for line in lines if not is_skipping(line)]


def _echoes(history: History) -> set[TagEvent]:
    """Return the events that came from elsewhere with a value that `history` already had.

    A merged branch brings one for the version that it began at, which makes that version no newer.
    """
    first = {event.id: event for event in reversed(history)}
    return {event for event in history if event.is_history_only and first[event.id] != event}


def _last_shared(
    ours: History, theirs: History, key: Callable[[TagEvent], object]
) -> tuple[int, int] | None:
    """Return the position in each history of its last event whose `key` the other has too."""
    here, there = ({key(event): at for at, event in enumerate(side)} for side in (ours, theirs))
    shared = here.keys() & there.keys()
    return (max(here[at] for at in shared), max(there[at] for at in shared)) if shared else None


def unknown_to(history: History, *others: History) -> list[TagEvent]:
    """Return the events of `others` that `history` lacks, in order."""
    known = {event.marks[0] for event in history}
    events = {event.marks[0]: event for other in others for event in other}
    # With its own mark alone, a forced copy's event does not end the line that it joins.
    return [event._replace(token=mark) for mark, event in events.items() if mark not in known]
