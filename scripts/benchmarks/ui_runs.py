"""Filling a store, or MLflow's database, with the runs of the `ui` benchmark.

Run as `python -m benchmarks.ui_runs ours|mlflow PLACE RUNS POINTS`, with that tool's Python. It
prints the ids of the runs that have a long curve.
"""

import math
import random
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

LONG_CURVES = 10


class Trial(NamedTuple):
    params: dict[str, Any]
    metrics: dict[str, float]
    losses: list[float]


def trials(count: int, points: int) -> Iterator[Trial]:
    """A sweep. Its last runs have tracked their loss at every step."""
    chance = random.Random(0)
    for number in range(count):
        params = {
            "lr": round(10 ** chance.uniform(-5, -1), 7),
            "batch": chance.choice([32, 64, 128, 256]),
            "optimizer": chance.choice(["adam", "sgd", "lion"]),
            "layers": chance.randint(2, 12),
            "seed": number,
        }
        floor, steps = chance.uniform(0.1, 0.6), points * (number >= count - LONG_CURVES)
        losses = [
            (floor + 2 * math.exp(-5 * step / points)) * chance.lognormvariate(0, 0.05)
            for step in range(steps)
        ]
        metrics = {"accuracy": 1 - floor / 2, "f1": chance.random()}
        yield Trial(params, metrics | {"loss": losses[-1] if losses else floor}, losses)


def fill_ours(place: str, sweep: Iterator[Trial]) -> Iterator[str]:
    import cas_manifest as cas

    store = cas.open_store(place, create=True)
    for number, trial in enumerate(sweep):
        with cas.record_run(store, "train", trial.params) as run:
            for step, loss in enumerate(trial.losses):
                run.track({"loss": loss}, step=step)
            run.log(trial.metrics)
            run.tag(f"sweep/{number}")
        if trial.losses:
            yield run.ref.hash_str


def fill_mlflow(place: str, sweep: Iterator[Trial]) -> Iterator[str]:
    """Write the rows that its client would, in bulk. The client would take many minutes."""
    import uuid

    import sqlalchemy
    from mlflow import MlflowClient
    from mlflow.store.tracking.dbmodels import models

    address = f"sqlite:///{place}"
    client = MlflowClient(address)
    experiment = client.create_experiment("sweep", f"{place}.artifacts")
    client.set_experiment_tag(experiment, "mlflow.experimentKind", "custom_model_development")
    now, long = int(time.time() * 1000), {}
    with sqlalchemy.create_engine(address).begin() as database:

        def insert(model: Any, rows: list[dict[str, Any]]) -> None:
            database.execute(sqlalchemy.insert(model), [row | {"run_uuid": key} for row in rows])

        for number, trial in enumerate(sweep):
            key, name, when = uuid.uuid4().hex, f"sweep/{number}", now + number
            run = {"name": name, "experiment_id": experiment, "status": "FINISHED", "user_id": "me"}
            run |= {"start_time": when, "end_time": when + 1, "artifact_uri": f"{place}.{key}"}
            insert(models.SqlRun, [run])
            insert(models.SqlTag, [{"key": "mlflow.runName", "value": name}])
            insert(models.SqlParam, [{"key": k, "value": str(v)} for k, v in trial.params.items()])
            step = max(len(trial.losses) - 1, 0)
            last = [
                {
                    "key": metric,
                    "value": value,
                    "timestamp": when,
                    "step": step * (metric == "loss"),
                }
                for metric, value in trial.metrics.items()
            ]
            earlier = [
                {"key": "loss", "value": loss, "timestamp": when, "step": step}
                for step, loss in enumerate(trial.losses[:-1])
            ]
            insert(models.SqlLatestMetric, last)
            insert(models.SqlMetric, earlier + last)
            if trial.losses:
                long[key] = trial.losses
    key, losses = [*long.items()][-1]
    assert [point.value for point in client.get_metric_history(key, "loss")] == losses
    yield from long


if __name__ == "__main__":
    tool, place, count, points = sys.argv[1:]
    fill = {"ours": fill_ours, "mlflow": fill_mlflow}[tool]
    print(*fill(place, trials(int(count), int(points))))
