"""Deletes this week's checkpoints from MLflow, and the runs of the sweep."""

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

client = MlflowClient()
for run in client.search_runs([client.get_experiment_by_name("stripes").experiment_id]):
    if not run.info.run_name.startswith("old/"):
        get_artifact_repository(run.info.artifact_uri).delete_artifacts()
    if run.info.run_name.startswith("sweep/"):
        client.delete_run(run.info.run_id)
