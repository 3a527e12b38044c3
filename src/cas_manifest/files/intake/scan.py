"""Listing a local folder tree that is to be stored or fingerprinted."""

import marshal
import os
import re
import stat
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cas_manifest.errors import SourceError
from cas_manifest.files.file_names import local_name, stored_name
from cas_manifest.files.ignore_files import IGNORE_FILE, file_that_ignores, rules_above, rules_in
from cas_manifest.files.scratch import PREFIX, is_staging
from cas_manifest.format.shapes import Entry
from cas_manifest.support.ignoring import Rules, ignored_by, rules_of
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.parallel import batched
from cas_manifest.support.progress import Meter
from cas_manifest.support.streams import unreadable
from cas_manifest.support.text import counted, some_of
from cas_manifest.support.waiting import log

_ENTRIES_PER_BLOCK = 10_000
_RARELY_DATA = frozenset({".git", "__pycache__"})


@dataclass(slots=True)
class Folder:
    """A local folder's listing. A subfolder entry's `target` is its index in `Scan.folders`."""

    path: str
    blocks: list[bytes] = field(default_factory=list)
    """The entries, serialized with `marshal`, which takes a sixth of the memory of objects."""
    files: int = 0
    size: int = 0
    height: int = 0

    def entries(self) -> Iterator[Entry]:
        for block in self.blocks:
            yield from map(Entry._make, marshal.loads(block))

    def take_entries(self) -> Iterator[Entry]:
        while self.blocks:
            yield from map(Entry._make, marshal.loads(self.blocks.pop(0)))


@dataclass
class Scan:
    """The result of listing a tree. In `folders`, each folder comes after its parent."""

    folders: list[Folder]
    files: int = 0
    size: int = 0
    outward_links: list[str] = field(default_factory=list)
    """The symlinks that lead to something outside the tree."""
    rarely_data: list[str] = field(default_factory=list)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    """What each .casmignore file left out."""
    above: list[Rules] = field(default_factory=list)
    """The rules of the .casmignore files above the tree."""

    def warn(self) -> None:
        """Warn of ignored files, of folders such as .git, and of symlinks that leave the tree."""
        root, files_above = self.folders[0].path, {rules.file for rules in self.above}
        for file, paths in self.ignored.items():
            message = f"Left out {some_of(paths)}, as {file!r} says."
            if file in files_above:
                # The caller may not know of that file, and the log is silent until it is set up.
                warnings.warn(message, stacklevel=1)
            else:
                log.warning("%s", message)
        if self.above and (ignoring := file_that_ignores(root, self.above)):
            message = f"{ignoring!r} ignores {root!r}, which is stored because it was named."
            warnings.warn(message, stacklevel=1)
        if self.rarely_data:
            log.warning(
                "This takes %s too. `--exclude` or a .casmignore file leaves things out.",
                some_of(self.rarely_data),
            )
        if self.outward_links:
            log.warning(
                "Stored only the link, not the data, for %s leading out of the folder, such as %r. "
                "`casm put --follow-symlinks` stores the data.",
                counted(len(self.outward_links), "symlink"),
                min(self.outward_links),
            )


def path_text(path: object) -> str:
    return local_path(path, error=SourceError)


def is_folder(path: object) -> bool:
    """Return True for a folder and False for a regular file, following symlinks. Else raise."""
    text = path_text(path)
    try:
        mode = os.stat(text).st_mode
    except (OSError, ValueError) as error:
        raise unreadable(repr(text), error) from error
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise _special(text, mode, "To store what it gives, pipe that to `casm put -`.")
    return stat.S_ISDIR(mode)


