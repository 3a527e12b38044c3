import argparse
import compileall
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    age_work,
    edit_work,
    graph_work,
    memory_work,
    million_work,
    packed_bytes_work,
    packed_scale_work,
    packed_speed_work,
    project_work,
    put_work,
    reading_work,
    s3_work,
    scale_work,
    step_work,
    tracking_work,
    ui_work,
    watching_work,
)
from benchmarks.harness import Bench
from support.s3_server import point_boto3_at, running_s3_server

WORK = {
    "put-file": put_work.put_file,
    "put-folder": put_work.put_folder,
    "copy-small": s3_work.copy_small,
    "copy-large": s3_work.copy_large,
    "walk": graph_work.walk,
    "gc": graph_work.gc,
    "start": graph_work.start,
    "recording": step_work.recording,
    "edits": step_work.edits,
    "tracing": step_work.tracing,
    "tracking": tracking_work.tracking,
    "watching": watching_work.watching,
    "ui": ui_work.ui,
    "memory": memory_work.memory,
    "scale": scale_work.scale,
    "packed-small": packed_speed_work.small_files,
    "packed-large": packed_speed_work.large_file,
    "packed-last-layer": packed_bytes_work.last_layer,
    "packed-every-weight": packed_bytes_work.every_weight,
    "packed-frame": packed_bytes_work.frame,
    "packed-three-files": packed_scale_work.three_files,
    "packed-more-bytes": packed_scale_work.more_bytes,
    "packed-memory-bytes": packed_scale_work.memory_for_bytes,
    "million": million_work.million,
    "million-flat": million_work.million_flat,
    "one-column": reading_work.one_column,
    "data-loader": reading_work.data_loader,
    "put-again": reading_work.put_again,
    "put-large-again": reading_work.put_large_again,
    "project-small": project_work.small_files,
    "project-large": project_work.large_file,
    "edit": edit_work.edit,
    "age": age_work.age,
    "small-writes": age_work.small_writes,
    "scale-s3": scale_work.scale_s3,
    "million-plain": million_work.million_plain,
}
BY_DEFAULT = [name for name in WORK if name not in ("scale-s3", "million-plain")]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark")
    parser.add_argument(
        "work", nargs="*", help=f"any of {', '.join(WORK)} (default: all but the last two)"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="output", help="where to work; needs 30 GB")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="a contender; or for million, folder or s3",
    )
    parser.add_argument(
        "--shrink",
        type=int,
        default=1,
        metavar="N",
        help="try edit, million, packed, project, tracking, ui or watching work at 1/N size",
    )
    options = parser.parse_args()
    if unknown := set(options.work) - set(WORK):
        parser.error(f"no such work: {', '.join(unknown)}")

    sys.stdout.reconfigure(line_buffering=True)  # so that a log shows how far a run has come
    # pip compiled the peers when it installed them, and an editable install is left as source.
    compileall.compile_dir(Path(__file__).parents[2] / "src", quiet=1)
    base = Path(options.folder).resolve()
    base.mkdir(exist_ok=True)
    os.environ.update(DVC_NO_ANALYTICS="1", CI="true")  # under CI, DVC looks for no update
    for name in [name for name in os.environ if name.startswith("RESTIC_")]:
        del os.environ[name]
    os.environ["RESTIC_PASSWORD"] = "benchmark"
    for name in options.work or BY_DEFAULT:
        with (
            tempfile.TemporaryDirectory(prefix="benchmark-", dir=base) as folder,
            running_s3_server("minio", folder) as server,
        ):
            point_boto3_at(server.endpoint)
            os.environ.update(CASM_CACHE_DIR=f"{folder}/cache", DVC_SITE_CACHE_DIR=f"{folder}/site")
            (settings := Path(folder, "aws-config")).touch()  # DVC refuses the null device for it.
            os.environ["AWS_CONFIG_FILE"] = str(settings)
            skipped = set(options.skip)
            WORK[name](Bench(Path(folder), server, options.repeats, skipped, options.shrink))


main()
