"""The same data with DVC, which has no erase."""

import os
from collections.abc import Callable

from a_week.team import IMAGES, RATES, ROWS, ROWS_A_DAY, Team

_LOAD = "import model, torch; model.build().load_state_dict(torch.load('served.pt'))"
_COUNT = "import duckdb; print(duckdb.read_csv('yesterday.csv').count('*').fetchall())"


def week(team: Team, remote: str, serving: str, before_pruning: Callable[[], None]) -> None:
    def version(*paths: str) -> None:
        run(f"dvc add --quiet {' '.join(paths)}")
        run(f"dvc push --quiet {' '.join(paths)}")
        team.commit()

    def repro() -> None:
        with team.doing("Run a step, and again when out of date"):
            run("dvc repro --quiet")
            run("dvc push --quiet totals")
            team.commit()

    def ship(file: str, version: str = "HEAD") -> None:
        (team.folder / "served.pt").unlink(missing_ok=True)
        with team.doing("Ship, ship again and roll back"):
            run(f"dvc push --quiet --remote serving {file}")
            run(f"dvc get --quiet --remote serving --rev {version} . {file} --out served.pt")
            run(f'python -c "{_LOAD}"')

    run = team.run
    run("dvc init --quiet")
    run("dvc config core.analytics false")
    run("dvc config core.check_update false")
    for name, url in (("--default team", remote), ("serving", serving)):
        run(f"dvc remote add --quiet {name} {url}")
        run(f"dvc remote modify {name.split()[-1]} endpointurl {os.environ['AWS_ENDPOINT_URL']}")
    with (team.folder / ".gitignore").open("a") as ignored:
        ignored.write("/served.pt\n")
    team.add_images(IMAGES)
    with team.doing("Version the images, twice"):
        version("images")
    for day in range(5):
        team.add_rows(ROWS_A_DAY if day else ROWS)
        with team.doing("Version the table on five days"):
            version("sales.csv")
        run(f"git tag day-{day}")
        if not day:
            run(
                "dvc stage add -q -n totals -d sales.csv -o totals.csv "
                "python totals.py sales.csv totals.csv"
            )
            repro()
    with team.doing("Fine-tune, kill and resume; and again"):
        team.kill_and_resume("python train_to_files.py models/latest 0.03 5")
        version("models-latest.pt")
    with team.doing("Sweep in four processes"):
        team.sweep("train_to_files.py")
        version(*(f"sweep-{rate}.pt" for rate in RATES))
    ship("models-latest.pt")
    run("git tag first")

    team.add_images(IMAGES // 20)
    with team.doing("Version the images, twice"):
        version("images")
    repro()
    with team.doing("Fine-tune, kill and resume; and again"):
        run("python train_to_files.py models/latest 0.03 5")
        version("models-latest.pt")
    with team.doing("Query yesterday's table"):
        run("dvc get --quiet --rev day-3 . sales.csv --out yesterday.csv")
        run(f'python -c "{_COUNT}"')
    ship("models-latest.pt")
    ship("models-latest.pt", "first")
    before_pruning()
    with team.doing("Prune"):
        run("dvc gc --quiet --workspace --cloud --force")
