import json

import pytest
from hashfs import HashFS

from cas_manifest import LocalStore, S3HashFS, Tags, open_store, walk
from cas_manifest.errors import FormatError, InvalidInputError, StoreNotFoundError
from tests.support.artifacts import blob, item


def test_a_new_store_is_marked_with_its_format_and_layout(store):
    config = json.loads(store.backend.read(".cas/config.json").data)
    assert config == {"format": 1, "depth": 1, "width": 2, "algorithm": "sha256"}
    kind = S3HashFS if store.location.startswith("s3://") else LocalStore
    assert type(open_store(store.location)) is kind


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


@pytest.mark.parametrize(("config", "words"), [(b'{"format": 2}', "format 2"), (b"{", "damaged")])
def test_a_newer_or_damaged_marker_is_refused(store, config, words):
    store.backend.write(".cas/config.json", [config], len(config))
    with pytest.raises(FormatError, match=words):
        open_store(store.location, create=True)


@pytest.mark.parametrize("location", ["", "gs://b/p", "s3:/b/p", "s3://", "s3://key:hunter2@b/p"])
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
