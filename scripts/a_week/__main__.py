import argparse
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.browsing import QUIET_MLFLOW, mlflow_server
from support.s3_server import S3Server, point_boto3_at, running_s3_server


def main() -> None:
    parser = argparse.ArgumentParser("scripts/week")
    parser.add_argument("--verbose", action="store_true", help="show each command and its output")
    parser.add_argument("--page", help="keep the lineage page here")
    parser.add_argument(
        "--shrink",
        type=int,
        default=1,
        metavar="N",
        help="divide the sizes by N, and work both weeks at once: a check, and no measurement",
    )
    options = parser.parse_args()
    if options.shrink < 1:
        parser.error("--shrink takes 1 or more")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Or the servers would outlive it.
    with (
        tempfile.TemporaryDirectory(prefix="week-") as scratch,
        running_s3_server("minio", scratch) as s3,
    ):
        _isolate(s3, Path(scratch))
        _work(s3, Path(scratch), options)


def _isolate(s3: S3Server, scratch: Path) -> None:
    """Keep the user's own accounts and settings out, and each tool from calling its makers."""
    for name in [name for name in os.environ if name.startswith(("CASM_", "MLFLOW_", "GIT_"))]:
        del os.environ[name]
    point_boto3_at(s3.endpoint)
    (settings := scratch / "aws-config").touch()  # DVC refuses the null device for it.
    (scratch / "gitconfig").write_text("[user]\nname = team\nemail = team@example.com\n")
    os.environ.update(AWS_CONFIG_FILE=str(settings), GIT_CONFIG_GLOBAL=f"{scratch}/gitconfig")
    os.environ.update(QUIET_MLFLOW, MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
    os.environ.update(DVC_NO_ANALYTICS="1", CI="true")  # Under CI, DVC looks for no update.


def _work(s3: S3Server, scratch: Path, options: argparse.Namespace) -> None:
    # MLflow reads its variables as it is imported.
    from a_week.past import log_old_runs, make_dvc_repository
    from a_week.team import Sizes, Team, expect
    from a_week.with_casm import WithCasm
    from a_week.with_dvc import WithDvc

    def stored_mib(prefix: str) -> float:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
        return sum(item["Size"] for page in pages for item in page.get("Contents", ())) / 2**20

    client, bucket, sizes = s3.client(), s3.new_bucket(), Sizes().shrunk(options.shrink)
    ours, theirs = (
        week(
            Team(scratch / name, sizes, options.verbose),
            f"s3://{bucket}/{name}",
            partial(stored_mib, name),
        )
        for week, name in ((WithCasm, "casm"), (WithDvc, "dvc"))
    )
    theirs.team.home.mkdir()
    (scratch / "mlflow").mkdir()
    with ThreadPoolExecutor() as pool:
        repository = pool.submit(make_dvc_repository, theirs.team, theirs.bucket)
        with mlflow_server(scratch / "mlflow/runs.db", workers=1) as address:
            os.environ["MLFLOW_TRACKING_URI"] = address
            log_old_runs(theirs.bucket)
            repository.result()
            shutil.copytree(theirs.team.home / "hub.git", ours.team.home / "hub.git")
            ours.team.commits.update(theirs.team.commits)
            ours.move_in()
            if options.shrink == 1:  # Or the first week alone would pay for a cold PyTorch.
                ours.run("python -c 'import model'")
            other = pool.submit(theirs.work)
            if options.shrink == 1:  # For a measurement, one week ends before the other begins.
                other.result()
            ours.work()
            other.result()
    expect(ours.served == theirs.served, "The two weeks trained different models.")
    if options.page:
        shutil.copyfile(ours.team.home / "lineage.html", options.page)

    seconds, others = ours.team.seconds, theirs.team.seconds
    rows = [(work, time, others.get(work)) for work, time in seconds.items()]
    rows.append(("Seconds for what both do", sum(map(seconds.get, others)), sum(others.values())))
    titles = ("MiB on S3 before pruning", "MiB after")
    rows += zip(titles, ours.mebibytes, theirs.mebibytes, strict=True)
    print(f"\n{'':<44}{'casm':>8}{'DVC, MLflow':>13}")
    for work, one, other in rows:
        print(f"{work:<44}{one:8.1f}{'' if other is None else f'{other:13.1f}'}")
    if options.shrink > 1:
        print("Both weeks ran at once on small data, so these figures compare nothing.")


main()
