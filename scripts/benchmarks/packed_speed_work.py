"""Putting into a packed store on S3 and getting back, beside restic."""

import time
from pathlib import Path
from statistics import median

from benchmarks.harness import CASM, COMMAND, Bench, Sample, Target, command, random_folder, run
from benchmarks.inputs import weights_file
from benchmarks.latency import delayed
from benchmarks.restic import Restic
from support.s3_server import point_boto3_at


class _RoundTrip:
    """Each put goes to a new store or repository, and each get reads the latest."""

    def __init__(self, bench: Bench, data: Path) -> None:
        self._bench, self._data = bench, data
        self._bucket = bench.server.new_bucket()
        self._restic = Restic(bench, self._bucket)
        self._store = self._repository = ""
        self.unsynced: list[float] = []
        """The seconds that it took to sync after each restore."""

    def put(self) -> Sample:
        self._store = self._bench.store(f"s3://{self._bucket}/{self._bench.unique()}", packed=True)
        self._bench.use_cold_cache()
        return command(CASM, "put", self._data, "--tag", "data", "--store", self._store)

    def backup(self) -> Sample:
        self._repository = self._restic.repository()
        return self._restic.backup(self._repository, self._data)

    def get(self) -> Sample:
        self._bench.use_cold_cache()
        sample = command(CASM, "get", "data", path := self._bench.fresh(), "--store", self._store)
        self._check(path)
        return sample

    def restore(self) -> Sample:
        sample = self._restic.restore(self._repository, folder := self._bench.fresh())
        start = time.perf_counter()
        run("sync", "--file-system", folder)
        self.unsynced.append(time.perf_counter() - start)
        self._check(folder / self._data.name)
        return sample

    def _check(self, path: Path) -> None:
        run("diff", "--recursive", "--brief", self._data, path)
        # Folders stay: ext4 can be slow to create files just after many were deleted.
        if path.is_file():
            path.unlink()


def _beside_restic(bench: Bench, title: str, data: Path, most: float) -> None:
    trip, target = _RoundTrip(bench, data), Target(most, ("restic",))
    with delayed(bench.server.endpoint, 0.020) as distant:
        for how, endpoint in (("direct", bench.server.endpoint), ("at 20 ms", distant)):
            point_boto3_at(endpoint)
            puts = {COMMAND: trip.put, "restic": trip.backup}
            bench.compare(f"Put {title} to packed S3, {how}", puts, target, inputs=[data])
            gets = {COMMAND: trip.get, "restic": trip.restore}
            bench.compare(f"Get {title} from packed S3, {how}", gets, target)
            if trip.unsynced:
                seconds = median(trip.unsynced)
                print(
                    f"  casm syncs what it writes. restic does not: that takes {seconds:.3f} s more"
                )
                trip.unsynced.clear()


def small_files(bench: Bench) -> None:
    count = bench.sized(20_000)
    _beside_restic(bench, f"{count:,} x 4 KiB", random_folder(bench.folder / "data", count), 0.7)


def large_file(bench: Bench) -> None:
    size = bench.sized(512)
    _beside_restic(bench, f"{size} MiB of float32", weights_file(bench.folder / "data", size), 1.0)
