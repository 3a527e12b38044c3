"""How many requests each operation makes: they are the user's bill."""

import pytest

from cas_manifest import BlobRef, Registry, Tags, collect_garbage, copy_closure, open_store, walk
from cas_manifest.backends import bucket as any_bucket
from cas_manifest.support.parallel import map_parallel
from tests.support.artifacts import NO_GRACE, Item, blob, id_of, item


def folder_of(fs, count):
    """Tag a manifest of `count` blobs as `data`."""
    contents = [str(number).encode() for number in range(count)]
    Tags(fs)["data"] = item(fs, "data", *(BlobRef(blob(fs, each), len(each)) for each in contents))


def test_single_objects(watched):
    store, bill, leaf = watched.store, watched.bill, id_of(b"leaf")
    assert bill(lambda: open_store(store.location)) == {"GET": 1, "LIST": 1}
    # Each write looks for erasures before, and afterwards for a record that it has to end.
    assert bill(lambda: blob(store, b"leaf")) == {"LIST": 3, "PUT": 1}
    assert bill(lambda: blob(store, b"leaf")) == {"LIST": 5, "PUT": 2}  # the PUTs pin it
    assert bill(lambda: store.get(leaf)) == {"LIST": 1}
    assert bill(lambda: item(store, "root", leaf)) == {"LIST": 4, "PUT": 3}
    root = item(store, "root", leaf)
    assert bill(lambda: Registry(store, [Item]).load(root)) == {"GET": 1}
    assert bill(lambda: Tags(store).update(x=root)) == {"LIST": 2, "PUT": 3, "GET": 1}


def test_a_copy_makes_one_request_for_each_object_and_a_few_more(watched, local, make_store):
    store, bill = watched.store, watched.bill
    folder_of(local, 100)
    assert bill(lambda: copy_closure(local, store, "data")) == {"PUT": 104, "GET": 2, "LIST": 6}
    assert bill(lambda: copy_closure(local, store, "data")) == {"PUT": 2, "GET": 2, "LIST": 4}
    assert bill(lambda: copy_closure(store, make_store(), "data")) == {"GET": 102, "LIST": 2}
    assert bill(lambda: walk(store, "data")) == {"GET": 3, "LIST": 2}


def test_gc_reads_no_blob_that_is_kept_and_deletes_in_bulk(watched, local):
    folder_of(local, 100)
    copy_closure(local, watched.store, "data")
    for number in range(20):
        blob(watched.store, b"garbage %d" % number)
    requests = watched.during(lambda: collect_garbage(watched.store, grace=NO_GRACE))
    on_objects = [
        r for r in requests if r.method == "GET" and watched.store.layout.digest_of(r.target)
    ]
    assert len(on_objects) == 21
    for_lost_runs = [r for r in requests if ".cas/runs/" in r.target]
    assert len(for_lost_runs) == 1
    assert len(requests) - len(for_lost_runs) < 21 + 31


@pytest.fixture
def crowded(watched, monkeypatch):
    """A store of twelve pages, with a page scaled down from 1,000 keys to 25."""
    monkeypatch.setattr(any_bucket, "PAGE", 25)
    ids = [id_of(b"%d" % number) for number in range(300)]
    backend = watched.store.backend
    map_parallel(lambda each: backend.put(f"{each[:2]}/{each[2:]}.x", b"x"), ids, 16)
    return sorted(ids)


def test_lookups_list_the_store_only_where_that_costs_less(watched, crowded, local):
    def asked_singly(action):
        prefixes = [
            r.target.partition("prefix=")[2].partition("&")[0] for r in watched.during(action)
        ]
        whole = [each for each in prefixes if each.count("/") == 1]
        return sum(bool(watched.store.layout.digest_of(each)) for each in prefixes), len(whole)

    root = item(local, "root", blob(local, b"one"), blob(local, b"two"))
    assert asked_singly(lambda: copy_closure(local, watched.store, root)) == (3, 0)

    find = watched.store.objects.find
    assert asked_singly(lambda: find(crowded)) == (0, 1)
    singly, listings = asked_singly(lambda: find(crowded[::20]))
    assert (singly >= 13, listings) == (True, 1)
    assert list(find(crowded[::20])) == crowded[::20]
