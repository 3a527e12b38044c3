"""docs/format.md is true, and is enough to write a reader from."""

import os
import random
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cas_manifest as cas
from cas_manifest.serializers import put_path
from tests.support.artifacts import NO_GRACE

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs" / "format.md").read_text()
TAGS = ["Data/é 1.0", "long/" * 60]


def read_by_the_page(store, tag, destination):
    command = [sys.executable, "-I", TESTS / "support/format_reader.py", store, tag, destination]
    return subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_the_page_is_enough_to_read_a_packed_manifest(tmp_path):
    assert read_by_the_page(TESTS / "fixtures/format-3-packed/store", "data", tmp_path / "d") == ""
    assert (tmp_path / "d" / "new").read_bytes() == b"second"


def tree_of(folder):
    def facts(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), os.access(path, os.X_OK))

    return {path.relative_to(folder): facts(path) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (top := tmp_path / "data").mkdir()
    (top / "sub" / "empty").mkdir(parents=True)
    (top / "sub" / "noise").write_bytes(random.Random(0).randbytes(600_000))
    (top / "weights").write_bytes(np.random.default_rng(0).normal(size=150_001).astype("f4"))
    (top / "nothing").touch()
    (top / os.fsdecode(b"caf\xc3\xa9 \xff")).write_text("text " * 1000)
    (top / "run").touch(0o755)
    (top / "link").symlink_to("sub/noise")
    return top


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", [(1, 2, "sha256"), (2, 3, "sha1")])
def test_a_reader_written_from_the_page_gets_a_folder_back(tmp_path, folder, packed, layout):
    store = cas.LocalStore(tmp_path / "store", *layout)
    store.mark(packed=packed)
    (dropped := folder / "dropped").write_bytes(random.Random(1).randbytes(2_000_000))
    put_path(store, folder)
    dropped.unlink()
    cas.Tags(store)[TAGS[0]] = put_path(store, folder / "weights")
    cas.Tags(store)["file"] = TAGS[0]
    cas.Tags(store)[TAGS[0]] = put_path(store, folder)
    with cas.record_run(store, "make", source=False) as run:
        run.save("folder", folder, tag=TAGS[1])
    for number, tag in enumerate(TAGS):
        assert read_by_the_page(store.root, tag, tmp_path / str(number)) == ""
        assert tree_of(tmp_path / str(number)) == tree_of(folder)
        cas.collect_garbage(store, grace=NO_GRACE)  # It moves the chunks, for the second read.
    assert read_by_the_page(store.root, "file", tmp_path / "file") == ""
    assert (tmp_path / "file").read_bytes() == (folder / "weights").read_bytes()


def test_that_reader_reads_every_codec_and_notices_a_damaged_bucket(tmp_path):
    fixture = TESTS / "fixtures" / "format-2"
    files = runpy.run_path(str(fixture / "values.py"))["FILES"]
    store = shutil.copytree(fixture / "store", tmp_path / "store")
    assert read_by_the_page(store, "folder", tmp_path / "out") == ""
    found = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert found == {name: data for name, data in files.items() if name != "dropped"}
    [recipe] = store.glob(".cas/recipes/*/*")
    damaged = recipe.read_bytes()[:-1] + b"\xff"
    recipe.unlink()
    recipe.write_bytes(damaged)
    assert read_by_the_page(store, "folder", tmp_path / "again") == "bad bucket\n"


def test_the_manifests_on_the_page_are_those_that_are_stored(local, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.txt").write_text("hi\n")
    (tmp_path / "link").symlink_to("a.txt")
    stored = [put_path(local, tmp_path / name) for name in ("a.txt", "", "sub")]
    shown = re.findall(r"```json\n(.*?)\n```", PAGE, re.DOTALL)
    assert [re.sub(r"\n +", " ", text) for text in shown] == [
        Path(address.abspath).read_text() for address in stored
    ]


def test_the_tag_on_the_page_has_the_key_that_it_shows(local):
    [(name, key)] = re.findall(r"the tag `(.+?)` is in\s+`(.+?)`", PAGE)
    cas.Tags(local)[name] = cas.Json.dump(1, local)
    assert key in {str(path.relative_to(local.root)) for path in Path(local.root).rglob("*")}
