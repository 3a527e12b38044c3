"""Removing the tags that keep a project's old data versions, so that gc may delete them."""

import math
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import ManifestError, UnknownTagError
from cas_manifest.format.lock import Pin, pins_of
from cas_manifest.graph.names import matches
from cas_manifest.graph.reader import Reader
from cas_manifest.operations.retain import Retention
from cas_manifest.operations.tag import Tags
from cas_manifest.project.history import IN_USE, History
from cas_manifest.project.project import Project, keep
from cas_manifest.store.tags.files import TagFile, project_of_tag, readable_files
from cas_manifest.support.git import in_main_work_tree
from cas_manifest.support.waiting import log


class Version(NamedTuple):
    """A version of a pinned path that `forget` stops keeping.

    `last_commit` is the time of the latest commit that pins it, or None if no commit does.
    """

    path: str
    id: str
    kept_since: datetime
    last_commit: datetime | None


def forget(
    project: Project,
    before: datetime | None = None,
    *,
    dry_run: bool = False,
    only: Collection[str] | None = None,
) -> list[Version]:
    """Let gc delete the versions that no commit pins, and return those versions.

    With `before`, commits older than that do not count.

    What is pinned at the tip of a branch or git tag, or in a stash or work tree, always stays.
    `only` limits the call to those ids, such as the ones that a dry run showed.
    """
    store, history = project.store, History(project.config)
    tags = _lock_tags(project)  # Before git is asked, so that what is added meanwhile stays.
    committed, latest = history.committed(), dict[str, float]()
    if not Path(store.location).is_relative_to(in_main_work_tree(project.root)):
        history.require_fetched()  # Other clones keep their versions in this store too.
    for pin, time in [*committed.items(), *((pin, IN_USE) for pin in history.in_use())]:
        latest[pin.id] = max(time, latest.get(pin.id, time))
    limit = before.timestamp() if before else -math.inf
    going: dict[Pin, Version] = {}
    for tag, pins in tags:
        for pin in pins - going.keys():
            is_held = pin.id in latest and latest[pin.id] >= limit
            if not is_held and (only is None or pin.id in only):
                commit = datetime.fromtimestamp(latest[pin.id], UTC) if pin.id in latest else None
                going[pin] = Version(*pin, tag.events[-1].time, commit)
    ending = {tag.name: pins for tag, pins in tags if not pins.isdisjoint(going)}
    for rule in Retention(store).rules() if going else ():
        if any(matches(name, rule.pattern) for name in ending):
            log.warning("The rule %s still keeps these versions from gc. See `casm retain`.", rule)
    if going and not dry_run:
        elsewhere = {pin for tag, pins in tags if tag.name not in ending for pin in pins}
        with store.transaction(sync=True):
            # One tag keeps several versions. Before deleting it, tag those that must stay.
            keep(store, project.name, set[Pin]().union(*ending.values()) - going.keys() - elsewhere)
            for name in ending:
                with suppress(UnknownTagError):
                    del Tags(store)[name]
    return sorted(going.values(), key=lambda version: (version.path, version.kept_since))


def _lock_tags(project: Project) -> list[tuple[TagFile, set[Pin]]]:
    """Return the project's tags in its store, oldest first, each with the versions it keeps."""
    store = project.store
    own = [tag for tag in readable_files(store) if project_of_tag(tag.name) == project.name]
    targets = {tag.name: tag.id for tag in own if tag.id}
    nodes = Reader(store, keep_manifests=True).read(set(targets.values()))
    found = []
    for tag in sorted((tag for tag in own if tag.id), key=lambda tag: tag.events[-1].time):
        pins = pins_of(nodes[targets[tag.name]].manifest, store.layout.digest_length)
        if pins is None:
            raise ManifestError(
                f"The tag {tag.name} is on {tag.id}, which is missing or no lock, so what it keeps "
                "is unknown. Nothing was forgotten. See `casm verify`."
            )
        found.append((tag, pins))
    return found
