"""Copying many tags at once. A tag that fails does not stop the others."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from cas_manifest.errors import (
    FormatError,
    IntegrityError,
    InvalidInputError,
    LimitError,
    MissingObjectError,
    TagConflictError,
    UnknownTagError,
)
from cas_manifest.graph.closure import find_closure
from cas_manifest.graph.names import Resolved, flattened
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.copy import Copier, CopyReport, refused_by, require_same_ids, with_tags
from cas_manifest.operations.mirror_rules import RuleMirror, warn_of_rules_left
from cas_manifest.operations.tag import TagMove
from cas_manifest.operations.verify import hurt_by, verify
from cas_manifest.store.config import RULES
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import KEEPER, TagFile, own_events, survey_files
from cas_manifest.store.tags.history import make_own
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log


@public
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
    conflicts or is damaged is listed in the report's `failed`, and one that moves in `tags`.
    With no patterns, the retention rules are copied, and all the versions that they keep. No tag
    or rule is deleted.
    """
    origin, target = as_store(source), as_store(destination)
    require_same_ids(origin, target)
    files, errors = survey_files(origin, deleted=False)
    failed = {key: str(error) for key, error in errors.items()}
    chosen: list[str] = flattened(patterns)
    files, retention = _matching(origin, files, chosen), RuleMirror(origin, target)
    try:
        if chosen:
            warn_of_rules_left(origin, target, [file.name for file in files])
        else:
            retention = RuleMirror.read(origin, target, restore_erased)
    except FormatError as error:
        failed[RULES] = str(error)
    moves = [
        TagMove(origin, target, Resolved(file.id or "", file.name, file.events), force)
        for file in _with_values(origin, target, files, restore_erased)
    ]
    moves += retention.deleted_tags([file.name for file in files], force)
    fields: list[str] = flattened([without])
    copier = Copier(origin, target, dry_run, force, fields, restore_erased, executor, progress)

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

    def copy(roots: Sequence[Resolved]) -> CopyReport:
        while roots:
            try:
                some = [due[root.tag] for root in roots if root.tag in due]
                return copier.copy(roots, some, make)
            except (MissingObjectError, IntegrityError, LimitError):
                if not (damaged := _damaged(origin, roots, progress)):
                    raise
            failed.update(damaged)
            roots = [root for root in roots if (root.tag or root.id) not in damaged]
        return CopyReport(frozenset(), frozenset(), 0, dry_run=dry_run, stored_bytes=0)

    workers = max(origin.objects.workers, target.objects.workers)
    answers = map_parallel(is_due, moves, workers)
    due = {move.name: move for move, answer in zip(moves, answers, strict=True) if answer}
    moves = [move for move in moves if move.name not in failed]
    old = _earlier_values(origin, moves, workers) if history else set()
    refused = old & refused_by(target, restore_erased) if old else set()
    old -= refused
    names = {move.name for move in moves}
    old.update(
        version.id for version in retention.versions if version.back and version.tag in names
    )
    report = copy([*(move.root for move in moves if move.root.id), *map(Resolved, sorted(old))])
    if not dry_run:
        map_parallel(make, [move for move in due.values() if not move.root.id], workers)
    moves, old = [move for move in moves if move.name not in failed], old - failed.keys()

    def adopt(move: TagMove) -> None:
        copied = (event for event in own_events(move.history) if event.id in old)
        make_own(target, move.name, {event.marks[0] for event in copied})

    if old and not dry_run:
        map_parallel(adopt, moves, workers)
    if not dry_run:
        failed |= retention.finish(failed)
    report = with_tags(report, [move for move in moves if move.name in due and move.root.id])
    rules = tuple(map(str, retention.rules))
    report = replace(report, erased=report.erased | refused)
    return replace(report, failed=dict(sorted(failed.items())), rules=rules)


def _damaged(
    store: Store, roots: Sequence[Resolved], progress: ProgressCallback | None
) -> dict[str, str]:
    """Return {tag or id: error message} for the roots that reach a missing or corrupt object."""
    closure = find_closure(Reader(store), roots)
    if bad := set(closure.of_kind("missing", "unreadable")):
        hurt = hurt_by(closure, bad)
        reasons = {culprit: str(closure.reader.error(culprit)) for culprit in set(hurt.values())}
    else:
        report = verify(store, list[Any](roots), progress=progress)
        hurt, reasons = dict(report.hurt), dict(report.reasons)
    return {
        name: f"{name} was not copied. {reasons.get(culprit, f'Object {culprit} is missing.')}"
        for name, culprit in hurt.items()
    }


def _with_values(
    origin: Store, target: Store, files: list[TagFile], restoring: bool
) -> list[TagFile]:
    """Return `files` without the tags that point at erased or evicted blobs. Warn of those."""
    ids = {file.id for file in files if file.id}
    absent = origin.objects.absences.read(among=ids).keys() & ids
    absent = absent - origin.objects.find(absent).keys()
    absent |= ids & refused_by(target, restoring)
    if names := [file.name for file in files if file.id in absent]:
        log.warning(
            "These tags are on erased or evicted blobs, and are left out: %s.", some_of(names)
        )
    return [file for file in files if file.id not in absent]


def _matching(store: Store, files: Sequence[TagFile], patterns: Sequence[str]) -> list[TagFile]:
    """Return the tags that match `patterns`. A tag's exact name is never treated as a glob."""
    live = {file.name: file for file in files if file.id}
    names = set() if patterns else set(live)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidInputError(f"A pattern of tags is text, not {type(pattern).__name__}.")
        found = [pattern] if pattern in live else [tag for tag in live if fnmatchcase(tag, pattern)]
        if not found:
            raise UnknownTagError(
                f"No tag in {store.location} matches {pattern!r}. Nothing was copied."
            )
        names.update(found)
    keepers = {name for name in names if name.startswith(KEEPER)}
    if keepers and not any(pattern.startswith(KEEPER) for pattern in patterns):
        log.warning("The tags %s* are this store's own, and are copied only by that name.", KEEPER)
        names -= keepers
    return [live[name] for name in sorted(names)]


def _earlier_values(store: Store, moves: Sequence[TagMove], workers: int) -> set[str]:
    """Return the ids that the tags in `moves` used to point at, and that `store` still has."""
    histories = map_parallel(lambda move: move.history[:-1], moves, workers)
    events = (event for history in histories for event in own_events(history))
    return set(store.objects.find({event.id for event in events if event.id}))
