"""An SQLite database as a cache file that is sound as a whole, or is not used.

The file is never changed in place: a new one is renamed over it. So readers need no lock, writers
cannot disturb each other, and a checksum can cover every byte. SQLite itself would not notice a
flipped bit in a row, and would give a wrong answer.
"""

import os
import sqlite3
import tempfile
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

_CHECKSUM_AT = 60  # the header's `user_version`, which SQLite leaves to the application
_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 256 * 1024
_SECONDS_BEFORE_ABANDONED = 3600


def open_sound(path: Path) -> sqlite3.Connection | None:
    """The database, read-only. None if it is absent, unreadable or not as `save` left it."""
    try:
        with open(path, "rb") as file:
            stated, actual = _checksums(file)
        if stated == actual:
            return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
    except (OSError, sqlite3.Error):
        pass
    return None


def save(database: sqlite3.Connection, path: Path) -> None:
    """Replace the file. Where that cannot be done, the next question is only slower."""
    with suppress(OSError, sqlite3.Error):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, staged = tempfile.mkstemp(".tmp", dir=path.parent)
        try:
            with open(descriptor, "r+b") as file:
                _copy(database, Path(staged))
                _, checksum = _checksums(file)
                file.seek(_CHECKSUM_AT)
                file.write(checksum)
            os.replace(staged, path)
        finally:
            Path(staged).unlink(missing_ok=True)
        for leftover in path.parent.glob("*.tmp"):
            if leftover.stat().st_mtime < time.time() - _SECONDS_BEFORE_ABANDONED:
                leftover.unlink()


def _copy(database: sqlite3.Connection, path: Path) -> None:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)) as copy:
        # No sync: what a crash leaves of the file fails its checksum.
        copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        database.backup(copy)


def _checksums(file: IO[bytes]) -> tuple[bytes, bytes]:
    """The checksum that the file states, and the one that its other bytes have."""
    checksum = zlib.crc32(file.read(_CHECKSUM_AT))
    stated = file.read(_CHECKSUM_BYTES)
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return stated, checksum.to_bytes(_CHECKSUM_BYTES)
