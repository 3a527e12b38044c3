"""The week with cas-manifest. Each step checks what a user would look at."""

import json
from collections.abc import Callable

from a_week.team import IMAGES, ROWS, ROWS_A_DAY, Team, expect

_NO_SERVER = "http://127.0.0.1:1"


def week(team: Team, serving: str, before_pruning: Callable[[], None]) -> None:
    run = team.run
    run("casm init --packed")
    team.add_images(IMAGES)
    with team.doing("Version the images, twice"):
        run("casm put images --tag data/images")
    for day in range(5):
        team.add_rows(ROWS_A_DAY if day else ROWS)
        with team.doing("Version the table on five days"):
            run("casm put sales.csv --tag data/sales")
        if not day:
            with team.doing("Run a step, and again when out of date"):
                run(
                    "casm run --in sales=data/sales --out totals=totals.csv --tag data/totals "
                    "--step totals -- python totals.py {sales} {totals}"
                )
    with team.doing("Fine-tune, kill and resume; and again"):
        team.kill_and_resume("python train.py models/latest 0.03 5")
    with team.doing("Sweep in four processes"):
        team.sweep("train.py")
    run("casm ls")
    best = next(iter(json.loads(run("casm tag --sort accuracy --json"))))
    run(f"casm tag prod/model {best}")
    run("casm show prod/model")
    first = _ship(team, serving)

    team.add_images(IMAGES // 20)
    with team.doing("Version the images, twice"):
        run("casm put images --tag data/images")
    expect("data/images has moved" in run("casm status --check", 1), "nothing is out of date")
    with team.doing("Run a step, and again when out of date"):
        run("casm redo data/totals --latest --yes")
    with team.doing("Fine-tune, kill and resume; and again"):
        run("python train.py models/latest 0.03 5")
    run("casm status data/totals models/latest --check")
    with team.doing("Query yesterday's table"):
        rows = run("python query.py data/sales~1")
    expect(int(rows) == team.rows - ROWS_A_DAY, "yesterday's table has other rows")

    run("casm tag prod/model models/latest")
    expect(_ship(team, serving) != first, "the service has the old model")
    run("casm tag prod/model prod/model~1")
    expect(_ship(team, serving) == first, "the rollback did not reach the service")

    with team.doing("Erase one file"):
        report = run("casm erase data/images:0/4.ppm --reason 'a request' --yes")
    expect("prod/model" in report, "the erase did not name the model")
    expect("a request" in run("casm put images", 1), "a put brought the file back")
    run("casm lineage prod/model data/totals --output lineage.html")
    run("casm lineage prod/model")
    before_pruning()
    with team.doing("Prune"):
        run("casm gc --grace 0 --yes")
    run("casm tag")
    run("casm du")
    run("casm verify")


def _ship(team: Team, serving: str) -> str:
    """Gives the id of the weights that the service then has, with the network and without."""
    service = {"CASM_CACHE_DIR": str(team.folder.with_name("service"))}
    with team.doing("Ship, ship again and roll back"):
        team.run(f"casm copy prod/model --to {serving} --without inputs --create --packed")
        weights = team.run(f"python serve.py {serving}", **service)
    # The cache knows a store by its server too, so the network goes by way of a dead proxy.
    offline = service | {"HTTP_PROXY": _NO_SERVER, "NO_PROXY": "", "no_proxy": ""}
    restarted = team.run(f"python serve.py {serving}", **offline, http_proxy=_NO_SERVER)
    expect(restarted.endswith(weights) and "as it was" in restarted, "no restart offline")
    return weights
