"""How long `casm ui` and `mlflow ui` take to show the same runs, in Chromium.

A time runs from the start of the navigation until the frame that has the content. A first load has
a new server, a new browser and no cache of ours. A later load opens the same address again. The
start of a server is timed apart. A screenshot of each last load is kept beside the data.
"""

import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from benchmarks.browsing import MLFLOW, QUIET_MLFLOW, chromium, has_curves, mlflow_server, started
from benchmarks.harness import CASM, OURS, Bench, print_verdict, run
from benchmarks.ui_runs import LONG_CURVES
from support.s3_server import free_port

_RUNS, _POINTS, _LATER_LOADS = 5_000, 100_000, 3
# MLflow's usual four workers gain nothing on fewer cores.
_MLFLOW_WORKERS = min(os.cpu_count() or 1, 4)
_TABLE, _CURVES = "The table", "Ten curves"
_WATCH = """
window.drawn = new Promise((resolve) => {
  const timer = setInterval(() => {
    if (!(%s)) return;
    clearInterval(timer);
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  }, 20);
});
"""
_HAS_CURVES = has_curves(LONG_CURVES, 100)


class Screen(NamedTuple):
    path: str
    is_drawn: str
    """An expression in JavaScript."""


Server = Callable[[], AbstractContextManager[str]]
"""Starts a server, and gives its address once it answers. A path goes in place of `{}`."""


def ui(bench: Bench) -> None:
    os.environ.update(QUIET_MLFLOW)
    runs, points = max(bench.sized(_RUNS), LONG_CURVES), bench.sized(_POINTS)
    kept = bench.folder.with_name(f"ui-{runs}-runs-{points}-points")
    # A tool that was installed without bytecode would be compiled again at each start.
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{kept.parent}/ui-bytecode")
    store, ours = _filled(kept / "ours", sys.executable, runs, points)
    database, _ = _filled(kept / "mlflow", MLFLOW / "python", runs, points)

    def has_last_run(rows: str) -> str:
        texts = f"[...document.querySelectorAll({rows!r})].map((row) => row.textContent)"
        return f"{texts}.some((text) => text.includes('sweep/{runs - 1}'))"

    def casm() -> AbstractContextManager[str]:
        bench.use_cold_cache()
        return _casm_ui(store)

    def mlflow() -> AbstractContextManager[str]:
        return _mlflow_ui(database)

    # The chart view shows the newest ten runs, and fetches only a sample of their points. MLflow's
    # other page of curves also fetches every point, and is slower.
    table, chart_view = "#/experiments/1/runs", "#/experiments/1/runs?compareRunsMode=CHART"
    contenders: dict[tuple[str, str], tuple[Server, Screen]] = {
        (_TABLE, OURS): (casm, Screen("runs?", has_last_run("tbody tr"))),
        (_TABLE, "MLflow"): (mlflow, Screen(table, has_last_run(".ag-row"))),
        (_CURVES, OURS): (casm, Screen(f"compare?{urlencode({'run': ours}, True)}&", _HAS_CURVES)),
        (_CURVES, "MLflow"): (mlflow, Screen(chart_view, _HAS_CURVES)),
    }
    samples = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for _ in range(bench.repeats):
        for (title, name), (server, screen) in contenders.items():
            if name in bench.skipped:
                continue
            bench.warm(kept)
            start, loads = _loads(server, screen, kept / f"{title}, {name}.png")
            print(f"{title}, {name}: start {start:.2f}, loads", *map("{:.2f}".format, loads))
            samples[f"{title}, first load"][name].append(loads[0])
            samples[f"{title}, later loads"][name] += loads[1:]
    print(f"\n{runs:,} runs, ten of them with {points:,} points. MLflow reads a local SQLite file.")
    for title, times in samples.items():
        print(title)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        for name, taken in times.items():
            print(f"  {name:<20}{medians[name]:9.3f} s  ({min(taken):.3f} to {max(taken):.3f})")
        if len(medians) == 2:
            print_verdict("ours / MLflow", medians[OURS] / medians["MLflow"], 0.5)


def _filled(folder: Path, python: object, runs: int, points: int) -> tuple[Path, list[str]]:
    """Return a tool's data, and the runs that have curves. Filling takes minutes, so it is kept."""
    data, ids = folder / "data", folder / "ids"
    if not ids.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        ids.write_text(run(python, "-m", "benchmarks.ui_runs", folder.name, data, runs, points))
    return data, ids.read_text().split()


def _loads(server: Server, screen: Screen, picture: Path) -> tuple[float, list[float]]:
    """Return the seconds that the server took to start, and those of each load."""
    loads: list[float] = []
    with chromium() as browser:
        source = _WATCH % screen.is_drawn
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": source})
        began = time.monotonic()
        with server() as address:
            start = time.monotonic() - began
            for _ in range(1 + _LATER_LOADS):
                browser.get("about:blank")
                time.sleep(2)  # The browser and the server finish what they were doing.
                browser.get(address.format(screen.path))
                loads.append(browser.execute_async_script("drawn.then(arguments[0])") / 1000)
            browser.save_screenshot(picture)
    return start, loads


@contextmanager
def _casm_ui(store: Path) -> Iterator[str]:
    port = free_port()
    with started([CASM, "ui", "--store", store, "--port", port], store.parent, "Ctrl-C") as log:
        token = log.partition("token=")[2].split()[0]
        yield f"http://127.0.0.1:{port}/{{}}token={token}"


@contextmanager
def _mlflow_ui(database: Path) -> Iterator[str]:
    with mlflow_server(database, _MLFLOW_WORKERS) as address:
        yield f"{address}/{{}}"
