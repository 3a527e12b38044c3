"""The week itself, with its checks. It is the same for both sets of tools."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from selenium.webdriver import Chrome
from selenium.webdriver.support.wait import WebDriverWait

from a_week.past import OLD_RUNS
from a_week.team import Team, expect, expect_data
from benchmarks.browsing import chromium, has_curves

MODEL = "models/latest"
_SCRIPTS_SAY = ("Packed the images.", "Summed the sales.")
_FINE_TUNE = "Fine-tune, kill and resume; and again"
_SHIP = "Ship, ship again and roll back"


class Week(ABC):
    """A subclass says which commands its tools take for each piece of work."""

    trainer: str
    """The script that trains, with the tool's own Lightning logger."""
    rows_of_runs: str
    """The CSS selector of a run's row in the browser."""

    def __init__(self, team: Team, bucket: str, stored_mib: Callable[[], float]) -> None:
        self.team, self.run, self.bucket = team, team.run, bucket
        self._stored_mib = stored_mib
        self.mebibytes: list[float] = []
        """On S3, before pruning and after."""
        self.served: list[str] = []
        """The hash of the weights that the service had after each shipment."""

    def work(self) -> None:
        team, sizes = self.team, self.team.sizes
        team.clone("bob")
        with team.doing("Pull into a new clone"):
            self.pull()
        expect_data(team.data(), [*team.commits.values()][-1], "The new clone")
        self._grow_the_table()
        self._run_scripts(expected=_SCRIPTS_SAY)
        self._skip_scripts()
        self._kill_and_resume()
        self._release("v1")
        self._sweep()
        self._compare_runs()

        team.add_images(sizes.images // 20)
        with team.doing("Version more images"):
            self.version("images")
        team.commit()
        self._fix_a_label()
        self._run_scripts(expected=_SCRIPTS_SAY[:1])
        with team.doing(_FINE_TUNE):
            expect("epoch 0\n" in self._train(), "The second training did not start afresh.")
        self._release("v2")
        with team.doing(_SHIP):
            self.served.append(self.ship("v1"))
        first, second, last = self.served
        expect(first == last != second, "The rollback did not reach the service.")

        self._prune()
        team.clone("ci")
        for commit, data in reversed(team.commits.items()):
            expect_data(self.data_at(commit), data, f"After pruning, the commit {commit}")

    def _grow_the_table(self) -> None:
        team, sizes = self.team, self.team.sizes
        for _ in range(sizes.days):
            team.add_rows(sizes.rows_a_day)
            with team.doing("Version the table each day"):
                self.version("sales.csv")
            team.commit()
        with team.doing("Query yesterday's table"):
            rows = self.count_sales("HEAD~1")
        expect(rows == sizes.rows + sizes.days * sizes.rows_a_day, "Yesterday had other rows.")

    def _run_scripts(self, expected: tuple[str, ...]) -> None:
        with self.team.doing("Run two scripts, and one when out of date"):
            said = self.run_scripts()
            self.share_results()
        self.team.commit()
        ran = tuple(line for line in _SCRIPTS_SAY if line in said)
        expect(ran == expected, f"The scripts should have said {expected}:\n{said}")

    def _skip_scripts(self) -> None:
        team, before = self.team, self.team.data()
        for name in ("examples.bin", "totals.csv"):
            (team.folder / name).unlink()
        with team.doing("Get their results from the cache"):
            said = self.run_scripts()
        expect(not any(line in said for line in _SCRIPTS_SAY), f"A script ran again:\n{said}")
        expect_data(team.data(), before, "What came from the cache")

    def _train(self, code: int = 0, **variables: str) -> str:
        return self.run(f"python {self.trainer} {MODEL} 0.03 5", code, **variables)

    def _kill_and_resume(self) -> None:
        with self.team.doing(_FINE_TUNE):
            self._train(-9, KILL_AT_EPOCH="2")
            said = self._train()
        expect("epoch 2\n" in said and "epoch 1\n" not in said, f"It did not resume:\n{said}")
        shutil.rmtree(self.team.folder / "checkpoints")

    def _release(self, version: str) -> None:
        team = self.team
        with team.doing("Commit the model and push, twice"):
            self.version_model()
        team.commit()
        self.run(f"git tag {version}")
        self.approve(version)
        with team.doing(_SHIP):
            self.served.append(self.ship(version))
        trained = self.run("python weights.py model.safetensors")
        expect(self.served[-1] == trained, f"The service does not have {version}.")

    def _sweep(self) -> None:
        rates = " ".join(map(str, self.team.sizes.rates))
        with self.team.doing("Sweep in several processes"):
            self.run(f"python sweep.py {self.trainer} {rates}")

    def _compare_runs(self) -> None:
        names = [*OLD_RUNS, MODEL, *(f"sweep/{rate}" for rate in self.team.sizes.rates)]
        rows = f"[...document.querySelectorAll({self.rows_of_runs!r})].map((row) => row.innerText)"

        def wait_for(script: str, what: str) -> None:
            WebDriverWait(browser, 120, 0.05).until(
                lambda _: browser.execute_script(f"return {script}"), f"The page lacks {what}."
            )

        with (
            chromium() as browser,
            self.team.doing("Compare the runs in a browser"),
            self.serving_runs() as address,
        ):
            browser.get(address)
            wait_for(f"{names}.every((name) => {rows}.some((row) => row.includes(name)))", "a run")
            self.open_curves(browser)
            wait_for(has_curves(len(names), 10), "a curve")

    def _fix_a_label(self) -> None:
        images = self.team.folder / "images"
        pixels = (images / "1/4.ppm").read_bytes()
        with self.team.doing("Fix a label"):
            self.move_image("1/4.ppm", "0/4.ppm")
        self.team.commit()
        is_moved = (images / "0/4.ppm").read_bytes() == pixels and not (images / "1/4.ppm").exists()
        expect(is_moved, "The image has its old label.")

    def _prune(self) -> None:
        """First leave a version that was pushed but never committed, as an abandoned idea does."""
        team, before = self.team, self.team.data()
        team.add_images(team.sizes.images // 20)
        self.version("images")
        self.run("git reset --quiet --hard")
        self.pull()
        expect_data(team.data(), before, "After the reset, the clone")
        self.mebibytes.append(self._stored_mib())
        with team.doing("Prune the clone and S3"):
            self.prune()
        self.mebibytes.append(self._stored_mib())
        expect(self.mebibytes[1] < self.mebibytes[0], "Pruning freed nothing on S3.")

    def approve(self, version: str) -> None:  # noqa: B027
        """Do what the tools offer to check a model before it is shipped."""

    @abstractmethod
    def pull(self) -> None: ...

    @abstractmethod
    def version(self, path: str) -> None:
        """Record a path's present bytes for the next commit, and push them."""

    @abstractmethod
    def count_sales(self, commit: str) -> int: ...

    @abstractmethod
    def run_scripts(self) -> str:
        """Run those of prepare.py and totals.py that need it, and return what was printed."""

    @abstractmethod
    def share_results(self) -> None: ...

    @abstractmethod
    def version_model(self) -> None:
        """Like `version`, for the model that was just trained, as model.safetensors."""

    @abstractmethod
    def ship(self, version: str) -> str:
        """Send a git tag's model to the service's bucket, and return what the service printed."""

    @abstractmethod
    def serving_runs(self) -> AbstractContextManager[str]:
        """Give the address of the table of runs."""

    @abstractmethod
    def open_curves(self, browser: Chrome) -> None: ...

    @abstractmethod
    def move_image(self, old: str, new: str) -> None: ...

    @abstractmethod
    def prune(self) -> None:
        """Delete the checkpoints, the sweep, and each version that no commit has."""

    @abstractmethod
    def data_at(self, commit: str) -> dict[str, str]:
        """Fetch a commit's data from S3, and hash it. Later commits are asked for first."""
