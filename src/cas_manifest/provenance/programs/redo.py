"""Bringing an artifact up to date by running the commands that it came from."""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.files.intake.fingerprints import fingerprint
from cas_manifest.format.manifest import ref_target
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import CELLS, OUTPUT_VALUE, Shape
from cas_manifest.graph.closure import dependencies_first
from cas_manifest.graph.git_names import id_in_git
from cas_manifest.graph.names import Resolved, resolve
from cas_manifest.provenance.caching.results import claim
from cas_manifest.provenance.draft import Result
from cas_manifest.provenance.manifests import Run
from cas_manifest.provenance.programs.clearing import cleared
from cas_manifest.provenance.programs.command import Command, command_of
from cas_manifest.provenance.programs.executing import Stage
from cas_manifest.provenance.programs.recording import record_command
from cas_manifest.provenance.source.scripts import named_in
from cas_manifest.provenance.source.selection import warn_of_secret_source
from cas_manifest.provenance.watched.outputs import leaves_of, supply
from cas_manifest.queries.checkout import Checkout
from cas_manifest.queries.dependencies import (
    Dependency,
    Finding,
    Kind,
    read_labels,
    variable_fingerprints,
)
from cas_manifest.queries.status import History
from cas_manifest.queries.traces import Places
from cas_manifest.ref import Ref, ref_of_tag
from cas_manifest.store.hints import add_hint, read_hints
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import is_below

_SECONDS_THAT_FILE_TIMES_LAG = 0.02


class Step(NamedTuple):
    """One recorded step, and what `redo` did or plans to do with it."""

    step: str
    run: str
    command: str
    """The command, quoted for a shell. It is empty if it is not known."""
    folder: str
    writes: list[str]
    state: str
    detail: str = ""
    tags: tuple[str, ...] = ()
    """The tags that will be moved to its new outputs."""


def describe(history: History, run_id: str) -> tuple[Step, Command | None]:
    """Return a Run's `Step` and its command.

    If the Run cannot be run again automatically, the command is None and the state is `manual`.
    """
    run = history.run(run_id)
    step = Step(run.step, run_id, "", run.folder, [], "planned")
    if run.is_edit:
        return step._replace(state="manual", detail="it was a change by hand"), None
    if tool := run.imported_from:
        text = run.params.get("command")
        step = step._replace(command=text if isinstance(text, str) else "")
        return step._replace(state="manual", detail=f"it was imported from {tool}"), None
    try:
        command = command_of(Run.model_validate(run.fields))
    except ValueError as error:
        words = run.command
        if run.script == CELLS:
            words = ["ipython", CELLS]
        elif run.module:
            words = ["python", "-m", run.module, *(run.arguments or ())]
        elif run.script:
            path = os.path.relpath(Path(run.project, run.script), Path(run.project, run.folder))
            words = ["python", path, *(run.arguments or ())]
        reason = str(error) if isinstance(error, InvalidInputError) else "its record is malformed"
        text = shlex.join(map(str, words))
        return step._replace(command=text, state="manual", detail=reason), None
    text = shlex.join(command.filled_in({}))
    writes = [*command.products, *map(str, (*run.written_files, *run.unstored_files))]
    return step._replace(command=text, writes=writes), command


def final_run(history: History, root: Resolved) -> str:
    if not (run_id := history.run_of(root.id)):
        raise InvalidInputError(f"{root.tag or root.id} was made by no recorded step.")
    if history.shape(run_id).is_failed_run:
        # Only an imported model can be the Output of a failed run.
        what = (
            "is a failed run, which made nothing" if run_id == root.id else "came from a failed run"
        )
        raise InvalidInputError(f"{root.tag or root.id} {what}.")
    return run_id


