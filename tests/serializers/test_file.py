import os

import pytest

from cas_manifest import BUILTINS, BlobRef, File, Registry, SerializableRegistry, verify, walk
from cas_manifest.errors import ManifestError, SourceError
from tests.support.artifacts import blob, id_of


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbfa;b\r\n007;NA\r\n"])
def test_it_opens_as_a_private_copy_with_its_name(fs, tmp_path, data):
    (source := tmp_path / "données \udcff.tar.gz").write_bytes(data)
    address = File.dump(source, fs)
    assert Registry(fs, [File]).load(address).data == BlobRef(id_of(data), len(data))
    with SerializableRegistry(fs, BUILTINS).open(address) as path:
        assert (path.name, path.read_bytes()) == (source.name, data)
        with path.open("ab") as file:
            file.write(b"scribble")
        (path.parent / "beside").touch()
    assert not path.parent.exists()
    assert verify(fs).ok


def test_close_leaves_a_path_that_it_did_not_open(tmp_path):
    (mine := tmp_path / "mine").touch()
    File.close(mine)
    assert mine.exists()


def test_a_file_that_looks_like_a_manifest_stays_a_file(local, tmp_path):
    text = '{"class": "Item", "value": {"part": {"hash_str": "%s"}}}' % ("a" * 64)
    (tmp_path / "item.json").write_text(text)
    graph = walk(local, File.dump(tmp_path / "item.json", local))
    assert sorted(kind for _, kind in graph.nodes(data="kind")) == ["blob", "manifest"]


def test_what_is_no_file_is_refused(local, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for value, words in [
        (tmp_path, "Store it as a Directory"),
        (tmp_path / "absent", "absent.*No such file"),
        (tmp_path / "pipe", "is a FIFO.*casm put -"),
        ("a\0b", "null"),
        (b"content", "Expected a path"),
    ]:
        with pytest.raises(SourceError, match=words):
            File.dump(value, local)


@pytest.mark.parametrize("name", ["../x", "/x", "..", ""])
def test_a_name_that_leads_elsewhere_is_refused(local, name):
    with pytest.raises(ManifestError, match="not a plain file name"):
        File(name=name, data=BlobRef(blob(local, b"x"), 1)).unpack(local)
