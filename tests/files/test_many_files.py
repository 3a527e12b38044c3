"""Putting, getting and copying a folder in many batches, with the limits scaled down."""

import pickle

import pytest

from cas_manifest import Tags, copy_closure, erase, open_store, verify
from cas_manifest.errors import ErasedError
from cas_manifest.files import getting
from cas_manifest.files.intake import manifests, storing
from cas_manifest.operations import copy_plan
from cas_manifest.serializers import get_path, put_path
from cas_manifest.store import claims, writer
from cas_manifest.store.packs import packer, table
from cas_manifest.support import ids
from tests.support.artifacts import id_of
from tests.support.values import make_tree, read_tree

TREE = {
    f"folder {n}": {f"file {m}": b"%d %d" % (n, m) for m in range(9)} | {"same": b"same"}
    for n in range(4)
}
OBJECTS = 4 * 9 + 1 + 5


@pytest.fixture
def data(tmp_path):
    return make_tree(tmp_path / "data", TREE)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module, name in [
        (ids, "MOST_PLAIN"),
        (manifests, "ENTRIES_PER_ROUND"),
        (storing, "_FILES_WORTH_LOOKING_AHEAD"),
        (getting, "_FILES_AT_ONCE"),
        (copy_plan, "_IDS_PER_SLICE"),
        (writer, "_UPLOADS_PER_BATCH"),
        (claims, "_MOST_WRITTEN_IDS"),
    ]:
        monkeypatch.setattr(module, name, 7)
    monkeypatch.setattr(packer, "_IDS_WORTH_REMEMBERING", 3)
    monkeypatch.setattr(table, "_MOST_ROWS_TO_HOLD", 0)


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
