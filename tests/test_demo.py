import subprocess
import sys
from pathlib import Path

import pytest

from cas_manifest import Tags, curves, find, open_store, verify
from demo import claim

DEMO = Path(__file__).parent.parent / "scripts" / "demo.py"


@pytest.mark.slow
def test_the_demo_does_the_main_job_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    done = subprocess.run([sys.executable, DEMO, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (
        "Tags affected: baseline, data/raw, prod/model.",
        "params.trees",
        "the tag data/raw has moved",
        "only the split ran again",
        "predicts as the original does",
        "gc removed exactly the abandoned work",
        f"Picture: {tmp_path / 'lineage.svg'}",
    ):
        assert expected in done.stdout
    assert done.stdout.count("Running fit") == 3
    assert "prod/model" in (tmp_path / "lineage.svg").read_text()
    store = open_store(tmp_path / "store")
    assert done.stdout.endswith(f"casm ui -s {store.location}\n")
    tags = [name for name in Tags(store) if not name.startswith("digits/")]
    assert tags == ["baseline", "data/raw", "prod/model"] and verify(store).ok
    steps = [run.name for run in find(store, "Run")]
    assert steps == ["count", "fit", "fit", "split", *["train"] * 5]
    assert len(find(store, "FailedRun")) == 1 and len(Tags(store).history("digits/best")) > 1
    assert len(curves(store, "digits/best")) == 3 * 40

    claim(tmp_path)  # as the next run begins
    assert not list((tmp_path / "store").glob("*/*"))
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["store/data", "lineage.svg"])
def test_the_demo_replaces_nothing_that_it_did_not_make(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="not made by the demo"):
        claim(tmp_path)
    assert (tmp_path / name).read_text() == "mine"
