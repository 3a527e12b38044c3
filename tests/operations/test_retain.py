"""Retention rules: what they keep, and what gc, why, du, evict, erase and mirrors make of them."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cas_manifest as cas
from cas_manifest import Retention, Tags, collect_garbage
from cas_manifest.errors import BusyError, InvalidInputError, UnsafeCollectionError
from cas_manifest.operations import retain
from cas_manifest.store.collector import Collector
from cas_manifest.store.config import CONFIG, RULES
from cas_manifest.store.guards.guard import SWEEP, Holder
from cas_manifest.store.tags import changing
from cas_manifest.store.tags.files import TagEvent
from tests.support.artifacts import NO_GRACE, blob, ids_in, item, rewrite
from tests.support.command import CASM, casm, casm_json
from tests.support.faults import days_pass


def versions(store, tag, count):
    """Give `tag` so many values, each with a blob of its own. Returns their ids, oldest first."""
    ids = []
    for number in range(count):
        ids.append(cas.Json.dump(f"{tag} {number}", store).id)
        Tags(store)[tag] = ids[-1]
    return ids


def surviving(store, ids):
    collect_garbage(store, grace=NO_GRACE)
    assert cas.verify(store).ok
    present = ids_in(store)
    return [value for value in ids if value in present]


def set_days_ago(store, tag, value, days):
    event = TagEvent.new(value)._replace(time=datetime.now(UTC) - timedelta(days))
    with store.transaction() as tx:
        tx.set_tag(tag, value, lambda file: [event])


@pytest.fixture
def short_files(monkeypatch):
    monkeypatch.setattr(changing, "MOST_EVENTS", 3)
    monkeypatch.setattr(changing, "_EVENTS_TO_KEEP", 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "packed-s3"])
def test_a_gc_with_no_flags_on_another_machine_obeys_a_rule(make_store, kind, tmp_path):
    store = make_store(kind)
    model, scratch = versions(store, "prod/model", 3), versions(store, "scratch", 2)
    casm("retain", "prod/*", "--last", 2, store=store)
    casm("tag", "--delete", "prod/model", store=store)
    own = {name: str(tmp_path / name) for name in ("CASM_CACHE_DIR", "CASM_CONFIG_DIR")}
    for _ in range(2):  # The first removes the deleted tag's file.
        words = [*CASM, "gc", "--grace", "0", "--yes", "--store", store.location]
        subprocess.run(words, env=os.environ | own, check=True)
    assert ids_in(store) & {*model, *scratch} == {*model[1:], scratch[1]}
    with cas.SerializableRegistry(store, cas.BUILTINS).open("prod/model~2") as value:
        assert value == "prod/model 1"


@pytest.mark.parametrize("tag", ["prod/Model 1%", "prod/" + "é" * 200], ids=["short", "long"])
def test_a_rule_sees_the_whole_history_of_a_deleted_tag(store, short_files, tag):
    ids, others = versions(store, tag, 7), versions(store, "é" * 200, 2)
    assert list(Retention(store).add("prod/*", last=5).kept.values()) == ids[:1:-1]
    del Tags(store)[tag], Tags(store)["é" * 200]
    for _ in range(2):
        assert surviving(store, ids + others) == ids[2:]


CHANGES = st.tuples(st.sampled_from(["a/x", "a/y", "b"]), st.none() | st.integers(0, 4))
RULE = st.tuples(
    st.sampled_from(["a/*", "a/x", "*"]),
    st.sampled_from([(1, None), (2, None), (3, None), (None, 25), (2, 45), (None, None)]),
)


@pytest.mark.slow
@given(st.lists(st.one_of(CHANGES, CHANGES, CHANGES, RULE, st.just("gc")), min_size=8, max_size=25))
def test_gc_why_du_and_a_mirror_keep_what_a_model_of_the_rules_keeps(make_store, steps):
    store, mirror = make_store(), make_store()
    Tags(store)["other"] = item(store, "other")
    now, ended, rules, present = {}, {}, set(), set()  # `ended[tag][id]` is in days ago.

    def is_kept(value):
        for pattern, (last, days) in rules:
            for tag in (tag for tag in ended if tag.startswith(pattern.rstrip("*"))):
                ago = ended[tag].get(value)
                if ago is None:
                    continue
                newer = sum(other < ago for other in ended[tag].values())
                if not (last or days) or newer < (last or 0) or ago < (days or 0):
                    return True
        return value in now.values()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changing, "MOST_EVENTS", 3)
        patch.setattr(changing, "_EVENTS_TO_KEEP", 1)
        for ago, step in zip(range(10 * len(steps), -1, -10), [*steps, "gc"], strict=True):
            if step == "gc":
                kept = set(filter(is_kept, present))
                assert {value for value in present if cas.why(store, value, grace=NO_GRACE)} == kept
                assert not cas.mirror(store, mirror).failed
                assert cas.du(store).garbage == collect_garbage(store, grace=NO_GRACE).bytes
                assert set(surviving(store, present)) == kept == set(surviving(mirror, kept))
                present = kept
            elif isinstance(step[1], tuple):
                last, days = step[1]
                duration, forever = days and timedelta(days), not (last or days)
                Retention(store).add(step[0], last=last, duration=duration, forever=forever)
                rules.add(step)
            else:
                tag, value = step[0], None if step[1] is None else item(store, str(step[1]))
                if (old := now.get(tag)) != value:
                    set_days_ago(store, tag, value, ago)
                    ended.setdefault(tag, {}).update({old: ago, value: -1})
                    ended[tag].pop(None, None)
                    now[tag] = value
                present |= {value} - {None}


def test_a_duration_counts_from_when_the_tag_left_a_value_by_the_stores_clock(local):
    first, second, third = (item(local, name) for name in "123")
    for value, days in ((first, 900), (second, 500), (third, 300)):
        set_days_ago(local, "model", value, days)
    Retention(local).add("model", duration=timedelta(400))
    assert surviving(local, [first, second, third]) == [second, third]
    days_pass(local, 101)  # This machine's clock is now far behind the store's.
    Tags(local)["model"] = item(local, "4")
    days_pass(local, 500)
    assert surviving(local, [second, third]) == [third]
    days_pass(local, 502)
    assert surviving(local, [third]) == []


def test_rules_are_listed_add_up_and_are_removed(local):
    ids = versions(local, "prod/model", 3)
    assert casm("retain", store=local).stdout == "There are no rules.\n"
    first = casm("retain", "prod/*", "--forever", store=local)
    assert "keeps 3 versions" in first.stdout and "raised to format 3" in first.stderr
    for _ in range(2):
        second = casm("retain", "prod/*", "--last", 2, "--for", "1h30m", store=local)
        assert "'prod/*' --forever holds too" in second.stderr
    assert "No tag has" in casm("retain", "prdo/*", "--last", 1, store=local).stderr
    rules = casm_json("retain", store=local)
    assert [(rule["last"], rule["seconds"], rule["forever"]) for rule in rules] == [
        (None, None, True),
        (2, 5400, False),
        (1, None, False),
    ]
    row = casm("retain", store=local).stdout.splitlines()[2]
    assert row.startswith("'prod/*' --last 2 --for 90m") and rules[1]["by"] in row
    assert rules[1]["time"][:19] in row
    casm("retain", "prod/*", "--forever", "--delete", store=local)
    assert "has no rule" in casm("retain", "prod/*", "--forever", "-d", store=local, code=1).stderr
    assert [rule["last"] for rule in casm_json("retain", "prod/*", "-d", store=local)] == [2]
    assert surviving(local, ids) == ids[2:] and local.format == 3


def test_removing_a_rule_restarts_the_grace_period(store):
    ids = versions(store, "model", 2)
    Retention(store).add("model", forever=True)
    collect_garbage(store, grace=NO_GRACE)
    # A moment after every write so far, by the store's own clock.
    rewrite(store, ".cas/moment", b"\n")
    [moment] = (entry.modified for entry in store.backend.list(".cas/moment"))
    threading.Event().wait(1.1 if store.backend.remote else 0.02)
    Retention(store).remove("model")
    store.backend.now = lambda: moment + 60.001
    assert ids[0] not in collect_garbage(store, grace=timedelta(minutes=1)).garbage
    assert surviving(store, ids) == ids[1:]


@pytest.mark.parametrize(
    "words",
    [
        ["a"],
        ["--last", "1"],
        ["--delete"],
        ["a", "--last", "0"],
        ["a", "--for", "0"],
        ["a", "--for", "400"],
        ["a", "--forever", "--last", "2"],
        ["a", "b", "--forever"],
    ],
)
def test_wrong_usage_leaves_the_format_alone(local, words):
    casm("retain", *words, store=local, code=2)
    assert cas.open_store(local.location).format == 1


def test_wrong_arguments_are_refused(local):
    add = Retention(local).add
    wrong = [{}, {"last": 0}, {"duration": 400}, {"duration": NO_GRACE}]
    for pattern, options in [*(("a", each) for each in wrong), ("", {"last": 1}), (1, {"last": 1})]:
        with pytest.raises(InvalidInputError):
            add(pattern, **options)
    with local.writing(), pytest.raises(InvalidInputError, match="inside a write"):
        add("a", forever=True)
    assert local.format == 1


def test_versions_that_went_before_the_rule_are_named_and_stop_nothing(store):
    ids = versions(store, "model", 3)
    assert surviving(store, ids) == ids[2:]
    assert "gone: model~1, model~2." in casm("retain", "*", "--forever", store=store).stderr
    assert surviving(store, ids) == ids[2:] and not cas.du(store).missing


def test_a_version_lost_under_a_rule_fails_verify_and_stops_gc(local, make_store):
    lost, _ = versions(local, "model", 2)
    Retention(local).add("model", forever=True)
    cas.mirror(local, backup := make_store())
    local.delete(lost)
    assert cas.verify(local).hurt == {"model~1": lost}
    assert list(cas.mirror(local, make_store()).failed) == [lost]
    with pytest.raises(UnsafeCollectionError, match="model~1"):
        collect_garbage(local, grace=NO_GRACE)
    assert cas.verify(local, repair_from=backup).repaired == {lost}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: '{"rules": {}}',
        lambda text: text.replace('"last": 1', '"last": "1"'),
        lambda text: text.replace('"last": 1', '"last": null'),
        lambda text: text.replace('"last"', '"weekly": 4, "last"'),
        lambda text: text.replace('"rules"', '"holds": [], "rules"'),
    ],
)
def test_rules_that_cannot_be_understood_stop_gc_but_not_an_erasure(local, make_store, damage):
    ids = versions(local, "model", 2)
    Retention(local).add("model", last=1)
    rewrite(local, RULES, damaged := damage(local.backend.read(RULES).data.decode()).encode())
    with pytest.raises(UnsafeCollectionError, match=r"deleted nothing.*retention rules"):
        collect_garbage(local, grace=NO_GRACE)
    assert list(cas.verify(local).bad_tags) == [RULES] and ids[0] in ids_in(local)
    other = make_store()
    assert list(cas.mirror(local, other).failed) == [RULES]
    casm("retain", "x", "--forever", store=local, code=1)
    casm("evict", "model", "--kept-in", other.location, store=local, code=1)
    assert "not known whether" in cas.erase(local, "model", reason="a request").notes[0]
    assert local.backend.read(RULES).data == damaged


@pytest.mark.also_on("s3")
def test_rules_added_at_once_are_all_stored(store):
    def add(number):
        Retention(cas.open_store(store.location)).add(f"team{number}/*", forever=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert [rule.gone for rule in Retention(store).rules()] == [frozenset()] * 4


@pytest.mark.parametrize("step", ["survey", "prepare", "free"])
@pytest.mark.parametrize("has_rules", [False, True])
def test_a_rule_added_during_a_gc_keeps_a_version_or_says_it_is_gone(
    store, monkeypatch, step, has_rules
):
    old, _ = versions(store, "model", 2)
    if has_rules:
        Retention(store).add("other", last=1)
    waiting, original = threading.Event(), getattr(Collector, step)
    outwait, added = retain.outwait_collector, []

    def paused(*arguments):
        added.append(pool.submit(Retention(cas.open_store(store.location)).add, "*", forever=True))
        if step != "free":  # By then, gc keeps the new rule's writer out.
            assert waiting.wait(60)
        return original(*arguments)

    monkeypatch.setattr(retain, "outwait_collector", lambda *it: waiting.set() or outwait(*it))
    monkeypatch.setattr(Collector, step, paused)
    with ThreadPoolExecutor(1) as pool:
        collect_garbage(store, grace=NO_GRACE)
    monkeypatch.undo()
    report = added[0].result()
    assert ("model~1" in report.kept) == (surviving(store, [old]) == [old]) != bool(report.gone)
    if step != "survey":
        assert bool(report.gone) == (step == "free")


def test_a_dead_gc_fails_the_command_but_the_rule_holds(s3):
    ids = versions(s3, "model", 2)
    rewrite(s3, SWEEP, Holder.this_process().encode())
    with pytest.raises(BusyError, match=r"casm unlock.*is stored"):
        Retention(cas.open_store(s3.location, timeout=0.01)).add("model", forever=True)
    casm("unlock", "--yes", store=s3)
    assert surviving(s3, ids) == ids  # `s3` was opened before the format was raised.


@pytest.mark.parametrize("writes", range(3))
def test_an_interrupted_rule_is_absent_or_obeyed_and_can_be_added_again(local, writes):
    ids, dying = versions(local, "model", 2), cas.open_store(local.location)
    swap, left = dying.backend.swap, iter(range(writes))

    def swap_or_die(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return swap(*arguments)

    dying.backend.swap = swap_or_die
    with pytest.raises(KeyboardInterrupt):
        Retention(dying).add("model", forever=True)
    rules = Retention(local).rules()
    assert (len(rules), local.format) == [(0, 1), (0, 3), (1, 3)][writes]
    assert surviving(local, ids) == (ids if rules else ids[1:])
    assert Retention(local).add("model", forever=True).rule.gone == set(ids) - ids_in(local)


def test_erasing_packing_and_a_new_config_file_keep_format_3(store):
    ids, early = versions(store, "model", 2), cas.open_store(store.location)
    was_packed = early.packed
    Retention(store).add("model", forever=True)
    early.allow_erasures()
    assert (cas.open_store(store.location).format, store.packed) == (3, was_packed)
    cas.pack_store(early)
    assert json.loads(store.backend.read(CONFIG).data)["format"] == 3
    store.backend.delete([CONFIG])
    cas.pack_store(again := cas.open_store(store.location))
    assert (again.format, again.packed, surviving(again, ids)) == (3, True, ids)


def test_a_store_with_no_rules_is_never_asked_for_them(watched):
    store = watched.store
    requests = watched.during(lambda: surviving(store, versions(store, "model", 2)))
    assert requests and not any("retention" in request.target for request in requests)


def test_why_and_du_name_the_rule(local):
    data = blob(local, b"x" * 1000)
    tags = Tags(local)
    tags["prod/model"] = item(local, "old", data)
    tags["prod/model"], tags["other"] = item(local, "new"), item(local, "other")
    Retention(local).add("prod/*", last=2)
    rule = "'prod/*' --last 2"
    shown = casm("why", data, "--grace", 0, store=local).stdout
    assert shown.startswith(f"Kept by the rule {rule}, as prod/model~1:")
    assert casm_json("why", "prod/model", store=local)["rules"] == {rule: "prod/model"}
    assert f"(rule {rule})" in casm("du", "prod/model", store=local).stdout
    assert not cas.du(local, "other").rules
    usage = cas.du(local)
    assert (usage.tags["prod/model"].frees, usage.garbage, usage.rules[rule].objects) == (0, 0, 3)
    Retention(local).remove("prod/*")
    assert collect_garbage(local, grace=NO_GRACE).bytes == usage.rules[rule].frees > 1000


def test_evict_spares_what_a_rule_keeps_and_erase_says_that_it_overrides_it(store, make_store):
    [data], archive = versions(store, "data", 1), make_store()
    set_days_ago(store, "prod/model", item(store, "model", data), 90)
    set_days_ago(store, "prod/model", None, 80)
    cas.copy_closure(store, archive, "data")
    assert cas.evict(store, "data", kept_in=archive, dry_run=True).evicted
    Retention(store).add("prod/*", forever=True)
    rule, report = "'prod/*' --forever", cas.evict(store, "data", kept_in=archive)
    assert (report.evicted, list(report.spared)) == (set(), [f"the rule {rule}"])
    plan = casm("erase", "data", "--reason", "asked", "--dry-run", store=store).stdout
    assert f"This overrides the rule {rule}, which keeps them for prod/model~1." in plan
    erased = casm_json("erase", "data", "--reason", "asked", "--yes", store=store)
    assert erased["overrides"] == {rule: ["prod/model~1"]}
    assert surviving(store, [data, *erased["erased"]]) == [data]


def test_a_mirror_gets_the_rules_and_all_that_they_keep(local, store, short_files):
    early = versions(local, "prod/early", 1)
    cas.mirror(local, store)
    early, live, deleted = (versions(local, f"prod/{name}", 4) for name in ("early", "a", "b"))
    del Tags(local)["prod/early"], Tags(local)["prod/b"]
    Retention(local).add("prod/*", last=3)
    collect_garbage(local, grace=NO_GRACE)
    copy = ["copy", "--to", store.location]
    assert "Only a copy of all tags" in casm(*copy, "prod/*", store=local).stderr
    assert "would hold there" in casm(*copy, "--all", "--dry-run", store=local).stdout
    assert Retention(store).rules() == [] and store.format < 3
    for _ in range(2):
        assert "'prod/*' --last 3 holds there" in casm(*copy, "--all", store=local).stdout
        assert surviving(store, early + live + deleted) == early[1:] + live[1:] + deleted[1:]
    assert list(Tags(store)) == ["prod/a", "prod/early"]
    assert cas.show(store, "prod/b~3").id == deleted[1]


def test_a_mirror_that_would_not_keep_a_retained_version_says_so(local, make_store):
    mirror, (old, new) = make_store(), versions(local, "model", 2)
    Retention(local).add("model", forever=True)
    cas.copy_closure(local, mirror, new)
    Tags(mirror)["model"] = item(mirror, "its own")
    Tags(mirror)["model"] = new
    Tags(local)["model"] = item(local, "third")
    assert "another history" in cas.mirror(local, mirror).failed["model~2"]
    Tags(mirror)["kept"] = old
    assert not cas.mirror(local, mirror).failed
