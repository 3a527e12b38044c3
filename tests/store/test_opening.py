import json
import os

import pytest
from hashfs import HashFS

from cas_manifest import LocalStore, S3CasInfo, S3HashFS, Tags, open_store, walk
from cas_manifest.errors import FormatError, InvalidInputError, StoreError, StoreNotFoundError
from cas_manifest.store.bucket import BucketStore
from tests.support.artifacts import blob, item

pytestmark = pytest.mark.also_on("s3", "boto3", "packed")
PASSWORD = "hunter2"  # pragma: allowlist secret


def test_a_new_store_is_marked_with_its_format_and_layout(store):
    config = json.loads(store.backend.read(".cas/config.json").data)
    assert config == {"format": 1 + store.packed, "depth": 1, "width": 2, "algorithm": "sha256"}
    kind = {"s3": S3HashFS, "az": BucketStore}.get(store.location[:2], LocalStore)
    assert type(open_store(store.location)) is kind


def test_packed_is_asked_for_at_creation_and_converts_nothing(store, tmp_path):
    assert open_store(store.location, create=True).packed == store.packed
    unmarked = HashFS(str(tmp_path))
    blob(unmarked, b"from hashfs")
    for location in [unmarked.root] if store.packed else [store.location]:
        with pytest.raises(FormatError, match="plain.*casm pack"):
            open_store(location, create=True, packed=True)
        assert not open_store(location).packed


def test_only_create_makes_a_store(store):
    for _ in range(2):
        with pytest.raises(StoreNotFoundError, match="casm init"):
            open_store(store.location + "-typo")


@pytest.mark.parametrize(
    "layout", [(4, 1, "sha256"), (2, 3, "md5"), (0, 0, "sha1"), (1, 2, "sha3_256")], ids=str
)
def test_the_layout_of_a_plain_folder_is_detected(tmp_path, layout):
    plain = HashFS(str(tmp_path), *layout)
    root = item(plain, "root", blob(plain, b"leaf", "txt"))
    for store in (open_store(tmp_path), LocalStore(tmp_path)):
        assert (store.depth, store.width, store.algorithm) == layout
        assert len(walk(store, root)) == 2


def test_a_hashfs_that_disagrees_with_the_marker_is_refused(local):
    with pytest.raises(FormatError, match="has depth 1.*opened with depth 4"):
        Tags(HashFS(local.location))


@pytest.mark.parametrize(("config", "words"), [(b'{"format": 4}', "format 4"), (b"{", "damaged")])
def test_a_newer_or_damaged_marker_is_refused(store, config, words):
    store.backend.write(".cas/config.json", [config], len(config))
    with pytest.raises(FormatError, match=words):
        open_store(store.location, create=True)


@pytest.mark.parametrize(
    "location", ["", "gs://b/p", "s3:/b/p", "s3://", f"s3://key:{PASSWORD}@b/p"]
)
def test_other_locations_are_refused(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match="s3://bucket/prefix") as caught:
        open_store(location, create=True)
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_store_can_be_the_whole_bucket(s3_server, s3_client):
    bucket = s3_server.new_bucket()
    leaf = blob(open_store(f"s3://{bucket}", create=True), b"leaf")
    assert s3_client.head_object(Bucket=bucket, Key=f"{leaf[:2]}/{leaf[2:]}")["ContentLength"] == 4
    assert leaf in open_store(f"s3://{bucket}/")


@pytest.mark.parametrize(
    "location", ["s3:b", "s3//b/p", "file:/p", " s3://b/p", "store\n", "store ", "~nobody-here/p"]
)
def test_a_doubtful_path_makes_no_folder_but_opens_a_store_that_is_there(
    location, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match=r"\./NAME/"):
        open_store(location, create=True)
    assert not list(tmp_path.iterdir())
    made = open_store(f"./{location}/", create=True).location
    assert open_store(location).location == open_store(made).location == made


def test_a_home_and_bytes_are_understood_and_a_file_is_named(tmp_path, monkeypatch, s3):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert open_store("~/é", create=True).location == str(tmp_path / "é")
    assert open_store(os.fsencode(tmp_path / "é")).location == str(tmp_path / "é")
    assert open_store(s3.location, cache="~/cache").root == str(tmp_path / "cache")
    (tmp_path / "file").write_text("mine")
    for create in (False, True):
        with pytest.raises(StoreNotFoundError, match="is a file"):
            open_store(tmp_path / "file", create=create)


@pytest.mark.parametrize(
    "rest",
    [
        "//p",
        "/a//p",
        "/./p",
        "/a/../p",
        f"/p?key={PASSWORD}",
        f"?key={PASSWORD}",
        "/p#x",
        "/p ",
        "/p\n",
    ],
)
def test_a_doubtful_prefix_is_neither_created_nor_taken_for_another(s3_server, s3_client, rest):
    bucket = s3_server.new_bucket()
    open_store(f"s3://{bucket}/p", create=True)
    before = s3_client.list_objects_v2(Bucket=bucket)["KeyCount"]
    with pytest.raises(InvalidInputError, match="s3://bucket/prefix") as caught:
        open_store(f"s3://{bucket}{rest}", create=True)
    assert "hunter2" not in str(caught.value)
    assert s3_client.list_objects_v2(Bucket=bucket)["KeyCount"] == before


def test_spellings_of_one_location(bucket):
    store = open_store(f"S3://{bucket}/my data/é%20+/", create=True)
    Tags(store)["leaf"] = leaf = blob(store, b"leaf")
    for end in ("", "/", "//"):
        again = open_store(f"s3://{bucket}/my data/é%20+{end}")
        assert (again.location, set(walk(again, "leaf"))) == (store.location, {leaf})
        assert again.count() == 1


@pytest.mark.parametrize("prefix", ["", "p/", "p//", "/p", "a//p", "a/../p", "p?x#y", " p "])
def test_the_location_of_a_store_at_any_prefix_reopens_it(
    moto_server, monkeypatch, tmp_path, prefix
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server.endpoint)
    bucket = moto_server.new_bucket()
    blob(open_store(f"s3://{bucket}/p", create=True), b"a neighbour's")
    store = S3HashFS(tmp_path, moto_server.client(), S3CasInfo(bucket, prefix))
    Tags(store)["leaf"] = leaf = blob(store, b"leaf")
    again = open_store(store.location)
    assert again.s3_cas_info == S3CasInfo(bucket, prefix)
    assert (set(walk(again, "leaf")), again.count()) == ({leaf}, 1)


@pytest.mark.parametrize("prefix", ["/p", "", "p/"])
def test_a_prefix_that_the_server_does_not_keep_is_refused(s3_server, s3_client, tmp_path, prefix):
    if s3_server.kind != "minio":
        pytest.skip("MinIO is known not to keep such keys")
    store = S3HashFS(tmp_path, s3_client, S3CasInfo(s3_server.new_bucket(), prefix))
    with pytest.raises(StoreError, match="two slashes in a row"):
        blob(store, b"leaf")


def test_a_directory_bucket_is_refused_by_name(s3_client, tmp_path):
    bucket = "models--usw2-az1--x-s3"
    with pytest.raises(InvalidInputError, match="S3 Express"):
        S3HashFS(tmp_path, s3_client, S3CasInfo(bucket, "p"))
    with pytest.raises(InvalidInputError, match="S3 Express"):
        open_store(f"s3://{bucket}/p", create=True)
