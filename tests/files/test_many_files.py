"""Working on a folder in many batches, with the limits scaled down."""

import errno
import io
import pickle
import tempfile

import pytest

from cas_manifest import Tags, collect_garbage, copy_closure, erase, evict, open_store, verify
from cas_manifest.backends.s3 import backend
from cas_manifest.errors import ErasedError
from cas_manifest.serializers import get_path, put_path
from tests.support.artifacts import NO_GRACE, id_of
from tests.support.packed import reopened
from tests.support.small_batches import small_batches  # noqa: F401
from tests.support.values import make_tree, read_tree

TREE = {
    f"folder {n}": {f"file {m}": b"%d %d" % (n, m) for m in range(9)} | {"same": b"same"}
    for n in range(4)
}
OBJECTS = 4 * 9 + 1 + 5


@pytest.fixture
def data(tmp_path):
    return make_tree(tmp_path / "data", TREE)


@pytest.mark.also_on("packed")
@pytest.mark.parametrize("packed", [False, True])
def test_a_folder_survives_a_put_a_copy_and_a_get(store, data, tmp_path, packed):
    Tags(store)["data"] = put_path(store, data)
    other = open_store(tmp_path / "other", create=True, packed=packed)
    part = copy_closure(store, other, "data:folder 1")
    rest = copy_closure(store, other, "data")
    assert (len(part.copied), len(rest.copied)) == (11, OBJECTS - 11)
    assert rest.present == part.copied and pickle.loads(pickle.dumps(rest)) == rest
    again = copy_closure(store, other, "data")
    assert (again.copied, again.present) == (set(), part.copied | rest.copied)
    assert verify(other).ok and verify(other).checked == OBJECTS
    assert read_tree(get_path(other, "data", tmp_path / "back")) == TREE


@pytest.mark.also_on("packed")
def test_an_erased_file_of_a_late_batch_is_named_or_skipped(store, data, tmp_path):
    Tags(store)["data"] = put_path(store, data)
    erase(store, "data:folder 3/file 8", reason="asked")
    with pytest.raises(ErasedError, match="folder 3/file 8"):
        get_path(store, "data", tmp_path / "back")
    with pytest.raises(ErasedError, match="folder 3/file 8"):
        put_path(store, data)
    (data / "folder 3/file 8").unlink()
    back = get_path(store, "data", tmp_path / "back", skip_erased=True)
    assert read_tree(back) == read_tree(data)


@pytest.mark.also_on("packed")
def test_gc_and_evict_touch_only_what_they_should(store, data, tmp_path):
    tags, other = Tags(store), open_store(tmp_path / "other", create=True)
    tags["data"] = put_path(store, data)
    tags["part"] = put_path(store, data / "folder 2")
    copy_closure(store, other, "data")
    del tags["data"]
    plan = collect_garbage(store, grace=NO_GRACE, dry_run=True)
    report = collect_garbage(store, grace=NO_GRACE, only=plan.garbage)
    assert report.garbage == plan.garbage and len(report.garbage) == OBJECTS - 11
    assert verify(store).ok and verify(store).checked == 11
    assert read_tree(get_path(store, "part", tmp_path / "part")) == TREE["folder 2"]

    copy_closure(other, store, "data", force=True)
    evict(store, "data", kept_in=other)
    assert verify(store).ok and verify(other).ok and len(verify(store).evicted) == 27
    copy_closure(other, store, "data")
    assert read_tree(get_path(store, "data", tmp_path / "back")) == TREE


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("is_full", [False, True])
def test_a_large_index_table_goes_through_a_file_if_there_is_room(
    packed, tmp_path, monkeypatch, is_full
):
    def new_file():
        files.append(real())
        return files[-1]

    files, real = [], FullDisk if is_full else tempfile.TemporaryFile
    monkeypatch.setattr("tempfile.TemporaryFile", new_file)
    monkeypatch.setattr(backend, "PART_BYTES", 2000)  # The table is larger, and no manifest is.
    tree = {f"{n}": {f"{m}": b"%d %d" % (n, m) for m in range(7)} for n in range(6)}
    put_path(packed, make_tree(tmp_path / "data", tree))
    assert files and all(file.closed for file in files)
    index = reopened(packed).objects.index
    assert len(index.scan(list)) == 6 * 7 and index.has_catalog
    assert not (index._broken or index._unlisted)


@pytest.mark.slow
def test_a_plain_bucket_is_searched_once_and_in_order_and_sent_each_file_once(
    s3, data, monkeypatch
):
    def find(stems, **options):
        asked.extend(sorted(stem.replace("/", "") for stem in stems))
        return real_find(stems, **options)

    def write(stored, chunks):
        sent.append(stored.id)
        real_write(stored, chunks)

    asked, sent, real_find, real_write = [], [], s3.backend.find_online, s3.objects.write
    monkeypatch.setattr(s3.backend, "find_online", find)
    monkeypatch.setattr(s3.objects, "write", write)
    blobs = {id_of(content) for files in TREE.values() for content in files.values()}
    once = blobs - {id_of(b"same")}
    for due in (blobs, set()):
        assert verify(s3, put_path(s3, data)).ok
        assert [blob for blob in asked if blob in once] == sorted(once)
        assert sorted(blob for blob in sent if blob in blobs) == sorted(due)
        asked.clear(), sent.clear()
