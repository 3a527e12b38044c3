"""Making a project's data files match the versions that `casm.lock` pins.

All is checked, and all new files are written and verified in a private folder, before anything
changes. Each change is then one rename or removal, so a killed checkout can be run again.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from cas_manifest.errors import CasError, IntegrityError, InvalidInputError, MissingObjectError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.destination import DestinationExistsError, inherit_permissions
from cas_manifest.files.getting import write_tree
from cas_manifest.project.comparing import (
    Comparison,
    Tree,
    blobs_of,
    is_within,
    lacking_blobs,
    parents_of,
    pinned_tree,
)
from cas_manifest.project.patching import PatchingBlobs
from cas_manifest.project.project import Project, exclusively
from cas_manifest.project.work_tree import WorkTree
from cas_manifest.provenance.placing import move_into_place, set_executable
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain, remove_tree
from cas_manifest.support.local_paths import working_folder
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.waiting import log

_PULL = "`casm pull` fetches what the store lacks."


class CheckoutReport(NamedTuple):
    """The files and symlinks that a checkout dealt with, by their paths in the project."""

    written: list[str]
    removed: list[str]
    kept: list[str]
    """Files left alone in a path that is no longer pinned, since they may never have been stored.
    """


def checkout(
    project: Project,
    paths: Sequence[str] = (),
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> CheckoutReport:
    """Make the files on disk match `casm.lock`, at `paths` or else everywhere.

    `paths` are relative to the project's root.

    Without `force`, raise and change nothing if that would destroy bytes that the store lacks.
    """
    tree, store = WorkTree(project), project.store
    with exclusively(project.root):
        pins, held = project.read_lock(), tree.held()
        scopes = _scopes(tree, paths, pins, held)
        tracked = tree.tracked(scopes)
        tree.refuse_tracked(_overlapping(pins, scopes), tracked)
        now, then = ({tree.place(path): ids[path] for path in ids} for ids in (pins, held))
        plans = [_Plan(store, tree.place(scope), now, then) for scope in scopes]
        for plan in plans:
            plan.make(tracked, progress)
            if not (plan.wanted or plan.top in then or plan.top in plan.earlier):
                raise InvalidInputError(f"The lock pins nothing at {tree.path(plan.top)!r}.")
        if unsaved := [] if force else [place for plan in plans for place in plan.unsaved()]:
            raise DestinationExistsError(
                f"A checkout would destroy what the store does not have: {tree.named(unsaved)}. "
                "Nothing was changed. Keep it with `casm add PATH`, move it away, or discard it "
                "with --force."
            )
        done = [path for path in {**held, **pins} if any(is_within(path, at) for at in scopes)]
        staging = str(project.own_folder() / "checkout")
        try:
            staged = _stage(store, tree, plans, staging, progress)
            for plan in plans:
                plan.check_again()
            # git must ignore the data before it is there.
            tree.hold({path: pins[path] for path in done if path not in held})
            _apply(tree, plans, staged, staging)
        finally:
            remove_tree(staging)
        tree.hold({path: pins.get(path) for path in done})

    def listed(places: Iterable[str]) -> list[str]:
        return sorted(map(tree.path, places))

    changed = {
        at: entry for plan in plans for at, entry in (plan.differing | plan.other_mode).items()
    }
    written = {place for place, entry in changed.items() if entry.kind != "folder"}
    removed = {at for plan in plans for at in plan.doomed if not plan.is_folder(at)} - written
    kept = (place for plan in plans for place in plan.kept if not plan.is_folder(place))
    return CheckoutReport(listed(written), listed(removed), listed(kept))


def _overlapping(paths: Iterable[str], others: Sequence[str]) -> list[str]:
    return [at for at in paths if any(is_within(at, top) or is_within(top, at) for top in others)]


def _scopes(
    tree: WorkTree, paths: Sequence[str], pins: Mapping[str, str], held: Mapping[str, str]
) -> list[str]:
    """Return the paths that the checkout must update, none of which lies inside another.

    They come from `pins` (in `casm.lock`) and `held` (last checked out), limited to any `paths`.
    """
    tops = pins.keys() | held.keys()
    chosen = set() if paths else set(tops)
    for path in paths:
        if not (related := _overlapping(tops, [path])):
            raise InvalidInputError(f"The lock pins nothing at {path!r}.")
        chosen.update(max(top, path, key=len) for top in related)
    scopes = []
    for path in sorted(path for path in chosen if chosen.isdisjoint(parents_of(path))):
        try:
            tree.locate(path)
            scopes.append(path)
        except InvalidInputError:
            if _overlapping(pins, [path]):
                raise
            tree.hold({path: None})  # It is no longer pinned, and no longer ours to remove.
    return scopes


class _Plan(Comparison):
    """The changes that a checkout must make at and below the absolute path `top`.

    `now` maps absolute paths to the ids that `casm.lock` pins. `then` maps them to the ids that
    were last added or checked out here.
    """

    def __init__(
        self, store: Store, top: str, now: Mapping[str, str], then: Mapping[str, str]
    ) -> None:
        try:
            super().__init__(store, top, pinned_tree(store, top, now))
        except MissingObjectError as error:
            raise MissingObjectError(f"Cannot check out {top!r}. {error} {_PULL}") from None
        self._store, self._now, self._then = store, now, then
        self.doomed: list[str] = []
        """The paths to remove or replace. A folder comes before its contents."""
        self.kept: list[str] = []

    @cached_property
    def earlier(self) -> Tree:
        try:
            return pinned_tree(self._store, self.top, self._then)
        except CasError as error:
            log.warning("What %r last held is not known. %s", self.top, error)
            return {}

    def is_folder(self, place: str) -> bool:
        return place in self.found and stat.S_ISDIR(self.found[place].st_mode)

    def make(self, tracked: set[str], progress: ProgressCallback | None) -> None:
        self.compare(progress, tracked, lambda place: place in self.earlier)
        doomed = self.differing.keys() & self.found.keys()
        replaced = set(doomed)
        doomed |= {at for at in (*self.apart, *self.found) if replaced and _lies_in(at, replaced)}
        for place in self.extra():
            if _lies_in(place, self._now) or place in self.earlier:
                doomed.add(place)
            else:
                self.kept.append(place)
        self.doomed = sorted(doomed)
        for folder in {at.rpartition("/")[0] for at in (*doomed, *self.differing)}:
            if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK):
                raise explain(PermissionError(errno.EACCES, ""), "write to", repr(folder))

    def unsaved(self) -> Iterator[str]:
        """Yield the paths that the checkout would destroy and that the store could not restore."""
        blobs = {}
        for place in self.doomed:
            if place in self.found and stat.S_ISREG(self.found[place].st_mode):
                blobs[place] = self.blob(place)
            elif not (self.is_folder(place) or self._is_as_pinned(place)):
                yield place
        yield from lacking_blobs(self._store, blobs)

    def _is_as_pinned(self, place: str) -> bool:
        return place in self.earlier and self.holds(place, self.earlier[place])

    def to_write(self) -> Tree:
        """Return the entries to write, by path. A folder's contents are not listed separately."""
        stored = {place: entry for place, entry in self.differing.items() if entry.target}
        return {at: entry for at, entry in stored.items() if at.rpartition("/")[0] not in stored}

    def check_again(self) -> None:
        """Raise if a path that the checkout will change has been modified since `make` ran."""
        for place in (*self.doomed, *self.to_write()):
            if place in self.found:
                is_same = _facts(os.lstat(place)) == _facts(self.found[place])
            else:  # Its folder may be a file or a symlink that is to be replaced.
                is_placed = place.rpartition("/")[0] not in self.differing
                is_same = place in self.apart or not (is_placed and os.path.lexists(place))
            if not is_same:
                raise DestinationExistsError(
                    f"{place!r} was written to during the checkout, so nothing was changed."
                )

    def clear(self) -> None:
        """Delete what the checkout removes or replaces, except files that a rename overwrites."""
        for place in reversed(self.doomed):
            if self.is_folder(place) and place in self.wanted:
                os.rmdir(place)
            elif self.is_folder(place):
                _remove_if_empty(place)
            elif place not in self.wanted or self.wanted[place].kind == "folder":
                is_tree = stat.S_ISDIR(os.lstat(place).st_mode)
                remove_tree(place) if is_tree else os.unlink(place)


