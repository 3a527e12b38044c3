"""A project folder, its data as it grows, and the commands that are run in it."""

import os
import random
import shlex
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import TOOLS

IMAGES, ROWS, ROWS_A_DAY = 4000, 1_000_000, 20_000
RATES = (0.003, 0.01, 0.03, 0.1)


class Team:
    def __init__(self, folder: Path, verbose: bool, **variables: str) -> None:
        self.folder = Path(shutil.copytree(Path(__file__).with_name("project"), folder))
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._verbose = verbose
        self._chance = random.Random(0)
        self._images = self.rows = 0
        path = [str(TOOLS / "week/bin"), str(TOOLS / "dvc/bin"), os.environ["PATH"]]
        self._variables = os.environ | variables | {"PATH": os.pathsep.join(path), "PYTHONPATH": ""}
        (self.folder / ".gitignore").write_text("__pycache__\n/images\n/*.csv\n/*.html\n")
        self.run("git init --quiet")
        self.commit()

    def add_images(self, count: int) -> None:
        """Noise with a faint stripe, whose place is the label."""
        for number in range(self._images, self._images + count):
            pixels, label = bytearray(self._chance.randbytes(3072)), number % 4
            pixels[label * 96 : label * 96 + 48] = b"\xff" * 48
            (path := self.folder / f"images/{label}/{number}.ppm").parent.mkdir(
                exist_ok=True, parents=True
            )
            path.write_bytes(b"P6 32 32 255\n" + pixels)
        self._images += count

    def add_rows(self, count: int) -> None:
        draw = self._chance.randrange
        with (self.folder / "sales.csv").open("a") as file:
            file.write("" if self.rows else "sale,shop,item,cents\n")
            for sale in range(self.rows, self.rows + count):
                file.write(f"{sale},shop-{draw(40)},{draw(10**8)},{draw(10**5)}\n")
        self.rows += count

    def commit(self) -> None:
        self.run("git add --all")
        self.run("git -c user.name=team -c user.email=team@example.com commit -qm Work")

    @contextmanager
    def doing(self, work: str) -> Iterator[None]:
        os.sync()
        started = time.perf_counter()
        yield
        self.seconds[work] += time.perf_counter() - started

    def start(self, line: str, **variables: str) -> subprocess.Popen[str]:
        if self._verbose:
            print(f"$ {line}", flush=True)
        return subprocess.Popen(
            shlex.split(line),
            cwd=self.folder,
            env=self._variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process: subprocess.Popen[str], code: int = 0) -> str:
        output = process.communicate()[0]
        if self._verbose:
            print(output, end="", flush=True)
        expect(
            process.returncode == code,
            f"{process.args} exited with {process.returncode}:\n{output}",
        )
        return output

    def run(self, line: str, code: int = 0, **variables: str) -> str:
        return self.finish(self.start(line, **variables), code)

    def kill_and_resume(self, line: str) -> None:
        process = self.start(line)
        assert process.stdout is not None
        expect("epoch 2\n" in process.stdout, f"{line} ended before its second epoch")
        process.kill()
        self.finish(process, -9)
        expect(self.run(line).startswith("epoch 3\n"), f"{line} did not resume")

    def sweep(self, script: str) -> None:
        for each in [self.start(f"python {script} sweep/{rate} {rate} 1") for rate in RATES]:
            self.finish(each)


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise SystemExit(otherwise)
