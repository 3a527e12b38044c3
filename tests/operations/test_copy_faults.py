"""Copy and repair between stores that are damaged, or change meanwhile."""

import errno
import mmap
import os
import sys

import pytest

from cas_manifest import BlobRef, Tags, collect_garbage, copy_closure, verify
from cas_manifest.errors import IntegrityError, MissingObjectError, StoreError
from tests.support.artifacts import NO_GRACE, blob, flip_a_byte, ids_in, item, overwrite
from tests.support.command import casm


@pytest.fixture
def source(make_store):
    source = make_store()
    source.leaf = blob(source, b"leaf", "txt")
    source.middle = item(source, "middle", BlobRef(source.leaf, 4))
    Tags(source)["model"] = item(source, "root", source.middle)
    return source


@pytest.mark.parametrize("loss", ["deleted", "truncated"])
def test_copying_again_restores_a_leaf_under_present_parents(source, fs, loss):
    copy_closure(source, fs, "model")
    fs.delete(source.leaf) if loss == "deleted" else overwrite(fs, source.leaf, b"le")
    assert copy_closure(source, fs, "model").copied == {source.leaf}
    assert verify(fs).ok


def test_a_leaf_missing_at_the_source_is_named_and_nothing_is_published(source, store):
    source.delete(source.leaf)
    with pytest.raises(MissingObjectError, match=f"{source.leaf}.*tag 'model'"):
        copy_closure(source, store, "model")
    assert (ids_in(store), list(Tags(store))) == (set(), [])


def test_a_copy_fails_cleanly_if_gc_takes_its_untagged_source(source, store):
    def collect_once_copying(progress):
        if progress.stage == "Copying":
            collect_garbage(source, grace=NO_GRACE)

    root = item(source, "untagged", *(BlobRef(blob(source, each), 3) for each in (b"one", b"two")))
    store.backend.workers = 1
    with pytest.raises(MissingObjectError):
        copy_closure(source, store, root, progress=collect_once_copying)
    assert (root in store, verify(store).ok) == (False, True)


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_repair_that_stops_early_has_written_children_first(source, store, writes):
    def write_then_fail(key, chunks, size):
        if not key.startswith(".cas/") and next(allowed, None) is None:
            raise StoreError("The disk has failed.")
        write(key, chunks, size)

    allowed, write = iter(range(writes)), store.backend.write
    store.backend.write = write_then_fail
    with pytest.raises(StoreError):
        verify(store, Tags(source)["model"], repair_from=source)
    assert (store.count(), verify(store).ok) == (writes, True)


def test_a_lost_chain_is_repaired_in_one_pass(source, local):
    root = source.leaf
    for number in range(50):
        root = item(source, str(number), root)
    seen = []
    assert len(verify(local, root, repair_from=source, progress=seen.append).repaired) == 51
    assert [each.done for each in seen if each.stage == "Repairing"] == list(range(1, 52))


def test_repair_takes_no_closure_for_a_file_that_looks_like_a_manifest(source, local):
    size = source.locate(source.middle).size
    root = item(source, "holds a file", BlobRef(source.middle, size))
    copy_closure(source, local, root)
    local.delete(source.middle)
    assert verify(local, root, repair_from=source).repaired == {source.middle}


def test_what_the_other_store_cannot_mend_is_still_reported(source, store):
    copy_closure(source, store, "model")
    store.delete(source.middle)
    for each in (source, store):
        flip_a_byte(each, source.leaf)
    shown = casm("verify", "--repair-from", source.location, store=store, code=1).stdout
    assert f"repaired  {source.middle}\ncorrupt   Object {source.leaf}" in shown


def test_verify_does_not_report_what_gc_takes_meanwhile(source):
    def collect_once_hashing(progress):
        if progress.stage == "Hashing":
            collect_garbage(source, grace=NO_GRACE)

    garbage = item(source, "garbage", *(blob(source, bytes([number])) for number in range(5)))
    assert verify(source, progress=collect_once_hashing).ok
    assert garbage not in source


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere one thread writes it all")
@pytest.mark.parametrize("mebibytes", [17, 30])
def test_a_disk_error_that_only_the_writing_thread_hears_of_fails_the_copy(
    local, make_store, monkeypatch, mebibytes
):
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fail_once(descriptor, data, write=os.write):
        if errors and isinstance(getattr(data, "obj", None), mmap.mmap):
            raise errors.pop()
        return write(descriptor, data)

    Tags(local)["model"] = large = blob(local, os.urandom(2**20) * mebibytes)
    destination = make_store()
    monkeypatch.setattr(os, "write", fail_once)
    with pytest.raises(StoreError, match="Input/output error"):
        copy_closure(local, destination, "model")
    assert (ids_in(destination), list(Tags(destination))) == (set(), [])
    assert not list(destination.backend.list(".cas/tmp/"))
    assert copy_closure(local, destination, "model").copied == {large}
    assert verify(destination).ok


def test_a_blob_that_grows_after_it_was_listed_is_not_copied(store, make_store):
    first, second = blob(store, b"first"), blob(store, b"second")
    root, destination = item(store, "root", BlobRef(first, 5), BlobRef(second, 6)), make_store()
    store.backend.workers = 1

    def grow(progress):
        if progress.stage == "Copying":
            overwrite(store, second, b"second and more")

    with pytest.raises(IntegrityError, match=second):
        copy_closure(store, destination, root, progress=grow)
    assert ids_in(destination) == {first}
