"""Dtypes, and indexes that are written out in full, as JSON."""

import base64
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.tseries.frequencies import to_offset

from cas_manifest.serializers.parquet.cells import (
    Codec,
    add_codec,
    decode_cell,
    decode_zone,
    encode_cell,
    encode_zone,
    object_array,
    zone_name,
)

Spec = dict[str, Any]
MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def dtype_name(dtype: Any) -> str:
    """For people. The name that pandas gives can hold the path of a zone's file."""
    if isinstance(dtype, pd.DatetimeTZDtype) and (zone := zone_name(dtype.tz)):
        return f"datetime64[{dtype.unit}, {zone}]"
    return str(dtype)


def encode_dtype(dtype: Any) -> Any:
    """Its name where that says it all, and else a dict."""
    if isinstance(dtype, np.dtype):
        if dtype.kind in "biufcmMO" and dtype.char not in "gG":
            return str(dtype)
    elif isinstance(dtype, pd.StringDtype):
        storage = dtype.storage.removesuffix("_numpy")
        return {"string": storage, "missing": "NA" if dtype.na_value is pd.NA else "nan"}
    elif isinstance(dtype, pd.DatetimeTZDtype):
        return {"datetime": dtype.unit, "zone": encode_zone(dtype.tz)}
    elif isinstance(dtype, pd.CategoricalDtype):
        return {"categories": encode_index(dtype.categories), "ordered": bool(dtype.ordered)}
    elif isinstance(dtype, pd.IntervalDtype):
        return {"interval": encode_dtype(dtype.subtype), "closed": dtype.closed}
    elif isinstance(dtype, pd.SparseDtype):
        return {"sparse": encode_dtype(dtype.subtype), "fill": encode_cell(dtype.fill_value)}
    elif isinstance(dtype, pd.ArrowDtype):
        schema = pa.schema([("", dtype.pyarrow_dtype)]).serialize()
        return {"arrow": base64.b64encode(schema).decode()}
    elif isinstance(dtype, pd.PeriodDtype) or dtype.construct_array_type() in MASKED:
        return str(dtype)
    raise TypeError(f"Parquet has no type for the dtype {dtype}")


def decode_dtype(encoded: Any) -> Any:
    match encoded:
        case str():
            return pd.api.types.pandas_dtype(encoded)
        case {"string": storage, "missing": "NA"}:
            return pd.StringDtype(storage)
        case {"string": storage}:
            try:
                return pd.StringDtype(storage, na_value=np.nan)
            except TypeError:  # pandas 2.2 has one such dtype, under another name
                return pd.api.types.pandas_dtype("string[pyarrow_numpy]")
        case {"datetime": unit, "zone": zone}:
            return pd.DatetimeTZDtype(unit, decode_zone(zone))
        case {"categories": categories, "ordered": ordered}:
            return pd.CategoricalDtype(decode_index(categories), ordered)
        case {"interval": subtype, "closed": closed}:
            return pd.IntervalDtype(decode_dtype(subtype), closed)
        case {"sparse": subtype, "fill": fill}:
            return pd.SparseDtype(decode_dtype(subtype), decode_cell(fill))
        case {"arrow": schema}:
            return pd.ArrowDtype(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))[0].type)
    raise ValueError(f"unknown dtype {encoded!r}")


def encode_index(index: Any) -> Spec:
    """An index with its values."""
    spec = index_traits(index)
    if isinstance(index, pd.MultiIndex):
        levels = [encode_index(level) for level in index.levels]
        return {"levels": levels, "codes": [codes.tolist() for codes in index.codes]}
    if isinstance(index, pd.RangeIndex):
        # Equal ranges can differ in where they stop.
        start, step = index.start if len(index) else 0, index.step if len(index) > 1 else 1
        return spec | {"range": [int(start), int(start + len(index) * step), int(step)]}
    spec["dtype"] = encode_dtype(index.dtype)
    if isinstance(index, pd.CategoricalIndex):
        return spec | {"codes": index.codes.tolist()}
    return spec | {"values": encode_cell(index.tolist())}


def decode_index(spec: Spec) -> Any:
    if "levels" in spec:
        return multi_index([decode_index(level) for level in spec["levels"]], spec["codes"])
    if "range" in spec:
        start, stop, step = spec["range"]
        return pd.RangeIndex(start, stop, step, name=decode_cell(spec.get("name")))
    dtype = decode_dtype(spec["dtype"])
    if "codes" in spec:
        return as_index(pd.Categorical.from_codes(np.array(spec["codes"], int), dtype=dtype), spec)
    cells = decode_cell(spec["values"])
    if isinstance(dtype, np.dtype) and dtype.kind not in "mM":
        return as_index(object_array(cells).astype(dtype), spec)
    return as_index(pd.array(cells, dtype=dtype), spec)


def index_traits(index: Any) -> Spec:
    """What an index has beyond its values."""
    traits = {} if index.name is None else {"name": encode_cell(index.name)}
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        traits["freq"] = _encode_frequency(index.freq)
    return traits


def as_index(values: Any, traits: Spec) -> Any:
    name = decode_cell(traits.get("name"))
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if "freq" in traits:
        return type(index)(index, freq=_decode_frequency(traits["freq"]))
    return index


def multi_index(levels: list[Any], codes: list[Any]) -> pd.MultiIndex:
    names = [level.name for level in levels]
    # Verifying would also rewrite the codes of a level that holds NaN, as groupby can make.
    return pd.MultiIndex(levels, codes, names=names, verify_integrity=False)


def _encode_frequency(offset: Any) -> Any:
    with suppress(ValueError):
        if to_offset(offset.freqstr) == offset:
            return offset.freqstr
    options = {name: value for name, value in sorted(offset.kwds.items()) if name != "calendar"}
    options |= {"n": offset.n, "normalize": offset.normalize}
    return {"offset": type(offset).__name__, "options": encode_cell(options)}


def _decode_frequency(encoded: Any) -> Any:
    if isinstance(encoded, str):
        return to_offset(encoded)
    kind = getattr(pd.offsets, encoded["offset"], None)
    if not (isinstance(kind, type) and issubclass(kind, pd.offsets.BaseOffset)):
        raise TypeError(f"its frequency is a {encoded['offset']}, which is not one of pandas")
    return kind(**decode_cell(encoded["options"]))


def _encode_array(array: Any) -> Spec:
    return encode_index(pd.Index(array, dtype=array.dtype))


add_codec(ExtensionArray, Codec("array", _encode_array, lambda it: decode_index(it).array))
add_codec(ExtensionDtype, Codec("dtype", encode_dtype, decode_dtype))
add_codec(np.dtype, Codec("dtype", encode_dtype, decode_dtype))
