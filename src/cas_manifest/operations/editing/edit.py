"""Putting, removing and moving paths in a stored folder, in one move of its tag or pin."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from cas_manifest.errors import (
    InvalidInputError,
    PathConflictError,
    UnknownNameError,
    UnknownTagError,
)
from cas_manifest.files.file_names import stored_name
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.runs import EDIT_STEP
from cas_manifest.format.shapes import FILE
from cas_manifest.operations.editing.draft import Draft, Item, Parts, Versions, is_folder, shown
from cas_manifest.operations.editing.publishing import EditReport, record_step, warn_of_notes_left
from cas_manifest.operations.editing.sources import Source, Taken, take
from cas_manifest.operations.tag import checked_message, move_tag
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored
from cas_manifest.store.swapping import Backoff
from cas_manifest.store.tags.files import check_tag_name, read_tag
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of

_LONGEST_NAME_BYTES = 255
StoredPath = str | os.PathLike[str]


@public
@contextmanager
def edit(
    fs: HashFS,
    tag: str,
    *,
    message: str | None = None,
    restore_erased: bool = False,
    progress: ProgressCallback | None = None,
) -> Iterator["FolderEdit"]:
    """Change the folder that `tag` names, without its data. The tag moves when the block ends.

    If the tag has moved meanwhile, the changes are made to its new value, unless that differs at
    one of their paths: then `PathConflictError` is raised. After any error the tag is as it was.
    """
    store, reason = as_store(fs), checked_message(message)
    check_tag_name(tag, store.layout)
    pointer = Pointer(
        tag,
        tag,
        read=lambda: read_tag(store, tag).id,
        move=lambda old, new: move_tag(store, tag, old, new, reason),
    )
    with (
        store.transaction(tags=[tag], restore_erased=restore_erased) as tx,
        editing(store, tx, pointer, progress) as folder,
    ):
        yield folder


class Pointer(NamedTuple):
    """What names the folder that is edited: a tag, or a line of `casm.lock`."""

    name: str
    tag: str | None
    read: Callable[[], str | None]
    move: Callable[[str, str], bool]
    """Sets it to the second id if it still has the first, and returns whether it had."""


@contextmanager
def editing(
    store: Store, tx: Transaction, pointer: Pointer, progress: ProgressCallback | None
) -> Iterator["FolderEdit"]:
    if (base := _protected_value(store, tx, pointer)) is None:
        raise UnknownTagError(
            f"There is no tag {pointer.name!r} in {store.location}. An edit moves a tag, so give "
            "one to the folder first. `casm edit` also takes a path that casm.lock pins."
        )
    versions = Versions(store)
    draft = Draft(versions, versions.top(base, repr(pointer.name)))
    folder = FolderEdit(pointer.name, base, pointer, tx, versions, draft, progress)
    try:
        yield folder
    finally:
        folder._is_open = False
    folder.report = folder._publish()


class _Change(NamedTuple):
    """A put of `source` at `path`, a move from `path` `to` another, or else a removal."""

    path: Parts
    source: Taken | None = None
    to: Parts | None = None

    def apply(self, draft: Draft) -> None:
        """Make the change, or raise and leave `draft` as it was."""
        item = draft.get(self.path)
        if self.source:
            if item and is_folder(item) != is_folder(self.source.entry):
                raise InvalidInputError(
                    f"{shown(self.path)} is a {_kind(item)}, and a {self.source.entry.kind} does "
                    "not replace it. Name another path, or remove it first."
                )
            draft.set(self.path, self.source.entry)
            return
        if item is None:
            raise UnknownNameError(f"There is no {shown(self.path)} in the folder.")
        if self.to:
            if self.to[: len(self.path)] == self.path:
                raise InvalidInputError(f"{shown(self.path)} cannot be moved into itself.")
            if draft.get(self.to):
                raise InvalidInputError(
                    f"{shown(self.to)} exists already. Name another path, or remove it first."
                )
            draft.set(self.to, item)
        draft.set(self.path, None)

    def __str__(self) -> str:
        if self.to:
            return f"move {'/'.join(self.path)} to {'/'.join(self.to)}"
        return f"{'put' if self.source else 'remove'} {'/'.join(self.path)}"


@public
@dataclass(eq=False, repr=False)
class FolderEdit:
    """The folder that `edit` gives. Changes apply in order, and one that raises changes nothing."""

    tag: str
    base: str
    """The tag's value when the edit began. Read from this, and no other change is overwritten."""
    _pointer: Pointer
    _tx: Transaction
    _versions: Versions
    _draft: Draft
    _progress: ProgressCallback | None
    report: EditReport | None = None
    """The result, once the block has ended."""
    _changes: list[_Change] = field(default_factory=list)
    _is_open: bool = True

    def put(self, path: StoredPath, source: Source) -> None:
        """Make `path` hold a local file or folder, some bytes, or a stored name such as `b:c.csv`.

        A file replaces a file, and a folder replaces a whole folder. Missing parents are made.
        """
        parts = self._parts(path)
        self._draft.get(parts)  # A bad path is refused before anything is uploaded.
        taken = take(self._versions.store, self._tx, source, self._progress)
        _check_named(path, taken.entry)
        self._add(_Change(parts, taken))

    def remove(self, path: StoredPath) -> None:
        """Remove a file, a symlink or a whole folder. Its parent stays, even if it is empty now."""
        self._add(_Change(self._parts(path)))

    def move(self, old: StoredPath, new: StoredPath) -> None:
        """Give a file, a symlink or a folder the path `new`, at which nothing may be."""
        change = _Change(self._parts(old), to=self._parts(new))
        _check_named(new, self._draft.get(change.path))
        self._add(change)

    def __contains__(self, path: StoredPath) -> bool:
        try:
            return self._draft.get(self._parts(path)) is not None
        except InvalidInputError:
            return False

    def _parts(self, path: StoredPath) -> Parts:
        if not self._is_open:
            raise InvalidInputError(f"This edit of {self.tag!r} has ended. Begin another.")
        return _parts_of(path)

    def _add(self, change: _Change) -> None:
        change.apply(self._draft)
        self._changes.append(change)

    def _publish(self) -> EditReport:
        versions, base, draft = self._versions, self.base, self._draft
        store, backoff, warned = versions.store, Backoff(), set[str]()
        while True:
            old, folder = versions.top(base, repr(self.tag)), draft.store(self._tx)
            target = base if folder == old else folder
            if folder != old and base in versions.outputs:
                target = self._recorded(base, folder)
            elif folder != old:
                sources = (change.source for change in self._changes if change.source)
                earlier = draft.replaced.union(*(source.holders for source in sources))
                warn_of_notes_left(store, earlier - warned, folder)
                warned |= earlier
            if self._pointer.move(base, target):
                return EditReport(target, folder, folder != old, self._pointer.tag, base)
            backoff.before_retry()
            base, draft = self._made_again()

    def _made_again(self) -> tuple[str, Draft]:
        """Return the tag's present value, and a draft of it with the same changes."""
        versions, name = self._versions, repr(self.tag)
        now = _protected_value(versions.store, self._tx, self._pointer)
        kind = "tag" if self._pointer.tag else "pin"
        if now is None:
            raise PathConflictError(f"The {kind} {name} was deleted during this edit.")
        before, draft = (Draft(versions, versions.top(at, name)) for at in (self.base, now))
        touched = {path for change in self._changes for path in (change.path, change.to) if path}
        if paths := sorted("/".join(path) for path in touched if _differs(before, draft, path)):
            raise PathConflictError(
                f"Someone else changed {some_of(paths)} in {name} during this edit. "
                f"The {kind} was left as they set it.",
                paths,
            )
        for change in self._changes:
            change.apply(draft)
        return now, draft

    def _recorded(self, base: str, folder: str) -> str:
        """Record the edit as a step. Each source is an input, so that the gate judges it too."""
        store, inputs, files = self._versions.store, {"before": (base, "")}, {}
        for number, change in enumerate(self._changes, 1):
            if change.source is None:
                continue
            entry, artifact, part, _ = change.source
            if artifact is None:
                data = encode_manifest(FILE, entry._replace(name=change.path[-1]).as_a_file())
                files[stored := Stored.of(data, store.layout)] = data
                artifact = stored.id
            name = str(change).encode(errors="backslashreplace").decode()
            inputs[f"{name} ({number})" if name in inputs else name] = artifact, part
        self._tx.put_manifests([files])
        params = {"changes": list(map(str, self._changes))}
        return record_step(
            store,
            self._tx,
            folder,
            step=EDIT_STEP,
            params=params,
            inputs=inputs,
            tag=self._pointer.tag,
        )


