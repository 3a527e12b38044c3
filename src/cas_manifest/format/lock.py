"""The text of `casm.lock`, which pins paths to ids, and the manifest that keeps pins from gc.

git merges the file with its built-in `union` driver, which keeps both sides of a conflict. So that
only changes to the same path can conflict, three rules hold when it is edited:

- A pin lies between two comments, so git never sees it touch a neighbour. They name the path,
  because git can misalign lines that repeat.
- An unpinned path keeps its line, as `removed`. A union would silently undo a deleted line.
- Lines never move. A union of a moved line and a changed one would keep both.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.manifest import Manifest, as_dict, encode_manifest, ref_target
from cas_manifest.format.shapes import LOCK, shape_of

CONFIG_FILE, PERSONAL_FILE, LOCK_FILE = "casm.toml", "casm.local.toml", "casm.lock"
IMPORTED_FILE = "casm.imported"
OWN_FOLDER = ".casm"
"""The folder in a project that git ignores. By default it holds the store."""
EMPTY_LOCK = "# The data of this commit. `casm add` edits this file.\n\n"

_REMOVED = "removed"
_PIN = re.compile(rf'\s*("(?:[^"\\]|\\.)*")\s*=\s*"([0-9a-f]{{32,128}}|{_REMOVED})"\s*(?:#.*)?')
_MARKER = re.compile(r"([<=>|])\1{6}(?:\s|$)")
_RESERVED = {
    *(".git", "git~1", ".gitattributes", ".gitignore", ".gitmodules"),
    *(CONFIG_FILE, PERSONAL_FILE, LOCK_FILE, IMPORTED_FILE, OWN_FOLDER),
}


class Pin(NamedTuple):
    """A path in a project, and the id of its data. The path is relative to the project's root."""

    path: str
    id: str


