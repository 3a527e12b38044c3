"""Reading a part of what is stored, reading it in place, and putting it again."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil

import cas_manifest as cas
from benchmarks.harness import (
    CASM,
    COMMAND,
    TOOLS,
    Bench,
    Target,
    call,
    command,
    print_verdict,
    random_folder,
    run,
)
from benchmarks.inputs import weights_file
from benchmarks.restic import Restic
from benchmarks.wire import counted

_SECONDS_TO_AGE = 2.5  # A fresher file is always read again.
_LOADS_FILES = """
import json, os, sys, time
import torch, cas_manifest as cas

folder, location = sys.argv[1:]
names = sorted(os.path.relpath(f"{top}/{n}", folder) for top, _, ns in os.walk(folder) for n in ns)

class Files(torch.utils.data.Dataset):
    def __init__(self, opener, prefix):
        self.opener, self.prefix = opener, prefix
    def __len__(self):
        return len(names)
    def __getitem__(self, at):
        with self.opener(self.prefix + names[at], "rb") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)

def epoch(files):
    start = time.perf_counter()
    batches = torch.utils.data.DataLoader(files, 64, shuffle=True, num_workers=2)
    total = sum(int(batch.sum()) for batch in batches)
    return len(names) / (time.perf_counter() - start), total

ways = {
    "a plain folder": Files(open, f"{folder}/"),
    "local_path": Files(open, f"{cas.local_path(location, 'data')}/"),
    "casm://": Files(cas.filesystem(location).open, "data:"),
}
rounds = [{name: epoch(files) for name, files in ways.items()} for _ in range(6)]
assert len({total for each in rounds for _, total in each.values()}) == 1
print(json.dumps({name: [each[name][0] for each in rounds] for name in ways}))
"""


def _packed_on_s3(bench: Bench) -> str:
    return str(bench.store(f"s3://{bench.server.new_bucket()}/store", packed=True))


def one_column(bench: Bench) -> None:
    location, generator = _packed_on_s3(bench), np.random.default_rng(0)
    frame = pd.DataFrame({f"c{n}": generator.random(bench.sized(80_000)) for n in range(40)})
    store = cas.open_store(location)
    cas.Tags(store)["table"] = cas.Frame.dump(frame, store)
    bench.use_cold_cache()
    with counted(bench.server.endpoint) as traffic:
        call("read_column", location, "c17", frame["c17"].sum())
    manifest = cas.Registry(store, [cas.Frame]).load("table")
    size, moved = manifest.data.blob_size, traffic.sent + traffic.received
    print(f"\nOne column of 40, of {size / 2**20:.1f} MiB on packed S3, from opening the store")
    print(f"  {moved:,} bytes in {len(traffic.requests)} requests")
    print_verdict("share of the table", moved / size, 0.08, digits=3)


def data_loader(bench: Bench) -> None:
    count, location = bench.sized(20_000), _packed_on_s3(bench)
    data = random_folder(bench.folder / "data", count)
    run(CASM, "put", data, "--tag", "data", "--store", location)
    # PyTorch is in the environment of Xet's benchmark.
    (packages,) = (TOOLS / "xet/lib").glob("python*/site-packages")
    script = f"import sys; sys.path.append({str(packages)!r}){_LOADS_FILES}"
    rates = json.loads(subprocess.check_output([sys.executable, "-c", script, data, location]))
    print(f"\nShuffled reads of {count:,} x 4 KiB by a DataLoader with two workers, a second")
    later = {name: float(np.median(each[1:])) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"  {name:<16}first epoch {each[0]:8,.0f}, later {later[name]:8,.0f}")
    for name, limit in (("casm://", 2), ("local_path", 1)):
        print_verdict(
            f"time, {name} / a plain folder", later["a plain folder"] / later[name], limit
        )


def put_again(bench: Bench) -> None:
    count, location = bench.sized(20_000), _packed_on_s3(bench)
    data = random_folder(bench.folder / "data", count)
    restic = Restic(bench, bench.server.new_bucket())
    repository = restic.repository()
    time.sleep(_SECONDS_TO_AGE)
    puts = {
        COMMAND: lambda: command(CASM, "put", data, "--tag", "data", "--store", location),
        "restic": lambda: restic.backup(repository, data),
    }
    for put in puts.values():
        put()
    bench.compare(
        f"Put {count:,} x 4 KiB to packed S3 again, unchanged", puts, Target(1.0, ("restic",))
    )


def put_large_again(bench: Bench) -> None:
    size, store = bench.sized(10 * 1024), cas.open_store(bench.store(packed=True))
    data = weights_file(bench.folder / "data", size)
    time.sleep(_SECONDS_TO_AGE)
    print(f"\nPut {size:,} MiB to a packed folder")
    for when in ("first", "again"):
        before, start = psutil.Process().io_counters().read_chars, time.perf_counter()
        cas.File.dump(data, store)
        read = (psutil.Process().io_counters().read_chars - before) / 2**20
        print(f"  {when}: {time.perf_counter() - start:.3f} s, and {read:,.2f} MiB were read")
    print_verdict("share read again", read / size, 0.001, digits=5)
