import os
import sys
from fractions import Fraction
from importlib.metadata import version

import pytest
from dateutil.relativedelta import relativedelta

from cas_manifest import BUILTINS, Pickled, Registry, SerializableRegistry, copy_closure, verify
from cas_manifest.errors import ManifestError, UnstorableError
from cas_manifest.serializers import get_path
from tests.support.command import casm
from tests.support.values import round_trip


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("value", "facts"),
    [
        (Fraction(1, 3), ("fractions.Fraction", "python", "{}.{}".format(*sys.version_info))),
        (
            relativedelta(months=1),
            ("dateutil.relativedelta.relativedelta", "python-dateutil", version("python-dateutil")),
        ),
    ],
)
def test_it_records_the_type_and_its_library(value, facts, local):
    manifest = Registry(local, [Pickled]).load(Pickled.dump(value, local))
    assert (manifest.type, manifest.library, manifest.version) == facts
    assert round_trip(Pickled, value, local) == value


def test_nothing_unpickles_but_a_registry_that_lists_it(local, make_store, tmp_path):
    sign = tmp_path / "sign"
    address = Pickled.dump(MakesAFolder(sign), local)
    with (
        pytest.raises(ValueError, match="Not a recognized class: cas.Pickled"),
        SerializableRegistry(local, BUILTINS).open(address),
    ):
        pass
    assert verify(local, address).ok
    copy_closure(local, make_store(), address)
    casm("show", address.id, store=local)
    assert b"mkdir" in get_path(local, address, tmp_path / "model.pkl").read_bytes()
    assert not sign.exists()
    with SerializableRegistry(local, [Pickled]).open(address):
        assert sign.exists()


def test_sorting_sets_keeps_what_is_shared_and_copes_with_depth(local):
    words = {"a", "b", ("c", 1)}
    back = round_trip(Pickled, [words, words, {Fraction(1, 2)}], local)
    assert back == [words, words, {Fraction(1, 2)}] and back[0] is back[1]
    deep = [words]
    for _ in range(sys.getrecursionlimit() // 3):
        deep = [deep]
    assert round_trip(Pickled, deep, local) == deep


def test_what_does_not_pickle_is_refused(local):
    with pytest.raises(UnstorableError, match="builtins.dict cannot be pickled.*lambda"):
        Pickled.dump({"transform": lambda x: x}, local)
    assert local.count() == 0


def test_a_failed_load_names_the_library(local, monkeypatch):
    manifest = Pickled.pack(relativedelta(days=1), local)
    monkeypatch.delattr("dateutil.relativedelta.relativedelta")
    with pytest.raises(ManifestError, match=f"python-dateutil {manifest.version}"):
        manifest.unpack(local)
