"""Using inotify to find the files that native code reads in a step, which Python cannot see.

inotify does not say which process caused an event. So a change to these files makes a step run
again, but they never become inputs in lineage.
"""

import glob
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cas_manifest.provenance.caching.folder_events import (
    CHANGED,
    FINISHED,
    OPENED,
    READ,
    READ_BACK,
    FolderEvents,
)
from cas_manifest.provenance.caching.places import Places, fixed_part, with_inner_paths
from cas_manifest.provenance.caching.reads import Reads
from cas_manifest.queries.dependencies import (
    NOT_THERE,
    WORKING_FOLDER,
    Dependency,
    Found,
    IncomparableError,
    Kind,
    Workspace,
)

_CHANGED_MEANWHILE = "changed while the step ran"
_HOLDS_NO_DATA = re.compile(
    r"\.(git|hg|svn|idea|vscode|tox|ipynb_checkpoints|(mypy|ruff|pytest)_cache)"
    r"|__pycache__|node_modules"
).fullmatch
# Code is compared as it was loaded. Editors and Jupyter read and save these files all the time.
_CODE = (".py", ".pyc", ".ipynb")
_IS_A_CONFIG = re.compile(r"(\.(cfg|conf|[ct]sv|env|ini|jsonl?|sql|toml|txt|xml|ya?ml))?").fullmatch
_MOST_CONFIGS = 100
_CONFIG_BYTES = 2**16
_MANY_FILES = 100


