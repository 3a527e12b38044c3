"""Storing a large file, and a folder of small ones."""

from pathlib import Path

from benchmarks.harness import (
    CASM,
    COMMAND,
    DVC,
    OURS,
    Bench,
    Contender,
    Target,
    call,
    command,
    random_file,
    random_folder,
)


def _contenders(bench: Bench, our_call: str, path: Path) -> dict[str, Contender]:
    return {
        OURS: lambda: call(our_call, bench.store(), path),
        COMMAND: lambda: command(CASM, "put", path, "--store", bench.store()),
        "hashfs": lambda: call("put", bench.fresh(), path, peer="hashfs"),
        "dvc": lambda: command(DVC, "add", path.name, cwd=bench.dvc_project(None, path)),
    }


def put_file(bench: Bench) -> None:
    path = random_file(bench.folder / "data.bin", 1024)

    def hash_alone():
        bench.clear_scratch()
        return call("sha256", path)

    bench.compare(
        "Put a 1 GiB file",
        _contenders(bench, "put_file", path) | {"sha256": hash_alone},
        Target(1.3, ("sha256",)),
        Target(0.25, ("dvc",)),
        inputs=[path],
    )


def put_folder(bench: Bench) -> None:
    path = random_folder(bench.folder / "data", 10_000)

    def git_add():
        return command("git", "--work-tree", path, "add", ".", cwd=bench.git_repository())

    bench.compare(
        "Put a folder of 10,000 x 4 KiB",
        _contenders(bench, "put_folder", path) | {"git": git_add},
        Target(0.34, ("hashfs",)),
        Target(0.25, ("dvc",)),
        inputs=[path],
    )
