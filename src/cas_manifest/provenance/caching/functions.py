"""The cache for one call of a Python step."""

import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from cas_manifest.errors import CasError
from cas_manifest.format.shapes import CELLS, OUTSIDE
from cas_manifest.provenance.caching import generators
from cas_manifest.provenance.caching.code import CodeFingerprint, package_fingerprint
from cas_manifest.provenance.caching.inspection import KNOWN_PYTHONS, own_module
from cas_manifest.provenance.caching.places import Places, is_a_pattern, with_inner_paths
from cas_manifest.provenance.caching.preloaded import files_behind, native_libraries
from cas_manifest.provenance.caching.reads import Reads, is_a_bucket_key
from cas_manifest.provenance.caching.results import Lookup, input_fingerprints, packages_of
from cas_manifest.provenance.caching.tracer import Tracer
from cas_manifest.provenance.draft import Result, RunDraft
from cas_manifest.provenance.manifests import Dependencies, Run
from cas_manifest.provenance.ranks.launcher import RANK, place
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.source.capture import read_file, root_of
from cas_manifest.provenance.source.modules import loaded, loaded_files
from cas_manifest.provenance.source.packages import installed_package
from cas_manifest.queries.dependencies import (
    STATES_AFTERWARDS,
    WORKING_FOLDER,
    Dependency,
    Found,
    IncomparableError,
    Kind,
    Known,
    Workspace,
    digest,
    variable_fingerprints,
    write_labels,
)
from cas_manifest.ref import Ref
from cas_manifest.store.journal import Journal
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import working_folder

_HAS_INOTIFY = sys.platform == "linux"


