"""Pinning and unpinning paths. To pin a path is to store it and list its id in `casm.lock`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cas_manifest.errors import CasError, InvalidInputError, SourceError
from cas_manifest.files.intake.scan import is_folder
from cas_manifest.format.layout import short
from cas_manifest.operations.note import Notes
from cas_manifest.project.comparing import is_within
from cas_manifest.project.pinning import store_for_pin
from cas_manifest.project.project import Project, exclusively
from cas_manifest.project.work_tree import WorkTree
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log


class Added(NamedTuple):
    path: str
    id: str
    state: str
    """`added`, `updated`, `unchanged`, `removed`, or `missing` for a pin that was left as it is."""
    step: str | None = None
    """The step that made the bytes, if a run is on record."""


def add(
    project: Project, paths: Sequence[str] = (), progress: ProgressCallback | None = None
) -> list[Added]:
    """Store `paths`, which are relative to the project's root, and pin them in `casm.lock`.

    With no `paths`, do so for every pinned path that exists on disk.
    """
    tree, store, before = WorkTree(project), project.store, project.read_lock()
    chosen = list(dict.fromkeys(paths or before))
    present = [path for path in chosen if paths or os.path.lexists(tree.place(path))]
    for path in present:
        _check_addable(tree, path, [*before, *present])
    tree.refuse_tracked(present, tree.tracked(present))
    with store.transaction(sync=True):
        stored = {
            path: store_for_pin(store, tree.root, tree.place(path), before.get(path), progress)
            for path in present
        }
        pins, held = {path: target for path, (target, _) in stored.items()}, tree.held()
        # After `git checkout`, the files are still those of the earlier commit.
        stale = [path for path in pins if before.get(path) not in (pins[path], held.get(path))]
        if stale and not paths:
            raise InvalidInputError(
                f"The lock's version of {some_of(stale)} was never checked out here, so nothing "
                "was pinned. Run `casm checkout`, or `casm add PATH` to pin what is there now."
            )
        project.update_lock(pins)
    with exclusively(project.root):
        tree.hold(pins)
        tree.ignore(pins)
    if exposed := tree.unignored(pins):
        log.warning("git does not ignore %s: a `!` rule includes it again.", tree.named(exposed))
    for path, (target, step) in stored.items():
        if step is None and before.get(path, target) != target:
            _warn_of_notes_left(Notes(store), path, before[path], target)

    def result(path: str) -> Added:
        if (target := pins.get(path)) is None:
            return Added(path, before[path], "missing")
        state = {None: "added", target: "unchanged"}.get(before.get(path), "updated")
        return Added(path, target, state, stored[path][1])

    return list(map(result, chosen))


def _warn_of_notes_left(notes: Notes, path: str, old: str, new: str) -> None:
    with suppress(CasError):  # The old version may never have been pulled.
        if (had := notes.values(old)) and (keys := had.keys() - notes.values(new).keys()):
            log.warning(
                "The last version of %r had %s. Notes stay with the version that they are on, so "
                "add those that still hold with `casm note %s KEY=VALUE`.",
                *(path, some_of([f"{key}={had[key]}" for key in sorted(keys)]), short(new)),
            )


def remove(project: Project, paths: Sequence[str]) -> list[Added]:
    """Unpin `paths`. Their files stay, and git no longer ignores them."""
    tree, before, changes = WorkTree(project), project.read_lock(), dict.fromkeys(paths)
    if unknown := [path for path in paths if path not in before]:
        raise InvalidInputError(f"The lock does not pin {some_of(unknown)}. Nothing was changed.")
    # Forget the paths before unpinning them, or a checkout in between would delete the files.
    with exclusively(project.root):
        tree.hold(changes)
    project.update_lock(changes)
    with exclusively(project.root):
        tree.ignore((), removed=paths)
    return [Added(path, before[path], "removed") for path in changes]


def _check_addable(tree: WorkTree, path: str, others: Sequence[str]) -> None:
    if os.path.islink(place := tree.locate(path)):
        raise SourceError(
            f"{path!r} is a symlink. Add what it leads to, and commit the link to git."
        )
    is_folder(place)  # This raises for what is absent, or is no file or folder.
    for other in others:
        if other != path and is_within(path, other):
            raise InvalidInputError(
                f"{path!r} lies in {other!r}, which is pinned as a whole. Add that instead."
            )
        if other != path and is_within(other, path):
            raise InvalidInputError(
                f"{path!r} holds {other!r}, and only one of them can be pinned. "
                "`casm add --unpin` unpins a path."
            )