class Update:
    """Updates one artifact: reruns its outdated steps on the current values of their inputs."""

    def __init__(self, store: Store, root: Resolved, stage: Stage) -> None:
        self._store = store
        self._stage = stage
        self._root = root
        self._history = History(store)
        self._tags = {root.tag: root.id} if root.tag else {}
        """The tags that the steps read or set, with their ids when the plan was made."""
        self._in_use = [root.id]
        """The ids that tags or later steps use. A Run lists no outputs, so they are found here."""
        self._remade: dict[str, str] = {}
        """The new id of each Output or Run that has been replaced."""

    @property
    def result(self) -> str:
        return self._remade.get(self._root.id, self._root.id)

    def plan(self) -> list[Step]:
        """Return, in running order, the outdated steps and the steps that depend on them."""
        history = self._history
        order = list(dependencies_first([final_run(history, self._root)], self._runs_before))
        for run in map(history.run, order):
            inputs = list(history.inputs(run))
            self._in_use += (used.now for used in inputs if used.now)
            for tag in filter(None, (*run.given_tags, *(used.tag for used in inputs))):
                # A `git:REV:PATH` name is not a tag. Only `casm add` and a commit move it.
                if (target := history.tag(tag)) and not id_in_git(tag):
                    self._tags.setdefault(tag, target)
        self._in_use[:0] = self._tags.values()
        steps: dict[str, Step] = {}
        for run_id in order:
            warn_of_secret_source(history.run(run_id))
            cause = _first_certain(history.findings(run_id))
            after = [steps[other].step for other in self._runs_before(run_id) if other in steps]
            if cause or after:
                reason = cause or f"if {after[0]} makes something else"
                steps[run_id] = self._planned(run_id, reason)
        return list(steps.values())

    def _runs_before(self, run_id: str) -> list[str]:
        inputs = self._history.inputs(self._history.run(run_id))
        return list(filter(None, (self._history.run_of(used.now) for used in inputs if used.now)))

    def _planned(self, run_id: str, cause: str) -> Step:
        run, checkout = self._history.run(run_id), self._history.checkout
        step, command = describe(self._history, run_id)
        if command is None:
            return step._replace(detail=f"{cause}; {step.detail}")
        folder = checkout.workspace(run).folder
        if not (checkout.has_source(run) and os.path.isdir(folder)):
            raise InvalidInputError(
                f"{step.step} cannot run in {folder}, which is not there or lacks its source. "
                f"Run this inside its project, which was at {run.project}."
            )
        then, _ = read_labels(run.known_dependencies, {})
        now = variable_fingerprints(command.variables)
        notes = [f"{name} is not as it was" for name in now if then.get(name) != now[name]]
        tags = tuple(self._tags_of(run_id))
        return step._replace(detail="; ".join([cause, *notes]), folder=folder, tags=tags)

    def _tags_of(self, run_id: str) -> dict[str, str]:
        return {tag: at for tag, at in self._tags.items() if self._history.run_of(at) == run_id}

    def _outputs_of(self, run_id: str) -> dict[str, Shape]:
        made = (at for at in self._in_use if self._history.run_of(at) == run_id)
        return {at: self._history.shape(at) for at in made}

    def _values_of(self, run_id: str) -> dict[str, Any]:
        shapes = self._outputs_of(run_id).values()
        return {shape.name: shape.value.get(OUTPUT_VALUE) for shape in shapes if shape.is_output}

    def carry_out(self, plan: list[Step], stdout: int | None) -> Iterator[Step]:
        """Run the plan, and yield each step as it ends. Stop at one that the user has to run."""
        for step in plan:
            # An earlier attempt may have remade this step, and failed before any tag moved.
            earlier = self._earlier_attempt(step.run)
            inputs = self._new_inputs(step.run)
            self._supply_inputs(step.run, inputs)
            cause = self._cause(earlier.id if earlier else step.run, inputs)
            command = describe(self._history, step.run)[1]
            if command is None and cause:
                yield step
                return
            if command is None:
                yield step._replace(state="skipped", detail="its inputs are equal")
                continue
            command = self._with_inputs(command, step.run, inputs)
            same = None if cause else earlier or self._own_result(step.run)
            fresh_folders = self._fresh_folders(command, step.run, earlier)
            with chdir(step.folder), nullcontext() if same else fresh_folders:
                done = record_command(self._store, command, same, stdout=stdout, stage=self._stage)
            with self._store.transaction():
                add_hint(self._store, f"redone again {step.run}", done.hint, [])
            for old, shape in self._outputs_of(step.run).items():
                self._remade[old] = done.target(_name_in(done, shape)).hash_str
            state, detail = "skipped" if done.cached else "ran", cause or "its inputs are equal"
            yield step._replace(run=done.id, state=state, detail=detail)

    def has_failed(self, steps: list[Step]) -> bool:
        """Whether the update stopped at a step that the user has to run by hand."""
        return any(step.state == "manual" for step in steps)

    def _earlier_attempt(self, run_id: str) -> Result | None:
        hints = read_hints(self._store, f"redone again {run_id}")
        return claim(self._store, hints[0], lambda new: new.redoes == run_id) if hints else None

    def _own_result(self, run_id: str) -> Result | None:
        hint = {"run": run_id, "values": self._values_of(run_id)}
        return claim(self._store, hint, lambda _: True)

    def _new_inputs(self, run_id: str) -> dict[str, Ref]:
        return {
            name: ref_of_tag(tag, self._remade.get(now or then, now or then), path)
            for name, then, now, tag, path in self._history.inputs(self._history.run(run_id))
        }

    def _supply_inputs(self, run_id: str, inputs: dict[str, Ref]) -> None:
        """Restore the missing input files of a watched step, if earlier steps made them."""
        history, run = self._history, self._history.run(run_id)
        places = Places(history.checkout.workspace(run).root)
        for name, path in input_places(run, places).items():
            if name in inputs and history.run_of(made := inputs[name].hash_str):
                leaves = leaves_of(self._store, made, path, run.part_of_input(name))
                supply(self._store, {} if os.path.lexists(path) else leaves, places)

    def _cause(self, run_id: str, inputs: dict[str, Ref]) -> str | None:
        history, run = self._history, self._history.run(run_id)
        # Look at the files afresh, since the earlier steps may have changed them.
        checkout = Checkout(history)
        findings = list(checkout.findings(run))
        for name, then, _, _, path in history.inputs(run):
            findings += checkout.input_findings(run, name, then)
            if name in inputs and not history.same_value(then, inputs[name].hash_str, path):
                return Dependency(Kind.INPUT, name).change
        return _first_certain(findings)

    def _with_inputs(self, command: Command, run_id: str, inputs: dict[str, Ref]) -> Command:
        history, run, tags = self._history, self._history.run(run_id), self._tags_of(run_id)
        return replace(
            command.moved(run.project, history.checkout.workspace(run).root),
            inputs={name: inputs.get(name, ref) for name, ref in command.inputs.items()},
            used={name: inputs.get(name, ref) for name, ref in command.used.items()},
            tags={
                tag: None if at == run_id else history.shape(at).name for tag, at in tags.items()
            },
            expected=tags,
            redoes=run_id,
        )

    @contextmanager
    def _fresh_folders(
        self, command: Command, run_id: str, earlier: Result | None
    ) -> Iterator[None]:
        """Clear the command's output folders, so that the `with` block can run it again.

        A folder that existed before the recorded run is emptied. Others are usually removed.
        """
        run = earlier.run if earlier else Run.model_validate(self._history.run(run_id).fields)
        length = self._history.length
        values = {name: ref_target(ref, length) for name, ref in self._values_of(run_id).items()}
        values |= {name: ref.hash_str for name, ref in earlier.values.items()} if earlier else {}
        existed = recipe.folders if (recipe := run.recipe or run.later_recipe) else []
        scripts = list(named_in(command.arguments))
        data = [*command.references.values(), *command.local_inputs.values()]
        needed = [*scripts, *data, self._store.root]
        folders = {name: path for name, path in command.outputs.items() if os.path.isdir(path)}
        # An edited script may have come to rely on the folder being there.
        is_edited = bool(folders) and not all(self._is_recorded(path, run_id) for path in scripts)
        with ExitStack() as clearing:
            for name in sorted(folders, key=lambda name: len(os.path.realpath(folders[name]))):
                since = self._start_of_work(run) if name in existed else 0
                path = folders[name]
                clearing.enter_context(cleared(self._store, path, needed, values.get(name), since))
                with suppress(OSError):  # A link, or a folder with needed files, stays.
                    if name in existed or is_edited:
                        os.makedirs(path, exist_ok=True)  # It may have been in another output.
                    else:
                        os.rmdir(path)
            yield

    def _start_of_work(self, run: Run) -> float:
        """Return when the command began. For a skipped step, use the Run that it reused."""
        if run.reused and (shape := self._history.shape(run.reused)).is_run:
            run = Run.model_validate(shape.value)
        return run.times.started.timestamp() - _SECONDS_THAT_FILE_TIMES_LAG

    def _is_recorded(self, script: str, run_id: str) -> bool:
        run = self._history.run(run_id)
        name = os.path.relpath(script, self._history.checkout.workspace(run).root)
        source = run.source(self._history.length)
        with suppress(CasError):
            recorded = resolve(self._store, f"{source}:{name}").id if source else None
            return recorded == fingerprint(self._store, script).fingerprint
        return False


def input_places(run: StoredRun, places: Places) -> dict[str, str]:
    """Return {input name: path} for the inputs that a command read from its project folder."""
    paths = {name: places.path_of(str(path)) for name, path in run.found_inputs.items()}
    for name, path in run.local_inputs.items():
        inside = os.path.relpath(os.path.join(run.project, run.folder, str(path)), run.project)
        paths[name] = f"{places.root}/{inside}"
    paths = {name: os.path.normpath(path) for name, path in paths.items()}
    return {name: path for name, path in paths.items() if is_below(path, [places.root])}


def _name_in(result: Result, shape: Shape) -> str | None:
    """Return the name of the output in `result` that is the new version of an old artifact.

    `shape` describes the old artifact. None means that the new Run itself replaces it.
    """
    return shape.name if shape.is_output and shape.name in result.outputs else None


def _first_certain(findings: Iterable[Finding]) -> str | None:
    return next((finding.text for finding in findings if finding.certain), None)
