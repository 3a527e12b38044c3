"""The one place that reads the fields of a stored Run, whichever release wrote it."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from cas_manifest.format.manifest import as_dict, as_list, ref_target

RUN_INPUTS, RUN_SOURCE = "inputs", "source"
ARGUMENTS_PATH, HOST_PATH, REMOTE_PATH = "invocation.arguments", "environment.host", "code.remote"
TRACE_GAP = "<what it was seen to read>"
"""A dummy entry in the `source_gaps` (code that was not saved) of each `--watch` Run.

Release 1.1.0 cannot check what such a run read. This entry stops it from calling it up to date.
"""
EDIT_STEP, MERGE_STEP = "casm edit", "casm merge"
"""The steps that carry an Output's lineage on through an edit or a merge."""
DEFAULTS = "defaults"
"""The key in a Run's `params` for the dict of settings that were left at their defaults."""
RECORD_SEGMENT, SOURCE_SEGMENT, CONSOLE_SEGMENT = "record", "source", "console"
CONSOLE_EXTENSION = ".log"
_FIELDS_BY_TOPIC = {
    "data": (RUN_INPUTS, "input_parts"),
    "step": ("step",),
    "params": ("params",),
    "code": ("code",),
    "source": (RUN_SOURCE,),
    "environment": ("environment", "package_commits"),
    "metrics": ("metrics",),
    "result": ("error",),
}
_T = TypeVar("_T")


class _Field(Generic[_T]):
    """Reads the Run field at a dotted path. Gives None if it is missing or is not a `kind`."""

    def __init__(self, path: str, kind: type[_T], default: _T | None = None) -> None:
        self._keys, self._kind, self._default = path.split("."), kind, default

    def __get__(self, run: "StoredRun", owner: object = None) -> _T | None:
        found: Any = run.fields
        for key in self._keys:
            found = as_dict(found).get(key)
        return found if type(found) is self._kind else None


class _FieldOrEmpty(_Field[_T]):
    """Like `_Field`, but with `default` or an empty string, list or dict in place of None."""

    def __get__(self, run: "StoredRun", owner: object = None) -> _T:
        return super().__get__(run) or self._default or self._kind()


