"""Where a store is, and the variables that say how to open it."""

import math

import pytest

from cas_manifest import open_store
from cas_manifest.settings import Location, Settings


@pytest.mark.parametrize(
    ("text", "bucket", "path"),
    [
        ("s3://models/a/b/", "models", "a/b/"),
        ("S3://models", "models", ""),
        ("AZ://models/a", "models", "a"),
        ("gs://models/a", None, "gs://models/a"),
        ("s3://", "", ""),
        ("s3:/models", None, "s3:/models"),
        ("./s3://models", None, "./s3://models"),
    ],
)
def test_only_a_clouds_url_has_a_bucket(text, bucket, path):
    location = Location.parse(text)
    assert (*location[:2], location.is_bucket) == (bucket, path, bucket is not None)


def test_a_changed_variable_is_obeyed_by_the_next_store(packed, tmp_path, monkeypatch):
    for name, limit, size in (("one", "2kB", 2000), ("two", "", math.inf)):
        monkeypatch.setenv("CASM_CACHE_DIR", str(tmp_path / name))
        monkeypatch.setenv("CASM_CACHE_LIMIT", limit)
        cache = open_store(packed.location).object_cache
        assert (cache.path.startswith(str(tmp_path / name)), cache.limit) == (True, size)


def test_s3_variables_apply_only_to_the_buckets_that_they_name(monkeypatch):
    monkeypatch.setenv("CASM_S3_ANONYMOUS", "public, other")
    monkeypatch.setenv("CASM_TIMEOUT", "5")
    options = Settings().command_options
    assert options("s3://public/store")["anonymous"]
    assert not options("s3://private/public")["anonymous"]
    assert options("public") == {"timeout": 5}
