"""An S3 store's local folder: it can be trimmed, deleted or damaged, and no answer changes."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cas_manifest import (
    Array,
    Directory,
    File,
    Frame,
    Json,
    LocalStore,
    Pickled,
    Registry,
    Tags,
    open_store,
)
from cas_manifest.errors import FormatError, IntegrityError, InvalidInputError
from cas_manifest.format.hashing import Hashed
from tests.support.artifacts import blob, flip_a_byte, ids_in, item
from tests.support.command import casm, casm_json
from tests.support.faults import DAY, wait_for


def content(store, object_id):
    return Path(store.get(object_id).abspath).read_bytes()


def test_trimming_takes_the_least_recently_used_and_loses_nothing(s3):
    used, *unused = (blob(s3, bytes([number]) * 1000) for number in range(3))
    last_write = s3.object_cache.folder.now()
    wait_for(lambda: s3.object_cache.folder.now() > last_write)
    s3.get(used)
    assert f"{s3.root} holds 3 files (2.9 KiB)" in casm("cache", store=s3).stdout
    assert casm_json("cache", "--trim", "1.5kB", store=s3) == {
        "path": s3.root,
        "files": 1,
        "bytes": 1000,
        "evicted": {"files": 2, "bytes": 2000},
    }
    assert set(s3.object_cache.objects.listing()) == {used}
    assert "holds 0 files" in casm("cache", "--trim", "0", store=s3).stdout
    assert (ids_in(s3), content(s3, unused[0])) == ({used, *unused}, b"\1" * 1000)


def test_trimming_clears_only_old_temporary_files(s3, monkeypatch):
    staged = s3.object_cache.folder.stage([b"half a download"])
    assert (s3.object_cache.trim(0).files, os.path.exists(staged)) == (0, True)
    tomorrow = time.time() + 1.1 * DAY
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert (s3.object_cache.trim(0).files, os.path.exists(staged)) == (1, False)


@pytest.mark.parametrize("damage", [b"", b"evil", None])
def test_a_damaged_or_deleted_cache_changes_no_answer(s3, damage):
    leaf = blob(s3, b"leaf", "txt")
    path = Path(s3.get(leaf).abspath)
    shutil.rmtree(s3.root) if damage is None else path.write_bytes(damage)
    assert (content(s3, leaf), s3.object_cache.is_marked) == (b"leaf", True)


def test_a_damaged_cached_file_is_never_uploaded(s3, tmp_path):
    data = os.urandom(3 * 2**20)
    path = Path(s3.get(leaf := blob(s3, data)).abspath)
    open_store(s3.location, cache=tmp_path / "other").delete(leaf)
    path.write_bytes(bytes(len(data)))
    assert s3.backend.read(s3.objects.key(s3.locate(blob(s3, data)))).data == data


def test_the_cache_holds_no_tags_or_pins_and_is_refused_as_a_store(s3):
    Tags(s3)["model"] = item(s3, "root")
    assert [entry.key for entry in s3.object_cache.folder.list(".cas/")] == [".cas/cache"]
    for opening in (LocalStore, open_store):
        with pytest.raises(FormatError, match="is the cache of a bucket"):
            opening(s3.root)


def test_nothing_is_evicted_from_a_folder_that_was_there_before(s3, local):
    only_copy, both = blob(local, b"only copy"), blob(local, b"both")
    store = open_store(s3.location, cache=local.root)
    store.delete(blob(store, b"both"))
    with pytest.raises(InvalidInputError, match="only copy"):
        store.object_cache.trim(0)
    assert ids_in(open_store(local.root)) == {only_copy, both}


def test_the_command_refuses_a_folder_and_a_size_that_is_none(local):
    assert "only a bucket" in casm("cache", store=local, code=1).stderr
    assert "is no size" in casm("cache", "--trim", "-1", store=local, code=2).stderr


@pytest.fixture
def passes(monkeypatch):
    """One item for each time that an object is hashed as it streams."""
    passes, iterate = [], Hashed.__iter__
    monkeypatch.setattr(Hashed, "__iter__", lambda self: passes.append(1) or iterate(self))
    return passes


@pytest.mark.parametrize("kind", [Array, Frame, Json, Pickled, File, Directory])
def test_a_built_in_is_hashed_once_cached_or_not(s3, kind, tmp_path, passes):
    (tmp_path / "file").write_text("text")
    values = {Array: np.eye(2), Frame: pd.DataFrame({"x": [1]}), File: tmp_path / "file"}
    value = tmp_path if kind is Directory else values.get(kind, [1])
    manifest = Registry(s3, [kind]).load(kind.dump(value, s3))
    for _ in ("cached", "downloaded"):
        passes.clear()
        kind.close(manifest.unpack(s3))
        assert len(passes) == 1
        s3.object_cache.trim(0)


def test_only_a_cached_array_goes_unhashed_and_only_when_asked(s3, passes):
    manifest = Registry(s3, [Array]).load(Array.dump(np.zeros(4, "uint8"), s3))
    path = Path(s3.get(manifest.data).abspath)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    passes.clear()
    assert (manifest.unpack(s3, mmap=True, verify=False)[3], passes) == (1, [])
    assert manifest.unpack(s3)[3] == 0
    s3.object_cache.trim(0)
    flip_a_byte(s3, manifest.data.hash_str)
    with pytest.raises(IntegrityError):
        manifest.unpack(s3, verify=False)
