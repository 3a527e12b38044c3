"""The fields of a run that another tool recorded."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from cas_manifest.format.writing import required_run_fields


def run_fields(
    tool: str,
    origin: str,
    *,
    step: str,
    params: Mapping[str, Any],
    metrics: Mapping[str, Any],
    inputs: Mapping[str, str],
    started: datetime,
    finished: datetime,
    commit: str | None = None,
    gaps: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the fields of an imported Run. Nothing in them depends on where or when this runs.

    There is no `source_gaps` and no `recipe`, so releases that do not know `imported` also leave
    its status unknown, and do not redo it. A `command` among the `params` is one line of text.
    """
    return required_run_fields(step, params, inputs, started, finished) | {
        "metrics": dict(metrics),
        # Nobody knows whether the work tree was clean, and `False` would promise that.
        "code": {"commit": commit, "dirty": True, "remote": None} if commit else None,
        "imported": {"tool": tool, "origin": origin, "gaps": list(gaps)},
    }
