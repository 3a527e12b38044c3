"""Deciding whether a command can be skipped, and if so writing what it would have written."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from cas_manifest.errors import CasError, IntegrityError, NotFoundError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.ignore_files import ignore_files_above
from cas_manifest.files.intake.fingerprints import fingerprint
from cas_manifest.files.scratch import temporary_folder
from cas_manifest.provenance.caching.commands import (
    check_variables,
    declared_code,
    surroundings,
    unlisted_variable,
)
from cas_manifest.provenance.caching.results import Lookup, input_fingerprints
from cas_manifest.provenance.draft import Result
from cas_manifest.provenance.manifests import Dependencies, Observed, Run
from cas_manifest.provenance.programs.command import Command
from cas_manifest.provenance.programs.executing import Stage, renamed_inputs
from cas_manifest.provenance.programs.linking import local_content
from cas_manifest.provenance.programs.param_files import read_param_file
from cas_manifest.provenance.store_reads import changed_read
from cas_manifest.provenance.watched.outputs import Restoration, leaves_of, unsaved
from cas_manifest.queries.dependencies import (
    Dependency,
    Found,
    IncomparableError,
    Kind,
    Known,
    digest,
    variable_fingerprints,
)
from cas_manifest.queries.traces import PROJECT, Comparison, Places
from cas_manifest.ref import Ref
from cas_manifest.serializers import get_path
from cas_manifest.store.store import Store


class CommandCache:
    """The step cache for one command. Raises `IncomparableError` if it cannot be cached."""

    def __init__(
        self,
        store: Store,
        command: Command,
        inputs: dict[str, Ref],
        root: str,
        stage: Stage,
        is_watched: bool,
    ) -> None:
        self._store = store
        self._command = command
        self._inputs = inputs
        self._root = root
        self._stage = stage
        self._is_watched = is_watched
        self._comparison: Comparison | None = None
        self.lookup = Lookup(store, command.name, command.outputs, self._known())

    def _known(self) -> Known:
        store, command = self._store, self._command
        words = command.arguments
        known = surroundings(self._root, words)
        check_variables(words, command.variables)
        files = [read_param_file(store, path) for path in command.param_files]
        secret = {file.path: file.text for file in files if file.has_a_secret}
        # Their text is not recorded, so check it now.
        check_variables(secret.values(), command.variables)
        if not self._is_watched:
            if not (self._inputs or command.references or command.local_inputs):
                raise IncomparableError("it is not watched, and has no --in, --use or --ref")
            not_source = [*command.not_source, *secret]
            known |= declared_code(store, self._root, words, not_source, command.variables)
        portable = command.moved(self._root, PROJECT)
        paths = [[*command.inputs], portable.outputs, portable.metrics, portable.local_inputs]
        # Earlier releases lack the last two options, so their cache keys never equal ours.
        options = [portable.references, command.source, command.ignore_network, self._is_watched]
        settings = json.dumps([command.words, *paths, *options], sort_keys=True)
        known[Dependency(Kind.OTHER, "the command")] = digest(settings)
        rules = (file for path in command.outputs.values() for file in ignore_files_above(path))
        texts = [Path(file).read_bytes() for file in rules if os.path.isfile(file)]
        known[Dependency(Kind.OTHER, "a .casmignore above an output")] = digest(*texts)
        for name, text in command.params.items():
            known[Dependency(Kind.PARAMETER, name)] = digest(text)
        for name, file in zip(portable.param_files, files, strict=True):
            known[Dependency(Kind.PARAMETER, f"file {name.removeprefix(f'{PROJECT}/')}")] = (
                file.state
            )
        known |= input_fingerprints(store, self._inputs)
        for name, new_name in renamed_inputs(store, command).items():
            known[Dependency(Kind.INPUT_FILE_NAME, name)] = digest(new_name)
        for name, location in command.references.items():
            with self._stage() as progress:
                found = fingerprint(store, location, progress)
            known[Dependency(Kind.INPUT, name)] = found.fingerprint
        for name, path in command.local_inputs.items():
            known[Dependency(Kind.INPUT, name)] = local_content(store, path)
        return known | variable_fingerprints(command.variables)

    def record(self, observed: Observed | None) -> Dependencies:
        """Return the dependencies to store with the new Run, so that a later call can be skipped.

        Raise if one of them changed while the command ran.
        """
        then, now = self.lookup.known, self._known()
        changes = [key for key in sorted({*then, *now}, key=str) if then.get(key) != now.get(key)]
        # This also caches the files' sizes and times, which makes the first cache hit quick.
        if observed and not changes:
            changes += Comparison(self._store, observed.trace, self._root).changes(to_skip=False)
        if changes:
            raise IncomparableError(f"{changes[0]} changed while it ran, and is no --out")
        return self.lookup.record({})

    def restore(self) -> Result | None:
        """Find a cached result and write its files. On a miss, `lookup.reason` says why."""
        if not (result := self.lookup.find(self._first_change)):
            return None
        store, command, places, restoration = self._store, self._command, Places(self._root), None
        metrics = f"{json.dumps(result.run.metrics)}\n".encode()
        try:
            metrics = Blobs(store).read(blob) if (blob := result.run.metrics_file) else metrics
        except (NotFoundError, IntegrityError):
            self.lookup.reason = f"its earlier {command.metrics} is no longer in the store"
            return None
        if (observed := result.run.observed) and self._comparison:
            leaves = {}
            if observed.output:
                leaves = leaves_of(store, result.values[observed.output].hash_str, places.root)
            restoration = Restoration(store, leaves, places)
            checked = set(map(places.path_of, self._comparison.trace.checked_outputs))
            checked.discard(os.path.realpath(command.metrics or "/"))
            if obstacle := min([*restoration.obstacles(), *unsaved(store, checked)], default=None):
                shown = places.shown(places.name_of(obstacle))
                self.lookup.reason = f"a hit would replace {shown}, which is in no store"
                return None
        for name, path in command.outputs.items():
            self._write_output(result.values[name], Path(path))
        if restoration:
            with self._stage() as progress:
                restoration.carry_out(progress)
        if command.metrics:
            Path(command.metrics).parent.mkdir(parents=True, exist_ok=True)
            Path(command.metrics).write_bytes(metrics)
        return result

    def standing(self, observed: Observed | None, values: Mapping[str, Ref]) -> Result | None:
        """If the command wrote nothing, return the earlier result that made its files, or None.

        This happens when a tool such as make finds nothing to do. Tags must keep pointing at the
        earlier result, since only its Run says how the files were made.
        """
        if not observed or observed.output or observed.unseen:
            return None
        store, places = self._store, Places(self._root)

        def is_current(run: Run) -> bool:
            if run.observed and run.observed.output and not changed_read(store, run):
                with suppress(CasError, OSError, IncomparableError):
                    comparison = Comparison(store, run.observed.trace, self._root)
                    return not any(comparison.changes(to_skip=False))
            return False

        for result in self.lookup.results(is_current):
            ids = {name: value.hash_str for name, value in result.values.items()}
            if all(ids.pop(name, None) == value.hash_str for name, value in values.items()):
                leaves = leaves_of(store, ids[self._command.files], places.root)
                if Restoration(store, leaves, places).is_needless:
                    return result
        return None

    def _first_change(self, run: Run, found: Found) -> Dependency | None:
        if not run.observed:
            return None
        try:
            self._comparison = comparison = Comparison(self._store, run.observed.trace, self._root)
            if change := next(comparison.changes(to_skip=True), None):
                return change
            name = unlisted_variable(_scripts_of(comparison), self._command.variables)
        except (CasError, OSError, IncomparableError):
            return Dependency(Kind.OTHER, "the machine, the folder or the store")
        return Dependency(Kind.VARIABLE, name) if name else None

    def _write_output(self, value: Ref, path: Path) -> None:
        store = self._store
        with self._stage() as progress, temporary_folder("casm-run-") as scratch:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():  # Keep the folder's other files, as the command would.
                _merge(get_path(store, value, Path(scratch, "output"), progress=progress), path)
            else:
                get_path(store, value, path, force=True, progress=progress)


def _scripts_of(comparison: Comparison) -> Iterator[str]:
    for name in comparison.trace.scripts:
        with suppress(FileNotFoundError):
            yield Path(comparison.places.path_of(name)).read_text("utf-8", "replace")


def _merge(new: Path, old: Path) -> None:
    for child in new.iterdir():
        target = old / child.name
        if child.is_dir() and not child.is_symlink() and target.is_dir():
            _merge(child, target)
        else:
            target.unlink(missing_ok=True)  # This fails on a folder, so none is lost.
            shutil.move(child, target)
