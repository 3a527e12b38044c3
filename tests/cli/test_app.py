import re
import subprocess
import sys
from pathlib import Path

import pytest

from cas_manifest import Tags
from cas_manifest.cli.app import COMMANDS
from tests.support.artifacts import item
from tests.support.command import CASM, all_commands, casm, casm_json


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(name):
    assert f"casm {name}" in casm(name, "--help").stdout.partition("Example:")[2]


def test_the_store_is_named_before_or_after_the_command_or_in_the_environment(local, monkeypatch):
    Tags(local)["x"] = root = item(local, "x")
    assert "CASM_STORE" in casm("tag", code=2).stderr
    monkeypatch.setenv("CASM_STORE", "nowhere")
    assert casm_json("tag", store=local) == casm_json("tag", "--store", local.location)
    monkeypatch.setenv("CASM_STORE", local.location)
    assert casm_json("tag") == {"x": root}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "typo"], "'typo' is no tag or id"),
        (["cat", "ab" * 32], "is not in"),
        (["lineage", "x", "-o", "picture.xyz"], "xyz"),
        (["lineage", "x", "-o", "no/such/folder/picture.dot"], "no/such/folder"),
        (["copy", "x", "--to", "typo"], "no store at typo"),
        (["tag", "-d", "typo"], "no tag 'typo'"),
        (["gc", "--keep", "typo", "--yes"], "'typo' is no tag or id"),
        (["cache"], "only a bucket"),
        (["show", "\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_a_mistake_gives_one_line_and_exit_code_1(local, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    Tags(local)["x"] = item(local, "x")
    result = casm(*words, store=local, code=1)
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_a_closed_pipe_ends_the_command_quietly(local):
    root = item(local, "x" * 1_000_000)
    command = [*CASM, "cat", root, "--store", local.location]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_graph_work_imports_no_heavy_library(local):
    program = (
        "import sys, cas_manifest.cli.app; from cas_manifest import open_store, verify, Tags\n"
        "store = open_store(sys.argv[1]); verify(store); dict(Tags(store))\n"
        "print({'pydantic', 'boto3', 'networkx', 'pandas', 'rich'} & set(sys.modules))"
    )
    Tags(local)["x"] = item(local, "x")
    assert subprocess.check_output([sys.executable, "-c", program, local.location]) == b"set()\n"


@pytest.mark.parametrize("words", [("verify", "x", "--json"), ("put", "x")])
def test_a_command_on_stored_bytes_imports_no_pydantic(local, words, tmp_path, monkeypatch):
    Tags(local)["x"] = item(local, "x")
    (tmp_path / "x").mkdir()
    monkeypatch.chdir(tmp_path)
    line = [sys.executable, "-X", "importtime", "-m", "cas_manifest", *words]
    done = subprocess.run([*line, "-s", local.location], capture_output=True, text=True, check=True)
    assert "typer" in done.stderr
    assert "pydantic" not in done.stderr


def test_the_shell_completes_commands_and_tags(local, monkeypatch):
    def complete(line):
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(len(line.split()) - 1))
        return subprocess.check_output(CASM, text=True).split()

    Tags(local)["prod/model"] = item(local, "x")
    monkeypatch.setenv("_CASM_COMPLETE", "complete_bash")
    monkeypatch.setenv("CASM_STORE", local.location)
    assert complete("casm lin") == ["lineage"]
    assert complete("casm show pr") == ["prod/model"]


def test_the_reference_lists_exactly_the_options_that_each_command_has():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    for name, command in all_commands().items():
        [row] = re.findall(rf"^\| \[?`casm {name}`.*", page, re.MULTILINE)
        options = {each for p in command.params for each in p.opts if each.startswith("--")}
        shared = {"--store"} if name == "cat" else {"--store", "--json"}
        assert set(re.findall(r"`(--[\w-]+)`", row)) | shared == options, name
