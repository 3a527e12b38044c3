"""Time zones as JSON: a library, and a name or an offset in seconds.

The library is kept because pandas takes the same zone from two libraries as two different dtypes.
"""

import datetime as dt
from contextlib import suppress
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo


def encode_zone(zone: Any) -> Any:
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
