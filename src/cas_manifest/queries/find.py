"""Finding artifacts and runs by their type and fields."""

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.lock import pins_of
from cas_manifest.format.manifest import spelled, title_of
from cas_manifest.format.shapes import FAILED_RUN, IMPORT, LOCK, Shape, built_in_title, shape_of
from cas_manifest.graph.index import Index
from cas_manifest.graph.indexing import open_index
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.walker import names_by_id
from cas_manifest.queries.conditions import Filter, Where
from cas_manifest.queries.summaries import (
    NodeOf,
    Summary,
    in_order,
    summarize,
    table_of,
    tags_matching,
)
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import group_of_tag, ids_of, newest_locks, readable_files
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import Report, TextTable
from cas_manifest.support.waiting import log

_TYPES_TO_NAME = 12
_NODES_IN_MEMORY = 256


@public
class Match(NamedTuple):
    """One result of `find`. `fields` maps each field named in a condition to its value here."""

    id: str
    kind: str
    type: str | None
    size: int | None
    tags: list[str]
    value: dict[str, Any] | None
    fields: dict[str, Any]

    @property
    def name(self) -> str:
        return Shape(self.type, self.value).name


@public
@dataclass(frozen=True)
class Matches(Report):
    """The results of `find`, sorted by type, name and id."""

    matches: tuple[Match, ...]
    store: Store = field(repr=False, compare=False)
    summaries: Mapping[str, Summary] = field(default_factory=dict, repr=False, compare=False)
    parts: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    def __iter__(self) -> Iterator[Match]:
        return iter(self.matches)

    def __len__(self) -> int:
        return len(self.matches)

    def __getitem__(self, position: int) -> Match:
        return self.matches[position]

    @property
    def ids(self) -> list[str]:
        return [match.id for match in self.matches]

    def table(self) -> TextTable:
        return self.listing()

    def tagged(self, names: Collection[str]) -> "Matches":
        """Return the matches that have one of these tags."""
        kept = tuple(match for match in self if any(tag in names for tag in match.tags))
        return replace(self, matches=kept, summaries={m.id: self.summaries[m.id] for m in kept})

    def listing(self, by: str = "age", *, reverse: bool = False, parts: bool = False) -> TextTable:
        """Return a sorted table of the matches.

        Those that only belong to another artifact, such as subfolders, need `parts=True`.
        """
        known = self.summaries or summarize(self.store, self.ids, ())
        shown = [known[key] for key in self.ids if parts or key not in self.parts]
        fields = {
            match.id: {path: spelled(at) for path, at in match.fields.items()} for match in self
        }
        return table_of(in_order(shown, by, reverse=reverse), by, fields)

    def facts(self, by: str | None = None, *, reverse: bool = False) -> list[dict[str, Any]]:
        """Return the rows for `casm ls --json`, re-sorted only if `by` or `reverse` is given."""
        rows = {match.id: match._asdict() | self.summaries[match.id].facts() for match in self}
        if not (by or reverse):
            return list(rows.values())
        ordered = in_order(self.summaries.values(), by or "age", reverse=reverse)
        return [rows[summary.id] for summary in ordered]


@public
def find(
    fs: HashFS,
    type: str | type[Any] | None = None,
    where: Where = (),
    *,
    blobs: bool = False,
    progress: ProgressCallback | None = None,
) -> Matches:
    """Find the artifacts of a `type` (a class or its name) that meet every condition in `where`.

    A condition is text such as `params.C=0.1` or `metrics.auc>=0.9`, or an item of a dict of values
    that must be equal. A path may follow Refs, as in `run.step`. A Ref equals any name of its
    target. A note is found by its key, or by `notes.KEY`. Untagged blobs, failed runs and locks
    are listed only with `blobs`, or by their type.
    """
    store = as_store(fs)
    titles = _titles(type)
    wanted = Filter(store, where)
    conditions = wanted.paths
    with_locks = LOCK in titles or blobs
    files = readable_files(store, locks=with_locks)
    tags = names_by_id(ids_of(files))
    matches = []
    types: set[str] = set()
    locks: set[str] = set()
    with open_index(store, tags, progress) as index:
        for object_id, title, size in index.objects():
            types.add(title or "blob")
            if title == LOCK:
                locks.add(object_id)
            if title in (LOCK, FAILED_RUN) and not (title in titles or blobs or object_id in tags):
                continue
            if titles and title not in titles and "blob" not in titles:
                continue
            names = tags.get(object_id, [])
            if title is None or index.is_opaque(object_id, tags):
                listed = "blob" in titles if titles else blobs or names
                if conditions:  # A blob has no fields, so only a note can meet them.
                    listed = (listed or not titles) and object_id in wanted.notes()
                if listed and (shown := wanted.values_if_met(index, object_id, {})) is not None:
                    matches.append(Match(object_id, "blob", None, size, names, None, shown))
            elif not titles or title in titles:
                value = shape_of(index.node(object_id).manifest).value or {}
                if (shown := wanted.values_if_met(index, object_id, value)) is not None:
                    matches.append(Match(object_id, "manifest", title, size, names, value, shown))
        for object_id in () if titles or conditions else index.unreadable:
            names = tags.get(object_id, [])
            matches.append(Match(object_id, "unreadable", None, None, names, None, {}))
        node_of, ids = lru_cache(_NODES_IN_MEMORY)(index.node), {match.id for match in matches}
        outputs = {
            match.id: parent
            for match in (matches if titles or conditions else ())
            for parent, _ in index.referrers(match.id)
            if not (match.tags or parent in locks) and shape_of(node_of(parent).manifest).is_output
        }
        known = summarize(store, {*ids, *outputs.values()}, files, node_of)
        summaries = {key: _named_after(known[key], known.get(outputs.get(key, ""))) for key in ids}
        untagged = {match.id: match for match in matches if not match.tags}
        for lock in sorted(locks):
            for path, key in sorted(pins_of(node_of(lock).manifest, len(lock)) or ()):
                if key in untagged:
                    summaries[key] = summaries[key]._replace(name=path)
        noted = wanted.notes().keys() if conditions and untagged else set[str]()
        # Years of imported runs would bury all else, so only a search lists them.
        imports = [match.id for match in matches if match.type == IMPORT and not titles]
        imported = {at for key in imports if not conditions for at in (key, *node_of(key).refs)}
        parts = frozenset(
            key
            for key, match in untagged.items()
            if key in imported or _is_part(match, index, node_of, ids, locks, noted)
        )
    if types:
        _note_misspellings(titles, types, wanted)
    matches.sort(key=lambda match: (match.type or match.kind, match.name, match.id))
    return Matches(tuple(matches), store, summaries, parts)


