from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cas_manifest as cas
from cas_manifest.errors import InvalidInputError, MissingObjectError, PathConflictError
from cas_manifest.operations.editing import merge as merging
from tests.support.folders import Script, change, put, value

names = st.sampled_from("ab")
leaves = st.sampled_from([b"1", b"2", Script(b"3"), "link"])
# No folder is empty, so that a tree is no more than its files.
items = st.recursive(leaves, lambda inner: st.dictionaries(names, inner, min_size=1), max_leaves=4)
trees = st.dictionaries(names, items)


def flat(tree, start=()):
    files = {}
    for name, item in tree.items():
        files |= flat(item, (*start, name)) if isinstance(item, dict) else {(*start, name): item}
    return files


def nested(files):
    tree = {}
    for (*parents, name), item in files.items():
        folder = tree
        for parent in parents:
            folder = folder.setdefault(parent, {})
        folder[name] = item
    return tree


def modelled(base, ours, theirs, prefer):
    """Merge dicts from each file's path to its content. Gives the tree, and the conflicts."""

    def at(side, start):
        return {path: item for path, item in side.items() if path[: len(start)] == start}

    base, ours, theirs = sides = list(map(flat, (base, ours, theirs)))
    preferred, merged, conflicts = theirs if prefer == "theirs" else ours, {}, set()
    for path in {*ours, *theirs}:
        old, a, b = (side.get(path) for side in sides)
        if a != old and b != old and a != b:
            conflicts.add(path)
        merged[path] = preferred.get(path) if path in conflicts else b if a == old else a
    for path in {*ours, *theirs}:
        old, a, b = (at(side, path) for side in sides)
        if a and b and (path in a) != (path in b) and old not in (a, b):  # a file against a folder
            conflicts = conflicts - {*a, *b} | {path}
            merged |= dict.fromkeys({*a, *b}) | at(preferred, path)
    files = {path: item for path, item in merged.items() if item is not None}
    return nested(files), tuple(sorted(map("/".join, conflicts)))


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples, 200))
@given(base=trees, ours=trees, theirs=trees, prefer=st.sampled_from([None, "ours", "theirs"]))
def test_a_merge_agrees_with_a_model(make_store, base, ours, theirs, prefer):
    store = make_store()
    start, mine, other = (put(store, tree) for tree in (base, ours, theirs))
    wanted, conflicts = modelled(base, ours, theirs, prefer)
    if conflicts and not prefer:
        with pytest.raises(PathConflictError) as caught:
            cas.merge(store, mine, other, base=start, tag="merged")
        assert caught.value.paths == conflicts
        assert "merged" not in cas.Tags(store)
        return
    report = cas.merge(store, mine, other, base=start, tag="merged", prefer=prefer)
    assert cas.verify(store, "merged").ok
    assert report.settled == conflicts
    # As after `rm`, a folder that both sides still have stays when the merge empties it.
    assert value(store, "merged") == put(store, with_shared_folders(wanted, ours, theirs))


def with_shared_folders(tree, ours, theirs):
    shared = (name for name in ours if type(ours[name]) is type(theirs.get(name)) is dict)
    return tree | {n: with_shared_folders(tree.get(n, {}), ours[n], theirs[n]) for n in shared}


def branched(store):
    """`data` has changed a, and `mine` has changed b."""
    put(store, {"old": b""}, "data")
    put(store, {"a": b"0", "b": b"0"}, "data", "mine")
    change(store, "data", a=b"1")
    change(store, "mine", b=b"1")


def test_later_merges_start_from_the_last_one_in_either_direction(store):
    branched(store)
    cas.merge(store, "data", "mine", tag="data", message="Take b")
    assert value(store, "data") == put(store, {"a": b"1", "b": b"1"})
    change(store, "mine", b=b"0")  # back to the very version that it began as
    cas.merge(store, "data", "mine", tag="data")
    assert value(store, "data") == put(store, {"a": b"1", "b": b"0"})
    change(store, "mine", c=b"1")
    cas.merge(store, "mine", "data", tag="mine")
    change(store, "data", a=b"2")
    change(store, "mine", c=b"2")
    cas.merge(store, "data", "mine", tag="data")
    assert value(store, "data") == put(store, {"a": b"2", "b": b"0", "c": b"2"})
    history = cas.Tags(store).history("data")
    assert [event.message for event in history] == [None] * 3 + ["Take b"] + [None] * 3
    assert not cas.merge(store, "data", "mine", tag="data").changed
    assert cas.Tags(store).history("data") == history


def test_a_merged_branch_does_not_make_its_old_start_the_base_of_another(local):
    put(local, {"a": b"0"}, "data", "early", "mine")
    base = change(local, "data", a=b"1").id
    cas.Tags(local)["mine"] = "data"
    change(local, "early", b=b"1")
    change(local, "mine", a=b"2")
    cas.merge(local, "data", "early", tag="data")
    assert cas.merge(local, "data", "mine", tag="data").base == base
    assert value(local, "data") == put(local, {"a": b"2", "b": b"1"})


