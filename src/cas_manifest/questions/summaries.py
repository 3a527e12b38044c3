"""Artifacts as people know them: by name, kind of value, real size, step, metrics and age."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.ids import short
from cas_manifest.format.manifest import as_dict
from cas_manifest.format.shapes import content_of, shape_of, value_of
from cas_manifest.graph.reader import Node, Reader
from cas_manifest.stores.base import Store
from cas_manifest.stores.tags.files import TagFile
from cas_manifest.support.reports import Table
from cas_manifest.support.text import age, format_bytes, some_of, spell

_METRICS_IN_A_ROW = 3
_LONGEST_VALUE = 16
_LARGEST_SIZE = 2**80


class Summary(NamedTuple):
    """An Output is described by its value and its Run."""

    id: str
    name: str
    type: str
    bytes: int | None
    """Of its own data, without what it was made from."""
    step: str
    metrics: dict[str, Any]
    time: datetime | None

    def facts(self) -> dict[str, Any]:
        """What the JSON of `ls` and `show` has besides the manifest."""
        return {
            "bytes": self.bytes,
            "step": self.step or None,
            "metrics": self.metrics,
            "time": self.time,
        }


def summarize(
    store: Store,
    ids: Collection[str],
    tags: Iterable[TagFile],
    node_of: Callable[[str], Node] | None = None,
) -> dict[str, Summary]:
    """The time is when its run ended, or else when it was first tagged, or else stored."""
    node_of = node_of or _read_ahead(store, ids)
    names, times = names_and_times(tags)
    found = {each: _summary(each, node_of, store.layout.digest_length) for each in ids}
    undated = store.objects.find(each for each in ids if not (found[each].time or each in times))
    times |= {each: datetime.fromtimestamp(undated[each][0].modified, UTC) for each in undated}
    return {
        each: it._replace(
            name=", ".join(names.get(each, ())) or it.name, time=it.time or times.get(each)
        )
        for each, it in found.items()
    }


def of_tags(store: Store, tags: Sequence[TagFile]) -> list[Summary]:
    """One for each tag, whose time is when it was last set."""
    live = {file: file.id for file in tags if file.id}
    found = summarize(store, set(live.values()), tags)
    return [
        found[it]._replace(name=file.name, time=_aware(file.events[-1].time))
        for file, it in live.items()
    ]


def names_and_times(tags: Iterable[TagFile]) -> tuple[dict[str, list[str]], dict[str, datetime]]:
    """An object that no tag has now is named as a tag's earlier value."""
    now, before, times = dict[str, list[str]](), dict[str, list[str]](), dict[str, datetime]()
    for file in sorted((file for file in tags if file.id), key=lambda file: file.name):
        own = takewhile(lambda event: not event.is_hearsay, reversed(file.events))
        for back, event in enumerate(event for event in own if event.id):
            each, time = event.id or "", _aware(event.time)
            times[each] = min(time, times.get(each, time))
            if not back:
                now.setdefault(each, []).append(file.name)
            else:
                before.setdefault(each, [f"{file.name}~{back}"])
    return before | now, times


def _read_ahead(store: Store, ids: Collection[str]) -> Callable[[str], Node]:
    reader = Reader(store, keep_manifests=True, remember=True)
    nodes = reader.read(ids)
    for _ in range(2):  # an Output's value and Run, and then the blobs of a user's class
        shapes = ((node, shape_of(node.manifest)) for node in nodes.values())
        nodes = reader.read(
            {ref for node, it in shapes if not (it.is_data or it.is_run) for ref in node.refs}
        )
    return lambda each: reader.read([each])[each]


def _summary(object_id: str, node_of: Callable[[str], Node], digest_length: int) -> Summary:
    own = shape_of(node_of(object_id).manifest)
    run = shape_of(node_of(run_id).manifest) if (run_id := own.run(digest_length)) else own
    node = node_of(value_of(object_id, lambda each: node_of(each).manifest)[0])
    value = shape_of(node.manifest)
    title = value.short_type if value.type else node.kind
    size = None if value.is_run else _size(node, node_of)
    if not run.is_run:
        return Summary(
            object_id, own.name, "blob" if value.is_output else title, size, "", {}, None
        )
    time = None
    with suppress(ValueError, TypeError):
        time = _aware(datetime.fromisoformat(as_dict(run.field("times", dict)).get("finished", "")))
    name, metrics = "" if own.is_run else own.name, as_dict(run.field("metrics", dict))
    name = next((f"(was {tag})" for tag in run.tags_of_output(name)), name)
    return Summary(
        object_id, name, "blob" if value.is_output else title, size, run.name, metrics, time
    )


def _size(node: Node, node_of: Callable[[str], Node]) -> int | None:
    shape, link = shape_of(node.manifest), content_of(node.manifest)
    size = link.blob_size if link and shape.is_output else shape.stated_size
    if size is None and node.manifest:
        blobs = {link.id: link.blob_size or 0 for link in node.manifest.links}
        blobs |= {ref: it.size or 0 for ref in node.refs if (it := node_of(ref)).kind == "blob"}
        size = sum(blobs.values()) or None
    return size if type(size) is int and 0 <= size < _LARGEST_SIZE else node.size


def _aware(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def in_order(
    summaries: Iterable[Summary], by: str = "age", *, reverse: bool = False
) -> list[Summary]:
    """Newest, largest or highest first, or by name. Those that lack the value come last."""

    def value(summary: Summary) -> float | None:
        known = {"age": summary.time.timestamp() if summary.time else None, "size": summary.bytes}
        found = known[by] if by in known else summary.metrics.get(by.removeprefix("metrics."))
        return found if type(found) in (int, float) and found == found else None

    found = sorted(
        summaries, key=lambda each: (each.name, each.id), reverse=reverse and by == "name"
    )
    if by == "name" or not found:
        return found
    if by not in ("age", "size") and all(value(each) is None for each in found):
        metrics = sorted({name for each in found for name in each.metrics})
        raise InvalidInputError(
            f"Nothing listed has a number as its metric {by!r}. "
            "Sort by age, name or size"
            + (f", or a metric: {some_of(metrics)}." if metrics else ".")
        )
    sign = 1 if reverse else -1
    return sorted(found, key=lambda each: math.inf if (it := value(each)) is None else sign * it)


def table_of(
    summaries: Sequence[Summary],
    first: str = "",
    more: Mapping[str, Mapping[str, str]] | None = None,
) -> Table:
    """`first` is a metric that must show, and `more` has further columns by id."""
    more, has_runs = more or {}, any(each.step for each in summaries)
    extra = list(next(iter(more.values()), ()))
    header = ["name", "type", "size", *["step", "metrics"] * has_runs, "age", "id", *extra]
    return header, [
        [
            *(each.name, each.type, "" if each.bytes is None else format_bytes(each.bytes)),
            *[each.step, brief(each.metrics, first)] * has_runs,
            *(age(each.time) if each.time else "", short(each.id), *more.get(each.id, {}).values()),
        ]
        for each in summaries
    ]


def brief(values: Mapping[str, Any], first: str = "", most: int = _METRICS_IN_A_ROW) -> str:
    names = sorted(values, key=lambda name: name != first.removeprefix("metrics."))
    texts = ((name, spell(values[name])) for name in names[:most])
    words = [
        f"{name}={text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}"
        for name, text in texts
    ]
    return " ".join(words + [f"+{len(names) - most}"] * (len(names) > most))
