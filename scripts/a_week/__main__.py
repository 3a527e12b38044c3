import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from a_week import with_casm, with_dvc
from a_week.team import Team
from support.s3_server import point_boto3_at, running_s3_server


def main() -> None:
    def measure(prefix: str) -> None:
        pages = (
            server.client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        )
        size = sum(item["Size"] for page in pages for item in page.get("Contents", ()))
        mebibytes.setdefault(prefix, []).append(size / 2**20)

    parser = argparse.ArgumentParser("scripts/week")
    parser.add_argument("--verbose", action="store_true", help="show each command and its output")
    parser.add_argument("--page", help="keep the lineage page here")
    options, mebibytes = parser.parse_args(), dict[str, list[float]]()
    with (
        tempfile.TemporaryDirectory(prefix="week-") as scratch,
        running_s3_server("minio", scratch) as server,
    ):
        point_boto3_at(server.endpoint)
        os.environ.update(CASM_CACHE_DIR=f"{scratch}/cache", DVC_SITE_CACHE_DIR=f"{scratch}/site")
        os.environ.update(DVC_NO_ANALYTICS="1", CI="true")  # under CI, DVC looks for no update
        url = f"s3://{(bucket := server.new_bucket())}"
        ours = Team(Path(scratch, "casm"), options.verbose, CASM_STORE=f"{url}/casm/team")
        with_casm.week(ours, f"{url}/casm/serving", partial(measure, "casm/"))
        measure("casm/")
        if options.page:
            Path(options.page).write_bytes((ours.folder / "lineage.html").read_bytes())
        (settings := Path(scratch, "aws-config")).touch()  # DVC refuses the null device for it
        theirs = Team(Path(scratch, "dvc"), options.verbose, AWS_CONFIG_FILE=str(settings))
        with_dvc.week(theirs, f"{url}/dvc/team", f"{url}/dvc/serving", partial(measure, "dvc/"))
        measure("dvc/")

    rows = [(work, time, theirs.seconds.get(work)) for work, time in ours.seconds.items()]
    rows.append(("Seconds in all", sum(ours.seconds.values()), sum(theirs.seconds.values())))
    rows += zip(("MiB on S3 before pruning", "MiB after"), *mebibytes.values(), strict=True)
    print(f"\n{'':<42}{'casm':>8}{'DVC':>8}")
    for work, one, other in rows:
        print(f"{work:<42}{one:8.1f}{'' if other is None else f'{other:8.1f}'}")


main()
