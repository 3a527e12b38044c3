"""Running contenders in turn, each in a process of its own, and comparing their medians."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from support.s3_server import S3Server

HERE = Path(__file__).parent
TOOLS = Path(os.environ.get("CASM_TOOLS", ".tools")).resolve()
CASM = Path(sys.executable).with_name("casm")
DVC = TOOLS / "dvc/bin/dvc"
OURS, COMMAND = "ours", "casm"


class Sample(NamedTuple):
    seconds: float
    peak_mib: float
    cpu_seconds: float = 0.0
    """Of the whole process, without a server's. Other work on the machine changes it little."""


class Target(NamedTuple):
    """Our time is at most `factor` times that of the slowest of `peers`."""

    factor: float
    peers: tuple[str, ...]


Contender = Callable[[], Sample]


def run(*words: object, cwd: Path | None = None) -> str:
    """Run a step that is not timed."""
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def launch(words: Sequence[object], cwd: Path | None) -> tuple[Sample, list[str]]:
    os.sync()  # nobody pays for what the previous contender left unwritten
    *output, usage = run(sys.executable, "-S", HERE / "launcher.py", *words, cwd=cwd).splitlines()
    return Sample(*json.loads(usage)), output


def command(*words: object, cwd: Path | None = None) -> Sample:
    """Time a whole command."""
    return launch(words, cwd)[0]


def call(name: str, *arguments: object, peer: str | None = None) -> Sample:
    """Time one library call from `calls.py`, or from `peer_calls.py` in a peer's environment."""
    python = TOOLS / peer / "bin/python" if peer else sys.executable
    module = "benchmarks.peer_calls" if peer else "benchmarks.calls"
    sample, output = launch([python, "-m", module, name, *arguments], None)
    return sample._replace(seconds=float(output[-1]))


def random_file(path: Path, mebibytes: int) -> Path:
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(os.urandom(2**20))
    return path


def random_folder(path: Path, files: int) -> Path:
    """A folder of files of 4 KiB."""
    path.mkdir(parents=True)
    for number in range(files):
        (path / f"{number:06}.bin").write_bytes(os.urandom(4096))
    return path


@dataclass
class Bench:
    folder: Path
    server: S3Server
    repeats: int
    skipped: set[str]
    shrink: int = 1
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def sized(self, amount: int) -> int:
        return max(amount // self.shrink, 1)

    def unique(self) -> str:
        return f"run{next(self._numbers)}"

    def fresh(self) -> Path:
        """A path that does not exist yet."""
        return self.folder / "scratch" / self.unique()

    def copy_of(self, template: Path) -> Path:
        path = self.fresh()
        path.parent.mkdir(exist_ok=True)
        run("cp", "-a", template, path)
        return path

    def store(self, path: Path | str | None = None, *, packed: bool = False) -> Path | str:
        """A new, empty store."""
        path = path or self.fresh()
        run(CASM, "init", path, *["--packed"] * packed)
        return path

    def dvc_project(self, path: Path | None = None, *contents: Path) -> Path:
        path = path or self.fresh()
        path.mkdir(parents=True)
        run(DVC, "init", "--no-scm", cwd=path)
        with (path / ".dvc/config").open("a") as config:
            config.write("    analytics = false\n    check_update = false\n")
        for each in contents:
            run("cp", "-r", each, path)
        return path

    def git_repository(self, path: Path | None = None) -> Path:
        path = path or self.fresh()
        run("git", "init", "--quiet", path)
        return path

    def clear_scratch(self) -> None:
        shutil.rmtree(self.folder / "scratch", ignore_errors=True)

    def use_cold_cache(self) -> None:
        os.environ["CASM_CACHE_DIR"] = str(self.fresh())

    def warm(self, path: Path | str) -> None:
        """Read an input, because a virtual machine may drop idle cached pages."""
        run("sh", "-c", 'find "$0" -type f -exec cat {} + >/dev/null', path)

    def compare(
        self,
        title: str,
        contenders: Mapping[str, Contender],
        *targets: Target,
        inputs: Sequence[Path | str] = (),
    ) -> dict[str, Sample]:
        """Print each contender's median time and highest peak memory, and the ratios.

        `inputs` are read before each turn.
        """
        samples: dict[str, list[Sample]] = {
            name: [] for name in contenders if name not in self.skipped
        }
        for _ in range(self.repeats):
            for name, taken in samples.items():
                for path in inputs:
                    self.warm(path)
                taken.append(contenders[name]())
        print(f"\n{title}")
        results = {}
        for name, taken in samples.items():
            times = [sample.seconds for sample in taken]
            peak = max(sample.peak_mib for sample in taken)
            results[name] = Sample(statistics.median(times), peak)
            spread = f"({min(times):.3f} to {max(times):.3f})"
            print(f"  {name:<20}{results[name].seconds:9.3f} s  {spread:<22}{peak:6.0f} MiB")
        for factor, peers in targets:
            if all(name in results for name in peers):
                ours = results.get(OURS) or results[COMMAND]
                ratio = ours.seconds / max(results[name].seconds for name in peers)
                print_verdict(f"ours / {' or '.join(peers)}", ratio, factor)
        return results


def print_verdict(label: str, value: float, limit: float, *, digits: int = 2) -> None:
    verdict = "met" if value <= limit else "MISSED"
    print(f"  {label} = {value:.{digits}f}, target {limit:g}: {verdict}", flush=True)
