"""What keeps a project's versions from gc, how that is shown, and letting go of them."""

from contextlib import chdir

import pytest

import cas_manifest as cas
from cas_manifest.cli import output
from cas_manifest.store.tags import files as tag_files
from tests.support.clones import Clone


def pin(clone, path, text):
    clone.write({path: text})
    [added] = clone.json("add", path)["paths"]
    return added["id"]


def forgotten(clone, *options):
    return {version["id"] for version in clone.json("forget", *options)["versions"]}


def surviving(clone, ids, *options):
    clone.collect(*options)
    return set(ids) & {found["id"] for found in clone.json("ls", *options)}


def test_gc_keeps_every_version_until_it_is_forgotten(ann):
    draft, final = pin(ann, "a", "draft"), pin(ann, "a", "final")
    ann.commit()
    preview = ann.casm("forget", "--dry-run")
    assert draft[:12] in preview.stdout and final[:12] not in preview.stdout
    assert "have not pushed with git are unknown" in preview.stderr
    assert "--yes" in ann.refusal("forget")
    assert surviving(ann, [draft, final]) == {draft, final}
    assert forgotten(ann, "--yes") == {draft}
    assert ann.json("gc", "--yes")["garbage"] == []  # The grace period starts now.
    assert surviving(ann, [draft, final]) == {final}
    assert pin(ann, "a", "draft") == draft
    assert surviving(ann, [draft]) == {draft}


def test_a_version_stays_whose_only_tag_also_kept_one_that_goes(ann):
    draft, other = pin(ann, "a", "draft"), pin(ann, "b", "B")
    lock = ann.read("casm.lock")
    ann.write({"casm.lock": lock.replace(draft, "removed")})  # A merge can give such a new lock.
    ann.commit()
    assert forgotten(ann, "--yes") == {draft}
    assert surviving(ann, [draft, other]) == {other}


def test_before_a_date_lets_go_of_old_commits_but_not_of_tips_or_later_uses(ann):
    ids = {}
    for text, day in [
        ("old", "01"),
        ("tagged", "02"),
        ("reused", "03"),
        ("x", "04"),
        ("reused", "20"),
    ]:
        ids[text] = pin(ann, "a", text)
        ann.commit(f"2026-01-{day}")
    ann.git("tag", "-am", "Release", "v1", "HEAD~3")
    ann.git("branch", "stale", "HEAD~1")
    ids["now"] = pin(ann, "a", "now")
    ann.commit("2026-01-21")
    ann.casm("push", "--all-commits")
    assert forgotten(ann, "-n", "--store", "origin") == set()
    assert forgotten(ann, "-y", "--store", "origin", "--before", "2026-01-20") == {ids["old"]}
    assert surviving(ann, ids.values(), "--store", "origin") == {*ids.values()} - {ids["old"]}
    assert surviving(ann, ids.values()) == {*ids.values()}
    assert "such as 2026-03-01" in ann.casm("forget", "--before", "1/2/26", code=2).stderr


def test_what_is_stashed_staged_or_in_another_work_tree_stays(ann, tmp_path):
    ann.git("worktree", "add", "-q", tmp_path / "side")
    pin(Clone(tmp_path / "side"), "a", "side")
    pin(ann, "a", "committed")
    ann.commit()
    for text in ("first stash", "second stash"):
        pin(ann, "a", text)
        ann.git("stash", "-q")
    pin(ann, "a", "staged")
    ann.git("add", "casm.lock")
    draft = pin(ann, "a", "draft")
    pin(ann, "a", "present")
    assert forgotten(ann, "-n") == {draft}


def test_the_commits_of_a_moved_project_and_both_sides_of_a_conflict_count(tmp_path):
    (top := Clone(tmp_path / "top")).git("init", "-qb", "main")
    for name in ("old", "other"):
        Clone(top.folder / name).casm("init", "--project", "--remote", f"r={tmp_path / 'r'}")
    old, other = Clone(top.folder / "old"), Clone(top.folder / "other")
    pin(other, "a", "other's")
    other.casm("push")
    ours, theirs = pin(old, "a", "ours"), pin(old, "a", "theirs")
    clean = old.read("casm.lock")
    old.write({"casm.lock": f'<<<<<<< HEAD\n"a" = "{ours}"\n=======\n{clean}>>>>>>> side\n'})
    top.commit()
    old.write({"casm.lock": clean})
    top.git("mv", "old", "new")
    latest = pin(new := Clone(top.folder / "new"), "a", "latest")
    top.commit()
    new.casm("push", "--all-commits")
    assert forgotten(new, "-y", "--store", "r") == set()
    assert len(surviving(new, [ours, theirs, latest], "--store", "r")) == 3