def test_a_conflict_that_was_settled_for_us_does_not_come_back(local):
    branched(local)
    change(local, "data", b=b"ours")
    assert cas.merge(local, "data", "mine", tag="data", prefer="ours").settled == ("b",)
    change(local, "mine", c=b"1")
    cas.merge(local, "data", "mine", tag="data")
    assert value(local, "data") == put(local, {"a": b"1", "b": b"ours", "c": b"1"})


def test_a_third_tag_remembers_both_sides_in_any_store(local, make_store):
    branched(local)
    cas.merge(local, "data", "mine", tag="both")
    bases = {tag: value(local, tag) for tag in ("data", "mine")}
    change(local, "data", a=b"2")
    change(local, "mine", b=b"2")
    cas.mirror(local, other := make_store(), history=True)
    for tag, base in bases.items():
        assert cas.merge(other, "both", tag, tag="both").base == base
    assert value(other, "both") == put(other, {"a": b"2", "b": b"2"})


def test_a_tag_that_moved_in_two_stores_is_merged_and_copied_back_without_force(local, make_store):
    put(remote := make_store(), {"a": b"0", "b": b"0"}, "data")
    cas.copy_closure(remote, local, "data")
    for round_ in (b"1", b"2"):
        change(local, "data", a=round_)
        change(remote, "data", b=round_ * 2)
        cas.merge(local, "data", "data", source=remote, tag="data")
        cas.copy_closure(local, remote, "data")
        assert value(remote, "data") == put(local, {"a": round_, "b": round_ * 2})


def forced_over(store, other):
    put(other, {"theirs": b""}, "data")
    cas.Tags(store)["mine"] = "data"
    cas.copy_closure(other, store, "data", force=True)


def crossed(store, _):
    """Each takes the other's version, and they settle a conflict in different ways."""
    change(store, "data", b=b"2")
    cas.merge(store, "data", "data", tag="before")
    cas.merge(store, "data", "mine", tag="data", prefer="ours")
    cas.merge(store, "mine", "before", tag="mine", prefer="ours")


def made_anew(store, _):
    del cas.Tags(store)["mine"]
    put(store, {"unrelated": b""}, "mine")


@pytest.mark.parametrize("obscure", [forced_over, crossed, made_anew])
def test_a_base_that_the_histories_do_not_show_is_asked_for(local, make_store, obscure):
    branched(local)
    obscure(local, make_store())
    with pytest.raises(InvalidInputError, match="histories do not show .* --base"):
        cas.merge(local, "data", "mine", tag="data")


def test_no_older_version_stands_in_for_a_base_that_gc_took(local):
    branched(local)
    with pytest.raises(InvalidInputError, match="Only two tags"):
        cas.merge(local, "data", "mine~0", tag="data")
    cas.collect_garbage(local, grace=timedelta(0))
    with pytest.raises(MissingObjectError, match="The base, .* --base"):
        cas.merge(local, "data", "mine", tag="data")


def test_an_edit_during_a_merge_is_kept(local, monkeypatch):
    def after_an_edit(*arguments):
        monkeypatch.undo()
        change(local, "data", c=b"1")
        return merging.move_tag(*arguments)

    branched(local)
    monkeypatch.setattr(merging, "move_tag", after_an_edit)
    cas.merge(local, "data", "mine", tag="data")
    assert value(local, "data") == put(local, {"a": b"1", "b": b"1", "c": b"1"})


def test_a_merge_of_only_their_last_change_leaves_the_others_for_the_next(local):
    branched(local)
    change(local, "mine", c=b"1")
    cas.merge(local, "data", "mine", base="mine~1", tag="data")
    assert value(local, "data") == put(local, {"a": b"1", "b": b"0", "c": b"1"})
    cas.merge(local, "data", "mine", tag="data")
    assert value(local, "data") == put(local, {"a": b"1", "b": b"1", "c": b"1"})


def test_a_merge_that_was_undone_does_not_count_as_done(local):
    branched(local)
    merged = cas.merge(local, "data", "mine", tag="data")
    cas.Tags(local)["data"] = "data~1"
    for ours, theirs in (("data", "mine"), ("mine", "data")):
        with pytest.raises(InvalidInputError, match="histories do not show"):
            cas.merge(local, ours, theirs, tag=ours)
    assert cas.merge(local, "data", "mine", base=merged.base, tag="data").id == merged.id
    change(local, "mine", b=b"2")
    cas.merge(local, "data", "mine", tag="data")
    assert value(local, "data") == put(local, {"a": b"1", "b": b"2"})


def test_a_third_tag_is_not_replaced_while_it_would_still_claim_a_merged_branch(local):
    branched(local)
    cas.Tags(local)["other"] = "data"
    change(local, "other", c=b"1")
    cas.merge(local, "data", "mine", tag="trial")
    change(local, "mine", d=b"1")
    cas.merge(local, "data", "mine", tag="trial")
    with pytest.raises(InvalidInputError, match="neither side has"):
        cas.merge(local, "data", "other", tag="trial")
    del cas.Tags(local)["trial"]
    cas.merge(local, "data", "other", tag="trial")
    cas.merge(local, "trial", "mine", base="data~1", tag="trial")
    assert value(local, "trial") == put(local, dict.fromkeys("abcd", b"1"))
