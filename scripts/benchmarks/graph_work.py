"""Walking, asking, collecting and starting up."""

import resource
import shutil
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.graphs import write_tree
from benchmarks.harness import (
    CASM,
    COMMAND,
    DVC,
    HERE,
    OURS,
    Bench,
    Sample,
    Target,
    call,
    command,
    launch,
    print_verdict,
    random_folder,
    run,
)

_RELEASE = "8bc1502"


def walk(bench: Bench) -> None:
    store, count = bench.folder / "store", 100_000
    leaf, ancestors = write_tree(store, count, "node", "data")
    bench.compare(
        "Walk 100,000 manifests, with no index",
        {
            OURS: lambda: call("walk", store, count),
            COMMAND: lambda: command(CASM, "lineage", "data", "--store", store),
            "read, hash, parse": lambda: call("read_hash_parse", store, count),
        },
        Target(1.6, ("read, hash, parse",)),
        inputs=[store],
    )
    _lineage_beside_release(bench, store)
    run(CASM, "impact", leaf, "--store", store)
    bench.compare(
        "impact in that store, index warm",
        {
            OURS: lambda: call("impact", store, leaf, ancestors),
            COMMAND: lambda: command(CASM, "impact", leaf, "--store", store),
            "walk": lambda: call("walk", store, count),
        },
        Target(0.2, ("walk",)),
        inputs=[store],
    )


def _lineage_beside_release(bench: Bench, store: Path) -> None:
    """Time `casm lineage` beside that of release 1.1.0, and check that they print the same."""

    def lineage(name: str, source: Path) -> Sample:
        words = ["env", f"PYTHONPATH={source}", sys.executable, "-m", "cas_manifest"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        sample, lines = launch([*words, "lineage", "data", "--store", store], None)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu[name].append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        outputs.add(tuple(lines))
        return sample

    repository, archive = HERE.parents[1], bench.folder / "release.tar"
    run("git", "archive", "--output", archive, _RELEASE, "src", cwd=repository)
    run("tar", "-xf", archive, "-C", bench.folder)
    run(sys.executable, "-m", "compileall", "-q", bench.folder / "src")
    sources = {COMMAND: repository / "src", _RELEASE: bench.folder / "src"}
    cpu, outputs = defaultdict[str, list[float]](list), set[tuple[str, ...]]()
    bench.compare(
        f"casm lineage there, beside that of commit {_RELEASE}",
        {name: partial(lineage, name, source) for name, source in sources.items()},
        Target(0.5, (_RELEASE,)),
        inputs=[store],
    )
    if len(outputs) > 1:
        raise RuntimeError("The two commands printed different trees.")
    if len(cpu) == len(sources):
        ours, theirs = (statistics.median(cpu[name]) for name in sources)
        print_verdict(f"CPU time, {ours:.2f} s / {theirs:.2f} s", ours / theirs, 0.5)


def gc(bench: Bench) -> None:
    kept, dropped = (random_folder(bench.folder / name, 10_000) for name in ("kept", "dropped"))

    store = bench.store(bench.folder / "store")
    run(CASM, "put", kept, "--tag", "data", "--store", store)
    run(CASM, "put", dropped, "--store", store)

    repository = bench.git_repository(bench.folder / "repository")
    run("git", "--work-tree", dropped, "add", ".", cwd=repository)
    (repository / ".git/index").unlink()
    run("git", "--work-tree", kept, "add", ".", cwd=repository)
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    run("git", *identity, "-c", "gc.auto=0", "commit", "--quiet", "-m", "kept", cwd=repository)

    project = bench.dvc_project(bench.folder / "project", kept, dropped)
    if "dvc" not in bench.skipped:
        run(DVC, "add", "kept", "dropped", cwd=project)
        (project / "dropped.dvc").unlink()
        for name in ("kept", "dropped"):
            shutil.rmtree(project / name)

    bench.compare(
        "gc 10,000 of 20,000 objects",
        {
            OURS: lambda: call("gc", bench.copy_of(store), 10_001),
            COMMAND: lambda: command(CASM, "gc", "--grace", "0", "-y", "-s", bench.copy_of(store)),
            "git": lambda: command("git", "prune", cwd=bench.copy_of(repository)),
            "dvc": lambda: command(DVC, "gc", "--workspace", "--force", cwd=bench.copy_of(project)),
        },
        Target(1.2, ("git",)),
        Target(0.5, ("dvc",)),
    )


def start(bench: Bench) -> None:
    bench.repeats *= 5
    project = bench.dvc_project(bench.folder / "project")
    for name, source, product in (("clean", "raw", "data"), ("train", "data", "model")):
        run(DVC, "stage", "add", "-n", name, "-d", source, "-o", product, "true", cwd=project)
    run(sys.executable, HERE.parent / "demo.py", bench.folder / "demo")
    store = bench.folder / "demo/store"
    bench.compare(
        "casm --help, beside dvc --version",
        {COMMAND: lambda: command(CASM, "--help"), "dvc": lambda: command(DVC, "--version")},
        Target(0.6, ("dvc",)),
    )
    bench.compare(
        "casm lineage of the demo model, beside dvc dag",
        {
            COMMAND: lambda: command(CASM, "lineage", "prod/model", "--store", store),
            "dvc": lambda: command(DVC, "dag", cwd=project),
        },
        Target(0.5, ("dvc",)),
    )
