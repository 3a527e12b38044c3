"""The timed calls of hashfs and cas-manifest 0.4.1. Each runs in that peer's own environment."""

import os
import sys
from pathlib import Path

from hashfs import HashFS

from benchmarks.timing import expect, timed


def _files(path: str) -> list[str]:
    return sorted(map(str, Path(path).iterdir())) if os.path.isdir(path) else [path]


def _s3(cache: str, bucket: str, prefix: str) -> HashFS:
    import boto3

    from cas_manifest.s3_hashfs import S3CasInfo, S3HashFS

    os.makedirs(cache)
    return S3HashFS(Path(cache), boto3.client("s3"), S3CasInfo(bucket, prefix))


def put(root: str, path: str) -> None:
    fs, files = HashFS(root), _files(path)
    with timed():
        for each in files:
            fs.put(each)
    expect(fs.count(), len(files))


def upload(cache: str, bucket: str, prefix: str, path: str, count: str) -> None:
    fs, files = _s3(cache, bucket, prefix), _files(path)[: int(count)]
    with timed():
        for each in files:
            fs.put(each)


def download(cache: str, bucket: str, prefix: str, *ids: str) -> None:
    fs = _s3(cache, bucket, prefix)
    with timed():
        for each in ids:
            fs.get(each)
    expect(fs.count(), len(ids))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
