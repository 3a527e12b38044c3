"""How copy and gc grow from 100,000 objects to a million."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from statistics import median

from benchmarks.graphs import write_tree
from benchmarks.harness import CASM, Bench, Sample, call, command, print_verdict, run

_SMALL, _LARGE = 100_000, 1_000_000
_FLOOR = "cp -r"


def _grow(bench: Bench, destination: Callable[[], object], *, floor: bool) -> None:
    sources = {count: bench.folder / f"source-{count}" for count in (_SMALL, _LARGE)}
    leaves = {count: write_tree(path, count, "node", "data")[0] for count, path in sources.items()}
    samples: dict[str, dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))

    # The one large run stands among the small ones, because a shared machine's speed drifts.
    turns = [_SMALL] * bench.repeats
    turns.insert((len(turns) + 1) // 2, _LARGE)
    for count in turns:
        source, copy = sources[count], destination()
        samples["copy"][count].append(call("copy", source, copy, count))
        samples["copy again"][count].append(call("copy", source, copy, 0))
        # Keeping one leaf makes gc read, order and delete all the rest: its most costly case.
        run(CASM, "tag", "data", leaves[count], "--store", copy)
        samples["gc"][count].append(call("gc", copy, count - 1))
        if floor and _FLOOR not in bench.skipped:
            samples[_FLOOR][count].append(command("cp", "-r", source, plain := bench.fresh()))
            shutil.rmtree(plain)

    for name, by_count in samples.items():
        print(f"\n{name}, with a tree of manifests")
        seconds, peaks = {}, {}
        for count, taken in by_count.items():
            seconds[count] = median(each.seconds for each in taken)
            peaks[count] = max(each.peak_mib for each in taken)
            print(f"  {count:<20,}{seconds[count]:9.3f} s{peaks[count]:30.0f} MiB")
        growth = seconds[_LARGE] / seconds[_SMALL]
        if name == _FLOOR:
            print(f"  growth = {growth:.2f}")
        else:
            print_verdict("growth", growth, 12)
            print_verdict("peak GiB", peaks[_LARGE] / 1024, 1)


def scale(bench: Bench) -> None:
    _grow(bench, bench.store, floor=True)


def scale_s3(bench: Bench) -> None:
    _grow(bench, lambda: bench.store(f"s3://{bench.server.new_bucket()}/store"), floor=False)
