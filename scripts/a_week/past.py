"""What the team has when the week begins: a DVC repository, and runs in MLflow."""

import os
import shutil
from pathlib import Path

from mlflow import MlflowClient

from a_week.team import Team

OLD_RUNS = {"old/0.2": [1.4, 0.9, 0.7], "old/0.4": [1.4, 0.8, 0.5]}
"""Each run's curve of loss."""
CHAMPION = "the weights of old/0.4"


def make_dvc_repository(team: Team, bucket: str) -> None:
    """Leave two commits in `hub.git`, and their data in DVC's remote."""
    run = team.run
    run("git init --quiet --bare --initial-branch main hub.git")
    team.clone("ann")
    project = Path(__file__).with_name("project")
    shutil.copytree(project, team.folder, dirs_exist_ok=True)
    (team.folder / ".gitignore").write_text("__pycache__\n/checkpoints\n")
    run("dvc init --quiet")
    remotes = "".join(
        f"['remote \"{name}\"']\nurl = {bucket}/{name}\n"
        f"endpointurl = {os.environ['AWS_ENDPOINT_URL']}\n"
        for name in ("team", "serving")
    )
    core = "[core]\nremote = team\nanalytics = false\ncheck_update = false\n"
    (team.folder / ".dvc/config").write_text(core + remotes)
    team.add_images(team.sizes.images)
    team.add_rows(team.sizes.rows)
    run("dvc add --quiet images sales.csv")
    run("dvc stage add --run -q -n totals -d sales.csv -d totals.py -o totals.csv python totals.py")
    team.commit()
    team.add_rows(team.sizes.rows_a_day)
    run("dvc repro --quiet")
    team.commit()
    run("dvc push --quiet --all-commits")


def log_old_runs(bucket: str) -> None:
    client = MlflowClient()
    experiment = client.create_experiment("stripes", f"{bucket}/mlflow")
    for name, losses in OLD_RUNS.items():
        run = client.create_run(experiment, run_name=name).info
        client.log_param(run.run_id, "rate", name.removeprefix("old/"))
        for step, loss in enumerate(losses):
            client.log_metric(run.run_id, "loss", loss, step=step)
        client.log_text(run.run_id, f"the weights of {name}", "model/weights.txt")
        client.set_terminated(run.run_id)
    client.create_registered_model("stripes")
    best = client.create_model_version("stripes", f"{run.artifact_uri}/model", run.run_id)
    client.set_registered_model_alias("stripes", "champion", best.version)
