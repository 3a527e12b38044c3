"""The compact collections of ids behave as Python's own do."""

import gc
import hashlib
import operator
import pickle
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_manifest.support import ids
from cas_manifest.support.ids import IdList, IdMap, IdSet, IdTable, frozen, in_id_order
from cas_manifest.support.parallel import map_parallel


def digests(count):
    return (hashlib.sha256(b"%d" % number).hexdigest() for number in range(count))


HEX = [*digests(20), "ab", "abcd", "ab00", "00", ""]
keys = st.sampled_from([*HEX, "AB", "ab cd", "abc", "x.pack", "\udc80"])
limits = st.sampled_from([0, 3, 1000])
values = st.sampled_from([0, 1, 2**64 - 1, 2**64, -1, "text"])


@pytest.mark.parametrize("kind", [IdMap, IdTable])
@given(limits, st.lists(st.tuples(st.sampled_from(["set", "set", "pop", "copy"]), keys, values)))
def test_a_map_and_a_set_follow_a_dict(kind, limit, steps):
    with patch.object(ids, "MOST_PLAIN", limit):
        model, mapping, members, copies = {}, kind(), IdSet(), []
        for action, key, value in steps:
            assert (key in mapping) == (key in members) == (key in model)
            assert mapping.get(key) == model.get(key)
            if action == "set":
                model[key] = mapping[key] = value
                members.add(key)
            elif action == "pop":
                assert mapping.pop(key, None) == model.pop(key, None)
                members.discard(key)
            else:
                copies.append((model.copy(), mapping.copy(), members.copy()))
        copies += [(model, mapping, members), pickle.loads(pickle.dumps((model, mapping, members)))]
        for model, mapping, members in copies:
            assert sorted(mapping) == sorted(members) == sorted(model)
            assert len(mapping) == len(members) == len(model)
            assert dict(mapping) == model
            assert None not in mapping


@given(limits, st.lists(keys), st.lists(keys))
def test_operators_give_what_those_of_a_frozenset_give(limit, left, right):
    kinds = (IdSet, frozen, lambda some: IdMap((key, 1) for key in some).keys())
    operators = ["and_", "or_", "sub", "xor", "eq", "le", "lt", "ge"]
    methods = "union difference intersection symmetric_difference issubset issuperset isdisjoint"
    one, other = frozenset(left), frozenset(right)
    with patch.object(ids, "MOST_PLAIN", limit):
        for kind in kinds:
            for apply in map(vars(operator).get, operators):
                for pair in ((kind(left), other), (one, kind(right)), (kind(left), kind(right))):
                    assert apply(*pair) == apply(one, other)
            for name in methods.split():
                assert getattr(kind(left), name)(right) == getattr(one, name)(right)
        (rest := IdSet(left)).difference_update(other)
        assert rest == one - other
        assert hash(frozen(left)) == hash(one)
        assert pickle.loads(pickle.dumps(frozen(left))) == one


@pytest.mark.parametrize("apply", [operator.ior, operator.iand, operator.isub, operator.ixor])
def test_the_large_set_of_a_report_gives_results_of_the_kinds_that_a_frozenset_gives(apply):
    many = frozenset(digests(20))
    some = [*sorted(many)[:9], "other"]
    for kind in (set, frozenset):
        result = apply(kind(some), frozen(many))
        assert (type(result), result) == (kind, apply(kind(some), many))
    assert hash(apply(frozen(many), set(some))) == hash(apply(many, set(some)))
    assert hash(frozen(many).intersection(some, some[2:])) == hash(frozenset(some[2:9]))


@given(st.lists(st.sampled_from(HEX)), keys)
def test_a_list_keeps_its_order_and_its_repeats(some, key):
    assert list(IdList(some)) == some
    assert (key in IdList(some)) == (key in some)


@given(limits, st.lists(st.sampled_from(HEX)))
def test_ids_are_sorted_as_text(limit, some):
    with patch.object(ids, "MOST_PLAIN", limit):
        assert list(in_id_order(some)) == sorted(some)


def test_a_list_refuses_what_it_could_not_give_back():
    with pytest.raises(ValueError, match="not an id"):
        IdList(["AB"])


def test_threads_that_number_the_same_ids_agree():
    wanted = list(digests(5000))
    assert [list(found) for found in map_parallel(IdList, [wanted] * 4, 4)] == [wanted] * 4


def test_five_sets_take_less_room_than_one_of_python_and_give_it_back(monkeypatch):
    monkeypatch.setattr(ids, "MOST_PLAIN", 0)
    monkeypatch.setattr(ids._Numbering, "_shared", None)
    tracemalloc.start()
    try:
        sets = [IdSet(digests(3000)) for _ in range(5)]
        assert tracemalloc.get_traced_memory()[0] < 3000 * 80
        del sets
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 3000 * 8
    finally:
        tracemalloc.stop()
