"""Editing a pinned folder in the store, and pinning the result."""

from collections.abc import Iterator
from contextlib import contextmanager

from cas_manifest.errors import MissingObjectError
from cas_manifest.operations.editing.edit import FolderEdit, Pointer, editing
from cas_manifest.project.project import Project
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
    with (
        store.transaction(sync=True, restore_erased=restore_erased) as tx,
        editing(store, tx, pointer, progress) as folder,
    ):
        yield folder
