"""The record of a run that is still open (its draft), and the function that stores it."""

import platform
from collections.abc import Container
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.runs import TRACE_GAP
from cas_manifest.models.encoding import encode_fields, encode_value
from cas_manifest.provenance.manifests import (
    Code,
    Dependencies,
    Environment,
    FailedRun,
    Failure,
    Invocation,
    Observed,
    Output,
    Rank,
    Recipe,
    Reference,
    Run,
    Shards,
    StoreReads,
    Times,
)
from cas_manifest.provenance.source.packages import Package
from cas_manifest.ref import BlobRef, Ref
from cas_manifest.store.hints import Hint
from cas_manifest.support.hashfs_types import HashFS


@dataclass
class DraftInput:
    """One input of a run, and how the step asked for it."""

    ref: Ref
    tag: str | None = None
    part: str | None = None
    """The path inside the artifact, if the step asked for only that."""
    path: str | None = None
    """The local path from which the input was stored, if it was given as a path."""
    reference: Reference | None = None
    is_path_argument: bool = False
    """True for a `Path` argument. An input of the same name that the step declares replaces it."""
    resumed_run: Ref | None = None
    """If this input is a checkpoint of the same step, the Run that made the checkpoint."""


@dataclass
class RunDraft:
    """What is known of a run so far. Fields without a comment are those of `Run`."""

    step: str
    started: datetime = field(default_factory=partial(datetime.now, UTC))
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, DraftInput] = field(default_factory=dict)
    values: dict[str, Ref] = field(default_factory=dict)
    """The stored value of each output."""
    tags: dict[str, str | None] = field(default_factory=dict)
    """The output that each tag will point at, or None for the Run itself."""
    planned_tags: list[str] = field(default_factory=list)
    """Tags for outputs that are still to come. `casm runs` finds an unfinished run by them."""
    expected_tags: dict[str, str] = field(default_factory=dict)
    """For some tags, the id that the tag must still have, or else the run does not move it."""
    packages: set[Package] = field(default_factory=set)
    code: Code | None = None
    source: Ref | None = None
    source_gaps: dict[str, str] | None = None
    invocation: Invocation | None = None
    written_inputs: list[str] = field(default_factory=list)
    store_reads: StoreReads | None = None
    checkpoint: bool = False
    recipe: Recipe | None = None
    cache: Dependencies | None = None
    reused: str | None = None
    redoes: str | None = None
    observed: Observed | None = None
    not_observed: str | None = None
    local_inputs: dict[str, str] = field(default_factory=dict)
    param_files: dict[str, str] = field(default_factory=dict)
    curves: BlobRef | None = None
    metrics_file: BlobRef | None = None
    ranks: list[Rank] | None = None
    shards: dict[str, list[Ref]] = field(default_factory=dict)
    """For each output saved with `shard=True`, its parts: this rank's, or all after a merge."""
    console: BlobRef | None = None
    failure: Failure | None = None

    def failed(self, failure: Failure) -> "RunDraft":
        """Return a copy that records `failure`, and has no outputs, tags or cache entry."""
        failure = failure.model_copy(update={"tags": sorted({*self.tags, *self.planned_tags})})
        if recipe := self.recipe:  # A location that was refused may hold credentials.
            known = {name: at for name, at in recipe.references.items() if name in self.inputs}
            recipe = recipe.model_copy(update={"references": known})
        draft = replace(self, failure=failure, recipe=recipe)
        return replace(draft, values={}, shards={}, tags={}, cache=None, reused=None)

    def add_input(self, name: str, new: DraftInput) -> None:
        if name in self.inputs and self.inputs[name].is_path_argument:
            del self.inputs[name]
        known = self.inputs.setdefault(name, new)
        self._require_same("input", name, known.ref, new.ref)
        known.tag, known.part = known.tag or new.tag, known.part or new.part
        known.path, known.reference = known.path or new.path, known.reference or new.reference
        known.resumed_run = known.resumed_run or new.resumed_run

    def add_value(self, name: str, ref: Ref) -> None:
        self._require_same("output", name, self.values.setdefault(name, ref), ref)

    def _require_same(self, role: str, name: str, known: Ref, new: Ref) -> None:
        if known.hash_str != new.hash_str:
            raise self.error(f"already has another {role} named {name!r}. Give each its own name.")

    def error(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"The run of {self.step!r} {problem}")

    @property
    def input_refs(self) -> dict[str, Ref]:
        return {name: used.ref for name, used in self.inputs.items()}

    @property
    def input_tags(self) -> dict[str, str]:
        return {name: used.tag for name, used in self.inputs.items() if used.tag}

    def tags_of(self, output: str) -> list[str]:
        return [tag for tag, name in self.tags.items() if name == output]


