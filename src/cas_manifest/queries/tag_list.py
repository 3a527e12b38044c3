"""A list of tags that is quick to search and sort. What costs more is found for a few at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from cas_manifest.graph.names import Resolved, matches
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.ownership import own_blobs
from cas_manifest.queries.status import Standing, status_of
from cas_manifest.queries.summaries import Summary, aware, in_order, of_tags, read_ahead, summarize
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import TagFile, ids_of

MOST_FILES_TO_CHECK = 1000


class TagDetails(NamedTuple):
    summary: Summary
    damage: str
    """What is missing or unreadable, or "" if nothing was found to be."""


class _TooManyFilesError(Exception):
    pass


def as_pattern(text: str) -> str:
    """Return the pattern for a search: `text` if it has wildcards, and else any name with it."""
    return text if "*" in text or "?" in text else f"*{text.replace('[', '[[]')}*"


def search_tags(
    store: Store, tags: Sequence[TagFile], text: str, by: str, *, reverse: bool
) -> list[TagFile]:
    """Return the live tags that fit `text`, in order. By name or age, that reads no object."""
    pattern = as_pattern(text)
    found = {file.name: file for file in tags if file.id and matches(file.name, pattern)}
    if by in ("name", "age"):
        rows = [
            Summary("", name, "", None, "", {}, aware(file.events[-1].time))
            for name, file in found.items()
        ]
    else:
        rows = of_tags(store, list(found.values()))
    return [found[row.name] for row in in_order(rows, by, reverse=reverse)]


def tag_details(store: Store, tags: Sequence[TagFile]) -> dict[str, TagDetails]:
    """Summarize these tags' targets, by tag, and look for their own files without reading them.

    The files of an artifact with more than `MOST_FILES_TO_CHECK` are not looked for.
    """
    targets = ids_of(tags)
    ids, absences = set(targets.values()), store.objects.absences.read()
    node_of = read_ahead(store, ids)
    summaries = summarize(store, ids, tags, node_of, absences)
    broken: dict[str, str] = {}

    def blobs_of(target: str) -> set[str]:
        links = 0

        def checked(object_id: str) -> Node:
            nonlocal links
            node = node_of(object_id)
            if node.kind in ("missing", "unreadable"):
                broken[target] = f"The object {object_id} is {node.kind}."
            if (links := links + len(node.children)) > MOST_FILES_TO_CHECK:
                raise _TooManyFilesError
            return node

        try:
            return own_blobs(target, checked) - absences.keys()
        except _TooManyFilesError:
            return set()

    blobs = {target: blobs_of(target) for target in ids}
    lacking = store.objects.lacking(set[str]().union(*blobs.values()))
    for target in ids:
        if lost := blobs[target] & lacking:
            broken.setdefault(target, f"The object {min(lost)} is missing.")
    return {name: TagDetails(summaries[key], broken.get(key, "")) for name, key in targets.items()}


def tag_standings(
    store: Store, tags: Sequence[TagFile], every: Sequence[TagFile]
) -> dict[str, Standing]:
    """Tell which of `tags` are out of date, with no request but to the store. It has `every`."""
    roots = [Resolved(target, name) for name, target in ids_of(tags).items()]
    report = status_of(store, roots, None, ids_of(every), offline=True)
    return {standing.name: standing for standing in report.artifacts}
