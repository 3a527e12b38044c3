"""The rows of `ls` and `tag`: each artifact's name, type, size, step, metrics and age."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, UnknownTagError
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import as_dict
from cas_manifest.format.shapes import content_of, shape_of, value_of
from cas_manifest.graph.names import matches
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.ownership import own_blobs
from cas_manifest.graph.reader import Reader
from cas_manifest.store.absences import REASONS, Absence
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import TagFile
from cas_manifest.support.pickles import public
from cas_manifest.support.text import TextTable, age, format_bytes, some_of, spell

NOT_CHECKED = "not checked"
_LARGEST_SIZE = 2**80
_METRICS_IN_A_ROW = 3
_LONGEST_VALUE = 16
_MOST_FILES_TO_CHECK = 2000

NodeOf = Callable[[str], Node]
"""A function that returns the graph node for an id, with its manifest loaded."""


@public
class Summary(NamedTuple):
    """One row of a listing. A step's output shows its value's type and size, and the step name."""

    id: str
    name: str
    type: str
    bytes: int | None
    """The size of the artifact's data. For a user's class, the total of the data it refers to."""
    step: str
    metrics: dict[str, Any]
    time: datetime | None
    absent: str = ""
    """Why the artifact's data is not in the store, such as `evicted` or `partly erased`."""

    def facts(self) -> dict[str, Any]:
        """Return the fields that this summary adds to `ls --json` and `show --json`."""
        return {
            "bytes": self.bytes,
            "step": self.step or None,
            "metrics": self.metrics,
            "time": self.time,
            "absent": self.absent or None,
        }


def summarize(
    store: Store,
    ids: Collection[str],
    tags: Iterable[TagFile],
    node_of: NodeOf | None = None,
    absences: Mapping[str, Absence] | None = None,
    *,
    quick: bool = False,
) -> dict[str, Summary]:
    """Return {id: Summary} for `ids`.

    A summary's time is when its run ended, or else when it was first tagged, or else stored.
    With `quick`, a large folder is not searched for absent files, and its summary says so.
    """
    node_of = node_of or read_ahead(store, ids)
    names, times = names_and_times(tags)
    found = {key: _summary(key, node_of, store.layout.digest_length) for key in ids}
    if absences is None:
        absences = store.objects.absences.read()
    undated = store.objects.find(key for key in ids if not (found[key].time or key in times))
    times |= {key: datetime.fromtimestamp(undated[key][0].modified, UTC) for key in undated}
    return {
        key: summary._replace(
            name=", ".join(names.get(key, ())) or summary.name,
            time=summary.time or times.get(key),
            absent=_absent(key, node_of, absences, quick) if absences else "",
        )
        for key, summary in found.items()
    }


def of_tags(store: Store, tags: Sequence[TagFile]) -> list[Summary]:
    """Summarize each tag's target, under the tag's name and with the time that it was last set."""
    live = {file: file.id for file in tags if file.id}
    found = summarize(store, set(live.values()), tags)
    return [
        found[key]._replace(name=file.name, time=aware(file.events[-1].time))
        for file, key in live.items()
    ]


def tags_matching(store: Store, tags: Iterable[TagFile], pattern: str) -> list[TagFile]:
    """Return the live tags whose names fit `pattern`. Raise if there are none."""
    if found := [file for file in tags if file.id and matches(file.name, pattern)]:
        return found
    raise UnknownTagError(f"No tag in {store.location} matches {pattern!r}.")


def names_and_times(tags: Iterable[TagFile]) -> tuple[dict[str, list[str]], dict[str, datetime]]:
    """Return ({id: tag names}, {id: time first tagged}). A tag's old value is named `TAG~N`."""
    now, before, times = dict[str, list[str]](), dict[str, list[str]](), dict[str, datetime]()
    for file in sorted((file for file in tags if file.id), key=lambda file: file.name):
        own = takewhile(lambda event: not event.is_history_only, reversed(file.events))
        for back, event in enumerate(event for event in own if event.id):
            target, time = event.id or "", aware(event.time)
            times[target] = min(time, times.get(target, time))
            if not back:
                now.setdefault(target, []).append(file.name)
            else:
                before.setdefault(target, [f"{file.name}~{back}"])
    return before | now, times


def read_ahead(store: Store, ids: Collection[str]) -> NodeOf:
    """Prefetch in bulk the nodes needed to summarize `ids`, and return a lookup function."""
    reader = Reader(store, keep_manifests=True, remember=True)
    nodes = reader.read(ids)
    for _ in range(2):  # First come an Output's value and Run, then a user class's blobs.
        shapes = ((node, shape_of(node.manifest)) for node in nodes.values())
        holders = (node for node, shape in shapes if not (shape.is_data or shape.is_run))
        nodes = reader.read({ref for node in holders for ref in node.refs})
    return lambda key: reader.read([key])[key]


