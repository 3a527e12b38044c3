"""Remembering which data versions are checked out, and keeping that data out of git.

Two files make git ignore a path. The project's `.gitignore` is committed, so it holds in every
clone. git's own `info/exclude` does not change with the branch, so it covers the time between
`git checkout` and `casm checkout`, when the data of the earlier commit is still there.
"""

import codecs
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from cas_manifest.config import read_own_file
from cas_manifest.errors import InvalidInputError
from cas_manifest.files.copies import note_copy
from cas_manifest.files.file_names import local_name
from cas_manifest.files.scratch import staging_file_name
from cas_manifest.format.lock import OWN_FOLDER, check_path
from cas_manifest.project.comparing import is_within, parents_of
from cas_manifest.project.project import Project
from cas_manifest.support.git import Repository
from cas_manifest.support.local_paths import work_tree
from cas_manifest.support.text import some_of

_HELD = "held.json"
_EXCLUDED = re.compile(rb'(?m)^# casm keeps these rules for the data in (".*")\n(?:/.*\n)*# end\n')


class WorkTree:
    """One checkout of a project: which data versions are on disk, and git's rules to ignore them.

    Here a `path` is relative to the project's root, as in `casm.lock`, and a `place` is absolute.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self.root = str(project.root)
        self._git = Repository(top) if (top := work_tree(self.root)) else None

    def place(self, path: str) -> str:
        return f"{self.root}/{local_name(path)}"

    def path(self, place: str) -> str:
        return place[len(self.root) + 1 :]

    def named(self, places: Iterable[str]) -> str:
        return some_of(sorted(map(self.path, places)))

    def locate(self, path: str) -> str:
        """Return `path` made absolute. Raise if a write there could land outside the project."""
        place = str(self._project.locate(path))
        for folder in (self.place(parent) for parent in parents_of(path)):
            if os.path.lexists(folder) and not os.path.isdir(folder):
                raise InvalidInputError(f"{path!r} cannot be pinned: {folder!r} is not a folder.")
            if os.path.lexists(f"{folder}/.git"):
                raise InvalidInputError(
                    f"{path!r} cannot be pinned: it lies in another git repository, {folder!r}."
                )
        return place

    def tracked(self, paths: Collection[str]) -> set[str]:
        """Return the absolute paths of the files and submodules in `paths` that git tracks."""
        return self._listed(paths, "--cached")

    def unignored(self, paths: Collection[str]) -> set[str]:
        """Return the untracked files in `paths` that git does not ignore, as after a `!` rule."""
        return self._listed(paths, "--others", "--exclude-standard")

    def _listed(self, paths: Collection[str], *options: str) -> set[str]:
        if not (self._git and paths):
            return set()
        words = ("--literal-pathspecs", "ls-files", "-z", *options, "--", *map(self.place, paths))
        names = os.fsdecode(self._git.run(*words)).split("\0")[:-1]
        return {f"{self._git.top}/{name}" for name in names}

    def refuse_tracked(self, paths: Iterable[str], tracked: Collection[str]) -> None:
        for place in map(self.place, paths):
            if both := [at for at in tracked if is_within(at, place) or is_within(place, at)]:
                raise InvalidInputError(
                    f"git tracks {self.named(both)}, so casm cannot hold {self.path(place)!r}. "
                    "Nothing was changed. `git rm -r --cached PATH` hands a path over to casm, and "
                    "`casm add --unpin PATH` to git."
                )

    def held(self) -> dict[str, str]:
        """Return {path: id} as last added or checked out here, or {} if that record is lost."""
        with suppress(ValueError, AttributeError, RecursionError):
            pins = json.loads(read_own_file(self._project.root / OWN_FOLDER / _HELD))
            for path, _ in pins.items():
                check_path(path)
            return {path: str(target) for path, target in pins.items()}
        return {}

    def hold(self, changes: Mapping[str, str | None]) -> None:
        """Record which id is now on disk at each path, and have git ignore those paths.

        None forgets a path. Call this inside `exclusively`.
        """
        before = self.held()
        pins = {path: target for path, target in {**before, **changes}.items() if target}
        self._exclude(pins)
        for path in changes.keys() & pins.keys():  # A watched command's lineage then leads here.
            note_copy(self._project.store, self.place(path), pins[path])
        if pins != before:
            self._replace(self._project.own_folder() / _HELD, json.dumps(pins).encode())

    def _exclude(self, paths: Collection[str]) -> None:
        if not self._git:
            return
        file = _exclude_file(self._git)

        def unless_outdated(block: re.Match[bytes]) -> bytes:
            """Keep a block of rules only if it belongs to another work tree that still exists."""
            with suppress(ValueError):  # The folder is no longer in a repository.
                if (root := json.loads(block[1])) != self.root and os.path.isdir(root):
                    return block[0] if _exclude_file(Repository.around(Path(root))) == file else b""
            return b""

        text = _EXCLUDED.sub(unless_outdated, before := read_own_file(file))
        if paths:
            title = f"# casm keeps these rules for the data in {json.dumps(self.root)}".encode()
            rules = (_rule(os.path.relpath(self.place(at), self._git.top)) for at in sorted(paths))
            text = _ended(text, b"\n") + b"\n".join([title, *rules, b"# end\n"])
        if text != before:
            file.parent.mkdir(exist_ok=True)
            self._replace(file, text)

    def ignore(self, added: Iterable[str], removed: Iterable[str] = ()) -> None:
        """Add and remove the rules for some paths in the project's `.gitignore`.

        A comment follows each rule, and stays when the rule goes. Without it, git's union merge
        would bring back a removed rule whenever the other branch changed the next line.
        """
        before = read_own_file(file := self._project.root / ".gitignore")
        mark = codecs.BOM_UTF8 if before.startswith(codecs.BOM_UTF8) else b""
        unwanted, newline = set(map(_rule, removed)), b"\r\n" if b"\r\n" in before else b"\n"
        lines = before.removeprefix(mark).splitlines(keepends=True)
        lines = [line for line in lines if line.rstrip(b"\r\n") not in unwanted]
        text, present = b"".join(lines), {line.rstrip(b"\r\n") for line in lines}
        for rule in (rule for rule in map(_rule, added) if rule not in present):
            end = b"# end of " + rule + newline
            start, _, rest = _ended(text, newline).partition(end)
            text = start + rule + newline + end + rest
        if mark + text != before:
            self._replace(file, mark + text)

    @staticmethod
    def _replace(file: Path, data: bytes) -> None:
        staged = file.with_name(staging_file_name())
        try:
            staged.write_bytes(data)
            staged.replace(file)
        finally:
            staged.unlink(missing_ok=True)


def _exclude_file(git: Repository) -> Path:
    answer = os.fsdecode(git.run("rev-parse", "--git-path", "info/exclude"))
    return (git.top / answer.removesuffix("\n")).resolve()


def _rule(path: str) -> bytes:
    """Return the ignore rule that matches just this path. A rule cannot spell a line break."""
    escaped = re.sub(r"[\\*?\[]| \Z", r"\\\g<0>", path)
    return b"/" + re.sub(r"[\r\n]", "[[:cntrl:]]", escaped).encode("utf-8", "surrogateescape")


def _ended(text: bytes, newline: bytes) -> bytes:
    return text + newline if text and not text.endswith(b"\n") else text
