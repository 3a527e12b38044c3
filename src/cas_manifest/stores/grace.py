"""The grace period: how long gc spares what was written, reused or untagged."""

import math
from datetime import timedelta

from cas_manifest.errors import InvalidInputError

DEFAULT_GRACE = timedelta(days=7)


def check_grace(grace: object) -> None:
    if not isinstance(grace, timedelta) or grace < timedelta(0):
        raise InvalidInputError(f"grace must be a timedelta of zero or more, not {grace!r}.")


def cutoff_for(grace: timedelta, now: float) -> float:
    """The time after which an object counts as recent."""
    # At zero, a clock that counts whole seconds must not make anything look young.
    return now - grace.total_seconds() if grace else math.inf
