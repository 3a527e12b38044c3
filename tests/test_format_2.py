"""A packed store as it was first written. Every later release must open it whole."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest.errors import ErasedError, OmittedError
from tests.support.artifacts import NO_GRACE, ids_in

FIXTURE = Path(__file__).parent / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
VALUES = runpy.run_path(str(FIXTURE / "values.py"))
FILES = {name: data for name, data in VALUES["FILES"].items() if name != "dropped"}


@pytest.fixture(params=["with its index", "without"])
def old(request, tmp_path):
    folder = shutil.copytree(FIXTURE / "store", tmp_path / "store")
    if request.param == "without":
        shutil.rmtree(folder / ".cas" / "index")
    return cas.open_store(folder)


def test_its_objects_and_values_are_whole(old):
    assert {name: ref.hash_str for name, ref in cas.Tags(old).items()} == EXPECTED["tags"]
    assert sorted(ids_in(old)) == EXPECTED["objects"] and cas.verify(old).ok
    assert {place.codec for place in old.objects.index.scan(list)} == {0, 1, 2, 4}
    registry = cas.SerializableRegistry(old, cas.BUILTINS)
    with registry.open("json") as value, registry.open("folder") as folder:
        assert value == VALUES["JSON"]
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES


def test_the_same_bytes_still_share_its_chunks(old):
    packs = old.objects.packs.listed().keys()
    with cas.SerializableRegistry(old, cas.BUILTINS).open("folder") as folder:
        assert cas.Directory.dump(folder, old).id == EXPECTED["tags"]["folder"]
    assert old.objects.packs.listed().keys() == packs


def test_it_copies_and_prunes(old, local):
    live = set(EXPECTED["reachable"])
    assert cas.copy_closure(old, local, list(EXPECTED["tags"])).copied == live
    assert cas.collect_garbage(old, grace=NO_GRACE).garbage == set(EXPECTED["objects"]) - live
    assert cas.verify(old).ok


def test_a_plain_store_with_an_erasure_evictions_and_old_history_opens_whole(tmp_path):
    aged = FIXTURE.with_name("format-2-aged")
    store = cas.open_store(shutil.copytree(aged / "store", tmp_path / "store"))
    for name, ids in json.loads((aged / "expected.json").read_text()).items():
        assert [event.id for event in cas.Tags(store).history(name)] == ids
    report = cas.verify(store)
    assert (store.packed, report.ok, len(report.erased), len(report.evicted)) == (False, True, 1, 2)
    with pytest.raises(ErasedError, match="a request"):
        cas.Json.dump("erased", store)
    with pytest.raises(OmittedError, match=r"other@host.* s3://bucket/archive"):
        cas.Registry(store, [cas.Json]).load("also evicted").unpack(store)