def _protected_value(store: Store, tx: Transaction, pointer: Pointer) -> str | None:
    """Return the pointer's value, which `tx` then protects from gc with all that lies in it."""
    value = pointer.read()
    while value and tx.missing([value], allow_omitted=False):
        # The tag may have moved on since it was read, and gc may have taken this value.
        if (now := pointer.read()) == value:
            raise store.objects.absences.error(value)
        value = now
    return value


def _differs(before: Draft, now: Draft, path: Parts) -> bool:
    """Whether two versions differ at `path`, or a folder on the way to it has gone."""
    for depth in range(1, len(path)):
        old, new = before.get(path[:depth]), now.get(path[:depth])
        if not is_folder(new) or (old and not is_folder(old)):
            return old != new
    return before.get(path) != now.get(path)


def _check_named(path: StoredPath, item: Item | None) -> None:
    if item and not is_folder(item) and os.fspath(path).endswith("/"):
        raise InvalidInputError(f"{os.fspath(path)!r} lacks the name that the file is to have.")


def _kind(item: Item) -> str:
    return "folder" if is_folder(item) else "file"


def _parts_of(path: object) -> Parts:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InvalidInputError(f"A path in a folder is text, not {type(path).__name__}.")
    try:
        parts = tuple(name for name in stored_name(text).split("/") if name not in ("", "."))
    except UnicodeError:
        raise InvalidInputError(f"{text[:200]!r} cannot be the name of a file.") from None
    if not parts or ".." in parts or "\0" in text:
        raise InvalidInputError(
            f"{text[:200]!r} is no path in the folder: it needs a name, and no `..` or NUL."
        )
    if any(len(name.encode(errors="surrogateescape")) > _LONGEST_NAME_BYTES for name in parts):
        raise InvalidInputError(
            f"{text[:200]!r} has a name of over {_LONGEST_NAME_BYTES} bytes, as no file can."
        )
    return parts
