"""The manifests that record a run. Each refers only to older objects, so there are no cycles."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from cas_manifest.format.layout import short
from cas_manifest.format.shapes import FAILED_RUN, OUTPUT, REFERENCE, RUN, SHARDS
from cas_manifest.ref import BlobRef, Ref
from cas_manifest.registerable import Registerable
from cas_manifest.support.pickles import public
from cas_manifest.support.text import TextTable, as_html, spell


@public
class Code(BaseModel):
    """The state of the git work tree when a run began."""

    commit: str
    dirty: bool
    remote: str | None = None


@public
class Environment(BaseModel):
    """Where a run took place, and the version of each package that it had imported."""

    python: str
    host: str
    packages: dict[str, str] = {}


@public
class Times(BaseModel):
    started: datetime
    finished: datetime


@public
class Invocation(BaseModel):
    """Who started the process, where and how."""

    user: str
    project: str
    """The folder to which the names of source files are relative."""
    folder: str
    """The working folder, relative to `project`."""
    script: str | None = None
    module: str | None = None
    """The module, if the script was started with `python -m`."""
    arguments: list[str] = []


@public
class Recipe(BaseModel):
    """The options that `casm run` was given, kept so that `casm redo` can run the command again."""

    inputs: list[str]
    """The inputs that were written to files for the command to read."""
    references: dict[str, str]
    outputs: dict[str, str]
    params: dict[str, str]
    metrics: str | None
    folders: list[str] = []
    """The outputs that already existed as folders before the command ran."""
    cache: bool
    env: list[str]


@public
class Dependencies(BaseModel):
    """What a cached step's result depends on, keyed by labels such as `the input rows`."""

    known: dict[str, str]
    """The digests of dependencies that were known before the step ran."""
    found: dict[str, list[str]]
    """For each file or module used, the states in which the result is valid. Empty means any."""
    reason: str
    """Why the step ran instead of being skipped."""


@public
class Observed(BaseModel):
    """What a watched command was seen to do. Long lists of paths or messages are cut short."""

    trace: BlobRef
    """A blob that lists every path that the command depends on, with its hash or other state."""
    inputs: dict[str, str]
    """The path of each input that the command read without declaring it, by input name."""
    output: str | None
    """The name of the output that holds its undeclared writes, if there were any."""
    unread: list[str]
    """The inputs that were declared with `--in` and never read."""
    written: list[str] = []
    """The files in `output`."""
    fixed_paths: list[str] = []
    """The files of the project that it changed, and whose full path or folder it spells out."""
    removed: list[str]
    unstored: list[str]
    """The files that it wrote and that no output holds, such as those outside the project."""
    connections: list[str]
    ignore_network: bool
    unseen: list[str]
    """Reasons why the command may depend on more than `trace` lists, such as network use."""


@public
class StoreRead(BaseModel):
    """A record that a step read an artifact through `casm://`, `local_path` or a `casm` command."""

    location: str
    fingerprint: str | None
    """A hash of what was read, or None if that could not be computed."""
    tag: str | None = None
    certain: bool = True
    """False if the thread or process that read it may have worked for something else."""
    input: str | None = None
    """The name of the Run's input for this read. None if declared, absent or not `certain`."""


@public
class StoreReads(BaseModel):
    reads: list[StoreRead]
    default: str | None = None
    """The store that a reader got if it named none, unless that was the run's own."""
    whole: bool = True
    """False if what the step's processes read is not known."""
    other_use: str | None = None
    """What else a watched command did with a store, such as `lists the tags of a store`."""

    @property
    def inputs(self) -> set[str]:
        return {read.input for read in self.reads if read.input}


@public
class Rank(BaseModel):
    """One process of a torchrun job: its host, and its params and metrics if unlike the Run's."""

    host: str
    params: dict[str, Any] = {}
    metrics: dict[str, Any] = {}


@public
class Imported(BaseModel):
    """Marks a Run that `casm import` made from another tool's record. Nothing observed it.

    The Run's `environment` is empty, and its `code.dirty` is true because it is unknown.
    """

    tool: str
    """The tool's name as people write it, such as `DVC`."""
    origin: str
    """What the tool calls the record, such as a stage's address or a run's id."""
    gaps: list[str] = []
    """Sentences that name the inputs which the record has and the Run lacks."""