def named_artifacts(store: Store, pattern: str | None = None) -> list[Summary]:
    """Summarize what the tags name, at a cost that does not grow with what lies beneath them.

    Without a `pattern` of tags, what the newest lock of each project pins is included.
    """
    files = readable_files(store, locks=pattern is None)
    live = tags_matching(store, files, pattern) if pattern else [file for file in files if file.id]
    tags = [file for file in files if group_of_tag(file.name) == file.name]
    newest = ids_of(newest_locks(live))
    pins = {
        key: path
        for lock, node in Reader(store, keep_manifests=True).read(newest.values()).items()
        for path, key in pins_of(node.manifest, len(lock)) or ()
    }
    tagged = set(ids_of(set(live).intersection(tags)).values())
    return [
        summary if key in tagged else summary._replace(name=pins[key])
        for key, summary in summarize(store, tagged | pins.keys(), tags, quick=True).items()
    ]


def _named_after(own: Summary, output: Summary | None) -> Summary:
    """Return `own` renamed after the Output that it belongs to, as in `value of model`.

    If `output` is None, return `own` unchanged.
    """
    if output is None:
        return own
    name = f"{'run' if own.step else 'value'} of {output.name}"
    return own._replace(name=name, step=output.step, metrics=output.metrics, time=output.time)


def _is_part(
    match: Match, index: Index, node_of: NodeOf, listed: Set[str], locks: Set[str], noted: Set[str]
) -> bool:
    """Whether a match is only a piece of another artifact, and so is hidden by default.

    Pieces are subfolders, a run's source code, and the value or Run of an Output in `listed`.
    So are the bytes of a File in `listed`, which a search by note finds as well. A `noted`
    subfolder is no piece, or such a search would show nothing.
    """
    referrers = {parent for parent, _ in index.referrers(match.id)}
    if not referrers.isdisjoint(locks):  # It is pinned, which counts as much as a tag.
        return False
    parents = {parent: shape_of(node_of(parent).manifest) for parent in referrers}
    wholes = (shape for parent, shape in parents.items() if parent in listed)
    if any(shape.is_output or (shape.is_file and match.fields) for shape in wholes):
        return True
    if match.id in noted:
        return False
    holding = (
        shape.is_folder or shape.as_run.source(len(match.id)) == match.id
        for shape in parents.values()
    )
    return bool(parents) and Shape(match.type).is_folder and all(holding)


def _note_misspellings(titles: set[str], types: set[str], wanted: Filter) -> None:
    """Warn if no object has the requested type or field, since a typo looks like no results."""
    if titles and titles.isdisjoint(types):
        some = ", ".join(sorted(types)[:_TYPES_TO_NAME])
        log.warning("Nothing has the type %r. Types here include %s.", min(titles, key=len), some)
    else:
        wanted.note_unseen_fields("Nothing of that type" if titles else "Nothing")


def _titles(wanted: str | type[Any] | None) -> set[str]:
    """Return the stored class names that `wanted` may mean. `run` may mean `cas.Run`."""
    if wanted is None:
        return set()
    if isinstance(wanted, str):
        return {wanted, built_in_title(wanted)}
    if isinstance(wanted, type) and hasattr(wanted, "model_config"):
        return {title_of(wanted)}
    raise InvalidInputError(f"A type is a Registerable class or its title, not {wanted!r:.80}.")
