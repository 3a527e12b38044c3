"""Scanning source files for secrets, and remembering the clean ones so that each is scanned once.

Scanning a megabyte of code takes a quarter of a second, and every run stores its source.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cas_manifest.masking import secret_patterns
from cas_manifest.masking.secret_patterns import Span
from cas_manifest.settings import Settings

_DIGEST_BYTES = 16
_MOST_FILES = 50_000


def secrets_in_source(text: str) -> list[Span]:
    """Return (start, end) of each secret in source code."""
    digest = hashlib.sha256(text.encode()).digest()[:_DIGEST_BYTES]
    file, clean = _clean_files()
    if digest in clean:
        return []
    spans = list(secret_patterns.find_secrets(text, in_source=True))
    if not spans:
        clean.add(digest)
        with suppress(OSError):  # Without a cache, the next process scans it again.
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as digests:
                digests.write(digest)
    return spans


@cache
def _clean_files() -> tuple[Path, set[bytes]]:
    """Return the path of the cached list of secret-free source files, and the hashes in it."""
    # New patterns may find more, so an upgrade of either package starts a new list.
    library = find_spec("detect_secrets")
    patterns = (secret_patterns.__file__, library.origin if library else None)
    installed = [(path, os.stat(path).st_ctime_ns) for path in patterns if path]
    file = Path(Settings().cache_folder("files", f"source without secrets {installed}"))
    with suppress(OSError):
        data = file.read_bytes()
        if len(data) % _DIGEST_BYTES == 0 and len(data) < _MOST_FILES * _DIGEST_BYTES:
            starts = range(0, len(data), _DIGEST_BYTES)
            return file, {data[start : start + _DIGEST_BYTES] for start in starts}
        file.unlink()
    return file, set()
