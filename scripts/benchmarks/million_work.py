"""Whole commands on a dataset of a million files: their peak memory, and how their time grows."""

import io
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.harness import CASM, Bench, Sample, command, print_verdict, run
from benchmarks.inputs import FILES_PER_FOLDER, place_in_tree, random_tree
from cas_manifest import Tags, open_store

_FILE_BYTES = 32
_MOST_GROWTH = 12
_LIMIT_MIB = 300
_FLAT_LIMIT_MIB = 512

_NewStore = Callable[[], Path | str]


def _places(bench: Bench, *, packed: bool) -> dict[str, _NewStore]:
    """`--skip folder` or `--skip s3` leaves one out."""
    places: dict[str, _NewStore] = {
        "folder": lambda: bench.store(packed=packed),
        "s3": lambda: bench.store(f"s3://{bench.server.new_bucket()}/store", packed=packed),
    }
    return {name: new_store for name, new_store in places.items() if name not in bench.skipped}


def _remove(place: Path | str) -> None:
    if isinstance(place, Path):  # A million files use up a third of the inodes of /dev/shm.
        shutil.rmtree(place)


def _drop_every_other_folder(location: Path | str) -> str:
    """Point the tag at half of its subfolders, and return the id of one that is now garbage."""
    store = open_store(location)
    with store.open(Tags(store)["data"]) as file:
        manifest = json.load(file)
    fields = manifest["value"]
    dropped = fields["entries"][1]["ref"]["hash_str"]
    fields["entries"] = fields["entries"][::2]
    fields["files"] = len(fields["entries"]) * FILES_PER_FOLDER
    fields["size"] = fields["files"] * _FILE_BYTES
    Tags(store)["data"] = store.put(io.BytesIO(json.dumps(manifest).encode())).id
    return str(dropped)


def _commands(bench: Bench, data: Path, new_store: _NewStore) -> Iterator[tuple[str, Sample]]:
    """Run each command once, with a cold cache. All but the first two work on a copy."""

    def casm(*words: object) -> Sample:
        bench.use_cold_cache()
        return command(CASM, *words)

    first, store, back = new_store(), new_store(), bench.fresh()
    yield "put", casm("put", data, "--tag", "data", "--store", first)
    yield "get", casm("get", "data", back, "--store", first)
    run("diff", "--recursive", "--brief", data, back)
    _remove(back)
    for name in ("copy", "copy again"):
        yield name, casm("copy", "data", "--from", first, "--to", store)
    _remove(first)
    for name in ("ls", "du", "verify"):
        yield name, casm(name, "--store", store)
    file = f"data:{place_in_tree(0)}"
    yield "erase", casm("erase", file, "--reason", "a benchmark", "--yes", "--store", store)

    dropped = _drop_every_other_folder(store)
    yield "gc", casm("gc", "--grace", "0s", "--yes", "--store", store)
    if open_store(store).exists(dropped):
        raise RuntimeError(f"gc left {dropped}, which is garbage.")
    kept = os.path.dirname(place_in_tree(2 * FILES_PER_FOLDER))
    run(CASM, "get", f"data:{kept}", back, "--store", store)
    run("diff", "--recursive", "--brief", data / kept, back)
    bench.clear_scratch()


def _typical(samples: list[Sample]) -> Sample:
    """Return the median times and the highest peak."""
    seconds, peaks, cpu_seconds = zip(*samples, strict=True)
    return Sample(median(seconds), max(peaks), median(cpu_seconds))


def _row(count: int, sample: Sample) -> str:
    times = f"{sample.seconds:9.3f} s{sample.cpu_seconds:9.3f} s of CPU"
    return f"{f'{count:,} files':<20}{times}{sample.peak_mib:9.0f} MiB"


def _grow(bench: Bench, *, packed: bool) -> None:
    small = max(bench.sized(100), 3) * FILES_PER_FOLDER
    large = 10 * small
    data = {n: random_tree(bench.folder / f"data-{n}", n, _FILE_BYTES) for n in (small, large)}
    # The one large run stands among the small ones, because a shared machine's speed drifts.
    turns = [small] * bench.repeats
    turns.insert((len(turns) + 1) // 2, large)
    for place, new_store in _places(bench, packed=packed).items():
        samples: dict[str, dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        for count in turns:
            for name, sample in _commands(bench, data[count], new_store):
                samples[name][count].append(sample)
                print(f"{place:<8}{name:<12}{_row(count, sample)}", flush=True)
        for name, by_count in samples.items():
            print(f"\n{name}, {'packed' if packed else 'plain'}, {place}")
            few, many = _typical(by_count[small]), _typical(by_count[large])
            print(f"  {_row(small, few)}\n  {_row(large, many)}")
            print_verdict("growth", many.seconds / few.seconds, _MOST_GROWTH)
            print_verdict("growth of CPU time", many.cpu_seconds / few.cpu_seconds, _MOST_GROWTH)
            print_verdict("peak MiB", many.peak_mib, _LIMIT_MIB, digits=0)


def million(bench: Bench) -> None:
    _grow(bench, packed=True)


def million_plain(bench: Bench) -> None:
    _grow(bench, packed=False)


def million_flat(bench: Bench) -> None:
    """One folder has one manifest, which is held whole, so its limit is higher."""
    count = bench.sized(1_000_000)
    data = random_tree(bench.folder / "data", count, _FILE_BYTES)
    for folder in list(data.iterdir()):
        for name in os.listdir(folder):
            os.rename(f"{folder}/{name}", f"{data}/{name}")
        folder.rmdir()
    for place, new_store in _places(bench, packed=True).items():
        sample = command(CASM, "put", data, "--tag", "data", "--store", new_store())
        print(f"\nput of {count:,} files in one folder, packed, {place}: {sample.seconds:.0f} s")
        print_verdict("peak MiB", sample.peak_mib, _FLAT_LIMIT_MIB, digits=0)