def test_what_changes_while_the_question_is_open_stays(ann, monkeypatch):
    draft, wanted = pin(ann, "a", "draft"), pin(ann, "a", "wanted")
    pin(ann, "a", "final")
    late = []
    monkeypatch.setattr(
        output, "confirm", lambda _: late.extend(pin(ann, "a", text) for text in ("late", "wanted"))
    )
    assert forgotten(ann) == {draft}
    assert surviving(ann, [draft, *late]) == {late[0], wanted}


def test_a_shallow_clone_forgets_nothing(ann, tmp_path):
    for text in "12":
        pin(ann, "a", text)
        ann.commit()
        ann.casm("push")
    shallow = ann.clone(tmp_path / "shallow", "--depth", "1")
    assert "git fetch --unshallow" in shallow.refusal("forget", "--yes", "--store", "origin")


@pytest.mark.parametrize("clone", ["stale", "one branch", "cut off"])
def test_a_clone_that_lacks_a_branch_forgets_nothing_on_the_remote(ann, tmp_path, clone):
    bob = ann.clone(tmp_path / "bob", *(["--single-branch"] if clone == "one branch" else []))
    ann.git("checkout", "-qb", "theirs")
    draft, _ = pin(ann, "a", "draft"), ann.casm("push")
    pin(ann, "a", "final")
    ann.commit()
    ann.git("tag", "-am", "First", "v1", "main")
    ann.casm("push")
    if clone == "one branch":  # git then has the commit, and no ref leads to it.
        bob.git("fetch", "-q", "--tags", "origin", "theirs")
    if clone == "cut off":
        bob.git("remote", "set-url", "origin", tmp_path / "gone")
    assert "unknown" in bob.refusal("forget", "--yes", "--store", "origin")
    bob.casm("forget", "--yes")  # Its own store is shared with nobody.
    bob.git("remote", "set-url", "origin", ann.folder)
    bob.git("remote", "set-branches", "origin", "*")
    bob.git("fetch", "-q", "--all", "--tags")
    assert forgotten(bob, "--yes", "--store", "origin") == {draft}


def test_ls_names_each_version_by_its_path(ann):
    ann.write({"raw/images/a": "1", "out/model": "2"})
    ann.casm("add", "raw/images", "out/model")
    rows = ann.casm("ls").stdout.splitlines()[1:]
    assert sorted(row.split()[0] for row in rows) == ["out/model", "raw/images"]


@pytest.mark.parametrize(
    "command", [["ls"], ["tag"], ["show", "a"], ["lineage", "a"], ["impact", "a"]]
)
def test_the_tags_of_locks_are_neither_shown_nor_read(ann, monkeypatch, command):
    ann.casm("tag", "a", pin(ann, "a", "A"))
    ann.casm("tag", "locks/door/key", "a")
    for text in "123":
        pin(ann, "b", text)
    keys, read_file = [], tag_files.read_file
    monkeypatch.setattr(
        tag_files, "read_file", lambda store, key: keys.append(key) or read_file(store, key)
    )
    shown = ann.casm(*command).stdout
    assert "Lock" not in shown and "lock-" not in shown
    assert tag_files.tag_key("locks/door/key") in keys
    assert not [key for key in keys if "lock-" in key]


def test_locks_are_listed_on_request_and_count_once_in_du_and_why(ann):
    first = pin(ann, "a", "A")
    for text in "12":
        pin(ann, "b", text)
    with chdir(ann.folder):
        assert len(cas.Tags(cas.open_store())) == 3
    assert len(ann.json("tag", "--all")) == len(ann.json("ls", "--type", "Lock")) == 3
    [(name, usage)] = ann.json("du")["tags"].items()
    assert name.endswith("/*") and usage["objects"] == 9
    assert len(ann.json("why", first, "--grace", "0")["routes"]) == 1


def test_a_retention_rule_outranks_forgetting_and_forget_says_so(ann):
    draft, final = pin(ann, "a", "draft"), pin(ann, "a", "final")
    ann.casm("retain", "locks/*", "--forever")
    assert "The rule 'locks/*' --forever still keeps" in ann.casm("forget", "--yes").stderr
    assert surviving(ann, [draft, final]) == {draft, final}


def test_gc_speaks_of_waste_in_packs_only_if_there_is_some(ann):
    ann.add({"data/a": "1"})
    ann.casm("put", "-", stdin="unwanted " * 1000)
    said = ann.casm("gc", "--grace", "0", "--yes").stdout
    assert "That freed" in said and "stays in packs" not in said
