"""A cache of the ids of local files, so that an unchanged file is not read again."""

import hashlib
import marshal
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from cas_manifest.format.layout import Layout
from cas_manifest.settings import Settings
from cas_manifest.store.stored import Stored

_COARSEST_TICK_NS = 2 * 10**9
_BYTES_WORTH_REMEMBERING = 2**20
_BYTES_THAT_A_FILE_COSTS = 4096
# A put holds the old cache and the new one in memory, and must stay under 300 MiB.
_MOST_SMALL_FILES = 100_000
_STAMP_BYTES = 16
_CHECK_BYTES = 4


class KnownFiles:
    """The cached ids of the files under one path.

    A file's stamp is a hash of its name, inode, size and times. To save memory, stamps and ids are
    packed end to end in byte strings (buckets), and a stamp's first bits choose its bucket.
    """

    def __init__(self, path: str, layout: Layout, *, rehash: bool = False) -> None:
        self._place = f"{layout.algorithm} {os.path.abspath(path)}"
        self._id_bytes = layout.digest_length // 2
        self._before: dict[int, bytes] | None = {} if rehash else None
        self._now: dict[int, bytearray] = {}
        self._worth = self._small = 0
        self._has_news = False

    def look_up(
        self, file: str, status: os.stat_result | None = None
    ) -> tuple[bytes | None, Stored | None]:
        """Return (cache key, blob) for `file`. The blob, with its id, is None unless it is cached.

        Call this before reading the file, and pass the key to `keep` afterwards. The key is None if
        the file changed too recently to cache: another change could leave the same timestamps.
        """
        try:
            status = status or os.stat(file)
        except OSError:
            return None, None
        stamp = _stamp(file, status)
        if self._before is None:
            self._before = self._read()
        bucket = self._before.get(_bucket(stamp), b"")
        if (at := bucket.find(stamp)) >= 0:
            digest = bucket[at + _STAMP_BYTES :][: self._id_bytes]
            return stamp, Stored(digest.hex(), "", status.st_size, packed=True)
        if max(status.st_ctime_ns, status.st_mtime_ns) >= time.time_ns() - _COARSEST_TICK_NS:
            return None, None
        self._has_news = True
        return stamp, None

    def keep_written(self, file: str, stored: Stored, private_until: os.stat_result) -> None:
        """Cache the id of a file that we wrote in a private folder and then moved into place.

        `private_until` is the `os.stat` of something touched just before the move. If the file's
        mtime is not earlier, another program may have changed it, so it is not cached.
        """
        status = os.lstat(file)
        if status.st_dev == private_until.st_dev and status.st_mtime_ns < private_until.st_mtime_ns:
            self._has_news = True
            self.keep(_stamp(file, status), stored)

    def keep(self, stamp: bytes | None, stored: Stored) -> None:
        self._small += stored.size < _BYTES_WORTH_REMEMBERING
        is_wanted = self._small <= _MOST_SMALL_FILES or stored.size >= _BYTES_WORTH_REMEMBERING
        if stamp and is_wanted:
            bucket = self._now.setdefault(_bucket(stamp), bytearray())
            bucket.extend(stamp + bytes.fromhex(stored.id))
            self._worth += stored.size + _BYTES_THAT_A_FILE_COSTS

    def save(self) -> None:
        if self._has_news and self._worth >= _BYTES_WORTH_REMEMBERING:
            self._before = None
            data = marshal.dumps(self._now)
            with suppress(OSError):
                self._file().parent.mkdir(parents=True, exist_ok=True)
                with self._file().open("wb") as file:
                    file.writelines([zlib.crc32(data).to_bytes(_CHECK_BYTES), data])

    def _read(self) -> dict[int, bytes]:
        with suppress(OSError, ValueError, EOFError), self._file().open("rb") as file:
            check, data = file.read(_CHECK_BYTES), file.read()
            if zlib.crc32(data) == int.from_bytes(check):  # This also catches a partial write.
                return dict(marshal.loads(data))
        return {}

    def _file(self) -> Path:
        return Path(Settings().cache_folder("files", self._place))


def _stamp(file: str, status: os.stat_result) -> bytes:
    facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    text = b"%d %d %d %d " % facts + os.fsencode(file.rpartition("/")[2])
    return hashlib.blake2b(text, digest_size=_STAMP_BYTES).digest()


def _bucket(stamp: bytes) -> int:
    return stamp[0] << 4 | stamp[1] & 15
