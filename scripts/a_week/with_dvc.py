"""The week with DVC and MLflow. They have no licence gate, no attestation and no erase."""

import os
from contextlib import AbstractContextManager, nullcontext

from selenium.webdriver import Chrome

from a_week.story import Week

_COUNT = "import duckdb; print(duckdb.read_csv('../yesterday.csv').count('*').fetchall()[0][0])"


class WithDvc(Week):
    trainer = "train_with_mlflow.py"
    rows_of_runs = ".ag-row"

    def pull(self) -> None:
        self.run("dvc pull --quiet")

    def version(self, path: str) -> None:
        self.run(f"dvc add --quiet {path}")
        self.run(f"dvc push --quiet {path}")

    def count_sales(self, commit: str) -> int:
        self.run(f"dvc get --quiet --rev {commit} . sales.csv --out ../yesterday.csv")
        return int(self.run(f'python -c "{_COUNT}"'))

    def run_scripts(self) -> str:
        if "prepare" not in (self.team.folder / "dvc.yaml").read_text():
            stage = "-n prepare -d images -d prepare.py -o examples.bin python prepare.py"
            self.run(f"dvc stage add --quiet {stage}")
        return self.run("dvc repro")

    def share_results(self) -> None:
        self.run("dvc push --quiet prepare totals")

    def version_model(self) -> None:
        self.version("model.safetensors")

    def ship(self, version: str) -> str:
        if len(self.served) < 2:  # The model of a rollback is there already.
            self.run("dvc push --quiet --remote serving model.safetensors")
        source = f"--remote serving --rev {version} . model.safetensors"
        self.run(f"dvc get --quiet --force {source} --out ../served.safetensors")
        return self.run("python weights.py ../served.safetensors")

    def serving_runs(self) -> AbstractContextManager[str]:
        return nullcontext(f"{os.environ['MLFLOW_TRACKING_URI']}/#/experiments/1/runs")

    def open_curves(self, browser: Chrome) -> None:
        browser.get(f"{browser.current_url.partition('?')[0]}?compareRunsMode=CHART")

    def move_image(self, old: str, new: str) -> None:
        self.run(f"mv images/{old} images/{new}")
        self.version("images")

    def prune(self) -> None:
        self.run("python prune_mlflow.py")
        self.run("dvc gc --quiet --all-commits --cloud --force")

    def data_at(self, commit: str) -> dict[str, str]:
        if not (self.team.folder / ".dvc/cache").exists():
            self.run("dvc fetch --quiet --all-commits")
        self.run(f"git checkout --quiet {commit}")
        self.run("dvc checkout --quiet")
        return self.team.data()
