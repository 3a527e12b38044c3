import math
import subprocess
import sys

import pytest

from cas_manifest import File, Ref, Tags
from tests.support.artifacts import blob
from tests.support.command import casm, casm_json
from tests.support.histories import written


@pytest.fixture
def models(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw.csv").write_text("1,2\n")
    tags = Tags(local)
    tags["data"] = data = Ref(File.dump("raw.csv", local))
    for name, depth, auc in (("old", 1, math.nan), ("new", 2, 0.9)):
        fields = {"inputs": {"data": data}, "params": {"depth": depth}, "metrics": {"auc": auc}}
        tags[name] = written(local, "train\x1b[2J", name, **fields)
    return local


def test_impact(models, tmp_path):
    assert casm_json("impact", "raw.csv", store=models)["tags"] == ["data", "new", "old"]
    shown = casm("impact", "data", store=models).stdout
    assert shown.endswith("Derived: 4 artifacts. Tags affected: data, new, old.\n")
    (tmp_path / "data").touch()
    assert "./data" in casm("impact", "data", store=models).stderr
    assert "has the content of" in casm("impact", "./data", store=models, code=1).stderr


def test_why(models):
    assert "-> inputs.data: cas.File raw.csv" in casm("why", "new", "data", store=models).stdout
    assert "Neither" in casm("why", "new", "old", store=models).stdout
    assert "Kept by the tag old:" in casm("why", "raw.csv", store=models).stdout
    routes = casm_json("why", "data", "--grace", "0", store=models)["routes"]
    assert sorted(route["tags"] for route in routes) == [["data"], ["new"], ["old"]]
    loose = blob(models, b"loose")
    assert "grace period" in casm("why", loose, store=models).stdout
    assert "Nothing keeps" in casm("why", loose, "--grace", "0", store=models).stdout


def test_diff(models):
    found = casm_json("diff", "old", "new", store=models)["differences"]
    assert [(each["a"], each["b"]) for each in found[:2]] == [(1, 2), ("NaN", 0.9)]
    shown = casm("diff", "old", "new", "--first", store=models).stdout
    assert "params.depth" in shown and "metrics.auc" not in shown
    assert "do not differ" in casm("diff", "old", "old", store=models).stdout


def test_du(models, make_store):
    frees = casm_json("du", "old", store=models)["tags"]["old"]["frees"]
    assert f"{frees} B" in casm("du", store=models).stdout
    del Tags(models)["old"]
    assert casm_json("gc", "--grace", "0", "--yes", store=models)["bytes"] == frees
    assert "holds 0 B" in casm("du", store=make_store()).stdout


QUESTIONS = [["impact", "data"], ["why", "data"], ["diff", "old", "new"], ["du"], ["ls"]]


@pytest.mark.parametrize("words", QUESTIONS, ids=lambda words: words[0])
def test_no_text_acts_on_the_terminal_and_no_heavy_library_is_imported(models, words):
    command = [sys.executable, "-X", "importtime", "-m", "cas_manifest", "-s", models.location]
    done = subprocess.run([*command, *words], capture_output=True, text=True, check=True)
    assert done.stdout and "\x1b" not in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    # Typer may import pydantic itself, so it is the typed manifests that are looked for.
    assert not imported & {"networkx", "cas_manifest.registerable", "pandas", "numpy", "boto3"}
