"""The bytes that the next version of a checkpoint or a frame adds, and that its copy sends."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import CASM, TOOLS, Bench, print_verdict, run
from benchmarks.restic import Restic
from benchmarks.wire import counted
from cas_manifest import Frame, Tags, open_store

_FRAME_ROWS = 1_565_000  # 44 MiB as Parquet


class _Added(NamedTuple):
    """What our second version cost, by every file or key of the store."""

    in_folder: int
    on_s3: int
    sent: int


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _bucket_bytes(bench: Bench, bucket: str) -> int:
    pages = bench.server.client().get_paginator("list_objects_v2").paginate(Bucket=bucket)
    return sum(each["Size"] for page in pages for each in page.get("Contents", ()))


def _ours(bench: Bench, put: Callable[[Path, int], object]) -> _Added:
    """`put` stores a version in a folder, tagged `v0` or `v1`. Each is then copied to S3."""
    local, bucket = bench.store(packed=True), bench.server.new_bucket()
    remote = bench.store(f"s3://{bucket}/store", packed=True)
    for version in (0, 1):
        before = _folder_bytes(local), _bucket_bytes(bench, bucket)
        put(local, version)
        with counted(bench.server.endpoint) as traffic:
            run(CASM, "copy", f"v{version}", "--from", local, "--to", remote)
    after = _folder_bytes(local), _bucket_bytes(bench, bucket)
    bench.use_cold_cache()
    run(CASM, "verify", "--store", remote)
    return _Added(after[0] - before[0], after[1] - before[1], traffic.sent)


def _restic(bench: Bench, paths: list[Path]) -> tuple[int, int]:
    """The bytes stored and sent for the last of `paths`."""
    restic = Restic(bench, bucket := bench.server.new_bucket())
    repository = restic.repository()
    for path in paths:
        before = _bucket_bytes(bench, bucket)
        with counted(bench.server.endpoint) as traffic:
            restic.backup(repository, path)
    return _bucket_bytes(bench, bucket) - before, traffic.sent


def _in_xet_environment(*words: object, cache: Path) -> None:
    settings = ["HF_XET_TELEMETRY_ENABLED=0", "HF_HUB_DISABLE_TELEMETRY=1", f"HF_XET_CACHE={cache}"]
    run("env", *settings, TOOLS / "xet/bin/python", "-m", "benchmarks.checkpoints", *words)


def _xet(bench: Bench, paths: list[Path]) -> int:
    """The bytes of xorbs and shards for the last of `paths`: what a server would be sent."""

    def uploaded() -> int:
        return sum(map(_folder_bytes, (folder / "xet/xorbs/xorbs", folder / "xet/xorbs/shards")))

    folder, cache = bench.fresh(), bench.fresh()
    for path in paths:
        before = uploaded()
        _in_xet_environment("add_to_xet", folder, path, cache=cache)
    return uploaded() - before


def _show(name: str, count: int, size: int) -> None:
    print(f"  {name:<28}{count:14,} bytes {count / size:8.4f}")


def _show_ours(added: _Added, size: int) -> None:
    for name, count in zip(("stored in a folder", "stored on S3", "sent"), added, strict=True):
        _show(f"ours, {name}", count, size)


def _checkpoint(bench: Bench, name: str, change: str, dtype: str, share: float | None) -> None:
    """The target is `share` of the checkpoint's size or, without one, Xet's bytes."""
    paths = [bench.fresh() / name for _ in range(2)]
    _in_xet_environment("write", *paths, change, dtype, cache=bench.fresh())
    size = paths[1].stat().st_size
    print(f"\nThe next {name} in {dtype}, {change} changed: {size:,} bytes")

    added = _ours(bench, lambda store, n: run(CASM, "put", paths[n], "--tag", f"v{n}", "-s", store))
    _show_ours(added, size)
    if "restic" not in bench.skipped:
        for way, count in zip(("stored", "sent"), _restic(bench, paths), strict=True):
            _show(f"restic, {way}", count, size)
    if "xet" not in bench.skipped:
        _show("Xet, stored or sent", xet := _xet(bench, paths), size)
    for way, count in (("stored", max(added.in_folder, added.on_s3)), ("sent", added.sent)):
        if share:
            print_verdict(f"{way} / size", count / size, share, digits=3)
        elif "xet" not in bench.skipped:
            print_verdict(f"{way} / Xet", count / xet, 1, digits=3)
    bench.clear_scratch()


def last_layer(bench: Bench) -> None:
    for name in ("model.safetensors", "model.pt"):
        _checkpoint(bench, name, "last layer", "float32", None)


def every_weight(bench: Bench) -> None:
    for dtype, share in (("float32", 0.85), ("bfloat16", 0.70)):
        _checkpoint(bench, "model.safetensors", "every weight", dtype, share)


def _events(rows: int) -> pd.DataFrame:
    generator = np.random.default_rng(0)
    seconds = generator.integers(1, 30, rows).cumsum()
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(seconds, unit="s"),
            "user": generator.integers(0, 1_000_000, rows),
            "city": generator.choice([f"city {number}" for number in range(500)], rows),
            "price": generator.lognormal(3, 1, rows).round(2),
            "x": generator.standard_normal(rows),
            "y": generator.standard_normal(rows),
        }
    )


def _dump(frames: list[pd.DataFrame], sizes: list[int], location: Path, version: int) -> None:
    store = open_store(location)
    frame = Frame.pack(frames[version], store)
    Tags(store)[f"v{version}"] = frame.self_dump(store)
    sizes.append(frame.data.blob_size)


def frame(bench: Bench) -> None:
    rows = bench.sized(_FRAME_ROWS)
    longer = _events(rows + rows // 100)
    first = longer.iloc[:rows]
    shorter = first.drop(range(rows // 2, rows // 2 + 1000)).reset_index(drop=True)
    changes = ("1% more rows", longer, 0.05), ("1,000 middle rows removed", shorter, 0.25)
    for change, second, share in changes:
        sizes: list[int] = []
        added = _ours(bench, partial(_dump, [first, second], sizes))
        print(f"\nA Frame of {sizes[0] / 2**20:.1f} MiB, with {change}: {sizes[1]:,} bytes")
        _show_ours(added, sizes[1])
        print_verdict("stored / size", max(added[:2]) / sizes[1], share, digits=3)
        print_verdict("sent / size", added.sent / sizes[1], share, digits=3)
