"""Refusing stored folders that repeat the same subfolders until they are huge (like zip bombs).

Ten small manifests can stand for ten billion files. A tree that is merely large is never refused.
"""

from collections.abc import Mapping
from graphlib import TopologicalSorter

from cas_manifest.errors import LimitError
from cas_manifest.files.listings import Listing

ENTRIES_TO_WRITE = 10_000_000
ENTRIES_TO_COMPARE = 1_000_000
_TIMES_LISTED = 100
_COUNTLESS = 2**64


def check_repeats(entries: int, listed: int, limit: int, verb: str) -> None:
    """Raise if a tree is huge only because it repeats the same subfolders.

    `entries` counts the tree's entries with repeats, and `listed` counts them without.
    """
    if entries > max(limit, _TIMES_LISTED * listed):
        raise LimitError(
            f"Cannot {verb} a folder that repeats its subfolders until it has over {limit:,} "
            f"entries, and over {_TIMES_LISTED} times as many as its manifests list. "
            "Name one of the subfolders that `casm show` lists in it."
        )


def count_entries(listings: Mapping[str, Listing]) -> int:
    """Count a tree's entries at all depths, given the entries of each folder by its id."""
    subfolders = {
        folder: [entry.target for entry in listing.folders] for folder, listing in listings.items()
    }
    counts: dict[str, int] = {}
    for folder in TopologicalSorter(subfolders).static_order():
        below = sum(counts[subfolder] for subfolder in subfolders[folder])
        counts[folder] = min(len(listings[folder]) + below, _COUNTLESS)
    return max(counts.values())
