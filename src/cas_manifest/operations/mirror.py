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
from cas_manifest.graph.names import Resolved, flattened
from cas_manifest.operations.copy import CopyReport, Options, carry, require_same_ids, with_tags
from cas_manifest.operations.tag_move import TagMove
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
    conflicts or is damaged is listed in the report's `failed`. No tag is deleted.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    files, errors = survey_files(origin, deleted=False)
    failed = {key: str(error) for key, error in errors.items()}
    chosen = _matching(origin, files, flattened(patterns))
    moves = [
        TagMove(origin, target, Resolved(it.id or "", it.name, it.events), force) for it in chosen
    ]
    options = Options(dry_run, force, without, restore_erased, executor, progress)

    def is_due(move: TagMove) -> bool:
        try:
            return move.check()
        except (TagConflictError, FormatError) as error:
            failed[move.name] = str(error)
            return False

    def make(move: TagMove) -> None:
        try:
            move.make()
        except TagConflictError as error:
            failed[move.name] = str(error)

    def copy(roots: Sequence[Resolved]) -> list[CopyReport]:
        """All at once, or by halves until the damaged ones stand alone."""
        try:
            some = [due[root.tag] for root in roots if root.tag in due]
            return [carry(origin, target, roots, some, make, options)] if roots else []
        except (MissingObjectError, IntegrityError, LimitError) as error:
            if len(roots) == 1:
                failed[roots[0].tag or roots[0].id] = str(error)
                return []
        return copy(roots[: len(roots) // 2]) + copy(roots[len(roots) // 2 :])

    workers = max(origin.objects.workers, target.objects.workers)
    answers = map_parallel(is_due, moves, workers)
    due = {move.name: move for move, answer in zip(moves, answers, strict=True) if answer}
    moves = [move for move in moves if move.name not in failed]
    old = _earlier_values(origin, moves, workers) if history else set()
    reports = copy([*(move.root for move in moves), *map(Resolved, sorted(old))])
    moves, old = [move for move in moves if move.name not in failed], old - failed.keys()
    for move in moves if old and not dry_run else ():
        marks = {it.marks[0] for it in move.history if it.id in old and not it.is_hearsay}
        make_own(target, move.name, marks)
    total = with_tags(_together(reports, dry_run), moves)
    return replace(total, failed=dict(sorted(failed.items())))


def _together(reports: Sequence[CopyReport], dry_run: bool) -> CopyReport:
    def ids(name: str) -> frozenset[str]:
        return frozenset().union(*(getattr(report, name) for report in reports))

    stored = [report.stored_bytes for report in reports]
    return CopyReport(
        copied=ids("copied"),
        present=ids("present") - ids("copied"),
        bytes=sum(report.bytes for report in reports),
        omitted=ids("omitted"),
        missing=ids("missing"),
        erased=ids("erased"),
        stored_bytes=None if None in stored else sum(filter(None, stored)),
        dry_run=dry_run,
    )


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
