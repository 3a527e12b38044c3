"""What recording and skipping a step cost, in a project of 200 modules."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Bench, print_verdict, run

_MODULES = 200
_MODULE = "".join(f"def f{n}(x):\n    return x * {n} + NUMBER\n\n\n" for n in range(100))
_TIMES_STEPS = """
import json, sys, time
import pandas, sklearn.linear_model
import cas_manifest as cas
from project import *

store = cas.open_store(sys.argv[1])
step, seconds = cas.step(store, **json.loads(sys.argv[2])), []
data = cas.Tags(store)["data"]

def fit(data):
    return m7.f3(len(data))

def unrecorded(data):
    with cas.SerializableRegistry(store, cas.BUILTINS).open(data) as value:
        return cas.Json.dump(fit(value), store)

call = step(fit) if sys.argv[3] == "recorded" else unrecorded
for _ in range(21):
    start = time.perf_counter()
    call(data)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


def _project(bench: Bench) -> Path:
    folder = bench.git_repository()
    for number in range(_MODULES):
        path = folder / f"project/part{number % 10}/m{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n{_MODULE}")
    imports = (f"from project.part{n % 10} import m{n}\n" for n in range(_MODULES))
    (folder / "project/__init__.py").write_text("".join(imports))
    (folder / "main.py").write_text(_TIMES_STEPS)
    (folder / ".gitignore").write_text("__pycache__\n")
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com")
    run("git", *identity, "commit", "--quiet", "--message", "Start", cwd=folder)
    return folder


def _store(bench: Bench) -> str:
    import cas_manifest as cas

    store = cas.open_store(bench.store(packed=True))
    cas.Tags(store)["data"] = cas.Json.dump([1, 2, 3], store)
    return store.location


def _milliseconds(folder: Path, store: str, how: str, **options: bool) -> tuple[float, float]:
    """For the first call of a process, and the median of the rest."""
    words = [sys.executable, "main.py", store, json.dumps(options), how]
    first, *rest = json.loads(subprocess.check_output(words, cwd=folder))
    return first * 1000, statistics.median(rest) * 1000


def _table(bench: Bench, folder: Path, rows: dict[str, tuple[str, dict[str, bool]]]) -> None:
    store, samples = _store(bench), {name: [] for name in rows}
    for name, (how, options) in rows.items():
        print(f"  {name}, the very first: {_milliseconds(folder, store, how, **options)[0]:.0f} ms")
    for _ in range(bench.repeats):
        for name, (how, options) in rows.items():
            samples[name].append(_milliseconds(folder, store, how, **options))
    medians = {
        name: list(map(statistics.median, zip(*each, strict=True)))
        for name, each in samples.items()
    }
    for name, (first, later) in medians.items():
        print(f"  {name:<16}first of a process {first:6.1f} ms, later {later:6.1f} ms")
    for index, when in enumerate(("first of a process", "later")):
        added = medians["recorded"][index] - medians["unrecorded"][index]
        print_verdict(f"ms that recording adds, {when}", added, 50, digits=1)


def recording(bench: Bench) -> None:
    print(f"\nA step in a project of {_MODULES} modules, with pandas and scikit-learn imported")
    rows = {
        "unrecorded": ("unrecorded", {}),
        "without source": ("recorded", {"source": False}),
        "recorded": ("recorded", {}),
    }
    _table(bench, _project(bench), rows)
