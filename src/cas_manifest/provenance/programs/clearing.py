"""Emptying an output folder for a new run, without losing files that were never stored."""

import filecmp
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cas_manifest.errors import CasError
from cas_manifest.files.file_names import stored_name
from cas_manifest.format.shapes import Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain
from cas_manifest.support.local_paths import paths_under
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log


@contextmanager
def cleared(
    store: Store, output: str, needed: Collection[str], earlier: str | None, since: float
) -> Iterator[None]:
    """Empty the `output` folder for the `with` block, moving aside all but the `needed` paths.

    `earlier` is the id of the last run's output, and `since` the time when that run began. If the
    block succeeds, the files that the last run made are deleted. All others are put back.
    """
    folder = Path(os.path.realpath(output))
    if not folder.is_dir() or Path.cwd().is_relative_to(folder):
        yield
        return
    staying = [folder / ".casmignore", *(Path(os.path.realpath(path)) for path in needed)]
    aside = _Aside(store, folder, earlier)
    try:
        aside.create(since)
    except OSError as error:
        raise explain(error, "clear", output) from None
    succeeded = False
    try:
        aside.move_in(staying)
        yield
        succeeded = True
    finally:
        aside.put_back(succeeded)


class _Aside:
    """A temporary folder that holds an output folder's old files while the command runs.

    Its name has no leading dot, so that users find it after a crash.
    """

    def __init__(self, store: Store, folder: Path, earlier: str | None) -> None:
        self._store = store
        self._folder = folder
        self._folders = Folders(store)
        self._earlier = earlier

    def create(self, since: float) -> None:
        folder = self._folder
        self._recent = {
            name for name in _names_in(folder) if (folder / name).lstat().st_ctime >= since
        }
        # Prefer the working folder, since a cached step may depend on the output's parent.
        is_near = os.stat(".").st_dev == folder.stat().st_dev and os.access(".", os.W_OK)
        place = Path.cwd() if is_near else folder.parent
        self._top = Path(tempfile.mkdtemp(prefix=f"{folder.name[:50]}.before-", dir=place))
        (self._top / ".gitignore").write_text("*\n")  # The new Run must not look dirty.
        self._old = self._top / folder.name
        self._old.mkdir()
        shutil.copymode(folder, self._old)

    def move_in(self, staying: Collection[Path]) -> None:
        try:
            for path in list(self._folder.iterdir()):
                if not any(other.is_relative_to(path) for other in staying):
                    shutil.move(path, self._old / path.name)
        except OSError as error:
            raise explain(error, "clear", str(self._folder)) from None

    def put_back(self, succeeded: bool) -> None:
        try:
            self._delete_replaced(succeeded)
            names = [name for name in _names_in(self._old) if not _is_folder(self._old / name)]
            _move_back(self._old, self._folder)
        except (OSError, CasError) as error:  # This must not hide how the step itself ended.
            log.warning("What %s held before is in %s: %s", self._folder, self._old, error)
            return
        shown = os.path.relpath(self._folder)
        back = [f"{shown}/{name}" for name in names if not os.path.lexists(self._old / name)]
        if back and succeeded:
            log.warning("These files stay, but are no part of the output: %s.", some_of(back))
        if self._old.exists():
            log.warning(
                "%s held files that are in no store and have been made again. The old ones are "
                "in %s.",
                *(shown, os.path.relpath(self._old)),
            )
        else:
            shutil.rmtree(self._top, ignore_errors=True)

    def _delete_replaced(self, succeeded: bool) -> None:
        """Delete the old files that are now outdated, if the store or the new output has a copy."""
        names, blobs = _names_in(self._old), {}
        for name in names:
            old, new = self._old / name, self._folder / name
            made = self._made_earlier(name) if succeeded else None
            if old.is_symlink():
                targets = [made and made.target, new.is_symlink() and os.readlink(new)]
                if os.readlink(old) in targets:
                    old.unlink()
            elif old.is_file() and (made or os.path.lexists(new)):
                with old.open("rb") as file:
                    blob = hashlib.file_digest(file, self._store.algorithm).hexdigest()
                if os.path.lexists(new) or (made and made.target == blob):
                    blobs[name] = blob
        stored = self._store.retrievable(blobs.values())
        for name, blob in blobs.items():
            old, new = self._old / name, self._folder / name
            if blob in stored or (new.is_file() and filecmp.cmp(old, new, shallow=False)):
                old.unlink()
        for name in reversed(names):
            if succeeded and self._made_earlier(name):
                with suppress(OSError):  # Only an empty folder goes.
                    (self._old / name).rmdir()

    def _made_earlier(self, name: str) -> Entry | None:
        """Return the stored entry for `name` if the previous run made that file, or else None.

        Names such as .gitkeep never count, because a git checkout makes them look new.
        """
        if self._earlier and name in self._recent and not name.startswith(".git"):
            with suppress(CasError):
                top = Entry("", "folder", self._earlier)
                return self._folders.at(top, stored_name(name), follow=False)
        return None


def _names_in(folder: Path) -> list[str]:
    """Return the relative paths of everything under `folder`, each folder before its content."""
    return sorted(os.path.relpath(path, folder) for path in paths_under(folder, folders=True))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _move_back(old: Path, new: Path) -> None:
    """Move `old` to `new`, except for whatever would overwrite something there."""
    if not os.path.lexists(new):
        shutil.move(old, new)
    elif _is_folder(old) and _is_folder(new):
        for path in list(old.iterdir()):
            _move_back(path, new / path.name)
        if not os.listdir(old):
            old.rmdir()
