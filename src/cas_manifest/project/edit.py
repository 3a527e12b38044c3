"""Editing a pinned folder in the store, and pinning the result."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from cas_manifest.errors import InvalidInputError, MissingObjectError
from cas_manifest.format.lock import Pin
from cas_manifest.operations.editing.edit import FolderEdit, Pointer, editing
from cas_manifest.project.project import Project
from cas_manifest.project.status import has_own_changes
from cas_manifest.support.progress import ProgressCallback


@contextmanager
def edit_pinned(
    project: Project, path: str, *, restore_erased: bool, progress: ProgressCallback | None
) -> Iterator[FolderEdit]:
    """Like `cas.edit`, but change what `casm.lock` pins at `path`. No file is checked out."""
    store = project.store

    def move(old: str, new: str) -> bool:
        return project.update_lock({path: new}, expect={path: old})

    pointer = Pointer(path, None, lambda: project.read_lock().get(path), move)
    if (pinned := pointer.read()) and not store.exists(pinned):
        raise MissingObjectError(
            f"The pinned version of {path!r} is not in {store.location}. Run `casm pull`, or add "
            "--store REMOTE to edit it there without the data."
        )
    # Afterwards, a checkout would undo those changes, and an add would undo the edit.
    if pinned and has_own_changes(project, Pin(path, pinned), progress):
        typed = shlex.quote(os.path.join(".", os.path.relpath(project.locate(path))))
        raise InvalidInputError(
            f"{path!r} has changes that are not pinned, so nothing was edited. First keep them "
            f"with `casm add {typed}`, or discard them with `casm checkout {typed}`."
        )
    with (
        store.transaction(sync=True, restore_erased=restore_erased) as tx,
        editing(store, tx, pointer, progress) as folder,
    ):
        yield folder
