"""Erasing: the bytes go, the lineage stays, and nobody brings them back by accident."""

import io
import json
import random
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest import Directory, File, Json, Tags, collect_garbage, copy_closure, erase, verify
from cas_manifest.errors import ErasedError, FormatError, InvalidInputError
from support import raw_packs
from tests.support.artifacts import NO_GRACE, blob, id_of, ids_in, item, rewrite
from tests.support.command import casm, casm_json, casm_on_terminal

pytestmark = pytest.mark.also_on("packed")
SMALL = b"name: a customer, number 4711\n" * 20
LARGE = b"".join(b"%08d private row\n" % random.Random(n).randrange(10**8) for n in range(60_000))
FILES = {"small.txt": SMALL, "users/large.csv": LARGE, "other.txt": b"public" * 100}


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "data"


def furnish(store, folder):
    Tags(store)["data"] = Directory.dump(folder, store)
    with cas.record_run(store, "train", source=False) as run:
        run.use("data", "data")
        run.save("model", {"weights": [1, 2]}, tag="model")


def every_byte(store):
    """Of each key, and of each chunk when it is decompressed."""
    backend = store.backend
    found = {entry.key: backend.read(entry.key).data for entry in backend.list("")}
    packs = (key for key in found if key.startswith(".cas/packs/"))
    chunks = [data for key in packs for _, data in raw_packs.chunks(key, found[key])]
    return b"".join([*found.values(), *chunks])