@public
class Run(Registerable):
    """The record of one execution of a step: its parameters, inputs, code and metrics.

    Times and hosts are kept here and not in the data, so that equal data always has the same id.
    The fields after `times` are None where they were not recorded.
    """

    model_config = ConfigDict(title=RUN)

    step: str
    params: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    inputs: dict[str, Ref] = {}
    code: Code | None = None
    environment: Environment
    times: Times
    source: Ref | None = None
    source_gaps: dict[str, str] | None = None
    package_commits: dict[str, str] | None = None
    invocation: Invocation | None = None
    input_tags: dict[str, str] | None = None
    input_parts: dict[str, str] | None = None
    input_paths: dict[str, str] | None = None
    written_inputs: list[str] | None = None
    """The `Path` arguments whose content the step itself changed."""
    store_reads: StoreReads | None = None
    output_tags: dict[str, list[str]] | None = None
    resumed_from: list[str] | None = None
    """The inputs that are checkpoints of the same step."""
    checkpoint: bool | None = None
    recipe: Recipe | None = None
    cache: Dependencies | None = None
    reused: str | None = None
    """For a step that was skipped, the id of the Run that did the work. gc may remove that Run."""
    redoes: str | None = None
    observed: Observed | None = None
    not_observed: str | None = None
    """Why a command that was to be watched or cached is "declared, not observed"."""
    local_inputs: dict[str, str] | None = None
    """The inputs that were given as `--in NAME=./path`, with those paths."""
    param_files: list[tuple[str, str]] | None = None
    """The path and the state of each `--params` file, in the order in which they were given."""
    later_recipe: Recipe | None = None
    """Replaces `recipe` if the Run uses newer features, so that release 1.1.0 won't redo it."""
    curves: BlobRef | None = None
    """The points that were tracked, which `curves` reads."""
    metrics_file: BlobRef | None = None
    """The `--metrics` file of a cached command, if it held curves. A cache hit writes it back."""
    console: BlobRef | None = None
    """The start and the end of what a command printed, as plain text."""
    ranks: list[Rank] | None = None
    imported: Imported | None = None
    details: dict[str, Any] | None = None
    """What else the other tool says of an imported run, such as its tags and its parent."""

    @property
    def exclude_fields(self) -> Collection[str]:
        # Leave out empty optional fields, so that an older Run keeps its id when stored again.
        names = list(Run.model_fields)
        return {name for name in names[names.index("times") :] if getattr(self, name) is None}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        # An earlier release's pickle lacks the fields that were added since.
        fields = dict.fromkeys(type(self).model_fields) | state["__dict__"]
        super().__setstate__(state | {"__dict__": fields})

    def _repr_html_(self) -> str:
        table = run_table(self.params, self.metrics, self.inputs, self.input_tags or {}, {})
        ended = self.times.finished.isoformat(timespec="seconds")
        return as_html(table, f"run of {self.step!r}, at {ended}")


@public
class Failure(BaseModel):
    """Why a run did not finish."""

    error: str
    traceback: str | None = None
    exit_code: int | None = None
    tags: list[str] = []
    """The tags that the run was to set."""


@public
class FailedRun(Run):
    """A run that did not finish. A search for Runs does not find it.

    It has no Outputs, except for a model that another tool had registered or used from it.
    """

    model_config = ConfigDict(title=FAILED_RUN)

    failure: Failure


def run_table(
    params: Mapping[str, Any],
    metrics: Mapping[str, Any],
    inputs: Mapping[str, Ref],
    input_tags: Mapping[str, str],
    outputs: Mapping[str, str],
) -> TextTable:
    used = {
        name: f"{input_tags.get(name, '')} {short(ref.hash_str)}" for name, ref in inputs.items()
    }
    parts = {"input": used, "parameter": params, "metric": metrics, "output": outputs}
    return (), [
        (kind, name, spell(value)[:200]) for kind in parts for name, value in parts[kind].items()
    ]


@public
class Reference(Registerable):
    """The location of data that is not copied into the store, and its fingerprint when used."""

    model_config = ConfigDict(title=REFERENCE)

    location: str
    kind: str
    fingerprint: str | None
    """The data's hash. None if the data was unreadable or may be secret, or if `read` is set."""
    files: int | None = None
    size: int | None = None
    read: str | None = None
    """For a folder of which a watched command read many files, a hash of their names and bytes."""

    @property
    def exclude_fields(self) -> Collection[str]:
        return {"read"} if self.read is None else set()


@public
class Shards(Registerable):
    """A value that was saved in parts: one for each rank, in the order of the ranks."""

    model_config = ConfigDict(title=SHARDS)

    shards: list[Ref]


@public
class Output(Registerable):
    """An artifact together with the run that made it. A registry opens it as its value."""

    model_config = ConfigDict(title=OUTPUT)

    value: Ref
    run: Ref
    name: str
