"""Peak memory, where objects are very large or many large ones move at once."""

import shutil
from pathlib import Path

from benchmarks.harness import CASM, Bench, command, print_verdict, random_file

_LIMIT_MIB = 300


def _round_trip(bench: Bench, title: str, data: Path) -> None:
    print(f"\nPeak MiB of whole commands, with {title}")

    def measure(step: str, *words: object) -> None:
        print_verdict(step, command(CASM, *words).peak_mib, _LIMIT_MIB)

    def copy(step: str, source: object, destination: object) -> None:
        measure(step, "copy", "data", "--from", source, "--to", destination)

    first, second = (bench.store(f"s3://{bench.server.new_bucket()}/store") for _ in range(2))
    measure("put", "put", data, "--tag", "data", "--store", local := bench.store())
    copy("copy to S3", local, first)
    bench.clear_scratch()
    copy("copy from S3 to S3", first, second)
    measure("verify on S3", "verify", "--store", second)
    copy("copy from S3", second, bench.store())
    bench.clear_scratch()
    measure("get from S3", "get", "data", bench.folder / bench.unique(), "--store", second)


def memory(bench: Bench) -> None:
    folder = bench.folder / "data"
    folder.mkdir()
    for number, mebibytes in enumerate([1] * 300 + [8] * 20 + [128] * 6):
        random_file(folder / f"{number}.bin", mebibytes)
    _round_trip(bench, "300 files of 1 MiB, 20 of 8 MiB and 6 of 128 MiB", folder)
    shutil.rmtree(folder)

    with folder.open("wb") as file:
        file.write(b"sparse")
        file.truncate(6 * 2**30)  # more than one S3 request may carry
    _round_trip(bench, "one file of 6 GiB", folder)
