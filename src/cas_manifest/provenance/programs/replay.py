"""Running recorded commands again from the store alone, to see if their outputs are the same."""

import os
import shlex
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path

from cas_manifest.errors import CasError, InvalidInputError, UnknownNameError
from cas_manifest.files.intake.fingerprints import is_in_bucket
from cas_manifest.files.intake.storing import store_paths
from cas_manifest.format.layout import short
from cas_manifest.format.manifest import ref_target
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import OUTPUT_VALUE, Shape, shape_of
from cas_manifest.graph.closure import dependencies_first
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.names import Resolved
from cas_manifest.graph.reader import read_node
from cas_manifest.provenance.failures import CommandFailedError
from cas_manifest.provenance.manifests import Run
from cas_manifest.provenance.programs.command import Command
from cas_manifest.provenance.programs.executing import (
    make_outputs,
    scratch_folder,
)
from cas_manifest.provenance.programs.rebuilding import rebuild
from cas_manifest.provenance.programs.redirection import Redirection
from cas_manifest.provenance.programs.redo import Step, describe, final_run
from cas_manifest.provenance.source.selection import warn_of_secret_source
from cas_manifest.provenance.watched.activity import Activity
from cas_manifest.queries.dependencies import Dependency, IncomparableError, Kind, read_reference
from cas_manifest.queries.differences import unequal_files
from cas_manifest.queries.path_states import differing
from cas_manifest.queries.status import History
from cas_manifest.serializers import get_path, put_path
from cas_manifest.store.opening import LocalStore
from cas_manifest.store.store import Store
from cas_manifest.support.text import some_of


