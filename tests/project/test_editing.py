"""`casm edit PATH`, for a folder that the lock pins."""

from contextlib import chdir

import pytest

import cas_manifest as cas
from cas_manifest.errors import PathConflictError
from cas_manifest.project.edit import edit_pinned
from cas_manifest.project.project import Project

pytestmark = pytest.mark.slow


def test_the_lock_gets_the_result_and_keeps_it_from_gc(ann):
    ann.add({"data/cats/a": "1", "data/dogs/b": "2"})
    done = ann.casm("edit", "..", "--move", "cats/a=dogs/a", cwd="data/cats")
    assert "casm checkout" in done.stderr
    assert done.stdout.strip() in ann.read("casm.lock")
    assert "never checked out" in ann.refusal("add")
    ann.collect()
    ann.casm("checkout")
    assert ann.data() == {"data/dogs/a": "1", "data/dogs/b": "2"}
    assert ann.json("add")["paths"][0]["state"] == "unchanged"


def test_a_clone_edits_on_the_remote_without_the_data(ann, tmp_path):
    ann.add({"data/a": "1", "data/b": "2"})
    ann.commit()
    ann.casm("push")
    bob = ann.clone(tmp_path / "bob")
    assert "--store REMOTE" in bob.refusal("edit", "data", "--remove", "a")
    bob.casm("edit", "data", "--remove", "a", "--store", "origin")
    assert bob.data() == {}
    bob.collect("--store", "origin")
    bob.casm("pull")
    assert bob.data() == {"data/b": "2"}


def test_a_runs_output_keeps_its_lineage(ann):
    ann.casm(
        "run", "--step", "make", "--out", "o=made", "--", "sh", "-c", "mkdir -p made; :>made/a"
    )
    ann.casm("add", "made")
    ann.casm("edit", "made", "--move", "a=b")
    ann.commit()
    assert "made by step make" in ann.casm("lineage", "git:HEAD:made").stdout
    assert ann.json("tag") == {}


def test_a_tag_of_that_name_comes_first_and_a_pin_takes_no_message(ann):
    ann.add({"data/a": "1"})
    lock = ann.read("casm.lock")
    assert "git commit" in ann.casm("edit", "data", "--remove", "a", "-m", "Why", code=2).stderr
    ann.casm("put", "data", "--tag", "data")
    assert "begin with ./" in ann.casm("edit", "data", "--move", "a=b").stderr
    assert ann.stored("data:b") == b"1"
    assert ann.read("casm.lock") == lock
    assert ann.casm("edit", "./data", "--move", "a=c").stdout.strip() in ann.read("casm.lock")


def test_a_change_to_the_pin_meanwhile_is_kept_or_conflicts(ann):
    def remove_a_while_adding(files):
        with chdir(ann.folder):
            project = Project.find(cas.open_store())
            with edit_pinned(project, "data", restore_erased=False, progress=None) as folder:
                folder.remove("a")
                ann.add(files)

    ann.add({"data/a": "1"})
    with pytest.raises(PathConflictError):
        remove_a_while_adding({"data/a": "2"})
    remove_a_while_adding({"data/b": "3"})
    ann.casm("checkout")
    assert ann.data() == {"data/b": "3"}


def test_changes_on_disk_that_are_not_pinned_stop_an_edit(ann):
    ann.add({"data/a": "1", "data/b": "2", "data/c": "3"})
    ann.casm("edit", "data", "--move", "b=d")
    ann.casm("edit", "data", "--move", "d=e")  # The files are still as they were checked out.
    lock, folder = ann.read("casm.lock"), ann.folder / "data"
    (folder / "a").rename(folder / "moved")  # The store has its bytes, so checkout would undo it.
    assert "`casm add ./data`" in ann.refusal("edit", "data", "--remove", "c")
    (folder / "moved").unlink()
    assert "not pinned" in ann.refusal("edit", "data", "--remove", "c")
    assert ann.read("casm.lock") == lock


def test_a_clone_with_one_subfolder_can_edit(ann, tmp_path):
    ann.add({"data/cats/a": "1", "data/dogs/b": "2"})
    ann.commit()
    ann.casm("push")
    bob = ann.clone(tmp_path / "bob")
    bob.casm("pull", "data/cats")
    done = bob.casm("edit", "data", "--remove", "dogs", "--store", "origin")
    assert done.stdout.strip() in bob.read("casm.lock")


@pytest.mark.parametrize("path", ["data", "data/a"])
def test_an_add_names_the_notes_that_it_leaves_behind(ann, path):
    ann.write({"data/a": "1"})
    ann.casm("note", ann.json("add", path)["paths"][0]["id"], "license=MIT")
    ann.write({"data/a": "2"})
    said = ann.casm("add").stderr
    assert "had license=MIT" in said
    ann.casm(*said.split("`")[1].split()[1:-1], "license=MIT")
    ann.write({"data/a": "1"})
    assert ann.casm("add").stderr == ""
