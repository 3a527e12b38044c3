"""Turning MLflow's records into the fields of manifests, with their secrets hidden."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from cas_manifest.format.manifest import as_dict
from cas_manifest.importers.runs import run_fields
from cas_manifest.masking.secrets import Secrets

TOOL = "MLflow"
_WORDS = {"True": True, "False": False, "None": None}
_ERRORS = {"FAILED": "It failed in MLflow.", "KILLED": "It was killed in MLflow."}
_NEVER_ENDED = "It never ended in MLflow."


def time_of(milliseconds: int | None) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds or 0)


def has_ended(run: Any) -> bool:
    return run.info.status in ("FINISHED", *_ERRORS)


def last_heard(run: Any) -> datetime:
    """Return when a run ended or, if it has not, when it last logged a metric."""
    if has_ended(run) and run.info.end_time:
        return time_of(run.info.end_time)
    times = [metric.timestamp for metric in run.data.to_proto().metrics]
    return time_of(max([run.info.start_time or 0, run.info.end_time or 0, *times]))


def fields_of_run(
    run: Any, experiment: str, inputs: Mapping[str, str], gaps: list[str], more: dict[str, Any]
) -> dict[str, Any]:
    """Return the fields of a Run, or with `failure` of a FailedRun. `more` adds to its details."""
    # With one instance for all runs, a run's id would depend on the runs that came before it.
    secrets, info, tags = Secrets(), run.info, run.data.tags
    params = secrets.in_value(_sorted(run.data.params))
    metrics = sorted(run.data.metrics.items())
    fields = run_fields(
        TOOL,
        info.run_id,
        step=secrets.in_name(f"mlflow/{experiment}/{info.run_name or info.run_id}"),
        params={name: _typed(text) for name, text in params.items()},
        metrics={secrets.in_name(key): number_of(value) for key, value in metrics},
        inputs=inputs,
        started=time_of(info.start_time),
        finished=last_heard(run),
        commit=tags.get("mlflow.source.git.commit"),
        gaps=gaps,
    )
    user, script = tags.get("mlflow.user") or info.user_id or "", tags.get("mlflow.source.name")
    invocation = {"user": user, "project": "", "folder": ".", "script": script}
    fields["invocation"] = secrets.in_value(invocation)
    details = {"parent": tags.get("mlflow.parentRunId"), "tags": _sorted(tags), **more}
    fields["details"] = secrets.in_value({key: item for key, item in details.items() if item})
    if info.status != "FINISHED":
        fields["failure"] = {"error": _ERRORS.get(info.status, _NEVER_ENDED), "tags": []}
    return fields


def datasets_of(run: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield (what MLflow says of it, the fields of a Reference) for each dataset that a run used.

    MLflow holds no dataset's bytes, and its digest is of a sample, so it is no fingerprint.
    """
    used = run.inputs.dataset_inputs if run.inputs else []
    for item in sorted(used, key=lambda item: (item.dataset.name, item.dataset.digest)):
        dataset, source = item.dataset, {}
        with suppress(ValueError, TypeError):
            source = as_dict(json.loads(dataset.source))
        place = source.get("uri") or source.get("url") or dataset.name
        location = f"{Secrets().in_text(str(place))}#{dataset.digest}"
        facts = described(dataset, "name", "digest", "source_type", "source", "schema", "profile")
        tags = _sorted({mlflow_tag.key: mlflow_tag.value for mlflow_tag in item.tags})
        yield facts | {"tags": tags}, {"location": location, "kind": "dataset", "fingerprint": None}


def describe_model(model: Any) -> dict[str, Any]:
    return described(model, "model_id", "name", "model_type", "status", "params", "tags")


def described(record: Any, *names: str) -> dict[str, Any]:
    """Return those of a record's attributes that are not empty."""
    values = {name: value for name in names if (value := getattr(record, name))}
    plain = {key: _sorted(at) if isinstance(at, dict) else str(at) for key, at in values.items()}
    return dict(Secrets().in_value(plain))


def _sorted(texts: Mapping[str, str]) -> dict[str, str]:
    """Sort parameters or tags. The key `hash_str` is renamed, or it would make them a Ref."""
    return {re.sub("^hash_str_*$", r"\g<0>_", key): texts[key] for key in sorted(texts)}


def number_of(value: float) -> float:
    """Restore an infinity, which MLflow's databases hold as the largest float."""
    return math.copysign(math.inf, value) if abs(value) == sys.float_info.max else float(value)


def _typed(text: str) -> Any:
    """Undo MLflow's `str` where that loses nothing, so that runs sort and filter by number."""
    for kind in (int, float):
        with suppress(ValueError, TypeError, OverflowError):
            if str(number := kind(text)) == text and math.isfinite(number):
                return number
    return _WORDS.get(text, text)
