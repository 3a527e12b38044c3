"""One name, one meaning, and one wording, across all commands."""

import re
from collections import defaultdict
from copy import copy

import pytest
import typer

from cas_manifest import Tags
from cas_manifest.cli.app import COMMANDS, app
from tests.support.artifacts import item
from tests.support.command import all_commands, casm, casm_json

COMMAND = all_commands() | {"casm": typer.main.get_command(app)}
OPTIONS = [p for command in COMMAND.values() for p in command.params if p.opts[0].startswith("-")]


def disagreements(options):
    """The spellings that have two forms, and the opening sentences that have two spellings."""
    forms = defaultdict(set)
    for option in options:
        opening = re.split(r"(?<=\.) ", option.help)[0]
        for key in (*option.opts, opening):
            forms[key].add((tuple(option.opts), option.is_flag, option.metavar, opening))
    return {key for key, found in forms.items() if len(found) > 1}


def test_an_option_reads_the_same_in_every_command():
    assert disagreements(OPTIONS) == set()


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"opts": ["--message"]}, "--message"),
        ({"opts": ["--move", "-m"], "help": "Move it."}, "-m"),
        ({"opts": ["--reason"]}, "Record this message."),
        ({"metavar": "WORDS"}, "--message"),
        ({"is_flag": True}, "--message"),
        ({"help": "Say why."}, "--message"),
    ],
)
def test_an_option_that_strays_is_found(change, found):
    stray = copy(next(option for option in OPTIONS if "--message" in option.opts))
    vars(stray).update(change)
    assert found in disagreements([*OPTIONS, stray])


@pytest.mark.parametrize(
    ("command", "old", "new"),
    [
        ("add", "--remove", "--unpin"),
        ("erase", "--reason", "--message"),
        ("gc", "--verify", "--verify-first"),
        ("retain", "--last", "--keep-last"),
    ],
)
def test_a_released_spelling_means_the_same_and_is_not_listed(command, old, new):
    def parsed(flag):
        words = [flag] if command == "gc" else [flag, "3", "x"]
        return COMMAND[command].make_context(command, words).params

    assert parsed(old) == parsed(new)
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", casm(command, "--help").stdout, re.MULTILINE)
    assert new in listed and old not in listed


def test_a_released_spelling_is_one_option_with_the_new_and_only_in_its_command(local):
    Tags(local)["x"] = item(local, "x")
    assert casm_json("retain", "x", "--last=2", store=local)["rule"]["last"] == 2
    both = casm("retain", "x", "--last", 1, "--keep-last", 2, store=local, code=2)
    assert "both '1' and '2'" in both.stderr
    assert "--last" in casm("gc", "--last", 2, store=local, code=2).stderr


def test_help_leads_with_six_commands_and_lists_each_command_once():
    groups = casm("--help").stdout.partition("To begin:")[2].split("\n\n")
    names = [re.findall(r"^  (\w+)", group, re.MULTILINE) for group in groups]
    assert names[0] == ["init", "run", "lineage", "put", "get", "copy"]
    assert sorted(name for group in names for name in group) == sorted(COMMANDS)
