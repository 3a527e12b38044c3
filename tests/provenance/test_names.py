import os
import pickle

import pytest

from cas_manifest import (
    Json,
    Ref,
    Registry,
    Run,
    Tags,
    collect_garbage,
    copy_closure,
    diff,
    impact,
    lineage,
    record_run,
    step,
    verify,
)
from cas_manifest.errors import SourceError
from cas_manifest.files.intake import fingerprints, known
from tests.support.artifacts import NO_GRACE, Item, ids_in
from tests.support.command import casm, casm_json
from tests.support.histories import ENVIRONMENT, TIMES, stored_run


@pytest.mark.parametrize(
    "asked",
    [lambda tags: "data/march", lambda tags: tags["data/march"], lambda t: next(iter(t.values()))],
)
def test_lineage_names_an_input_after_its_tag_has_moved_or_gone(local, asked):
    tags = Tags(local)
    tags["data/march"] = Json.dump([1], local)
    with record_run(local, "train") as run:
        run.load("data", asked(tags))
        run.save("model", 1, tag="prod")
    stored = stored_run(local, "prod")
    assert stored["input_tags"] == {"data": "data/march"}
    assert stored["output_tags"] == {"model": ["prod"]}
    assert "former" not in str(lineage(local, "prod"))
    tags["data/march"] = Json.dump([2], local)
    assert "data: data/march" in (shown := str(lineage(local, "prod"))) and "former tag" in shown
    del tags["data/march"], tags["prod"]
    shown = str(lineage(local, run.outputs["model"]))
    assert "data: data/march" in shown and "was prod" in shown


def test_the_name_that_a_ref_carries_is_no_part_of_its_value(local):
    plain = Tags(local)["x"] = Ref(Json.dump(1, local))
    named = pickle.loads(pickle.dumps(Tags(local)["x"]))
    assert named == plain and hash(named) == hash(plain) and repr(named) == repr(plain)
    assert Item(parts=[named]).model_dump_json() == Item(parts=[plain]).model_dump_json()
    assert Item(parts=[named]).self_dump(local).id == Item(parts=[plain]).self_dump(local).id
    output = step(local)(lambda data: data)([named, plain])
    assert stored_run(local, output)["input_tags"] == {"data[0]": "x"}


def test_a_run_without_the_newer_fields_keeps_its_form(local):
    address = Run(step="old", environment=ENVIRONMENT, times=TIMES).self_dump(local)
    assert list(stored_run(local, address))[-1] == "times"
    loaded = Registry(local, [Run]).load(address.id)
    assert loaded.input_tags is None and loaded.self_dump(local).id == address.id


def referring(store, location, tag):
    with record_run(store, "train", source=False) as run:
        run.reference("raw", location)
        run.save("model", 1, tag=tag)


def test_data_that_stays_where_it_is_is_an_input_and_is_never_touched(project, make_store):
    store, raw = project.store, project.folder / "raw"
    project.write({"raw/a.csv": "only here", "raw/b.csv": "2", "copy/a.csv": "only here"})
    referring(store, raw, "first")
    referring(store, raw / "a.csv", "file")
    referring(store, project.folder / "copy/a.csv", "copy")
    assert not diff(store, "file", "copy")
    assert store.computehash([b"only here"]) not in ids_in(store)
    shown = str(lineage(store, "first"))
    assert f"raw: {raw}" in shown and "2 files  not stored" in shown

    project.write({"raw/b.csv": "3"})
    referring(store, raw, "second")
    assert [each[:3] for each in diff(store, "first", "second").first] == [
        ("data", "train", "inputs.raw")
    ]
    assert impact(store, raw / "b.csv").graph["tags"] == ["first", "second"]
    assert impact(store, raw / "a.csv").graph["tags"] == ["copy", "file", "first", "second"]

    raw.rename(project.folder / "moved")
    assert casm_json("impact", raw, store=store)["tags"] == ["file", "first", "second"]
    copy_closure(store, other := make_store(), "first")
    assert verify(other).ok and not collect_garbage(other, grace=NO_GRACE).garbage
    with pytest.raises(SourceError, match="No such file"):
        referring(store, raw, "third")


def test_an_s3_prefix_is_known_by_its_listing(watched, local, bucket, s3_client):
    prefix = watched.store.location.rpartition("/")[2] + "-raw"
    url = f"s3://{bucket}/{prefix}"

    def put(key, data):
        s3_client.put_object(Bucket=bucket, Key=prefix + key, Body=data)

    put("/a", b"1")
    put("/b", b"2")
    requests = watched.during(lambda: referring(local, url, "first"))
    assert all("list-type" in request.target for request in requests) and len(requests) == 2
    put("-neighbour", b"3")
    referring(local, f"{url}/", "same")
    put("/b", b"4")
    casm(
        "run",
        "--ref",
        f"raw={url}",
        "--tag",
        "changed",
        "--",
        "test",
        "{raw}",
        "=",
        url,
        store=local,
    )
    referring(local, f"{url}/a", "object")
    assert not diff(local, "first", "same")
    ids = {tag: stored_run(local, tag)["inputs"]["raw"] for tag in Tags(local)}
    assert ids["first"] == ids["same"] != ids["changed"]
    assert impact(local, f"{url}/b").graph["tags"] == ["changed", "first", "same"]
    with pytest.raises(SourceError, match="no object at"):
        referring(local, f"{url}/nothing", "none")


def test_an_unchanged_file_is_hashed_once_and_a_changed_one_again(local, tmp_path, monkeypatch):
    path, reads = tmp_path / "large", []
    read = fingerprints.read_source
    monkeypatch.setattr(fingerprints, "read_source", lambda *a: reads.append(a) or read(*a))
    path.write_bytes(bytes(2**20))
    assert fingerprints.fingerprint(local, path) == fingerprints.fingerprint(local, path)
    assert len(reads) == 2  # since it is too fresh to be trusted
    monkeypatch.setattr(known, "_COARSEST_TICK_NS", 0)
    first, times = fingerprints.fingerprint(local, path), path.stat()
    assert fingerprints.fingerprint(local, path) == first and len(reads) == 3
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"x" * 2**20)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprints.fingerprint(local, path) != first
