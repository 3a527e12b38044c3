import errno
import json
import os
import random
import shutil
import signal
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_manifest.backends.folder import FolderBackend
from cas_manifest.project import checkout, comparing
from cas_manifest.store.packs.objects import PackedObjects

ONE = {"data/same": "same", "data/edited": "1", "data/old/gone": "gone"}
TWO = {"data/same": "same", "data/edited": "2", "data/new/came": "came"}
UNSAVED = "would destroy what the store does not have"


@pytest.fixture
def two(repo):
    """The branches `one` and `two`, with the second checked out."""
    repo.pin("one", ONE, "data")
    shutil.rmtree(repo.root / "data/old")
    repo.pin("two", TWO, "data")
    return repo


def test_only_what_differs_is_written(two):
    before = (two.root / "data/same").stat()
    report = two.switch("one")
    after = (two.root / "data/same").stat()
    assert two.files() == ONE
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    written = ["data/edited", "data/old/gone"]
    assert report == {"written": written, "removed": ["data/new/came"], "kept": []}
    assert two.casm("checkout") == "Wrote 0 files and removed 0.\n"


def test_what_is_no_longer_pinned_is_removed_and_new_files_in_it_stay(repo):
    repo.pin("one", {"deep/er/model": "m", "data/a": "a"}, "deep/er/model", "data")
    repo.write({"data/notes": "mine"})
    assert repo.switch("empty", "--force")["kept"] == ["data/notes"]
    assert repo.files() == {"data/notes": "mine"}
    assert not (repo.root / "deep").exists()


@pytest.mark.parametrize("memory", [None, "", "[1]", '{"../x": "y"}', '{"data": "lost"}'])
def test_losing_the_memory_destroys_nothing(two, memory):
    held = two.root / ".casm/held.json"
    held.unlink() if memory is None else held.write_text(memory)
    two.switch("empty", "--force")
    assert two.files() == TWO
    two.switch("one")
    assert two.files() == ONE


def test_each_git_worktree_has_its_own_memory(two, tmp_path):
    two.git("worktree", "add", "-q", tmp_path / "other", "one")
    other = two.at(tmp_path / "other")
    other.casm("checkout")
    assert (other.files(), two.files()) == (ONE, TWO)
    other.switch("empty")
    assert (other.files(), two.files()) == ({}, TWO)
    two.git("checkout", "-q", "--detach", "empty")
    assert two.unignored() == []
    two.casm("checkout")
    assert two.files() == {}


@pytest.mark.parametrize("path", ["data/same", "data/edited", "data/new/came", "data/fresh"])
def test_unsaved_bytes_stop_all_of_it_unless_forced(two, path):
    two.write({path: "only here"})
    said = two.switch("one", code=1)
    assert UNSAVED in said and path in said
    assert two.files() == TWO | {path: "only here"}
    two.casm("checkout", "--force")
    assert two.files() == ONE


def test_an_edit_in_a_path_that_is_no_longer_pinned_is_safe(two):
    two.write({"data/same": "only here"})
    assert UNSAVED in two.switch("empty", code=1)
    assert two.files() == TWO | {"data/same": "only here"}
    assert two.unignored() == []


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("elsewhere"), os.mkfifo])
def test_a_new_symlink_or_fifo_is_unsaved_too(two, make):
    make(two.root / "data/new/special")
    assert "data/new/special" in two.switch("one", code=1)


def test_ignored_files_stay_even_when_forced(two):
    junk = {"data/new/x.log": "log", "data/cache/y": "y", "data/old/.git/HEAD": "ref"}
    two.write({".casmignore": "*.log\ncache/\n", **junk})
    two.switch("one", "--force")
    assert two.files() == ONE | junk
    assert two.states() == {"data": "current"}


def test_an_ignored_file_in_the_way_needs_force(repo):
    repo.pin("file", {"data/x": "file", "data/a.log": "pinned"}, "data")
    shutil.rmtree(repo.root / "data")
    mine = {"data/x/cache/y": "y", "data/a.log": "mine", "data/x/z": "z"}
    repo.pin("folder", {"data/.casmignore": "*.log\ncache/\n", **mine}, "data")
    assert "data/a.log, data/x/cache" in repo.switch("file", code=1)
    assert mine.items() <= repo.files().items()
    repo.casm("checkout", "--force")
    assert repo.files() == {"data/x": "file", "data/a.log": "pinned"}


@pytest.mark.parametrize("how", ["evict", "erase"])
def test_bytes_that_left_the_store_are_not_destroyed_and_cannot_be_written(two, tmp_path, how):
    folder = two.json("status")["paths"][0]["id"]
    name = f"{folder}:edited"
    if how == "evict":
        two.casm("copy", folder, "--to", tmp_path / "far", "--create")
        two.casm("evict", name, "--kept-in", tmp_path / "far")
    else:
        two.casm("erase", name, "--reason", "test", "--yes")
    assert "does not have: data/edited." in two.switch("one", code=1)
    assert two.files() == TWO
    two.casm("checkout", "--force")
    assert "Cannot check out data/edited" in two.switch("two", code=1)
    assert two.files() == ONE