def _summary(object_id: str, node_of: NodeOf, digest_length: int) -> Summary:
    own = shape_of(node_of(object_id).manifest)
    run = shape_of(node_of(run_id).manifest) if (run_id := own.run(digest_length)) else own
    node = node_of(value_of(object_id, lambda key: node_of(key).manifest)[0])
    value = shape_of(node.manifest)
    title = value.short_type if value.type else node.kind
    if value.is_output:  # `value_of` stops at an Output only if its value is a plain blob.
        title = "blob"
    size = None if value.is_run else _size(node, node_of)
    if not run.is_run:
        return Summary(object_id, own.name, title, size, "", {}, None)
    name = "" if own.is_run else own.name
    name = next((f"(was {tag})" for tag in run.as_run.tags_of_output(name)), name)
    time = time_of(run.as_run.finished)
    return Summary(object_id, name, title, size, run.name, run.as_run.metrics, time)


def _size(node: Node, node_of: NodeOf) -> int | None:
    """Return an artifact's data size: as its manifest states it, or else summed over its Refs.

    If neither is known, return the size of the object itself.
    """
    shape, link = shape_of(node.manifest), content_of(node.manifest)
    size = link.blob_size if link and shape.is_output else shape.stated_size
    if size is None and node.manifest:
        parts = {link.id: link.blob_size or 0 for link in node.manifest.links}
        for ref in node.refs:
            part = node_of(ref)
            if part.kind in REASONS:
                return None
            stated = shape_of(part.manifest).stated_size if part.manifest else part.size
            parts[ref] = stated if type(stated) is int else 0
        size = sum(parts.values()) or None
    return size if type(size) is int and 0 <= size < _LARGEST_SIZE else node.size


def _absent(object_id: str, node_of: NodeOf, absences: Mapping[str, Absence], quick: bool) -> str:
    if quick:
        value = shape_of(value_of(object_id, lambda key: node_of(key).manifest)[1])
        if value.is_folder and (value.field("files", int) or 0) > _MOST_FILES_TO_CHECK:
            return NOT_CHECKED
    blobs = own_blobs(object_id, node_of)
    reasons = [absences[blob].reason for blob in blobs if blob in absences]
    if not reasons:
        return ""
    worst = max(reasons, key=REASONS.index)
    return worst if reasons.count(worst) == len(blobs) else f"partly {worst}"


def aware(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def time_of(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return aware(datetime.fromisoformat(text or "")).astimezone(UTC)
    return None


def in_order(
    summaries: Iterable[Summary], by: str = "age", *, reverse: bool = False
) -> list[Summary]:
    """Sort by name, age (newest first), size or a metric (highest first). Blanks sort last."""

    def value(summary: Summary) -> float | None:
        known = {"age": summary.time.timestamp() if summary.time else None, "size": summary.bytes}
        found = known[by] if by in known else _metric(summary.metrics, by.removeprefix("metrics."))
        return found if type(found) in (int, float) and found == found else None  # NaN has no rank.

    found = sorted(summaries, key=lambda summary: (summary.name, summary.id))
    if by == "name" or not found:
        return found[::-1] if reverse else found
    if by not in ("age", "size") and all(value(summary) is None for summary in found):
        metrics = sorted({name for summary in found for name in summary.metrics})
        others = f", or a metric: {some_of(metrics)}" if metrics else ""
        raise InvalidInputError(
            f"Nothing listed has a number as its metric {by!r}. Sort by age, name or size{others}."
        )
    sign = 1 if reverse else -1
    return sorted(found, key=lambda summary: (value(summary) is None, sign * (value(summary) or 0)))


def _metric(metrics: Mapping[str, Any], path: str) -> Any:
    """Look up a path such as `val.auc`, which may be one key or lead into nested metrics."""
    first, _, rest = path.partition(".")
    if rest and path not in metrics:
        return _metric(as_dict(metrics.get(first)), rest)
    return metrics.get(path)


def table_of(
    summaries: Sequence[Summary],
    first: str = "",
    more: Mapping[str, Mapping[str, str]] | None = None,
) -> TextTable:
    """Return a table with a row for each summary.

    The metric named `first` is shown before the others. `more` maps each id to extra columns.
    """
    header = ["name", "type", "size", "absent", "step", "metrics", "age", "id"]
    rows = [_cells(summary, first) for summary in summaries]
    for column in ("absent", "step", "metrics"):
        if not any(row[column] for row in rows):
            header.remove(column)
    more = more or {}
    return [*header, *next(iter(more.values()), ())], [
        [*(row[column] for column in header), *more.get(summary.id, {}).values()]
        for summary, row in zip(summaries, rows, strict=True)
    ]


def _cells(summary: Summary, first: str) -> dict[str, Any]:
    return summary._asdict() | {
        "size": "" if summary.bytes is None else format_bytes(summary.bytes),
        "metrics": brief(summary.metrics, first),
        "age": age(summary.time) if summary.time else "",
        "id": short(summary.id),
    }


def brief(values: Mapping[str, Any], first: str = "", most: int = _METRICS_IN_A_ROW) -> str:
    """Format a few values on one line and count the rest, as in `auc=0.93 loss=0.2 +4`."""
    names = sorted(values, key=lambda name: name != first.removeprefix("metrics."))
    words = []
    for name in names[:most]:
        text = spell(values[name])
        words.append(f"{name}={text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}")
    return " ".join(words + [f"+{len(names) - most}"] * (len(names) > most))
