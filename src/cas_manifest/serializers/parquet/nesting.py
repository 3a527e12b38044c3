"""How deep the values in a frame may be nested."""

from typing import Any

import pyarrow as pa

_PARQUET_LEVELS = 98  # readers refuse a schema over 100 deep, counting its root and its leaf
MAX_DEPTH = _PARQUET_LEVELS // 2
"""Any value this deep can be stored. A list takes two of Parquet's levels, and a dict one."""


def check_cells(cells: Any) -> None:
    """Raise `RecursionError` for cells on which Arrow would use up the stack or the memory."""
    for _ in range(_PARQUET_LEVELS + 1):
        containers = {id(cell): cell for cell in cells if isinstance(cell, list | tuple | dict)}
        if not containers:
            return
        cells = (
            item
            for each in containers.values()
            for item in (each.values() if isinstance(each, dict) else each)
        )
    raise RecursionError


def check_type(kind: Any, levels: int = 0) -> None:
    """Raise `RecursionError` for an Arrow type that Parquet would write, but not read."""
    if levels > _PARQUET_LEVELS:
        raise RecursionError
    # The entries of a map are a struct, which counts for its second level.
    step = 1 if pa.types.is_struct(kind) or pa.types.is_map(kind) else 2
    for position in range(kind.num_fields):
        check_type(kind.field(position).type, levels + step)
