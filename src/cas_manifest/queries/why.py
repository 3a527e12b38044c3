"""Why one artifact depends on another, and why gc keeps one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

from cas_manifest.format.layout import short
from cas_manifest.format.shapes import shape_of
from cas_manifest.graph.closure import find_closure, followed, onward_to
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import DEFAULT_GRACE, Roots, Version, check_grace, retained
from cas_manifest.graph.walker import fields_by_target, names_by_id, tags_by_id
from cas_manifest.queries.subjects import Subject, identify, unknown
from cas_manifest.store.collector import Survey
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import group_of_tag
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable

Reason = Literal["depends", "tag", "rule", "retained", "in use", "recent"]


@public
class Hop(NamedTuple):
    """One object on a path. `field` is the field of the previous object that refers to it."""

    id: str
    kind: str
    type: str | None
    name: str
    field: str


@public
class Route(NamedTuple):
    """A shortest chain of Refs that leads to an artifact. `reason` says where the chain starts.

    `depends`: the other artifact. `tag`: a tag. `rule`: a version that a retention rule keeps.
    `retained`: a tag's earlier value, kept by `keep_last`. `in use`: work in progress. `recent`:
    an object written, reused or untagged within gc's grace period.
    """

    reason: Reason
    tags: tuple[str, ...]
    hops: tuple[Hop, ...]

    @property
    def ids(self) -> list[str]:
        return [hop.id for hop in self.hops]


@public
@dataclass(frozen=True)
class WhyReport(Report):
    """The result of `why`: the chains of Refs that it found. Falsy if there are none."""

    routes: tuple[Route, ...]
    rules: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Maps each retention rule that keeps the artifact to the version at which its route starts."""

    def __bool__(self) -> bool:
        return bool(self.routes)

    @property
    def tags(self) -> list[str]:
        """The tags that the paths start from."""
        return sorted({name for route in self.routes for name in route.tags})

    def table(self) -> TextTable:
        return ("from", "field", "type", "name", "id"), [
            (
                "" if number else ", ".join(route.tags) or route.reason,
                *(hop.field, hop.type or hop.kind, hop.name, short(hop.id)),
            )
            for route in self.routes
            for number, hop in enumerate(route.hops)
        ] + [(name, "", "rule", rule, "") for rule, name in self.rules.items()]


@public
def why(
    fs: HashFS,
    artifact: Subject,
    other: Subject | None = None,
    *,
    grace: timedelta = DEFAULT_GRACE,
    keep_last: int = 1,
    progress: ProgressCallback | None = None,
) -> WhyReport:
    """Find a shortest path by which one of two artifacts depends on the other, in either order.

    Given one artifact, find why a gc with this `grace` and `keep_last` would keep it. The report
    has a path from each present or kept earlier tag value that reaches it, from each retention
    rule's nearest version, from the nearest object in use, and from the nearest recently used one.
    """
    store = as_store(fs)
    if other is not None:
        return WhyReport(tuple(_between(store, artifact, other, progress)))
    check_grace(grace)
    return _keepers(store, artifact, grace, keep_last, progress)


def _between(
    store: Store, one: Subject, other: Subject, progress: ProgressCallback | None
) -> Iterator[Route]:
    ids = identify(store, one, progress).id, identify(store, other, progress).id
    reader = Reader(store, keep_manifests=True, remember=True, meter=Meter(progress, "Reading"))
    closures = []
    for start, end in (ids, ids[::-1]):
        closure = find_closure(reader, [Resolved(start)])
        if end in closure.nodes and closure.nodes[start].kind != "missing":
            path = closure.shortest_path(end, partial(onward_to, end))
            hops = _hops(path, closure.nodes.__getitem__)
            yield Route("depends", tuple(tags_by_id(store).get(start, ())), hops)
            return
        closures.append(closure)
    # A missing or unreadable object could hide a path, so "there is none" would be a guess.
    for subject, object_id, closure in zip((one, other), ids, closures, strict=True):
        if closure.nodes[object_id].kind == "missing":
            raise unknown(store, subject, object_id)
        closure.require_readable(allow_missing=True)


def _keepers(
    store: Store,
    subject: Subject,
    grace: timedelta,
    keep_last: int,
    progress: ProgressCallback | None,
) -> WhyReport:
    target = identify(store, subject, progress).id
    store.refresh()
    survey = Survey.begin(store, grace)
    kept = Roots.read(survey)
    tags, in_use, recent = names_by_id(kept.tags), kept.in_use, kept.used - kept.in_use

    earlier = retained(store, kept.tags, keep_last).items()
    old_names = names_by_id({f"{name}~{back}": key for (name, back), key in earlier})

    ruled = {version.id for version in kept.versions}
    with open_index(store, [*tags, *old_names, *ruled, *kept.used], progress) as index:
        towards = index.ancestors([target])
        if target not in index and target not in tags and len(towards) == 1:
            raise unknown(store, subject, target)
        if grace:
            recent |= survey.recent(store.objects.find(towards, every=True))

        def route(reason: Reason, start: str, names: Sequence[str] = ()) -> Route:
            return Route(reason, tuple(names), _hops(followed(towards, start), index.node))

        tagged = [key for key in towards if key in tags]
        # One of a project's locks stands for all of them.
        nearest = {tuple(map(group_of_tag, tags[key])): key for key in reversed(tagged)}
        shown = set(nearest.values())
        routes = [route("tag", key, tags[key]) for key in tagged if key in shown]
        distance = {key: number for number, key in enumerate(towards)}
        keeping = [version for version in kept.versions if version.id in towards]
        rules: dict[str, Version] = {}
        for version in sorted(keeping, key=lambda version: distance[version.id]):
            rules.setdefault(str(version.rule), version)
        starts = {version.name: version.id for version in rules.values()}
        routes += (route("rule", key, [name]) for name, key in starts.items())
        routes += (route("retained", key, old_names[key]) for key in towards if key in old_names)
        routes += islice((route("in use", key) for key in towards if key in in_use), 1)
        routes += islice((route("recent", key) for key in towards if key in recent), 1)
    return WhyReport(tuple(routes), {rule: version.name for rule, version in rules.items()})


def _hops(path: Sequence[str], node_of: Callable[[str], Node]) -> tuple[Hop, ...]:
    hops, before = [], None
    for object_id in path:
        node = node_of(object_id)
        if before and node.manifest and object_id not in before.refs:
            node = Node("blob")
        label = fields_by_target(before)[object_id][0] if before else ""
        hops.append(Hop(object_id, node.kind, node.type, shape_of(node.manifest).name, label))
        before = node
    return tuple(hops)
