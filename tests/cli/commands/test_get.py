import io
import json
import os

import numpy as np
import pandas as pd
import pytest

from cas_manifest import Array, Directory, File, Frame, Json, Ref, open_store, verify
from cas_manifest.files import destination
from cas_manifest.serializers import get_path
from tests.support.artifacts import blob, flip_a_byte, id_of, item
from tests.support.command import casm, casm_json
from tests.support.histories import ran
from tests.support.values import make_tree, read_tree

TREE = {"a.csv": b"new", "inner": {"run": (b"#!",)}, "link": "a.csv"}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder, with a file and a folder of the user's."""
    monkeypatch.chdir(make_tree(tmp_path / "work", {"file": b"mine", "folder": {"mine": b"1"}}))
    return tmp_path / "work"


@pytest.fixture
def ids(local, tmp_path):
    tree = make_tree(tmp_path / "tree", TREE)
    return {"folder": Directory.dump(tree, local).id, "file": File.dump(tree / "a.csv", local).id}


def test_a_folder_goes_in_and_comes_out(store, work):
    root = casm_json("put", make_tree(work / "in", TREE), "--tag", "data", store=store)["id"]
    assert casm_json("get", "data", "new/out", store=store) == {"id": root, "path": "new/out"}
    assert read_tree("new") == {"out": TREE}
    assert os.stat("new/out").st_mode == os.stat("in").st_mode


def test_a_file_goes_into_a_folder_under_its_own_name(local, ids, work):
    for place in ("renamed", "folder", "fresh/", "."):
        casm("get", ids["file"], place, store=local)
    assert read_tree(work) == {
        "file": b"mine",
        "renamed": b"new",
        "a.csv": b"new",
        "folder": {"mine": b"1", "a.csv": b"new"},
        "fresh": {"a.csv": b"new"},
    }


def test_other_artifacts_are_written_as_their_bytes(store, work):
    frame = pd.DataFrame({"x": [1, 2]})
    casm("get", Frame.dump(frame, store).id, "x.parquet", store=store)
    assert pd.read_parquet("x.parquet").equals(frame)
    casm("get", Array.dump(np.eye(2), store).id, "x.npy", store=store)
    assert (np.load("x.npy") == np.eye(2)).all()
    casm("get", blob(store, b"bare", "txt"), "bare", store=store)
    casm("get", blob(store, b""), "empty", store=store)
    assert [(work / name).read_bytes() for name in ("bare", "empty")] == [b"bare", b""]
    value = {"value": {"hash_str": Json.dump({"auc": 0.9}, store).id}, "name": "metrics"}
    output = store.put(io.BytesIO(json.dumps({"class": "cas.Output", "value": value}).encode()))
    casm("get", output.id, "x.json", store=store)
    assert json.loads((work / "x.json").read_text()) == {"auc": 0.9}


@pytest.mark.parametrize(
    ("kind", "place"),
    [("file", "file"), ("folder", "file"), ("folder", "folder"), ("file", "link")],
)
def test_only_force_replaces(local, ids, work, kind, place):
    os.symlink("nowhere", "link")
    before = read_tree(work)
    assert "--force" in casm("get", ids[kind], place, store=local, code=1).stderr
    assert read_tree(work) == before
    casm("get", ids[kind], place, "--force", store=local)
    assert read_tree(work) == before | {place: TREE if kind == "folder" else b"new"}


def test_force_replaces_a_link_and_not_what_it_leads_to(local, ids, work):
    os.symlink("folder", "link")
    casm("get", ids["folder"], "link", "--force", store=local)
    assert read_tree(work) == {"file": b"mine", "folder": {"mine": b"1"}, "link": TREE}


def test_an_empty_folder_is_filled(local, ids, work, monkeypatch):
    os.mkdir("empty", 0o700)
    casm("get", ids["folder"], "empty", store=local)
    assert (read_tree("empty"), os.stat("empty").st_mode & 0o777) == (TREE, 0o700)
    os.mkdir("here")
    monkeypatch.chdir("here")
    casm("get", ids["folder"], ".", store=local)
    assert read_tree(".") == TREE


@pytest.mark.parametrize("place", [".", "..", "folder/.."])
def test_force_never_replaces_the_working_folder(local, ids, work, place, monkeypatch):
    monkeypatch.setattr(destination, "_move", lambda *_: pytest.fail("it went ahead"))
    message = casm("get", ids["folder"], place, "--force", store=local, code=1).stderr
    assert "working folder" in message


def test_force_never_replaces_the_store_or_its_files(work):
    store = open_store("project/store", create=True)
    address = Directory.dump("folder", store)
    for place in ("project", "project/store", "project/store/.cas", address.abspath):
        message = casm("get", address.id, place, "--force", store=store, code=1).stderr
        assert "files of the store" in message
    assert verify(store, address).ok


def test_what_cannot_be_written_says_why(local, ids, work):
    os.mkfifo("folder/pipe")
    for words, code, message in [
        ([item(local, "mine"), "out"], 1, "is a Item, which is no file or folder"),
        ([id_of(b"new"), "folder", "--force"], 1, "no file name of its own"),
        ([ids["file"], "folder/pipe", "--force"], 1, "FIFO"),
        ([ids["file"], "file/below"], 1, "Not a directory"),
        ([ids["file"], ""], 1, "no path"),
        ([ids["file"], "-", "--json"], 2, "standard output"),
        (["f" * 64, "out"], 1, "f" * 64),
    ]:
        assert message in casm("get", *words, store=local, code=code).stderr
    assert sorted(os.listdir()) == ["file", "folder"]


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_damage_leaves_what_was_there(local, ids, work, kind):
    before = read_tree(work)
    flip_a_byte(local, id_of(b"new"))
    assert "corrupt" in casm("get", ids[kind], kind, "--force", store=local, code=1).stderr
    assert read_tree(work) == before


def test_an_interruption_between_the_renames_puts_the_old_back(local, ids, work, monkeypatch):
    before, rename = read_tree(work), os.rename

    def interrupted(source, target):
        if os.path.basename(source) == "new":
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "rename", interrupted)
    casm("get", ids["folder"], "folder", "--force", store=local, code=130)
    assert read_tree(work) == before


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_a_file_that_appears_meanwhile_is_spared(local, ids, work, kind):
    with pytest.raises(OSError, match="out"):
        get_path(local, ids[kind], "out", progress=lambda _: (work / "out").write_text("theirs"))
    assert read_tree(work) == {"file": b"mine", "folder": {"mine": b"1"}, "out": b"theirs"}


def test_a_dash_writes_a_files_content_to_standard_output(store, work):
    data = b"\xff\r\n\0 no text"
    file = casm("put", "-", "--tag", "dump", stdin=data, store=store).stdout.strip()
    for name in ("dump", ran(store, "export", Ref(file)).hash_str):
        assert casm("get", name, "-", store=store).stdout_bytes == data
    folder = Directory.dump("folder", store).id
    assert "is a folder" in casm("get", folder, "-", store=store, code=1).stderr
    flip_a_byte(store, id_of(data))
    assert casm("get", "dump", "-", store=store, code=1).stdout_bytes == b""


def test_an_interruption_while_the_old_is_removed_leaves_none_of_it(local, ids, work, monkeypatch):
    def interrupted(path):
        monkeypatch.setattr(os, "unlink", unlink)
        raise KeyboardInterrupt

    unlink = os.unlink
    monkeypatch.setattr(os, "unlink", interrupted)
    casm("get", ids["folder"], "folder", "--force", store=local, code=130)
    assert read_tree(work) == {"file": b"mine", "folder": TREE}
