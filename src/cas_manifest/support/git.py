"""Reading files from git's history. Nothing here writes to a repository."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from cas_manifest.errors import InvalidInputError
from cas_manifest.support.local_paths import work_tree

# git sets these for its hooks, with paths that are wrong from any other folder.
_SET_FOR_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_SECONDS_FOR_A_NAME = 5.0


class Repository(NamedTuple):
    """The git repository whose work tree has its root at `top`."""

    top: Path

    @classmethod
    def around(cls, folder: Path) -> Self:
        if top := work_tree(str(folder)):
            return cls(top)
        raise InvalidInputError(f"This needs git's history, and {folder} is in no git repository.")

    def run(
        self, *arguments: str, given: str = "", timeout: float | None = None, search: bool = False
    ) -> bytes:
        """Run git with `given` as its standard input, and return its output.

        Put text from users in `given`, never in `arguments`, where git could take it for an option.
        With `search`, exit code 1 is no failure: it means that git found nothing.
        """
        import subprocess

        try:
            done = subprocess.run(
                ["git", "--no-optional-locks", "-C", self.top, *arguments],
                input=os.fsencode(given),
                capture_output=True,
                timeout=timeout,
                env={key: value for key, value in os.environ.items() if key not in _SET_FOR_HOOKS},
            )
        except FileNotFoundError:
            raise InvalidInputError("This needs git, which is not installed.") from None
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"git gave no answer in {timeout} s.") from None
        if done.returncode and not (search and done.returncode == 1):
            cause = os.fsdecode(done.stderr).strip().partition("\n")[0]
            raise InvalidInputError(f"git cannot read the repository in {self.top}: {cause}")
        return done.stdout

    def words(self, *arguments: str, given: str = "") -> list[str]:
        return os.fsdecode(self.run(*arguments, given=given)).split()

    @property
    def is_shallow(self) -> bool:
        return self.words("rev-parse", "--is-shallow-repository") == ["true"]

    def merge_bases(self, one: str, other: str) -> list[str]:
        """Return the ids of the latest commits that two commits, given by id, both descend from."""
        # `merge-base` would fail where there is none. This lists them with a leading `^`.
        return [word[1:] for word in self.words("rev-parse", f"{one}...{other}") if word[0] == "^"]

    def ids(self, names: Sequence[str]) -> list[str | None]:
        """Return git's id for each name, such as `HEAD:casm.lock`, or None if it has none."""
        if bad := [name for name in names if set(name) & set("\0\n\r")]:
            raise InvalidInputError(f"git cannot be asked for {bad[0]!r}, which is not one line.")
        given = "".join(f"{name}\n" for name in names)
        answers = self.run("cat-file", "--batch-check=%(objectname)", given=given).splitlines()
        return [None if b" " in answer else answer.decode() for answer in answers]

    def contents(self, ids: Sequence[str]) -> list[bytes]:
        """Return the content of each git object in `ids`, in the same order."""
        given = "".join(f"{object_id}\n" for object_id in ids)
        answer, start, found = self.run("cat-file", "--batch=%(objectsize)", given=given), 0, []
        for _ in ids:
            end = answer.index(b"\n", start) + 1
            size = int(answer[start:end])
            found.append(answer[end : end + size])
            start = end + size + 1
        return found


@lru_cache(maxsize=1)
def author(folder: str) -> str | None:
    """Return the `Name <email>` that a commit in `folder` would get. None if git must guess."""
    try:
        line = Repository(Path(folder)).run(
            "-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT", timeout=_SECONDS_FOR_A_NAME
        )
    except (InvalidInputError, OSError):
        return None
    return line[: line.rfind(b">") + 1].decode(errors="replace")


def in_main_work_tree(folder: Path) -> Path:
    """Map a folder in a `git worktree` checkout to the same folder in the main checkout.

    Any other folder is returned unchanged.
    """
    if (top := work_tree(str(folder))) and (top / ".git").is_file():
        private = top / os.fsdecode((top / ".git").read_bytes()).removeprefix("gitdir:").strip()
        if (pointer := private / "commondir").is_file():
            common = (private / os.fsdecode(pointer.read_bytes()).strip()).resolve()
            if common.name == ".git":
                return common.parent / folder.relative_to(top)
    return folder
