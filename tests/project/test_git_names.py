"""`git:REV:PATH`."""

import subprocess
import sys
from contextlib import chdir
from functools import partial

import fsspec
import pytest

import cas_manifest as cas
from tests.support.clones import Clone


@pytest.fixture
def ann(ann):
    ann.add({"data/sub/a:b.txt": "old", "data/c.txt": "C"})
    ann.commit()
    ann.git("tag", "-am", "Release", "v1.0")
    ann.add({"data/sub/a:b.txt": "new"})
    ann.commit()
    return ann


def test_the_path_may_lead_into_a_pinned_folder_and_starts_where_it_is_typed(ann):
    for cwd, name, text in [
        (".", "git:v1.0:data/sub/a:b.txt", "old"),
        (".", "git:main:./data:sub/a:b.txt", "new"),
        ("data/sub", "git:v1.0:/data/c.txt", "C"),
        ("data/sub", "git:HEAD~1:a:b.txt", "old"),
        ("data/sub", "git:main@{2099-01-01 12:00}:../c.txt", "C"),
    ]:
        assert ann.casm("get", name, "-", cwd=cwd).stdout == text
    assert "sub/a:b.txt" in ann.casm("diff", "git:v1.0:data", "git:HEAD:data/").stdout


def test_a_url_takes_it_and_follows_the_branch(ann):
    def read(url):
        with fsspec.open(url, "rt") as file:
            return file.read()

    with chdir(ann.folder):
        files = fsspec.filesystem("casm")
        assert [files.cat(path) for path in files.find("git:v1.0:data")] == [b"C", b"old"]
        assert [files.cat(path) for path in files.glob("git:v1.0:data/sub/*.txt")] == [b"old"]
    with chdir(ann.folder / "data/sub"):
        assert read("casm://git:HEAD:a:b.txt") == "new"
        ann.git("checkout", "-q", "v1.0")
        assert read("casm://git:HEAD:a:b.txt") == "old"


def test_what_is_unknown_is_named_and_no_revision_is_an_option(ann, tmp_path):
    for name, message in [
        ("git:nope:data", "no commit 'nope'"),
        (f"git:--output={tmp_path}/written:data", "no commit '--output"),
        ("git:--all:data", "no commit '--all'"),
        ("git:x\nHEAD:data", "not one line"),
        ("git:HEAD:model", "does not pin 'model'. It pins data."),
        ("git:HEAD:../data", "does not pin"),
        ("git:HEAD~2:data", "It pins nothing"),
        ("git:HEAD:data/nope", "no 'nope'"),
        ("git:HEAD", "git:REV:PATH"),
    ]:
        assert message in ann.refusal("show", name)
    assert not list(tmp_path.glob("written*"))


def test_a_tag_that_starts_with_git_keeps_its_meaning(ann, tmp_path):
    with chdir(ann.folder):
        store = cas.open_store()
    old = ann.json("show", "git:v1.0:data")["id"]
    assert "would hide" in ann.refusal("tag", "git:main:data", old)
    for tag in ("git:main:data", "git:HEAD"):
        Clone(tmp_path).casm("tag", tag, old, store=store)
    assert ann.json("show", "git:main:data")["id"] == old
    assert ann.casm("get", "git:HEAD:sub/a:b.txt", "-").stdout == "old"


def test_it_works_with_the_variables_of_a_git_hook(ann, monkeypatch):
    monkeypatch.setenv("GIT_DIR", "../.git")
    assert ann.casm("get", "git:HEAD:c.txt", "-", cwd="data").stdout == "C"


def test_a_pinned_path_given_as_a_name_is_answered_with_its_name(ann):
    ann.add({"data/a": "1"})
    assert "`git:HEAD:data`" in ann.refusal("note", "data/", "license=MIT")
    assert "`git:HEAD:a`" in ann.refusal("lineage", "a", cwd="data")
    for mistyped in ("other", "data/other"):
        assert "git:HEAD" not in ann.refusal("show", mistyped)


def test_a_failed_lookup_does_not_make_a_cached_step_depend_on_the_lock(ann):
    script = (
        "import cas_manifest as cas\n"
        "@cas.step(cas.open_store(), cache=True)\n"
        "def look():\n"
        "    print('ran')\n"
        "    return [cas.filesystem().exists('absent')]\n"
        "look()\n"
    )
    ann.write({"look.py": script})
    run = partial(subprocess.check_output, [sys.executable, "look.py"], cwd=ann.folder)
    assert run() == b"ran\n"
    ann.add({"other": "1"})
    assert run() == b""
