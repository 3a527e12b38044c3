"""A copy asks its source for each manifest once, and does not depend on being able to."""

import os
import shutil
import tempfile

import pytest

from cas_manifest import Tags, copy_closure, verify
from cas_manifest.operations import spool
from tests.support.artifacts import ids_in, item

MANIFESTS = 21
IN_MEMORY = 2  # the root and one more


@pytest.fixture
def reads_in_a_copy(watched, local, make_store, monkeypatch):
    """Copies manifests that overflow the spool's memory out of S3, and counts their GETs."""
    monkeypatch.setattr(spool, "BYTES_IN_MEMORY", 4000)
    parts = (item(local, f"{number}" + "x" * 1000) for number in range(MANIFESTS - 1))
    Tags(local)["model"] = item(local, "model", *parts)
    copy_closure(local, watched.store, "model")

    def copy(**options):
        destination = make_store()
        requests = watched.during(
            lambda: copy_closure(watched.store, destination, "model", **options)
        )
        assert ids_in(destination) == ids_in(local)
        assert verify(destination).ok
        on_objects = (r for r in requests if "list-type" not in r.target)
        return sum(bool(local.layout.digest_of(each.target)) for each in on_objects)

    return copy


def test_manifests_beyond_the_memory_are_still_read_once(reads_in_a_copy):
    assert reads_in_a_copy() == MANIFESTS


def test_manifests_beyond_the_temporary_file_are_read_again(reads_in_a_copy, monkeypatch):
    monkeypatch.setattr(spool, "BYTES_ON_DISK", 10_000)
    assert MANIFESTS < reads_in_a_copy() < 2 * MANIFESTS


def test_a_nearly_full_disk_is_left_to_the_destination(reads_in_a_copy, monkeypatch):
    usage = shutil.disk_usage(tempfile.gettempdir())._replace(free=25_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert reads_in_a_copy() == 2 * MANIFESTS - IN_MEMORY - 2


def test_a_copy_from_a_folder_makes_no_temporary_file(local, make_store, monkeypatch):
    monkeypatch.setattr(spool, "BYTES_IN_MEMORY", 4000)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: pytest.fail("it made one"))
    root = item(local, "root", *(item(local, f"{number}" * 1000) for number in range(9)))
    assert len(copy_closure(local, make_store(), root).copied) == 10


def test_a_copy_needs_no_temporary_folder(reads_in_a_copy, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert reads_in_a_copy() == 2 * MANIFESTS - IN_MEMORY


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_copy_outlives_a_full_temporary_folder(reads_in_a_copy, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    assert reads_in_a_copy() == 2 * MANIFESTS - IN_MEMORY


def test_damage_to_the_temporary_file_does_not_reach_the_destination(
    reads_in_a_copy, monkeypatch, tmp_path
):
    path = tmp_path / "spool"
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: path.open("w+b", buffering=0))

    def damage(progress):
        if progress[:2] == ("Reading", MANIFESTS):
            path.write_bytes(path.read_bytes().replace(b"x", b"y"))

    assert reads_in_a_copy(progress=damage) == 2 * MANIFESTS - IN_MEMORY
