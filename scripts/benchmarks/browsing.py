"""Chromium, and the servers that it visits, started so that they call no other host."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.harness import TOOLS
from support.s3_server import free_port

if TYPE_CHECKING:
    from selenium.webdriver import Chrome

MLFLOW = TOOLS / "mlflow/bin"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
_PATIENCE = 300
_CHROMIUM_FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--window-size=1600,1400"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def has_curves(count: int, least_characters: int) -> str:
    """JavaScript that tells whether one plot has so many lines. Both tools draw with Plotly."""
    return f"""[...document.querySelectorAll(".js-plotly-plot")].some((plot) =>
      [...plot.querySelectorAll(".js-line")]
        .filter((line) => line.getAttribute("d")?.length > {least_characters}).length >= {count})"""


def chromium() -> "Chrome":
    from selenium import webdriver

    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not (programs[0] and programs[1]):
        sys.exit("This needs chromium and chromedriver.")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.timeouts = {"script": _PATIENCE * 1000}
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(programs[1]))
    browser.command_executor.client_config.timeout = _PATIENCE + 10  # type: ignore[union-attr]
    # MLflow's assistant is no part of these pages, and can make its server call other programs.
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/mlflow/assistant/*"]})
    return browser


@contextmanager
def started(words: Sequence[object], folder: Path, ready: str, times: int = 1) -> Iterator[str]:
    """Run a server. Give its log, once that has said `ready` so many `times`."""
    path, deadline = folder / "server.log", time.monotonic() + _PATIENCE
    with (
        path.open("wb") as log,
        subprocess.Popen(
            list(map(str, words)), cwd=folder, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            while path.read_text().count(ready) < times:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{words} did not start. See {path}.")
                time.sleep(0.1)
            yield path.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def mlflow_server(database: Path, workers: int) -> Iterator[str]:
    """Serve an SQLite file, and give the address."""
    port, uri = free_port(), f"sqlite:///{database}"
    # As it starts, it clears its files in TMPDIR, and its containers if Docker is on PATH.
    words = ["env", f"PATH={MLFLOW}", f"TMPDIR={database.parent}", f"HOME={database.parent}"]
    words += [f"{name}={value}" for name, value in QUIET_MLFLOW.items()]
    words += [f"{MLFLOW}/mlflow", "ui", "--backend-store-uri", uri, "--host", "127.0.0.1"]
    # On a busy machine, uvicorn would take a worker that is still starting for dead.
    words += ["--workers", str(workers)]
    words += ["--uvicorn-opts", f"--timeout-worker-healthcheck {_PATIENCE}"]
    with started([*words, "--port", port], database.parent, "startup complete", workers):
        yield f"http://127.0.0.1:{port}"
