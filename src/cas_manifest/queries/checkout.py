"""Comparing what a Run recorded with the files and code of the project as they are now."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from cas_manifest.errors import CasError
from cas_manifest.files.file_names import is_plain_name, local_name
from cas_manifest.files.repeats import ENTRIES_TO_COMPARE
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import CELLS, OUTSIDE, RUN, Entry, Shape
from cas_manifest.graph.folders import Folders
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.queries.dependencies import (
    PATH_KINDS,
    Dependency,
    Finding,
    IncomparableError,
    Kind,
    Workspace,
    read_labels,
    read_reference,
)
from cas_manifest.queries.find import find
from cas_manifest.queries.path_states import differing
from cas_manifest.queries.traces import Comparison, trace_blob
from cas_manifest.support.local_paths import marked_project
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of


class _SourceChanges(NamedTuple):
    changed: list[str]
    unknown: list[str]
    is_here: bool
    """Whether most of the source's files exist in this checkout."""


class Checkout:
    """Compares Runs with the current project, which may not be the clone that they ran in."""

    def __init__(
        self, shapes: ShapeReader, progress: ProgressCallback | None = None, offline: bool = False
    ) -> None:
        self._store = shapes.reader.store
        self._shapes = shapes
        self._offline = offline
        anywhere = Workspace(self._store, "/", "/", progress, offline=offline)
        self.fingerprint = cache(anywhere.fingerprint)
        """Returns the current fingerprint of a tag or a data location. Cached across Runs."""
        self._source_changes = cache(self._compare_source)

    @cached_property
    def _marked_root(self) -> str | None:
        return marked_project(os.getcwd())

    def workspace(self, run: StoredRun) -> Workspace:
        """Return the project root and working folder in which the Run's step would run now."""
        root, then, here = self._marked_root or os.getcwd(), Path(run.project), Path.cwd()
        is_near = here.is_relative_to(then) or then.is_relative_to(here)
        # With no git and no pyproject.toml, only the Run can tell where the project begins.
        if not self._marked_root and is_near and run.project != "/" and os.path.isdir(then):
            root = run.project
        folder = os.path.normpath(os.path.join(root, run.folder))
        return Workspace(self._store, root, folder, offline=self._offline)

    def moved(self, run: StoredRun, location: Dependency) -> Dependency:
        """Translate a path in the Run's project to this checkout. Other paths are unchanged."""
        if run.project == "/" or not f"{location.name}/".startswith(f"{run.project}/"):
            return location
        return location._replace(name=self.workspace(run).root + location.name[len(run.project) :])

    def input_findings(self, run: StoredRun, name: str, object_id: str) -> Iterator[Finding]:
        """Yield a Finding if an input's original file, folder or URL has changed or may have.

        This applies to an input that was stored from a path, or that is a Reference to outside
        data.
        """
        shape, path = self._shapes.shape(object_id), run.input_paths.get(name)
        if isinstance(local := run.local_inputs.get(name), str):
            path = os.path.normpath(os.path.join(run.project, run.folder, local))
        if name in run.written_inputs or name in run.found_inputs:
            return
        if shape.is_reference:
            location, then = read_reference(shape)
        elif isinstance(path, str):
            location, then = Dependency(Kind.LOCATION, path, follow_symlinks=False), None
            with suppress(CasError):
                folders = Folders(self._store)
                then = folders.at(folders.top(object_id), run.part_of_input(name)).target
        else:
            return
        if finding := self._compare(self.moved(run, location), then):
            yield finding

    def _compare(self, location: Dependency, then: str | None) -> Finding | None:
        if then is None:
            return Finding(False, f"the content of {location.name} was not recorded")
        return location.compare([then], self.fingerprint)

    def findings(self, run: StoredRun) -> Iterator[Finding]:
        """Yield the reasons why a Run may be out of date, from the files it read and its code."""
        workspace, has_source = self.workspace(run), self.has_source(run)
        yield from self._read_findings(run)
        yield from self._param_findings(run) if has_source else ()
        if run.is_observed:
            elsewhere = Finding(False, f"its source is not in {workspace.root}")
            yield from self._trace_findings(run, workspace.root) if has_source else [elsewhere]
            return
        _, found = read_labels({}, run.found_dependencies)
        for file in (dependency for dependency in found if dependency.kind in PATH_KINDS):
            if finding := file.compare(found[file], workspace.fingerprint):
                yield Finding(finding.certain and has_source, finding.text)
        source = run.source(self._shapes.length)
        if source is None and not run.captured_source:
            yield Finding(False, "its source was not recorded")
            return
        changed, unknown, _ = self._source_changes(source, workspace.root)
        if not has_source:
            yield Finding(False, f"its source is not in {workspace.root}")
        elif changed := [name for name in changed if not self._is_a_product(run, name)]:
            yield Finding(True, f"its source differs in {some_of(changed)}")
        if unknown := sorted([*unknown, *run.source_gaps]):
            yield Finding(False, f"its source cannot be compared in {some_of(unknown)}")

    def _trace_findings(self, run: StoredRun, root: str) -> Iterator[Finding]:
        """Yield the reasons why a `--watch` command may be out of date.

        These are the first change in what it used, and anything that could not be seen or compared.
        """
        try:
            for change in Comparison(self._store, trace_blob(run), root).changes(to_skip=False):
                # Another machine has other programs and mounts, which outdates nothing.
                is_shared = change.kind in (*PATH_KINDS, Kind.TIME) and change.name[0] not in "/~"
                yield Finding(is_shared or run.host == platform.node(), change.change)
                break
        except (CasError, OSError, ValueError, IncomparableError) as error:
            yield Finding(False, f"what it read cannot be compared. {error}")
        if run.unseen:
            yield Finding(False, f"not all that it did was seen. {run.unseen[0]}")

    def path_of(self, run: StoredRun, given: str) -> str:
        """Return where a path from the Run's command line is in this checkout."""
        path = os.path.normpath(os.path.join(run.project, run.folder, given))
        return self.moved(run, Dependency(Kind.LOCATION, path)).name

    def _param_findings(self, run: StoredRun) -> Iterator[Finding]:
        for given, state in run.param_files.items():
            folder, name = os.path.split(self.path_of(run, given))
            try:
                if differing(self._store, folder, {name: state}):
                    yield Finding(True, Dependency(Kind.PARAMETER, f"file {given}").change)
            except IncomparableError as error:
                yield Finding(False, f"the parameter file {given} cannot be compared. {error}")

    def _read_findings(self, run: StoredRun) -> Iterator[Finding]:
        """Yield a Finding for stored data that the step read, if it has changed or may have.

        Data that the Run lists as an input is skipped, because inputs are checked separately.
        """
        if run.lacks_store_reads:
            yield Finding(False, "what its processes read from a store is not known")
        if how := run.other_use_of_a_store:
            yield Finding(False, f"it {how}, which cannot be compared")
        for read in run.store_reads:
            if not (read.get("input") or read.get("tag") in run.given_tags):
                location = self.moved(run, Dependency(Kind.LOCATION, str(read.get("location"))))
                then = str(read["fingerprint"]) if read.get("fingerprint") else None
                if finding := self._compare(location, then):
                    doubt = f"it may have read {location.name}, which has changed"
                    is_doubtful = finding.certain and not read.get("certain")
                    yield Finding(False, doubt) if is_doubtful else finding

    def has_source(self, run: StoredRun) -> bool:
        """Whether the current project is the Run's own, or has most of its source files."""
        root, source = self.workspace(run).root, run.source(self._shapes.length)
        return root == run.project or self._source_changes(source, root).is_here

    def _is_a_product(self, run: StoredRun, name: str) -> bool:
        """Whether a recorded command writes the file `name`, so it is an output and not code."""
        if not run.is_command or os.path.basename(name) in str(run.params):
            return False
        return not self._products.isdisjoint([name, *map(str, Path(name).parents[:-1])])

    @cached_property
    def _products(self) -> set[str]:
        runs = (Shape(match.type, match.value).as_run for match in find(self._store, RUN))
        return {
            os.path.relpath(os.path.join(run.project, run.folder, path), run.project)
            for run in runs
            for path in run.written_paths
        }

    def _compare_source(self, source: str | None, root: str) -> _SourceChanges:
        changed, unknown, paths = [], [], []
        pending = [("", source)] if source else []
        for prefix, folder in pending:  # The list grows during the loop.
            shape = self._shapes.shape(folder)
            if not shape.is_folder or len(pending) > ENTRIES_TO_COMPARE:
                unknown.append(prefix or ".")
                continue
            for entry in shape.entries(self._shapes.length):
                name = f"{prefix}{entry.name}"
                if name in (CELLS, OUTSIDE) or not is_plain_name(entry.name) or not entry.target:
                    unknown.append(name)
                elif entry.kind == "folder":
                    pending.append((f"{name}/", entry.target))
                else:
                    paths.append(os.path.join(root, local_name(name)))
                    if not self._matches(paths[-1], entry):
                        changed.append(name)
        is_here = not paths or 2 * sum(map(os.path.lexists, paths)) > len(paths)
        return _SourceChanges(sorted(changed), unknown, is_here)

    def _matches(self, path: str, entry: Entry) -> bool:
        with suppress(OSError):
            if entry.kind == "symlink":
                return os.readlink(path) == local_name(str(entry.target))
            if os.path.isfile(path) and os.path.getsize(path) == entry.size:
                blob = self._store.layout.id_of(Path(path).read_bytes())
                return bool(blob == entry.target)
        return False
