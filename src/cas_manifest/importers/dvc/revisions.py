"""What DVC's files say in each commit, and in the work tree."""

import os
import posixpath
from collections.abc import Callable, Container, Iterator
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.importers.dvc.records import (
    MALFORMED,
    PIPELINE_FILE,
    PIPELINE_LOCK,
    Data,
    Stage,
    read_dvc_file,
    read_pipeline,
)
from cas_manifest.provenance.programs.param_files import parse_values
from cas_manifest.support.git import Repository

_CONFIG = ".dvc/config"
_RECORDS = ("*.dvc", PIPELINE_FILE, PIPELINE_LOCK, _CONFIG)
_PLAIN_FILE = "100"
"""How git's mode of a file begins, unless it is a symlink or a submodule."""
_NOT_HISTORY = ("stash", "notes/*", "exps/stash", "exps/exec/*", "exps/celery/*")


def plain_file(root: Path, path: str) -> Path | None:
    """Return the regular file at `path` in `root`. None if there is none, or a link leads out."""
    real = Path(os.path.realpath(root / path))
    return real if real.is_relative_to(root) and os.path.isfile(real) else None


class Revision:
    """DVC's files in one commit, or in the work tree if `commit` is None.

    Later commits that leave those files alone share this object.
    """

    def __init__(
        self,
        history: "Revisions",
        commit: str | None,
        time: float,
        parents: list["Revision"],
        records: dict[str, str | None],
    ) -> None:
        """`records` maps the path of each of DVC's files to its id in git, if it has one."""
        self._history = history
        self.commit = commit
        self.time = datetime.fromtimestamp(time, UTC)
        self.parents = parents
        self.records = records
        self.label = commit[:7] if commit else "the work tree"
        self.unreadable: dict[str, str] = {}
        """Why some of DVC's files gave no stages. Reading `stages` fills this in."""
        self._stages_in = cache(self._read_or_note)

    def tracked_files(self, path: str) -> dict[str, bytes]:
        """Return the files that git holds at or below `path`, by their path from there."""
        git, root, prefix = self._history.git, self._history.root, self._history.prefix
        listing = ("ls-tree", "-r", self.commit) if self.commit else ("ls-files", "--stage")
        where = posixpath.normpath(prefix + path)
        lines = os.fsdecode(git.run("--literal-pathspecs", *listing, "-z", "--", where)).split("\0")
        rows = (line.split("\t", 1) for line in lines if line.startswith(_PLAIN_FILE))
        ids = {name.removeprefix(prefix): facts.split()[2] for facts, name in rows}
        if self.commit:
            files = dict(zip(ids, git.contents(list(ids.values())) if ids else (), strict=True))
        else:
            files = {name: file.read_bytes() for name in ids if (file := plain_file(root, name))}
        return {name[len(path) + 1 :]: data for name, data in files.items()}

    def _load(self, folder: str, name: str) -> Any:
        path = posixpath.normpath(posixpath.join(folder, name))
        if Data(path, None).is_external:
            raise ValueError(f"{name} is outside the repository")
        if blob := self.records.get(path):
            data: bytes | None = self._history.contents([blob])[0]
        elif self.commit:
            data = self.tracked_files(path).get("")
        else:
            data = file.read_bytes() if (file := plain_file(self._history.root, path)) else None
        return None if data is None else self._history.parse(path, data)

    @cached_property
    def stages(self) -> dict[str, Stage]:
        stages: dict[str, Stage] = {}
        inner = tuple(
            path.removesuffix(_CONFIG) for path in self.records if path.endswith(f"/{_CONFIG}")
        )
        for folder in inner:
            self.unreadable[folder] = "It is a DVC repository of its own. Import it by itself."
        paths = sorted(path for path in self.records if not path.startswith(inner))
        self._history.contents([blob for path in paths if (blob := self.records[path])])
        for path in paths:
            stages |= self._stages_in(path)
        return stages

    def version_of(self, stage: Stage) -> Stage | None:
        """Return this revision's stage of the same address, reading only the file that holds it."""
        path = stage.lock or stage.address
        return self._stages_in(path).get(stage.address) if path in self.records else None

    def _read_or_note(self, path: str) -> dict[str, Stage]:
        try:
            return {stage.address: stage for stage in self._read(path)}
        except (*MALFORMED, OSError, CasError) as error:
            is_explained = isinstance(error, ValueError | OSError | CasError)
            cause = str(error).rstrip(".") if is_explained else "it is not as DVC writes it"
            self.unreadable[path] = f"It cannot be read: {cause}."
            return {}

    def _read(self, path: str) -> Iterator[Stage]:
        folder, name = posixpath.split(path)
        load = partial(self._load, folder)
        if name == PIPELINE_LOCK:
            if (pipeline := load(PIPELINE_FILE)) is None:
                raise ValueError(f"there is no {PIPELINE_FILE} beside it")
            yield from read_pipeline(folder, pipeline, load(name), cache(load))
        elif name.endswith(".dvc"):
            yield read_dvc_file(path, load(name))

    @cached_property
    def outputs(self) -> list[tuple[Stage, Data]]:
        return [(stage, out) for stage in self.stages.values() for out in stage.outs]