class StoredRun:
    """A read-only view of a Run's fields. An absent or malformed field reads as empty."""

    __slots__ = ("fields",)

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    step = _FieldOrEmpty("step", str)
    params = _FieldOrEmpty("params", dict)
    metrics = _FieldOrEmpty("metrics", dict)
    curves = _FieldOrEmpty("curves", dict)
    started = _Field("times.started", str)
    finished = _Field("times.finished", str)
    is_checkpoint = _FieldOrEmpty("checkpoint", bool)
    reused = _Field("reused", str)
    console = _FieldOrEmpty("console", dict)
    error = _Field("failure.error", str)
    traceback = _Field("failure.traceback", str)
    exit_code = _Field("failure.exit_code", int)
    _unset_tags = _FieldOrEmpty("failure.tags", list)

    inputs = _FieldOrEmpty(RUN_INPUTS, dict)
    input_paths = _FieldOrEmpty("input_paths", dict)
    written_inputs = _FieldOrEmpty("written_inputs", list)
    resumed_from = _FieldOrEmpty("resumed_from", list)
    _input_tags = _Field("input_tags", dict)
    _input_parts = _FieldOrEmpty("input_parts", dict)
    _output_tags = _FieldOrEmpty("output_tags", dict)
    _param_files = _FieldOrEmpty("param_files", list)
    _store_reads = _FieldOrEmpty("store_reads.reads", list)
    other_use_of_a_store = _Field("store_reads.other_use", str)
    _has_all_store_reads = _Field("store_reads.whole", bool)

    commit = _Field("code.commit", str)
    _dirty = _Field("code.dirty", bool)
    _stated_gaps = _Field("source_gaps", dict)

    user = _Field("invocation.user", str)
    script = _Field("invocation.script", str)
    module = _Field("invocation.module", str)
    arguments = _Field(ARGUMENTS_PATH, list)
    project = _FieldOrEmpty("invocation.project", str, "/")
    """The project's folder on the machine where the step ran."""
    folder = _FieldOrEmpty("invocation.folder", str, ".")
    """The working folder, relative to `project`."""

    command = _FieldOrEmpty("params.command", list)
    known_dependencies = _FieldOrEmpty("cache.known", dict)
    found_dependencies = _FieldOrEmpty("cache.found", dict)

    is_observed = property(lambda self: bool(as_dict(self.fields.get("observed"))))
    not_observed = _Field("not_observed", str)
    trace = _FieldOrEmpty("observed.trace", dict)
    found_inputs = _FieldOrEmpty("observed.inputs", dict)
    found_output = _Field("observed.output", str)
    unread_inputs = _FieldOrEmpty("observed.unread", list)
    written_files = _FieldOrEmpty("observed.written", list)
    fixed_paths = _FieldOrEmpty("observed.fixed_paths", list)
    removed_files = _FieldOrEmpty("observed.removed", list)
    unstored_files = _FieldOrEmpty("observed.unstored", list)
    connections = _FieldOrEmpty("observed.connections", list)
    unseen = _FieldOrEmpty("observed.unseen", list)
    local_inputs = _FieldOrEmpty("local_inputs", dict)
    packages = _FieldOrEmpty("environment.packages", dict)
    host = _Field(HOST_PATH, str)

    imported_from = _Field("imported.tool", str)
    imported_origin = _Field("imported.origin", str)
    imported_parent = _Field("details.parent", str)
    imported_files = _FieldOrEmpty("details.files", dict)
    imported_models = _FieldOrEmpty("details.models", list)
    incomplete_files = _FieldOrEmpty("details.incomplete", list)
    imported_tags = _FieldOrEmpty("details.tags", dict)
    _import_gaps = _FieldOrEmpty("imported.gaps", list)

    @property
    def _recipe(self) -> dict[str, Any]:
        return as_dict(self.fields.get("recipe") or self.fields.get("later_recipe"))

    @property
    def dirty(self) -> bool | None:
        """Whether the work tree differed from `commit`. That is unknown for an imported Run."""
        return None if self.imported_from else self._dirty

    @property
    def chosen_params(self) -> dict[str, Any]:
        """The parameters that were given a value, leaving out those recorded as defaults."""
        items = self.params.items()
        return {key: item for key, item in items if key != DEFAULTS or not isinstance(item, dict)}

    @property
    def all_params(self) -> dict[str, Any]:
        """The parameters, with those under the `defaults` key merged in among the others."""
        return _merged(self.chosen_params, as_dict(self.params.get(DEFAULTS)))

    @property
    def unset_tags(self) -> list[str]:
        """The tags that a failed or unfinished run would have set if it had succeeded."""
        return _strings(self._unset_tags)

    @property
    def output_folders(self) -> list[str]:
        return _strings(as_list(self._recipe.get("folders")))

    @property
    def source_gaps(self) -> dict[str, Any]:
        return {name: why for name, why in (self._stated_gaps or {}).items() if name != TRACE_GAP}

    @property
    def is_command(self) -> bool:
        """Whether `casm run` recorded this run, with the details needed to repeat it."""
        return bool(self._recipe)

    @property
    def is_edit(self) -> bool:
        """Whether this records an edit or a merge, which runs no code and reads only its inputs."""
        return self.step in (EDIT_STEP, MERGE_STEP) and not self.fields.get("invocation")

    @property
    def written_paths(self) -> list[str]:
        """The paths of a command's outputs and metrics file, relative to `folder`."""
        outputs = as_dict(self._recipe.get("outputs")).values()
        return _strings([*outputs, self._recipe.get("metrics")])

    @property
    def captured_source(self) -> bool:
        """Whether the run saved its code. False with `source=False`, or under release 1.0.0."""
        return self._stated_gaps is not None

    @property
    def lacks_input_tags(self) -> bool:
        """Whether the run has inputs but no record of their tags, as under release 1.0.0."""
        return self._input_tags is None and bool(self.inputs)

    @property
    def store_reads(self) -> list[dict[str, Any]]:
        """The artifacts that the step read by tag or id, as dicts of `StoreRead`'s fields."""
        return list(map(as_dict, self._store_reads))

    @property
    def param_files(self) -> dict[str, str]:
        """Maps the path of each `--params` file, relative to `folder`, to its fingerprint."""
        pairs = (_strings(as_list(pair)) for pair in self._param_files)
        return {pair[0]: pair[1] for pair in pairs if len(pair) == 2}

    @property
    def lacks_store_reads(self) -> bool:
        return self._has_all_store_reads is False

    @property
    def input_gaps(self) -> list[str]:
        """The run's own reasons to think that it read more than its inputs, as sentences."""
        named = (*self.local_inputs.items(), *self.found_inputs.items())
        doubtful = (read for read in self.store_reads if read.get("certain") is False)
        gaps = [
            *_strings([*self.connections, *self.unseen]),
            *(
                f"It read {path}, which is no input."
                for name, path in named
                if name not in self.inputs
            ),
            *(f"It may have read {read.get('location')}." for read in doubtful),
        ]
        if self.imported_from:
            gaps.append(f"It was imported from {self.imported_from}, with only what was declared.")
            gaps += _strings(self._import_gaps)
        if self.not_observed:
            gaps.append(f"It could not be watched: {self.not_observed.removesuffix('.')}.")
        if self.lacks_store_reads:
            gaps.append("What its processes read from a store is not known.")
        if self.other_use_of_a_store:
            gaps.append(f"It {self.other_use_of_a_store}.")
        return list(dict.fromkeys(gaps))

    @property
    def given_tags(self) -> list[str]:
        """The tags that the run set on its outputs."""
        return [tag for name in self._output_tags for tag in self.tags_of_output(name)]

    def tags_of_output(self, name: str) -> list[str]:
        return _strings(as_list(self._output_tags.get(name)))

    def tag_of_input(self, name: str) -> str | None:
        """Return the tag that the input `name` was loaded by, or None if there was none."""
        tag = as_dict(self._input_tags).get(name)
        return tag if isinstance(tag, str) else None

    def part_of_input(self, name: str) -> str:
        """Return the `PATH` of an input that was loaded as `TAG:PATH`, or "" if loaded whole."""
        return str(self._input_parts.get(name) or "")

    def manifest_inputs(self, digest_length: int) -> list[str]:
        """Return the ids of the run's inputs, except BlobRefs, which have no lineage."""
        targets = ((ref_target(ref, digest_length), ref) for ref in self.inputs.values())
        return [target for target, ref in targets if target and "blob_size" not in ref]

    def source(self, digest_length: int) -> str | None:
        """Return the id of the stored folder with the step's code, or None if there is none."""
        return ref_target(self.fields.get(RUN_SOURCE), digest_length)

    def fields_about(self, topic: str) -> dict[str, Any]:
        """Return {field name: value} for one topic of `casm diff`, such as `environment`."""
        fields = self.fields | {"params": self.all_params, "error": self.error}
        return {name: fields.get(name) for name in _FIELDS_BY_TOPIC[topic]}


def _merged(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, default in defaults.items():
        value = merged.setdefault(key, default)
        if value is not default and isinstance(value, dict) and isinstance(default, dict):
            merged[key] = _merged(value, default)
    return merged


def _strings(values: Iterable[object]) -> list[str]:
    return [value for value in values if isinstance(value, str) and value]
