import os

import pytest

from cas_manifest import Tags
from tests.support.artifacts import blob, flip_a_byte, item
from tests.support.command import casm, casm_json, casm_on_terminal


@pytest.fixture
def garbage(local):
    Tags(local)["kept"] = item(local, "kept")
    return blob(local, b"garbage")


def test_without_a_terminal_it_needs_yes(local, garbage):
    assert "--yes" in casm("gc", "--grace", "0", store=local, stdin="y\n", code=1).stderr
    assert casm_json("gc", "--grace", "0s", "--dry-run", store=local)["garbage"] == [garbage]
    assert casm_json("gc", "--yes", store=local)["garbage"] == []
    assert casm_json("gc", "--grace", "0", "--keep", garbage, "-y", store=local)["garbage"] == []
    assert garbage in local
    report = casm_json("gc", "--grace", "0", "--yes", store=local)
    assert report["by_type"] == {"blob": {"objects": 1, "bytes": 7}}
    assert garbage not in local


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("\n", 1)])
def test_on_a_terminal_it_shows_its_plan_and_asks(local, garbage, answer, code):
    ended, shown = casm_on_terminal("gc", "--grace", "0", "--store", local.location, typed=answer)
    assert "blob        1   7 B" in shown.partition("[y/N]")[0]
    assert (ended, garbage in local) == (code, bool(code))


@pytest.mark.parametrize("grace", ["7", "-1d", "1M", "soon", "", "9" * 30 + "d"])
def test_a_grace_that_could_be_misread_is_refused(local, garbage, grace):
    assert "no duration" in casm("gc", "--grace", grace, "--yes", store=local, code=2).stderr


def test_verify_finds_the_damaged_head_of_a_large_manifest(local):
    leaf = blob(local, b"leaf")
    Tags(local)["large"] = root = item(local, os.urandom(50_000).hex(), leaf)
    flip_a_byte(local, root, at=0)
    assert root in casm("gc", "--grace", "0", "--verify", "--yes", store=local, code=1).stderr
    assert leaf in local
