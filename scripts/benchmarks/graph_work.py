"""Walking, asking, collecting and starting up."""

import shutil
import sys

from benchmarks.graphs import write_tree
from benchmarks.harness import (
    CASM,
    COMMAND,
    DVC,
    HERE,
    OURS,
    Bench,
    Target,
    call,
    command,
    random_folder,
    run,
)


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
