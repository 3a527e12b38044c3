"""Copying to S3 and back."""

import os
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    CASM,
    COMMAND,
    DVC,
    OURS,
    Bench,
    Contender,
    Sample,
    Target,
    call,
    command,
    random_file,
    random_folder,
    run,
)
from benchmarks.latency import delayed
from cas_manifest import open_store
from support.s3_server import point_boto3_at

OLD = "cas-manifest-0.4.1"
_OLD_SAMPLE = 100  # 0.4.1 moves one object at a time, so its time is scaled up from this many


class _Shipment:
    """The same data in a store and in a DVC project, each also present in the bucket."""

    def __init__(self, bench: Bench, data: Path) -> None:
        self.bench, self.data = bench, data
        self.bucket = bench.server.new_bucket()
        self.local = bench.store(bench.folder / "store")
        run(CASM, "put", data, "--tag", "data", "--store", self.local)
        self.remote = bench.store(self._url())
        run(CASM, "copy", "data", "--store", self.local, "--to", self.remote)
        files = sorted(open_store(self.local).objects.scan(), key=lambda each: each.size)
        self.count = len(files)
        self.sample = [each.id for each in files if each.size >= 4096][:_OLD_SAMPLE]
        self.scale = (self.count - 1) / len(self.sample)
        self.dvc_remote = self._url()
        if "dvc" not in bench.skipped:
            self.project = bench.dvc_project(bench.folder / "project", data)
            run(DVC, "add", data.name, cwd=self.project)
            self._dvc("push", self.project, self.dvc_remote)

    def _url(self) -> str:
        return f"s3://{self.bucket}/{self.bench.unique()}"

    def _dvc(self, verb: str, project: Path, url: str) -> Sample:
        run(DVC, "remote", "add", "--default", "--force", "remote", url, cwd=project)
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        run(DVC, "remote", "modify", "remote", "endpointurl", endpoint, cwd=project)
        settings = project / "aws-config"  # DVC refuses the null device in its place
        settings.touch()
        return command("env", f"AWS_CONFIG_FILE={settings}", DVC, verb, cwd=project)

    def _s5cmd(self, verb: str, source: object, destination: object) -> Sample:
        endpoint = os.environ["AWS_ENDPOINT_URL"]
        options = ["--endpoint-url", endpoint, "--log", "error"]
        return command("s5cmd", *options, verb, "--exclude", "*.cas/*", source, destination)

    def _old(self, name: str, prefix: str, *arguments: object) -> Sample:
        sample = call(name, self.bench.fresh(), self.bucket, prefix, *arguments, peer=OLD)
        return sample._replace(seconds=sample.seconds * self.scale)

    def _ours(self, source: object, destination, count: int) -> dict[str, Contender]:
        return {
            OURS: lambda: call("copy", source, destination(), count),
            COMMAND: lambda: command(CASM, "copy", "data", "--from", source, "--to", destination()),
        }

    def upload(self) -> dict[str, Contender]:
        return self._ours(self.local, lambda: self.bench.store(self._url()), self.count) | {
            "s5cmd": lambda: self._s5cmd("cp", f"{self.local}/", f"{self._url()}/"),
            "dvc": lambda: self._dvc("push", self.project, self._url()),
            "0.4.1": lambda: self._old("upload", self.bench.unique(), self.data, len(self.sample)),
        }

    def bare_puts(self) -> Sample:
        return call("bare_puts", self.local, self.bucket, self.bench.unique())

    def download(self) -> dict[str, Contender]:
        def dvc_fetch() -> Sample:
            project = self.bench.dvc_project(None, self.project / f"{self.data.name}.dvc")
            return self._dvc("fetch", project, self.dvc_remote)

        return self._ours(self.remote, self.bench.store, self.count) | {
            "s5cmd": lambda: self._s5cmd("cp", f"{self.remote}/*", f"{self.bench.fresh()}/"),
            "dvc": dvc_fetch,
            "0.4.1": lambda: self._old("download", self.remote.rpartition("/")[2], *self.sample),
        }

    def again(self) -> dict[str, Contender]:
        return self._ours(self.local, lambda: self.remote, 0) | {
            "s5cmd": lambda: self._s5cmd("sync", f"{self.local}/", f"{self.remote}/"),
            "dvc": lambda: self._dvc("push", self.project, self.dvc_remote),
        }


def copy_small(bench: Bench) -> None:
    shipment = _Shipment(bench, random_folder(bench.folder / "data", 3000))
    targets = Target(1.0, ("s5cmd",)), Target(0.33, ("dvc",))
    inputs = [shipment.local]
    with delayed(bench.server.endpoint, 0.020) as distant:
        for how, endpoint in (("direct", bench.server.endpoint), ("at 20 ms", distant)):
            point_boto3_at(endpoint)
            uploads = shipment.upload() | {"bare puts": shipment.bare_puts}
            bench.compare(f"Copy 3,000 x 4 KiB to S3, {how}", uploads, *targets, inputs=inputs)
            bench.compare(f"Copy 3,000 x 4 KiB from S3, {how}", shipment.download(), *targets)
    point_boto3_at(bench.server.endpoint)
    bench.compare("Copy again with nothing to move", shipment.again(), targets[0])


def _synced(contender: Contender, folder: Path) -> Sample:
    sample, started = contender(), time.perf_counter()
    run("sync", "--file-system", folder)
    return sample._replace(seconds=sample.seconds + time.perf_counter() - started)


def copy_large(bench: Bench) -> None:
    data = random_file(bench.folder / "data", 512)
    shipment = _Shipment(bench, data)

    def hash_alone() -> Sample:
        bench.clear_scratch()
        return call("sha256", data)

    for way, contenders in (("to", shipment.upload()), ("from", shipment.download())):
        contenders["sha256"] = hash_alone
        if way == "from":  # a copy syncs what it writes, and s5cmd does not
            contenders["s5cmd, then sync"] = partial(_synced, contenders["s5cmd"], bench.folder)
        bench.compare(
            f"Copy 512 MiB {way} S3",
            contenders,
            Target(1.1, ("s5cmd", "sha256")),
            inputs=[data, shipment.local],
        )
