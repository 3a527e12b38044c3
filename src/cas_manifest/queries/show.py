"""Describing one artifact: its type, size, tags, step, metrics, and fields or entries."""

from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cache
from typing import Any

from cas_manifest.errors import CasError, NotFoundError
from cas_manifest.format.layout import short
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import Entry, Shape, shape_of, value_of
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Name, Resolved, resolve, split
from cas_manifest.graph.nodes import Node
from cas_manifest.graph.notes import current_notes, values_in
from cas_manifest.graph.ownership import own_blobs
from cas_manifest.graph.reader import Reader
from cas_manifest.graph.walker import node_facts
from cas_manifest.queries.curve_summaries import curves_of, summary_of, summary_row
from cas_manifest.queries.open_runs import FAILED, FINISHED, LOST, Unfinished, unfinished_run
from cas_manifest.queries.summaries import NodeOf, Summary, brief, summarize
from cas_manifest.store.notes import Note
from cas_manifest.store.opening import as_store
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import readable_files
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.text import Report, TextTable, age, counted, format_bytes

_MOST_VALUES = 20


@public
@dataclass(frozen=True)
class ShowReport(Report):
    """The result of `show`. `facts` gives the fields that `casm show --json` prints."""

    id: str
    kind: str
    type: str | None
    size: int | None
    tags: list[str]
    value: dict[str, Any] | None
    bytes: int | None
    step: str | None
    metrics: dict[str, Any]
    time: datetime | None
    absent: str | None
    description: dict[str, str] = field(repr=False, compare=False)
    """The labelled lines that `casm show` prints first."""
    content_type: str | None = field(repr=False, compare=False)
    content: dict[str, Any] | None = field(repr=False, compare=False)
    """The same as `value`, except that for an Output it has the wrapped artifact's fields."""
    curves: dict[str, dict[str, Any]] | None = field(default_factory=dict)
    """A summary of each curve of its run. None if they cannot be read; `description` says why."""
    state: str | None = None
    """Its run's state: `running`, `finished`, `failed` or `lost`. None if it has no such run."""
    notes: dict[str, str] | None = field(default_factory=dict)
    """The value of each key that was noted. None if unreadable; `description` says why."""
    messages: list[str] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        """Return the data that `casm show --json` prints."""
        return {key.name: getattr(self, key.name) for key in fields(self) if key.compare}

    def table(self) -> TextTable:
        return ("", ""), list(self.description.items())

    @property
    def traceback(self) -> str | None:
        return Shape(self.type, self.value).as_run.traceback

    def curve_table(self) -> TextTable:
        rows = [summary_row(*item) for item in (self.curves or {}).items()]
        return ("CURVE", "", "FIRST", "LAST", "MIN", "MAX", "STEPS"), rows

    def preview(self) -> tuple[str, TextTable] | None:
        """Return a caption and a table of folder entries, frame columns or tensors; else None."""
        shape = Shape(self.content_type, self.content)
        value = shape.value
        # Any manifest can take a built-in title, and then its fields may hold anything.
        with suppress(AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
            if shape.is_folder and shape.field("entries", list) is not None:
                caption = f"{counted(value['files'], 'file')}, {format_bytes(value['size'])} in all"
                entries = [_entry_row(*entry) for entry in shape.entries(len(self.id))]
                return caption, (("KIND", "SIZE", "ID", "NAME"), entries)
            if shape.is_tensors:
                tensors = value["tensors"].items()
                rows = [(name, tensor["dtype"], tensor["shape"]) for name, tensor in tensors]
                caption = f"{counted(len(rows), 'tensor')} of {value['library']}"
                return caption, (("TENSOR", "DTYPE", "SHAPE"), rows)
            if shape.is_state:
                rows = [(item["path"], item["dtype"], item["shape"]) for item in value["tensors"]]
                return counted(len(rows), "tensor"), (("TENSOR", "DTYPE", "SHAPE"), rows)
            if shape.is_frame:
                return _frame_preview(value)
        return None


@public
def show(fs: HashFS, name: Name) -> ShowReport:
    """Describe an artifact from its manifests. For a step's output, include its value and run."""
    store = as_store(fs)
    try:
        return show_stored(store, resolve(store, name), Reader(store, keep_manifests=True))
    except NotFoundError as unknown:
        return show_unfinished(unfinished_run(store, name, unknown))


def show_unfinished(found: Unfinished) -> ShowReport:
    segments, run, state = found
    value = {name: item for name, item in run.fields.items() if name != "failure"}
    value["times"] = {"started": run.started}
    advice = f". `casm tag TAG {short(segments.id)}` keeps it as a failed run." * (state == LOST)
    lines = {
        "id": segments.id,
        "state": f"{state}, last heard from {age(found.heard)} ago{advice}",
        "step": run.step,
        "params": brief(run.chosen_params, most=_MOST_VALUES),
        "metrics": brief(run.metrics, most=_MOST_VALUES),
    }
    return ShowReport(
        *(segments.id, "open run", None, None, [], value, None, run.step, run.metrics),
        time=found.heard,
        absent=None,
        description={label: text for label, text in lines.items() if text},
        content_type=None,
        content=value,
        curves={name: summary_of(curve) for name, curve in found.curves().items()},
        state=state,
    )


def show_stored(store: Store, named: Resolved, reader: Reader) -> ShowReport:
    object_id, file = named.id, named.file

    @cache
    def node_of(key: str) -> Node:
        # A file in a folder is a blob, even if its bytes look like a manifest.
        return Node("blob", None, file.size) if file else reader.read([key])[key]

    if (node := node_of(object_id)).size is None:
        raise reader.error(object_id)
    tag_files = readable_files(store, locks=False)
    tags = sorted(tag.name for tag in tag_files if tag.id == object_id)
    summary = summarize(store, [object_id], tag_files, node_of, reader.absences)[object_id]
    why_absent = ""
    if summary.absent:
        blob = min(own_blobs(object_id, node_of) & reader.absences.keys())
        why_absent = f"{summary.absent}. {reader.absences[blob].error(blob, store.location)}"
    content = shape_of(value_of(object_id, lambda key: node_of(key).manifest)[1])
    run_id = shape_of(node.manifest).run(len(object_id)) or object_id
    run = shape_of(node_of(run_id).manifest)
    description = _describe(summary, tags, why_absent, node_of, run_id)
    try:
        tracked = curves_of(store, run.as_run)
        curves = {name: summary_of(curve) for name, curve in tracked.items()}
    except CasError as error:
        curves, description["curves"] = None, f"unknown. {error}"
    try:
        noted = current_notes(store, [object_id], node_of).get(object_id, [])
        notes, messages = values_in(noted), [note.text for note in noted if not note.key]
        description |= _describe_notes(noted)
    except CasError as error:
        notes, messages, description["notes"] = None, [], f"unknown. {error}"
    ended = FAILED if run.is_failed_run else FINISHED
    return ShowReport(
        object_id,
        notes=notes,
        messages=messages,
        **node_facts(node, tags),
        **summary.facts(),
        description=description,
        curves=curves,
        state=ended if run.is_run and not run.as_run.is_checkpoint else None,
        content_type=content.type,
        content=content.value,
    )


def _describe(
    summary: Summary, tags: list[str], why_absent: str, node_of: NodeOf, run_id: str
) -> dict[str, str]:
    own, maker = (shape_of(node_of(key).manifest) for key in (summary.id, run_id))
    run, step, time = maker.as_run, summary.step, summary.time
    if run_id != summary.id and not maker.is_run:
        step = f"unknown, since its run {short(run_id)} is {node_of(run_id).kind}"
    elif run_id != summary.id and step:
        step += f" (run {short(run_id)})"
    lines = {
        "id": summary.id,
        "type": f"{summary.type}, as the output '{own.name}'" if own.is_output else summary.type,
        "size": "" if summary.bytes is None else format_bytes(summary.bytes),
        "absent": why_absent,
        "tags": ", ".join(tags),
        "made": f"{time.isoformat(timespec='seconds')}, {age(time)} ago" if time else "",
        "step": step,
        "imported": run.imported_from and f"from {run.imported_from}, {run.imported_origin}",
        **_describe_details(own.as_run),
        "error": (run.error or "").partition("\n")[0],
        "params": brief(run.chosen_params, most=_MOST_VALUES),
        "metrics": brief(summary.metrics, most=_MOST_VALUES),
    }
    return {label: text for label, text in lines.items() if text}


def _describe_details(run: StoredRun) -> dict[str, str]:
    """Return the lines for what another tool said of an imported run."""
    own_tags = {key: tag for key, tag in run.imported_tags.items() if not key.startswith("mlflow.")}
    files = (f"{name} {short(str(folder))}" for name, folder in run.imported_files.items())
    return {
        "parent": run.imported_parent or "",
        "labels": brief(own_tags, most=_MOST_VALUES),
        "files": ", ".join(files),
        "incomplete": ", ".join(map(str, run.incomplete_files)),
    }


def _describe_notes(notes: list[Note]) -> dict[str, str]:
    """Return a line with the noted values, and one with the latest message."""
    lines = {"notes": ", ".join(note.text for note in notes if note.key)}
    if messages := [note for note in notes if not note.key]:
        *earlier, last = messages
        more = f"; `casm note` lists {len(earlier):,} more" if earlier else ""
        lines["message"] = f"{last.text} ({last.by}, {age(last.time)} ago{more})"
    return {label: text for label, text in lines.items() if text}


def _frame_preview(frame: dict[str, Any]) -> tuple[str, TextTable]:
    columns, data = frame["columns"], frame["data"]
    caption = (
        f"{counted(frame['rows'], 'row')} and {counted(len(columns), 'column')}, in "
        f"{format_bytes(data['blob_size'])} of Parquet (blob {short(data['hash_str'])})"
    )
    return caption, (("COLUMN", "DTYPE"), list(zip(columns, frame["dtypes"], strict=True)))


def _entry_row(name: str, kind: str, target: str, size: Any, executable: bool) -> tuple[str, ...]:
    if kind == "symlink":
        return kind, "", "", f"{name} -> {target}"
    if kind == "folder":
        return kind, "", short(target), f"{name}/"
    return "executable" if executable else "file", format_bytes(size), short(target), name


def list_folder(store: Store, name: str) -> tuple[list[Entry], str]:
    """Return (the entries of the stored folder `name`, a short label for `name`).

    If `name` is a file, the list holds just that file. Show the label if it has no file name.
    """
    folders, (artifact, path) = Folders(store), split(store, name)
    top = folders.at(folders.top(artifact.id), path, follow=False)
    entries = list(folders.entries(top.target).values()) if top.kind == "folder" else [top]
    return entries, path or artifact.tag or short(artifact.id)


def folder_table(store: Store, entries: list[Entry], default_name: str) -> TextTable:
    files = {entry.target for entry in entries if entry.kind == "file"}
    absences = store.objects.absences.read(among=files)
    rows = []
    for name, kind, target, size, _ in entries:
        if kind == "symlink":
            rows.append((f"{name} -> {target}", "", ""))
        elif kind == "folder":
            rows.append((f"{name}/", "", short(target)))
        else:
            mark = f" ({absences[target].reason})" if target in absences else ""
            rows.append((f"{name or default_name}{mark}", format_bytes(size or 0), short(target)))
    return ("name", "size", "id"), rows
