"""Merging two versions of a folder three ways, by whole files."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from cas_manifest.errors import InvalidInputError, MissingObjectError, PathConflictError
from cas_manifest.files.repeats import ENTRIES_TO_COMPARE, check_repeats
from cas_manifest.format.runs import MERGE_STEP
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.names import Name, Resolved, check_settable, resolve
from cas_manifest.operations.copy import copy_closure
from cas_manifest.operations.editing.ancestry import (
    common_version,
    line_of_descent,
    merged_whole,
    unknown_to,
)
from cas_manifest.operations.editing.draft import Draft, Parts, Versions, is_folder
from cas_manifest.operations.editing.publishing import EditReport, record_step, warn_of_notes_left
from cas_manifest.operations.tag import checked_message, move_tag
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.swapping import Backoff
from cas_manifest.store.tags.files import History, read_tag
from cas_manifest.store.tags.history import whole_history
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import counted, some_of

Side = Literal["ours", "theirs"]


@public
def merge(
    fs: HashFS,
    ours: Name,
    theirs: Name,
    *,
    base: Name | None = None,
    tag: str | None = None,
    prefer: Side | None = None,
    message: str | None = None,
    source: HashFS | None = None,
    progress: ProgressCallback | None = None,
) -> EditReport:
    """Combine the changes that two folders made to `base`, and point `tag` at the result.

    Without `base`, both must be tags whose histories show it. A path that both changed raises
    `PathConflictError`, unless `prefer` picks a side. `theirs` may be in the store `source`.
    """
    store, reason = as_store(fs), checked_message(message)
    origin = store if source is None else as_store(source)
    if prefer not in (None, "ours", "theirs"):
        raise InvalidInputError(f"Prefer 'ours' or 'theirs', not {prefer!r:.80}.")
    if tag is not None:
        check_settable(store, tag)
    elif reason:
        raise InvalidInputError("A message is kept in a tag's history, so give a tag too.")
    with store.transaction(tags=[tag] if tag else []) as tx:
        versions, backoff = Versions(store), Backoff()
        while True:
            sides = resolve(store, ours), resolve(origin, theirs)
            lines = _line_of(store, sides[0]), _line_of(origin, sides[1])
            start = resolve(store, base) if base is not None else _base_of(sides, lines)
            if origin is not store:
                _fetch(origin, store, tx, [sides[1].id, start.id], progress)
            if absent := tx.missing({side.id for side in sides}, allow_omitted=False):
                if (resolve(store, ours), resolve(origin, theirs)) != sides:
                    backoff.before_retry()
                    continue  # A tag has moved on since it was read, and gc took the old value.
                raise store.objects.absences.error(min(absent))
            # The expected value must be the one that was merged, or a change in between is lost.
            merged = [side for side in sides[: 1 + (origin is store)] if tag and side.tag == tag]
            latest = merged[0].history if merged else read_tag(store, tag).events if tag else ()
            history = whole_history(store, tag, latest) if tag else ()
            if latest and latest[-1].id not in {side.id for side in sides}:
                _check_replaceable(tag, history, lines)
            report = Merge(versions, tx, prefer, tag).run(*sides, start)
            if tag is None:
                return report
            news = unknown_to(history, *merged_whole(lines, start.id))
            if move_tag(store, tag, latest[-1].id if latest else None, report.id, reason, news):
                return report
            backoff.before_retry()


def _line_of(store: Store, side: Resolved) -> History:
    return line_of_descent(whole_history(store, side.tag, side.history)) if side.tag else ()


def _check_replaceable(tag: str | None, history: History, lines: tuple[History, History]) -> None:
    """Refuse to replace a third tag whose history would go on claiming changes that it has lost."""
    merged = [event for event in line_of_descent(history) if event.is_history_only]
    if unknown_to([*lines[0], *lines[1]], merged):
        raise InvalidInputError(
            f"The tag {tag!r} holds merged changes that neither side has. "
            "Make it one of the sides, choose another tag, or delete it first."
        )


def _base_of(sides: tuple[Resolved, Resolved], lines: tuple[History, History]) -> Resolved:
    if sides[0].id == sides[1].id:
        return Resolved(sides[0].id)
    if found := common_version(*lines):
        return Resolved(found)
    cause = "The tags' histories do not show" if all(lines) else "Only two tags can show"
    raise InvalidInputError(
        f"{cause} which version both sides came from. Name it with --base, as in "
        f"--base {sides[0].tag or 'TAG'}~1. `casm tag TAG --log` lists a tag's earlier values."
    )


def _fetch(
    origin: Store,
    store: Store,
    tx: Transaction,
    ids: Collection[str],
    progress: ProgressCallback | None,
) -> None:
    if wanted := list(origin.objects.find(tx.missing(ids, allow_omitted=False))):
        copy_closure(origin, store, wanted, progress=progress)


@dataclass
class Merge:
    """One merge of resolved versions. It sets no tag, and `tag` is only for the Run's record."""

    versions: Versions
    tx: Transaction
    prefer: Side | None
    tag: str | None = None
    _opened: set[str] = field(default_factory=set, init=False)
    """Their folders that files were taken out of."""

    def run(self, ours: Resolved, theirs: Resolved, base: Resolved | None) -> EditReport:
        """Store the merged folder. A `base` of None stands for an empty folder."""
        versions, store = self.versions, self.versions.store
        wholes = {"ours": ours.within or ours, "theirs": theirs.within or theirs}
        self.tx.require({whole.id for whole in wholes.values()}, allow_omitted=False)
        if base and self.tx.missing([base.id], allow_omitted=False):
            raise MissingObjectError(
                f"The base, {base.id}, is not in {store.location}. gc keeps a tag's old value only "
                "for its grace period, unless `casm retain` or another tag keeps it. "
                "Copy it from a store that has it, or name another with --base."
            )
        mine, other = self._folder(ours, "Our side"), self._folder(theirs, "Their side")
        draft = Draft(versions, mine)
        conflicts = self._combine(draft, mine, other, base and self._folder(base, "The base"))
        if conflicts and not self.prefer:
            raise PathConflictError(
                f"Both sides changed {counted(len(conflicts), 'path')}: {some_of(conflicts)}. "
                "Nothing was changed. Settle them with --prefer ours or --prefer theirs.",
                conflicts,
            )
        target = folder = draft.store(self.tx)
        for whole in wholes.values():  # A folder inside an Output has that Output's lineage too.
            versions.top(whole.id, whole.id)
        has_lineage = any(whole.id in versions.outputs for whole in wholes.values())
        only_they_moved = base and base.id == ours.id and not theirs.within
        if folder == mine and not ours.within:
            target = ours.id
        elif only_they_moved and theirs.id in versions.outputs:
            target = theirs.id
        elif has_lineage:
            inputs = {"ours": (wholes["ours"].id, ours.path)}
            inputs["theirs"] = wholes["theirs"].id, theirs.path
            params = {"base": base and base.id, "prefer": self.prefer, "settled": conflicts}
            target = record_step(
                store, self.tx, folder, step=MERGE_STEP, params=params, inputs=inputs, tag=self.tag
            )
        else:
            warn_of_notes_left(store, draft.replaced | self._opened, folder)
        start = base.id if base else None
        return EditReport(target, folder, folder != mine, self.tag, start, tuple(conflicts))

    def _folder(self, version: Resolved, role: str) -> str:
        if version.file:
            raise InvalidInputError(f"{role} is a file, and not a folder.")
        return self.versions.top(version.id, role)

    def _combine(self, draft: Draft, ours: str, theirs: str, base: str | None) -> list[str]:
        """Make their changes in `draft`, and return the paths that both sides changed.

        Only the folders that both sides changed are read.
        """
        conflicts: list[Parts] = []
        half_removed: list[Parts] = []
        pending: list[tuple[Parts, tuple[str | None, ...]]] = [((), (ours, theirs, base))]
        sizes: dict[str | None, int] = {}
        entries = listed = 0
        while pending:
            path, folders = pending.pop()
            mine, other, before = listings = [self.versions.entries(at) for at in folders]
            self._opened.update(filter(None, folders[1:2]))
            for folder, listing in zip(folders, listings, strict=True):
                listed += 0 if folder in sizes else sizes.setdefault(folder, len(listing))
            entries += max(map(len, listings))
            check_repeats(entries, listed, ENTRIES_TO_COMPARE, "merge")
            for name in mine.keys() | other.keys():
                a, b, old = mine.get(name), other.get(name), before.get(name)
                if b in (a, old):
                    continue
                if not (a and b) and is_folder(a or b) != is_folder(old):
                    old = None  # Both removed it, and one put something of the other kind there.
                if b == old:
                    continue
                if a == old:
                    draft.set((*path, name), b)
                elif all(is_folder(entry) for entry in (a, b) if entry):
                    pending.append(((*path, name), tuple(map(_folder_id, (a, b, old)))))
                    half_removed += [] if a and b else [(*path, name)]
                else:
                    conflicts.append((*path, name))
                    if self.prefer == "theirs":
                        draft.set((*path, name), b)
        # A folder that one side removed stays only for what the other side added or changed.
        for path in reversed(half_removed):
            if (left := draft.get(path)) and draft.is_empty(left):
                draft.set(path, None)
        return sorted(map("/".join, conflicts))


def _folder_id(entry: Entry | None) -> str | None:
    return entry.target if entry and entry.kind == "folder" else None
