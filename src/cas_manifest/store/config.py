"""The store's config file (its format marker), and detecting the layout of a store without one."""

import errno
import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from cas_manifest.backends.base import Backend, KeyEntry
from cas_manifest.errors import FormatError, MissingObjectError, StoreError
from cas_manifest.format.layout import Layout, is_hex

FIRST, WITH_PACKS_OR_ERASURES, WITH_RULES = 1, 2, 3
"""The formats. Release 1.0 opens only the first, and releases 1.1 and 1.2 the first two."""
CONFIG = ".cas/config.json"
RULES = ".cas/retention.json"
_ATTEMPTS_TO_RAISE = 5
_KEYS_TO_SEARCH = 20_000
_OBJECTS_TO_CHOOSE_FROM = 100
_OBJECTS_TO_HASH = 8
_DEEPEST_LAYOUT = 32


class Format(NamedTuple):
    """What the config file says of a store, besides its layout. `version` is 0 with no file."""

    version: int
    packed: bool = False


def read_config(backend: Backend) -> Layout | None:
    """Return the key layout in the store's config file, or None if there is no such file."""
    return _read(backend)[0]


def find_layout(backend: Backend) -> Layout | None:
    """Return the layout that the config file states or the objects show. None if no store."""
    return read_config(backend) or detect_layout(backend)


def _read(backend: Backend) -> tuple[Layout | None, Format, object]:
    """Return the config file's layout, its format, and its version token for `Backend.swap`."""
    content = backend.read(CONFIG)
    if content is None:
        return None, Format(0), None
    try:
        config = json.loads(content.data)
        version = config["format"]
        if version <= WITH_RULES:
            layout = Layout(config["depth"], config["width"], config["algorithm"])
            packed = version > FIRST and config.get("packed") is not False
            return layout, Format(max(version, FIRST), packed), content.version
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(
            f"{CONFIG} in {backend.location} is damaged ({error}). Remove it, and the layout is "
            "detected from the objects. If the store was packed, then run `casm pack`."
        ) from error
    raise FormatError(
        f"The store at {backend.location} has format {version}, and this version of cas-manifest "
        f"reads formats up to {WITH_RULES}. Upgrade cas-manifest."
    )


def check_config(backend: Backend, layout: Layout) -> Format:
    """Return the store's format. Raise if its layout is not `layout`."""
    declared, found, _ = _read(backend)
    if declared is not None and not declared.agrees_with(layout):
        raise FormatError(
            f"The store at {backend.location} has {declared}, but was opened with {layout}. "
            "Open it with open_store, which reads the layout."
        )
    return found


def write_config(backend: Backend, layout: Layout, wanted: Format) -> Format:
    """Write the config file unless another process just did, and return the store's format."""
    wanted = _covering_rules(backend, wanted)
    data = _encode(layout, wanted)
    try:
        return wanted if backend.swap(CONFIG, data, None) else check_config(backend, layout)
    except StoreError as error:
        if error.errno != errno.ENOLCK:
            raise
    if (found := check_config(backend, layout)).version:
        return found
    backend.write(CONFIG, [data], len(data))  # Without file locks, objects can still be stored.
    return wanted


def raise_format(backend: Backend, layout: Layout, least: Format) -> Format:
    """Raise the store's format to `least`, and return the format now set.

    The version never falls, and a packed store stays packed.
    """
    for _ in range(_ATTEMPTS_TO_RAISE):
        _, found, marker = _read(backend)
        wanted = Format(max(found.version, least.version), found.packed or least.packed)
        if not found.version:
            wanted = _covering_rules(backend, wanted)
        if wanted == found or backend.swap(CONFIG, _encode(layout, wanted), marker):
            return wanted
    raise StoreError(f"{CONFIG} in {backend.location} changed meanwhile. Try again.")


def _covering_rules(backend: Backend, wanted: Format) -> Format:
    """Return the format for a new config file. It may replace a lost one, beside existing rules."""
    return wanted._replace(version=WITH_RULES) if backend.read(RULES) else wanted


def _encode(layout: Layout, wanted: Format) -> bytes:
    plain = {"packed": False} if wanted.version > FIRST and not wanted.packed else {}
    return json.dumps({"format": wanted.version, **plain, **asdict(layout)}).encode()


def detect_layout(backend: Backend) -> Layout | None:
    """Work out the layout from the keys of objects, and hash one to be sure. None if empty."""
    candidates = list(itertools.islice(_object_like(backend), _OBJECTS_TO_CHOOSE_FROM))
    candidates.sort(key=lambda candidate: candidate[0].size)
    for entry, digest, layouts in candidates[:_OBJECTS_TO_HASH]:
        hashes = [layout.new_hash(b"") for layout in layouts]
        with suppress(MissingObjectError):  # gc may have deleted it since it was listed.
            for chunk in backend.stream(entry.key, entry.size):
                for running in hashes:
                    running.update(chunk)
        for layout, running in zip(layouts, hashes, strict=True):
            if running.hexdigest() == digest:
                return layout
    if candidates:
        raise FormatError(
            f"{backend.location} holds files named like objects, such as {candidates[0][0].key}, "
            "but no known algorithm hashes them to their names."
        )
    return None


def _object_like(backend: Backend) -> Iterator[tuple[KeyEntry, str, list[Layout]]]:
    """Yield (entry, id, possible layouts) for each key that looks like an object's."""

    def descend(folder: str) -> bool:
        return bool(is_hex(folder.replace("/", ""))) and folder.count("/") <= _DEEPEST_LAYOUT

    lengths = {name: _digest_length(name) for name in sorted(hashlib.algorithms_available)}
    for entry in itertools.islice(backend.list("", descend), _KEYS_TO_SEARCH):
        *folders, name = entry.key.split("/")
        digest = "".join(folders) + name.partition(".")[0]
        widths = {len(folder) for folder in folders}
        if is_hex(digest) and is_hex(name[:1]) and len(widths) <= 1 and 0 not in widths:
            width = widths.pop() if widths else 0
            algorithms = [name for name, length in lengths.items() if length == len(digest)]
            if algorithms:
                yield entry, digest, [Layout(len(folders), width, name) for name in algorithms]


def _digest_length(algorithm: str) -> int:
    try:
        return hashlib.new(algorithm).digest_size * 2
    except ValueError:  # This OpenSSL lists the algorithm, but has it switched off.
        return 0