def traces(store, data):
    """How many of twenty samples of `data` the store holds."""
    held = every_byte(store)
    return sum(data[at : at + 24] in held for at in range(0, len(data), len(data) // 20))


@pytest.mark.parametrize("path", ["small.txt", "users/large.csv"])
def test_no_byte_of_the_file_is_left_and_all_else_is(store, folder, path):
    furnish(store, folder)
    before, gone = ids_in(store), id_of(FILES[path])
    assert traces(store, FILES[path]) >= 19
    plan = erase(store, f"data:{path}", reason="request 118", dry_run=True)
    assert (ids_in(store), store.format) == (before, 1 + store.packed)

    report = erase(store, f"data:{path}", reason="request 118")
    assert (report.erased, report.bytes, report.derived) == ({gone}, len(FILES[path]), ("model",))
    assert vars(plan) == vars(report) | {"dry_run": True}
    assert traces(store, FILES[path]) == 0
    assert ids_in(store) == before - {gone}
    assert (verify(store).ok, verify(store).erased) == (True, {gone})
    assert not collect_garbage(store, grace=NO_GRACE).garbage
    assert cas.walk(store, "model").nodes[gone]["kind"] == "erased"
    assert "ERASED" in str(cas.lineage(store, "model"))
    with pytest.raises(ErasedError, match=r"erased by .+@\S+ at 20.*'request 118'"):
        cas.SerializableRegistry(store, cas.BUILTINS).open(f"data:{path}").__enter__()


@pytest.mark.parametrize("path", ["small.txt", "users/large.csv"])
@pytest.mark.slow
def test_no_way_of_writing_brings_it_back(store, make_store, folder, path):
    colleague, data = make_store("packed"), FILES[path]
    furnish(colleague, folder)
    copy_closure(colleague, store, "model", "data")
    earlier = cas.open_store(store.location)
    blob(earlier, b"it has looked for erasures before")
    erase(store, f"data:{path}", reason="request")

    with pytest.raises(ErasedError, match=Path(path).name):
        Directory.dump(folder, earlier)
    for write in (
        lambda: blob(earlier, data),
        lambda: File.pack_as("x", io.BytesIO(data), earlier),
        lambda: File.dump(folder / path, earlier),
    ):
        with pytest.raises(ErasedError):
            write()
    with pytest.raises(ErasedError), cas.record_run(earlier, "step", source=False) as run:
        run.save("file", folder / path)
    assert copy_closure(colleague, earlier, "model", force=True).erased == {id_of(data)}
    assert verify(earlier, repair_from=colleague).repaired == set()
    assert traces(store, data) == 0


@pytest.mark.parametrize("command", ["put", "copy"])
@pytest.mark.slow
def test_an_erasure_is_undone_only_when_asked(store, local, folder, command):
    furnish(local, folder)
    copy_closure(local, store, "data")
    erase(store, "data", reason="by mistake")
    words = ["put", folder] if command == "put" else ["copy", "data", "--from", local.location]
    casm(*words, "--restore-erased", store=store)
    assert (store.objects.absences.read(), verify(store).ok) == ({}, True)
    assert casm("cat", "data:users/large.csv", store=store).stdout_bytes == LARGE


def test_it_takes_an_artifacts_own_bytes_and_no_input(store, folder):
    furnish(store, folder)
    before = ids_in(store)
    assert erase(store, "model", reason="r").erased == before - ids_in(store)
    assert len(before - ids_in(store)) == 1 and store.exists(id_of(SMALL))
    with pytest.raises(InvalidInputError, match="no bytes of its own"):
        erase(store, cas.find(store, "Run").ids[0], reason="r")
    Tags(store)["own"] = item(store, "own", leaf := blob(store, b"own"), Tags(store)["data"])
    report = erase(store, "own", reason="r")
    assert report.erased == {leaf} and "which stay: data" in report.notes[0]


def test_it_names_the_other_holders_and_the_chunks_that_stay(packed, folder):
    furnish(packed, folder)
    Tags(packed)["export"] = File.dump(folder / "users/large.csv", packed)
    longer = File.pack_as("longer", io.BytesIO(LARGE[:-50_000] + b"new"), packed)
    Tags(packed)["longer"] = longer.self_dump(packed)
    report = erase(packed, "data:users/large.csv", reason="r")
    assert (report.holders, list(report.shared)) == (("export",), ["longer"])
    assert len(LARGE) // 2 < report.shared["longer"] < len(LARGE)
    assert traces(packed, LARGE[-45_000:]) == 0 and verify(packed, "longer").ok


@pytest.mark.slow
def test_the_record_travels_and_deletes_nothing_elsewhere(local, store, make_store, folder, caplog):
    furnish(local, folder)
    copy_closure(local, has_it := make_store(), "data")
    erase(local, "data:small.txt", reason="request")
    assert copy_closure(local, store, "data").erased == {id_of(SMALL)}
    assert (store.format, verify(store).ok) == (2, True)
    with pytest.raises(ErasedError, match="request"):
        blob(store, SMALL)
    copy_closure(local, has_it, "data")
    collect_garbage(has_it, grace=NO_GRACE)
    assert has_it.exists(id_of(SMALL)) and has_it.format == 1
    assert "run `casm erase` there too" in caplog.text


def test_a_plain_store_is_raised_and_stays_plain_until_it_is_packed(local, folder, caplog):
    furnish(local, folder)
    erase(local, "data:small.txt", reason="r")
    assert "raised to format 2" in caplog.text
    assert json.loads(Path(local.root, ".cas/config.json").read_text())["format"] == 2
    assert not cas.open_store(local.location).packed
    cas.pack_store(local)
    assert cas.open_store(local.location).packed and verify(local).ok


@pytest.mark.slow
def test_a_pack_in_use_is_reported_and_gc_finishes(make_store, folder):
    store = make_store("packed-s3")
    furnish(store, folder)
    writer = cas.open_store(store.location)
    with writer.writing():
        File.dump(folder / "other.txt", writer)
        result = casm("erase", "data:users", "--reason", "r", "--yes", store=store, code=1)
    assert "may still hold" in result.stderr and verify(store).ok
    collect_garbage(store)
    assert traces(store, LARGE) == 0


def test_this_machines_copies_go_too(s3, folder):
    furnish(s3, folder)
    s3.get(id_of(SMALL))
    path = casm("path", "data", store=s3).stdout.strip()
    erase(s3, "data:small.txt", reason="r")
    assert not s3.object_cache.objects.find([id_of(SMALL)])
    assert not Path(path, "small.txt").exists()  # though this process holds the path


def test_a_versioned_bucket_is_named(s3_server, folder):
    bucket, enabled = s3_server.new_bucket(), {"Status": "Enabled"}
    s3_server.client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration=enabled)
    furnish(store := cas.open_store(f"s3://{bucket}/x", create=True), folder)
    assert "old versions hold the bytes" in erase(store, "data", reason="r").notes[-1]


def test_a_damaged_record_stops_writes(local):
    erase(local, blob(local, b"x"), reason="r")
    rewrite(local, ".cas/erased.json", b"{")
    with pytest.raises(FormatError, match="erased.json"):
        Json.dump(1, local)


def test_the_command_shows_asks_and_the_rest_can_be_had(local, folder, tmp_path):
    furnish(local, folder)
    words = ["erase", "data:small.txt", "--reason", "r\x1b[2J", "-s", local.location]
    assert "--yes" in casm(*words, code=1).stderr
    assert "reason" in casm("erase", "data", "--reason", " ", "-y", store=local, code=1).stderr
    code, shown = casm_on_terminal(*words, typed="n\n")
    assert (code, local.exists(id_of(SMALL))) == (1, True)
    assert all(each in shown for each in ("Would erase 1 blob", "model", "format 2"))
    assert casm_on_terminal(*words, typed="y\n")[0] == 0
    assert casm_json("verify", store=local)["erased"] == [id_of(SMALL)]

    error = casm("get", "data", tmp_path / "out", store=local, code=1).stderr
    assert "small.txt" in error and "\x1b" not in error
    casm("get", "data", tmp_path / "out", "--skip-erased", store=local)
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["other.txt", "users"]


def test_every_other_name_and_path_that_loses_the_bytes_is_shown(local, make_store, folder):
    (folder / "users/twin.txt").write_bytes(SMALL)
    Tags(local)["data"] = Tags(local)["alias"] = Directory.dump(folder, local)
    plan = erase(local, "data:small.txt", reason="r", dry_run=True)
    assert plan.holders == ("data:users/twin.txt", "alias")
    copy_closure(local, archive := make_store(), "data")
    cas.evict(local, "data", kept_in=archive)
    assert "only copy" in erase(archive, "data", reason="r", dry_run=True).notes[0]


def test_a_file_that_is_also_a_manifest_stays(local, make_store, folder):
    Tags(local)["t"] = old = item(local, "old", blob(local, b"precious"))
    Tags(local)["t"] = item(local, "new")
    (folder / "saved.json").write_bytes(local.open(old).read())
    Tags(local)["data"] = Directory.dump(folder, local)
    copy_closure(local, archive := make_store(), "data")
    assert old not in cas.evict(local, "data", kept_in=archive).evicted
    assert old not in erase(local, "data", reason="r").erased and verify(local, "t~1").ok


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.slow
def test_what_was_absent_when_it_was_erased_is_refused_before_a_chunk_is_written(
    make_store, local, tmp_path, as_stream
):
    data, store = random.Random(0).randbytes(40 * 2**20), make_store("packed")
    (path := tmp_path / "file").write_bytes(data)
    Tags(local)["file"] = File.dump(path, local)
    copy_closure(local, store, "file", without=["data"])
    erase(store, "file", reason="r")
    with pytest.raises(ErasedError):
        File.pack_as("x", io.BytesIO(data) if as_stream else path, store)
    assert not store.objects.packs.listed()


def test_a_second_erase_takes_the_chunks_that_another_artifact_needed(packed, folder):
    furnish(packed, folder)
    Tags(packed)["longer"] = File.pack_as("x", io.BytesIO(LARGE + b"x"), packed).self_dump(packed)
    erase(packed, "data:users", reason="r")
    packed.delete(id_of(LARGE + b"x"))
    assert traces(packed, LARGE) > 15
    assert "was erased by" in erase(packed, "data:users", reason="r").notes[0]
    assert traces(packed, LARGE) == 0


def test_a_colleagues_cache_does_not_let_a_run_use_it(s3, tmp_path):
    colleague = cas.open_store(s3.location, cache=tmp_path)
    with cas.record_run(colleague, "make", source=False) as run:
        run.save("value", {"private": 1}, tag="value")
    erase(s3, "value", reason="r")
    with pytest.raises(ErasedError), cas.record_run(colleague, "use", source=False) as run:
        run.load("value", "value")
    with pytest.raises(ErasedError):
        cas.Registry(colleague, [Json]).load("value").unpack(colleague)
