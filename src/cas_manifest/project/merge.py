"""Settling a path that both sides of a git merge changed, so that `casm.lock` pins it twice."""

from collections.abc import Iterator

from cas_manifest.config import read_own_file
from cas_manifest.errors import InvalidInputError, MissingObjectError, PathConflictError
from cas_manifest.format.lock import LOCK_FILE, Pin, pins_mentioned, settle_lock, values_of
from cas_manifest.format.runs import RUN_INPUTS
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved, resolve
from cas_manifest.operations.copy import Copier, require_same_ids
from cas_manifest.operations.editing.draft import Versions
from cas_manifest.operations.editing.merge import Merge, Side
from cas_manifest.operations.tag import TagMove
from cas_manifest.project.project import Project, exclusively, keep
from cas_manifest.store.store import Store
from cas_manifest.support.git import Repository
from cas_manifest.support.progress import ProgressCallback

_MERGES_TO_SEARCH = 20


def settle(
    project: Project,
    path: str,
    *,
    base: str | None = None,
    prefer: Side | None = None,
    source: Store | None = None,
    progress: ProgressCallback | None = None,
) -> tuple[str | None, tuple[str, ...]]:
    """Merge the two versions that the lock has for `path`, and pin the result.

    Return its id, or None if the path is unpinned now, and the conflicts that `prefer` settled.
    As in git, the first line is ours. What the store lacks is copied from `source`.
    """
    store, lock = project.store, project.root / LOCK_FILE
    with store.transaction(sync=True) as tx, exclusively(project.root):
        values = values_of(before := read_own_file(lock), path)
        if len(values) < 2:
            raise InvalidInputError(
                f"{LOCK_FILE} has no conflict on {path!r}. To merge stored folders, name both."
            )
        if len(values) > 2:
            raise InvalidInputError(
                f"{LOCK_FILE} has {len(values)} values for {path!r}, as after a rebase of several "
                "commits. Delete all lines but the latest of each side, and run this again."
            )

        def fetch(*ids: str | None) -> None:
            if (absent := tx.missing(filter(None, ids), allow_omitted=False)) and source:
                require_same_ids(source, store)
                copier = Copier(
                    source, store, without=[RUN_INPUTS], progress=progress, checks_fields=False
                )
                copier.copy([*map(Resolved, absent)], (), TagMove.make)
            elif absent:
                raise MissingObjectError(
                    f"The version {min(absent)} of {path!r} is not in {store.location}. "
                    "Add --from REMOTE to fetch it."
                )

        ours, theirs = values
        fetch(ours, theirs)
        if (
            ours
            and theirs
            and all(Folders(store).top(at).kind == "folder" for at in (ours, theirs))
        ):
            start = resolve(store, base).id if base else _base_in_git(project, path, ours, theirs)
            fetch(start)
            merge = Merge(Versions(store), tx, prefer)
            report = merge.run(Resolved(ours), Resolved(theirs), Resolved(start) if start else None)
            target: str | None = report.id
            settled = report.settled
        elif prefer:
            target, settled = ours if prefer == "ours" else theirs, (path,)
        else:
            raise PathConflictError(
                f"{path!r} is a file on one side, or is not pinned there, so it cannot be merged. "
                "Nothing was changed. Choose with --prefer ours or --prefer theirs.",
                [path],
            )
        keep(store, project.name, [Pin(path, target)] if target else [])
        project.write_own_file(LOCK_FILE, settle_lock(before, path, target))
    return target, settled


def _base_in_git(project: Project, path: str, ours: str, theirs: str) -> str | None:
    """Return what `path` was pinned to where the branches parted, or None if it was not pinned."""
    git = Repository.around(project.root)
    file = (project.root / LOCK_FILE).relative_to(git.top).as_posix()

    def pinned(commit: str) -> frozenset[str]:
        [lock] = git.ids([f"{commit}:{file}"])
        pins = pins_mentioned(git.contents([lock])[0]) if lock else ()
        return frozenset(pin.id for pin in pins if pin.path == path)

    for one, other, start in _joinings(git):
        # One commit has brought in one of the values, and the other had the second.
        if pinned(other) in ({ours}, {theirs}) and pinned(one) | pinned(other) == {ours, theirs}:
            bases = set(map(pinned, start or git.merge_bases(one, other)))
            if len(bases) == 1 and len(found := bases.pop()) < 2 and not found & {ours, theirs}:
                return next(iter(found), None)
    raise InvalidInputError(
        f"git's history does not show which version of {path!r} both sides came from. "
        f"Name it with --base, as in --base git:REV:{path}."
    )


def _joinings(git: Repository) -> Iterator[tuple[str, str, list[str]]]:
    """Yield pairs of commits that git may have just joined, with their base if it is no merge."""
    names = ["HEAD", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REBASE_HEAD", "ORIG_HEAD"]
    head, merging, picked, rebasing, before_rebase = git.ids(names)
    if head is None:
        return
    if merging:
        yield head, merging, []
    for commit in filter(None, (picked, rebasing)):
        yield head, commit, list(filter(None, git.ids([f"{commit}^"])))
    merges = git.run("rev-list", "--merges", "--parents", f"-{_MERGES_TO_SEARCH}", head)
    for _, first, *others in map(str.split, merges.decode().splitlines()):
        yield from ((first, other, []) for other in others)
    if before_rebase:
        yield head, before_rebase, []
