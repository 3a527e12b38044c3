import json
import os
import re
import subprocess
import sys

import pytest

from cas_manifest import lineage, walk
from tests.support.command import CASM, casm, casm_json, casm_on_terminal
from tests.support.lineages import awkward, pipeline, sweep

COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ([], {}),
        (["--raw"], {"raw": True}),
        (["--depth", "1"], {"depth": 1}),
        (["--downstream"], {"downstream": True}),
    ],
)
def test_it_prints_the_tree_of_the_scope_that_was_asked_for(local, words, options):
    pipeline(local)
    shown = casm("lineage", "prod/model", *words, store=local).stdout
    assert shown == f"{lineage(local, 'prod/model', **options)}\n"


def test_it_says_how_to_open_a_group(local):
    _, models = sweep(local, 25)
    assert "--no-fold" in casm("lineage", *models, store=local).stdout
    shown = casm("lineage", *models, "--no-fold", store=local).stdout
    assert (shown.count("made by step fit"), shown.count("--no-fold")) == (25, 0)


def test_json_is_the_node_link_graph_with_full_ids(store, tmp_path):
    ids = pipeline(store)
    data = casm_json("lineage", "report", "-o", tmp_path / "a.json", store=store)
    assert {node["id"] for node in data["nodes"]} == set(walk(store, "report"))
    assert data["graph"] == {"roots": [ids["report"]]}
    assert json.loads((tmp_path / "a.json").read_text()) == data


def test_it_writes_each_output_or_none(local, tmp_path):
    pipeline(local)
    command = ["lineage", "report", "-o", tmp_path / "a.svg", "-o"]
    casm(*command, tmp_path / "a.gif", store=local, code=1)
    assert os.listdir(tmp_path) == []
    assert "Wrote" in casm(*command, tmp_path / "a.mmd", store=local).stdout
    assert sorted(os.listdir(tmp_path)) == ["a.mmd", "a.svg"]


def test_the_layouts_time_limit_can_be_set(local, tmp_path):
    pipeline(local)
    command = ["lineage", "report", "-o", tmp_path / "a.png", "--layout-timeout"]
    assert "above 0" in casm(*command, "0", store=local, code=1).stderr
    assert "a.png.dot" in casm(*command, "1e-6", store=local, code=1).stderr
    assert os.listdir(tmp_path) == ["a.png.dot"]


def test_a_terminal_gets_its_width_and_colour_unless_no_color_is_set(local):
    roots = [pipeline(local)["report"], awkward(local, "\x1b[2J")]
    command = ["lineage", *roots, "--store", local.location]

    def tree(no_color):
        code, shown = casm_on_terminal(
            *command, environment={"COLUMNS": "50", "NO_COLOR": no_color}
        )
        assert code == 0
        return shown[
            re.search(r"(\x1b\[[\d;]*m)?report", shown).start() :
        ]  # after any progress bar

    coloured, plain = tree(""), tree("1")
    assert coloured != plain == COLOUR.sub("", coloured)
    assert "\x1b" not in plain
    assert max(map(len, plain.splitlines())) <= 50


def test_a_terminal_without_unicode_gets_ascii_branches(local):
    pipeline(local)
    command = [*CASM, "lineage", "report", "--store", local.location]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert b"`- made by step score" in shown
    assert b"569 rows x 2 columns" in shown


def test_the_tree_needs_no_heavy_library(local):
    pipeline(local)
    program = (
        "import sys; from cas_manifest.cli.app import app\n"
        "app(['lineage', 'report', '--store', sys.argv[1]], standalone_mode=False)\n"
        "print({'networkx', 'graphviz', 'pandas', 'rich'} & set(sys.modules))"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, local.location], text=True)
    assert "made by step fit" in shown
    assert shown.endswith("set()\n")
