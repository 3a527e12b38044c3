"""What gc must leave alone, refuse, or get through."""

import os
import resource

import pytest

from cas_manifest import Tags, collect_garbage, copy_closure, open_store, verify, walk
from cas_manifest.errors import UnsafeCollectionError
from cas_manifest.store.stored import Stored
from cas_manifest.support.parallel import map_parallel
from tests.support.artifacts import NO_GRACE, blob, flip_a_byte, id_of, ids_in, item
from tests.support.command import casm
from tests.support.faults import DAY, days_pass, wait_for

pytestmark = pytest.mark.also_on("packed")


def write_raw(store, contents):
    """Write objects with no bookkeeping, which is quicker. Gives their ids."""

    def write(data):
        store.objects.write(stored := Stored(id_of(data), "", len(data)), [data])
        return stored.id

    return map_parallel(write, contents, min(store.backend.workers, 4))


def manifest_of(ids):
    refs = ", ".join(f'{{"hash_str": "{each}"}}' for each in ids)
    return f'{{"class": "Item", "value": {{"parts": [{refs}]}}}}'.encode()


@pytest.mark.parametrize("suffix", ["b", "/ab"])
def test_a_store_whose_prefix_starts_with_ours_is_untouched(s3, suffix):
    neighbour = open_store(s3.location + suffix, create=True)
    theirs, ours = item(neighbour, "theirs", blob(neighbour, b"both")), blob(s3, b"both")
    before = sorted(neighbour.backend.list(""))
    assert collect_garbage(s3, blob(s3, b"kept"), grace=NO_GRACE).garbage == {ours}
    assert (sorted(neighbour.backend.list("")), verify(neighbour, theirs).ok) == (before, True)


@pytest.mark.also_on("s3")
def test_strangers_among_the_objects_are_ignored_and_kept(store):
    Tags(store)["kept"] = blob(store, b"kept")
    garbage = blob(store, b"garbage")
    shard, rest = garbage[:2], garbage[2:]
    strangers = ["README.md", ".DS_Store", f"{shard}/.DS_Store", ".cas/tags/.DS_Store", garbage]
    strangers += [f"{shard}/{rest[1:]}", f"{shard}/{rest}0", f"backup/{shard}/{rest}"]
    strangers += [".cas/pins/.DS_Store", f"{shard}/._{rest}"]
    for key in strangers:
        store.backend.write(key, [b"mine"], 4)
    if store.location.startswith("s3://"):
        strangers += (markers := ["ff/", f"ee/{rest}/", ".cas/tags/", ".cas/pins/"])
        for key in markers:
            store.s3_conn.put_object(**store.backend.at(key), Body=b"")
    assert (store.count(), verify(store).ok) == (2, True)
    assert collect_garbage(store, grace=NO_GRACE).garbage == {garbage}
    assert [key for key in strangers if store.backend.read(key) is None] == []


@pytest.mark.slow
def test_more_garbage_than_one_page_or_one_delete_holds(s3):
    Tags(s3)["kept"] = kept = blob(s3, b"kept")
    garbage = write_raw(s3, [b"%d" % number for number in range(1001)])
    assert collect_garbage(s3, grace=NO_GRACE).garbage == set(garbage)
    assert ids_in(s3) == {kept}


@pytest.mark.parametrize("damage", [flip_a_byte, lambda store, victim: store.delete(victim)])
def test_damage_under_a_tag_stops_gc_and_is_shown_with_its_path(store, damage):
    middle = item(store, "middle", blob(store, b"leaf"))
    Tags(store)["prod/model"] = root = item(store, "root", middle)
    blob(store, b"garbage")
    damage(store, middle)
    before = ids_in(store)
    path = f"tag 'prod/model' -> Item {root[:12]} -> {middle[:12]}"
    with pytest.raises(UnsafeCollectionError, match=f"deleted nothing.*{middle}.*{path}"):
        collect_garbage(store, grace=NO_GRACE)
    assert (ids_in(store), store.guard.holder()) == (before, None)
    if damage is flip_a_byte:
        with pytest.raises(UnsafeCollectionError):
            collect_garbage(store, grace=NO_GRACE, allow_missing=True)
    else:
        assert len(collect_garbage(store, grace=NO_GRACE, allow_missing=True).garbage) == 2


@pytest.mark.parametrize("key", [".cas/tags/model", ".cas/pins/name.1"])
@pytest.mark.parametrize("data", [b"", b"[1]", b'{"name": "model", "history": []}'])
def test_an_unreadable_tag_or_pin_stops_gc(store, key, data):
    Tags(store)["kept"] = blob(store, b"kept")
    garbage = blob(store, b"garbage")
    store.backend.write(key, [data], len(data))
    with pytest.raises(UnsafeCollectionError, match=f"deleted nothing.*{key}"):
        collect_garbage(store, grace=NO_GRACE)
    assert garbage in store


