"""Stores with retention rules, which later releases must open whole and earlier ones refuse."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cas_manifest as cas
from tests.support.artifacts import NO_GRACE, ids_in
from tests.support.backends import on_released_stores
from tests.support.command import release_1_1, release_1_2

FIXTURE = Path(__file__).parent / "fixtures" / "format-3"
IDS = json.loads((FIXTURE / "expected.json").read_text())

COLLECT_LATER = """
import datetime, sys
import cas_manifest as cas

store = cas.open_store(sys.argv[1])
cas.Tags(store)["other"] = cas.Json.dump("other", store)

def pause():
    print("paused", flush=True)
    input()

if sys.argv[2] == "before gc":
    pause()
else:  # gc asks for the time once it has its lock and has checked the format.
    now = store.backend.now
    def later():
        del store.backend.now
        pause()
        return now()
    store.backend.now = later
cas.collect_garbage(store, grace=datetime.timedelta(0))
"""


@pytest.fixture
def old(tmp_path):
    return cas.open_store(shutil.copytree(FIXTURE / "store", tmp_path / "store"))


def test_its_rules_notes_and_deleted_tag_are_whole(old):
    rules = cas.Retention(old).rules()
    assert list(map(str, rules)) == [
        "data --forever",
        "'prod/*' --last 2",
        "'audit/*' --for 36500d",
    ]
    assert (rules[0].by, rules[0].gone) == ("user@host", {IDS["collected before the rule"]})
    assert (old.format, old.packed, list(cas.Tags(old))) == (3, False, ["audit/report", "data"])
    assert cas.Notes(old).values("prod/model~2") == {"approved": "yes"} and cas.verify(old).ok
    with cas.SerializableRegistry(old, cas.BUILTINS).open("prod/model~1") as value:
        assert value == "model 2"


def test_it_mirrors_and_prunes(old, local):
    assert not cas.mirror(old, local).failed
    for store in (old, local):
        cas.collect_garbage(store, grace=NO_GRACE)
        kept = {name for name in IDS if IDS[name] in ids_in(store)}
        assert kept == {"data", "model 1", "model 2", "draft", "report"}
        assert cas.Notes(store).values(IDS["model 1"]) == {"approved": "yes"}


@pytest.fixture(scope="module", params=[release_1_1, release_1_2])
def release(request, tmp_path_factory):
    """Gives a function that runs a command of an earlier release, and its environment variables."""
    folder = tmp_path_factory.mktemp("released")
    return request.param(folder), {"PYTHONPATH": str(next(folder.iterdir()))}


def collect_later(store, variables, moment):
    """Give `model` two values, and start a released gc that pauses. Returns it and the first."""
    ids = [cas.Json.dump(number, store).id for number in range(2)]
    for value in ids:
        cas.Tags(store)["model"] = value
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [sys.executable, "-c", COLLECT_LATER, store.location, moment]
    process = subprocess.Popen(words, env=os.environ | variables, text=True, **pipes)
    assert process.stdout.readline() == "paused\n", process.communicate()
    return process, ids[0]


@pytest.mark.slow
@on_released_stores
def test_an_earlier_release_refuses_the_store_even_if_it_has_it_open(store, release, capfd):
    released, variables = release
    process, first = collect_later(store, variables, "before gc")
    cas.Retention(store).add("model", forever=True)
    assert "has format 3" in process.communicate("\n")[1] and process.returncode == 1
    with pytest.raises(subprocess.CalledProcessError):
        released("gc", "--grace", "0", "--yes", "--store", store.location)
    assert "has format 3" in capfd.readouterr().err
    assert first in ids_in(store) and cas.verify(store).ok
    assert not cas.collect_garbage(store, grace=NO_GRACE).garbage  # It left no sweep behind.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "s3"])
def test_a_rule_waits_for_an_earlier_releases_gc_and_names_what_it_took(
    make_store, kind, release, monkeypatch
):
    process, first = collect_later(store := make_store(kind), release[1], "in gc")
    holder, asked = store.guard.holder, []

    def holder_that_goes_on():
        asked.append(holder())
        if len(asked) == 1:
            print(file=process.stdin, flush=True)
        return asked[-1]

    monkeypatch.setattr(store.guard, "holder", holder_that_goes_on)
    report = cas.Retention(store).add("model", forever=True)
    process.communicate()
    assert asked[0].pid == process.pid and cas.verify(store).ok
    assert report.gone == ({} if first in ids_in(store) else {"model~1": first})


@pytest.mark.slow
def test_a_store_with_packed_manifests_opens_whole(tmp_path):
    fixture = FIXTURE.with_name("format-3-packed")
    ids = json.loads((fixture / "expected.json").read_text())
    store = cas.open_store(shutil.copytree(fixture / "store", tmp_path / "store"))
    assert (store.format, store.packed) == (3, True)
    assert store.objects.find([ids["second"]])[ids["second"]][0].is_packed_manifest
    assert [found.file for found in cas.diff(store, "data~2", "data").differences] == ["new"]
    garbage = cas.collect_garbage(store, grace=NO_GRACE).garbage
    assert garbage & set(ids.values()) == {ids["put"], ids["first"]}
    assert cas.Tags(store)["data"].hash_str == ids["second"] and cas.verify(store).ok