def test_a_fresh_clone_is_told_to_pull(two):
    assert "casm pull" in two.cloned().casm("checkout", code=1)


def test_an_edit_during_the_checkout_is_not_lost(two, monkeypatch):
    def write_tree(*arguments, real=checkout.write_tree):
        two.write({"data/edited": "typed meanwhile"})
        return real(*arguments)

    monkeypatch.setattr(checkout, "write_tree", write_tree)
    assert "during the checkout" in two.switch("one", code=1)
    assert two.files() == TWO | {"data/edited": "typed meanwhile"}


def killed_at(step, work):
    """Run `work` in a child that gets SIGKILL at its Nth change to a folder. False if it ended."""
    if (child := os.fork()) == 0:
        left = [step]

        def counting(real):
            def call(*arguments, **options):
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)
                left[0] -= 1
                return real(*arguments, **options)

            return call

        for name in ("replace", "unlink", "rmdir"):
            setattr(os, name, counting(getattr(os, name)))
        try:
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("then", ["three", "one"])
def test_it_can_be_run_again_after_a_kill_at_any_step(two, then):
    (two.root / "data/same").unlink()
    three = {"data/same/inner": "i", "model": "m", "data/edited": "2", "data/new/came": "came"}
    two.pin("three", three, "data", "model")
    for step in range(100):
        two.switch("one")
        two.git("checkout", "-q", "three")
        was_killed = killed_at(step, lambda: two.casm("checkout"))
        two.git("checkout", "-q", "empty")
        assert two.unignored() == []
        two.switch(then)
        assert two.files() | two.files("model") == (
            ONE if then == "one" else three | {"model": "m"}
        )
        if not was_killed:
            break
    assert 5 < step < 99


NODES = st.recursive(
    st.sampled_from(["1", "2", "x1", "->a", "->..", "->/"]),
    lambda inner: st.dictionaries(st.sampled_from(["a", "b\n", "\udcff [*"]), inner, max_size=3),
    max_leaves=6,
)


def build(path, node):
    if isinstance(node, dict):
        path.mkdir()
        for name, inner in node.items():
            build(path / name, inner)
    elif node.startswith("->"):
        path.symlink_to(node[2:])
    else:
        path.write_text(node.removeprefix("x"))
        path.chmod(0o755 if node.startswith("x") else 0o644)


def read(path):
    if path.is_symlink():
        return f"->{os.readlink(path)}"
    if path.is_dir():
        return {inner.name: read(inner) for inner in path.iterdir()}
    return "x" * bool(path.stat().st_mode & stat.S_IXUSR) + path.read_text()


@pytest.mark.slow
@settings(max_examples=15)
@given(trees=st.lists(NODES.filter(lambda top: "->" not in str(top)[:2]), min_size=2, max_size=2))
def test_any_tree_becomes_any_other(repo, trees):
    data, lock, locks = repo.root / "data", repo.root / "casm.lock", []
    for tree in trees:
        shutil.rmtree(data) if data.is_dir() else data.unlink(missing_ok=True)
        build(data, tree)
        repo.casm("add", "data")
        locks.append(lock.read_bytes())
    for tree, text in zip(trees, locks, strict=True):
        lock.write_bytes(text)
        repo.casm("checkout")
        assert read(data) == tree
        assert repo.states() == {"data": "current"}


def test_files_folders_links_and_modes_change_places(repo):
    first = {"a": "1", "b": {"c": "x1", "empty": {}}, "link": "->a", "odd\n\udcff": "2", "m": "1"}
    second = {"a": {"c": "2"}, "b": "->a", "link": {}, "m": "x1"}
    for branch, tree in {"first": first, "second": second, "file": "x2"}.items():
        shutil.rmtree(repo.root / "data", ignore_errors=True)
        build(repo.root / "data", tree)
        repo.pin(branch, {}, "data")
    for branch, tree in [("first", first), ("second", second), ("first", first), ("file", "x2")]:
        repo.switch(branch)
        assert read(repo.root / "data") == tree


def test_a_replaced_file_keeps_its_permissions(two):
    (two.root / "data/edited").chmod(0o700)
    two.switch("one")
    assert stat.S_IMODE((two.root / "data/edited").stat().st_mode) == 0o600


@pytest.mark.parametrize("link", ["top", "top/data", "top/data/sub", "top/data/sub/file"])
def test_nothing_is_written_through_a_symlink(repo, tmp_path, link):
    repo.pin("one", {"top/data/sub/file": "pinned"}, "top/data")
    (repo.root / link).rename(outside := tmp_path / "outside")
    (repo.root / link).symlink_to(outside)
    repo.write({"top/data/sub/file": "outside"})
    before = read(outside)
    repo.casm("checkout", code=1)
    repo.casm("checkout", "--force", code=int(link == "top"))
    repo.switch("empty", "--force")
    assert read(outside) == before


