"""Walking the graph: finding all that some roots reach, and putting it in order."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from cas_manifest.format.layout import short
from cas_manifest.format.runs import RUN_SOURCE
from cas_manifest.format.shapes import EXTENSIONS, OUTPUT_VALUE, Shape
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.nodes import Node, NodeMap, Nodes, parents_in
from cas_manifest.graph.reader import Reader
from cas_manifest.store.stored import Listing
from cas_manifest.support.ids import IdSet, IdTable

_STEPS_TO_SHOW = 8


@dataclass
class ManyRoots:
    """The roots of a walk: some that are `named`, and bare `ids`, which may be a whole store's."""

    named: Sequence[Resolved]
    ids: Collection[str]

    def __iter__(self) -> Iterator[Resolved]:
        return itertools.chain(self.named, map(Resolved, self.ids))


@dataclass
class Closure:
    """The result of a walk: the starting objects (`roots`), and all that they reach, by id."""

    reader: Reader
    roots: Iterable[Resolved]
    nodes: Nodes

    def of_kind(self, *kinds: str) -> IdSet:
        if isinstance(self.nodes, NodeMap):
            return IdSet(self.nodes.of_kind(kinds))
        return IdSet(oid for oid, node in self.nodes.items() if node.kind in kinds)

    def require_readable(self, *, allow_missing: bool = False) -> None:
        """Raise if any object is unreadable or missing. The error shows how a root reaches it."""
        for oid in self.of_kind("unreadable", *(() if allow_missing else ("missing",))):
            error = self.reader.error(oid)
            raise type(error)(f"{error} It is reached by: {self.describe_path(oid)}.")

    def shortest_path(self, target: str, onward: Callable[[Node], Iterable[str]]) -> list[str]:
        """Return the ids on a shortest path from a root to `target`.

        `onward(node)` gives the ids that a path may go to from `node`.
        """
        starts = (root.id for root in self.roots)
        parents = breadth_first(starts, lambda oid: onward(self.nodes[oid]), until=target)
        return followed(parents, target)[::-1]

    def describe_path(self, target: str) -> str:
        """Return a shortest path from a root to `target` as text: `tag 'x' -> Type id -> id`."""
        path = self.shortest_path(target, partial(onward_to, target))
        steps = [f"{self.nodes[oid].type or ''} {short(oid)}".strip() for oid in path]
        if len(steps) > _STEPS_TO_SHOW:
            steps[_STEPS_TO_SHOW // 2 : -_STEPS_TO_SHOW // 2] = ["..."]
        tags = [f"tag {root.tag!r}" for root in self.roots if root.id == path[0] and root.tag]
        return " -> ".join(tags[:1] + steps)


def onward_to(end: str, node: Node) -> Sequence[str]:
    """Return the children of `node` through which a path to `end` could lead."""
    return (end,) if end in node.blobs else node.refs


def find_closure(
    reader: Reader, roots: Sequence[Resolved] | ManyRoots, *, list_files: bool = False
) -> Closure:
    """Read everything that `roots` reach, breadth first, and return it as a `Closure`.

    With `list_files`, `reader.listing` then holds every file of every object that is present.
    """
    # In id order, a large store is read one folder after another, which the OS caches best.
    nodes = read_reachable(reader, (root.id for root in roots), in_id_order=list_files)
    # Blobs come last, because a plain Ref may also lead to one, and then it must be read.
    held = (blob for _, node in parents_in(nodes) for blob in node.blobs if blob not in nodes)
    blobs = dict.fromkeys(held) if reader.keep_manifests else IdSet(held)
    if list_files:
        everything = itertools.chain(nodes, blobs)
        reader.listing = reader.store.objects.find_into(Listing(), everything, every=True)
        gone = [oid for oid in nodes if oid not in reader.listing]
        nodes.update((oid, reader.absent(oid)) for oid in gone)
    nodes.update(reader.locate(blobs))
    return Closure(reader, roots, nodes)


def read_reachable(
    reader: Reader,
    starts: Iterable[str],
    onward: Callable[[Node], Iterable[str]] = attrgetter("refs"),
    *,
    in_id_order: bool = False,
) -> Nodes:
    """Read `starts` and all that `onward(node)` leads to, a level at a time."""
    distinct: Callable[[Iterable[str]], Collection[str]]
    distinct = dict.fromkeys if reader.keep_manifests else IdSet
    nodes, level = reader.new_nodes(), distinct(starts)
    while level:
        nodes.update(found := reader.read(sorted(level) if in_id_order else level))
        level = distinct(ref for node in found.values() for ref in onward(node) if ref not in nodes)
    return nodes


def find_nearest(reader: Reader, roots: Sequence[Resolved], depth: int) -> Closure:
    """Like `find_closure`, but read only what is within `depth` artifacts of a root.

    The objects just past that limit are returned without their Refs. Runs, subfolders and an
    Output's value do not count towards the depth. `reader` must have `keep_manifests` set.
    """
    nodes: dict[str, Node] = {}
    blobs: set[str] = set()
    level = {root.id for root in roots}
    for distance in range(depth + 1):
        further: set[str] = set()
        while level := level - nodes.keys():
            nodes.update(found := reader.read(level))
            level = set()
            for node in found.values():
                shape = Shape(node.type)
                blobs.update(node.blobs)
                for target, path, size in node.manifest.links if node.manifest else ():
                    is_near = shape.is_folder or (shape.is_output and path == OUTPUT_VALUE)
                    is_near = is_near or (shape.is_run and (distance > 0 or path == RUN_SOURCE))
                    if size is None:
                        (level if is_near else further).add(target)
        if not (level := further - nodes.keys()):
            break
    for oid, node in reader.read(level).items():
        nodes[oid] = node._replace(refs=(), blobs=())
    nodes.update(reader.locate(blobs - nodes.keys()))
    return Closure(reader, roots, nodes)


def followed(following: Mapping[str, str | None], start: str) -> list[str]:
    """Return the path of ids from `start`, where `following` maps each id to the next.

    The path ends at the id that maps to None.
    """
    path = [start]
    while (step := following[path[-1]]) is not None:
        path.append(step)
    return path


def breadth_first(
    starts: Iterable[str], onward: Callable[[str], Iterable[str]], until: str | None = None
) -> dict[str, str | None]:
    """Search from `starts`, and return {id: the id it was reached from}, nearest first.

    `onward(id)` gives an id's neighbours. The search stops early if it finds `until`.
    """
    came_from: dict[str, str | None] = dict.fromkeys(starts)
    queue = deque(came_from)
    while queue and until not in came_from:
        current = queue.popleft()
        for neighbour in onward(current):
            if neighbour not in came_from:
                came_from[neighbour] = current
                queue.append(neighbour)
    return came_from


def dependencies_first(
    roots: Iterable[str], before: Callable[[str], Iterable[str]]
) -> Iterator[str]:
    """Yield the ids that `roots` reach, each after its dependencies. Cycles are ignored.

    `before(id)` gives the direct dependencies of an id.
    """
    seen: set[str] = set()
    path = [("", iter(roots))]
    while path:
        if (current := next(path[-1][1], None)) is None:
            if finished := path.pop()[0]:
                yield finished
        elif current not in seen:
            seen.add(current)
            path.append((current, iter(before(current))))


def built_in_blobs(nodes: Mapping[str, Node], named: Iterable[str]) -> Mapping[str, str]:
    """Return {blob id: file extension} for the blobs that only built-in classes refer to.

    Only these may be moved into packs. Other blobs, and the ids in `named`, must stay as
    separate files, because programs may open them by path.
    """
    held, others = IdTable[str](), IdSet(named)
    for _, node in parents_in(nodes):
        if node.type in EXTENSIONS:
            held.update(zip(node.blobs, itertools.repeat(EXTENSIONS[node.type])))
        others.update(node.refs if node.type in EXTENSIONS else node.children)
    for blob in others:
        held.pop(blob, None)
    return held


def parents_first(nodes: Mapping[str, Node]) -> list[Collection[str]]:
    """Group the ids into layers, each id before all that it refers to. Leaves come last."""
    parents = dict(parents_in(nodes))
    inner = {oid: [*filter(parents.__contains__, node.children)] for oid, node in parents.items()}
    referrers = Counter(child for children in inner.values() for child in children)
    layers, layer = [], [oid for oid in inner if oid not in referrers]
    while layer:
        layers.append(layer)
        layer = []
        for parent in layers[-1]:
            for child in inner[parent]:
                referrers[child] -= 1
                if not referrers[child]:
                    layer.append(child)
    return [*layers, IdSet(oid for oid in nodes if oid not in inner)]
