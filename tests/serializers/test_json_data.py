import collections
import datetime as dt
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_manifest import Json, Ref, walk
from cas_manifest.errors import UnstorableError
from tests.support.values import round_trip

DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(value=DATA)
def test_generated_data_comes_back_with_its_types_and_order(make_store, value):
    assert repr(round_trip(Json, value, make_store())) == repr(value)


def test_metrics_come_back_as_plain_numbers(local):
    metrics = {"loss": float("nan"), "best": -np.inf, np.str_("auc"): np.float32(0.5)}
    back = round_trip(Json, metrics | {"n": np.int64(3), "ok": np.True_}, local)
    assert repr(back) == "{'loss': nan, 'best': -inf, 'auc': 0.5, 'n': 3, 'ok': True}"


def test_data_that_looks_like_a_manifest_stays_data(local):
    value = {"class": "Item", "value": {"part": {"hash_str": "a" * 64}}}
    assert len(walk(local, Json.dump(value, local))) == 2
    assert round_trip(Json, value, local) == value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"layers": [1, (2, 3)]}, r"value.layers\[1\] is a tuple.*list\(\)"),
        ({"by class": {0: 0.5}}, r'value\["by class"\] has the key 0.*str\(key\)'),
        (collections.Counter("a"), r"is a Counter.*dict\(\)"),
        ({"day": dt.date(2024, 1, 1)}, "value.day is a date"),
        ([np.ones(2)], "is a ndarray"),
        ([np.longdouble(1)], "is a longdouble"),
        ([Ref("a" * 64)], "is a Ref"),
        (["\ud83d\ude00"], "surrogates"),
        (json.loads("[" * 300 + "]" * 300), "nested"),
        ([10**5000], "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_is_refused(value, words, local):
    with pytest.raises(UnstorableError, match=words):
        Json.dump(value, local)
