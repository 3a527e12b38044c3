import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import cas_manifest

ROOT = Path(__file__).parent.parent

TYPED_PROGRAM = """
from typing import assert_type

import pandas as pd

from cas_manifest import Frame, Ref, Registerable, Registry, Serializable, SerializableRegistry
from cas_manifest import Tags, open_store

class Model(Registerable):
    data: Ref

store = open_store("store")
registry = SerializableRegistry[pd.DataFrame](store, [Frame])
with registry.open("data") as frame:
    assert_type(frame, pd.DataFrame)
assert_type(registry.load("data"), Serializable[pd.DataFrame])
assert_type(Registry(store, [Model]).load("model"), Model)
assert_type(Frame.dump(frame, store).id, str)
assert_type(Tags(store)["data"], Ref)
Frame.dump("no frame", store)
"""


def test_the_oldest_constraints_are_the_lower_bounds():
    bounds = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = (ROOT / "constraints-oldest.txt").read_text().splitlines()[1:]
    assert pins == [bound.partition(",")[0].replace(">=", "==") for bound in bounds]


def test_every_public_name_imports_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in cas_manifest.__all__:
        assert getattr(cas_manifest, name)
        assert f"`{name}" in reference


@pytest.mark.slow
def test_a_type_checker_knows_what_a_registry_opens(tmp_path):
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    [error] = output.splitlines()
    assert 'Argument 1 to "dump" of "Serializable" has incompatible type "str"' in error
