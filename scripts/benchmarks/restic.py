"""restic, with its default settings, on the S3 server that boto3 is pointed at."""

import os
from pathlib import Path

from benchmarks.harness import Bench, Sample, command, run


class Restic:
    """A repository is named by its prefix in `bucket`. Every command starts with a cold cache."""

    def __init__(self, bench: Bench, bucket: str) -> None:
        self._bench, self._bucket = bench, bucket
        self._empty: dict[str, bytes] = {}

    def repository(self) -> str:
        """A new, empty one. All but the first are copies, since `init` takes seconds."""
        prefix, client = self._bench.unique(), self._bench.server.client()
        if self._empty:
            for name, data in self._empty.items():
                client.put_object(Bucket=self._bucket, Key=prefix + name, Body=data)
            return prefix
        run(*self._words(prefix), "init")
        for each in client.list_objects_v2(Bucket=self._bucket, Prefix=f"{prefix}/")["Contents"]:
            body = client.get_object(Bucket=self._bucket, Key=each["Key"])["Body"]
            self._empty[each["Key"].removeprefix(prefix)] = body.read()
        return prefix

    def backup(self, repository: str, path: Path) -> Sample:
        return command(*self._words(repository), "backup", path.name, cwd=path.parent)

    def restore(self, repository: str, folder: Path) -> Sample:
        """What was backed up appears in `folder`, under its own name."""
        return command(*self._words(repository), "restore", "latest", "--target", folder)

    def _words(self, repository: str) -> list[object]:
        url = f"s3:{os.environ['AWS_ENDPOINT_URL']}/{self._bucket}/{repository}"
        return ["restic", "--quiet", "--repo", url, "--cache-dir", self._bench.fresh()]
