"""Whether what was read back is what was written. It is stricter than `equals` in pandas."""

from typing import Any

import numpy as np
import pandas as pd

from cas_manifest.serializers.parquet.cells import cell_text
from cas_manifest.serializers.parquet.columns import values_of
from cas_manifest.serializers.parquet.objects import same_objects


def same_values(left: Any, right: Any) -> bool:
    """Compare two NumPy or extension arrays."""
    dtype = left.dtype
    if dtype != right.dtype or len(left) != len(right):
        return False
    if isinstance(dtype, pd.CategoricalDtype):
        same_codes = np.array_equal(left.codes, right.codes)
        return same_codes and same_index(left.categories, right.categories)
    if isinstance(dtype, pd.SparseDtype):
        return same_values(np.asarray(left), np.asarray(right))
    if not isinstance(dtype, np.dtype):
        # Arrow takes a NaN as unequal to itself, so `equals` can be false for the same cells.
        return bool(left.equals(right)) or cell_text(left.tolist()) == cell_text(right.tolist())
    if dtype.kind == "O":
        return same_objects(left, right)
    return np.array_equal(left, right, equal_nan=dtype.kind in "fcmM")


def same_index(left: Any, right: Any) -> bool:
    if type(left) is not type(right) or cell_text(list(left.names)) != cell_text(list(right.names)):
        return False
    if isinstance(left, pd.RangeIndex):
        return bool(left.equals(right))
    if isinstance(left, pd.MultiIndex):
        return all(map(same_index, left.levels, right.levels)) and all(
            map(np.array_equal, left.codes, right.codes)
        )
    same_frequency = getattr(left, "freq", None) == getattr(right, "freq", None)
    return same_frequency and same_values(values_of(left), values_of(right))
