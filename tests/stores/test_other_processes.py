"""Stores and registries, sent to or inherited by other processes."""

import multiprocessing
import pickle

import pytest

from cas_manifest import Registry, Tags, verify
from support.s3_server import ACCESS_KEY, SECRET_KEY
from tests.support.artifacts import Item, blob, id_of, ids_in, item


def test_a_registry_pickles_with_its_store_and_without_credentials(fs):
    Tags(fs)["x"] = item(fs, "before")
    pickled = pickle.dumps(Registry[Item](fs, [Item]))
    assert ACCESS_KEY.encode() not in pickled
    assert SECRET_KEY.encode() not in pickled
    registry = pickle.loads(pickled)
    assert (type(registry.fs), registry.load("x").name) == (type(fs), "before")
    assert item(registry.fs, "after") in ids_in(fs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_and_their_parent_use_one_store_at_once(fs):
    def work(name):
        for number in range(10):
            root = item(fs, name, blob(fs, f"{name} {number}".encode()))
            assert Registry(fs, [Item]).load(root).name == name

    work("warm")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=work, args=(name,), daemon=True) for name in "ab"]
    for child in children:
        child.start()
    work("parent")
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]
    assert id_of(b"b 9") in ids_in(fs)
    assert (verify(fs).ok, len(ids_in(fs))) == (True, 80)