class Replay:
    """Reruns the steps behind an artifact, and checks that each makes the same outputs.

    Each step gets its recorded inputs, so a difference shows only in the step that causes it.
    """

    def __init__(self, store: Store, root: Resolved) -> None:
        self._store = store
        self._root = root
        self._history = History(store)
        self._made: dict[str, dict[str, str | None]] = {}
        """The recorded outputs to compare, as {Run id: {output name: value id}}, in order."""

    def plan(self) -> list[Step]:
        history, steps = self._history, []
        final_run(history, self._root)
        for object_id in dependencies_first([self._root.id], self._before):
            if run_id := history.run_of(object_id):
                made = self._made.setdefault(run_id, {})
                if (shape := history.shape(object_id)).is_output:
                    made[shape.name] = ref_target(shape.field(OUTPUT_VALUE, dict), history.length)
        for run_id in self._made:
            warn_of_secret_source(history.run(run_id))
            step, command = describe(history, run_id)
            if command and (obstacle := self._obstacle(history.run(run_id), step, command)):
                step = step._replace(state="manual", detail=obstacle)
            steps.append(step)
        return steps

    def _before(self, object_id: str) -> list[str]:
        shape = self._history.shape(object_id)
        run_id = shape.run(self._history.length)
        return [run_id] if run_id else shape.as_run.manifest_inputs(self._history.length)

    def _obstacle(self, run: StoredRun, step: Step, command: Command) -> str | None:
        if not run.captured_source:
            return "its source was not recorded"
        if _leads_out(step.folder):
            return "it ran outside its project"
        for verb, paths in (("write to", run.unstored_files), ("remove", run.removed_files)):
            if outside := [path for path in map(str, paths) if path.startswith(("/", "~"))]:
                return f"it would {verb} {outside[0]}, outside the temporary folder"
        if run.fixed_paths:
            return f"it spells out where {run.fixed_paths[0]} lies, and would change your copy"
        moved = command.moved(run.project, ".")
        for path in moved.products:
            if _leads_out(os.path.join(step.folder, path)) and path in shlex.join(moved.words):
                return f"it would write to {path}, outside the temporary folder"
        return None

    def carry_out(self, plan: list[Step], stdout: int | None) -> Iterator[Step]:
        for step in plan:
            command = describe(self._history, step.run)[1]
            if command and step.state != "manual":
                with scratch_folder("casm-redo-") as scratch:
                    step = self._replay(step, command, Path(scratch), stdout)
            yield step

    def has_failed(self, steps: list[Step]) -> bool:
        """Whether a step failed or gave a different result, or no step could be run at all."""
        states = {step.state for step in steps}
        return states == {"manual"} or "different" in states or "failed" in states

    def _replay(self, step: Step, command: Command, scratch: Path, stdout: int | None) -> Step:
        run, checkout = self._history.run(step.run), self._history.checkout
        checkouts = [run.project]
        if checkout.has_source(run):
            checkouts.append(checkout.workspace(run).root)
        redirection = Redirection(Run.model_validate(run.fields), checkouts, scratch)
        try:
            differences = self._differences(step, command, stdout, redirection)
        except CasError as error:
            if isinstance(error, CommandFailedError) and error.was_stopped:
                raise
            state, detail = "failed", str(error)
        else:
            state = "different" if differences else "same"
            names = ", ".join(self._made[step.run]) or "no output to compare"
            detail = "; ".join(differences) or names
        if state != "same" and (lacking := redirection.lacking()):
            state = "failed"
            detail = f"it imports {some_of(lacking)}, which its recorded source lacks; {detail}"
        return step._replace(state=state, detail=detail)

    def _differences(
        self, step: Step, command: Command, stdout: int | None, redirection: "Redirection"
    ) -> list[str]:
        """Run the command in a temporary copy of its project, and say how its outputs differ."""
        run, scratch = self._history.run(step.run), redirection.scratch
        project = scratch / "project"
        if run.source(self._history.length):
            get_path(self._store, step.run, project, source=True)
        folder = _made_inside(project, project / step.folder)
        command = command.moved(run.project, str(project))
        notes = list(self._link_data(run, command, project, folder))
        notes += rebuild(self._history, run, str(project))
        notes += self._link_param_files(run, command, project, folder)
        notes += self._moved_reads(run)

        def confined(path: str) -> str:
            if not Path(os.path.realpath(folder / path)).is_relative_to(project.resolve()):
                path = str(scratch / "elsewhere" / path.replace("..", "_").lstrip("/"))
            _made_inside(scratch, (folder / path).parent)
            return path

        command = command.writing_to(confined)
        for name in run.output_folders:
            _made_inside(scratch, folder / command.outputs.get(name, "."))
        # Installed packages are no part of a source, and a command may name their folder.
        for python in Path(self._history.checkout.workspace(run).root).glob("*/bin/python*"):
            if not os.path.lexists(link := project / python.parents[1].name):
                link.symlink_to(python.parents[1])
        other, found = LocalStore(scratch / "store", algorithm=self._store.algorithm), []
        with chdir(folder):
            redirection.check(command.words)
            variables = redirection.prepare()
            is_watched = run.found_output in [key.partition(":")[0] for key in self._made[step.run]]
            seen = make_outputs(
                self._store,
                command,
                str(scratch),
                stdout,
                variables=variables,
                is_watched=is_watched,
            ).seen
            for key, then in self._made[step.run].items():
                # `casm add` names an Output that holds a part of another as NAME:PATH.
                name, is_part, part = (
                    (key, "", "") if key in command.outputs else key.partition(":")
                )
                now = put_path(other, command.outputs[name]).id if name in command.outputs else None
                if seen and name == run.found_output:
                    made = Activity(other, seen, str(project), other.root, command.products)
                    now = store_paths(other, made.places.root, made.files)
                if is_part:
                    now, then = _content(other, now, part), _content(self._store, then, "")
                if now != then:
                    found.append(f"{key}: {self._where(other, then, now)}")
        return found and found + notes

    def _link_data(
        self, run: StoredRun, command: Command, project: Path, folder: Path
    ) -> Iterator[str]:
        """Symlink the command's `--ref` data into `folder`, where the command will run again.

        Yield a message for each `--ref` whose data has changed since the recorded run.
        """
        checkout = self._history.checkout
        for name, text in command.references.items():
            reference = self._history.shape(str(ref_target(run.inputs[name], self._history.length)))
            location, then = read_reference(reference)
            location = checkout.moved(run, location)
            if location.fingerprint(checkout.workspace(run)) != then:
                yield f"{location.change} since"
            link = Path(os.path.normpath(folder / text))
            if not (is_in_bucket(text) or link == Path(location.name) or os.path.lexists(link)):
                _made_inside(project.parent, link.parent)
                link.symlink_to(location.name)

    def _link_param_files(
        self, run: StoredRun, command: Command, project: Path, folder: Path
    ) -> Iterator[str]:
        """Symlink from the user's project each `--params` file that was not recorded.

        Yield a message for each `--params` file that has changed since the run.
        """
        for (given, state), text in zip(run.param_files.items(), command.param_files, strict=True):
            link = Path(os.path.normpath(folder / text))
            if not os.path.lexists(link) and link.is_relative_to(project.parent):
                _made_inside(project.parent, link.parent)
                link.symlink_to(self._history.checkout.path_of(run, given))
            with suppress(IncomparableError):
                if differing(self._store, str(link.parent), {link.name: state}):
                    yield f"{given} has changed since"

    def _moved_reads(self, run: StoredRun) -> Iterator[str]:
        """Yield a message for each artifact that the command read by name and that has changed."""
        for read in run.store_reads:
            location = Dependency(Kind.LOCATION, str(read.get("location")))
            then = [str(read["fingerprint"])] if read.get("fingerprint") else []
            if location.compare(then, self._history.checkout.fingerprint):
                yield f"{location.change} since"

    def _where(self, other: Store, then: str | None, now: str | None) -> str:
        def shape(object_id: str) -> Shape:
            if other.exists(object_id):
                return shape_of(read_node(other, object_id).manifest)
            return self._history.shape(object_id)

        text = f"{short(now or 'nothing')} in place of {short(then or 'nothing')}"
        if then and now and shape(then).is_folder and shape(now).is_folder:
            text += f", in {some_of([file.path for file in unequal_files(then, now, shape)])}"
        return text


def _content(store: Store, artifact: str | None, path: str) -> str | None:
    """The id of the blob or folder at `path` in an artifact, or None if it has no such path."""
    folders = Folders(store)
    with suppress(UnknownNameError):
        return str(folders.at(folders.top(artifact), path).target) if artifact else None
    return None


def _leads_out(path: str) -> bool:
    return os.path.isabs(path) or os.path.normpath(path).split("/")[0] == ".."


def _made_inside(top: Path, folder: Path) -> Path:
    if not folder.resolve().is_relative_to(top.resolve()):
        raise InvalidInputError(f"{folder} lies outside the temporary folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
