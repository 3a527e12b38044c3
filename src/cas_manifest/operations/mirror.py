"""Copying many tags at once, of which one that fails does not stop the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from cas_manifest.errors import (
    FormatError,
    IntegrityError,
    InvalidInputError,
    LimitError,
    MissingObjectError,
    TagConflictError,
    UnknownTagError,
)
from cas_manifest.graph.closure import find_closure, reachable
from cas_manifest.graph.names import Resolved, flattened
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.copy import CopyReport, Options, carry, require_same_ids
from cas_manifest.operations.tag_move import TagMove
from cas_manifest.stores.absences import ERASED
from cas_manifest.stores.base import Store
from cas_manifest.stores.opening import as_store
from cas_manifest.stores.tags.files import TagFile, survey_files
from cas_manifest.stores.tags.history import make_own
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.progress import ProgressCallback

if TYPE_CHECKING:
    from concurrent.futures import Executor


def mirror(
    source: HashFS,
    destination: HashFS,
    *patterns: str | Iterable[str],
    history: bool = False,
    dry_run: bool = False,
    force: bool = False,
    without: Iterable[str] = (),
    restore_erased: bool = False,
    executor: Executor | None = None,
    progress: ProgressCallback | None = None,
) -> CopyReport:
    """`copy_closure` for every tag, or for those that match patterns such as `prod/*`.

    With `history`, their earlier values that the source still has are copied too. A tag that
    conflicts or is damaged is listed in the report's `failed`. No tag is deleted. A tag that is
    there already is passed over, unless the destination has blobs to fill in.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    files, errors = survey_files(origin, deleted=False)
    failed = {key: str(error) for key, error in errors.items()}
    chosen = _matching(origin, files, flattened(patterns))
    moves = [
        TagMove(origin, target, Resolved(it.id or "", it.name, it.events), force) for it in chosen
    ]
    absent = target.objects.absences.read().values()
    has_gaps = any(restore_erased or each.reason != ERASED for each in absent)

    def is_due(move: TagMove) -> bool:
        try:
            return move.check() or has_gaps
        except (TagConflictError, FormatError) as error:
            failed[move.name] = str(error)
            return False

    def make(move: TagMove) -> None:
        try:
            move.make()
        except TagConflictError as error:
            failed[move.name] = str(error)

    workers = max(origin.objects.workers, target.objects.workers)
    due = [move for move, it in zip(moves, map_parallel(is_due, moves, workers), strict=True) if it]
    agreed = [move for move in moves if move.name not in failed]
    old = _earlier_values(origin, agreed, workers) if history else set()
    lacking = old if has_gaps else old - target.objects.find(old).keys()
    roots = [*(move.root for move in due), *map(Resolved, sorted(lacking))]
    options = Options(dry_run, force, without, restore_erased, executor, progress)
    report = CopyReport(frozenset(), frozenset(), 0, dry_run=dry_run, stored_bytes=0)
    try:
        report = carry(origin, target, roots, due, make, options) if roots else report
    except (MissingObjectError, IntegrityError, LimitError):
        if not (damaged := _damaged(origin, target, roots)):
            raise
        failed |= {root.tag or root.id: damaged[root.id] for root in roots if root.id in damaged}
        roots, due = (
            [it for it in roots if it.id not in damaged],
            [it for it in due if it.name not in failed],
        )
        report = carry(origin, target, roots, due, make, options) if roots else report
        old -= damaged.keys()
    agreed = [move for move in agreed if move.name not in failed]
    for move in agreed if old and not dry_run else ():
        marks = {it.marks[0] for it in move.history if it.id in old and not it.is_hearsay}
        make_own(target, move.name, marks)
    replaced = {name: each for name, each in report.replaced.items() if name not in failed}
    tags = {move.name: move.root.id for move in agreed}
    return replace(report, tags=tags, replaced=replaced, failed=dict(sorted(failed.items())))


def _matching(store: Store, files: Sequence[TagFile], patterns: Sequence[str]) -> list[TagFile]:
    """A tag that is spelled just like a pattern is the only one that it means."""
    live = {file.name: file for file in files if file.id}
    names = set() if patterns else set(live)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidInputError(f"A pattern of tags is text, not {type(pattern).__name__}.")
        found = [pattern] if pattern in live else [it for it in live if fnmatchcase(it, pattern)]
        if not found:
            raise UnknownTagError(
                f"No tag in {store.location} matches {pattern!r}. Nothing was copied."
            )
        names.update(found)
    return [live[name] for name in sorted(names)]


def _earlier_values(store: Store, moves: Sequence[TagMove], workers: int) -> set[str]:
    histories = map_parallel(lambda move: move.history[:-1], moves, workers)
    events = (event for history in histories for event in history if not event.is_hearsay)
    return set(store.objects.find({event.id for event in events if event.id}))


def _damaged(origin: Store, target: Store, roots: Sequence[Resolved]) -> dict[str, str]:
    """Why each root that cannot be copied cannot."""
    reader, erased = Reader(origin), target.objects.absences.erased()
    closure = find_closure(reader, roots)
    bad, found = set(closure.of_kind("missing", "unreadable")), {}
    for each in {root.id for root in roots}:
        if each in erased:
            found[each] = str(erased[each].error(each, target.location))
        elif closure.nodes[each].size is None:
            found[each] = str(reader.error(each))
        elif hurt := bad and bad & reachable(closure.nodes, [each]):
            found[each] = str(reader.error(min(hurt)))
    return found
