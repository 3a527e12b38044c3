"""Notes: adding and finding them, and what copies, gc and earlier releases do with them."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cas_manifest as cas
from cas_manifest import Notes, Tags, collect_garbage, copy_closure, mirror, open_store
from cas_manifest.errors import FormatError, InvalidInputError, LimitError, MissingObjectError
from cas_manifest.graph.notes import current_notes, values_in
from cas_manifest.graph.shape_reader import ShapeReader
from cas_manifest.store.collector import Collector
from cas_manifest.store.notes import NOTES, read_notes
from tests.support.artifacts import NO_GRACE, blob, ids_in, item, rewrite
from tests.support.backends import on_released_stores
from tests.support.clones import Clone
from tests.support.command import CASM, casm, casm_json, release_1_1, release_1_2
from tests.support.histories import written


def stored_text(store):
    return b"".join(store.backend.read(entry.key).data for entry in store.backend.list(".cas/"))


def just_before(monkeypatch, owner, method, action):
    """Run `action` once, when `method` is next called."""
    original = getattr(owner, method)

    def delayed(*arguments):
        monkeypatch.setattr(owner, method, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, method, delayed)


@pytest.fixture
def data(store):
    """The id of a blob, which the tag `model` keeps through a manifest."""
    Tags(store)["model"] = item(store, "model", data := blob(store, b"data"))
    return data


@pytest.mark.also_on("s3")
def test_a_later_value_supersedes_and_messages_add_up(store, data):
    notes, before = Notes(store), ids_in(store)
    notes.add(data, {"license": "MIT", "owner": "ann"}, message="one")
    notes.add(data, {"license": "NC", "owner": None}, message="two")
    assert notes.values(data) == {"license": "NC"}
    assert [note.text for note in notes.current(data)] == ["one", "license=NC", "two"]
    assert (len(notes.history(data)), notes.values("model"), ids_in(store)) == (6, {}, before)


def test_a_note_wins_over_what_it_saw_from_a_clock_that_runs_ahead(store, data, monkeypatch):
    years_ahead = time.time_ns() + 10**17
    with monkeypatch.context() as skewed:
        skewed.setattr(time, "time_ns", lambda: years_ahead)
        Notes(store).add(data, {"license": "MIT"})
    Notes(store).add(data, {"license": "NC"})
    assert Notes(store).values(data) == {"license": "NC"}


def test_every_way_to_the_same_content_shows_the_same_notes(local, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("folder/a.csv", "b.csv"):
        (tmp_path / name).write_text("rows")
    casm("put", tmp_path / "folder", "--tag", "folder", store=local)
    casm("put", tmp_path / "b.csv", "--tag", "file", store=local)
    Tags(local)["output"] = written(local, "step", Tags(local)["file"])
    names = ["output", "file", "folder:a.csv", blob(local, b"rows")]
    for number, name in enumerate(names):
        Notes(local).add(name, {f"key{number}": "yes"})
    expected = {f"key{number}": "yes" for number in range(4)}
    assert [Notes(local).values(name) for name in names] == [expected] * 4
    assert [cas.show(local, name).notes for name in names] == [expected] * 4
    assert Notes(local).values("folder") == {}


@pytest.mark.parametrize(
    ("values", "message", "error", "words"),
    [
        ({"a b": "x"}, None, InvalidInputError, "cannot be a note's key"),
        ({"": "x"}, None, InvalidInputError, "cannot be a note's key"),
        ({"k" * 101: "x"}, None, InvalidInputError, "up to 100"),
        ({"n": 0}, None, InvalidInputError, "must be text, not int"),
        ({"k": "x" * 10_001}, None, LimitError, "10,000"),
        ({"good": "x", "licence": None}, None, InvalidInputError, "no note 'licence' to retract"),
        ({"good": "x"}, " ", InvalidInputError, "blank"),
        ("license=MIT", None, InvalidInputError, "a dict"),
        ({}, None, InvalidInputError, "at least one"),
    ],
)
def test_a_refused_note_writes_nothing(local, values, message, error, words):
    with pytest.raises(error, match=words):
        Notes(local).add(blob(local, b"data"), values, message=message)
    assert read_notes(local) == {}


@pytest.mark.slow
def test_a_note_on_a_checkpoint_says_how_to_reach_later_ones(local):
    with cas.record_run(local, "train") as run:
        run.checkpoint("state", 1, tag="last")
    advice = casm("note", "last", "license=NC", store=local).stderr
    assert not casm(*advice.split("`")[1].split()[1:3], "license=NC", store=local).stderr
    with cas.record_run(local, "train") as run:
        run.load("start", "last")
        run.checkpoint("state", 2, tag="last")
    assert "license=NC" in casm("note", "last", "--upstream", store=local).stdout


def test_an_absent_object_takes_no_note(local):
    assert "a" * 64 in casm("note", "a" * 64, "k=v", store=local, code=1).stderr


def test_secrets_are_hidden_and_control_codes_are_escaped(store, data):
    secret = "".join(random.Random(1).choices("abcdef0123456789XYZ", k=24))
    words = [f"api_token={secret}", f"url=https://ann:{secret}@example.com", "-m", "a\x1b[2J\nb"]
    assert "seems to hold a secret" in casm("note", data, *words, store=store).stderr
    casm("tag", "new", data, "-m", f"password={secret} \x1b[2J", store=store)
    assert secret.encode() not in stored_text(store)
    for command in (["note", data], ["show", data], ["tag", "new", "--log"]):
        shown = casm(*command, store=store).stdout
        assert "\\x1b[2J" in shown
        assert "\x1b" not in shown


def test_the_command_adds_lists_and_erases(store, data):
    assert casm("note", "model", store=store).stdout == "model has no notes.\n"
    casm("note", "model", "url=a=b", "owner=ann", "-m", "Approved.", store=store)
    casm("note", "model", "owner=", store=store)
    url, message = casm_json("note", "model", store=store)
    assert (url["key"], url["value"], message["key"]) == ("url", "a=b", None)
    assert "notes    url=a=b\nmessage  Approved. (" in casm("show", "model", store=store).stdout
    casm("note", "model", "--erase", message["token"][:8], store=store)
    lines = casm("note", "model", "--log", store=store).stdout.splitlines()[1:]
    texts = [line.rpartition("  ")[2] for line in lines]
    assert texts == ["url=a=b", "owner=ann", "(erased)", "(owner retracted)"]
    assert all(url["by"] in line and url["time"][:10] in line for line in lines)
    casm("note", "model", "--erase", "", store=store, code=1)
    casm("note", "model", "k=v", "--log", store=store, code=2)
    casm("note", "model", "no-sign", store=store, code=2)


def test_where_finds_notes(local, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("folder/inner", "file"):
        (tmp_path / name).write_text(name)
    for name in ("folder", "file"):
        casm("put", tmp_path / name, "--tag", name, store=local)
    tags, notes = Tags(local), Notes(local)
    tags["model"] = written(local, "train", 1, inputs={"data": tags["file"]})
    notes.add("file", {"license": "NC", "name": "noted", "score": "10", "version": "1.10"})
    notes.add("model", {"license": "MIT", "score": "9"})
    [inner] = notes.add("folder:inner", {"license": "GPL"})

    def listed(condition):
        lines = casm("ls", "--where", condition, store=local).stdout.splitlines()[1:]
        return sorted(line.split()[0] for line in lines)

    assert listed("license=NC") == listed("notes.name=noted") == listed("score>9.5") == ["file"]
    assert listed("license=MIT") == listed("run.inputs.data.license=NC") == ["model"]
    assert listed("version=1.1") == listed("license=none") == []
    assert cas.find(local, where={"license": "GPL"}).ids == [inner.subject]
    assert len(listed("license=GPL")) == 1
    (tmp_path / "folder" / "sub").mkdir()
    (tmp_path / "folder" / "sub" / "deep").write_text("deep")
    casm("put", tmp_path / "folder", "--tag", "folder", store=local)
    notes.add("folder:sub", {"license": "BSD"})
    assert len(listed("license=BSD")) == 1
    [run] = casm_json("runs", "--where", "inputs.data.license=NC", store=local)
    assert run["step"] == "train"


@pytest.mark.also_on("s3")
@pytest.mark.parametrize("copy", [copy_closure, mirror])
def test_a_copy_unites_notes_though_every_object_is_there(store, data, make_store, copy):
    copy(store, other := make_store(), "model")
    Notes(store).add(data, {"license": "NC"})
    Notes(store).add(blob(store, b"not copied"), {"private": "yes"})
    Notes(other).add(data, {"owner": "bo"})
    assert copy(store, other, "model", dry_run=True).notes == 1
    assert Notes(other).values(data) == {"owner": "bo"}
    assert [copy(store, other, "model").notes for _ in range(2)] == [1, 0]
    assert copy(other, store, "model").notes == 1
    assert read_notes(other) == read_notes(store, [data])
    assert Notes(other).values(data) == {"license": "NC", "owner": "bo"}


def test_a_thin_copy_has_the_notes_of_what_it_leaves_out_even_after_gc(store, data, make_store):
    Notes(store).add(data, {"license": "NC"})
    thin = make_store()
    assert copy_closure(store, thin, "model", without="parts").omitted == {data}
    collect_garbage(thin, grace=NO_GRACE)
    Notes(thin).add(data, {"owner": "bo"})
    assert Notes(thin).values(data) == {"license": "NC", "owner": "bo"}


def test_notes_arrive_before_the_tag(store, data, make_store, monkeypatch):
    Notes(store).add(data, {"license": "NC"})
    other, seen = make_store(), []
    just_before(
        monkeypatch, cas.operations.tag.TagMove, "make", lambda: seen.extend(read_notes(other))
    )
    copy_closure(store, other, "model")
    assert seen == [data]


def test_push_and_pull_carry_notes(tmp_path, local):
    ann = Clone.start(tmp_path / "ann", "--remote", f"origin={local.location}")
    ann.add({"rows.csv": "rows"})
    ann.commit()
    ann.casm("push")
    (bo := ann.clone(tmp_path / "bo")).casm("pull")
    ann.casm("note", "git:HEAD:rows.csv", "license=NC")
    assert "0 objects (0 B) and 1 note to" in ann.casm("push").stdout
    assert bo.json("pull")["notes"] == 1
    assert bo.json("show", "git:HEAD:rows.csv")["notes"] == {"license": "NC"}


@pytest.mark.also_on("s3")
def test_erased_text_leaves_a_mirror_and_never_comes_back(store, data, make_store):
    Notes(store).add(data, {"patient_7": "Ann Lee"})
    Notes(store).add(data, {"patient_7": "Bo Kim", "license": "MIT"})
    mirror(store, other := make_store())
    assert len(Notes(store).erase(data, "patient_7")) == 2
    assert mirror(other, store).notes == 0
    assert mirror(store, other).notes == 2
    for place in (store, other):
        assert not any(text in stored_text(place) for text in (b"patient_7", b"Ann Lee", b"Bo Kim"))
        assert Notes(place).values(data) == {"license": "MIT"}


def test_erasing_an_artifact_says_that_its_notes_stay(local):
    Notes(local).add(data := blob(local, b"data"), {"patient": "Ann Lee"})
    assert f"--erase KEY`, on: {data[:12]}" in "".join(cas.erase(local, data, reason="law").notes)
    Notes(local).erase(data, "patient")
    assert b"Ann Lee" not in stored_text(local)


def test_an_erasure_outlives_its_subject(store, data, make_store):
    Notes(store).add(data, {"license": "MIT"})
    [note] = Notes(store).add(data, {"license": "ask Ann Lee"})
    mirror(store, other := make_store())
    Notes(store).erase(data, note.token)
    assert Notes(store).values(data) == {}  # MIT was superseded, and stays so.
    del Tags(store)["model"]
    Tags(store)["unrelated"] = blob(store, b"unrelated")
    assert data in collect_garbage(store, grace=NO_GRACE).garbage
    copy_closure(other, store, data)
    mirror(store, other)
    for place in (store, other):
        assert b"Ann Lee" not in stored_text(place)
        assert Notes(place).values(data) == {}


def test_values_from_two_stores_both_hold_until_one_is_chosen(local, make_store):
    data, other = blob(local, b"data"), make_store()
    Tags(local)["model"] = written(local, "train", 1, inputs={"data": cas.Ref(data)})
    Notes(local).add(data, {"license": "unknown"})
    mirror(local, other)
    Notes(other).add(data, {"license": "NC", "owner": "ann"})
    Notes(local).add(data, {"license": "MIT", "owner": "ann"})  # This is later by the clock.
    said = casm("copy", "model", "--to", other.location, store=local).stderr
    assert "license=NC, license=MIT" in said.replace(" and", ",") and "owner" not in said
    assert Notes(other).values(data) == {"license": "NC | MIT", "owner": "ann"}
    assert "disagree" in casm("note", data, store=other).stderr
    assert cas.find(other, where={"license": "NC"}).ids == [data]
    assert not cas.check_lineage(other, "model", require={"license": "MIT"})
    Notes(other).add(data, {"license": "MIT"})
    assert "disagree" not in casm("copy", "model", "--to", local.location, store=other).stderr
    for place in (local, other):
        assert cas.check_lineage(place, "model", require={"license": "MIT"})


def test_rivals_in_one_store_make_no_conflict(s3, monkeypatch):
    data, other = blob(s3, b"data"), Notes(open_store(s3.location))
    just_before(monkeypatch, s3.backend, "swap", lambda: other.add(data, {"license": "MIT"}))
    Notes(s3).add(data, {"license": "NC"})
    assert other.values(data) == {"license": "NC"}


def test_a_note_whose_answer_was_lost_is_written_once(local, monkeypatch):
    data, swap = blob(local, b"data"), local.backend.swap
    Notes(local).add(data, {"k": "v"})
    monkeypatch.setattr(local.backend, "swap", lambda *arguments: swap(*arguments) and False)
    Notes(local).add(data, {"k": None}, message="Once.")
    assert [note.text for note in Notes(local).history(data)] == ["k=v", "(k retracted)", "Once."]


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from(["add", "erase", "copy"]), st.integers(0, 5))))
def test_stores_agree_once_each_has_copied_to_the_others(make_store, actions):
    stores = [make_store() for _ in range(3)]
    [data], added, erased = {blob(store, b"data") for store in stores}, set(), set()
    for action, number in actions[:12]:
        notes = Notes(store := stores[number % 3])
        if action == "add":
            added.add(notes.add(data, {f"key{number % 2}": "value"})[0].token)
        elif action == "copy":
            copy_closure(store, stores[number // 2], data)
        elif history := notes.history(data):
            erased.add(notes.erase(data, history[number % len(history)].token)[0].token)
    for source, destination in ((0, 1), (1, 2), (2, 0), (2, 1)):
        copy_closure(stores[source], stores[destination], data)
    first, *others = (Notes(store).history(data) for store in stores)
    assert others == [first, first]
    assert {note.token: note.is_erased for note in first} == {key: key in erased for key in added}


@pytest.mark.also_on("s3", "packed")
def test_gc_drops_only_the_notes_whose_subject_is_gone(store, data):
    garbage, deleted, lost = (blob(store, text) for text in (b"garbage", b"deleted", b"lost"))
    Tags(store)["damaged"] = item(store, "damaged", lost)
    for subject in (data, garbage, deleted, lost):
        Notes(store).add(subject, {"k": "v"})
    store.delete(deleted)
    store.delete(lost)
    collect_garbage(store, grace=NO_GRACE, allow_missing=True, dry_run=True)
    assert len(read_notes(store)) == 4
    collect_garbage(store, grace=NO_GRACE, allow_missing=True)
    assert set(read_notes(store)) == {data, lost, deleted}  # What was lost may refer to anything.
    del Tags(store)["damaged"]
    collect_garbage(store, grace=NO_GRACE)
    assert set(read_notes(store)) == {data}


@pytest.mark.also_on("s3")
def test_a_subject_that_returns_during_gc_keeps_its_notes(store, data, monkeypatch):
    Notes(store).add(returning := blob(store, b"returning"), {"k": "v"})
    store.delete(returning)
    other = open_store(store.location)
    just_before(monkeypatch, Collector, "prepare", lambda: blob(other, b"returning"))
    collect_garbage(store, grace=NO_GRACE)
    assert Notes(store).values(returning) == {"k": "v"}


def test_gc_spares_the_subject_of_a_note_that_is_being_written(s3, monkeypatch):
    Tags(s3)["kept"], subject = blob(s3, b"kept"), blob(s3, b"untagged")
    other = open_store(s3.location)
    just_before(monkeypatch, s3.backend, "swap", lambda: collect_garbage(other, grace=NO_GRACE))
    Notes(s3).add(subject, {"k": "v"})
    assert Notes(s3).values(subject) == {"k": "v"}


def test_a_note_written_while_gc_rewrites_its_file_stays(s3, monkeypatch):
    Tags(s3)["kept"], garbage = blob(s3, b"3"), blob(s3, b"4")
    assert garbage[0] == Tags(s3)["kept"].hash_str[0]
    Notes(s3).add(garbage, {"k": "v"})
    other = Notes(open_store(s3.location))

    def write_before_the_swap():
        just_before(monkeypatch, s3.backend, "swap", lambda: other.add("kept", {"k": "v"}))

    just_before(monkeypatch, Collector, "drop_notes", write_before_the_swap)
    collect_garbage(s3, grace=NO_GRACE)
    assert (other.values("kept"), len(read_notes(s3))) == ({"k": "v"}, 1)


def test_a_note_on_what_gc_has_just_taken_is_refused(store, data, monkeypatch):
    garbage, other = blob(store, b"garbage"), open_store(store.location)
    just_before(monkeypatch, store, "transaction", lambda: collect_garbage(other, grace=NO_GRACE))
    with pytest.raises(MissingObjectError):
        Notes(store).add(garbage, {"k": "v"})


@pytest.mark.also_on("s3")
def test_writers_at_once_lose_nothing(store, data):
    def write(number):
        Notes(open_store(store.location)).add(data, {f"key{number}": "v"})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    assert len(Notes(store).values(data)) == 8


WRITE_AND_COLLECT = """
import io, os, sys, uuid, datetime, cas_manifest as cas
store = cas.open_store(sys.argv[1])
while True:
    key = uuid.uuid4().hex
    with store.writing():
        for _ in range(8):
            cas.Notes(store).add(store.put(io.BytesIO(os.urandom(8))), {"garbage": "yes"})
    cas.Notes(store).add("kept", {key: "yes"})
    print(key, flush=True)
    cas.collect_garbage(store, grace=datetime.timedelta(0))
