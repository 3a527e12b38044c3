"""How much room each tag takes, and how much dropping it would free."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from cas_manifest.errors import UnknownTagError
from cas_manifest.graph.closure import ManyRoots, find_closure, parents_first
from cas_manifest.graph.names import Resolved, flattened
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.roots import Roots, retained
from cas_manifest.store.collector import Survey
from cas_manifest.store.opening import as_store
from cas_manifest.store.tags.files import group_of_tag
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.ids import IdSet, IdTable
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import Report, TextTable, format_bytes


@public
class Usage(NamedTuple):
    """The object count and size of a tag's closure, and the bytes that deleting the tag frees."""

    objects: int
    bytes: int
    frees: int


@public
@dataclass(frozen=True)
class UsageReport(Report):
    """The result of `du`: the space that each tag uses, and how much gc could free."""

    tags: Mapping[str, Usage]
    together: Usage
    """The usage of all the listed tags, with shared objects counted once."""
    garbage: int
    """The stored bytes that gc frees because no tag, rule or work in progress reaches them."""
    bytes: int
    """The size of all objects in the store."""
    missing: frozenset[str] = frozenset()
    stored: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The stored bytes of each tag's closure. Packing makes this less than its size."""
    stored_bytes: int = field(default=0, compare=False)
    """The bytes that the whole store takes on disk or in the bucket."""
    waste: int = field(default=0, compare=False)
    """Unneeded bytes inside pack files that gc does not yet find worth rewriting."""
    rules: Mapping[str, Usage] = field(default_factory=dict)
    """The usage of each retention rule, or of those that keep some of the tags asked for."""

    def table(self) -> TextTable:
        usages = list(self.tags.items())
        if len(usages) > 1:
            usages.append(("(together)", self.together))
        usages += ((f"(rule {rule})", usage) for rule, usage in self.rules.items())
        rows = [["tag", "objects", "size", "stored", "frees"]]
        for name, (objects, size, frees) in usages:
            stored = format_bytes(self.stored[name]) if name in self.stored else ""
            rows.append([name, f"{objects:,}", format_bytes(size), stored, format_bytes(frees)])
        if self.stored_bytes in (0, self.bytes):  # In a plain store, "stored" repeats "size".
            rows = [row[:3] + row[4:] for row in rows]
        return tuple(rows[0]), list(map(tuple, rows[1:]))


@public
def du(
    fs: HashFS,
    *tags: str | Iterable[str],
    keep_last: int = 1,
    progress: ProgressCallback | None = None,
) -> UsageReport:
    """Measure each of `tags`, or every tag: its closure's size, and what dropping it would free.

    The freed bytes are those that gc deletes after the grace period, so they leave out what rules
    keep and what work in progress uses. With `keep_last`, a tag's earlier values count too.
    """
    store = as_store(fs)
    store.refresh()
    survey = Survey.begin(store)
    targets, _, in_use, versions = Roots.read(survey)
    asked: list[str] = flattened(tags)
    # A project's locks share their data, so they count as one tag unless one is asked for.
    rows = {name: name if name in asked else group_of_tag(name) for name in targets}
    numbers = {row: number for number, row in enumerate(dict.fromkeys(rows.values()))}
    for name in asked:
        if not isinstance(name, str) or name not in numbers:
            raise UnknownTagError(f"There is no tag {name!r} in {store.location}.")
    earlier = retained(store, targets, keep_last)
    listing = survey.inventory.listing
    reader = Reader(store, listing=listing.copy(), meter=Meter(progress, "Reading"))
    roots = [Resolved(target, name) for name, target in targets.items()]
    versions = [version for version in versions if version.must_be_present or version.id in listing]
    others = IdSet(in_use).union(earlier.values(), (version.id for version in versions))
    closure = find_closure(reader, ManyRoots(roots, others))
    closure.require_readable(allow_missing=True)

    # Objects are grouped by the set of tags that reach them, stored as a bit mask. Each tag and
    # each rule has a bit, and one more stands for all work in progress.
    names = dict.fromkeys(str(version.rule) for version in versions)
    rules = {rule: number for number, rule in enumerate(names, len(numbers))}
    bits = len(numbers) + len(rules)
    starts = [(targets[name], numbers[row]) for name, row in rows.items()]
    starts += ((key, numbers[rows[name]]) for (name, _), key in earlier.items() if key in listing)
    starts += ((version.id, rules[str(version.rule)]) for version in versions)
    keepers = _keepers(closure.nodes, chain(starts, ((key, bits) for key in in_use)))
    counts, sizes = Counter[int](), Counter[int]()
    for object_id, files in listing.items():
        counts[group := keepers.get(object_id, 0)] += 1
        sizes[group] += sum(stored.size for stored in files)

    chosen = {name: numbers[name] for name in map(str, asked or numbers)}
    everyone = sum(1 << number for number in chosen.values())
    weights = survey.weigh(keepers)
    groups = [group for group in counts if group & everyone]
    if asked:
        rules = {
            rule: bit for rule, bit in rules.items() if any(mask >> bit & 1 for mask in groups)
        }
    shown = everyone + sum(1 << number for number in rules.values())
    objects, size, room = ([0] * bits for _ in range(3))
    for group in counts.keys() | weights.stored.keys():
        for number in _bit_positions(group & shown):
            objects[number] += counts[group]
            size[number] += sizes[group]
            room[number] += weights.stored[group]

    def usage(number: int) -> Usage:
        return Usage(objects[number], size[number], weights.frees([1 << number]))

    return UsageReport(
        tags={name: usage(number) for name, number in chosen.items()},
        rules={rule: usage(number) for rule, number in rules.items()},
        together=Usage(
            sum(counts[group] for group in groups),
            sum(sizes[group] for group in groups),
            weights.frees(group for group in weights.stored if group and not group & ~everyone),
        ),
        garbage=weights.stored[0] - weights.waste,
        bytes=sizes.total(),
        missing=frozenset(key for key in closure.of_kind("missing") if keepers[key] & shown),
        stored={name: room[number] for name, number in chosen.items()},
        stored_bytes=weights.stored.total(),
        waste=weights.waste,
    )


def _keepers(nodes: Mapping[str, Node], starts: Iterable[tuple[str, int]]) -> IdTable[int]:
    """Map each id to a bit mask of the roots that reach it. `starts` is (root id, bit) pairs."""
    expanding, reaching = IdTable[int](), IdTable[int]()
    for object_id, number in starts:
        expanding[object_id] = expanding.get(object_id, 0) | 1 << number
    for layer in parents_first(nodes):
        for object_id in layer:
            group, node = expanding.get(object_id, 0), nodes[object_id]
            reaching[object_id] = reaching.get(object_id, 0) | group
            for child in node.refs:
                expanding[child] = expanding.get(child, 0) | group
            for child in node.blobs:
                reaching[child] = reaching.get(child, 0) | group
    return reaching


def _bit_positions(group: int) -> Iterator[int]:
    """Yield the positions of the 1 bits in `group`, lowest first."""
    digits = f"{group:b}"[::-1]
    number = digits.find("1")
    while number >= 0:
        yield number
        number = digits.find("1", number + 1)
