import json
from typing import Any

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from cas_manifest import BlobRef, Ref, Registerable, Tags, walk
from cas_manifest.errors import IntegrityError, MissingObjectError
from tests.support.artifacts import blob, closure_of, dags, id_of, item, overwrite, store_dag


class Box(BaseModel):
    inside: Any


class Nest(Registerable):
    value: Box | list[Any] | Any


def nested(children):
    """Containers of values that each come with the set of ids put into them."""

    def wrap(build):
        return lambda pairs: (
            build([value for value, _ in pairs]),
            set().union(*(ids for _, ids in pairs)),
        )

    builders = [list, tuple, lambda v: dict(enumerate(v)), lambda v: Box(inside=v)]
    return st.one_of(st.lists(children, max_size=4).map(wrap(build)) for build in builders)


DIGESTS = st.binary(max_size=2).map(id_of)
DECOYS = st.none() | st.floats() | st.text() | DIGESTS | DIGESTS.map(lambda each: {"sha": each})
LEAVES = DIGESTS.map(lambda each: (Ref(each), {each})) | DECOYS.map(lambda each: (each, set()))


@given(st.recursive(LEAVES, nested))
def test_the_walker_finds_exactly_the_refs_that_were_put_in(make_store, generated):
    store, (value, ids) = make_store(), generated
    root = Nest(value=value).self_dump(store, allow_missing=True).id
    assert set(walk(store, root).successors(root)) == ids


@given(dags(), st.data())
def test_the_graph_is_the_closure_of_the_roots(make_store, dag, data):
    store = make_store()
    truth = store_dag(store, dag)
    roots = data.draw(st.lists(st.sampled_from(list(truth)), min_size=1))
    graph = walk(store, *roots)
    assert set(graph) == closure_of(truth, roots)
    assert set(graph.edges) == set(truth.subgraph(graph).edges)
    assert nx.is_directed_acyclic_graph(graph)


def test_nodes_say_what_they_are(fs):
    leaf, lost = blob(fs, b"leaf", "txt"), blob(fs, b"lost")
    Tags(fs)["top"] = root = item(fs, "root", leaf, BlobRef(lost, 4), leaf)
    fs.delete(lost)
    graph = walk(fs, "top")
    facts = {each: (n["kind"], n["type"], n["tags"]) for each, n in graph.nodes(data=True)}
    assert facts == {
        root: ("manifest", "Item", ["top"]),
        leaf: ("blob", None, []),
        lost: ("missing", None, []),
    }
    assert graph.nodes[leaf]["size"] == 4
    assert graph.edges[root, leaf]["fields"] == ["parts[0]", "parts[2]"]
    with pytest.raises(MissingObjectError, match=lost):
        walk(fs, lost)


def test_being_opaque_belongs_to_the_edge(local):
    leaf = blob(local, b"leaf")
    inner = item(local, "inner", leaf)
    as_file = item(local, "as file", BlobRef(inner, local.locate(inner).size))
    assert walk(local, as_file).nodes[inner]["kind"] == "blob"
    assert leaf in walk(local, as_file, item(local, "far", item(local, "near", inner)))
    assert leaf in walk(local, as_file, inner)


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize("order", [list, reversed])
def test_a_large_manifest_is_known_in_any_spacing_or_key_order(store, indent, order):
    leaf = blob(store, b"leaf")
    fields = [("class", "Big"), ("value", {"pad": "x" * 100_000, "ref": {"hash_str": leaf}})]
    root = blob(store, b"\n" + json.dumps(dict(order(fields)), indent=indent).encode())
    assert set(walk(store, root)) == {root, leaf}


@pytest.mark.parametrize(
    "data",
    [bytes(100_000), b'{"class": "cat", "value": {}}\n' * 9000, b'{"a": 1}' + b" " * 99_999],
    ids=len,
)
def test_large_blobs_that_come_close_stay_blobs(local, data):
    root = blob(local, data)
    assert walk(local, root).nodes[root]["kind"] == "blob"


@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize("damage", [lambda size: bytes(size), lambda size: b""])
def test_a_damaged_manifest_does_not_pass_for_a_blob(store, padding, damage):
    inner = item(store, "x" * padding, blob(store, b"leaf"))
    Tags(store)["top"] = item(store, "outer", inner)
    overwrite(store, inner, damage(store.locate(inner).size))
    with pytest.raises(IntegrityError, match=f"{inner}.*tag 'top' -> Item"):
        walk(store, "top")
