"""A store written by the first release. Every later one must open it whole."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cas_manifest as cas
from cas_manifest.errors import OmittedError
from tests.support.artifacts import NO_GRACE, ids_in

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
VALUES = runpy.run_path(str(FIXTURE / "values.py"))
CLASSES = [*cas.BUILTINS, cas.Pickled]


@pytest.fixture
def old(tmp_path):
    return cas.open_store(shutil.copytree(FIXTURE / "store", tmp_path / "store"))


def test_its_objects_tags_and_history_are_whole(old):
    tags, report = cas.Tags(old), cas.verify(old)
    assert {name: ref.hash_str for name, ref in tags.items()} == EXPECTED["tags"]
    assert [event.id for event in tags.history("json")] == EXPECTED["history_of_json"]
    assert [event.id for event in tags.history("deleted")] == [EXPECTED["tags"]["file"], None]
    assert (report.ok, sorted(report.omitted)) == (True, EXPECTED["omitted"])
    assert sorted(ids_in(old)) == EXPECTED["objects"]
    assert sorted(cas.walk(old, list(tags))) == EXPECTED["reachable"]


def test_every_built_in_gives_its_value(old):
    registry = cas.SerializableRegistry(old, CLASSES)
    for tag in ("json", "pickled"):
        with registry.open(tag) as value:
            assert value == VALUES[tag.upper()]
    with registry.open("array") as array:
        np.testing.assert_array_equal(array, VALUES["ARRAY"], strict=True)
    with registry.open("frame") as frame:
        pd.testing.assert_frame_equal(frame, VALUES["FRAME"], check_exact=True)
    with registry.open("file") as path:
        assert (path.name, path.read_text()) == ("notes.txt", "notes\n")
    with registry.open("Folder") as folder:
        assert cas.Directory.dump(folder, old).id == EXPECTED["tags"]["Folder"]


def test_the_same_values_and_manifests_still_get_the_same_ids(old, local, tmp_path):
    folder = VALUES["make_folder"](tmp_path / "folder")
    ids = {
        "Folder": cas.Directory.dump(folder, local).id,
        "file": cas.File.dump(folder / "notes.txt", local).id,
        "array": cas.Array.dump(VALUES["ARRAY"], local).id,
        "json": cas.Json.dump(VALUES["JSON"], local).id,
    }
    assert ids.items() <= EXPECTED["tags"].items()
    registry = cas.Registry(old, [*CLASSES, cas.Run, cas.Output])
    for each in cas.find(old).ids:
        assert registry.load(each).self_dump(old).id == each


def test_the_run_and_the_thin_copy_read_as_they_were_written(old):
    runs = cas.Registry(old, [cas.Run, cas.Output])
    run = runs.load(runs.load("prod/model").run)
    assert (run.step, run.params, run.metrics) == ("train", {"depth": 3}, {"auc": 0.9})
    assert run.inputs["data"].hash_str == EXPECTED["tags"]["frame"]
    with cas.SerializableRegistry(old, CLASSES).open("thin/model") as model:
        assert model == {"weights": [3]}
    with pytest.raises(OmittedError, match="s3://models/full"):
        old.open(EXPECTED["omitted"][0])


def test_it_copies_and_prunes(old, s3):
    live = set(EXPECTED["reachable"]) - set(EXPECTED["omitted"])
    assert cas.copy_closure(old, s3, list(EXPECTED["tags"])).copied == live
    assert not cas.collect_garbage(old).garbage
    assert cas.collect_garbage(old, grace=NO_GRACE).garbage == set(EXPECTED["objects"]) - live
