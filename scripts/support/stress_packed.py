"""What the stress run stores in a packed store, and how its readers check it."""

import hashlib
import random
import shutil
from pathlib import Path

from hashfs import HashAddress

import cas_manifest as cas

_PART_BYTES = 192 * 1024
_FILES = 3
_FOUR_BITS = bytes(number % 16 for number in range(256))


def _part(number: int) -> bytes:
    """By turns like noise, text and floats, so that the codec varies."""
    data = bytearray(random.Random(number).randbytes(_PART_BYTES))
    if number % 3 == 1:
        data = data.translate(_FOUR_BITS)
    if number % 3 == 2:
        data[3::4] = bytes(_PART_BYTES // 4)
    return bytes(data)


def dump_folder(numbers: list[int], folder: Path, store: cas.Store) -> HashAddress:
    """Store a large file and two small ones. Folders that share a number share chunks."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "inner").mkdir(parents=True)
    one, other = (f"leaf {number}\n".encode() * 50 for number in numbers)
    large = b"".join(map(_part, numbers))
    for parent, data in (folder, large), (folder, one), (folder / "inner", other):
        (parent / hashlib.sha256(data).hexdigest()).write_bytes(data)
    return cas.Directory.dump(folder, store)


def read_folder(root: str, store: cas.Store) -> None:
    """Raise unless each file comes back with the bytes that it is named after."""
    with cas.SerializableRegistry(store, [cas.Directory]).open(root) as folder:
        files = [path for path in folder.rglob("*") if path.is_file()]
        sound = [hashlib.sha256(path.read_bytes()).hexdigest() == path.name for path in files]
    if sound != [True] * _FILES:
        raise AssertionError(f"a reader got wrong bytes for {root}")