class Result(NamedTuple):
    """A stored Run with its outputs, as `store_run` wrote them or as the step cache found them."""

    id: str
    run: Run
    values: dict[str, Ref]
    outputs: dict[str, Ref]
    hint: Hint
    """The entry by which the step cache finds this result again."""
    cached: bool = False
    """Whether the step was skipped."""

    def target(self, output: str | None) -> Ref:
        """Return the Ref of the Output named `output`, or of the Run itself if that is None."""
        return Ref(self.id) if output is None else self.outputs[output]


def free_name(name: str, taken: Container[str]) -> str:
    names = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(name for name in names if name not in taken)


def run_from(draft: RunDraft, finished: datetime) -> Run:
    inputs = draft.inputs.items()
    resumed = {name: used.resumed_run for name, used in inputs if used.resumed_run}
    packages = sorted(draft.packages, key=lambda package: (package.name, package.version))
    commits = {package.name: package.commit for package in packages if package.commit}
    observed, gaps = draft.observed, draft.source_gaps
    has_found = observed and (observed.inputs or observed.output)
    has_read = draft.store_reads and draft.store_reads.inputs
    is_later = draft.local_inputs or draft.param_files or has_found or has_read
    if observed and gaps is not None:
        gaps = gaps | {TRACE_GAP: "only a later release than 1.1.0 can compare it"}
    run = Run(
        step=draft.step,
        params=draft.params,
        metrics=draft.metrics,
        # A checkpoint refers to the Run that it resumed from, and not to that Run's checkpoint, so
        # that gc can delete the older checkpoint's data.
        inputs=draft.input_refs | (resumed if draft.checkpoint else {}),
        code=draft.code,
        environment=Environment(
            python=platform.python_version(),
            host=platform.node(),
            packages={package.name: package.version for package in packages},
        ),
        times=Times(started=draft.started, finished=finished),
        source=draft.source,
        source_gaps=gaps,
        package_commits=commits or None,
        invocation=draft.invocation,
        input_tags=draft.input_tags,
        input_parts={name: used.part for name, used in inputs if used.part} or None,
        input_paths={name: used.path for name, used in inputs if used.path} or None,
        written_inputs=draft.written_inputs or None,
        store_reads=draft.store_reads,
        output_tags={name: draft.tags_of(name) for name in draft.values},
        resumed_from=list(resumed) or None,
        checkpoint=draft.checkpoint or None,
        recipe=None if is_later else draft.recipe,
        cache=draft.cache,
        reused=draft.reused,
        redoes=draft.redoes,
        observed=observed,
        not_observed=draft.not_observed,
        local_inputs=draft.local_inputs or None,
        param_files=list(draft.param_files.items()) or None,
        later_recipe=draft.recipe if is_later else None,
        curves=draft.curves,
        metrics_file=draft.metrics_file,
        console=draft.console,
        ranks=draft.ranks,
    )
    return FailedRun(**dict(run), failure=draft.failure) if draft.failure else run


def store_run(fs: HashFS, draft: RunDraft) -> Result:
    """Store a draft as a Run, and an Output for each value. Call it inside a transaction."""
    run = run_from(draft, datetime.now(UTC))
    ref = Ref(run.self_dump(fs))
    values = draft.values | {
        name: Ref(Shards(shards=parts).self_dump(fs)) for name, parts in draft.shards.items()
    }
    outputs = {
        name: Ref(Output(value=value, run=ref, name=name).self_dump(fs))
        for name, value in values.items()
    }
    fields = encode_fields(run, run.exclude_fields)
    hint = {"run": ref.hash_str, "values": encode_value(values), "fields": fields}
    return Result(ref.hash_str, run, values, outputs, hint, cached=bool(draft.reused))
