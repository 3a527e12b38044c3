"""Recording another program as a step, or reusing the result of an earlier run."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from cas_manifest.errors import AccessDeniedError, ErasedError, SourceError
from cas_manifest.files.intake.scan import scan_tree
from cas_manifest.format.layout import short
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.caching.commands import check_variables
from cas_manifest.provenance.caching.results import has_the_inputs, noted, reuse
from cas_manifest.provenance.context import Program
from cas_manifest.provenance.draft import Result
from cas_manifest.provenance.lifecycle import set_tags
from cas_manifest.provenance.observing.observation import Observation
from cas_manifest.provenance.observing.watching import why_not_watchable
from cas_manifest.provenance.programs.attempts import Attempt
from cas_manifest.provenance.programs.command import NO_WATCH, Command, checked
from cas_manifest.provenance.programs.executing import Stage, make_outputs, scratch_folder
from cas_manifest.provenance.programs.linking import Links
from cas_manifest.provenance.programs.metrics_files import decoded
from cas_manifest.provenance.programs.observed import add_activity
from cas_manifest.provenance.programs.param_files import read_param_file, with_files
from cas_manifest.provenance.programs.skipping import CommandCache
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.recording import open_run
from cas_manifest.provenance.saving import resolve_input
from cas_manifest.provenance.source.capture import read_file, root_of
from cas_manifest.provenance.watched.activity import Activity
from cas_manifest.queries.dependencies import IncomparableError
from cas_manifest.ref import Ref
from cas_manifest.serializers import put_path
from cas_manifest.store.store import Store
from cas_manifest.store.writable import check_taggable, is_writable, writing_if_allowed
from cas_manifest.support.progress import SILENT
from cas_manifest.support.waiting import log


def record_command(
    store: Store,
    command: Command,
    result: Result | None = None,
    *,
    stdout: int | None = None,
    stage: Stage = nullcontext,
) -> Result:
    """Run the command unless it is cached, record the run, and flush the store to disk.

    If an earlier `result` is given, the new Run reuses its outputs. The command is then not run,
    and no local file is written.
    """
    command = checked(store, command)
    artifacts = {**command.used, **command.inputs}
    inputs = {name: resolve_input(store, artifact) for name, artifact in artifacts.items()}
    command = replace(command, inputs={name: inputs[name] for name in command.inputs})
    job = _Job(store, command, inputs, stage, stdout)
    if result is None:
        job.prepare()
    with writing_if_allowed(store):
        if result:
            return job.record(result)
        if hit := job.skip():
            return hit
    return job.record(None)


class _Job:
    """One call of `casm run`."""

    def __init__(
        self,
        store: Store,
        command: Command,
        inputs: dict[str, Ref],
        stage: Stage,
        stdout: int | None,
    ) -> None:
        self._store = store
        self._command = command
        self._inputs = inputs
        self._stage = stage
        self._stdout = stdout
        self._root = root_of(None)
        self._links = Links(store, command, self._root)
        self._param_files = [read_param_file(store, path) for path in command.param_files]
        self._secret_files = [file.path for file in self._param_files if file.has_a_secret]
        self._is_watched = False
        self._not_observed: str | None = None
        self._cache: CommandCache | None = None
        """The cache to save a new result in. If it is None, `_obstacle` may say why."""
        self._obstacle = ""
        self._usable: list[CommandCache] = []

    def prepare(self) -> None:
        """Find out whether the command will be watched, and whether it can be cached."""
        command = self._command
        if command.wants_watching or command.cache:
            self._not_observed = why_not_watchable() if command.wants_watching else NO_WATCH
            self._is_watched = not self._not_observed
        # A result that was recorded with watching can be checked without it, so look for one even
        # on a machine that cannot watch.
        modes = [True] * command.wants_watching + [False] * (not self._is_watched)
        for is_watched in modes if command.cache else ():
            try:
                self._cache = CommandCache(
                    self._store, command, self._inputs, self._root, self._stage, is_watched
                )
                self._usable.append(self._cache)
            except IncomparableError as error:
                self._cache, self._obstacle = None, str(error)

    def skip(self) -> Result | None:
        """Restore and return a cached result. If there is none, log why and return None."""
        name = self._command.name
        for cache in self._usable:
            if result := cache.restore():
                self._cache = cache
                if not result.run.observed:
                    log.warning("%s is declared, not observed: %s.", name, self._not_observed)
                standing = cache.standing(result.run.observed, result.values)
                return self._finish_hit(standing or result)
        if self._not_observed:
            log.warning("%s is declared, not observed: %s.", name, self._not_observed)
        if self._cache:
            log.warning("Running %s: %s.", name, self._cache.lookup.reason)
        elif self._obstacle:
            log.warning("%s runs every time: %s.", name, self._obstacle)
        return None

    def _finish_hit(self, result: Result) -> Result:
        """Set the tags after a cache hit, and return the result that they point at.

        If the inputs now come from other tags or runs, record a new Run, so that lineage is right.
        """
        store, command = self._store, self._command
        is_outdated = not has_the_inputs(result.run, self._inputs) or self._links.newer(result)
        if command.redoes or (is_outdated and is_writable(store)):
            return self.record(result)
        tags = self._tags(result.values)
        try:
            with store.transaction(sync=True):
                set_tags(store, tags, command.expected, result)
                self._links.announce(result)
        # A read-only store is fine if the tags are already right.
        except AccessDeniedError as error:
            for tag, output in tags.items():
                if Tags(store).get(tag) != result.target(output):
                    raise AccessDeniedError(
                        f"Cannot set the tag {tag}, though the outputs were written. {error}"
                    ) from error
        return result

    def _tags(self, values: dict[str, Ref]) -> dict[str, str | None]:
        tags = dict(self._command.tags)
        for tag in [tag for tag, output in tags.items() if output and output not in values]:
            log.warning("There is no output %s, so %s names the run.", tags[tag], tag)
            tags[tag] = None
        return tags

    def record(self, result: Result | None) -> Result:
        store, command = self._store, self._command
        if command.tags:
            check_taggable(store)
        is_watched = bool(result.run.observed) if result else self._is_watched
        program = Program(command.words, [*command.not_source, *self._secret_files], is_watched)
        params = with_files(command.recorded_params, self._param_files)
        with (
            ExitStack() as recording,
            scratch_folder("casm-run-") as scratch,
            open_run(store, command.name, params, program, source=command.source) as run,
        ):
            recording.callback(_tell_of_failure, run)
            run.draft.planned_tags += command.tags
            recipe = command.recipe(run.context.secrets)
            if result and (earlier := result.run.recipe or result.run.later_recipe):
                recipe.folders = earlier.folders  # Keep the folders from when it really ran.
            run.draft.recipe, run.draft.redoes = recipe, command.redoes
            run.draft.expected_tags.update(command.expected)
            for name, ref in self._inputs.items():
                run.use(name, ref)
            for name, location in command.references.items():
                with self._stage() as progress:
                    run.reference(name, location, progress=progress)
            self._links.add_local_inputs(run)
            self._add_param_files(run)
            self._reuse(run, result) if result else self._execute(run, scratch)
            standing = None
            if self._cache and not result:
                standing = self._cache.standing(run.draft.observed, run.draft.values)
            for tag, output in ({} if standing else self._tags(run.draft.values)).items():
                run.tag(tag, output)
            # `recording` closes after `open_run` has written the Run, so the sync covers that too.
            recording.enter_context(store.transaction(sync=True))
        if self._cache and run.draft.cache:
            self._cache.lookup.remember(run, result)
        if standing:
            log.warning("%s left its earlier result in place.", command.name)
            return self._finish_hit(standing)._replace(cached=False)
        with store.transaction():
            self._links.announce(run.result)
        return noted(store, run.result)

    def _add_param_files(self, run: Recorder) -> None:
        run.draft.param_files = {file.path: file.state for file in self._param_files}
        source = run.context.source
        paths = {os.path.abspath(file.path) for file in self._param_files if not file.has_a_secret}
        inside = sorted(path for path in paths if Path(path).is_relative_to(source.root))
        if self._command.source and inside:
            ignored = source.ignored(inside)
            source.add(
                {path: source.name_of(path) for path in inside if path not in ignored}, read_file
            )

    def _reuse(self, run: Recorder, result: Result) -> None:
        draft, earlier = run.draft, result.run
        for name, ref in self._links.newer(result).items():
            if name not in draft.inputs:
                run.use(name, ref)
        reuse(run, result)
        draft.observed, draft.not_observed = earlier.observed, earlier.not_observed
        if earlier.observed:
            draft.source, draft.source_gaps = earlier.source, earlier.source_gaps
            run.protect({ref.hash_str for ref in (earlier.observed.trace, earlier.source) if ref})
            for name in set(earlier.resumed_from or ()).intersection(earlier.observed.inputs):
                draft.inputs[name].resumed_run = Ref(result.id)

    def _execute(self, run: Recorder, scratch: str) -> None:
        store, command, stage = self._store, self._command, self._stage

        def activity_of(seen: Observation) -> Activity:
            stores = run.journal.folders()
            return Activity(
                store, seen, self._root, scratch, command.products, stores, run.context.secrets
            )

        run.draft.not_observed = self._not_observed
        attempt = Attempt(run, command)
        with attempt.keeping(activity_of, self._secret_files):
            done = make_outputs(
                store,
                command,
                scratch,
                self._stdout,
                stage,
                is_watched=self._is_watched,
                attempt=attempt,
            )
        done.metrics.add_to(run)
        for name, path in command.outputs.items():
            with stage() as progress, store.transaction():
                run.save(name, put_path(store, path, progress))
        account = None
        if done.seen:
            activity, secret = activity_of(done.seen), self._secret_files
            with stage() as progress:
                account = add_activity(run, activity, command, done.inputs, secret, progress)
        if not self._cache:
            return
        try:
            if done.has_leftovers:  # A cache hit would overwrite newer versions of them.
                raise IncomparableError("an output holds files that it did not write")
            if any(_has_ignored_files(store, path) for path in command.outputs.values()):
                raise IncomparableError("a hit would lack the files that were left out")
            if account and account.obstacle:
                raise IncomparableError(account.obstacle)
            check_variables(account.texts if account else (), command.variables)
            cache = self._cache.record(run.draft.observed)
            if done.metrics.data:
                if run.context.secrets.find_in_source(decoded(done.metrics.data)):
                    raise IncomparableError("its metrics file holds what looks like a secret")
                run.draft.metrics_file = run.keep_bytes(done.metrics.data)
            run.draft.cache = cache
        except (IncomparableError, SourceError, ErasedError) as error:
            log.warning("%s will run again next time: %s.", command.name, error)


def _tell_of_failure(run: Recorder) -> None:
    if run.failed_as:
        log.warning("Recorded the failed run %s.", short(run.failed_as.hash_str))


def _has_ignored_files(store: Store, output: str) -> bool:
    if not Path(output).is_dir():
        return False
    return bool(scan_tree(output, store.root, SILENT, follow_symlinks=False).ignored)
