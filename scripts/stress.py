"""Four writers that also edit and merge, and a gc that also erases and evicts, killed at random."""

import argparse
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

from cas_manifest import Retention, Tags, collect_garbage, open_store
from support import invariants, stress_edits
from support.azure_server import point_azure_at, running_azurite
from support.fault_proxy import FaultProxy, at_random
from support.s3_server import point_boto3_at, running_s3_server
from support.stress_packed import dump_folder
from support.stress_removals import lost_by_eviction
from support.stress_workers import WRITERS, Bundle, Job, collector, reader, writer

COLLECTOR = WRITERS  # its slot
READERS = 2  # of a packed store, in the slots after it
_KILLS_PER_ROUND = 25
_SECONDS_WITHOUT_PROGRESS = 600  # One gc on Azurite can take minutes on a busy machine.
_NO_SERVER = "http://127.0.0.1:1"
_PRELOADED = ["stress", "cas_manifest.store.s3"]
_PRELOADED_FOR_PACKS = [
    "numpy",
    "pyfastcdc",
    "cas_manifest.registry",
    "cas_manifest.serializers",
    "cas_manifest.store.packs.packer",
    "cas_manifest.store.packs.inventory",
]

processes = multiprocessing.get_context("forkserver")


class Stress:
    """One store under stress. `proxies` is the writers' and the collector's, or empty."""

    def __init__(
        self,
        location: str,
        snapshot: Callable[[], invariants.Snapshot],
        proxies: list[FaultProxy],
        scratch: Path,
        options: argparse.Namespace,
    ) -> None:
        self._snapshot, self._proxies, self._options = snapshot, proxies, options
        self._chance = random.Random(options.seed)
        self._kills = processes.RawValue("q", 0)
        self._works = [writer] * WRITERS + [collector] + [reader] * READERS * options.packed
        self._steps = processes.RawArray("q", len(self._works))
        self._job = partial(Job, location, scratch=scratch, kills=self._kills, steps=self._steps)
        self._journal = self._job_for(0).journal
        self._running: dict[int, multiprocessing.process.BaseProcess] = {}
        self._counts: Counter[str] = Counter()
        cache = os.environ["CASM_CACHE_DIR"] = str(scratch / "cache")
        self._store = open_store(location, create=True, packed=options.packed, cache=cache)
        if options.packed:
            anchor = dump_folder([0, 1], scratch / "anchor", self._store).id
        else:
            anchor = Bundle.dump([b"gc refuses a store with no tags"], self._store).id
        self._journal.note("trying", "anchor", anchor)
        Tags(self._store)["anchor"] = anchor
        self._journal.note("acknowledged", "anchor", anchor)
        stress_edits.begin(self._store, scratch)
        Retention(self._store).add("retained/*", forever=True)

    def run(self) -> list[str]:
        """Kill in rounds, and check the store at rest after each. Gives the first violations."""
        deadline = time.monotonic() + 60 * self._options.minutes
        while self._kills.value < self._options.kills and time.monotonic() < deadline:
            try:
                for slot in range(len(self._works)):
                    self._start(slot)
                for _ in range(min(_KILLS_PER_ROUND, self._options.kills - self._kills.value)):
                    self._kill_one()
            finally:
                for slot in list(self._running):
                    self._stop(slot)
            for proxy in self._proxies:
                proxy.drain()
            if found := self._check() or self._collect_two_days_later() or self._check(True):
                return found
            if sys.stderr.isatty():
                print(f"{self._kills.value} kills", end="\r", file=sys.stderr)
        return []

    def figures(self) -> Counter[str]:
        figures = self._counts.copy()
        figures["tag changes acknowledged"] = len(self._journal.entries("acknowledged"))
        figures["versions retained and noted"] = len(self._journal.entries("retained"))
        figures.update(self._journal.counts())
        for proxy in self._proxies:
            figures.update({f"faults: {name}": count for name, count in proxy.faults.items()})
        return figures

    def _job_for(self, slot: int) -> Job:
        endpoint = self._proxies[slot == COLLECTOR].endpoint if self._proxies else _NO_SERVER
        seed = f"{self._options.seed} {slot} {self._kills.value}"
        unprotected, packed = self._options.unprotected, self._options.packed
        return self._job(endpoint, slot=slot, seed=seed, unprotected=unprotected, packed=packed)

    def _start(self, slot: int) -> None:
        work = self._works[slot]
        process = processes.Process(target=work, args=(self._job_for(slot),), daemon=True)
        process.start()
        self._running[slot] = process

    def _stop(self, slot: int) -> None:
        process = self._running.pop(slot)
        if not process.is_alive():
            self._journal.note("violation", f"a process ended by itself ({process.exitcode})")
        process.kill()
        process.join()
        process.close()

    def _kill_one(self) -> None:
        # The pace follows the work, so that on a slow machine kills do not all hit start-up.
        started = time.monotonic()
        # A collection that repacks a bucket is slow, so fewer kills wait for one.
        on_writers = self._chance.random() < (0.8 if self._options.packed else 0.5)
        watched = slice(WRITERS) if on_writers else slice(COLLECTOR, COLLECTOR + 1)
        before = sum(self._steps[watched])
        while sum(self._steps[watched]) == before:
            if time.monotonic() - started > _SECONDS_WITHOUT_PROGRESS:
                raise TimeoutError("The writers or the collector make no progress.")
            time.sleep(0.005)
        time.sleep(self._chance.uniform(0, min(time.monotonic() - started, 0.5) + 0.02))
        slot = self._chance.choice([*range(WRITERS), COLLECTOR, COLLECTOR])
        self._stop(slot)
        if slot == COLLECTOR and self._proxies:
            self._proxies[1].drain()  # unlocking is safe only once its last delete has landed
        self._kills.value += 1
        self._counts["kills of the collector" if slot == COLLECTOR else "kills of a writer"] += 1
        self._start(slot)

    def _check(self, collected: bool = False) -> list[str]:
        snapshot = self._snapshot()
        histories = invariants.tag_histories(snapshot)
        # The id that an edit gives is not known beforehand, so those tags are checked by content.
        chosen = {
            tag: ids for tag, ids in histories.items() if not tag.startswith(stress_edits.PREFIX)
        }
        found = [*invariants.violations(snapshot), *self._journal.violations(chosen)]
        found += stress_edits.lost_edits(snapshot, self._journal)
        found += invariants.unretained(snapshot, self._journal.entries("retained"))
        if collected:
            found += invariants.unerased(snapshot)
            found += lost_by_eviction(self._store, self._job_for(COLLECTOR).archive())
        return found

    def _collect_two_days_later(self) -> None:
        """Drop the pins of the dead, which would soon leave nothing to collect."""
        if holder := self._store.guard.holder():
            self._store.guard.unlock(holder)
        self._store.backend.now = lambda: time.time() + timedelta(days=2).total_seconds()
        collect_garbage(self._store, grace=timedelta(0))


