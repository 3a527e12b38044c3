"""What replaces a file or folder is open to nobody new."""

import os
import struct
from pathlib import Path

import pytest

from cas_manifest import Directory, File, Tags
from tests.support.command import casm
from tests.support.values import make_tree, read_tree

TREE = {"key": b"1", "run": (b"2",), "plain": b"3", "added": b"4", "inner": {"deep": b"5"}}
REPLACING = [("get", "file", "old.dot", "--force"), ("lineage", "file", "-o", "old.dot")]


@pytest.fixture(autouse=True)
def workplace(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_tree("tree", TREE)
    Tags(local).update(file=File.dump("tree/key", local), folder=Directory.dump("tree", local))
    Path("old.dot").write_text("old")
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def mode_of(path):
    return os.lstat(path).st_mode & 0o7777


@pytest.mark.parametrize("words", REPLACING)
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o750, 0o664], ids=oct)
def test_a_file_keeps_its_mode(local, words, mode):
    os.chmod("old.dot", mode)
    casm(*words, store=local)
    assert mode_of("old.dot") == mode and Path("old.dot").read_text() != "old"


def test_a_folder_and_its_entries_keep_theirs(local):
    make_tree("old", {"key": b"", "run": b"", "plain": b"", "inner": {"deep": b""}})
    modes = {"key": 0o600, "run": 0o640, "plain": 0o700, "inner/deep": 0o400, "inner": 0o500}
    for name, mode in (modes | {".": 0o750}).items():
        os.chmod(f"old/{name}", mode)
    casm("get", "folder", "old", "--force", store=local)
    expected = modes | {".": 0o750, "run": 0o750, "plain": 0o600, "added": 0o644}
    assert {name: mode_of(f"old/{name}") for name in expected} == expected
    assert read_tree("old") == TREE


def test_what_was_of_another_kind_only_narrows(local):
    os.chmod("old.dot", 0o600)
    os.chmod("tree/plain", 0o777)
    os.symlink("old.dot", "private")
    os.symlink("tree/plain", "open")
    for name, place in [("file", "private"), ("file", "open"), ("folder", "old.dot")]:
        casm("get", name, place, "--force", store=local)
    assert list(map(mode_of, ["private", "open", "old.dot"])) == [0o600, 0o644, 0o700]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize("words", REPLACING)
def test_the_owner_and_group_stay_or_else_the_group_loses_its_rights(local, words, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown("old.dot", 1234, 5678)
    os.chmod("old.dot", 0o640)
    casm(*words, store=local)
    status = os.stat("old.dot")
    assert (status.st_uid, status.st_gid, mode_of("old.dot")) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    casm(*words, store=local)
    assert mode_of("old.dot") == 0o600


@pytest.mark.parametrize("words", REPLACING)
def test_an_access_list_stays(local, words):
    # The owner, user 1234, the group, the mask and the others: only the first two may read.
    rights = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in rights)
    try:
        os.setxattr("old.dot", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    casm(*words, store=local)
    assert os.getxattr("old.dot", "system.posix_acl_access") == acl