def lines_of(data: bytes, source: str) -> list[str]:
    """Split one of a project's files into lines. Raise at a conflict marker or a bad byte."""
    try:
        lines = re.split(r"\r\n?|\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{source}, line {number}: save this file as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if _MARKER.match(line):
            raise InvalidInputError(
                f"{source}, line {number}: git left a conflict marker. Keep the lines that you "
                "want from both sides, and delete the markers."
            )
    return lines


def check_path(path: str) -> None:
    """Raise if `path` leaves the project, has unsafe characters, or names a git or casm file."""
    for part in path.split("/"):
        # Some file systems ignore case, invisible characters, and dots or spaces at the end.
        seen = "".join(char for char in part if unicodedata.category(char) != "Cf")
        if part in ("", ".", ".."):
            reason = "a pinned path lies below the project's folder, with no `.` or `..` in it"
        elif re.search(r"[\\\x00-\x1f\x7f\ud800-\udfff]", part):
            reason = "it has a backslash, a control character or a byte that is not UTF-8"
        elif seen.casefold().rstrip(". ") in _RESERVED:
            reason = f"the name {part!r} belongs to git or casm"
        else:
            continue
        raise InvalidInputError(f"{path!r} cannot be pinned: {reason}.")


def parse_lock(data: bytes, source: str = LOCK_FILE) -> dict[str, str]:
    """Parse a lock file into {path: id}, sorted. Raise at a malformed or conflicting line."""
    first: dict[str, tuple[int, str]] = {}
    for number, (path, value) in _numbered(lines_of(data, source), source):
        if first.setdefault(path, (number, value))[1] != value:
            raise InvalidInputError(
                f"{source}, lines {first[path][0]} and {number}: {path!r} has two values, as when "
                "both sides of a merge changed it. Delete the line that you do not want, "
                "or combine them with `casm merge PATH`."
            )
    pins = {path: value for path, (_, value) in sorted(first.items()) if value != _REMOVED}
    for path in pins:
        if outer := holder_of(path.rpartition("/")[0], pins):
            raise InvalidInputError(
                f"{source}, lines {first[outer][0]} and {first[path][0]}: {path!r} lies in "
                f"{outer!r}, and only one of them can be pinned."
            )
    return pins


def pins_mentioned(data: bytes) -> set[Pin]:
    """Return every readable pin in a lock file, skipping conflict markers and bad lines."""
    lines = re.split(r"\r\n?|\n", data.decode("utf-8-sig", "replace"))
    return {pin for pin in map(_pin_in, lines) if pin and pin.id != _REMOVED}


def holder_of(path: str, pins: Mapping[str, str]) -> str | None:
    """Return the pinned path that is `path` or a folder above it, or None."""
    places = map(str, (PurePosixPath(path), *PurePosixPath(path).parents))
    return next((place for place in places if place in pins), None)


def overlap(one: str, other: str) -> bool:
    """Whether two paths are equal, or one lies in the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def edit_lock(data: bytes, changes: Mapping[str, str | None]) -> bytes:
    """Return a lock's text with each path in `changes` pinned to its id, or unpinned for None."""
    lines = [*"\n".join(lines_of(data, LOCK_FILE)).rstrip().split("\n"), ""]
    found = list(_numbered(lines, LOCK_FILE))
    for number, (path, _) in found:
        if path in changes:
            lines[number - 1] = _line(path, changes[path] or _REMOVED)
    # A new pin goes before the comment that opens the first later path.
    gaps = [(number - 2, pin.path) for number, pin in found if lines[number - 2] == f"# {pin.path}"]
    added: defaultdict[int, list[str]] = defaultdict(list)
    for path in sorted(changes.keys() - {pin.path for _, pin in found}):
        if target := changes[path]:
            check_path(path)
            gap = next((index for index, later in gaps if later > path), len(lines))
            added[gap] += [f"# {path}", _line(path, target), f"# end of {path}", ""]
    for gap in sorted(added, reverse=True):
        lines[gap:gap] = added[gap]
    edited = "".join(f"{line}\n" for line in lines).encode()
    parse_lock(edited)
    return edited


def values_of(data: bytes, path: str) -> list[str | None]:
    """Return the different ids that a lock has for `path`, in order. None stands for `removed`."""
    found = _numbered(lines_of(data, LOCK_FILE), LOCK_FILE)
    values = dict.fromkeys(pin.id for _, pin in found if pin.path == path)
    return [None if value == _REMOVED else value for value in values]


def settle_lock(data: bytes, path: str, target: str | None) -> bytes:
    """Return a lock's text with one line for `path`. Other paths may still have several."""
    lines = lines_of(data, LOCK_FILE)
    first, *others = (number for number, pin in _numbered(lines, LOCK_FILE) if pin.path == path)
    lines[first - 1] = _line(path, target or _REMOVED)
    return "\n".join(line for number, line in enumerate(lines, 1) if number not in others).encode()


def _line(path: str, value: str) -> str:
    return f'{json.dumps(path, ensure_ascii=False)} = "{value}"'


def _pin_in(line: str) -> Pin | None:
    try:
        return Pin(json.loads(match[1]), match[2]) if (match := _PIN.fullmatch(line)) else None
    except ValueError:
        return None


def _numbered(lines: list[str], source: str) -> Iterator[tuple[int, Pin]]:
    """Yield (line number, pin) for each line that is not empty or a comment."""
    for number, line in enumerate(lines, 1):
        if line.lstrip()[:1] in ("", "#"):
            continue
        try:
            if (pin := _pin_in(line)) is None:
                raise InvalidInputError('expected "PATH" = "ID", with a whole id.')
            check_path(pin.path)
        except InvalidInputError as error:
            raise InvalidInputError(f"{source}, line {number}: {error}") from None
        yield number, pin


def encode_lock(project: str, pins: Iterable[Pin]) -> bytes:
    """Encode `pins` as a manifest with a Ref to each pinned id, so that gc can keep their data.

    `pins` may include several versions of one path.
    """
    entries = [{"path": path, "ref": {"hash_str": target}} for path, target in sorted(pins)]
    return encode_manifest(LOCK, {"name": project, "entries": entries})


def pins_of(manifest: Manifest | None, digest_length: int) -> set[Pin] | None:
    """Return the pins in a manifest that `encode_lock` made, or None for any other object."""
    shape = shape_of(manifest)
    if shape.type != LOCK:
        return None
    entries = map(as_dict, shape.field("entries", list) or ())
    pairs = ((entry.get("path"), ref_target(entry.get("ref"), digest_length)) for entry in entries)
    return {Pin(str(path), target) for path, target in pairs if target}
