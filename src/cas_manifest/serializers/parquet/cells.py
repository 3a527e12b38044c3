"""Single Python values as JSON that keeps their type: labels, names, and cells of mixed columns.

Text, integers, finite floats, booleans, None and lists stand for themselves. Anything else is
`{tag: payload}`, so no key of a user's dict is ever a JSON key, where it could pass for a Ref.
"""

import base64
import datetime as dt
import json
import math
import uuid
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from cas_manifest.serializers.json_data import has_surrogate_pair


class Codec(NamedTuple):
    tag: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def encode_cell(value: Any) -> Any:
    """Raises `TypeError` for a type that has no exact spelling here."""
    kind = type(value)
    if value is None or kind is bool or kind is int or (kind is float and math.isfinite(value)):
        return value
    if kind is str:
        if not value.isascii() and has_surrogate_pair(value):
            raise ValueError("it holds text with a pair of surrogates")
        return value
    if kind is list:
        return _each(value)
    codec = _CODECS.get(kind) or next(
        (_CODECS[family] for family in _FAMILIES if isinstance(value, family)), None
    )
    if codec is None:
        raise TypeError(f"it holds a {kind.__name__}")
    return {codec.tag: codec.encode(value)}


def decode_cell(encoded: Any) -> Any:
    if type(encoded) is list:
        return [decode_cell(each) for each in encoded]
    if type(encoded) is not dict:
        return encoded
    ((tag, payload),) = encoded.items()
    return _DECODERS[tag](payload)


def cell_text(value: Any) -> str:
    """Equal for two values only if they are the same in type and in every part."""
    return json.dumps(encode_cell(value))


def object_array(cells: list[Any]) -> Any:
    """One item for each cell, even where the cells are sequences."""
    return np.fromiter(cells, object, len(cells))


def _each(values: Any) -> list[Any]:
    return [encode_cell(each) for each in values]


def _sorted(values: Any) -> list[Any]:
    return sorted(_each(values), key=json.dumps)


def _encode_array(array: Any) -> list[Any]:
    dtype = array.dtype
    if dtype.kind not in "biufcmMSUO" or dtype.char in "gG":
        raise TypeError(f"it holds NumPy values of dtype {dtype}")
    flat = array.ravel().astype("int64") if dtype.kind in "mM" else array.ravel()
    return [dtype.str, list(array.shape), _each(flat.tolist())]


def _decode_array(payload: list[Any]) -> Any:
    dtype, items = np.dtype(payload[0]), decode_cell(payload[2])
    if dtype.kind == "O":
        return object_array(items).reshape(payload[1])
    flat = np.array(items, "int64" if dtype.kind in "mM" else dtype)
    return flat.astype(dtype).reshape(payload[1])


def _encode_clock(value: dt.datetime | dt.time) -> list[Any]:
    return [value.isoformat(), encode_zone(value.tzinfo), value.fold]


def _decode_time(payload: list[Any]) -> dt.time:
    text, zone, fold = payload
    return dt.time.fromisoformat(text).replace(tzinfo=decode_zone(zone), fold=fold)


def _decode_datetime(payload: list[Any]) -> dt.datetime:
    text, zone, fold = payload
    fixed = dt.datetime.fromisoformat(text)
    value = fixed.replace(tzinfo=decode_zone(zone), fold=fold)
    if value.utcoffset() != fixed.utcoffset():  # a zone of pytz needs a conversion to find it
        return fixed.astimezone(value.tzinfo).replace(fold=fold)
    return value


def _decode_timestamp(payload: list[Any]) -> pd.Timestamp:
    naive = pd.Timestamp(np.datetime64(payload[0], payload[1]))
    zone = decode_zone(payload[2])
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


