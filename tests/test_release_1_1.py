"""A store that 1.1.0 wrote gives the answers that it gave then, and no wrong cached result."""

import json
import re
import runpy
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest.cli.options import RENAMED
from cas_manifest.errors import ErasedError, OmittedError
from tests.support.command import casm
from tests.support.projects import Project

RELEASE = Path(__file__).parent / "fixtures" / "release-1.1.0"
SITUATIONS = runpy.run_path(RELEASE / "situations.py")
ANSWERS, KEYS, COMMANDS = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("answers", "keys", "commands")
)
CACHED = {
    "by_input": [1, 2, 3],
    "by_file": 2,
    "by_listing": ["north.txt"],
    "by_absence": False,
    "by_variable": "eu",
    "by_reference": "1\n",
    "by_code": 10,
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Gives a copy of the project and its store, as the working folder and `CASM_STORE`."""

    def enter(situation):
        store, folder = SITUATIONS["copy_to"](tmp_path, situation)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("CASM_STORE", str(store))
        monkeypatch.setenv("REGION", "eu")
        return Project(folder, cas.open_store(store))

    return enter


def answer_to(command, code, folder):
    name, *words = command.split()
    return json.loads(
        casm(name, "--json", *words, code=code).stdout.replace(str(folder), "$FOLDER")
    )


def without_new_keys(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_keys(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_keys, now, then))
    return now


def keys_in(value, path=""):
    """The path of each value, with its type. Ids that serve as keys all count as one."""
    found = set() if value is None else {(path, type(value))}
    if isinstance(value, dict):
        for key, item in value.items():
            name = f"{path}.{re.sub('[0-9a-f]{64}', 'ID', key)}"
            found |= {(name, "key")} | keys_in(item, name)
    elif isinstance(value, list):
        found = found.union(*(keys_in(item, f"{path}[]") for item in value))
    return found


@pytest.mark.parametrize("label", ANSWERS)
def test_a_command_gives_the_answer_that_it_gave(enter, tmp_path, label):
    situation, command = label.split(": ")
    enter(situation)
    now, then = answer_to(command, ANSWERS[label]["code"], tmp_path), ANSWERS[label]["json"]
    if command == "ls":  # Without a run or a tag, the time is that of the file, which was copied.
        now = {row["id"]: row for row in now}
        then = {row["id"]: row for row in then}
        for row in then.values():
            if not (row["step"] or row["tags"]):
                row["time"] = now[row["id"]]["time"]
    assert without_new_keys(now, then) == then


@pytest.mark.parametrize("label", KEYS)
def test_a_command_that_writes_gives_the_keys_that_it_gave(enter, tmp_path, label):
    situation, command = label.split(": ")
    store = enter(situation).store
    cas.copy_closure(store, cas.open_store(tmp_path / "packed", create=True, packed=True), "text")
    now = answer_to(command, KEYS[label]["code"], tmp_path)
    assert not keys_in(KEYS[label]["json"]) - keys_in(now)
    assert cas.verify(cas.open_store(store.location)).ok


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_the_flags_that_it_had(command):
    options = casm(*command.split(), "--help").stdout.partition("Options:")[2]
    listed = set(re.findall(r"-[\w-]+", options))
    # tests/cli/test_options.py shows that each of these aliases parses as the listed option does.
    aliases = {f"--{old}" for old, new in RENAMED.get(command, {}).items() if f"--{new}" in listed}
    assert set(COMMANDS[command]) <= listed | aliases


@pytest.mark.parametrize(
    ("situation", "region", "changed"),
    [
        ("as left", "eu", {}),
        ("tags moved", "us", {"by_input": [8, 9], "by_variable": "us"}),
        ("helper.py", "eu", {"by_code": 20}),
        (
            "data changed",
            "eu",
            {
                "by_file": 3,
                "by_listing": ["north.txt", "south.txt"],
                "by_absence": True,
                "by_reference": "2\n",
            },
        ),
    ],
)
def test_a_cached_function_gives_no_stale_result(enter, situation, region, changed):
    assert json.loads(enter(situation).python("steps.py", REGION=region).stdout) == CACHED | changed


@pytest.mark.parametrize(
    ("situation", "region", "text"),
    [
        ("as left", "eu", "b\na\nsuffix\n1\neu\n"),
        ("as left", "us", "b\na\nsuffix\n1\nus\n"),
        ("tags moved", "eu", "north\nsuffix\n1\neu\n"),
        ("outside.txt", "eu", "b\na\nsuffix\n2\neu\n"),
        ("suffix.txt", "eu", "b\na\nother suffix\n1\neu\n"),
    ],
)
def test_a_cached_command_gives_no_stale_result(enter, situation, region, text):
    project = enter(situation)
    project.casm(*SITUATIONS["JOIN"], REGION=region)
    assert (project.folder / "joined.txt").read_text() == text


def test_erased_and_evicted_bytes_say_why_they_are_absent(enter):
    store = enter("as left").store
    registry = cas.SerializableRegistry(store, cas.BUILTINS)
    with pytest.raises(ErasedError, match="asked to"), registry.open("private"):
        pass
    with pytest.raises(OmittedError, match="example/archive"), registry.open("bulky"):
        pass
