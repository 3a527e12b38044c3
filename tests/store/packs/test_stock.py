"""What gc frees in a packed store, and what it says."""

import errno
from datetime import timedelta

import pytest

import cas_manifest as cas
from cas_manifest.errors import StoreError
from cas_manifest.files.getting import file_chunks
from cas_manifest.format.layout import INDEX
from cas_manifest.store.packs.files import Packs
from tests.support.artifacts import NO_GRACE, id_of, room_taken
from tests.support.packed import KIB, MIB, get_file, keys, make_folder, noise, put_file, reopened

CONTENTS = [noise(50 * KIB, seed) for seed in range(40)]


def two_versions(store, folder, dropped):
    """One pack of forty files, tagged `old`, and all but the first few as `new`."""
    tags = cas.Tags(store)
    tags["old"] = cas.Directory.dump(make_folder(folder / "old", CONTENTS), store)
    tags["new"] = cas.Directory.dump(make_folder(folder / "new", CONTENTS[dropped:]), store)


@pytest.mark.parametrize(("dropped", "rewritten"), [(2, False), (10, True)])
def test_what_is_promised_is_freed(packed, tmp_path, dropped, rewritten):
    two_versions(packed, tmp_path, dropped)
    usage, room = cas.du(packed), room_taken(packed)
    assert 0 <= room - usage.stored_bytes < 100
    assert usage.stored["new"] < usage.stored["old"] <= usage.stored_bytes
    del cas.Tags(packed)["old"]
    dropped_usage = cas.du(packed)
    plan = cas.collect_garbage(packed, grace=NO_GRACE, dry_run=True)
    report = cas.collect_garbage(packed, grace=NO_GRACE, only=plan.garbage)

    assert usage.tags["old"].frees == dropped_usage.garbage == plan.freed == report.freed
    assert report.freed == room - room_taken(packed)
    assert (report.freed > dropped * 50 * KIB) == rewritten
    assert (dropped_usage.waste > dropped * 50 * KIB) != rewritten
    assert (id_of(CONTENTS[0]) in report.garbage) == rewritten != packed.exists(id_of(CONTENTS[0]))
    assert report.garbage == plan.garbage and cas.verify(packed).ok


def test_a_young_pack_stays_whole(packed, tmp_path):
    two_versions(packed, tmp_path, 20)
    del cas.Tags(packed)["old"]
    before = keys(packed)
    assert cas.collect_garbage(packed, grace=timedelta(hours=1)).freed == 0
    assert keys(packed) == before


def test_small_packs_are_merged_and_the_index_follows(packed):
    for number in range(12):
        cas.Tags(packed)[f"t{number}"] = put_file(packed, b"%d" % number)
    cas.collect_garbage(packed, grace=NO_GRACE)
    assert len(keys(packed)) == 1 and len(keys(packed, INDEX)) == 2
    assert len(reopened(packed).objects.index.scan(list)) == 12
    assert get_file(packed, "t7") == b"7"


@pytest.mark.slow
def test_a_reader_follows_chunks_that_gc_moves_under_it(packed):
    kept = noise(24 * MIB)
    put_file(
        packed, b"".join(kept[at : at + 8 * MIB] + noise(3 * MIB, at + 1) for at in (0, 16 * MIB))
    )
    cas.Tags(packed)["kept"] = put_file(packed, kept)
    reading, before = file_chunks(reopened(packed), "kept"), keys(packed)
    start = bytes(next(reading))
    cas.collect_garbage(packed, grace=NO_GRACE)
    assert set(before) - set(keys(packed))
    assert start + b"".join(reading) == kept == get_file(packed, "kept")


def test_on_a_full_disk_gc_frees_what_needs_no_room(make_store, tmp_path, monkeypatch):
    def full(*arguments):
        raise StoreError(errno.ENOSPC, "No space left on device")

    store = make_store("packed")
    two_versions(store, tmp_path, 20)
    del cas.Tags(store)["old"]
    put_file(store, noise(MIB, 99))
    monkeypatch.setattr(Packs, "write", full)
    report = cas.collect_garbage(store, grace=NO_GRACE)
    assert report.freed > MIB and "no room" in report.notes[0]
    assert len(keys(store)) == 1 and cas.verify(store).ok
