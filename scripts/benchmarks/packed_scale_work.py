"""Packed stores at scale: the growth of time, peak memory, and reading a few files of many."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

from benchmarks.harness import CASM, Bench, call, command, print_verdict, run
from benchmarks.inputs import place_in_tree, random_tree, weights_file
from benchmarks.wire import counted

_MOST_GROWTH = 12
_LIMIT_MIB = 512


def _destinations(bench: Bench) -> dict[str, Callable[[], object]]:
    return {
        "a folder": lambda: bench.store(packed=True),
        "S3": lambda: bench.store(f"s3://{bench.server.new_bucket()}/store", packed=True),
    }


def _grow(bench: Bench, inputs: Mapping[str, Path]) -> None:
    """`inputs` are the small one and then the large, by title."""
    small, large = inputs
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    # The one large run stands among the small ones, because a shared machine's speed drifts.
    turns = [small] * bench.repeats
    turns.insert((len(turns) + 1) // 2, large)
    for title in turns:
        data = inputs[title]
        for where, new_store in _destinations(bench).items():
            store, back = new_store(), bench.fresh()
            bench.warm(data)
            bench.use_cold_cache()
            put = command(CASM, "put", data, "--tag", "data", "--store", store)
            bench.use_cold_cache()
            get = command(CASM, "get", "data", back, "--store", store)
            run("diff", "--recursive", "--brief", data, back)
            times[f"Put to a packed store in {where}"][title].append(put.seconds)
            times[f"Get from a packed store in {where}"][title].append(get.seconds)
            bench.clear_scratch()
    for name, by_title in times.items():
        print(f"\n{name}")
        for title, taken in by_title.items():
            print(f"  {title:<24}{median(taken):9.3f} s")
        print_verdict("growth", median(by_title[large]) / median(by_title[small]), _MOST_GROWTH)


def more_bytes(bench: Bench) -> None:
    sizes = [bench.sized(512) * times for times in (1, 10)]
    paths = {n: weights_file(bench.folder / f"data-{n}", n) for n in sizes}
    _grow(bench, {f"{n:,} MiB of float32": path for n, path in paths.items()})


def memory_for_bytes(bench: Bench) -> None:
    size = bench.sized(10 * 1024)
    needed = 2.2 * size * 2**20  # the file, and one store at a time
    if shutil.disk_usage(bench.folder).free < needed:
        raise SystemExit(f"{bench.folder} needs {needed / 1e9:.0f} GB free. Name another --folder.")
    data = weights_file(bench.folder / "data", size)
    print(f"\nPeak MiB of `casm put` to a packed store, with {size:,} MiB of float32")
    for where, new_store in _destinations(bench).items():
        sample = command(CASM, "put", data, "--tag", "data", "--store", new_store())
        print_verdict(f"in {where} ({sample.seconds:.0f} s)", sample.peak_mib, _LIMIT_MIB)
        bench.clear_scratch()


def three_files(bench: Bench) -> None:
    count = bench.sized(1_000_000)
    data = random_tree(bench.folder / "data", count)
    store = _destinations(bench)["S3"]()
    put = command(CASM, "put", data, "--tag", "data", "--store", store)
    print(f"\nThree of {count:,} x 4 KiB from packed S3, with a cold cache")
    print(f"  the put took {put.seconds:.0f} s and {put.peak_mib:.0f} MiB")

    names = [place_in_tree(count * sixths // 6) for sixths in (1, 3, 5)]
    bench.use_cold_cache()
    with counted(bench.server.endpoint) as traffic:
        call("read_files", store, data, log := bench.folder / "manifests", *names)
    manifests = [int(size) for size in log.read_text().split()]
    moved = traffic.sent + traffic.received
    print(f"  in all, from opening the store: {len(traffic.requests)} requests, {moved:,} bytes")
    print(f"  their folders' manifests: {len(manifests)} requests, {sum(manifests):,} bytes")
    print_verdict("other requests", len(traffic.requests) - len(manifests), 30, digits=0)
    print_verdict("other MiB", (moved - sum(manifests)) / 2**20, 2)
