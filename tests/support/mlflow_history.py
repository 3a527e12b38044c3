"""Run by the real MLflow's Python: `mlflow_history.py URI FOLDER first|later|offline`."""

import math
import sys
from pathlib import Path

import mlflow
import pandas as pd
from mlflow.entities import LoggedModelInput, Metric

uri, folder, part = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
mlflow.set_tracking_uri(uri)
client = mlflow.MlflowClient()


def log_model(name, weights):
    (files := folder / f"model-{weights}").mkdir()
    (files / "model.pkl").write_text(weights)  # It is no pickle, so loading it would fail.
    model = mlflow.initialize_logged_model(name, params={"layers": "2"})
    client.log_model_artifacts(model.model_id, str(files))
    mlflow.finalize_logged_model(model.model_id, "READY")
    return model


def named(name):
    [run] = client.search_runs(["1", "2"], f"run_name = '{name}'")
    return run.info.run_id


def first():
    mlflow.set_experiment("churn")
    client.create_registered_model("churn")
    tags = {"mlflow.source.git.commit": "ab" * 20, "mlflow.user": "ada", "team": "risk"}
    with mlflow.start_run(run_name="sweep"):
        with mlflow.start_run(run_name="good", nested=True, tags=tags) as run:
            mlflow.log_params({"lr": 0.1, "zip": "007", "db_password": "hunter2-x9"})
            mlflow.set_tag("hash_str", "cd" * 32)
            rows = pd.DataFrame({"x": [1.5]})
            data = mlflow.data.from_pandas(rows, source="/data/rows.csv", name="rows")
            mlflow.log_input(data, "training")
            for step, value in enumerate([2.0, math.nan, math.inf, 0.5]):
                mlflow.log_metric("eval/loss", value, step, timestamp=1000 + step)
            for start in range(0, 25_001, 1000):  # MLflow sends 25,000 points a page.
                steps = range(start, min(start + 1000, 25_001))
                client.log_batch(run.info.run_id, [Metric("n", at, 5, at) for at in steps])
            mlflow.log_text("plot", "plots/a b é.txt")
            mlflow.log_text("old style", "old/model.pkl")
            model = log_model("net", "weights")
        client.create_model_version("churn", model.model_uri, model_id=model.model_id)
        client.create_model_version("churn", f"runs:/{run.info.run_id}/old", run.info.run_id)
    with mlflow.start_run(run_name="evaluate") as run:
        client.log_inputs(run.info.run_id, models=[LoggedModelInput(model.model_id)])
    for status in ("FAILED", "KILLED"):
        run = mlflow.start_run(run_name=status.lower())
        mlflow.log_metric("loss", 9.0)
        mlflow.log_text(status, "last/log.txt")
        mlflow.end_run(status)
    client.create_model_version("churn", f"{run.info.artifact_uri}/last", run.info.run_id)
    lone = log_model("lone", "from nowhere")
    client.create_model_version("churn", lone.model_uri, model_id=lone.model_id)
    for alias in ("champion", "mine", "gone"):
        client.set_registered_model_alias("churn", alias, "1")
    client.create_registered_model("twin")
    client.create_model_version("twin", lone.model_uri, model_id=lone.model_id)
    client.create_prompt("greeting")
    client.end_trace(client.start_trace("chat", experiment_id="1").trace_id)
    client.transition_model_version_stage("churn", "2", "Production")
    client.create_run("1", start_time=10**12, run_name="abandoned")
    client.create_run("1", run_name="running")
    with mlflow.start_run(run_name="deleted") as run:
        pass
    client.delete_run(run.info.run_id)
    mlflow.set_experiment(experiment_id=client.create_experiment("on disk", str(folder / "disk")))
    with mlflow.start_run(run_name="local"):
        mlflow.log_text("one", "result.txt")
    alike = client.create_run(client.create_experiment("churn "), run_name="alike")
    client.set_terminated(alike.info.run_id)


def later():
    client.set_terminated(named("running"))
    client.log_text(named("good"), "new", "plots/new.txt")
    client.set_tag(named("evaluate"), "checked", "yes")
    client.delete_run(named("failed"))
    client.log_metric(named("killed"), "loss", 7.0, step=-1)  # No summary of the run shows it.
    client.delete_logged_model(client.search_logged_models(["1"], "name = 'net'")[0].model_id)
    with mlflow.start_run(named("local")):
        mlflow.log_text("two", "result.txt")
    for alias in ("champion", "mine"):
        client.set_registered_model_alias("churn", alias, "2")
    client.delete_registered_model_alias("churn", "gone")


def offline():
    mlflow.set_experiment("old")
    with mlflow.start_run(run_name="filed"):
        mlflow.log_metric("loss", 1.0)
        mlflow.log_text("filed", "a.txt")
    with mlflow.start_run(run_name="purged"):
        model = log_model("net", "weights")
    client.create_registered_model("old")
    client.create_model_version("old", model.model_uri, model_id=model.model_id)
    for alias in ("gone", "kept"):
        client.set_registered_model_alias("old", alias, "1")
    with mlflow.start_run(run_name="evaluate") as run:
        client.log_inputs(run.info.run_id, models=[LoggedModelInput(model.model_id)])
    mlflow.set_experiment(experiment_id=client.create_experiment("away", str(folder / "away")))
    with mlflow.start_run(run_name="away"):
        mlflow.log_text("away", "a.txt")


{"first": first, "later": later, "offline": offline}[part]()
