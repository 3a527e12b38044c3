"""Telling the blobs that a destination has lost from those that it never had."""

from collections.abc import Set

from cas_manifest.graph.closure import reachable
from cas_manifest.graph.index import open_index
from cas_manifest.operations.cargo import Cargo
from cas_manifest.stores.base import Store
from cas_manifest.stores.tags.files import survey_tags
from cas_manifest.support.progress import ProgressCallback


def find_losses(
    target: Store, cargo: Cargo, unrecorded: Set[str], progress: ProgressCallback | None
) -> set[str]:
    """Of absent blobs with no record, those that something in `target` already needs.

    A manifest is written after all that it reaches, so the store once had them. To record one as
    left out would hide its loss from verify.
    """
    tagged = set(survey_tags(target)[0].values())
    with open_index(target, progress) as index:
        needed = [
            each
            for each in (*unrecorded, *cargo.lacking)
            if each in tagged
            or each in index
            or any(not index.is_opaque(parent, tagged) for parent, _ in index.referrers(each))
        ]
    lost = reachable(cargo.closure.nodes, needed) & unrecorded
    if lost:  # another copy may have come by meanwhile, and it writes its manifests last
        lost -= target.objects.absences.read().keys()
        lost -= target.objects.find(lost).keys()
    return lost
