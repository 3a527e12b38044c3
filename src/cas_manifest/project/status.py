"""Finding which pinned paths are changed, missing or not pushed."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from cas_manifest.errors import CasError, MissingObjectError
from cas_manifest.format.lock import Pin, encode_lock
from cas_manifest.format.shapes import OUTPUT
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.reader import Reader
from cas_manifest.project.comparing import (
    Comparison,
    Tree,
    blobs_of,
    is_within,
    lacking_blobs,
    parents_of,
    pinned_tree,
)
from cas_manifest.project.project import Project
from cas_manifest.project.work_tree import WorkTree
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import lock_tag, project_of_tag, read_tag, readable_tags
from cas_manifest.support.progress import ProgressCallback

if TYPE_CHECKING:
    from cas_manifest.queries.status import Standing


class PathStatus(NamedTuple):
    """The status of one pinned path. `added`, `modified` and `deleted` list the paths within it."""

    path: str
    id: str | None
    """None if the path was checked out here, and is no longer pinned."""
    state: str
    """`current`, `changed`, `missing`, `not checked out`, `tracked by git` or `unknown`."""
    pushed: bool | None = None
    """None if that is not known, if there is no remote, or if the path is no longer pinned."""
    added: tuple[str, ...] = ()
    modified: tuple[str, ...] = ()
    deleted: tuple[str, ...] = ()
    cause: str = ""


class ProjectStatus(NamedTuple):
    artifacts: "tuple[Standing, ...]"
    """For each tag, and each pin that a run made, whether it is out of date."""
    paths: list[PathStatus]
    remote: str | None
    remote_error: str | None
    """The error that kept the remote from being checked, if there was one."""

    def passes(self, *, allow_missing: bool) -> bool:
        fine = ("current", "missing") if allow_missing else ("current",)
        is_shared = not self.remote_error and all(path.pushed is not False for path in self.paths)
        is_current = all(artifact.state != "outdated" for artifact in self.artifacts)
        return is_shared and is_current and all(path.state in fine for path in self.paths)


def project_status(
    project: Project,
    name: str | None,
    open_remote: Callable[[str], Store | None],
    progress: ProgressCallback | None = None,
) -> ProjectStatus:
    """Compare `casm.lock` with the files on disk and with the remote `name`. Download no data.

    `open_remote` gives None for a remote that the first push has yet to create.
    """
    tree, pins = WorkTree(project), project.read_lock()
    stores, pushed, failure = [project.store], {}, None

    @cache
    def wanted(path: str) -> Tree:
        place, target = tree.place(path), pins[path]
        store = next((store for store in stores if store.exists(target)), stores[0])
        return pinned_tree(store, place, {place: target})

    try:
        if name and pins and (remote := open_remote(name)) is not None:
            kept = _kept(remote, project.name, pins)
            stores.append(remote)
            whole = _whole(remote, wanted, (path for path in pins if pins[path] in kept))
            pushed = {path: path in whole for path in pins}
        elif name:
            pushed = dict.fromkeys(pins, False)
    except (CasError, OSError) as error:
        failure = str(error)
    held, tracked = tree.held(), tree.tracked(pins)
    paths = []
    for path, target in pins.items():
        try:
            found = _compare(tree, project.store, wanted, Pin(path, target), progress)
        except (CasError, OSError) as error:
            found = PathStatus(path, target, "unknown", cause=str(error))
        if any(is_within(place, tree.place(path)) for place in tracked):
            found = found._replace(state="tracked by git")
        elif found.state == "changed" and held.get(path, target) != target:
            found = found._replace(state="not checked out")
        paths.append(found._replace(pushed=pushed.get(path)))
    paths += (
        PathStatus(path, None, "not checked out", cause="it is no longer pinned")
        for path in held.keys() - pins.keys()
        if os.path.lexists(tree.place(path))
    )
    # Skip the tags that keep pinned data from gc, since they cover other commits too.
    standings = _standings(project.store, readable_tags(project.store, locks=False), pins, progress)
    for remote in stores[1:]:  # The files may have come without their runs, as from a CI cache.
        current = (found.path for found in paths if found.state == "current")
        unpulled = {path: pins[path] for path in current if not project.store.exists(pins[path])}
        standings += _standings(remote, {}, unpulled, progress)
    return ProjectStatus(standings, sorted(paths), name, failure)


def has_own_changes(project: Project, pin: Pin, progress: ProgressCallback | None) -> bool:
    """Whether the files on disk are neither the pinned version nor the one last checked out."""
    tree, store, place = WorkTree(project), project.store, str(project.locate(pin.path))
    held = tree.held().get(pin.path)

    def matches(version: str) -> bool:
        wanted = partial(pinned_tree, store, place, {place: version})
        found = _compare(tree, store, lambda _: wanted(), Pin(pin.path, version), progress)
        # Files that were never checked out, as after a pull of one subfolder, were not deleted.
        return not (found.added or found.modified or (held and found.deleted))

    versions = dict.fromkeys((held or pin.id, pin.id))
    return not any(map(matches, filter(store.exists, versions)))


def _standings(
    store: Store,
    tags: Mapping[str, str],
    pins: Mapping[str, str],
    progress: ProgressCallback | None,
) -> "tuple[Standing, ...]":
    roots = [Resolved(target, tag) for tag, target in tags.items()]
    nodes = Reader(store).read(set(pins.values()), cautious=True)
    roots += (Resolved(pin, path) for path, pin in pins.items() if nodes[pin].type == OUTPUT)
    if not roots:
        return ()
    from cas_manifest.queries.status import status_of

    return status_of(store, roots, progress).artifacts


def _kept(remote: Store, project: str, pins: Mapping[str, str]) -> Set[str]:
    """Return the pinned ids that the remote has, and keeps from gc."""
    lock = remote.layout.id_of(encode_lock(project, map(Pin._make, pins.items())))
    locks = {lock}
    if read_tag(remote, lock_tag(project, lock)).id != lock:  # as after a merge
        locks = {target for tag, target in readable_tags(remote).items() if project_of_tag(tag)}
    kept = {ref for node in Reader(remote).read(locks).values() for ref in node.refs}
    return remote.objects.find(kept.intersection(pins.values())).keys()


def _whole(remote: Store, wanted: Callable[[str], Tree], paths: Iterable[str]) -> set[str]:
    """Return the pinned `paths` of which the remote has every file and folder."""
    trees = {}
    for path in paths:
        with suppress(MissingObjectError):
            trees[path] = wanted(path)
    # All paths are looked up together, or each would cost several requests.
    entries = {place: entry for tree in trees.values() for place, entry in tree.items()}
    folders = {place: entry.target for place, entry in entries.items() if entry.kind == "folder"}
    absent = remote.objects.lacking(ids := set(folders.values()), likely_loose=ids)
    lacking = {place for place, target in folders.items() if target in absent}
    lacking.update(lacking_blobs(remote, blobs_of(entries)))
    return {path for path, tree in trees.items() if lacking.isdisjoint(tree)}


def _compare(
    tree: WorkTree,
    store: Store,
    wanted: Callable[[str], Tree],
    pin: Pin,
    progress: ProgressCallback | None,
) -> PathStatus:
    path, target = pin
    if not os.path.lexists(place := tree.locate(path)):
        return PathStatus(path, target, "missing")
    comparison = Comparison(store, place, wanted(path))
    comparison.compare(progress)
    comparison.known.save()

    def leaves(places: Iterable[str]) -> tuple[str, ...]:
        paths = set(map(tree.path, places))
        return tuple(sorted(paths.difference(*map(parents_of, paths))))

    differing, found = comparison.differing.keys(), comparison.found.keys()
    modified = differing & found | comparison.other_mode.keys()
    changes = leaves(comparison.extra()), leaves(modified), leaves(differing - found)
    return PathStatus(path, target, "changed" if any(changes) else "current", None, *changes)