class NativeReads:
    """Finds the files that native code, such as a C extension, reads during one call of a step.

    It watches the project, and any paths mentioned in `texts`, the strings that the step can use.
    """

    def __init__(self, workspace: Workspace, reads: Reads, texts: Collection[str]) -> None:
        self._workspace = workspace
        self._reads = reads
        self._texts = set(texts)
        self._places = Places(workspace)
        self._events = FolderEvents(self._is_passed_over)
        self._configs: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._started = time.time_ns()
        try:
            self._events.start()
        except OSError as error:
            self._events.gap = f"inotify cannot be used to see what it reads: {error.strerror}"
            yield
            return
        try:
            for top in (self._workspace.root, self._workspace.folder):
                self._events.watch(top, recursive=not self._places.is_shared(top))
            self._watch_named(self._texts)
            yield
        finally:
            self._events.stop()

    def _watch_named(self, texts: Collection[str]) -> None:
        places, events = self._places, self._events
        for folder, start in set(places.begun(texts)):
            if self._reads.is_ignored(folder):
                continue
            if not places.is_shared(folder):
                events.watch(folder, recursive=False)  # Files beside it may be read too.
            if start and not os.path.exists(begun := os.path.join(folder, start)):
                for path in glob.iglob(f"{glob.escape(begun)}*"):
                    events.watch(path, recursive=True)

        for path in places.existing(texts):
            # A list of a million files must not take a watch for each.
            is_covered = os.path.dirname(path) in events.folders and not os.path.isdir(path)
            if not (is_covered or self._reads.is_ignored(path)):
                events.watch(path, recursive=True)

    def _is_passed_over(self, path: str) -> bool:
        is_a_tool = _HOLDS_NO_DATA(os.path.basename(path))
        if is_a_tool or self._reads.is_ignored(path):
            return True
        return os.path.islink(path) and self._places.is_shared(os.path.realpath(path))

    def python_lists(self, path: Any) -> None:
        """Record that Python is about to list `path`, so it is not blamed on native code."""
        if not isinstance(path, int):
            self._events.discount_listing(path or ".")

    def python_reads(self, path: str) -> None:
        """Call this when Python opens `path`. If it is a config, watch the paths that it names."""
        is_a_config = _IS_A_CONFIG(os.path.splitext(path)[1])
        if is_a_config and len(self._configs) < _MOST_CONFIGS and not self._events.gap:
            self._configs.add(path)
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                texts = with_inner_paths([file.read(_CONFIG_BYTES)])
                self._watch_named(texts)

    def python_changes(self, path: str) -> None:
        """Call this before Python changes `path`. If native code read it, it is hashed now."""
        history = 0 if self._events.gap else self._events.history(path)
        was_read = history & READ or history & (OPENED | FINISHED) == OPENED
        if was_read and not history & CHANGED and path not in self._reads.appended:
            self._reads.add_path(Kind.FILE, path)

    def found(self) -> Found:
        """Return the files and listings that only native code used. Call this after the step."""
        if self._events.gap:
            raise IncomparableError(self._events.gap)
        histories = {
            path: history
            for path, history in self._events.files()
            if not (path.endswith(_CODE) or self._reads.is_ignored(path))
        }
        states = self._files(histories)
        listed = {path for path in self._events.listed() if not self._reads.is_ignored(path)}
        for folder in listed:
            is_as_before = os.path.isdir(folder) and (
                hash(frozenset(os.listdir(folder))) == self._events.folders[folder].names_hash
            )
            now = self._fingerprint(Kind.LISTING, folder) if is_as_before else _CHANGED_MEANWHILE
            states[Kind.LISTING, folder] = [now]
        for pattern in filter(glob.has_magic, self._texts):
            # Listings do not show whether `runs/*/done` has a new match.
            if glob.has_magic(os.path.dirname(pattern)) and pattern.isprintable():
                pattern = self._places.full(pattern)
                if os.path.dirname(fixed_part(pattern)) in listed:
                    states[Kind.PATTERN, pattern] = [self._fingerprint(Kind.PATTERN, pattern)]
        return self._named(states)

    def _files(self, histories: dict[str, int]) -> dict[tuple[Kind, str], list[str]]:
        reads = self._reads
        made, appended = (set(map(os.path.realpath, own)) for own in (reads.made, reads.appended))
        named = tuple(os.path.join(path, "") for path in self._places.existing(self._texts))
        states, read = {}, []
        for path, history in histories.items():
            if path in reads.opened:
                continue
            real = os.path.realpath(path) if made or appended else path
            if history & CHANGED and real in reads.opened:
                continue
            if real in appended and not history & (READ_BACK if history & CHANGED else READ):
                continue  # It is a log.
            if not history & CHANGED:
                read.append(path)
            elif real in appended or (history & READ and history & OPENED):
                states[Kind.FILE, path] = [_CHANGED_MEANWHILE]
            elif os.path.isfile(path) and (
                (history & READ_BACK and real not in made)
                or (history & FINISHED and f"{path}/".startswith(named))
            ):
                states[Kind.FILE, path] = [NOT_THERE, self._fingerprint(Kind.FILE, path)]
        changed = [path for path, history in histories.items() if history & CHANGED]
        for whole, files in self._grouped(read, changed).items():
            if os.path.exists(whole) and not (os.path.isfile(whole) or os.path.isdir(whole)):
                raise IncomparableError(f"{whole} is no regular file")
            now = self._fingerprint(Kind.FILE, whole)
            is_as_before = all(map(self._is_older_than_the_step, files))
            states[Kind.FILE, whole] = [now if is_as_before else _CHANGED_MEANWHILE]
        return states

    def _grouped(self, read: list[str], changed: list[str]) -> dict[str, list[str]]:
        """Return {file or folder: the files read in it}, so each key can be one dependency.

        For speed, a large folder replaces its files if most were read and none was changed.
        """
        if len(read) <= _MANY_FILES:
            return {path: [path] for path in read}
        folders = self._events.folders

        def above(path: str) -> list[str]:
            parents = map(str, Path(path).parents)
            return [at for at in parents if at in folders and not self._places.is_wide(at)]

        chains = {folder: above(f"{folder}/_") for folder in folders}
        held, used = Counter[str](), Counter[str]()
        for folder, chain in chains.items():
            held.update(dict.fromkeys(chain, folders[folder].files))
        for path in read:
            used.update(chains.get(os.path.dirname(path), ()))
        unsteady = {folder for path in changed for folder in chains.get(os.path.dirname(path), ())}
        groups: dict[str, list[str]] = {}
        for path in read:
            chain = chains.get(os.path.dirname(path), [])
            fitting = (at for at in chain if used[at] > max(_MANY_FILES, held[at] / 2))
            # Of folders that hold the same files, `max` gives the first, which is the deepest.
            steady = (at for at in fitting if at not in unsteady)
            groups.setdefault(max(steady, key=used.__getitem__, default=path), []).append(path)
        return groups

    def _is_older_than_the_step(self, path: str) -> bool:
        """Whether a file last changed before the step began.

        This catches writes that inotify misses: those through mmap, or from another machine.
        """
        with suppress(OSError):
            return os.stat(path).st_ctime_ns <= self._started
        return False

    def _fingerprint(self, kind: Kind, path: str) -> str:
        return str(Dependency(kind, path).fingerprint(self._workspace))

    def _named(self, states: dict[tuple[Kind, str], list[str]]) -> Found:
        """Convert the keys of `states` from (kind, absolute path) to Dependency, and return that.

        The new names stay valid in another checkout. The working folder is added as a dependency,
        since the step may have used relative paths.
        """
        workspace, found = self._workspace, Found()
        climbs = any(".." in text.split("/") for text in self._texts) if states else False
        for (kind, path), recorded in sorted(states.items()):
            found[Dependency(kind, name := workspace.name_of(path, "/"))] = recorded
            if climbs and os.path.isabs(name):  # In another checkout, `../data` is other data.
                found[Dependency(kind, os.path.relpath(path, workspace.folder))] = recorded
        if found:
            found[WORKING_FOLDER] = [workspace.name_of(workspace.folder, "/")]
        return found
