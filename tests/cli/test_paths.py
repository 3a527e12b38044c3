"""A local path is read as its writer meant it, or refused."""

import os
from pathlib import Path

import pytest

from cas_manifest import Directory, File, LocalStore, Tags, draw, impact, lineage
from cas_manifest.errors import InvalidInputError, SourceError
from cas_manifest.serializers import get_path, put_path
from tests.support.command import casm, casm_json
from tests.support.values import make_tree, read_tree

TREE = {"a": b"1", "set": {"b": b"2"}}


@pytest.fixture(autouse=True)
def home(local, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := make_tree(tmp_path / "home", TREE)))
    monkeypatch.chdir(make_tree(tmp_path / "work", {"mine": b"mine"}))
    Tags(local).update(file=File.dump(home / "a", local), set=Directory.dump(home / "set", local))
    return home


def test_a_tilde_is_the_home_folder(local, home):
    assert casm_json("put", "~/set", store=local)["id"] == Tags(local)["set"].hash_str
    assert casm_json("put", "~/a", "--name", "a", store=local)["id"] == Tags(local)["file"].hash_str
    assert put_path(local, Path("~/a")).id == Tags(local)["file"].hash_str
    assert casm_json("get", "set", "~/back", store=local)["path"] == str(home / "back")
    casm("lineage", "set", "--output=~/l.dot", store=local)
    script = "echo made > {o}; echo {} > $HOME/m"
    casm("run", "--out=o=~/o", "--metrics=~/m", "--", "sh", "-c", script, store=local)
    assert set(os.listdir(home)) == {*TREE, "back", "l.dot", "o", "m"}
    assert os.listdir() == ["mine"]


def test_a_tilde_that_could_be_either_is_refused(local, home):
    make_tree("~", {"theirs": b"3"})
    assert "could mean" in casm("get", "set", "~", "--force", store=local, code=1).stderr
    assert (read_tree(home), read_tree("~")) == (TREE, {"theirs": b"3"})
    casm("get", "file", "./~/a", store=local)
    casm("get", "file", "~$draft.docx", store=local)
    assert Path("~/a").read_bytes() == Path("~$draft.docx").read_bytes() == b"1"


@pytest.mark.parametrize(
    "line",
    [
        "put {}",
        "get file {} --force",
        "get set {} --force",
        "lineage set -o {}",
        "run --out o={} -- touch ran",
        "run --metrics {} -- touch ran",
    ],
)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://bucket/x.dot", "is a URL"),
        ("~no-such-user/x.dot", "No home folder"),
        ("mine/", "spelled as a folder"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_any_work(local, line, path, cause):
    assert cause in casm(*line.format(path).split(), store=local, code=1).stderr
    assert read_tree(".") == {"mine": b"mine"}


def test_a_folders_spelling_never_makes_a_file(local):
    casm("lineage", "set", "-o", "picture.dot/", store=local, code=1)
    casm("run", "--metrics", "", "--", "touch", "ran", store=local, code=1)
    casm("get", "file", "new/.", store=local)
    assert read_tree(".") == {"mine": b"mine", "new": {"a": b"1"}}


def test_the_library_knows_a_url_that_went_through_path(local):
    url = Path("s3://bucket/x.dot")
    with pytest.raises(InvalidInputError, match="is a URL"):
        get_path(local, "file", url)
    with pytest.raises(InvalidInputError, match="is a URL"):
        draw(lineage(local, "file"), url)
    with pytest.raises(SourceError, match="is a URL"):
        File.dump(url, local)


def test_stores_caches_and_questions_read_paths_in_the_same_way(local, home, monkeypatch):
    assert LocalStore("~/store").location == str(home / "store")
    assert local.put("~/a").id in impact(local, Path("~/a"))
    assert casm_json("impact", "~/a", store=local)["tags"] == ["file"]
    (home / "keep").write_text("file")
    casm("gc", "--dry-run", "--keep-from=~/keep", store=local)
    monkeypatch.setenv("CASM_CACHE_DIR", "~/cache")
    casm("ls", store=local)
    assert (os.listdir(), os.listdir(home / "cache")) == (["mine"], ["index"])
    with pytest.raises(InvalidInputError, match="URL"):
        LocalStore("s3://bucket/models")
