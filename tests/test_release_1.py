"""A program written against 1.0.0 finds every name that it used, and its pickles load."""

import functools
import importlib
import inspect
import json
import pickle
from pathlib import Path

import pytest

import cas_manifest as cas
from tests.support.artifacts import blob, ids_in

RELEASE = Path(__file__).parent / "fixtures" / "release-1.0.0"
NAMES = json.loads((RELEASE / "names.json").read_text())
PICKLES = json.loads((RELEASE / "pickles.json").read_text())


def test_every_name_takes_the_arguments_that_it_took():
    for path, released in NAMES.items():
        module, _, name = path.partition(":")
        if "[" in name:  # pydantic's own name for a generic class, which nobody can import
            continue
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if released is None:
            continue
        now = [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(value).parameters.values()
        ]
        by_position = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert [each for each in now if each[1] != "KEYWORD_ONLY"][
            : len(by_position)
        ] == by_position
        assert all(each in now for each in released), path
        assert all(each[2] is not None for each in now if each not in released), path


@pytest.fixture
def load(tmp_path, s3_server, bucket):
    places = {"$FOLDER": str(tmp_path), "$BUCKET": bucket, "$ENDPOINT": s3_server.endpoint}

    def load(name):
        text = PICKLES[name]
        for mark, place in places.items():
            text = text.replace(mark, place)
        return pickle.loads(text.encode("latin-1"))

    return load


@pytest.mark.parametrize("name", ["LocalStore", "S3HashFS by URL", "S3HashFS from a client"])
def test_a_pickled_store_works(load, name):
    store = load(name)
    assert type(store) is getattr(cas, name.split()[0])
    assert blob(store, b"new") in ids_in(cas.open_store(store.location))


def test_pickled_registries_and_tags_work(load):
    registry, opener, tags = load("Registry"), load("SerializableRegistry"), load("Tags")
    assert registry.load(cas.Json.dump([1], registry.fs)) == load("Json")
    with opener.open(cas.Json.dump([2], opener.fs)) as value:
        assert value == [2]
    assert (type(tags), dict(tags), registry.fs.durable) == (cas.Tags, {}, True)


def test_pickled_refs_and_manifests_are_whole(load, local):
    address = cas.Json.dump([1], local)
    assert (load("Ref"), load("BlobRef")) == (cas.Ref(address), cas.BlobRef(address, 3))
    assert (load("Output").value, load("Run").step) == (cas.Ref(address), "train")
    assert (load("TagEvent").id, load("S3CasInfo").prefix) == (address.id, "client")
    assert load("Progress") == cas.Progress("Reading", 1, 2, "objects")
    assert all(each is getattr(cas, each.__name__) for each in load("functions"))


@pytest.mark.parametrize("name", [each for each in PICKLES if each.endswith(("Report", "Matches"))])
def test_a_pickled_report_has_every_field(load, name):
    report = load(name)
    assert repr(report).startswith(name)
    assert "<table>" in report._repr_html_()
