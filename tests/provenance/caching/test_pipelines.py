"""Random edits to a small pipeline."""

import contextlib
import io
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_manifest import BUILTINS, Json, SerializableRegistry, Tags, open_store

HELPER = """
{comment}
WEIGHT = {weight}
def shift(x, by={default}):
    return x + by + {body}
def unused():
    return {unused}
class Model:
    def predict(self, x):
        return x * WEIGHT + {method}
def adder(amount):
    return lambda x: shift(x) + amount
bump = adder({closure})
"""
PIPELINE = """
import os, cas_manifest as cas, edited_helper as helper
{comment}
step = cas.step(store, cache=cache, source=False)
@step
def clean(raw):
    print("clean")
    return helper.shift(raw) % 2
@step
def weigh(raw):
    print("weigh")
    with open("SIDE.TXT".lower()) as file:
        return raw + int(file.read()) + helper.WEIGHT
@cas.step(store, cache=cache, source=False, env=["EDITED"] * cache)
def train(a, b, rate={argument}):
    print("train")
    return [helper.Model().predict(a), helper.bump(b), rate, os.environ["EDITED"], {own}]
raw = cas.Tags(store)["raw"]
results = [a := clean(raw), b := weigh(raw), train(a, b)]
"""
REACHES = {
    "clean": ["default", "body", "raw"],
    "weigh": ["weight", "file", "raw"],
    "train": ["default", "body", "weight", "method", "closure", "argument", "variable", "own"],
}
KNOBS = sorted({"comment", "unused"}.union(*REACHES.values()))


def run(store, state, cache):
    texts = state | {"comment": "# A comment\n" * state["comment"]}
    Path("edited_helper.py").write_text(HELPER.format(**texts))
    Path("pipeline.py").write_text(PIPELINE.format(**texts))
    Path("side.txt").write_text(str(state["file"]))
    Tags(store)["raw"] = Json.dump(state["raw"], store)
    with (
        mock.patch.dict(os.environ, EDITED=str(state["variable"])),
        mock.patch.object(sys, "path", [os.getcwd(), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        names = runpy.run_path("pipeline.py", {"store": store, "cache": cache}, "__main__")
        del sys.modules["edited_helper"]
    values = []
    for ref in names["results"]:
        with SerializableRegistry(store, BUILTINS).open(ref) as value:
            values.append(value)
    return values, printed.getvalue().split()


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(st.sampled_from(KNOBS), st.integers(0, 2)), min_size=4, max_size=9))
def test_a_cached_pipeline_equals_an_uncached_one_and_runs_no_more_than_it_must(tmp_path, edits):
    with contextlib.chdir(tempfile.mkdtemp(dir=tmp_path)):
        cached, plain = (open_store(name, create=True) for name in ("cached", "plain"))
        state, before = dict.fromkeys(KNOBS, 0), {}
        for knob, number in [("comment", 0), *edits]:
            state[knob] = number
            values, ran = run(cached, state, True)
            assert values == run(plain, state, False)[0]
            now = {name: [state[each] for each in knobs] for name, knobs in REACHES.items()}
            now["train"] += values[:2]
            assert set(ran) <= {name for name in now if now[name] != before.get(name)}
            before = now
