"""Time zones as JSON: a name, or a library and an offset in seconds."""

import datetime as dt
from importlib import import_module
from typing import Any

import pandas as pd


def encode_zone(zone: Any) -> Any:
    if zone is None:
        return None
    library = type(zone).__module__.partition(".")[0]
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    if library == "dateutil" and "zoneinfo/" in getattr(zone, "_filename", ""):
        return f"dateutil/{zone._filename.rpartition('zoneinfo/')[2]}"
    offset = zone.utcoffset(None)
    if offset is None or library not in ("datetime", "dateutil", "pytz"):
        raise TypeError(f"its time zone {zone!r} has no name")
    if type(zone).__name__ == "tzutc" or zone is dt.UTC:
        return "UTC"
    return [library, offset.total_seconds()]


def decode_zone(encoded: Any) -> Any:
    if encoded is None:
        return None
    if isinstance(encoded, str):
        return pd.DatetimeTZDtype(tz=encoded).tz
    library, seconds = encoded
    try:
        if library == "pytz":
            return import_module("pytz").FixedOffset(int(seconds // 60))
        if library == "dateutil":
            return import_module("dateutil.tz").tzoffset(None, seconds)
    except ImportError:
        pass  # the standard library's zone gives the same times
    return dt.timezone(dt.timedelta(seconds=seconds))
