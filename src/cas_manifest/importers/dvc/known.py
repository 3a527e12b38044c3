"""A cache of which md5 is which object and which commits are done, so nothing is read twice."""

import zlib
from contextlib import suppress
from pathlib import Path

from cas_manifest.settings import Settings
from cas_manifest.store.store import Store


class Known:
    """Maps words to words, in a file that only grows. A damaged line is passed over."""

    def __init__(self, store: Store) -> None:
        self._file = Path(Settings().cache_folder("files", f"dvc {store.identity}"))
        self._values: dict[str, str] = {}

    def load(self) -> None:
        with suppress(OSError), self._file.open(encoding="ascii", errors="replace") as file:
            for line in file:
                key, _, rest = line.partition(" ")
                if line == _line(key, value := rest.partition(" ")[0]):
                    self._values[key] = value

    def get(self, key: str) -> str | None:
        return self._values.get(key)

    def update(self, values: dict[str, str]) -> None:
        lines = [_line(key, value) for key, value in values.items() if self.get(key) != value]
        self._values |= values
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="ascii") as file:
                file.writelines(lines)


def _line(key: str, value: str) -> str:
    return f"{key} {value} {zlib.crc32(f'{key} {value}'.encode())}\n"
