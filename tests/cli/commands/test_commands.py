"""The commands that look at, tag and move objects."""

import json
import math

from cas_manifest import Registerable, Tags, open_store
from tests.support.artifacts import blob, flip_a_byte, ids_in, item
from tests.support.command import casm, casm_json


def test_init_makes_a_store_and_leaves_an_existing_one(tmp_path):
    assert casm_json("init", tmp_path / "new")["format"] == 1
    leaf = blob(open_store(tmp_path / "new"), b"leaf")
    casm("init", tmp_path / "new")
    assert ids_in(open_store(tmp_path / "new")) == {leaf}


def test_show_and_cat(store):
    class Scores(Registerable):
        name: str
        loss: float

    Tags(store)["x"] = root = Scores(name="\x9b31m", loss=math.inf).self_dump(store).id
    shown = casm("show", root[:8], store=store).stdout
    assert f"id       {root}\ntype     Scores" in shown
    assert "\x9b" not in shown
    assert casm_json("show", "x", store=store)["value"] == {"name": "\x9b31m", "loss": "Infinity"}
    assert json.loads(casm("cat", "x", store=store).stdout)["value"]["loss"] == math.inf
    flip_a_byte(store, root)
    assert casm("cat", "x", store=store, code=1).stdout == ""


def test_tag_sets_shows_compares_deletes_and_logs(store):
    one, two = blob(store, b"one"), blob(store, b"two")
    casm("tag", "x", one[:8], "--expect", "", store=store)
    assert casm("tag", "x", store=store).stdout == f"{one}\n"
    assert one in casm("tag", "x", two, "--expect", two, store=store, code=1).stderr
    casm("tag", "x", two, "--expect", one, store=store)
    assert two[:12] in casm("tag", store=store).stdout
    casm("tag", "x", one, "--delete", store=store, code=2)
    casm("tag", "x", "--delete", store=store)
    assert [each["id"] for each in casm_json("tag", "--log", "x", store=store)] == [one, two, None]
    assert "(deleted)" in casm("tag", "--log", "x", store=store).stdout


def test_copy_to_and_from_then_verify_and_repair(local, s3, tmp_path):
    leaf = blob(local, b"leaf")
    Tags(local)["model"] = root = item(local, "root", leaf)
    assert "Would copy 2" in casm("copy", "model", "--to", s3.location, "-n", store=local).stdout
    report = casm_json("copy", "model", "--to", s3.location, store=local)
    assert (report["copied"], report["tags"]) == (sorted([root, leaf]), {"model": root})
    casm("--store", tmp_path / "new", "copy", "model", "--from", s3.location, "--create")
    assert ids_in(open_store(tmp_path / "new")) == {root, leaf}

    flip_a_byte(local, leaf)
    assert casm_json("verify", store=local, code=1)["corrupt"] == [leaf]
    repaired = casm("verify", "--repair-from", s3.location, store=local).stdout
    assert repaired == f"repaired  {leaf}\nChecked 2 objects: all sound.\n"
