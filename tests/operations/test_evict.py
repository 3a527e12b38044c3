"""Evicting: bytes go from here only when another store is known to keep them."""

import random

import pytest

import cas_manifest as cas
from cas_manifest import Directory, File, Tags, collect_garbage, copy_closure, evict, verify
from cas_manifest.errors import IntegrityError, InvalidInputError, MissingObjectError, OmittedError
from cas_manifest.store.tags import changing
from tests.support.artifacts import NO_GRACE, blob, flip_a_byte, id_of, ids_in, room_taken
from tests.support.command import casm, casm_json

pytestmark = pytest.mark.also_on("packed")
FILES = {"large": random.Random(0).randbytes(600_000), "small": b"small" * 100}
IDS = set(map(id_of, FILES.values()))


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.fixture
def there(store, make_store, folder):
    Tags(store)["data"] = Directory.dump(folder, store)
    copy_closure(store, other := make_store("packed"), "data")
    return other


def test_it_frees_the_bytes_keeps_the_copy_and_a_copy_back_restores(store, there):
    room = room_taken(store)
    plan = evict(store, "data", kept_in=there, dry_run=True)
    assert (room_taken(store), list(Tags(there))) == (room, ["data"])
    report = evict(store, "data", kept_in=there)
    assert report.evicted == plan.evicted == IDS and report.freed == room - room_taken(store)
    assert abs(plan.freed - report.freed) < 100
    assert not collect_garbage(store, grace=NO_GRACE).garbage
    assert (verify(store).ok, verify(store).evicted) == (True, IDS)
    assert "EVICTED" in str(cas.lineage(store, "data"))
    with pytest.raises(OmittedError, match=f"evicted .* kept in {there.location}"):
        store.open(min(IDS))

    del Tags(there)["data"]
    assert not collect_garbage(there, grace=NO_GRACE).garbage
    copy_closure(there, store, Tags(store)["data"])
    assert (ids_in(store) > IDS, store.objects.absences.read()) == (True, {})


@pytest.mark.parametrize("fault", ["absent", "corrupt", "evicted"])
@pytest.mark.slow
def test_a_copy_that_is_not_whole_stops_it(store, there, make_store, fault):
    if fault == "evicted":
        copy_closure(there, third := make_store(), "data")
        evict(there, "data", kept_in=third)
    else:
        (flip_a_byte if fault == "corrupt" else cas.Store.delete)(there, id_of(FILES["large"]))
    with pytest.raises((MissingObjectError, IntegrityError), match="Nothing was evicted"):
        evict(store, "data", kept_in=there)
    assert ids_in(store) > IDS


def test_it_spares_another_tags_own_value_but_not_an_input(store, there, folder):
    Tags(store)["other"] = File.dump(folder / "small", store)
    with cas.record_run(store, "train", source=False) as run:
        run.use("data", "data")
        run.save("model", [1], tag="model")
    report = casm_json("evict", "data", "--kept-in", there.location, store=store)
    assert report["evicted"] == [id_of(FILES["large"])]
    assert report["spared"] == {"other": [id_of(FILES["small"])]}


def test_it_spares_what_an_open_run_uses(store, there):
    with cas.record_run(store, "train", source=False) as run:
        run.use("data", "data")
        assert evict(store, "data", kept_in=there).spared == {"(work in progress)": IDS}
    assert ids_in(store) > IDS


@pytest.mark.slow
def test_the_keeper_of_a_last_copy_does_not_evict_it(store, there, make_store):
    evict(store, "data", kept_in=there)
    copy_closure(there, third := make_store(), "data")
    assert (
        "Spared 2 blobs for last-copy/"
        in casm("evict", "data", "--kept-in", third.location, store=there).stdout
    )
    with pytest.raises(InvalidInputError, match="another store"):
        evict(there, "data", kept_in=cas.open_store(there.location))


