"""Reading, setting, deleting and copying tags."""

from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from dataclasses import dataclass
from functools import cached_property, partial

from cas_manifest.errors import TagConflictError, UnknownNameError, UnknownTagError
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import FILE
from cas_manifest.graph.names import Name, Resolved, check_settable, resolve
from cas_manifest.operations.note import fit_to_store
from cas_manifest.ref import Ref, ref_of_tag
from cas_manifest.store.opening import as_store
from cas_manifest.store.rules import dated_by_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import (
    History,
    TagEvent,
    TagFile,
    own_events,
    read_tag,
    readable_files,
    readable_tags,
)
from cas_manifest.store.tags.history import whole_history
from cas_manifest.store.tags.merging import events_to_add
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.text import as_html, counted
from cas_manifest.support.waiting import log

MAX_MESSAGE_CHARACTERS = 1000


@public
class Tags(MutableMapping[str, Ref]):
    """A store's tags, read afresh at every access.

    A tag keeps the closure of its target from gc. When it is moved or deleted, its old target
    stays for the grace period.
    """

    def __init__(self, fs: HashFS) -> None:
        self._store = as_store(fs)

    def __getitem__(self, name: str) -> Ref:
        if target := read_tag(self._store, name).id:
            return ref_of_tag(name, target)
        raise self._unknown(name)

    def __setitem__(self, name: str, target: Name) -> None:
        self._change(name, target, lambda current: None)

    def __delitem__(self, name: str) -> None:
        self.set(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(readable_tags(self._store))

    def __len__(self) -> int:
        return len(readable_tags(self._store))

    def __repr__(self) -> str:
        return f"Tags({self._store!r})"

    def _repr_html_(self) -> str:
        from cas_manifest.queries.summaries import in_order, of_tags, table_of

        rows = in_order(of_tags(self._store, readable_files(self._store, locks=False)))
        return as_html(table_of(rows), f"{counted(len(rows), 'tag')} in {self._store.location}")

    def items(self) -> ItemsView[str, Ref]:
        return self._snapshot().items()

    def values(self) -> ValuesView[Ref]:
        return self._snapshot().values()

    def history(self, name: str) -> list[TagEvent]:
        """Return a tag's changes in this store, oldest first, even if the tag was deleted."""
        latest = read_tag(self._store, name).events
        if events := isinstance(name, str) and whole_history(self._store, name, latest):
            return own_events(events)
        raise self._unknown(name)

    def set(self, name: str, target: Name | None, *, message: str | None = None) -> None:
        """Point a tag at `target`, or delete it if that is None. `history` shows the `message`."""

        def check(current: str | None) -> None:
            if current is None and target is None:
                raise self._unknown(name)

        if target is None:
            check(read_tag(self._store, name).id)
        self._change(name, target, check, message)

    def compare_and_set(
        self, name: str, expected: Name | None, target: Name | None, *, message: str | None = None
    ) -> None:
        """Set a tag only if it now points at `expected`, or raise `TagConflictError`.

        None means no tag: as `expected` it creates one, and as `target` it deletes one.
        """
        expected_id = None if expected is None else resolve(self._store, expected).id
        self._change(name, target, partial(_must_match, self._store, name, expected_id), message)

    def _change(
        self,
        name: str,
        artifact: Name | None,
        check: Callable[[str | None], None],
        message: str | None = None,
    ) -> None:
        reason = checked_message(message)
        if artifact is not None:
            check_settable(self._store, name)
        target = None if artifact is None else target_id(self._store, artifact)
        _record(self._store, name, target, check, reason)

    def _snapshot(self) -> dict[str, Ref]:
        return {name: ref_of_tag(name, oid) for name, oid in readable_tags(self._store).items()}

    def _unknown(self, name: str) -> UnknownTagError:
        return UnknownTagError(f"There is no tag {name!r:.600} in {self._store.location}.")


def checked_message(message: str | None) -> str:
    return "" if message is None else fit_to_store(message, most=MAX_MESSAGE_CHARACTERS)


def _record(
    store: Store,
    name: str,
    target: str | None,
    check: Callable[[str | None], None],
    message: str,
    merged: History = (),
) -> None:
    """Add an event to a tag's history, unless `check` raises for the tag's present value."""

    def decide(file: TagFile) -> list[TagEvent]:
        check(file.id)
        if file.id == target and not merged:
            return []
        event = dated_by_store(store, TagEvent.new(target, message=message))
        return [*(earlier.as_history_only() for earlier in merged), event]

    with store.transaction() as tx:
        if tx.set_tag(name, target, decide) == target and not merged:
            _warn_of_no_move(name, message)


def _warn_of_no_move(name: str, message: str) -> None:
    if message:
        log.warning("The tag %r did not move, so the message is not recorded.", name)


def move_tag(
    store: Store, name: str, expected: str | None, target: str, message: str, merged: History = ()
) -> bool:
    """Point a tag at `target` if it is still at `expected`, and return whether it was.

    `merged` are events of other tags whose values are now part of this one. They join its history
    as values that it never had, where a later merge finds its base.
    """
    if target == expected and not merged:
        _warn_of_no_move(name, message)
        return True
    try:
        _record(store, name, target, partial(_must_match, store, name, expected), message, merged)
    except TagConflictError:
        return False
    return True


def require_value(store: Store, name: str, expected: Name | None) -> str | None:
    """Return the id of `expected`, or raise if the tag is not at that. None expects no tag."""
    expected_id = None if expected is None else resolve(store, expected).id
    _must_match(store, name, expected_id, read_tag(store, name).id)
    return expected_id


def _must_match(store: Store, name: str, expected: str | None, current: str | None) -> None:
    if current != expected:
        raise TagConflictError(
            f"The tag {name!r} in {store.location} is {current or 'not set'}, but "
            f"was expected to be {expected or 'not set'}. It was left as it is."
        )


def change_tag(
    store: Store, name: str, target: Name | None, expect: str | None, message: str | None = None
) -> str | None:
    """Point a tag at `target` and return the target's id. If `target` is None, delete the tag.

    Raise unless the tag now points at `expect`. "" expects no tag, and None skips the check.
    """
    tags, new = Tags(store), None
    if target is not None:
        check_settable(store, name)  # Check first, because `target_id` may write a manifest.
        try:
            new = target_id(store, target)
        except UnknownNameError as unknown:
            from cas_manifest.operations.keep_lost import store_lost_run

            new = store_lost_run(store, target, unknown)
    if expect is not None:
        tags.compare_and_set(name, expect or None, new, message=message)
    else:
        tags.set(name, new, message=message)
    return new


def target_id(store: Store, name: Name) -> str:
    """Return the id to put in a tag that is to point at `name`.

    If `name` is `folder:file`, store a File manifest for that file and return its id. The manifest
    keeps the file's name, and stops its bytes from being mistaken for a manifest.
    """
    found = resolve(store, name)
    if found.file is None:
        return found.id
    with store.transaction() as tx:
        tx.require([found.id])
        return tx.put_manifest(encode_manifest(FILE, found.file.as_a_file())).id


@dataclass
class TagMove:
    """Sets one tag at a copy's destination, unless that would undo a change made there."""

    origin: Store
    target: Store
    root: Resolved
    """The tag at the source. Its id is empty if only a deleted tag's history is to be copied."""
    force: bool
    before: str | None = None
    """The value that the tag had at the destination."""

    @property
    def name(self) -> str:
        return self.root.tag or ""

    @cached_property
    def history(self) -> tuple[TagEvent, ...]:
        """The tag's whole history at the source."""
        return whole_history(self.origin, self.name, self.root.history)

    def check(self) -> bool:
        """Raise if the destination's tag conflicts. Return whether the tag needs updating."""
        file = read_tag(self.target, self.name)
        self.before = file.id
        return bool(self._decide(file))

    def make(self) -> None:
        with self.target.transaction() as tx:
            self.before = tx.set_tag(self.name, self.root.id or None, self._decide)

    def _decide(self, file: TagFile) -> list[TagEvent]:
        if file.events and self.root.history[-1].marks[0] in file.events[-1].marks:
            return []
        ours = whole_history(self.target, self.name, file.events)
        # A copy deletes no tag, not even one that was set at the destination meanwhile.
        may_change = self.root.id or file.id is None
        events = events_to_add(ours, self.history, force=self.force) if may_change else None
        if events is None:
            last = ours[-1]
            raise TagConflictError(
                f"The tag {file.name!r} in {self.target.location} was "
                f"{f'set to {last.id}' if last.id else 'deleted'} by {last.by} at "
                f"{last.time.isoformat(timespec='seconds')}, and the tag in "
                f"{self.origin.location} does not follow from that. It was left as it is. "
                "Use force (--force) to replace it."
            )
        return events
