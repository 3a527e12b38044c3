import argparse
import dataclasses
import enum
import functools
import sys
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
from omegaconf import OmegaConf
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from cas_manifest import Frame, Json, Ref, Tags, record_run, walk
from cas_manifest.errors import MissingObjectError, UnstorableError
from tests.support.histories import stored_run


def like_torch(name, text):
    """PyTorch is too large to install for these tests. Its classes are known by name alone."""
    return type(name, (), {"__module__": "torch", "__str__": lambda self: text})()


def stored(store, params):
    with record_run(store, "train", params, source=False) as run:
        pass
    return stored_run(store, run.ref)["params"]


@dataclasses.dataclass
class Arguments:
    dtype: type = np.float32
    sizes: tuple = (1, 2)


class Settings(pydantic.BaseModel):
    dtype: type = np.float32
    sizes: tuple = (1, 2)


class Plain:
    dtype = np.float32

    def __init__(self):
        self.sizes, self._private = (1, 2), object()


@pytest.mark.parametrize(
    "config",
    [
        Arguments(),
        Settings(),
        Plain(),
        argparse.Namespace(**vars(Arguments())),
        SimpleNamespace(**vars(Arguments())),
        OmegaConf.create({"dtype": "numpy.float32", "sizes": [1, 2]}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_config_is_the_parameters_or_one_of_them(local, config):
    expected = {"dtype": "numpy.float32", "sizes": [1, 2]}
    assert stored(local, config) == expected
    assert expected.items() <= stored(local, {"config": config})["config"].items()


def test_omegaconf_is_resolved_as_far_as_it_can_be(local):
    config = OmegaConf.create({"a": [{"b": "${n}"}], "n": 2, "later": "???", "dir": "${hydra:x}"})
    assert stored(local, config) == {"a": [{"b": 2}], "n": 2, "later": "???", "dir": "${hydra:x}"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (dataclasses.asdict, "dataclasses.asdict"),
        (int, "int"),
        (len, "len"),
        (np, "numpy"),
        (np.dtype("float16"), "float16"),
        (pd.Int8Dtype(), "Int8"),
        (like_torch("device", "cuda:0"), "cuda:0"),
        (like_torch("dtype", "torch.bfloat16"), "torch.bfloat16"),
        (functools.partial(max, 1), {"function": "max", "args": [1], "keywords": {}}),
        (slice(1, 2), {"class": "slice", "start": 1, "stop": 2, "step": None}),
        (enum.Enum("Device", {"CPU": "cpu"}).CPU, "cpu"),
        (np.timedelta64(1, "D"), "1 days"),
        (np.random.RandomState(0), "<numpy.random.mtrand.RandomState>"),
        ({(1, 2): 3}, {"(1, 2)": 3}),
        ({int, str}, ["int", "str"]),
    ],
)
def test_what_json_has_no_form_for_is_stored_by_name(local, value, expected):
    assert stored(local, {"x": value})["x"] == expected


def test_an_estimator_is_stored_with_its_settings_and_an_open_file_by_name(local):
    with open(sys.executable, "rb") as file:
        found = stored(local, {"model": make_pipeline(Ridge(alpha=3)), "file": file})
    assert found["model"]["steps"][0][1]["alpha"] == 3 and found["file"] == sys.executable


def test_an_object_is_told_by_its_attributes_and_not_by_a_repr_that_hides_them(local):
    class Loss:
        def __init__(self):
            self.smoothing, self._scale, self.table, self.itself = 0.1, 2, np.zeros(5000), self

        def __repr__(self):
            return "Loss()"

    found = stored(local, {"loss": Loss()})["loss"]
    assert (found["smoothing"], found["_scale"], found["table"]) == (0.1, 2, "<numpy.ndarray>")


def test_omegaconf_does_not_fill_in_a_secret_variable(local, monkeypatch):
    monkeypatch.setenv("DB_PASS", "hush")
    monkeypatch.setenv("RATE", "3")
    config = OmegaConf.create({"login": "${oc.env:DB_PASS}", "rate": "${oc.env:RATE}"})
    assert stored(local, config) == {"login": "${oc.env:DB_PASS}", "rate": "3"}


def test_a_ref_inside_a_config_is_an_edge(local):
    class Holder:
        def __repr__(self):
            return f"Holder({self.base})"

    holder = Holder()
    holder.base = Ref(Json.dump(1, local))
    with record_run(local, "train", {"x": holder}) as run:
        pass
    assert holder.base.hash_str in walk(local, run.ref)


def test_each_refusal_names_a_call_that_works(local):
    table, tensor = pl.DataFrame({"x": [1]}), like_torch("Tensor", "")
    Tags(local)["a-tag"] = Json.dump(1, local)
    with record_run(local, "train") as run:
        for call, advice in [
            (lambda: Frame.dump(table, local), r"its to_pandas\(\)"),
            (lambda: run.save("x", table.lazy()), r"its collect\(\)"),
            (lambda: run.save("x", table["x"]), r"its to_frame\(\)"),
            (lambda: run.save("x", OrderedDict(weight=tensor)), r"torch.save"),
            (lambda: run.save("x", {"epoch": 1, "model": OrderedDict(w=tensor)}), r"torch.save"),
            (lambda: stored(local, {"x": np.zeros(1001)}), "over 1,000 items.*Array.dump"),
            (lambda: local.open("a-tag"), "SerializableRegistry"),
        ]:
            with pytest.raises((UnstorableError, MissingObjectError), match=advice):
                call()
        run.save("x", table["x"].to_frame())
