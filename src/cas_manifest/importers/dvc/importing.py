"""Importing a DVC repository into the project in the same folder."""

import json
import os
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

from cas_manifest.config import Config, read_own_file
from cas_manifest.errors import InvalidInputError
from cas_manifest.format.imported_pins import (
    WORK_TREE,
    ImportedPins,
    encode_imported,
    parse_imported,
)
from cas_manifest.format.lock import CONFIG_FILE, IMPORTED_FILE, Pin, holder_of, overlap
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.importers.dvc.intake import Intake
from cas_manifest.importers.dvc.known import Known
from cas_manifest.importers.dvc.revisions import Revision, Revisions
from cas_manifest.importers.dvc.sources import find_sources
from cas_manifest.importers.dvc.stages import Stages
from cas_manifest.importers.report import ImportReport
from cas_manifest.project.comparing import is_within
from cas_manifest.project.init import init_project
from cas_manifest.project.project import Project, exclusively, keep
from cas_manifest.project.status import project_status
from cas_manifest.project.work_tree import WorkTree
from cas_manifest.queries.upstream import find_upstream
from cas_manifest.store.store import Store
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.git import Repository
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log


def project_for(folder: str) -> Config:
    """Return the project of the DVC repository at or above `folder`. Start one if it has none."""
    start = Path(os.path.realpath(folder))
    root = next((at for at in (start, *start.parents) if (at / ".dvc").is_dir()), None)
    if root is None or not start.is_dir():
        raise InvalidInputError(
            f"{folder} is no folder of a DVC repository. If that is elsewhere, clone it first."
        )
    Repository.around(root)  # This raises before anything is written.
    has_project = read_own_file(root / CONFIG_FILE)
    return Config.read(root) if has_project else init_project(root, None, {}, None)


def import_dvc(
    project: Project,
    *,
    all_commits: bool = False,
    accept: bool = False,
    progress: ProgressCallback | None = None,
) -> ImportReport:
    """Import what DVC's files name in the work tree and in HEAD, or in all commits."""
    store, file, report = project.store, project.root / IMPORTED_FILE, ImportReport()
    earlier = parse_imported(read_own_file(file), str(file))
    project.read_lock()  # A damaged lock should stop this before the long part.
    history, sources = Revisions(project.root), find_sources(project.config, accept=accept)
    commits, work_tree = history.read(all_commits)
    known, meter = Known(store), Meter(progress, "Importing", None, "bytes")
    known.load()
    with store.transaction(sync=True) as tx:
        done = _done_before(tx, history, known, earlier)
        intake = Intake(store, tx, project.root, sources, known, meter)
        pinning = _Pinning(store, Stages(store, intake, history, done, report), done, report)
        imported = ImportedPins(earlier)
        base = imported.pop(WORK_TREE, {})
        for commit, revision in commits.items():
            if pins := pinning.merged(revision, earlier.get(commit, {})):
                imported[commit] = pins
                report.add("commit", commit[:7], commit, is_new=pins != earlier.get(commit))
        # The work tree's files may have changed since, so an earlier pin does not fill a gap there.
        now = pinning.merged(work_tree, base)
        found = {path: now[path] for path in pinning.pins(work_tree)}
        changes, refused = _lock_changes(project, work_tree, base, found, report)
        # A refused path keeps its earlier entry, so the next import meets the same conflict.
        unfound = {out.path for _, out in work_tree.outputs} - found.keys()
        kept = {path: base[path] for path in base if path in refused or path in unfound}
        imported[WORK_TREE] = {path: found[path] for path in found.keys() - refused} | kept
        handled = (found, *(imported.get(commit, {}) for commit in commits))
        keep(store, project.name, {Pin(*pin) for pins in handled for pin in pins.items()})
        project.update_lock(changes)
        if changes:
            _note_checked_out(project, changes, progress)
        # This comes last, so that an import that is killed finds the same changes the next time.
        with exclusively(project.root):
            if (text := encode_imported(imported)) != read_own_file(file):
                project.write_own_file(IMPORTED_FILE, text)
    whole = (commit for commit, revision in commits.items() if revision not in pinning.lacking)
    known.update({commit: _stamp(project.root, imported.get(commit, {})) for commit in whole})
    return report


def _done_before(
    tx: Transaction, history: Revisions, known: Known, earlier: ImportedPins
) -> dict[Revision, dict[str, str]]:
    """Return the pins of the revisions that were brought whole, and are still in the store."""
    done = {
        revision: pins
        for commit, revision in history.commits.items()
        if known.get(commit) == _stamp(history.root, pins := earlier.get(commit, {}))
    }
    ids = {target for pins in done.values() for target in pins.values()}
    absent = tx.missing(ids, allow_omitted=False)
    return {revision: pins for revision, pins in done.items() if absent.isdisjoint(pins.values())}


def _stamp(root: Path, pins: Mapping[str, str]) -> str:
    return sha256(json.dumps([str(root), pins], sort_keys=True).encode()).hexdigest()


