"""Everyday commands on a store that has had many small writes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cas_manifest as cas
from benchmarks.harness import CASM, Bench, Sample, command, print_verdict, random_file, run
from benchmarks.wire import counted

_STEPS, _DELETED_TAGS, _STEPS_WHEN_NEW = 10_000, 5_000, 3


def _aged(bench: Bench, bucket: str, steps: int, tags: int) -> str:
    """Each step loads the last one's output by a tag, and moves that tag."""

    def set_and_delete(number: int) -> None:
        cas.Tags(store)[f"trial/{number}"] = first
        del cas.Tags(store)[f"trial/{number}"]

    store = cas.open_store(f"s3://{bucket}/{bench.unique()}", create=True, packed=True)
    cas.Tags(store)["count"] = first = cas.Json.dump(0, store)
    with ThreadPoolExecutor(2) as threads:
        deletions = threads.map(set_and_delete, range(tags))
        for _ in range(steps):
            with cas.record_run(store, "count", source=False) as run:
                run.save("count", run.load("count", "count") + 1, tag="count")
        list(deletions)
    return store.location


_STEP = """
import sys, cas_manifest as cas
with cas.record_run(cas.open_store(sys.argv[1]), "count", source=False) as run:
    run.save("count", run.load("count", "count") + 1, tag="count")
"""


def age(bench: Bench) -> None:
    def put(store: str) -> Sample:
        file = random_file(Path(bench.folder, "file"), 1)
        return command(CASM, "put", file, "--tag", "file", "--store", store)

    works = {
        "put": put,
        "step": lambda store: command(sys.executable, "-c", _STEP, store),
        "show": lambda store: command(CASM, "show", "count", "--store", store),
        "lineage --depth 1": lambda store: command(
            CASM, "lineage", "count", "--depth", 1, "--store", store
        ),
    }
    bucket, steps, tags = bench.server.new_bucket(), bench.sized(_STEPS), bench.sized(_DELETED_TAGS)
    new, old = _aged(bench, bucket, _STEPS_WHEN_NEW, 0), _aged(bench, bucket, steps, tags)
    for when in ("that has never had a gc", "after a gc"):
        for name, work in works.items():
            title = f"{name}, with {steps:,} steps and {tags:,} deleted tags, in a store {when}"
            times = bench.compare(title, {"new": partial(work, new), "old": partial(work, old)})
            print_verdict("old / new", times["old"].seconds / times["new"].seconds, 1.5)
        store = cas.open_store(old)
        print(f"\nPins: {sum(1 for _ in store.backend.list('.cas/pins/')):,} keys")
        print(f"gc: {command(CASM, 'gc', '--yes', '--store', old).seconds:.0f} s")


def small_writes(bench: Bench) -> None:
    def requests(*words: str) -> int:
        bench.use_cold_cache()
        with counted(bench.server.endpoint) as traffic:
            run(CASM, "gc", *words, "--store", store.location)
        return len(traffic.requests)

    def packs() -> int:
        return sum(1 for _ in store.backend.list(".cas/packs/"))

    bucket, dumps = bench.server.new_bucket(), bench.sized(1000)
    store = cas.open_store(f"s3://{bucket}/{bench.unique()}", create=True, packed=True)
    for number in range(dumps):
        ref = cas.Json.dump({"number": number}, store)
        if number % 2 == 0:
            cas.Tags(store)[f"dump/{number}"] = ref
    print(f"\n{dumps:,} dumps to a packed bucket, half of them tagged. Requests, from a cold cache")
    print(f"  A dry run, with {packs():,} packs: {requests('--dry-run'):,}")
    print(f"  gc: {requests('--yes'):,}, which leaves {packs():,} packs")
    print(f"  A second gc: {requests('--yes'):,}")
    print_verdict("A dry run after gc", requests("--dry-run"), 99, digits=0)
