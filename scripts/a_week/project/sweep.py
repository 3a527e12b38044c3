"""sweep.py SCRIPT RATE...: train for one epoch at each rate, each in a process of its own."""

import multiprocessing
import runpy
import sys

import model  # noqa: F401  The processes are forked after this, so PyTorch is imported once.


def train(script: str, rate: str) -> None:
    sys.argv = [script, f"sweep/{rate}", rate, "1"]
    runpy.run_path(script, run_name="__main__")


script, *rates = sys.argv[1:]
forking = multiprocessing.get_context("fork")
processes = [forking.Process(target=train, args=(script, rate)) for rate in rates]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
