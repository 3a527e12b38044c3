"""Describing a local path as a short text (its state), to tell later whether it has changed.

States are stored in traces, so their spelling is fixed: `absent`, `folder`, `other`, `link TARGET`,
`file`, `file SIZE`, `any`, `unreadable`, `unknown`, `private KEY HASH`, or the first 32 digits of a
blob's id, followed by ` executable` if the file is.
"""

import hashlib
import hmac
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from cas_manifest.errors import SourceError
from cas_manifest.files.intake.fingerprints import fingerprint
from cas_manifest.files.intake.known import KnownFiles
from cas_manifest.queries.dependencies import NOT_THERE, IncomparableError, digest
from cas_manifest.settings import Settings
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored

ANYTHING, FOLDER, FILE, LINK, OTHER = "any", "folder", "file", "link", "other"
PRIVATE, UNREADABLE, UNKNOWN = "private", "unreadable", "unknown"
_NEED_NO_CONTENT = (ANYTHING, NOT_THERE, FOLDER, FILE, LINK, OTHER, UNKNOWN)
_LARGE_BYTES = 2**20
HASH_DIGITS = 32
_KEY_BYTES = 32


def blobs_in(store: Store, folder: str, names: Iterable[str]) -> dict[str, Stored]:
    """Hash the files `names` in `folder`. Return {name: id and size} for the readable ones."""
    # Use a separate cache of ids, so as not to overwrite the one that `put` keeps for the folder.
    known, blobs = KnownFiles(f"{folder}/<read>", store.layout), {}
    for name in names:
        path = f"{folder}/{name}"
        with suppress(OSError, SourceError):
            stamp, blob = known.look_up(path)
            if blob is None and os.path.getsize(path) >= _LARGE_BYTES:
                found = fingerprint(store, path)
                blob = Stored(found.fingerprint, "", found.size)
            elif blob is None and os.path.isfile(path):
                data = Path(path).read_bytes()
                blob = Stored.of(data, store.layout)
            if blob:
                known.keep(stamp, blob)
                blobs[name] = blob
    known.save()
    return blobs


def content_state(path: str, blob_id: str, *, private: bool = False) -> str:
    """Return the text that records a file's content: its hash, and whether it is executable.

    If `private`, return a hash made with this user's secret key, so nobody can guess the bytes.
    """
    if not private:
        return blob_id[:HASH_DIGITS] + " executable" * os.access(path, os.X_OK)
    key = _private_key()
    return f"{PRIVATE} {digest(key)[:8]} {digest(hmac.digest(key, blob_id.encode(), 'sha256'))}"


def _private_key() -> bytes:
    """Return this user's random key for hashing secret files. If it is lost, steps run again."""
    file = Path(Settings().cache_folder("keys", "private files"))
    with suppress(OSError):
        if len(key := file.read_bytes()) == _KEY_BYTES:
            return key
    key = os.urandom(_KEY_BYTES)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(key)
    return key


def kind_state(path: str) -> str:
    """Describe a path without reading it: absent, a folder, a file's size or a link's target."""
    try:
        status = os.lstat(path)
    except OSError:
        return NOT_THERE
    if stat.S_ISREG(status.st_mode):
        return f"{FILE} {status.st_size}"
    if stat.S_ISLNK(status.st_mode):
        return f"{LINK} {os.readlink(path)}"
    return FOLDER if stat.S_ISDIR(status.st_mode) else OTHER


def is_content(state: str) -> bool:
    return not state.startswith(_NEED_NO_CONTENT)


def differing(store: Store, folder: str, states: Mapping[str, str]) -> list[str]:
    """Return the names in `folder` that have changed. `states` has their recorded states."""
    blobs = blobs_in(store, folder, (name for name in states if is_content(states[name])))

    def matches(name: str, state: str) -> bool:
        path = f"{folder}/{name}"
        if blob := blobs.get(name):
            now = content_state(path, blob.id, private=state.startswith(PRIVATE))
            if state.startswith(PRIVATE) and now.split()[:2] != state.split()[:2]:
                raise IncomparableError(f"{path} is private, and another machine recorded it.")
            return now == state
        now = kind_state(path)
        return state in (now, ANYTHING) or (state in (FILE, UNREADABLE) and now.startswith(FILE))

    return [name for name, state in states.items() if not matches(name, state)]


def module_names(names: Iterable[str], wanted: Collection[str] | None) -> list[str]:
    """Return the file and folder `names` that Python could import as one of `wanted`.

    If `wanted` is None, any module counts.
    """
    return sorted(
        name
        for name in names
        if (stem := name.partition(".")[0]).isidentifier()
        and (name.endswith((".py", ".pyc", ".so")) or name == stem)
        and (wanted is None or stem in wanted)
    )


def program_state(store: Store, name: str) -> str:
    """Return a hash of the program that PATH finds for `name`, whatever its location."""
    if not (found := shutil.which(name)):
        return NOT_THERE
    path, setting = os.path.realpath(found), os.path.dirname(found) + "/../pyvenv.cfg"
    try:
        body = launcher_body(path)
        content = fingerprint(store, path).fingerprint if body is None else body
    except (OSError, SourceError):
        return UNREADABLE
    return digest(content, str(os.path.exists(setting)))


def launcher_body(path: str) -> str | None:
    """Return the hash of a Python script such as `bin/pip`, or None for any other file.

    The `#!` line is left out, because it differs between environments.
    """
    with open(path, "rb") as file:
        line = file.readline(1000)
        is_launcher = line.startswith(b"#!/") and b"/bin/python" in line
        return hashlib.file_digest(file, "sha256").hexdigest() if is_launcher else None


def prefix_of(program: str) -> str | None:
    """Return the folder in which `program` is installed, or None if it is not on PATH.

    For `/app/venv/bin/python`, that is `/app/venv`.
    """
    found = shutil.which(program)
    return found and os.path.dirname(os.path.realpath(os.path.dirname(found))).rstrip("/")