def _lies_in(place: str, tops: Mapping[str, str] | set[str]) -> bool:
    return any(folder in tops for folder in parents_of(place))


def _facts(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stage(
    store: Store,
    tree: WorkTree,
    plans: list[_Plan],
    staging: str,
    progress: ProgressCallback | None,
) -> dict[str, str]:
    """Write the new files into the folder `staging`. Return {final path: path in `staging`}."""
    new = {place: entry for plan in plans for place, entry in plan.to_write().items()}
    entries = [entry._replace(name=str(at)).encoded() for at, entry in enumerate(new.values())]
    if os.path.islink(staging):
        os.unlink(staging)
    olds = ((place, blob) for plan in plans for place, blob in plan.blobs.items())
    similar = {new[place].target: (place, blob) for place, blob in olds if place in new}

    def write(blobs: Blobs) -> None:
        remove_tree(staging)  # A killed checkout leaves it, and so does a first try.
        write_tree(blobs, {"entries": entries}, staging, progress)

    try:
        try:
            write(PatchingBlobs(store, similar))
        except IntegrityError:  # An old file may have changed since it was hashed.
            write(Blobs(store, cached=False))
    except MissingObjectError:
        blobs = {at: blob for plan in plans for at, blob in blobs_of(plan.differing).items()}
        if not (lacking := lacking_blobs(store, blobs)):
            raise
        error = store.objects.absences.error(blobs[lacking[0]].id)
        advice = "" if blobs[lacking[0]].id in store.erasures() else f" {_PULL}"
        message = f"Cannot check out {tree.named(lacking)}, so nothing was changed. {error}{advice}"
        raise type(error)(message) from None
    return {place: f"{staging}/{at}" for at, place in enumerate(new)}


def _apply(tree: WorkTree, plans: list[_Plan], staged: Mapping[str, str], staging: str) -> None:
    os.utime(staging)
    private_until = os.stat(staging)
    for plan in plans:
        # Check again: on a case-insensitive disk, writing the pin `A` may just have made a parent
        # of `a/x/b` a symlink.
        tree.locate(tree.path(plan.top))
        try:
            plan.clear()
            for place, entry in plan.to_write().items():
                is_file = place in plan.found and stat.S_ISREG(plan.found[place].st_mode)
                if is_file and entry.kind == "file":
                    inherit_permissions(place, staged[place])
                    set_executable(staged[place], entry.executable)
                move_into_place(staged[place], place)
            for place, entry in plan.other_mode.items():
                set_executable(place, entry.executable)
        except OSError as error:
            raise explain(error, "check out", repr(error.filename2 or error.filename)) from None
        for folder in parents_of(tree.path(plan.top)) if plan.doomed else ():
            _remove_if_empty(tree.place(folder))
        for place, blob in blobs_of(plan.differing).items():
            plan.known.keep_written(place, blob, private_until)
        plan.known.save()


def _remove_if_empty(folder: str) -> None:
    if folder != working_folder():  # The user's shell would be left in a deleted folder.
        with suppress(OSError):
            os.rmdir(folder)