class Revisions:
    """Reads the history of the DVC repository in `root`, which may lie below git's top folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.git = Repository.around(root)
        self.prefix = "".join(f"{part}/" for part in root.relative_to(self.git.top).parts)
        self.parse: Callable[[str, bytes], Any] = cache(parse_values)
        self.commits: dict[str, Revision] = {}
        """All that `read` has met, with the ancestors of those that it returned."""
        self._contents: dict[str, bytes] = {}
        self._origins: dict[tuple[Revision, str], Revision] = {}

    def read(self, all_commits: bool) -> tuple[dict[str, Revision], Revision]:
        """Return HEAD or else all commits, oldest first; and the work tree."""
        if all_commits and self.git.is_shallow:
            raise InvalidInputError(
                f"{self.git.top} is a shallow clone, so its earlier commits are unknown. "
                "Run `git fetch --unshallow` first."
            )
        heads = list(filter(None, self.git.ids(["HEAD"])))
        refs = [*(f"--exclude=refs/{name}" for name in _NOT_HISTORY), "--all"]
        commits = self._commits(refs if all_commits else heads) if heads or all_commits else {}
        self.commits = commits
        listed = self.git.run("ls-files", "-z", "-co", "--exclude-standard", "--", *self._patterns)
        paths = (path.removeprefix(self.prefix) for path in os.fsdecode(listed).split("\0"))
        files = {path: file for path in paths if (file := plain_file(self.root, path))}
        time = max((int(file.stat().st_mtime) for file in files.values()), default=0)
        parents = [commits[head] for head in heads]
        work_tree = Revision(self, None, time, parents, dict.fromkeys(files))
        return commits if all_commits else dict(zip(heads, parents, strict=True)), work_tree

    @property
    def _patterns(self) -> list[str]:
        start = "".join(f"\\{char}" if char in "*?[\\" else char for char in self.prefix)
        return [f":(glob){start}**/{name}" for name in _RECORDS]

    def _commits(self, tips: list[str]) -> dict[str, Revision]:
        order = ("--topo-order", "--reverse", "--timestamp", "--parents")
        rows = [
            line.split() for line in self.git.run("rev-list", *order, *tips).decode().splitlines()
        ]
        changes = self._changes("".join(f"{' '.join(row[1:3])}\n" for row in rows))
        commits: dict[str, Revision] = {}
        for time, commit, *parent_ids in rows:
            parents = [commits[parent] for parent in parent_ids]
            if parents and commit not in changes:
                commits[commit] = parents[0]
                continue
            merged = (parents[0].records if parents else {}) | changes.get(commit, {})
            records: dict[str, str | None] = {path: blob for path, blob in merged.items() if blob}
            commits[commit] = Revision(self, commit, int(time), parents, records)
        return commits

    def _changes(self, pairs: str) -> dict[str, dict[str, str | None]]:
        """Given lines of a commit and its first parent, return how DVC's files changed in each."""
        options = ("--stdin", "-r", "-z", "--root", "--no-renames", "--", *self._patterns)
        words = iter(os.fsdecode(self.git.run("diff-tree", *options, given=pairs)).split("\0")[:-1])
        changes: dict[str, dict[str, str | None]] = {}
        for word in words:
            if not word.startswith(":"):
                own = changes[word] = {}
                continue
            _, mode, _, blob, _ = word.split()
            own[next(words).removeprefix(self.prefix)] = blob if mode[:3] == _PLAIN_FILE else None
        return changes

    def contents(self, blobs: list[str]) -> list[bytes]:
        """Return files by their ids in git. One process fetches all that were not read before."""
        if unread := list(set(blobs) - self._contents.keys()):
            self._contents.update(zip(unread, self.git.contents(unread), strict=True))
        return [self._contents[blob] for blob in blobs]

    def origin(self, revision: Revision, stage: Stage, ends: Container[Revision]) -> Revision:
        """Return the revision that first recorded this run of a stage, or the nearest of `ends`.

        Only ancestors count, so the answer is the same in every clone, whatever its branches.
        """
        trail = []
        while (revision, stage.address) not in self._origins and revision not in ends:
            trail.append(revision)
            same = (parent for parent in revision.parents if _has_too(parent, revision, stage))
            if (parent := next(same, None)) is None:
                break
            revision = parent
        origin = self._origins.get((revision, stage.address), revision)
        self._origins |= {(passed, stage.address): origin for passed in trail}
        return origin


def _has_too(parent: Revision, child: Revision, stage: Stage) -> bool:
    """Whether `parent` records the same run of a stage that `child` does."""
    if (blob := child.records.get(stage.address)) and blob == parent.records.get(stage.address):
        return True
    other = parent.version_of(stage)
    if other is None or (other.deps, other.outs) != (stage.deps, stage.outs):
        return False
    return str(other.params) == str(stage.params)  # NaN would be unequal to itself.