class CachedCall:
    """Looks up the cached result of one call of a step, or records a new one.

    Its methods raise `IncomparableError` if the step depends on something that cannot be checked.
    """

    def __init__(self, store: Store, step: str, variables: Collection[str]) -> None:
        self._store = store
        self._step = step
        self._variables = {*variables, "TZ"}  # Native code reads TZ, which cannot be seen.
        self._draws = generators.Draws()
        self._compared: Found = {}
        """The dependencies of the last Run that was checked. After a hit, that is the hit's Run."""

    def prepare(
        self,
        values: Mapping[Dependency, Any],
        inputs: Mapping[str, Ref],
        paths: Collection[str],
    ) -> Known:
        """Return the fingerprints that can be taken before the step runs, for the cache key.

        `values` has the function, its arguments and its options. `paths` are the `Path` arguments,
        which count as dependencies even if the step never reads them.
        """
        python = f"{platform.python_implementation()} {platform.python_version()}"
        if not python.startswith(KNOWN_PYTHONS):
            raise IncomparableError(
                f"this release of cas-manifest does not know the bytecode of {python}"
            )
        modules = loaded()
        self._imported = {package.name: package for package in modules.packages}
        self._root = root_of(modules.script)
        self._workspace = Workspace(
            self._store, self._root, working_folder(), inspect_python=self._inspect
        )
        self._code = code = CodeFingerprint(self._root)
        code.own_store = self._store.identity
        for part, value in values.items():
            code.add(part, value)
        listed = filter(None, map(os.environ.get, self._variables))
        self._texts = with_inner_paths({*code.texts, *listed})
        unwatched = {*paths, *filter(is_a_bucket_key, self._texts)} if _HAS_INOTIFY else self._texts
        self._reads = Reads(self._workspace, unwatched)
        try:
            self._reads.add_named()
        except CasError as error:
            raise IncomparableError(f"it names what cannot be compared: {error}") from None
        known = code.parts | variable_fingerprints(self._variables)
        known |= input_fingerprints(self._store, inputs)
        known[Dependency(Kind.OTHER, "Python")] = python
        known[Dependency(Kind.OTHER, "the use of inotify")] = str(_HAS_INOTIFY)
        self._present = self._named_paths()
        return known

    def use_key(self, known: Known, outputs: Collection[str], rank: str) -> None:
        """Set up `lookup` with a cache key made from `known`, the fingerprints from `prepare`.

        `rank` identifies this process in a distributed job. If it is not empty, a new result is
        reused only by the same rank.
        """
        self.lookup = Lookup(self._store, self._step, outputs, known, rank)
        self._rank: Found = {RANK: [rank]} if rank else {}

    def _named_paths(self) -> set[Dependency]:
        """Return a dependency on each existing path that a string in the step mentions.

        If such a path appears only later, the step must run again.
        """
        paths = Places(self._workspace).existing(self._texts)
        names = (self._workspace.name_of(at, "/") for at in paths if not self._reads.is_ignored(at))
        return {Dependency(Kind.PRESENCE, name) for name in names}

    def find(self) -> Result | None:
        """Return a cached result that is still valid, or None. Then `lookup.reason` says why."""
        result = self.lookup.find(self._first_change)
        if result and (recorded := self._compared.get(STATES_AFTERWARDS)):
            if [generators.hash_of(result.hint.get("generators"))] != recorded:
                self.lookup.reason = "the states of its random generators are lost"
                return None
            self._draws.states = result.hint["generators"]
        return result

    def skip(self) -> None:
        """After a cache hit, put the random generators in the state that the real call left."""
        generators.restore(self._draws.states)

    def make_tracer(self) -> Tracer:
        native = None
        if _HAS_INOTIFY:
            from cas_manifest.provenance.caching.native import NativeReads

            native = NativeReads(self._workspace, self._reads, self._texts)
        self.tracer = Tracer(self._reads, native, self._variables, self._code.texts)
        self.tracer.add_compiled(self._code.variables)
        self._preloaded = self._find_preloaded()
        return self.tracer

    def call(self, function: Callable[[], Any]) -> Any:
        native = self.tracer.native
        with native.watching() if native else nullcontext(), self._draws.watching():
            return self.tracer.call(function)

    @property
    def blind_spots(self) -> list[str]:
        """Warnings about dependencies that the cache cannot see, such as unseeded randomness."""
        spots = [
            f"it draws from {module}, which seems not to be seeded, so a hit repeats those draws"
            for module in self._draws.unseeded
        ]
        if not _HAS_INOTIFY and any(part.kind is Kind.PACKAGE for part in self._code.parts):
            spots.append(
                "without inotify, a file that native code reads counts only if it is named"
            )
        return spots

    def _find_preloaded(self) -> Found:
        names = (part.name for part in self._code.parts if part.kind is Kind.GLOBAL)
        # If a value still holds a file's name, the file has not been read into that value.
        held = set(map(os.path.basename, self._texts))
        return self._as_preloaded(
            self._workspace.name_of(path, "/")
            for path in files_behind(names, self._step, self._workspace)
            if os.path.basename(path) not in held and not self._reads.is_ignored(path)
        )

    def _as_preloaded(self, names: Iterable[str]) -> Found:
        found = {}
        for file in (Dependency(Kind.PRELOADED, name) for name in sorted(names)):
            with suppress(CasError):
                found[file] = [str(file.fingerprint(self._workspace))]
        return found

    def renewed(self, result: Result) -> Dependencies | None:
        """Return the `cache` field for the Run that records a cache hit on `result`.

        It is the earlier Run's field, with fresh hashes for files loaded before the step began,
        such as a config. Those files may differ on a hit, as only the loaded values must match.
        """
        names = (file.name for file in self._compared if file.kind is Kind.PRELOADED)
        _, now = write_labels({}, self._as_preloaded(names))
        cache = result.run.cache
        return cache and cache.model_copy(update={"found": cache.found | now})

    def _first_change(self, run: Run, found: Found) -> Dependency | None:
        """Return the first dependency of the earlier `run` that has changed since, or None."""
        self._compared = found
        expected = {
            Dependency(Kind.PACKAGE, name): [package_fingerprint(version, commit)]
            for name, version, commit in packages_of(run)
        }
        # A path that has appeared since must count as changed, so expect "", which never matches.
        appeared = {*self._reads.named, *self._present} - found.keys()
        for dependency, recorded in (
            expected | found | dict.fromkeys(sorted(appeared), ("",))
        ).items():
            if dependency.kind is Kind.PRELOADED or dependency == STATES_AFTERWARDS:
                continue
            if dependency.compare(recorded, self._fingerprint):
                return dependency
        return None

    def _fingerprint(self, dependency: Dependency) -> str | None:
        if generator := generators.GENERATORS.get(dependency):
            return generator.fingerprint()
        if dependency == RANK:
            return place()
        if dependency == WORKING_FOLDER:
            return self._workspace.name_of(self._workspace.folder, "/")
        return self._reads.named.get(dependency) or dependency.fingerprint(self._workspace)

    def _inspect(self, dependency: Dependency) -> str | None:
        """Fingerprint a package, or project code named like `module:attribute`. None if absent."""
        name = dependency.name
        if dependency.kind is Kind.PACKAGE:
            package = self._imported.get(name) or installed_package(name)
            return package and package_fingerprint(package.version, package.commit)
        module, _, attributes = name.partition(":")
        value: Any = own_module(module)
        if value is None:
            return None
        for attribute in filter(None, attributes.split(".")):
            value = getattr(value, attribute, None)
        code = CodeFingerprint(self._root)
        code.add(dependency, value)
        parts = sorted(code.parts, key=str)
        return digest(*(text for part in parts for text in (str(part), code.parts[part])))

    def check_use_of_stores(self, journal: Journal) -> None:
        """Prevent caching if the step used a store for anything but reading.

        Other threads' use counts too, if the step had a store that it could have passed to them.
        """
        has_one = self._code.has_a_store or journal.opened_a_store
        if how := journal.other_use.get("run") or (has_one and journal.other_use.get("thread")):
            self.tracer.suspect(f"it {how}")

    def dependencies(self, draft: RunDraft, given: Mapping[str, Ref], result: Any) -> Dependencies:
        """Return all that the finished call depended on, or raise if it must not be cached.

        `given` are the inputs that were passed as arguments.
        """
        for name in (name for name, ref in draft.input_refs.items() if given.get(name) != ref):
            if reference := draft.inputs[name].reference:
                self._reads.add_reference(reference.location, str(reference.fingerprint))
            else:
                self.tracer.suspect(f"it loads {name} itself, which is no argument")
        if draft.values or draft.tags:
            self.tracer.suspect("it saves or tags something itself")
        if self.tracer.doubt:
            raise IncomparableError(self.tracer.doubt)
        try:
            executed = filter(os.path.isfile, self.tracer.executed - loaded_files())
            for path in sorted({*executed, *native_libraries(self._root)}):
                self._reads.add_path(Kind.FILE, path)
            values = result.values() if isinstance(result, dict) else result
            for value in values if isinstance(result, dict | tuple | list) else [result]:
                self._reads.returned(value)
            found = self._reads.found()
            unseen = self.tracer.native.found() if self.tracer.native else self._patterns()
        except (CasError, OSError) as error:
            raise IncomparableError(str(error)) from None
        present: Found = {path: [] for path in sorted(self._present | self._named_paths())}
        for more in (unseen, self._draws.found, self._preloaded, present, self._rank):
            found |= {used: then for used, then in more.items() if used not in found}
        for code in sorted(self.tracer.code):
            if fingerprint := self._inspect(code):
                found[code] = [fingerprint]
        if self._code.memoized:
            raise IncomparableError(
                f"{self._code.memoized[0]} remembers calls from before the step, whose reads "
                "were not seen"
            )
        return self.lookup.record(found)

    def _patterns(self) -> Found:
        """Fingerprint the matches of the step's glob patterns, so that `status` sees new ones."""
        patterns = (text for text in self._texts if is_a_pattern(text) and "/" in text)
        names = sorted(self._workspace.name_of(text, self._workspace.folder) for text in patterns)
        found = (Dependency(Kind.PATTERN, name) for name in names)
        return {pattern: [str(self._fingerprint(pattern))] for pattern in found}

    def has_the_source_of(self, result: Result) -> bool:
        """Whether the source files are the same as when the cached result was recorded."""
        with suppress(OSError, KeyError, AttributeError):
            files = {f"{self._root}/{name}": then for name, then in result.hint["source"].items()}
            return all(
                os.path.isfile(path) and digest(read_file(path).data) == then
                for path, then in files.items()
            )
        return False

    def add_source_of(self, result: Result, run: Recorder) -> None:
        """After a cache hit, add to `run` the source files that the real call had imported."""
        source = run.context.source
        with suppress(KeyError, TypeError):
            for name in result.hint["source"]:
                path = os.path.normpath(os.path.join(self._root, name))
                is_inside = path.startswith(f"{self._root}/")
                if is_inside and path.endswith(".py") and os.path.isfile(path):
                    source.add({path: source.name_of(path)})

    def remember(self, run: Recorder, replacing: Result | None = None) -> None:
        files = run.context.source.files.items()
        source = {
            name: digest(content.data)
            for name, content in files
            if name != CELLS and not name.startswith(f"{OUTSIDE}/")
        }
        self.lookup.remember(run, replacing, source=source, generators=self._draws.states)
