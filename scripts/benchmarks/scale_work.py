"""How copy and gc grow from 100,000 objects to a million."""

import shutil
from statistics import median

from benchmarks.graphs import write_tree
from benchmarks.harness import CASM, Bench, Sample, call, print_verdict, run


def _copy_then_gc(bench: Bench, count: int, repeats: int) -> dict[str, Sample]:
    source = bench.folder / "source"
    leaf, _ = write_tree(source, count, "node", "data")
    samples: dict[str, list[Sample]] = {"copy": [], "gc": []}
    for _ in range(repeats):
        copy = bench.store()
        samples["copy"].append(call("copy", source, copy, count))
        # Keeping one leaf makes gc read, order and delete all the rest: its most costly case.
        run(CASM, "tag", "data", leaf, "--store", copy)
        samples["gc"].append(call("gc", copy, count - 1))
    shutil.rmtree(source)
    return {
        name: Sample(median(each.seconds for each in taken), max(each.peak_mib for each in taken))
        for name, taken in samples.items()
    }


def scale(bench: Bench) -> None:
    small = _copy_then_gc(bench, 100_000, bench.repeats)
    large = _copy_then_gc(bench, 1_000_000, 1)
    for name in small:
        print(f"\n{name} of manifests, in folders")
        for count, (seconds, peak) in (("100,000", small[name]), ("1,000,000", large[name])):
            print(f"  {count:<20}{seconds:9.3f} s{peak:30.0f} MiB")
        print_verdict("growth", large[name].seconds / small[name].seconds, 12)
        print_verdict("peak GiB", large[name].peak_mib / 1024, 1)
