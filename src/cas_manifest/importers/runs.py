"""The manifests of a run that another tool recorded."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.runs import RUN_INPUTS
from cas_manifest.format.shapes import OUTPUT, OUTPUT_RUN, OUTPUT_VALUE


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
    times = {"started": started, "finished": finished}
    return {
        "step": step,
        "params": dict(params),
        "metrics": dict(metrics),
        RUN_INPUTS: {name: {"hash_str": target} for name, target in inputs.items()},
        # Nobody knows whether the work tree was clean, and `False` would promise that.
        "code": {"commit": commit, "dirty": True, "remote": None} if commit else None,
        "environment": {"python": "", "host": "", "packages": {}},
        "times": {key: time.astimezone(UTC).isoformat() for key, time in times.items()},
        "input_tags": {},
        "imported": {"tool": tool, "origin": origin, "gaps": list(gaps)},
    }


def encode_output(value: str, run: str, name: str) -> bytes:
    refs = {OUTPUT_VALUE: {"hash_str": value}, OUTPUT_RUN: {"hash_str": run}}
    return encode_manifest(OUTPUT, refs | {"name": name})
