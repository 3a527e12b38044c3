import os
import subprocess

import pytest

from cas_manifest import Directory, File, Registry, Tags, verify
from cas_manifest.store.transaction import Transaction
from tests.support.artifacts import id_of, item
from tests.support.command import CASM, casm, casm_json
from tests.support.values import make_tree


def test_it_prints_the_id_and_sets_the_tag(store, tmp_path):
    tree = make_tree(tmp_path / "tree", {"a.csv": b"1", "inner": {}})
    shown = casm("put", tree, "--tag", "data/raw", store=store).stdout
    assert shown == f"{Directory.dump(tree, store).id}\n" == f"{Tags(store)['data/raw'].hash_str}\n"
    expected = {"id": File.dump(tree / "a.csv", store).id, "tag": None, "tags": []}
    assert casm_json("put", tree / "a.csv", store=store) == expected


def test_standard_input_is_a_file_like_any_other(store, tmp_path):
    (path := tmp_path / "dump.sql").write_bytes(data := b"\xff\r\n" * 500_000)
    piped = casm_json("put", "-", "--name", "dump.sql", store=store, stdin=data)["id"]
    assert piped == File.dump(path, store).id
    renamed = casm_json("put", path, "--name", "stdin", store=store)
    assert casm_json("put", "-", store=store, stdin=data) == renamed


def test_redirected_input_is_read_from_where_it_stands(local, tmp_path):
    (path := tmp_path / "table").write_bytes(b"header\nrows")
    with path.open("rb", buffering=0) as file:
        file.read(7)
        shown = subprocess.check_output([*CASM, "put", "-", "-s", local.location], stdin=file)
    assert Registry(local, [File]).load(shown.decode().strip()).data.hash_str == id_of(b"rows")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["tree", "--tag", " x"], 1, "cannot be a tag"),
        (["tree", "--tag", ""], 1, "cannot be a tag"),
        (["absent"], 1, "'absent': No such file"),
        ([""], 1, "No such file"),
        (["-", "--name", "../x"], 1, "cannot name a file"),
        (["tree", "--name", "x"], 2, "without a name"),
    ],
)
def test_bad_arguments_store_nothing(local, tmp_path, monkeypatch, words, code, message):
    monkeypatch.chdir(make_tree(tmp_path / "work", {"tree": {"a": b"1"}}))
    assert message in casm("put", *words, store=local, stdin="x", code=code).stderr
    assert local.count() == 0


def test_it_warns_of_links_whose_data_it_did_not_store(local, tmp_path):
    cache = {"blobs": {"1": b"weights"}, "snapshot": {"model": "../blobs/1"}}
    root = make_tree(tmp_path / "cache", cache)
    assert casm("put", root, store=local).stderr == ""
    assert "--follow-symlinks" in casm("put", root / "snapshot", store=local).stderr
    followed = casm_json("put", root / "snapshot", "-L", store=local)["id"]
    assert Registry(local, [Directory]).load(followed).size == 7


@pytest.mark.parametrize("words", [[], ["--tag", "data"]])
def test_it_syncs_after_its_last_object(local, tmp_path, monkeypatch, words):
    counts = []
    monkeypatch.setattr(type(local.backend), "sync", lambda self: counts.append(local.count()))
    casm("put", make_tree(tmp_path / "tree", {"a": b"1"}), *words, store=local)
    assert counts[-1:] == [2]


def test_gc_cannot_come_between_the_put_and_its_tag(store, tmp_path, monkeypatch):
    Tags(store)["other"] = item(store, "other")
    set_tag, outcomes = Transaction.set_tag, []

    def collect_first(*arguments):
        command = [*CASM, "gc", "--grace", "0", "--yes", "--store", store.location]
        impatient = os.environ | {"CASM_TIMEOUT": "0.1"}
        outcomes.append(subprocess.run(command, env=impatient, capture_output=True, text=True))
        return set_tag(*arguments)

    monkeypatch.setattr(Transaction, "set_tag", collect_first)
    casm("put", make_tree(tmp_path / "tree", {"in": {"a": b"1"}}), "--tag", "data", store=store)
    (gc,) = outcomes
    assert "Deleted 0 objects" in gc.stdout or "Gave up" in gc.stderr
    assert verify(store, "data").ok
