"""One column or index level as an Arrow array, with a spec of what that array does not say."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cas_manifest.serializers.parquet.cells import cell_text, zone_name
from cas_manifest.serializers.parquet.dtypes import (
    MASKED,
    Spec,
    as_index,
    decode_dtype,
    decode_index,
    encode_dtype,
    encode_index,
    index_traits,
)
from cas_manifest.serializers.parquet.objects import (
    check_type,
    decode_objects,
    encode_objects,
    same_objects,
)

_LABELS_WORTH_LISTING = 100
_NOT_A_TIME = np.iinfo(np.int64).min


def values_of(column: Any) -> Any:
    """The NumPy or extension array of a Series or an index."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def encode_column(values: Any) -> tuple[Any, Spec]:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        array, spec = encode_coded(values.codes, dtype.categories)
        if pa.types.is_large_string(array.type.value_type):
            return array, spec | {"ordered": bool(dtype.ordered)}
        return array.dictionary_decode(), spec | {"ordered": bool(dtype.ordered)}
    spec = {"dtype": encode_dtype(dtype)}
    if isinstance(dtype, pd.SparseDtype):
        array, dense = encode_column(np.asarray(values))
        return array, spec | {"dense": dense}
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        array, traits = encode_objects(values)
        return array, spec | traits
    return _to_arrow(values), spec


def decode_column(array: Any, spec: Spec) -> Any:
    if "ordered" in spec:
        codes, categories = decode_coded(array, spec)
        dtype = pd.CategoricalDtype(categories, spec["ordered"])
        return pd.Categorical.from_codes(codes, dtype=dtype)
    dtype = decode_dtype(spec["dtype"])
    if "dense" in spec:
        return pd.arrays.SparseArray(decode_column(array, spec["dense"]), dtype=dtype)
    if spec["dtype"] == "object":
        return decode_objects(array, spec)
    return _from_arrow(array, dtype)


def _to_arrow(values: Any) -> Any:
    dtype = values.dtype
    if isinstance(dtype, pd.IntervalDtype):
        ends = [_to_arrow(values_of(end)) for end in (values.left, values.right)]
        return pa.StructArray.from_arrays(ends, ["left", "right"])
    if isinstance(dtype, pd.PeriodDtype):
        return pa.array(values.asi8, mask=values.isna())
    if isinstance(dtype, pd.DatetimeTZDtype):
        instants = _to_arrow(values.tz_convert(None).to_numpy())
        return instants.cast(pa.timestamp(dtype.unit, zone_name(dtype.tz) or "UTC"))
    if isinstance(dtype, pd.StringDtype):
        return whole(pa.array(values, pa.large_string()).cast(pa.large_string()))
    if not isinstance(dtype, np.dtype):
        array = whole(pa.array(values))
        check_type(array.type)
        return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if dtype.kind == "c":
        parts = [_to_arrow(part) for part in (values.real, values.imag)]
        return pa.StructArray.from_arrays(parts, ["real", "imag"])
    plain = np.float32 if dtype.char == "e" else dtype.newbyteorder("=")
    return pa.array(np.ascontiguousarray(values, plain), from_pandas=True)


def _from_arrow(array: Any, dtype: Any) -> Any:
    if isinstance(dtype, pd.IntervalDtype):
        left, right = (_from_arrow(end, dtype.subtype) for end in array.flatten())
        return pd.arrays.IntervalArray.from_arrays(left, right, dtype.closed, dtype=dtype)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.arrays.PeriodArray(_numpy(array.fill_null(_NOT_A_TIME)), dtype=dtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        instants = _numpy(array.cast(pa.timestamp(dtype.unit)))
        return pd.DatetimeIndex(instants).tz_localize("UTC").tz_convert(dtype.tz).array
    if isinstance(dtype, pd.ArrowDtype):
        wanted = dtype.pyarrow_dtype
        if pa.types.is_dictionary(wanted):
            array = array.cast(wanted.value_type).dictionary_encode()
        return pd.arrays.ArrowExtensionArray(array.cast(wanted))
    if isinstance(dtype, pd.StringDtype):
        return dtype.__from_arrow__(array)  # type: ignore[attr-defined]
    if not isinstance(dtype, np.dtype):
        masked = dtype.construct_array_type()
        if masked not in MASKED:
            raise ValueError(f"unknown dtype {dtype}")
        filled = array.fill_null(False if dtype.kind == "b" else 0)
        return masked(_numpy(filled), _numpy(array.is_null()))
    if dtype.kind == "c":
        values = np.empty(len(array), dtype)
        values.real, values.imag = map(_numpy, array.flatten())
        return values
    return array.to_numpy(zero_copy_only=False).astype(dtype)


def encode_coded(codes: Any, labels: Any) -> tuple[Any, Spec]:
    """Positions in an index of distinct labels: a categorical, or one level of a MultiIndex.

    The file holds the labels themselves, so that other tools can read them.
    """
    keys, spec = _keys(labels)
    if pa.types.is_nested(keys.type):  # such as intervals, which read best as text
        texts = [str(label) for label in labels]
        keys, spec = pa.array(texts, pa.large_string()), {"texts": texts}
    elif _follow_from_data(codes, labels, keys):
        spec = {"sorted": spec | index_traits(labels)}
    else:
        spec = {}
    if "sorted" not in spec:
        spec["labels"] = encode_index(labels)
    # A groupby can leave NaN among the labels, and give it a code of its own.
    for position in np.flatnonzero(_numpy(keys.is_null())):
        if (codes == position).any():
            spec["null"] = int(position)
    positions = pa.array(codes.astype(np.int32), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(positions, keys), spec


def decode_coded(array: Any, spec: Spec) -> tuple[Any, Any]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if "sorted" in spec:
        keys = pc.unique(array).drop_null().sort()
        labels = as_index(decode_column(keys, spec["sorted"]), spec["sorted"])
    else:
        labels = decode_index(spec["labels"])
        keys = pa.array(spec["texts"], pa.large_string()) if "texts" in spec else _keys(labels)[0]
    codes = pc.index_in(array.cast(keys.type), keys, skip_nulls=True)
    return _numpy(codes.fill_null(spec.get("null", -1))), labels


def _keys(labels: Any) -> tuple[Any, Spec]:
    keys, spec = encode_column(values_of(labels))
    return keys.dictionary_decode() if pa.types.is_dictionary(keys.type) else keys, spec


def _follow_from_data(codes: Any, labels: Any, keys: Any) -> bool:
    """Whether many labels are just the sorted values in use, and so need no list."""
    return (
        len(labels) > _LABELS_WORTH_LISTING
        and not isinstance(labels, pd.RangeIndex | pd.MultiIndex)
        and not keys.null_count
        and bool(np.bincount(codes[codes >= 0], minlength=len(labels)).all())
        and keys.sort().equals(keys)
    )


def whole(array: Any) -> Any:
    """An array in one piece. How it was cut would show in the file's bytes, and so in the id."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks == 1:
        return array.chunk(0)
    return array.combine_chunks() if array.num_chunks else pa.nulls(0, array.type)


def _numpy(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False, writable=True)


def same_values(left: Any, right: Any) -> bool:
    """Whether an array that was read back is the one written. Stricter than pandas' `equals`."""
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