class _Pinning:
    """Finds the pins of a revision, and weighs them against those of an earlier import."""

    def __init__(
        self,
        store: Store,
        stages: Stages,
        done: Mapping[Revision, dict[str, str]],
        report: ImportReport,
    ) -> None:
        self._store, self._stages, self._done, self._report = store, stages, done, report
        self.lacking: set[Revision] = set()
        """The revisions of which something was not brought, so the next import must try again."""
        self._partial: set[str] = set()
        self._said: set[tuple[str, str]] = set()
        self.pins = cache(self._pins)
        self._is_poorer = cache(self._has_less_lineage)

    def _pins(self, revision: Revision) -> dict[str, str]:
        if revision in self._done:
            return self._done[revision]
        made: list[tuple[str, str]] = []
        problems = {}
        for stage in revision.stages.values():
            result = self._stages.result(revision, stage)
            made += result.pins.items()
            if not result.is_whole:
                self._partial.update(result.pins.values())
                self.lacking.add(revision)
        pins: dict[str, str] = {}
        for path, target in sorted(made):
            if outer := holder_of(path, pins):
                problems[path] = f"Another output, {outer}, has the same path or holds it."
            else:
                pins[path] = target
        if revision.unreadable or problems:
            self.lacking.add(revision)
        for path, reason in sorted((revision.unreadable | problems).items() - self._said):
            self._said.add((path, reason))
            self._report.skip("record", f"{path} in {revision.label}", reason)
        return pins

    def merged(self, revision: Revision, earlier: Mapping[str, str]) -> dict[str, str]:
        """Return a revision's pins. An import that finds less than an earlier one loses nothing."""
        pins = self.pins(revision)
        better = {
            path: target
            for path, target in earlier.items()
            if path not in pins or self._is_poorer(pins[path], target, bool(revision.commit))
        }
        return pins | better if better else pins

    def _has_less_lineage(self, new: str, earlier: str, is_same_data: bool) -> bool:
        if new == earlier or new not in self._partial:
            return False
        if not self._store.exists(earlier):
            return is_same_data
        shapes = ShapeReader(self._store)
        ours, theirs = (find_upstream(self._store, target).ancestors for target in (new, earlier))
        return shapes.value_of(new) == shapes.value_of(earlier) and len(ours) < len(theirs)


def _lock_changes(
    project: Project,
    work_tree: Revision,
    base: Mapping[str, str],
    found: Mapping[str, str],
    report: ImportReport,
) -> tuple[dict[str, str | None], set[str]]:
    """Return what to change in `casm.lock`, and the paths that cannot be changed there.

    Only what DVC has changed since the last import, `base`, is carried over. So a version that
    someone has pinned with `casm add` stays.
    """
    tree, lock, shapes = WorkTree(project), project.read_lock(), ShapeReader(project.store)
    named = {out.path for _, out in work_tree.outputs}
    left_to_git = {path for stage in work_tree.stages.values() for path in stage.uncached}
    gone = () if work_tree.unreadable else base.keys() - named
    # A path that DVC no longer names may have been handed over. It stays unless it is in the way.
    for_the_lock = sorted((found.keys() & named) - left_to_git)
    news = [path for path in for_the_lock if found[path] != base.get(path)]
    changes: dict[str, str | None] = {
        path: None
        for path in gone
        if lock.get(path) in (base[path], None) and any(overlap(path, new) for new in news)
    }
    tracked, refused, others = tree.tracked(news), set(), lock.keys() - changes.keys()
    for path in news:
        try:
            place = tree.locate(path)
            tree.refuse_tracked([path], [at for at in tracked if is_within(at, place)])
            if clash := [other for other in others if other != path and overlap(other, path)]:
                raise InvalidInputError(f"It overlaps {clash[0]}, which is pinned.")
            if (pinned := lock.get(path)) not in (None, base.get(path), found[path]):
                if shapes.value_of(str(pinned)) == shapes.value_of(found[path]):
                    continue
                raise InvalidInputError(
                    f"casm.lock has another version than DVC's, {found[path]}. To take DVC's, run "
                    "`casm add --unpin` on the path, and import again."
                )
            changes[path] = found[path]
        except InvalidInputError as error:
            refused.add(path)
            report.skip("pin", path, str(error))
    return changes, refused


def _note_checked_out(
    project: Project, changes: Mapping[str, str | None], progress: ProgressCallback | None
) -> None:
    """Have git ignore the new pins, and remember those whose files are on disk, as `add` does."""
    tree, paths = WorkTree(project), project_status(project, None, lambda _: None, progress).paths
    current = {at.path: at.id for at in paths if at.state == "current" and at.path in changes}
    unpinned = {path: None for path, target in changes.items() if target is None}
    with exclusively(project.root):
        tree.hold(current | unpinned)
        tree.ignore(sorted(changes.keys() - unpinned.keys()))
    changed = (at.path for at in paths if at.state == "changed" and at.path in changes)
    if linked := [path for path in changed if _has_a_link(project.root / path)]:
        log.warning(
            "The work tree has symlinks in place of the data of %s, and `casm add` would store "
            "only the links. Before you delete DVC's cache, run `dvc unprotect` on each path.",
            some_of(linked),
        )


def _has_a_link(place: Path) -> bool:
    return place.is_symlink() or any(inner.is_symlink() for inner in place.rglob("*"))
