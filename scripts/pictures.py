"""Draws the manual's pictures, or examples of large lineages. Run it with `scripts/pictures`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier

import cas_manifest as cas

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "output" / "pictures"


def draw_the_demo() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "demo")
        demo = [sys.executable, str(ROOT / "scripts" / "demo.py"), str(folder)]
        subprocess.run(demo, check=True, stdout=subprocess.DEVNULL)
        store = cas.open_store(folder / "store")
        print(cas.draw(cas.lineage(store, "prod/model", "baseline"), ROOT / "docs" / "lineage.svg"))
        photograph(store, ROOT / "docs" / "ui.png")


def photograph(store: cas.Store, picture: Path) -> None:
    """Save a screenshot of the demo's networks, compared in `casm ui`. It needs Chromium."""
    sys.path.append(str(ROOT))
    from tests.support.browsers import launch
    from tests.support.web import Tab, serving

    runs = [run.id for run in cas.find(store, cas.Run, {"step": "train"})]
    with serving(store) as site, launch("chromium", loopback=True) as driver:
        tab = Tab(driver, site)
        tab.resize((1280, 710))
        tab.go("/compare?" + "&".join(f"run={run}" for run in runs))
        tab.wait_for(lambda: len(tab.texts(".scatterlayer .trace")) >= 3 * len(runs))
        tab.run("document.querySelector('.location').hidden = true")  # It is a temporary folder.
        tab.run("document.querySelector('.terminal').hidden = true")
        tab.run("document.documentElement.style.overflow = 'hidden'")
        driver.save_screenshot(picture)
    print(picture)


def record_a_sweep(store: cas.Store) -> None:
    """200 models from one table, and a step that picks the best."""
    frame = load_breast_cancer(as_frame=True).frame
    cas.Tags(store)["sweep/data"] = cas.Frame.dump(frame, store)
    features, target = frame.drop(columns="target"), frame["target"]
    scores = {}
    for index in range(200):
        params = {"max_depth": 1 + index // 20, "min_samples_leaf": 1 + index % 20}
        with cas.record_run(store, "train", params) as run:
            run.use("data", "sweep/data")
            model = DecisionTreeClassifier(random_state=0, **params).fit(features, target)
            score = cross_val_score(model, features, target, cv=3).mean()
            run.save("model", model, cas.Pickled)
            run.log(accuracy=score)
        scores[run.outputs["model"]] = score
    cas.Tags(store)["sweep/best"] = max(scores, key=scores.__getitem__)
    with cas.record_run(store, "rank") as run:
        for index, output in enumerate(scores):
            run.use(f"model{index}", output)
        run.save("ranking", sorted(map(float, scores.values())), cas.Json, tag="sweep")


def record_a_chain(store: cas.Store) -> None:
    """50 steps, each working from the one before."""
    latest = cas.Array.dump(np.random.default_rng(0).random((64, 64)), store)
    cas.Tags(store)["chain/start"] = latest
    for index in range(1, 51):
        with cas.record_run(store, "smooth", {"round": index, "weight": 0.5}) as run:
            grid = run.load("previous", latest)
            smoother = (grid + np.roll(grid, 1, axis=index % 2)) / 2
            run.save("grid", smoother)
            run.log(spread=smoother.std())
        latest = run.outputs["grid"]
    cas.Tags(store)["chain"] = latest


def record_a_folder(store: cas.Store) -> None:
    """10,000 files in 100 subfolders, and a step that reads them."""
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(10_000):
            path = Path(scratch, f"day{index // 100}", f"reading{index}.txt")
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{index}\n")
        cas.Tags(store)["folder/readings"] = cas.Directory.dump(Path(scratch), store)
    with cas.record_run(store, "collect", {"pattern": "*.txt"}) as run:
        paths = sorted(run.load("readings", "folder/readings").rglob("*.txt"))
        run.save("values", np.array([int(path.read_text()) for path in paths]), tag="folder")


def draw_the_examples() -> None:
    shutil.rmtree(EXAMPLES, ignore_errors=True)
    store = cas.open_store(EXAMPLES / "store", create=True)
    examples = {"sweep": record_a_sweep, "chain": record_a_chain, "folder": record_a_folder}
    for name, record in examples.items():
        record(store)
        view = cas.lineage(store, name)
        for suffix in (".png", ".html"):
            print(cas.draw(view, EXAMPLES / f"{name}{suffix}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--examples",
        action="store_true",
        help="draw a 200-model sweep, a 50-step chain and a 10,000-file folder in output/pictures",
    )
    if parser.parse_args().examples:
        draw_the_examples()
    else:
        draw_the_demo()
