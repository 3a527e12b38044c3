"""Copying pinned versions between a project's store and a remote, for push and pull."""

from collections.abc import Collection
from typing import NamedTuple

from cas_manifest.format.lock import Pin
from cas_manifest.format.runs import RUN_INPUTS
from cas_manifest.graph.closure import find_closure
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.copy import Copier, CopyReport, require_same_ids
from cas_manifest.operations.tag import TagMove
from cas_manifest.operations.verify import hurt_by
from cas_manifest.project.comparing import pinned_tree
from cas_manifest.project.project import keep
from cas_manifest.store.absences import OMITTED
from cas_manifest.store.store import Store
from cas_manifest.support.progress import ProgressCallback


class Transfer(NamedTuple):
    """What a push or pull copied, and which versions the destination still does not have whole."""

    copy: CopyReport
    absent: list[Pin]
    """The versions that neither store has."""
    incomplete: list[Pin]
    """The versions of which some file, or some input of a run, is in neither store."""
    erased: list[Pin]
    """The versions that cannot be checked out, because one of their files was erased."""


def transfer(
    project: str,
    origin: Store,
    target: Store,
    pins: Collection[Pin],
    *,
    with_inputs: bool = True,
    progress: ProgressCallback | None = None,
) -> Transfer:
    """Copy the pinned versions from `origin` to `target`, and keep them from gc there.

    Without `with_inputs`, the data and code that runs read are not copied. Their manifests are, so
    lineage stays whole.
    """
    require_same_ids(origin, target)
    ids = {pin.id for pin in pins}
    available = origin.objects.find(ids).keys()
    without = () if with_inputs else (RUN_INPUTS,)
    copier = Copier(origin, target, without=without, progress=progress, checks_fields=False)
    with target.transaction(sync=True):  # This keeps the copies from gc until the tag is set.
        report = copier.copy([*map(Resolved, sorted(available))], (), TagMove.make)
        absent = keep(target, project, pins)
        # A manifest that is there already is no proof of what it refers to.
        has_gaps = report.missing or (with_inputs and report.omitted)
        unsure = (ids if has_gaps else ids - available) - {pin.id for pin in absent}
        closure = find_closure(Reader(target), [Resolved(root, tag=root) for root in unsure])
    gaps = closure.of_kind("missing", "unreadable", *([OMITTED] if with_inputs else []))
    hurt = hurt_by(closure, set(gaps))
    incomplete = {pin for pin in pins if pin.id in hurt}
    erasures = set(target.erasures())
    suspects = set(pins) - absent - incomplete if erasures else ()
    erased = (pin for pin in suspects if not erasures.isdisjoint(_files_of(target, pin)))
    return Transfer(report, sorted(absent), sorted(incomplete), sorted(erased))


def _files_of(store: Store, pin: Pin) -> list[str | None]:
    return [entry.target for entry in pinned_tree(store, "/pin", {"/pin": pin.id}).values()]