def test_a_pinned_git_folder_is_refused(repo):
    repo.write({"evil/.git/config": "[core]"})
    folder = repo.json("put", "evil")["id"]
    repo.write({"casm.lock": f'"data" = {json.dumps(folder)}\n'})
    assert "never checked out" in repo.casm("checkout", code=1)
    assert repo.files() == {}


def test_a_pin_splits_into_pins_inside_it_and_joins_again(two):
    two.casm("add", "--remove", "data")
    two.casm("add", "data/same", "data/new/came")
    (two.root / "data/edited").unlink()
    two.commit("split")
    before = (two.root / "data/same").stat().st_ino
    two.switch("one")
    assert two.files() == ONE
    two.switch("split")
    assert two.files() == {"data/same": "same", "data/new/came": "came"}
    assert (two.root / "data/same").stat().st_ino == before


def test_a_path_that_the_next_branch_tracks_is_left_to_git(two):
    two.casm("add", "--remove", "data")
    shutil.rmtree(two.root / "data/new")
    two.commit("in-git")
    two.switch("one")
    assert two.files() == ONE
    two.switch("in-git")
    assert two.files() == {"data/same": "same", "data/edited": "2"}
    two.write({"data/more": "for git"})
    assert two.unignored() == ["data/more"]


def test_a_path_that_git_tracks_too_is_refused(two):
    two.git("add", "--force", "data/edited")
    assert "git tracks data/edited" in two.casm("checkout", "--force", code=1)
    assert two.states() == {"data": "tracked by git"}


def test_paths_choose_what_is_checked_out(two):
    two.pin("more", {"models/a": "a"}, "models/a")
    shutil.rmtree(two.root / "data")
    shutil.rmtree(two.root / "models")
    assert two.json("checkout", "data/new", "models")["written"] == ["data/new/came", "models/a"]
    for typo in ("date", "data/old"):
        assert f"pins nothing at {typo!r}" in two.casm("checkout", typo, code=1)
    assert two.at(two.root / "data").json("checkout", "same")["written"] == ["data/same"]


def test_a_pinned_folder_may_be_another_file_system(two, monkeypatch):
    def replace(source, target, real=os.replace):
        if "/.casm/checkout/" in str(source):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    two.switch("one")
    assert two.files() == ONE


def test_a_written_file_is_not_read_again_until_it_changes(repo, monkeypatch):
    def write_tree(*arguments, real=checkout.write_tree):
        real(*arguments)
        os.utime(f"{arguments[2]}/0", (1, 1))  # as if the writing had taken a while

    repo.pin("one", {"model": "a" * 2**20}, "model")
    (repo.root / "model").unlink()
    monkeypatch.setattr(checkout, "write_tree", write_tree)
    repo.casm("checkout")
    with monkeypatch.context() as patch:
        patch.setattr(comparing, "read_source", None)
        assert repo.states() == {"model": "current"}
    repo.write({"model": "b" * 2**20})
    assert repo.states() == {"model": "changed"}


@pytest.fixture
def large(repo):
    """Return the bytes of a large file on the branch `one`. Those of `two` are checked out."""
    data = random.Random(1).randbytes(3 * 2**20)
    versions = {"one": data, "two": data[2**21 :] + b"new" + data[: 2**21 - 9999]}
    for branch, content in versions.items():
        (repo.root / "model").write_bytes(content)
        repo.pin(branch, {}, "model")
    return data


def test_only_the_new_parts_of_a_large_file_are_read_from_the_store(repo, large, monkeypatch):
    def view(self, key, start, length, real=FolderBackend.view):
        lengths.append(length)
        return real(self, key, start, length)

    lengths = []
    monkeypatch.setattr(FolderBackend, "view", view)
    repo.switch("one")
    assert (repo.root / "model").read_bytes() == large
    assert 0 < sum(lengths) < len(large) / 3


def test_an_old_file_that_is_not_what_it_seems_leaves_no_trace_in_the_new(repo, large, monkeypatch):
    def patched(self, stored, path, held, real=PackedObjects.patched):
        (rotten := repo.root.with_name("rotten")).write_bytes(bytes(held.size))
        tried.append(path)
        return real(self, stored, str(rotten), held)

    tried = []
    monkeypatch.setattr(PackedObjects, "patched", patched)
    repo.switch("one")
    assert tried and (repo.root / "model").read_bytes() == large


def test_a_symlink_that_one_pin_puts_on_the_way_to_the_next_is_refused(repo, tmp_path, monkeypatch):
    def move(staged, place, real=checkout.move_into_place):
        real(staged, place)
        if place.endswith("/A"):  # Where case is ignored, the link A/x is a/x as well.
            (repo.root / "a").mkdir()
            (repo.root / "a/x").symlink_to(outside)

    (outside := tmp_path / "outside").mkdir()
    repo.pin("one", {"A/file": "A", "a/x/b": "b"}, "A", "a/x/b")
    repo.switch("empty")
    monkeypatch.setattr(checkout, "move_into_place", move)
    assert "behind a symlink" in repo.switch("one", code=1)
    assert not list(outside.iterdir())
