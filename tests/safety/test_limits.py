"""Past a limit there is a clear refusal, in bounded memory, and gc deletes nothing."""

import tracemalloc
from contextlib import contextmanager
from typing import Any

import pytest

from cas_manifest import BlobRef, Registerable, Registry, Tags, collect_garbage, manifest, walk
from cas_manifest.errors import CasError, LimitError, UnsafeCollectionError
from cas_manifest.manifest import MAX_MANIFEST_BYTES, MAX_NESTING
from cas_manifest.stores.tag_names import MAX_TAG_CHARACTERS
from tests.support.artifacts import NO_GRACE, blob, ids_in, item


class Anything(Registerable):
    value: Any


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def manifest_with(leaf, rest):
    return b'{"class": "Anything", "value": {"value": [{"hash_str": "%s"}, %s]}}' % (
        leaf.encode(),
        rest,
    )


def assert_refused_by_all(store, root, words):
    Tags(store)["model"] = root
    before = ids_in(store)
    with in_little_memory():
        with pytest.raises(UnsafeCollectionError, match=f"deleted nothing.*{root}.*{words}"):
            collect_garbage(store, grace=NO_GRACE, allow_missing=True)
        with pytest.raises(LimitError, match=words):
            Registry(store, [Anything]).load(root)
        with pytest.raises(LimitError, match=words):
            walk(store, root)
    assert ids_in(store) == before


def test_a_manifest_of_a_terabyte_is_refused_from_its_head(local):
    root = blob(local, manifest_with(blob(local, b"leaf"), b'"padding')[:-3] + b" " * 70_000)
    with open(local.get(root).abspath, "r+b") as file:
        file.truncate(2**40)  # sparse
    try:
        assert_refused_by_all(local, root, f"the limit is {MAX_MANIFEST_BYTES:,}")
    finally:
        local.delete(root)


def test_an_oversized_manifest_is_neither_written_nor_taken_for_a_blob(store, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_MANIFEST_BYTES", 100_000)
    with pytest.raises(LimitError, match="Keep bulk data in a blob"):
        Anything(value="x" * 100_000).self_dump(store)
    assert not ids_in(store)
    data = manifest_with(blob(store, b"leaf"), b'"%s"' % (b"x" * 100_000))
    assert_refused_by_all(store, root := blob(store, data), "the limit is 100,000")
    Tags(store)["model"] = item(store, "as a file it is fine", BlobRef(root, len(data)))
    assert root not in collect_garbage(store, grace=NO_GRACE).garbage


@pytest.mark.parametrize("depth", [MAX_NESTING, 500_000])
def test_a_stored_manifest_that_is_nested_too_deep(store, depth):
    root = blob(store, manifest_with(blob(store, b"leaf"), b"[" * depth + b"]" * depth))
    assert_refused_by_all(store, root, f"more than {MAX_NESTING} levels")


def test_nesting_up_to_the_limit_comes_back_and_more_is_not_written(local):
    loop = []
    loop.append(loop)
    for value in (nested(MAX_NESTING), nested(5000), loop):
        with in_little_memory(), pytest.raises(LimitError, match="nested"):
            Anything(value=value).self_dump(local)
    assert not ids_in(local)
    address = Anything(value=nested(MAX_NESTING - 1)).self_dump(local)
    assert Registry(local, [Anything]).load(address).value == nested(MAX_NESTING - 1)


def test_a_tag_name_past_the_limit_is_refused_in_few_words(local):
    leaf, tags = blob(local, b"leaf"), Tags(local)
    tags["x" * MAX_TAG_CHARACTERS] = leaf
    name = "x" * 1_000_000
    with pytest.raises(LimitError, match=f"the limit is {MAX_TAG_CHARACTERS}"):
        tags[name] = leaf
    for action in (tags.pop, tags.history, lambda name: walk(local, name), tags.__getitem__):
        with in_little_memory(), pytest.raises(CasError) as raised:
            action(name)
        assert len(str(raised.value)) < 1000
