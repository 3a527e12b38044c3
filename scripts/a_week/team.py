"""A team's clones, its data as it grows, and the commands that it runs."""

import hashlib
import os
import random
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import TOOLS

DATA = ("images", "sales.csv", "totals.csv", "examples.bin", "model.safetensors")
_PATIENCE = 900


class Sizes(NamedTuple):
    images: int = 4000
    rows: int = 1_000_000
    rows_a_day: int = 20_000
    width: int = 2048
    days: int = 5
    rates: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1)

    def shrunk(self, factor: int) -> "Sizes":
        """Small data leaves the cost of starting programs, so days and the sweep shrink too."""
        amounts = (max(amount // factor, 20) for amount in self[:4])
        return Sizes(*amounts, max(self.days // factor, 2), self.rates[: max(4 // factor, 2)])


class Team:
    """Commands run in one clone at a time. Each clone has its own caches, as on its own machine."""

    def __init__(self, home: Path, sizes: Sizes, verbose: bool) -> None:
        self.home = self.folder = home
        self.sizes = sizes
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.commits: dict[str, dict[str, str]] = {}
        """The hash of each data path at each commit."""
        self._verbose = verbose

    def clone(self, name: str) -> None:
        self.folder = self.home
        self.run(f"git clone --quiet hub.git {name}")
        self.folder = self.home / name

    def commit(self) -> None:
        self.run("git add --all")
        self.run("git commit --quiet --message Work")
        self.run("git push --quiet origin HEAD")
        self.commits[self.run("git rev-parse HEAD").strip()] = self.data()

    def data(self) -> dict[str, str]:
        return {name: digest(self.folder / name) for name in DATA if (self.folder / name).exists()}

    def add_images(self, count: int) -> None:
        """Noise with a faint stripe, whose place is the label. Image 4 is filed wrongly."""
        first = len(list(self.folder.glob("images/*/*")))
        for number in range(first, first + count):
            pixels, label = bytearray(random.Random(number).randbytes(3072)), number % 4
            pixels[label * 96 : label * 96 + 48] = b"\xff" * 48
            path = self.folder / f"images/{1 if number == 4 else label}/{number}.ppm"
            path.parent.mkdir(exist_ok=True, parents=True)
            path.write_bytes(b"P6 32 32 255\n" + pixels)

    def add_rows(self, count: int) -> None:
        with (self.folder / "sales.csv").open("a") as file:
            draw = random.Random(file.tell()).randrange
            file.write("" if file.tell() else "shop,item,cents\n")
            file.writelines(f"shop-{draw(40)},{draw(10**12)},{draw(10**5)}\n" for _ in range(count))

    @contextmanager
    def doing(self, work: str) -> Iterator[None]:
        os.sync()
        started = time.perf_counter()
        yield
        self.seconds[work] += time.perf_counter() - started

    def start(self, line: str, **variables: str) -> subprocess.Popen[str]:
        own, path = f"{self.folder}-machine", [Path(sys.prefix, "bin"), TOOLS / "dvc/bin"]
        settings = {
            "PATH": os.pathsep.join(map(str, [*path, os.environ["PATH"]])),
            "PYTHONPATH": "",
            "WIDTH": str(self.sizes.width),
            "CASM_CACHE_DIR": f"{own}/cache",
            "CASM_CONFIG_DIR": f"{own}/settings",
            "DVC_SITE_CACHE_DIR": f"{own}/dvc",
        }
        return subprocess.Popen(
            shlex.split(line),
            cwd=self.folder,
            env=os.environ | settings | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, line: str, code: int = 0, **variables: str) -> str:
        process = self.start(line, **variables)
        try:
            output = process.communicate(timeout=_PATIENCE)[0]
        finally:
            process.kill()
        shown = f"{self.home.name}/{self.folder.name}$ {line}\n{output}"
        if self._verbose:
            print(shown, end="", flush=True)
        expect(process.returncode == code, f"{shown}It exited with {process.returncode}.")
        return output


def digest(path: Path) -> str:
    """Hash a file's bytes, or the names and bytes of a folder's files."""
    found = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            found.update(f"{file.relative_to(path)}\0".encode() + file.read_bytes())
    return found.hexdigest()


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise SystemExit(otherwise)


def expect_data(found: Mapping[str, str], wanted: Mapping[str, str], where: str) -> None:
    wrong = sorted({name for name, _ in found.items() ^ wanted.items()})
    expect(not wrong, f"{where} has other bytes at {wrong}.")
