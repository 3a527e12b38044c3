"""The contract of `Backend`, on every implementation."""

import os

import pytest

from cas_manifest.errors import MissingObjectError
from tests.support.backends import first_then

LARGE = os.urandom(1024) * 17 * 1024


@pytest.fixture(params=["local", "s3", *first_then("boto3", "azure")])
def backend(request, make_store):
    return make_store(request.param).backend


def put(backend, key, data=b"data"):
    backend.write(key, [data], len(data))


def keys(entries):
    return sorted(entry.key for entry in entries)


@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=len)
def test_what_is_written_is_read_streamed_and_listed(backend, data):
    pieces = [data[start : start + 2**20] for start in range(0, len(data), 2**20)]
    backend.write("ab/cd.é #%2f", pieces, len(data))
    assert backend.read("ab/cd.é #%2f")[:2] == (data, len(data))
    assert backend.read("ab/cd.é #%2f", 3)[:2] == (data[:3], len(data))
    assert b"".join(backend.stream("ab/cd.é #%2f", len(data))) == data
    [entry] = backend.list("ab/")
    assert entry[:2] == ("ab/cd.é #%2f", len(data))
    assert abs(entry.modified - backend.now()) < 60


def test_an_absent_key(backend):
    assert backend.read("ab/cd") is None
    assert keys(backend.list("ab/")) == []
    backend.delete(["ab/cd"])
    with pytest.raises(MissingObjectError):
        list(backend.stream("ab/cd", 4))


@pytest.mark.parametrize("data", [b"small", LARGE], ids=len)
def test_a_write_whose_chunks_raise_changes_nothing(backend, data):
    def chunks():
        yield data
        raise ZeroDivisionError

    put(backend, "ab/cd", b"before")
    with pytest.raises(ZeroDivisionError):
        backend.write("ab/cd", chunks(), len(data))
    assert backend.read("ab/cd").data == b"before"
    assert backend.tidy(lambda keys: keys).leftovers == 0


@pytest.mark.parametrize("others", [0, 50])
def test_find_gives_every_extension_and_no_other_key(backend, others):
    for key in ("ab/cd", "ab/cd.tar.gz", "ab/cde", "ab/c", "ac/cd.txt", "ff/ff.x"):
        put(backend, key)
    stems = ["ab/cd", "ff/ff", *(f"{number:02x}/00" for number in range(others))]
    assert keys(backend.find(stems, every=True)) == ["ab/cd", "ab/cd.tar.gz", "ff/ff.x"]
    assert keys(backend.list("ab/cd")) == ["ab/cd", "ab/cd.tar.gz", "ab/cde"]
    backend.delete(["ab/cd", "ab/c"])
    assert keys(backend.list("a")) == ["ab/cd.tar.gz", "ab/cde", "ac/cd.txt"]


@pytest.mark.also_on("azure")  # So the quick run tries Azurite, or says that it is missing.
def test_swap_writes_only_over_the_expected_version(backend):
    assert backend.swap(".cas/x", b"one", None)
    assert not backend.swap(".cas/x", b"two", None)
    first = backend.read(".cas/x").version
    assert backend.swap(".cas/x", b"two", first)
    assert not backend.swap(".cas/x", b"three", first)
    assert backend.read(".cas/x").data == b"two"


@pytest.mark.parametrize("others", [0, 50])
def test_find_in_a_folder_gives_no_key_outside_it(backend, others):
    for key in ("ab", ".cas/x/ab", ".cas/x/ab.1", ".cas/x/abc", ".cas/x/ab.d/e", ".cas/y/ab"):
        put(backend, key)
    stems = ["ab", *(f"{number:02x}0" for number in range(others))]
    assert keys(backend.find(stems, every=True, folder=".cas/x/")) == [".cas/x/ab", ".cas/x/ab.1"]


def test_list_metadata_finds_keys_and_folders_by_their_whole_name(backend):
    for key in (".cas/one", ".cas/twofold", ".cas/three/x"):
        put(backend, key)
    found = backend.list_metadata([".cas/one", ".cas/two", ".cas/three/", ".cas/four/"])
    assert (sorted(found), found[".cas/one"].size) == ([".cas/one", ".cas/three/"], 4)


def test_a_range_is_read_from_its_start(backend):
    put(backend, "ab/cd", b"0123456789")
    assert backend.read("ab/cd", 3, 4)[:2] == (b"456", 10)
    assert backend.view("ab/cd", 8, 5) == (b"89", 10)


def test_sound_storage_passes_the_probes(backend):
    backend.require_conditional_writes()
    backend.require_deletes()
    put(backend, ".cas/x")
    assert not backend.swap(".cas/x", b"other", backend.impossible_version)
