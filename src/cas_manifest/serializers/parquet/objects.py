"""Columns of dtype object: a Parquet type of their own where one is exact, and else JSON text."""

import datetime as dt
import json
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cas_manifest.serializers.parquet.cells import cell_text, decode_cell, object_array
from cas_manifest.serializers.parquet.dtypes import Spec

EXACT_TYPES = {
    str: pa.large_string(),
    bytes: pa.large_binary(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    dt.date: pa.date32(),
}
_OFTEN_EXACT = (list, dict, Decimal, dt.datetime, dt.time, dt.timedelta)
_MISSING = {"-": None, "n": np.nan, "a": pd.NA, "t": pd.NaT}
_LETTERS = {type(value): letter for letter, value in _MISSING.items()}
_PARQUET_LEVELS = 98  # readers refuse a schema over 100 deep, counting its root and its leaf
MAX_DEPTH = _PARQUET_LEVELS // 2
"""Any value this deep can be stored. A list takes two of Parquet's levels, and a dict one."""


def encode_objects(values: Any) -> tuple[Any, Spec]:
    """Parquet has one null and pandas has four, so `missing` has a letter for each, or for all."""
    missing = missing_cells(values)
    letters = "".join([_LETTERS[type(cell)] for cell in values[missing]])
    spec: Spec = {"missing": letters[0] if len(set(letters)) == 1 else letters} if letters else {}
    cells = values.copy()
    cells[missing] = None
    kinds = set(map(type, values[~missing])) or {str}
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind in (list, dict):
        check_cells(cells)
    try:
        if kind in EXACT_TYPES:
            return pa.array(cells, EXACT_TYPES[kind]), spec
        if kind is np.ndarray and (dtype := _vector_dtype(values[~missing])):
            vectors = pa.array(cells, pa.large_list(pa.from_numpy_dtype(dtype)))
            return vectors, spec | {"cells": "vectors"}
        if kind in _OFTEN_EXACT and _is_exact(array := pa.array(cells.tolist()), cells):
            return array, spec
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        pass  # such as an integer beyond 64 bits, or a list of mixed types
    texts = [None if cell is None else cell_text(cell) for cell in cells]
    return pa.array(texts, pa.large_string()), spec | {"cells": "json"}


def decode_objects(array: Any, spec: Spec) -> Any:
    if spec.get("cells") == "json":
        cells = [text and decode_cell(json.loads(text)) for text in array.to_pylist()]
        values = object_array(cells)
    elif spec.get("cells") == "vectors":
        vectors = array.to_numpy(zero_copy_only=False)
        values = object_array([None if each is None else each.copy() for each in vectors])
    elif pa.types.is_large_string(array.type):
        values = array.to_numpy(zero_copy_only=False)
    else:
        values = object_array(array.to_pylist())
    if letters := spec.get("missing"):
        missing = array.is_null().to_numpy(zero_copy_only=False)
        values[missing] = object_array([_MISSING[letter] for letter in letters])
    return values


def missing_cells(values: Any) -> Any:
    """Where the cells are None, a float NaN, NA or NaT."""
    suspects = np.flatnonzero(pd.isna(values))
    missing = np.zeros(len(values), bool)
    missing[suspects] = [type(cell) in _LETTERS for cell in values[suspects]]
    return missing


def same_objects(left: Any, right: Any) -> bool:
    kinds = list(map(type, left))
    if kinds != list(map(type, right)):
        return False
    if set(kinds) <= {*EXACT_TYPES, *_LETTERS}:
        present = ~missing_cells(left)
        return bool(
            (missing_cells(right) != present).all() and (left[present] == right[present]).all()
        )
    return all(map(_same_cell, left, right))


def _same_cell(left: Any, right: Any) -> bool:
    if type(left) is np.ndarray and left.dtype.kind in "biuf":
        same_form = (left.dtype, left.shape) == (right.dtype, right.shape)
        return same_form and np.array_equal(left, right, equal_nan=True)
    return cell_text(left) == cell_text(right)


def _vector_dtype(cells: Any) -> Any:
    """The dtype of cells that are all one-dimensional arrays of the same numbers."""
    (dtype, dimensions), *others = {(cell.dtype, cell.ndim) for cell in cells}
    usable = dtype.kind in "biu" or dtype.char in "fd"
    return dtype.name if usable and dtype.isnative and dimensions == 1 and not others else None


def _is_exact(array: Any, cells: Any) -> bool:
    check_type(array.type)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table([array], [""]), sink, compression="none")
    back = pq.ParquetFile(sink.getvalue()).read().column(0).to_pylist()
    return same_objects(cells, object_array(back))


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