def stress(backend: str, options: argparse.Namespace) -> bool:
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        title, location, proxies = "a folder", str(scratch / "store"), []
        snapshot = partial(invariants.folder_snapshot, location)
        if backend == "s3":
            server = held.enter_context(running_s3_server(folder=str(scratch)))
            point_boto3_at(server.endpoint)
            title, location = server.kind, f"s3://{server.new_bucket('stress')}/store"
            snapshot = partial(invariants.bucket_snapshot, server.client(), "stress", "store")
        elif backend == "azure":
            server = held.enter_context(running_azurite(folder=str(scratch)))
            point_azure_at(server.origin)
            container = server.new_container()
            title, location = "Azurite", f"az://{container.container_name}/store"
            snapshot = partial(invariants.container_snapshot, container, "store")
        if backend != "folder":
            rules = [at_random(options.faults, (options.seed, side)) for side in range(2)]
            proxies = [held.enter_context(FaultProxy(server.endpoint, rule)) for rule in rules]
        started = time.monotonic()
        run = Stress(location, snapshot, proxies, scratch, options)
        found = run.run()
        print(f"On {title}, in {time.monotonic() - started:.0f} s:")
        for what, number in sorted(run.figures().items()):
            print(f"{number:10,}  {what}")
    print(f"{len(found):10,}  violations", *found[:5], sep="\n", flush=True)
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/stress", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="on each backend")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then start no new round")
    parser.add_argument(
        "--only", choices=["folder", "s3", "azure"], help="the one backend; azure runs only so"
    )
    parser.add_argument("--seed", type=int, default=0, help="for all choices; timing still varies")
    parser.add_argument("--faults", type=float, default=0.02, help="the share of faulty requests")
    parser.add_argument("--folder", help="where to put the temporary stores")
    parser.add_argument(
        "--packed", action="store_true", help="a packed store, with shared chunks and two readers"
    )
    parser.add_argument(
        "--unprotected", action="store_true", help="writers take no lock or pin: this must fail"
    )
    options = parser.parse_args()

    point_boto3_at(_NO_SERVER)
    # Older Pythons do not hand sys.path to the fork server before it preloads.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    azure = ["cas_manifest.backends.azure.backend"] * (options.only == "azure")
    processes.set_forkserver_preload(_PRELOADED + azure + _PRELOADED_FOR_PACKS * options.packed)
    backends = [options.only] if options.only else ["folder", "s3"]
    results = [stress(backend, options) for backend in backends]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
