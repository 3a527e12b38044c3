"""Encoding built-in manifests without their classes, which are slow to import."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.runs import RUN_INPUTS
from cas_manifest.format.shapes import DIRECTORY, OUTPUT, OUTPUT_RUN, OUTPUT_VALUE

FOLDER_HEAD = encode_manifest(DIRECTORY, {"entries": []}).removesuffix(b"]}}")
"""The bytes of a Directory before its first entry."""


def folder_tail(files: int, size: int) -> bytes:
    """Return the bytes of a Directory after its last entry."""
    empty = encode_manifest(DIRECTORY, {"entries": [], "files": files, "size": size})
    return empty.removeprefix(FOLDER_HEAD)


def encode_output(value: str, run: str, name: str) -> bytes:
    refs = {OUTPUT_VALUE: {"hash_str": value}, OUTPUT_RUN: {"hash_str": run}}
    return encode_manifest(OUTPUT, refs | {"name": name})


def required_run_fields(
    step: str,
    params: Mapping[str, Any],
    inputs: Mapping[str, str],
    started: datetime,
    finished: datetime,
) -> dict[str, Any]:
    """Return the fields that every release needs in a Run. `inputs` maps names to ids."""
    times = {"started": started, "finished": finished}
    return {
        "step": step,
        "params": dict(params),
        "metrics": {},
        RUN_INPUTS: {name: {"hash_str": target} for name, target in inputs.items()},
        "code": None,
        "environment": {"python": "", "host": "", "packages": {}},
        "times": {key: time.astimezone(UTC).isoformat() for key, time in times.items()},
        "input_tags": {},
    }
