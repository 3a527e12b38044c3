"""Choosing which files are stored as a step's source code, and noting why others are left out."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from cas_manifest.files.file_names import stored_name
from cas_manifest.files.intake.storing import FileContent, read_content
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import CELLS, HIDDEN, OUTSIDE
from cas_manifest.masking.secrets import Secrets, masked
from cas_manifest.provenance.source.git import ignored_files
from cas_manifest.support.ignoring import Rules, ignored_by, read_lines, rules_of
from cas_manifest.support.local_paths import work_tree
from cas_manifest.support.text import format_bytes, printable, some_of
from cas_manifest.support.waiting import log

MOST_BYTES_IN_A_FILE = 4 * 2**20
MOST_BYTES = 32 * 2**20
MOST_FILES = 10_000
_MOST_GAPS = 100
holds_variables = re.compile(r"(?s)(.*/)?(\.env(rc|[._-][^/]*)?|[^/]*\.env)(/.*)?").fullmatch
_TOO_LARGE = "past the size limit"
_IGNORED = "ignored"
TYPED = "not in a file"
UNTRACKED = "not tracked by git"
HOLDS_A_SECRET = "holds a secret"


class Source:
    """The source files to store with one run, keyed by path relative to the project's `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.files: dict[str, FileContent] = {}
        self.gaps: dict[str, str] = {}
        """Maps a file's name to why it was left out, or may differ from the code that ran."""
        self._size = 0
        self._reported: set[str] = set()

    def name_of(self, path: str, otherwise: str = "") -> str:
        """Return the name to store `path` under, which is normally its path relative to `root`.

        A file outside the project goes in the folder `OUTSIDE`, as `otherwise` or its base name.
        """
        inside = os.path.join(self.root, "")
        if path.startswith(inside):
            return stored_name(path[len(inside) :])
        return stored_name(f"{OUTSIDE}/{otherwise or os.path.basename(path)}")

    def add(
        self,
        names: Mapping[str, str],
        read: Callable[[str], FileContent] = read_content,
        *,
        tracked: bool = False,
        aliases: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Read and add the files in `names`, which maps each path to the name to store it under.

        A file that is too big or that git ignores goes into `gaps` instead. `aliases` gives a
        file's other paths, through symlinks, to check too. `tracked` skips the check with git.
        """
        fresh = {
            path: name
            for path, name in names.items()
            if name not in self.files and name not in self.gaps
        }
        spellings = {path: (path, *(aliases or {}).get(path, ())) for path in fresh}
        ignored = set() if tracked else self.ignored(chain(*spellings.values()))
        for path, name in fresh.items():
            if ignored.intersection(spellings[path]) or holds_variables(name):
                self.gaps[name] = _IGNORED
            elif not self._has_room(size_of(path)):
                self.gaps[name] = _TOO_LARGE
            else:
                try:
                    self.keep(name, read(path))
                except OSError as error:
                    self.gaps[name] = f"unreadable: {error.strerror}"

    def keep(self, name: str, content: FileContent) -> None:
        self._size -= len(self.files.pop(name).data) if name in self.files else 0
        if self._has_room(len(content.data)):
            self.files[name] = content
            self._size += len(content.data)
        else:
            self.gaps[name] = _TOO_LARGE

    def _has_room(self, size: int) -> bool:
        room = min(MOST_BYTES_IN_A_FILE, MOST_BYTES - self._size)
        return size <= room and len(self.files) < MOST_FILES

    def without_secrets(self, secrets: Secrets) -> dict[str, FileContent]:
        """Return the files that are safe to store, and list those with a secret in `gaps`.

        Notebook cells are kept, with their secrets masked. `self.files` is not changed, so the step
        cache still notices an edit to any file.
        """
        storable = {}
        for name, content in list(self.files.items()):  # Another thread may be adding one.
            text = content.data.decode(errors="replace")
            spans = secrets.find_in_source(text)
            if name == CELLS:
                text = masked(text, spans)
                storable[name] = FileContent(text.encode())
                if HIDDEN in text:
                    self.gaps[name] = f"{HOLDS_A_SECRET}, which is masked"
            elif spans:
                line = text.count("\n", 0, spans[0][0]) + 1
                self.gaps[name] = f"{HOLDS_A_SECRET} in line {line}"
            else:
                storable[name] = content
        return storable

    def stated_gaps(self) -> dict[str, str]:
        """Return {file name: why it was left out or may be stale}, to store in the Run.

        Only the first 100 files are listed. One more entry counts the rest.
        """
        gaps = sorted(self.gaps.items())
        rest = {"...": f"and {len(gaps) - _MOST_GAPS:,} more"} if len(gaps) > _MOST_GAPS else {}
        return dict(gaps[:_MOST_GAPS]) | rest

    def warn_of_gaps(self, scripts: Collection[str | None] = ()) -> None:
        """Warn once of each file left out. Skip git-ignored files, unless they are in `scripts`."""
        by_reason = defaultdict(list)
        for name, reason in sorted(self.gaps.items()):
            if name not in self._reported and (reason not in (_IGNORED, TYPED) or name in scripts):
                self._reported.add(name)
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            if reason == _TOO_LARGE:
                reason += (
                    f" of {format_bytes(MOST_BYTES_IN_A_FILE)} a file, and "
                    f"{format_bytes(MOST_BYTES)} or {MOST_FILES:,} files in all"
                )
            message = f"The run's source is not whole: {some_of(names)} ({reason})."
            warnings.warn(message, stacklevel=1)

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Return those of the absolute `paths` that .gitignore rules exclude, even without git."""
        tree_of, by_tree = cache(work_tree), defaultdict(list)
        for path in paths:
            by_tree[tree_of(os.path.dirname(path))].append(path)
        ignored: set[str] = set()
        for tree, group in by_tree.items():
            found = ignored_files(tree, group) if tree else None
            ignored.update(_ignored_without_git(group, tree) if found is None else found)
        return ignored


def warn_of_secret_source(run: StoredRun) -> None:
    """Warn, before a redo, of source files that were left out because they hold a secret."""
    gaps = run.source_gaps.items()
    if names := [f"{name} ({why})" for name, why in gaps if str(why).startswith(HOLDS_A_SECRET)]:
        message = "The source of %s lacks %s. Redo can neither restore that nor see a change in it."
        log.warning(message, printable(run.step), some_of(names))


def size_of(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_size if os.path.isfile(path) else 0
    return 0


def _ignored_without_git(paths: list[str], tree: Path | None) -> list[str]:
    """Apply the .gitignore files above each path, for when git cannot be asked."""

    @cache
    def rules(folder: str) -> list[Rules]:
        parent, inside = os.path.dirname(folder), os.path.join(folder, "")
        above = [] if parent == folder or Path(folder) == tree else rules(parent)
        for name in [".git/info/exclude"] * (Path(folder) == tree) + [".gitignore"]:
            with suppress(OSError):
                lines = read_lines(inside + name)
                above = [rules_of(inside, lines), *above]
        return above

    @cache
    def is_out(path: str, is_folder: bool) -> bool:
        folder = os.path.dirname(path)
        if folder == path:
            return False
        return is_out(folder, True) or bool(ignored_by(rules(folder), path, is_folder=is_folder))

    return [path for path in paths if is_out(path, False)]
