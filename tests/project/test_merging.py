"""`casm merge PATH`, after git has joined two branches that both changed a pinned path."""

import pytest

pytestmark = pytest.mark.slow


def diverge(ann, base, ours, theirs):
    ann.add(base)
    ann.commit()
    ann.git("checkout", "-qb", "more")
    ann.add(theirs)
    ann.commit()
    ann.git("checkout", "-q", "main")
    ann.casm("checkout")
    ann.add(ours)
    ann.commit()


@pytest.mark.parametrize(
    "joining",
    [["merge", "--no-edit"], ["merge", "--no-commit"], ["rebase"]],
    ids=" ".join,
)
def test_the_base_comes_from_git(ann, joining):
    diverge(ann, {"data/a": "0", "data/b": "0"}, {"data/a": "ours"}, {"data/b": "theirs"})
    ann.git(*joining, "more")
    assert "casm merge PATH" in ann.refusal("checkout")
    ann.casm("merge", "data")
    ann.casm("gc", "--grace", "0", "--yes")
    ann.casm("checkout")
    assert (ann.read("data/a"), ann.read("data/b")) == ("ours", "theirs")
    assert ann.read("casm.lock").count('"data" =') == 1
    assert ann.json("add")["paths"][0]["state"] == "unchanged"
    assert "no conflict" in ann.refusal("merge", "data")


def test_conflicts_change_nothing_and_each_path_is_settled_alone(ann):
    sides = ({"data/a": text, "file": text} for text in ("base", "ours", "theirs"))
    diverge(ann, *sides)
    ann.git("merge", "--no-edit", "more")
    before = ann.read("casm.lock")
    assert "conflict  a" in ann.refusal("merge", "data")
    assert "cannot be merged" in ann.refusal("merge", "file")
    assert ann.read("casm.lock") == before
    ann.casm("merge", "data", "--prefer", "theirs")
    ann.casm("merge", "file", "--prefer", "ours")
    ann.casm("checkout")
    assert (ann.read("data/a"), ann.read("file")) == ("theirs", "ours")


def test_where_git_shows_no_base_it_is_asked_for(ann):
    diverge(ann, {"data/a": "0"}, {"data/a": "ours"}, {"data/b": "theirs"})
    ann.git("cherry-pick", "more")
    assert "--base git:REV:data" in ann.refusal("merge", "data")
    ann.casm("merge", "data", "--base", "git:more~1:data")
    ann.casm("checkout")
    assert (ann.read("data/a"), ann.read("data/b")) == ("ours", "theirs")


def test_a_colleagues_version_is_fetched(ann, tmp_path):
    ann.add({"data/a": "0"})
    ann.commit()
    ann.casm("push")
    bob = ann.clone(tmp_path / "bob")
    bob.casm("pull")
    for clone in (ann, bob):
        clone.add({f"data/{clone.folder.name}": clone.folder.name})
        clone.commit()
    ann.casm("push")
    bob.git("pull", "-q", "--no-rebase", "--no-edit")
    assert "--from REMOTE" in bob.refusal("merge", "data")
    bob.casm("merge", "data", "--from", "origin")
    bob.casm("checkout")
    assert [bob.read(f"data/{name}") for name in ("a", "ann", "bob")] == ["0", "ann", "bob"]