@pytest.mark.slow
def test_one_file_or_a_tagged_blob_can_be_evicted(store, there):
    assert evict(store, "data:small", kept_in=there).evicted == {id_of(FILES["small"])}
    Tags(store)["raw"] = raw = blob(store, b"raw")
    copy_closure(store, there, "raw")
    assert evict(store, "raw", kept_in=there).evicted == {raw}
    assert verify(store).ok and not collect_garbage(store, grace=NO_GRACE).garbage


def test_a_copy_onward_says_where_the_bytes_lie(store, there, make_store):
    evict(store, "data", kept_in=there)
    third = make_store()
    assert copy_closure(store, third, "data").omitted == IDS
    with pytest.raises(OmittedError, match=there.location):
        third.open(min(IDS))


def test_a_copy_that_lacks_a_subfolders_manifest_stops_it(local, make_store, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/file").write_text("only")
    Tags(local)["data"] = Directory.dump(tmp_path, local)
    copy_closure(local, there := make_store(), "data")
    there.delete(Directory.dump(tmp_path / "inner", local))
    with pytest.raises(MissingObjectError, match="Nothing was evicted"):
        evict(local, "data", kept_in=there)


@pytest.mark.parametrize("root", ["model", "data~1"])
def test_it_spares_and_names_a_file_that_an_earlier_version_shares(local, make_store, folder, root):
    Tags(local)["data"] = first = Directory.dump(folder, local)
    if root == "model":
        with cas.record_run(local, "train", source=False) as run:
            run.use("data", "data")
            run.save("model", [1], tag="model")
    (folder / "small").write_bytes(b"changed")
    Tags(local)["data"] = Directory.dump(folder, local)
    copy_closure(local, archive := make_store("packed"), "data")
    report = evict(local, "data", kept_in=archive)
    assert report.evicted == {id_of(b"changed")}
    assert report.spared[root] == {id_of(FILES["large"])}
    assert cas.filesystem(local).cat(f"{first.id}:large") == FILES["large"]

    copy_closure(local, archive, first)
    assert evict(local, "data", first, kept_in=archive).evicted == IDS


def test_it_spares_a_recent_version_that_has_left_the_tags_own_file(
    local, make_store, folder, monkeypatch
):
    monkeypatch.setattr(changing, "MOST_EVENTS", 3)
    monkeypatch.setattr(changing, "_EVENTS_TO_KEEP", 1)
    Tags(local)["data"] = Directory.dump(folder, local)
    for number in range(4):
        Tags(local)["data"] = cas.Json.dump(number, local)
    (folder / "small").write_bytes(b"changed")
    Tags(local)["data"] = Directory.dump(folder, local)
    copy_closure(local, archive := make_store("packed"), "data")
    report = evict(local, "data", kept_in=archive)
    assert report.evicted == {id_of(b"changed")}
    assert report.spared == {"data~5": {id_of(FILES["large"])}}


def test_it_spares_what_an_evicted_output_shares_with_its_own_input(local, make_store, folder):
    raw = Directory.dump(folder, local)
    (folder / "small").write_bytes(b"cleaned")
    with cas.record_run(local, "clean", source=False) as run:
        run.use("raw", raw)
        run.save("clean", folder, tag="clean")
    copy_closure(local, archive := make_store(), "clean")
    report = evict(local, "clean", kept_in=archive)
    assert report.spared == {"clean": {id_of(FILES["large"])}}
    assert report.evicted == {id_of(b"cleaned")}


def test_the_error_names_a_tag_whose_copy_restores_the_bytes(local, make_store, folder):
    Tags(local)["data"] = Directory.dump(folder, local)
    copy_closure(local, archive := make_store(), "data")
    (keeper,) = evict(local, "data", kept_in=archive).keepers
    with pytest.raises(OmittedError, match=keeper):
        local.open(min(IDS))
    copy_closure(archive, local, keeper)
    assert ids_in(local) > IDS