_CODECS: dict[type, Codec] = {
    # Lists and tuples that hold NaN are equal only if it is the same object, as pandas' own is.
    float: Codec("float", repr, lambda it: np.nan if it == "nan" else float(it)),
    complex: Codec(
        "complex", lambda it: _each([it.real, it.imag]), lambda it: complex(*decode_cell(it))
    ),
    bytes: Codec("bytes", lambda it: base64.b64encode(it).decode(), base64.b64decode),
    tuple: Codec("tuple", _each, lambda it: tuple(decode_cell(it))),
    set: Codec("set", _sorted, lambda it: set(decode_cell(it))),
    frozenset: Codec("frozenset", _sorted, lambda it: frozenset(decode_cell(it))),
    dict: Codec("dict", lambda it: _each(map(list, it.items())), lambda it: dict(decode_cell(it))),
    Decimal: Codec("decimal", str, Decimal),
    uuid.UUID: Codec("uuid", str, uuid.UUID),
    type(Path()): Codec("path", str, Path),
    PurePosixPath: Codec("pure_path", str, PurePosixPath),
    dt.date: Codec("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: Codec("time", _encode_clock, _decode_time),
    dt.datetime: Codec("datetime", _encode_clock, _decode_datetime),
    dt.timedelta: Codec(
        "timedelta", lambda it: [it.days, it.seconds, it.microseconds], lambda it: dt.timedelta(*it)
    ),
    np.ndarray: Codec("ndarray", _encode_array, _decode_array),
    np.generic: Codec(
        "numpy", lambda it: _encode_array(np.asarray(it)), lambda it: _decode_array(it)[()]
    ),
    type(pd.NA): Codec("NA", lambda it: None, lambda it: pd.NA),
    type(pd.NaT): Codec("NaT", lambda it: None, lambda it: pd.NaT),
    pd.Timestamp: Codec(
        "Timestamp",
        lambda it: [str(it.asm8), it.unit, encode_zone(it.tzinfo)],
        _decode_timestamp,
    ),
    pd.Timedelta: Codec(
        "Timedelta",
        lambda it: [int(it.asm8.astype("int64")), it.unit],
        lambda it: pd.Timedelta(np.timedelta64(*it)),
    ),
    pd.Period: Codec(
        "Period",
        lambda it: [it.ordinal, it.freqstr],
        lambda it: pd.Period(ordinal=it[0], freq=it[1]),
    ),
    pd.Interval: Codec(
        "Interval",
        lambda it: _each([it.left, it.right, it.closed]),
        lambda it: pd.Interval(*decode_cell(it)),
    ),
}


def add_codec(kind: type, codec: Codec) -> None:
    """For `dtypes`, whose values can be cells and can also hold cells."""
    _CODECS[kind], _DECODERS[codec.tag] = codec, codec.decode


_FAMILIES = (np.generic, np.dtype, ExtensionArray, ExtensionDtype)
_DECODERS = {codec.tag: codec.decode for codec in _CODECS.values()}


def encode_zone(zone: Any) -> Any:
    """A library, since pandas tells zones apart by that too, and a name or an offset in seconds."""
    if zone is None:
        return None
    library, kind = type(zone).__module__.partition(".")[0], type(zone).__name__
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name == "UTC" or kind == "tzutc" or zone is dt.UTC:
        return "UTC"
    if library == "dateutil" and not name:
        name = getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    if name and library in ("zoneinfo", "dateutil", "pytz"):
        return [library, name]
    offset = zone.utcoffset(None)
    if offset is None or library not in ("datetime", "dateutil", "pytz") or kind == "tzlocal":
        raise TypeError(f"its time zone {zone!r} has no name, which tz_convert would give it")
    return [library, offset.total_seconds()]


def decode_zone(encoded: Any) -> Any:
    if encoded in (None, "UTC"):
        return encoded and dt.UTC
    library, zone = encoded
    named = isinstance(zone, str)
    with suppress(ImportError):  # the standard library's zone then gives the same times
        if library == "pytz":
            pytz = import_module("pytz")
            return pytz.timezone(zone) if named else pytz.FixedOffset(int(zone // 60))
        if library == "dateutil":
            tz = import_module("dateutil.tz")
            if found := tz.gettz(zone) if named else tz.tzoffset(None, zone):
                return found
    return ZoneInfo(zone) if named else dt.timezone(dt.timedelta(seconds=zone))


def zone_name(zone: Any) -> str | None:
    """None for a fixed offset."""
    encoded = encode_zone(zone)
    name = encoded if isinstance(encoded, str) else encoded[1]
    return name if isinstance(name, str) else None
