"""The hashes by which DVC names files and folders."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cas_manifest.support.streams import Chunk

FOLDER_SUFFIX = ".dir"
_BLOCK_BYTES = 2**20
_SAMPLE_BYTES = 512
_TEXT_BYTES = bytes(range(32, 127)) + b"\n\r\t\f\b"
_MOST_OTHER_BYTES = 0.3


class Digest(NamedTuple):
    """An md5 as DVC records it. That of a folder is the md5 of its listing, and ends in `.dir`."""

    md5: str
    dos2unix: bool
    """Whether text was hashed with LF in place of CRLF, as before DVC 3."""

    @property
    def is_folder(self) -> bool:
        return self.md5.endswith(FOLDER_SUFFIX)


class Hasher:
    """Hashes the chunks that pass through it."""

    def __init__(self, dos2unix: bool) -> None:
        self._dos2unix = dos2unix
        self._by_file = hashlib.md5(usedforsecurity=False)
        self._by_block = self._by_file
        self._is_text: bool | None = None

    def passing(self, chunks: Iterable[Chunk]) -> Iterator[bytes]:
        # DVC converts each block by itself, so a CRLF that spans two blocks stays.
        pending = bytearray()
        for chunk in chunks:
            pending += chunk
            while len(pending) >= _BLOCK_BYTES:
                self._add(bytes(pending[:_BLOCK_BYTES]))
                del pending[:_BLOCK_BYTES]
            yield bytes(chunk)
        self._add(bytes(pending))

    def _add(self, block: bytes) -> None:
        is_text = self._dos2unix and _looks_like_text(block[:_SAMPLE_BYTES])
        if self._is_text is None:
            self._is_text = is_text
        if is_text != self._is_text and self._by_block is self._by_file:
            self._by_block = self._by_file.copy()
        for hashed, converts in {self._by_block: is_text, self._by_file: self._is_text}.items():
            hashed.update(block.replace(b"\r\n", b"\n") if converts else block)

    @property
    def md5(self) -> str:
        return self._by_file.hexdigest()

    def matches(self, md5: str) -> bool:
        """Some releases of DVC tell text from binary once for a file, and others for each block."""
        return md5.removesuffix(FOLDER_SUFFIX) in (self.md5, self._by_block.hexdigest())


def _looks_like_text(sample: bytes) -> bool:
    others = len(sample.translate(None, _TEXT_BYTES))
    return b"\0" not in sample and others <= _MOST_OTHER_BYTES * len(sample)


def hashed(chunks: Iterable[Chunk], dos2unix: bool) -> Hasher:
    hasher = Hasher(dos2unix)
    for _ in hasher.passing(chunks):
        pass
    return hasher


def md5_of_files(files: Mapping[str, str]) -> str:
    """Return the md5 of a folder, given {path in it: md5}. The one path "" stands for a file."""
    if "" in files:
        return files[""]
    listing = json.dumps([{"md5": files[path], "relpath": path} for path in sorted(files)])
    return hashed([listing.encode()], dos2unix=False).md5 + FOLDER_SUFFIX