def test_with_no_roots_gc_refuses_and_says_how_to_name_them(fs):
    Tags(fs)["gone"] = only = blob(fs, b"only copy")
    del Tags(fs)["gone"]
    with pytest.raises(UnsafeCollectionError, match="no tags.*casm tag.*keep"):
        collect_garbage(fs, grace=NO_GRACE)
    assert ids_in(fs) == {only}


@pytest.mark.also_on("s3")
def test_a_reused_old_blob_survives_gc_until_its_manifest_is_written(store):
    Tags(store)["kept"] = blob(store, b"kept")
    blob(store, b"reused")
    unused = blob(store, b"unused")
    border = store.backend.now() + (1 if store.backend.remote else 0)
    wait_for(lambda: store.backend.now() > border + 0.01)  # A bucket tells whole seconds.
    reused = blob(store, b"reused")
    store.backend.now = lambda: border + 7 * DAY + 0.005
    assert collect_garbage(store).garbage == {unused}
    assert verify(store, item(store, "late", reused)).ok


def test_an_old_target_can_be_tagged_again_within_the_grace_period(store):
    tags = Tags(store)
    tags["model"] = first = item(store, "first", blob(store, b"weights"))
    tags["model"] = item(store, "second")
    days_pass(store, 6)
    assert not collect_garbage(store).garbage
    tags["model"] = tags.history("model")[0].id
    days_pass(store, 8)
    assert len(collect_garbage(store).garbage) == 1
    assert (tags["model"].hash_str, verify(store).ok) == (first, True)


def test_a_thin_copy_that_arrives_during_gc_is_no_damage(s3, local):
    def thin_copy(name):
        Tags(local)[name] = item(local, name, blob(local, name.encode()))
        copy_closure(local, s3, name, without=["parts"])

    def publish_then_copy(key, data, version):
        done = swap(key, data, version)
        if key == ".cas/sweep" and version is not None:
            thin_copy("second")
        return done

    thin_copy("first")
    garbage, swap = blob(s3, b"garbage"), s3.backend.swap
    s3.backend.swap = publish_then_copy
    assert collect_garbage(s3, grace=NO_GRACE).garbage == {garbage}
    assert sorted(Tags(s3)) == ["first", "second"]


def test_gc_aborts_its_own_abandoned_uploads_and_no_others(s3_server):
    bucket, client = s3_server.new_bucket(), s3_server.client()
    store = open_store(f"s3://{bucket}/a", create=True)
    Tags(store)["kept"] = blob(store, b"kept")
    dead, live = id_of(b"dead"), id_of(b"live")
    spared = [f"a/{live[:2]}/{live[2:]}", f"ab/{dead[:2]}/{dead[2:]}", "a/backup.tar"]
    with store.writing() as writer:
        writer.missing([live])
        for key in (abandoned := f"a/{dead[:2]}/{dead[2:]}.bin", *spared):
            client.create_multipart_upload(Bucket=bucket, Key=key)
        assert "Cleared 1 unfinished write" in casm("gc", "--yes", store=store).stdout
    uploads = client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    # MinIO lists other buckets' uploads too.
    assert {each["Key"] for each in uploads} & {abandoned, *spared} == set(spared)


def test_gc_says_when_versioning_keeps_the_space(s3_server):
    bucket = s3_server.new_bucket()
    store = open_store(f"s3://{bucket}/models", create=True)
    Tags(store)["kept"] = blob(store, b"kept")
    assert collect_garbage(store).notes == ()
    enabled = {"Status": "Enabled"}
    s3_server.client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration=enabled)
    for _ in range(2):  # the second time, over delete markers
        garbage = blob(store, b"garbage")
        assert "freed no space" in casm("gc", "--yes", "--grace", "0", store=store).stdout
        assert garbage not in store


@pytest.mark.slow
def test_3000_objects_need_no_more_than_256_descriptors(local, make_store):
    destination, remote = make_store(), make_store("s3")
    leaves = write_raw(local, [b"%d" % number for number in range(3000)])
    root, part = write_raw(local, [manifest_of(leaves), manifest_of(leaves[:300])])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Other tests' stores may have left connections open in this process.
    inherited = max(0, len(os.listdir("/dev/fd")) - 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256 + inherited, limits[1]))
    try:
        assert len(copy_closure(local, destination, root).copied) == 3001
        assert verify(destination).checked == 3001
        assert len(copy_closure(local, remote, part).copied) == 301
        assert len(collect_garbage(local, leaves[0], grace=NO_GRACE).garbage) == 3001
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_a_chain_of_100000_manifests(local, make_store):
    chain = [b"start"]
    for _ in range(100_000):
        chain.append(manifest_of([id_of(chain[-1])]))
    ids, destination = write_raw(local, chain), make_store()
    assert len(walk(local, ids[-1])) == len(chain)
    assert len(copy_closure(local, destination, ids[-1]).copied) == len(chain)
    assert collect_garbage(destination, ids[0], grace=NO_GRACE).garbage == set(ids[1:])
