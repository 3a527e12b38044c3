"""push and pull, between real clones."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cas_manifest as cas
from tests.support.clones import Clone
from tests.support.command import CASM, release_1_1

TRAIN = "import sys; open(sys.argv[2], 'w').write(open(sys.argv[1]).read().upper())"


def train(clone):
    """Pin `model`, which a recorded run makes from data that is not pinned."""
    clone.write({"rows": "many rows"})
    clone.casm("put", "rows", "--tag", "rows")
    command = (sys.executable, "-c", TRAIN, "{rows}", "{model}")
    clone.casm(
        "run", "--step", "train", "--in", "rows=rows", "--out", "model=model", "--", *command
    )
    (clone.folder / "rows").unlink()
    clone.casm("add", "model")
    clone.commit()


def test_a_fresh_clone_gets_each_commits_files_after_gc_on_the_remote(tmp_path, s3_server, bucket):
    remote = f"s3://{bucket}/team"
    ann = Clone.start(tmp_path / "ann", "--remote", f"origin={remote}")
    versions = {}
    for branch, files in [
        ("main", {"data/a": "1", "data/sub/b": "1"}),
        ("main", {"data/a": "2"}),
        ("other", {"data/c": "3", "model": "3"}),
    ]:
        ann.git("checkout", "-qB", branch)
        ann.add(files)
        versions[ann.commit()] = ann.data()
        ann.casm("push")
    stray = cas.open_store(remote).put(ann.folder / "casm.toml").id
    assert Clone(tmp_path / "no git").collect("--store", remote)["garbage"] == [stray]

    bob = ann.clone(tmp_path / "bob")
    for commit, files in [*versions.items(), *reversed(versions.items())]:
        bob.git("checkout", "-q", commit)
        bob.casm("pull")
        assert bob.data() == files
        assert bob.git("status", "--porcelain") == ""
    assert bob.collect()["garbage"] == ann.collect()["garbage"] == []


def test_two_branches_that_add_different_paths_merge_and_check_out(ann, tmp_path):
    bob = ann.clone(tmp_path / "bob")
    for clone, name in ((ann, "a"), (bob, "b")):
        clone.add({name: name})
        clone.commit()
        clone.casm("push")
    bob.git("pull", "-q", "--no-rebase", "--no-edit")
    bob.casm("push")  # The remote has what this clone lacks.
    bob.casm("pull")
    assert bob.data() == {"a": "a", "b": "b"}
    assert bob.git("status", "--porcelain") == ""


def test_a_model_comes_with_its_lineage_and_without_its_training_data(ann, tmp_path):
    train(ann)
    ann.casm("push")
    bob = ann.clone(tmp_path / "bob")
    assert bob.casm("pull").stderr == ""
    assert bob.data() == {"model": "MANY ROWS"}
    rows = ann.json("tag", "rows")["id"]
    assert "left out" in bob.refusal("get", rows, "-")
    assert "train" in bob.casm("lineage", "git:HEAD:model").stdout
    assert bob.collect()["garbage"] == []
    assert bob.json("verify")["omitted"]

    bob.casm("push")
    bob.casm("init", "--project", "--remote", f"backup={tmp_path / 'backup'}")
    for _ in range(2):
        assert "all the files and inputs of 'model'" in bob.refusal("push", "backup")
    bob.casm("pull", "--with-inputs")
    bob.casm("push", "backup")
    assert bob.casm("get", rows, "-", "--store", "backup").stdout == "many rows"
    assert bob.json("verify", "--store", "backup")["omitted"] == []


def test_pull_takes_paths_as_typed_and_fetches_no_others(ann, tmp_path):
    ann.add({"data/a": "A", "data/b": "B", "model": "M"})
    ann.commit()
    ann.casm("push")
    bob = ann.clone(tmp_path / "bob")
    bob.casm("pull", "../model", cwd=".git")
    assert bob.data() == {"model": "M"}
    assert "is not in" in bob.refusal("show", "git:HEAD:data")
    bob.casm("pull", "origin", "data/b")
    assert bob.data() == {"model": "M", "data/b": "B"}
    assert "'orign' is no remote" in bob.refusal("pull", "orign")


def test_pull_names_what_was_never_pushed_and_checks_out_the_rest(ann, tmp_path):
    ann.add({"a": "A"})
    ann.casm("push")
    ann.add({"b": "B"})
    ann.commit()
    ann.casm("pull")  # Ann has it herself.
    bob = ann.clone(tmp_path / "bob")
    assert [pin["path"] for pin in bob.json("pull", code=1)["absent"]] == ["b"]
    assert bob.data() == {"a": "A"}


def test_a_lost_lock_is_not_taken_for_one_that_pins_nothing(ann):
    ann.add({"a": "A"})
    for lose in (lambda lock: lock.write_text(""), Path.unlink):
        lose(ann.folder / "casm.lock")
        for command in ("add", "checkout", "status", "push", "pull"):
            assert "missing or empty" in ann.refusal(command)
    assert ann.data() == {"a": "A"}
    ann.casm("init", "--project")
    ann.casm("add", "a")


def test_pull_destroys_no_edit_unless_forced(ann):
    ann.add({"a": "A"})
    ann.casm("push")
    ann.write({"a": "edited"})
    assert "--force" in ann.refusal("pull")
    assert ann.data() == {"a": "edited"}
    ann.casm("pull", "--force")
    assert ann.data() == {"a": "A"}


def test_all_commits_sends_what_this_clone_has_and_names_the_rest(ann, tmp_path):
    ann.add({"a": "1"})
    first = ann.commit()
    bob = ann.clone(tmp_path / "bob")
    for text in "23":
        bob.add({"a": text})
        bob.commit()
    lacking = ann.json("show", "git:HEAD:a")["id"]
    assert bob.json("push", "--all-commits", code=1)["absent"] == [{"path": "a", "id": lacking}]
    ann.casm("push")
    bob.casm("push", "--all-commits")
    bob.collect("--store", "origin")
    for commit, text in ((first, "1"), ("HEAD~", "2"), ("HEAD", "3")):
        assert bob.casm("get", f"git:{commit}:a", "-", "--store", "origin").stdout == text
    shallow = bob.clone(tmp_path / "shallow", "--depth", "1")
    assert "shallow" in shallow.refusal("push", "--all-commits")


def test_push_does_not_take_a_manifest_on_the_remote_as_proof_of_its_files(ann, tmp_path):
    remote = cas.open_store(tmp_path / "remote", create=True)
    ann.add({"data/a": "A"})
    ann.commit()
    ann.casm("push")
    remote.delete(ann.json("show", "git:HEAD:data/a")["id"])
    assert "'data'" in ann.clone(tmp_path / "bob").refusal("push")
    assert ann.json("push")["objects"] == 1


def test_push_names_a_version_that_holds_an_erased_file(ann):
    ann.add({"data/a": "A", "data/b": "B", "model": "M"})
    ann.commit()
    assert "locks/" not in ann.casm("erase", "git:HEAD:data/b", "--yes", "--reason", "asked").output
    assert [pin["path"] for pin in ann.json("push", code=1)["erased"]] == ["data"]
    (ann.folder / "data/b").unlink()
    ann.casm("add")
    ann.casm("push")


def test_push_creates_only_a_named_remote_whose_parent_exists(ann, tmp_path):
    ann.casm("init", "--project", "--remote", f"nas={tmp_path / 'unmounted/store'}")
    for remote in ("nas", "orign", tmp_path / "typo"):
        assert "no store" in ann.refusal("push", remote)
    assert "no store" in ann.refusal("pull")
    assert "Created a packed store" in ann.casm("push").stdout


@pytest.mark.slow
def test_clones_push_at_once_to_a_new_remote_while_gc_runs(tmp_path, s3_server, bucket):
    remote = f"s3://{bucket}/race"
    ann = Clone.start(tmp_path / "ann", "--remote", f"origin={remote}")
    clones = [ann.clone(tmp_path / str(number)) for number in range(3)]
    for round_number in range(2):
        for number, clone in enumerate(clones):
            clone.add({"data/own": f"{round_number} {number // 2}", "data/same": "same"})
            clone.commit()
        pushes = [subprocess.Popen([*CASM, "push"], cwd=clone.folder) for clone in clones]
        while round_number and any(push.poll() is None for push in pushes):
            ann.collect("--store", "origin")
        assert [push.wait() for push in pushes] == [0, 0, 0]
    ann.collect("--store", "origin")
    for number, clone in enumerate(clones):
        for commit, text in (("HEAD~", f"0 {number // 2}"), ("HEAD", f"1 {number // 2}")):
            assert clone.casm("get", f"git:{commit}:data/own", "-", "-s", "origin").stdout == text


@pytest.mark.slow
def test_the_gc_of_release_1_1_keeps_what_was_added_pushed_or_pulled(ann, tmp_path):
    released = release_1_1(tmp_path)
    for text in "12":
        ann.add({"data/a": text})
        ann.commit()
    train(ann)
    ann.casm("push", "--all-commits")
    (bob := ann.clone(tmp_path / "bob")).casm("pull")
    for store in (ann.folder / ".casm/store", tmp_path / "remote", bob.folder / ".casm/store"):
        cas.open_store(store).put(io.BytesIO(b"stray"))
        assert "Deleted 1 object " in released("gc", "--grace", "0", "--yes", "--store", store)
        released("verify", "--store", store)


def test_work_trees_share_a_store_that_outlives_them(ann, tmp_path):
    ann.git("worktree", "add", "-qb", "side", tmp_path / "side")
    (side := Clone(tmp_path / "side")).add({"a": "A"})
    side.commit()
    assert side.casm("get", "git:HEAD:a", "-").stdout == "A"
    ann.git("worktree", "remove", side.folder)
    ann.git("merge", "-q", "side")
    ann.casm("checkout")
    assert ann.data() == {"a": "A"}


def test_a_project_below_the_root_of_a_submodule(tmp_path):
    (inner := Clone(tmp_path / "inner")).git("init", "-q")
    (below := Clone(inner.folder / "ml")).casm("init", "--project", "--remote", f"r={tmp_path}/r")
    below.add({"a": "A"})
    below.commit()
    below.casm("push", "--all-commits")
    outer = Clone.start(tmp_path / "outer")
    outer.git("submodule", "add", "-q", inner.folder.as_uri(), "lib")
    outer.casm("pull", cwd="lib/ml")
    assert (
        outer.read("lib/ml/a") == outer.casm("get", "git:HEAD:a", "-", cwd="lib/ml").stdout == "A"
    )
    assert outer.json("forget", "-n", "-s", "r", cwd="lib/ml")["versions"] == []


def test_all_but_history_works_with_no_git(tmp_path):
    (ann := Clone(tmp_path / "ann")).casm("init", "--project", "--remote", "origin=../remote")
    ann.add({"a": "A"})
    ann.casm("push")
    shutil.copytree(ann.folder, tmp_path / "bob", ignore=shutil.ignore_patterns("a", ".casm"))
    (bob := Clone(tmp_path / "bob")).casm("pull")
    assert bob.data() == {"a": "A"}
    for words in (["show", "git:HEAD:a"], ["forget", "--yes"], ["push", "--all-commits"]):
        assert "no git repository" in bob.refusal(*words)


def test_a_push_names_the_tags_that_the_remote_lacks(ann):
    ann.add({"data/a": "1"})
    assert "tags" not in ann.casm("push").stderr
    ann.casm("put", "data/a", "--tag", "models/net")
    said = ann.casm("push").stderr
    assert "models/net" in said and "casm copy TAG... --to origin" in said
    ann.casm("copy", "models/net", "--to", "origin")
    assert "tags" not in ann.casm("push").stderr
    ann.casm("put", "data", "--tag", "models/net", "--store", "origin")  # A colleague moves it on.
    assert "tags" not in ann.casm("push").stderr
