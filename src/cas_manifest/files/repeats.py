"""The limit on folders that list the same subfolders over and over.

Ten small manifests can stand for ten billion files. A tree that is merely large is never refused.
"""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from cas_manifest.errors import LimitError

ENTRIES_TO_WRITE = 10_000_000
ENTRIES_TO_COMPARE = 1_000_000
_TIMES_LISTED = 100
_COUNTLESS = 2**64


def check_repeats(entries: int, listed: int, limit: int, verb: str) -> None:
    """Refuse to go through so many `entries`, where the distinct manifests hold only `listed`."""
    if entries > max(limit, _TIMES_LISTED * listed):
        raise LimitError(
            f"Cannot {verb} a folder that repeats its subfolders until it has over {limit:,} "
            f"entries, and over {_TIMES_LISTED} times as many as its manifests list. "
            "Name one of the subfolders that `casm show` lists in it."
        )


def count_entries(folders: Mapping[str, Sequence[str | None]]) -> int:
    """The entries at any depth of a tree, given for each entry its subfolder's id, or None."""
    below = {each: set(filter(None, entries)) for each, entries in folders.items()}
    counts: dict[str | None, int] = {None: 0}
    for each in TopologicalSorter(below).static_order():
        counts[each] = min(sum(1 + counts[entry] for entry in folders[each]), _COUNTLESS)
    return max(counts.values())
