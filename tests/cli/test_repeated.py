import pytest
import typer

from cas_manifest import Tags, find
from cas_manifest.cli.app import app
from tests.support.command import casm, casm_json

SINGLE = [
    (name, option.opts)
    for name, command in typer.main.get_command(app).commands.items()
    for option in command.params
    if option.opts[0].startswith("-") and not (option.is_flag or option.multiple)
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("command", "flags"), SINGLE, ids=str)
def test_two_values_for_one_are_refused(command, flags):
    assert "both '1' and '2'" in casm(command, flags[0], "1", flags[-1], "2", code=2).stderr


@pytest.mark.parametrize(
    "line",
    ["-s a -s b init", "-s a init --store=b", "init b --store a", "--store a init b"],
)
def test_two_stores_are_refused_wherever_they_stand(line, tmp_path):
    assert "both 'a' and 'b'" in casm(*line.split(), code=2).stderr
    assert not list(tmp_path.iterdir())


def test_what_drops_nothing_is_accepted(local, tmp_path, monkeypatch):
    monkeypatch.setenv("CASM_STORE", "elsewhere")
    assert casm_json("init", "new", "--json")["location"] == str(tmp_path / "new")
    casm("run", "-s", local.location, "--", "true", "--step", "a", "--step", "b", store=local)
    assert len(find(local, "Run")) == 1


def test_put_sets_every_tag_or_none(local):
    casm("put", "-", "--tag", " bad", "--tag", "b", stdin="x", store=local, code=1)
    assert local.count() == 0
    result = casm_json("put", "-", "--tag", "a", "--tag", "b", stdin="x", store=local)
    assert (result["tag"], result["tags"]) == ("b", ["a", "b"])
    assert casm_json("tag", store=local) == {"a": result["id"], "b": result["id"]}


def test_one_tag_for_two_outputs_is_refused_before_the_work(local, tmp_path):
    words = "run --out x=x --out y=y --tag x=t --tag y=t -- touch x y"
    assert "both x and y" in casm(*words.split(), store=local, code=2).stderr
    assert not list(tmp_path.iterdir()) and not Tags(local)


def test_a_store_that_a_copy_would_ignore_is_refused(local, make_store):
    words = ("copy", "x", "--from", make_store().location, "--to", make_store().location)
    assert "both stores" in casm(*words, store=local, code=2).stderr
