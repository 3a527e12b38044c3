"""A packed store keeps the versions of a very large manifest as shared chunks."""

import hashlib
import io
import json
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import DIRECTORY, Entry
from cas_manifest.store.base import BaseStore
from cas_manifest.store.collector import Collector, Survey
from tests.support.command import casm, release_1_2
from tests.support.folders import change, put, value

pytestmark = pytest.mark.slow
NOW = timedelta(0)
NAMES = sorted(hashlib.sha512(b"%d" % number).hexdigest() for number in range(7000))


def manifest(**files):
    files = dict.fromkeys(NAMES, b"same") | files
    entries = [
        Entry(name, "file", hashlib.sha256(data).hexdigest(), len(data)).encoded()
        for name, data in sorted(files.items())
    ]
    size = sum(map(len, files.values()))
    return encode_manifest(DIRECTORY, {"entries": entries, "files": len(files), "size": size})


def id_of(**files):
    return hashlib.sha256(manifest(**files)).hexdigest()


def flat(store):
    with store.transaction() as tx:
        put(store, {"same": b"same"})
        cas.Tags(store)["data"] = cas.Tags(store)["first"] = tx.put_manifest(manifest())
    return store


def stored_bytes(store):
    keys = store.backend.list("", lambda folder: True)
    return sum(entry.size for entry in keys)


def forms(store, tag="data"):
    [files] = store.objects.find([value(store, tag)], every=True).values()
    return [file.packed for file in files]


def test_versions_share_chunks_and_every_command_reads_them(packed, tmp_path):
    before = stored_bytes(flat(packed))
    assert packed.format == 2
    assert change(packed, "data", new=b"1").id == id_of(new=b"1")
    assert (packed.format, forms(packed), forms(packed, "first")) == (3, [True], [True])
    assert (after := stored_bytes(packed)) < before
    change(packed, "data", new=b"2", secret=b"secret")
    assert stored_bytes(packed) - after < 200_000
    assert id_of(new=b"1") in cas.collect_garbage(packed, grace=NOW).garbage
    assert cas.pack_store(packed).blobs == 0
    cas.erase(packed, "data:secret", reason="asked")
    report = cas.verify(packed)
    assert (report.ok, len(report.erased)) == (True, 1)
    assert casm("cat", "data", store=packed).stdout_bytes == manifest(new=b"2", secret=b"secret")
    assert casm("cat", "data:new", store=packed).stdout == "2"
    assert {found.file for found in cas.diff(packed, "first", "data").differences} == {
        "new",
        "secret",
    }
    assert "7,002" in casm("ls", store=packed).stdout + casm("show", "data", store=packed).stdout
    assert "data" in casm("why", hashlib.sha256(b"2").hexdigest(), store=packed).stdout
    casm("du", store=packed)
    casm("get", "data", tmp_path / "out", "--skip-erased", store=packed)
    assert len(list((tmp_path / "out").iterdir())) == 7001
    cas.Tags(packed)["data"] = cas.Tags(packed)["first"] = put(packed, {})
    cas.collect_garbage(packed, grace=NOW)
    assert packed.count() == 1


def test_gc_and_verify_follow_one_that_no_tag_names(make_store):
    store = flat(make_store("packed"))
    with store.transaction() as tx:
        blob = tx.put_file(__file__, "", is_last=False)[0].id
        tx.put_next_version(manifest(new=Path(__file__).read_bytes()), value(store, "data"))
    store.delete(blob)
    assert cas.verify(store).missing == {blob}


def test_a_copy_packs_it_only_where_earlier_releases_are_shut_out_already(packed, make_store):
    change(flat(packed), "data", new=b"1")
    plain, second, third = (make_store(kind) for kind in ("local", "packed", "packed"))
    third.raise_to_format_3()
    for target, version, form in ((plain, 1, False), (second, 2, False), (third, 3, True)):
        cas.copy_closure(packed, target, "data")
        assert (target.format, forms(target), cas.verify(target).ok) == (version, [form], True)
        assert not cas.copy_closure(packed, target, "data").copied
        assert not cas.copy_closure(target, packed, "data").copied


def test_damage_stops_gc_and_is_repaired(make_store):
    change(store := flat(make_store("packed")), "data", new=b"1")
    cas.copy_closure(store, backup := make_store(), "data")
    [recipe] = Path(store.location).glob(f".cas/recipes/*/{value(store, 'data')[2:]}.*")
    recipe.chmod(0o644)
    recipe.write_bytes(recipe.read_bytes()[:-1])
    with pytest.raises(cas.errors.UnsafeCollectionError):
        cas.collect_garbage(store, grace=NOW)
    assert cas.verify(store).corrupt == {value(store, "data")}
    assert cas.verify(store, repair_from=backup).ok


def test_it_stays_whole_in_a_plain_store_and_beside_a_running_gc(local, make_store):
    change(flat(local), "data", new=b"1")
    assert (local.format, forms(local)) == (1, [False])
    store = flat(make_store("packed"))
    with Collector(store, "").sweeping():
        change(store, "data", new=b"1")
    assert forms(store) == forms(store, "first") == [False]


def test_release_1_2_reads_edits_and_merges_until_a_manifest_is_packed(make_store, tmp_path):
    store, released = flat(make_store("packed")), release_1_2(tmp_path)
    with cas.record_run(store, "make", source=False) as run:
        run.save("folder", cas.Ref(put(store, {"a": b"a"})), tag="small")
    cas.Tags(store)["mine"] = "small"
    change(store, "small", b=b"b")
    change(store, "mine", c=b"c")
    cas.merge(store, "small", "mine", tag="small")
    released("gc", "--grace", "0", "--yes", "--store", store.location)
    assert "casm merge" in released("lineage", "small", "--store", store.location)
    assert json.loads(released("verify", "--json", "--store", store.location))["missing"] == []
    change(store, "data", new=b"1")
    with pytest.raises(subprocess.CalledProcessError):
        released("gc", "--grace", "0", "--yes", "--store", store.location)


def test_the_command_says_once_that_it_shuts_out_earlier_releases(make_store):
    store = flat(make_store("packed"))
    said = [casm("edit", "data", "--remove", name, store=store).stderr for name in NAMES[:2]]
    assert ["1.2 and earlier do not open" in text for text in said] == [True, False]


def test_a_manifest_that_is_packed_after_gc_listed_it_goes_whole_or_stays_whole(
    packed, monkeypatch
):
    """The edit looked for a running gc just before this one began."""

    def after_an_edit(survey):
        monkeypatch.setattr(Survey, "read_protected_ids", real)
        change(packed, "data", old=None)
        return real(survey)

    with packed.transaction() as tx:
        put(packed, {"same": b"same"})
        tx.put_file(io.BytesIO(b"old"), "", is_last=False)
        cas.Tags(packed)["data"] = tx.put_manifest(manifest(old=b"old"))
    real = Survey.read_protected_ids
    monkeypatch.setattr(BaseStore, "may_pack_manifests", lambda store: True)
    monkeypatch.setattr(Survey, "read_protected_ids", after_an_edit)
    cas.collect_garbage(packed, grace=NOW)
    assert (value(packed, "data"), forms(packed)) == (id_of(), [True])
    assert cas.verify(packed).ok
