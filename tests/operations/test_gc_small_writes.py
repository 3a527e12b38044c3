"""After many small writes, gc merges their packs and leaves a summary for dry runs."""

import zlib

import pytest

import cas_manifest as cas
from cas_manifest.errors import UnsafeCollectionError
from cas_manifest.store.packs import inventory
from cas_manifest.store.summary import SUMMARY
from cas_manifest.store.tags.files import tag_key
from support.fault_proxy import DENIED
from tests.support.artifacts import NO_GRACE
from tests.support.command import casm
from tests.support.packed import get_file, keys, put_file, reopened

pytestmark = pytest.mark.slow


def write_many(store, numbers):
    for number in numbers:
        cas.Tags(store)[f"t{number}"] = put_file(store, b"%d" % number)


def overwrite(store, key, data):
    store.backend.write(key, [data], len(data))


@pytest.fixture
def store(watched):
    return cas.open_store(f"{watched.store.location}-packed", create=True, packed=True)


@pytest.fixture
def summarised(store):
    write_many(store, range(20))
    cas.collect_garbage(store)
    assert store.backend.read(SUMMARY)
    return store


def test_a_dry_run_after_a_thousand_dumps_makes_few_requests(watched, store, tmp_path, monkeypatch):
    def dry_run():
        plans.append(cas.collect_garbage(cas.open_store(store.location), dry_run=True))

    plans = []
    for number in range(1000):
        ref = cas.Json.dump(number, store)
        if number % 8 == 0:
            cas.Tags(store)[f"t{number}"] = ref
    cas.collect_garbage(store)
    monkeypatch.setenv("CASM_CACHE_DIR", str(tmp_path))
    assert len(watched.during(dry_run)) < 100
    assert plans[0].kept == 2000 and len(keys(store)) == 1


def test_young_packs_are_merged_but_not_again_for_little_gain(packed):
    write_many(packed, range(80))
    assert not cas.collect_garbage(packed).garbage
    (merged,) = keys(packed)
    for number in range(32):
        put_file(packed, b"untagged %d" % number)
    assert not cas.collect_garbage(packed).garbage
    after = keys(packed)
    assert merged in after and len(after) == 2
    cas.collect_garbage(packed)
    assert keys(packed) == after and cas.verify(packed).ok
    assert get_file(packed, "t7") == b"7"


def test_a_summary_changes_no_plan_whether_stale_damaged_or_refused(watched, summarised):
    def plan():
        return cas.collect_garbage(summarised, grace=NO_GRACE, dry_run=True)

    tags = cas.Tags(summarised)
    tags["t0"] = tags["t1"]
    del tags["t2"]
    write_many(summarised, [20])
    expected, data = plan(), summarised.backend.read(SUMMARY).data
    assert len(expected.garbage) == 4
    for damaged in (data[:-2], data[:99] + bytes([data[99] ^ 1]) + data[100:], b"?"):
        overwrite(summarised, SUMMARY, damaged)
        assert plan() == expected
    watched.rule = lambda request: DENIED if request.target.endswith("summary") else None
    assert plan() == expected
    assert cas.collect_garbage(summarised, grace=NO_GRACE).garbage == expected.garbage


@pytest.mark.parametrize("harm", ["manifest", "lost manifest", "tag"])
def test_a_summary_hides_no_change_in_the_store(summarised, harm):
    target = cas.Tags(summarised)["t3"].hash_str
    key = tag_key("t3") if harm == "tag" else summarised.layout.key(target)
    overwrite(summarised, key, bytes(summarised.backend.read(key).size))
    if harm == "lost manifest":
        summarised.backend.delete([key])
    with pytest.raises(UnsafeCollectionError, match="t3"):
        cas.collect_garbage(summarised, dry_run=True)


def test_a_real_gc_reads_what_the_summary_covers(watched, summarised):
    key = summarised.layout.key(cas.Tags(summarised)["t3"].hash_str)
    watched.rule = lambda request: DENIED if request.target.endswith(key) else None
    plan = cas.collect_garbage(summarised, dry_run=True)
    assert plan.unread == 40
    assert "did not read 40 " in casm("gc", "--dry-run", store=summarised).stdout
    for approved in (None, plan.garbage):
        with pytest.raises(UnsafeCollectionError):
            cas.collect_garbage(summarised, only=approved)


def test_an_erase_leaves_none_of_a_files_text_in_the_summary(summarised):
    def summary():
        content = summarised.backend.read(SUMMARY)
        return zlib.decompress(content.data) if content else b""

    cas.Tags(summarised)["roll"] = put_file(summarised, b'{"class": "Ann Secret", "value": {}}')
    cas.collect_garbage(summarised)
    assert b"Ann Secret" in summary()
    cas.erase(summarised, "roll", reason="asked")
    assert b"Ann Secret" not in summary()


@pytest.mark.parametrize("step", ["prepare", "settle", "finish"])
def test_a_merge_that_is_cut_short_loses_nothing(packed, monkeypatch, step):
    def die_after(self, *arguments):
        real(self, *arguments)
        raise KeyboardInterrupt

    ids = [put_file(packed, b"%d" % number) for number in range(4)]
    cas.Tags(packed)["kept"] = ids[0]
    real = getattr(inventory.PackedInventory, step)
    monkeypatch.setattr(inventory, "_YOUNG_PACKS_TO_MERGE", 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(inventory.PackedInventory, step, die_after)
        cas.collect_garbage(packed)
    assert len(keys(packed)) == (1 if step == "finish" else 5)
    assert not cas.collect_garbage(reopened(packed)).garbage
    assert [get_file(packed, name) for name in ids] == [b"0", b"1", b"2", b"3"]
    assert cas.verify(reopened(packed)).ok


@pytest.mark.parametrize("step", ["plan", "prepare"])
def test_a_writer_may_reuse_blobs_whose_young_packs_are_being_merged(packed, monkeypatch, step):
    def write_after(self, *arguments):
        result = real(self, *arguments)
        cas.Tags(writer)["again"] = put_file(writer, b"1")
        cas.Tags(writer)["new"] = put_file(writer, b"new")
        return result

    writer = reopened(packed)
    write_many(writer, range(6))
    before, real = set(keys(packed)), getattr(inventory.PackedInventory, step)
    monkeypatch.setattr(inventory, "_YOUNG_PACKS_TO_MERGE", 3)
    monkeypatch.setattr(inventory.PackedInventory, step, write_after)
    cas.collect_garbage(packed)
    assert len(before & set(keys(packed))) <= 1
    cas.Tags(writer)["late"] = put_file(writer, b"2")  # Its index still names the merged pack.
    for store in (writer, reopened(packed)):
        assert [get_file(store, tag) for tag in ("again", "new", "late")] == [b"1", b"new", b"2"]
        assert cas.verify(store).ok