"""


@pytest.mark.slow
def test_killed_writers_and_collectors_lose_no_note(local):
    Tags(local)["kept"] = kept = blob(local, b"kept")
    command, chance = [sys.executable, "-c", WRITE_AND_COLLECT, local.location], random.Random(1)
    confirmed = set()
    for _ in range(4):
        pair = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        for process in pair:
            confirmed.add(process.stdout.readline().strip())
            time.sleep(chance.random() / 5)
            process.kill()
            confirmed.update(process.stdout.read().split())
            process.stdout.close()
        assert [process.wait() for process in pair] == [-signal.SIGKILL] * 2
    collect_garbage(local, grace=NO_GRACE)
    assert confirmed <= Notes(local).values(kept).keys()
    assert set(read_notes(local)) == {kept}


def test_damaged_notes_are_reported_and_never_overwritten(store, data):
    Notes(store).add(data, {"k": "v"})
    rewrite(store, key := NOTES + data[0], b'{"notes": [{"subj')
    for action in (Notes(store).values, lambda name: Notes(store).add(name, {"k": "v"})):
        with pytest.raises(FormatError, match=key):
            action(data)
    assert key in casm("verify", store=store, code=1).stdout
    assert cas.show(store, data).notes is None
    garbage = blob(store, b"garbage")
    assert collect_garbage(store, grace=NO_GRACE).garbage == {garbage}
    assert store.backend.read(key).data == b'{"notes": [{"subj'


def test_reading_an_artifact_does_not_look_at_notes(watched, tmp_path):
    store = watched.store
    Tags(store)["value"] = cas.Json.dump([1], store)
    Notes(store).add("value", {"k": "v"})

    def read():
        casm("get", "value", tmp_path / "value.json", store=store)
        casm("path", "value", store=store)
        with cas.SerializableRegistry(store, cas.BUILTINS).open("value") as value:
            assert value == [1]

    assert {"notes" in request.target for request in watched.during(read)} == {False}


@pytest.mark.slow
def test_the_notes_of_many_objects_cost_17_requests(watched, local):
    ids = [blob(local, b"%d" % number) for number in range(200)]
    for oid in ids:
        Notes(local).add(oid, {"of": oid[:6]})
    copy_closure(local, watched.store, ids)
    shapes, found = ShapeReader(local), {}
    bill = watched.bill(lambda: found.update(current_notes(watched.store, ids, shapes.node)))
    assert bill == {"LIST": 1, "GET": 16}
    assert [values_in(found[oid]) for oid in ids] == [{"of": oid[:6]} for oid in ids]


def test_the_author_is_gits_identity_where_there_is_one(tmp_path, local, monkeypatch):
    for variable in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(variable, str(tmp_path / "none"))
    for variable in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"):
        monkeypatch.delenv(variable, raising=False)
    inside, outside, data = Clone(tmp_path / "in"), Clone(tmp_path / "out"), blob(local, b"data")
    inside.git("init", "-q")
    inside.git("config", "user.name", "Zoë Lee")
    inside.git("config", "user.email", "zoe@example.com")
    inside.casm("tag", "t", data, store=local)
    [note], [event] = inside.json("note", "t", "k=v", store=local), Tags(local).history("t")
    assert note["by"] == event.by == "Zoë Lee <zoe@example.com>"
    [note] = outside.json("note", "t", "k=v", store=local)
    assert note["by"] == cas.support.waiting.user_at_host()


def test_a_git_that_hangs_does_not_stop_a_write(local, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "config")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    monkeypatch.setattr("cas_manifest.support.git._SECONDS_FOR_A_NAME", 0.1)
    monkeypatch.chdir(tmp_path)
    [note] = Notes(local).add(blob(local, b"data"), {"k": "v"})
    assert note.by == cas.support.waiting.user_at_host()


@pytest.mark.slow
def test_gits_settings_are_no_input_of_a_watched_command(local, tmp_path, monkeypatch):
    (settings := tmp_path / "me.txt").write_text("[user]\nname = Zoe\nemail = zoe@example.com\n")
    for variable in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"):
        monkeypatch.delenv(variable, raising=False)
    (project := Clone(tmp_path / "project")).git("init", "-q")
    project.git("config", "include.path", str(settings))
    tag = [*CASM, "--store", local.location, "tag", "t", blob(local, b"data")]
    said = project.casm("run", "--watch", "--", *tag, store=local)
    assert "Watched" in said.stderr and "me.txt" not in said.stderr
    assert Tags(local).history("t")[0].by == "Zoe <zoe@example.com>"


MESSAGE = "50%2f/50% split, ~ café\nand more"


@pytest.mark.also_on("s3")
def test_a_tags_message_survives_copies_and_gc(store, data, make_store):
    def messages(place):
        return [event["message"] for event in casm_json("tag", "t", "--log", store=place)]

    other = make_store()
    Tags(other)["t"] = blob(other, b"rival")
    casm("tag", "t", data, "-m", MESSAGE, "--expect", "", store=store)
    assert "not recorded" in casm("tag", "t", data, "-m", "Again.", store=store).stderr
    copy_closure(store, other, "t", force=True)
    Tags(store).set("t", "model", message="Moved.")
    copy_closure(store, other, "t")
    assert messages(other) == [None, MESSAGE, "Moved."]
    casm("tag", "t", "--delete", "-m", "Done.", store=store)
    collect_garbage(store, grace=NO_GRACE)
    assert messages(store) == [MESSAGE, "Moved.", "Done."]
    casm("tag", "t", "-m", "No change.", store=store, code=2)
    assert "1,000" in casm("tag", "t", data, "-m", "x" * 1001, store=store, code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", [release_1_1, release_1_2])
@on_released_stores
def test_earlier_releases_lose_no_note_and_no_message(release, store, data, make_store, tmp_path):
    released, other = release(tmp_path), make_store()
    Notes(store).add(data, {"license": "NC"})
    Tags(store).set("t", data, message=MESSAGE)
    for words in (
        ["tag", "t", "model"],
        ["copy", "t", "--history", "--to", other.location],
        ["tag", "t", "--delete"],
        ["gc", "--grace", "0", "--yes"],
        ["pack"],
        ["verify"],
    ):
        released("--store", store.location, *words)
    assert Notes(open_store(store.location)).values(data) == {"license": "NC"}
    assert Tags(store).history("t")[0].message == Tags(other).history("t")[0].message == MESSAGE
