"""Copying many tags, and keeping their last values."""

import pytest

import cas_manifest as cas
from cas_manifest import Tags, collect_garbage, mirror
from cas_manifest.errors import InvalidInputError, UnknownTagError
from cas_manifest.graph.names import resolve
from cas_manifest.store.tags import changing
from tests.support.artifacts import NO_GRACE, blob, flip_a_byte, ids_in, item
from tests.support.command import casm, casm_json


def versions(store, name, count, start=0):
    ids = [
        item(store, name, blob(store, f"{name} {n}".encode())) for n in range(start, start + count)
    ]
    for each in ids:
        Tags(store)[name] = each
    return ids


@pytest.fixture
def short_files(monkeypatch):
    monkeypatch.setattr(changing, "MOST_EVENTS", 3)
    monkeypatch.setattr(changing, "_EVENTS_TO_KEEP", 1)


def test_patterns_choose_tags(local, store):
    for name in ("prod/a", "prod/b/c", "dev/a", "odd[1]"):
        versions(local, name, 1)
    casm("copy", "prod/*", "--to", store.location, store=local)
    assert list(Tags(store)) == ["prod/a", "prod/b/c"]
    assert list(mirror(local, store, "odd[1]").tags) == ["odd[1]"]
    with pytest.raises(UnknownTagError, match="prd"):
        mirror(local, store, "prd/*")
    casm("copy", "--to", store.location, store=local, code=2)
    casm("copy", "--all", "--to", store.location, store=local)
    assert dict(Tags(store)) == dict(Tags(local))


@pytest.mark.slow
def test_a_conflict_or_damage_stops_no_other_tag(local, store):
    for name in "abc":
        versions(local, name, 1)
    theirs = versions(store, "a", 1, start=5)[0]
    local.delete(blob(local, b"b 0"))
    result = casm("copy", "--all", "--to", store.location, store=local, code=1)
    assert "does not follow" in result.stderr and "is not in" in result.stderr
    assert dict(Tags(store)) == {"a": cas.Ref(theirs), "c": Tags(local)["c"]}
    assert list(mirror(local, store, force=True).failed) == ["b"]
    assert Tags(store)["a"] == Tags(local)["a"]


@pytest.mark.parametrize("first_without", [False, True])
@pytest.mark.slow
def test_history_brings_the_old_values_that_are_left(local, store, short_files, first_without):
    ids = versions(local, "model", 6)
    collect_garbage(local, grace=NO_GRACE, keep_last=3)
    if first_without:
        mirror(local, store)
    assert not mirror(local, store, history=True).failed
    assert [event.id for event in Tags(store).history("model")] == ids[3:]
    ids += versions(local, "model", 4, start=6)
    mirror(local, store, history=True)
    assert [resolve(store, f"model~{n}").id for n in range(7)] == ids[:2:-1]
    collect_garbage(store, grace=NO_GRACE, keep_last=7)
    assert ids_in(store) == ids_in(local)


def test_a_corrupt_blob_stops_only_its_tag_and_a_lost_one_is_sent_again(local, store):
    for name in "abc":
        versions(local, name, 1)
    flip_a_byte(local, blob(local, b"b 0"))
    assert (list(mirror(local, store).failed), list(Tags(store))) == (["b"], ["a", "c"])
    store.delete(lost := blob(local, b"c 0"))
    assert mirror(local, store, "c").copied == {lost}


def test_a_full_mirror_fills_in_a_thin_one(local, store):
    versions(local, "model", 1)
    mirror(local, store, without=["parts"])
    mirror(local, store)
    assert ids_in(store) == ids_in(local)


@pytest.mark.slow
def test_keep_last_counts_different_values_of_live_tags(store, short_files):
    ids, dropped = versions(store, "model", 5), versions(store, "dropped", 2)
    del Tags(store)["dropped"]
    for each in (ids[3], ids[4], ids[3]):
        Tags(store)["model"] = each
    (route,) = cas.why(store, ids[2], grace=NO_GRACE, keep_last=3).routes
    assert (route.reason, route.tags) == ("retained", ("model~5",))
    assert "as model~5" in casm("why", ids[2], "--keep-last", 3, store=store).stdout
    assert not cas.why(store, ids[1], grace=NO_GRACE, keep_last=3)
    usage = casm_json("du", "--keep-last", 3, store=store)
    report = casm_json("gc", "--grace", 0, "--keep-last", 3, "--yes", store=store)
    assert ids_in(store) & {*ids, *dropped} == set(ids[2:])
    assert (usage["tags"]["model"]["objects"], usage["garbage"]) == (6, report["freed"])
    with pytest.raises(InvalidInputError, match="keep_last"):
        collect_garbage(store, keep_last=0)


def test_tags_of_erased_blobs_and_of_last_copies_stay_behind(local, make_store, caplog):
    versions(local, "model", 1)
    Tags(local)["raw"] = blob(local, b"raw")
    cas.erase(local, "raw", reason="r")
    archive = make_store()
    assert list(mirror(local, archive).tags) == ["model"] and "raw" in caplog.text
    cas.evict(local, "model", kept_in=archive)
    mirror(archive, local)
    assert cas.evict(local, "model", kept_in=archive).evicted
    assert len(mirror(archive, make_store(), "*", "last-copy/*").tags) == 2


@pytest.mark.parametrize("by_rule", [False, True])
def test_an_earlier_value_that_the_mirror_erased_stays_out_until_restored(
    local, make_store, by_rule
):
    old, new = blob(local, b"old"), blob(local, b"new")
    archive = make_store()
    Tags(local)["raw"] = old
    mirror(local, archive)
    cas.erase(archive, old, reason="r")
    Tags(local)["raw"] = new
    if by_rule:
        cas.Retention(local).add("raw", forever=True)
    report = mirror(local, archive, history=not by_rule)
    assert not report.failed and (by_rule or report.erased == {old})
    assert archive.exists(new) and not archive.exists(old)
    assert not mirror(local, archive, history=not by_rule, restore_erased=True).failed
    assert archive.exists(old)