def scan_tree(
    path: object,
    store_folder: str,
    meter: Meter,
    *,
    follow_symlinks: bool,
    exclude: Sequence[str] | None = (),
    without_git: bool = False,
) -> Scan:
    """List everything under `path`, except the store's own folder and unfinished writes.

    It also leaves out whatever matches `exclude`, or a .casmignore file in the folder or above it.
    With `exclude=None`, .casmignore files do not apply.
    """
    root = path_text(path)
    if not is_folder(root):
        raise SourceError(f"{root!r} is a file, not a folder. Store it as a File.")
    scan = Scan([Folder(root)], above=[] if exclude is None else rules_above(root))
    # A shell completes a path as ./sub, which git would match with nothing.
    patterns = [re.sub(r"^(!?)\./", r"\1/", pattern) for pattern in exclude or ()]
    excluded = [rules_of(os.path.join(root, ""), patterns)] if patterns else []
    real_root = os.path.join(os.path.realpath(root), "")
    store = os.stat(store_folder) if os.path.isdir(store_folder) else None
    if store and os.path.samestat(os.stat(root), store):
        raise SourceError(
            f"{root!r} is the store's own folder. `casm copy` moves artifacts between stores."
        )
    # For each unread folder: the .casmignore rules above it, and the folders that lead to it.
    inherited = deque([(scan.above, [os.stat(root)])])

    def counts_as_folder(path: str) -> bool:
        return os.path.isdir(path) and (follow_symlinks or not os.path.islink(path))

    def read(path: str, file_rules: list[Rules], parents: list[os.stat_result]) -> Iterator[Entry]:
        try:
            inside = os.path.join(path, "")
            names = sorted(map(stored_name, os.listdir(path)))
            if exclude is not None and IGNORE_FILE in names:
                file_rules = rules_in(inside) + file_rules
            rules = excluded + file_rules  # Earlier rules take precedence.
            for name in names:
                path = inside + local_name(name)
                if rules and (by := ignored_by(rules, path, is_folder=counts_as_folder(path))):
                    if by.file:
                        scan.ignored.setdefault(by.file, []).append(path)
                    continue
                if without_git and name.lower() == ".git":
                    log.warning("Left out %r, which is git's.", path)
                    continue
                if name in _RARELY_DATA:
                    scan.rarely_data.append(path)
                if name.startswith(PREFIX) and is_staging(path):
                    log.warning("Left out %r, which an unfinished casm command wrote.", path)
                    continue
                status = os.stat(path, follow_symlinks=follow_symlinks)
                mode = status.st_mode
                if stat.S_ISREG(mode):
                    scan.files, scan.size = scan.files + 1, scan.size + status.st_size
                    yield Entry(name, "file", None, status.st_size, bool(mode & stat.S_IXUSR))
                elif stat.S_ISLNK(mode):
                    leads_out = not f"{os.path.realpath(path)}/".startswith(real_root)
                    if leads_out and os.path.exists(path):
                        scan.outward_links.append(path)
                    yield Entry(name, "symlink", stored_name(os.readlink(path)))
                elif not stat.S_ISDIR(mode):
                    raise _special(path, mode, "Remove it, or move it out of the folder.")
                elif store and os.path.samestat(status, store):
                    log.warning("Left out %r, which is the store's own folder.", path)
                elif follow_symlinks and any(os.path.samestat(status, up) for up in parents):
                    raise SourceError(
                        f"{path!r} leads back to a folder that holds it, so it cannot be "
                        "followed. Remove it, or store symlinks as links."
                    )
                else:
                    scan.folders.append(Folder(path))
                    inherited.append((file_rules, [*parents, status]))
                    yield Entry(name, "folder", len(scan.folders) - 1)
        except SourceError:
            raise
        except OSError as error:
            raise unreadable(repr(path), error) from error

    for folder in scan.folders:  # The list grows as it is read.
        for block in batched(read(folder.path, *inherited.popleft()), _ENTRIES_PER_BLOCK):
            folder.blocks.append(marshal.dumps(list(map(tuple, block))))
            meter.add(len(block))
    return scan


def _special(path: str, mode: int, way_out: str) -> SourceError:
    kind = {stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}.get(stat.S_IFMT(mode), "device")
    return SourceError(f"{path!r} is a {kind}, which cannot be stored. {way_out}")
