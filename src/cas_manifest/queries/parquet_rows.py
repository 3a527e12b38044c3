"""A program that prints the first rows of a Parquet file. `previews.py` runs it.

A few bytes of Parquet can unpack to gigabytes, so they are read in a process that can be killed.
It has no store: it prints `[START, LENGTH]`, and gets those bytes on its standard input. Its last
line is a JSON object with the result.
"""

import io
import json
import os
import sys
from typing import Any

_BUFFER_BYTES = 256 * 1024


class _AskedFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        length = left if size < 0 else min(size, left)
        print(json.dumps([self._position, length]), flush=True)
        self._position += length
        return sys.stdin.buffer.read(length)


def _text(cell: Any, most: int) -> str | None:
    if not cell.is_valid:
        return None
    try:
        return str(cell.as_py())[:most]
    except (ValueError, OverflowError):  # such as a date after the year 9999
        return f"({cell.type})"


def _first_rows(size: int, rows: int, columns: int, characters: int) -> dict[str, Any]:
    from pyarrow import parquet

    file = parquet.ParquetFile(_AskedFile(size), buffer_size=_BUFFER_BYTES, pre_buffer=False)
    names = file.schema_arrow.names
    chosen = names[:columns] if len(names) > columns else None
    batch = next(file.iter_batches(rows, columns=chosen, use_threads=False), None)
    fields = list(file.schema_arrow if batch is None else batch.schema)[:columns]
    held = [] if batch is None else batch.columns[:columns]
    cells = [[_text(cell, characters) for cell in column] for column in held]
    return {
        "names": [field.name[:characters] for field in fields],
        "types": [str(field.type)[:characters] for field in fields],
        "rows": list(zip(*cells, strict=True)),
        "row_count": file.metadata.num_rows,
        "column_count": len(names),
    }


if __name__ == "__main__":
    try:
        result = _first_rows(*map(int, sys.argv[1:]))
    except Exception as error:  # Arrow raises many kinds for a malformed file.
        result = {"error": str(error)[:300] or type(error).__name__}
    print(json.dumps(result), flush=True)
