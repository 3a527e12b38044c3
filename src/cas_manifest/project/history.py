"""The versions that a project's commits pin."""

import math
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from cas_manifest.config import Config, read_own_file
from cas_manifest.errors import InvalidInputError
from cas_manifest.format.imported_pins import WORK_TREE, ImportedPins, parse_imported
from cas_manifest.format.lock import CONFIG_FILE, IMPORTED_FILE, LOCK_FILE, Pin, pins_mentioned
from cas_manifest.support.git import Repository
from cas_manifest.support.text import some_of

IN_USE = math.inf
"""The time given to a version that a branch, git tag, stash or work tree pins: never too old."""
_COMMITS = ("--exclude=refs/stash", "--all")


class History:
    """Reads from git which data versions a project's commits pin. It refuses a shallow clone."""

    def __init__(self, config: Config) -> None:
        self._name = config.name
        self._git = Repository.around(config.root)
        self._lock = (config.root / LOCK_FILE).relative_to(self._git.top).as_posix()

    def committed(self) -> dict[Pin, float]:
        """Return each version in any commit, with the time of the latest commit that pins it."""
        if self._git.is_shallow:
            raise InvalidInputError(
                f"{self._git.top} is a shallow clone, so what its earlier commits pin is unknown. "
                "Run `git fetch --unshallow` first."
            )
        words = self._git.words("rev-list", "--timestamp", *_COMMITS)
        pins = self._pins_in(dict(zip(words[1::2], map(float, words[::2]), strict=True)))
        # An import of the work tree may bring runs that neither a commit nor the lock pins.
        found = (file.get(WORK_TREE, {}).items() for file in self._imported)
        return dict.fromkeys((Pin(*pin) for items in found for pin in items), IN_USE) | pins

    def require_fetched(self) -> None:
        """Raise unless this clone has every branch and git tag of each of git's remotes."""
        git = self._git
        for remote in git.words("remote"):
            try:
                listed = git.words("ls-remote", "--heads", "--tags", "--refs", "--", remote)
            except InvalidInputError as error:
                raise InvalidInputError(
                    f"The branches of git's remote {remote} are unknown, so nothing was forgotten. "
                    f"{error}"
                ) from None
            tips = dict(zip(listed[1::2], listed[::2], strict=True))
            # A commit that git has, but that no ref here leads to, is not in `committed` either.
            given = "".join(f"{tip}\n" for tip in tips.values())
            options = ("--ignore-missing", "--stdin", "--not", *_COMMITS)
            unreached = set(git.words("rev-list", *options, given=given))
            here = git.ids([f"{tip}^{{}}" for tip in tips.values()])
            pairs = zip(tips, here, strict=True)
            if unseen := [name for name, tip in pairs if tip is None or tip in unreached]:
                raise InvalidInputError(
                    f"This clone has not fetched {some_of(unseen)} from {remote}, so what is "
                    "pinned there is unknown. Run `git fetch --all --tags`; in a clone of one "
                    f"branch, first `git remote set-branches {remote} '*'`."
                )

    def in_use(self) -> set[Pin]:
        """Return the versions at the tips of branches and tags, in stashes and in work trees."""
        pins = set(self._pins_in(dict.fromkeys(self._tips(), IN_USE)))
        for top in self._work_trees():
            pins |= pins_mentioned(read_own_file(Path(top, self._lock)))
        return pins

    def _tips(self) -> list[str]:
        commits = [*self._git.words("rev-list", "--no-walk", "--all"), ""]  # The last is the index.
        return commits + self._git.words("stash", "list", "--format=%H")

    def _work_trees(self) -> list[str]:
        listed = os.fsdecode(self._git.run("worktree", "list", "--porcelain"))
        return [str(self._git.top), *re.findall(r"(?m)^worktree (.*)$", listed)]

    @cached_property
    def _imported(self) -> list[ImportedPins]:
        """Each `casm.imported` that is in use. The branch that is checked out may lack the file."""
        path = str(PurePosixPath(self._lock).with_name(IMPORTED_FILE))
        ids = set(filter(None, self._git.ids([f"{tip}:{path}" for tip in self._tips()])))
        texts = {read_own_file(Path(top, path)) for top in self._work_trees()}
        return [parse_imported(text, path) for text in texts.union(self._git.contents(list(ids)))]

    def _pins_in(self, commits: Mapping[str, float]) -> dict[Pin, float]:
        times: dict[str, float] = {}
        for path in self._lock_paths():
            own = commits if path == self._lock else self._with_this_project(commits, path)
            locks = self._git.ids([f"{commit}:{path}" for commit in own])
            for lock, time in zip(locks, own.values(), strict=True):
                if lock:
                    times[lock] = max(time, times.get(lock, time))
        in_order = sorted(times, key=times.__getitem__)
        texts = zip(in_order, self._git.contents(in_order), strict=True)
        pins = {pin: times[lock] for lock, text in texts for pin in pins_mentioned(text)}
        for file in self._imported:
            for commit in file.keys() & commits.keys():
                for pin in map(Pin._make, file[commit].items()):
                    pins[pin] = max(commits[commit], pins.get(pin, -math.inf))
        return pins

    def _lock_paths(self) -> set[str]:
        """Return every path that a `casm.lock` has had in git, since a project can be moved."""
        options = ("--all", "--full-history", "--no-renames", "--format=", "--name-only", "-z")
        pattern = f":(glob)**/{LOCK_FILE}"
        listed = self._git.run("-c", "log.showRoot", "log", "-m", *options, "--", pattern)
        paths = os.fsdecode(listed).split("\0")
        return {self._lock, *(path for path in paths if PurePosixPath(path).name == LOCK_FILE)}

    def _with_this_project(self, commits: Mapping[str, float], lock: str) -> dict[str, float]:
        """Return the `commits` in which the `casm.toml` beside `lock` has this project's name."""
        path = PurePosixPath(lock).with_name(CONFIG_FILE)
        files = self._git.ids([f"{commit}:{path}" for commit in commits])
        distinct = list(filter(None, set(files)))
        names_us = re.compile(rf"""name\s*=\s*["']{re.escape(self._name)}["']""".encode()).search
        texts = zip(distinct, self._git.contents(distinct), strict=True)
        ours = {file for file, text in texts if names_us(text)}
        pairs = zip(commits, files, strict=True)
        return {commit: commits[commit] for commit, file in pairs if file in ours}
