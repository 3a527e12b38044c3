import io
import random
import tarfile

import pytest

from cas_manifest import Directory
from cas_manifest.errors import IntegrityError, LimitError
from cas_manifest.files import downloads
from cas_manifest.files.downloads import file_download, folder_download
from tests.support.artifacts import blob, flip_a_byte, id_of, overwrite


@pytest.fixture
def folder(store, tmp_path):
    top = tmp_path / "top"
    (top / "sub" / "empty").mkdir(parents=True)
    (top / "sub" / ("é" * 100)).write_bytes(b"text")
    (top / "run").touch(0o755)
    (top / "link").symlink_to("run")
    return Directory.dump(top, store).id


def test_an_archive_holds_the_whole_folder(store, folder):
    size, chunks = folder_download(store, folder, "data")
    data = b"".join(chunks)
    assert len(data) == size
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        assert archive.extractfile("data/sub/" + "é" * 100).read() == b"text"
        assert archive.getmember("data/sub/empty").isdir()
        assert archive.getmember("data/run").mode == 0o755
        assert archive.getmember("data/link").linkname == "run"


def test_an_archive_with_a_damaged_file_breaks_off(store, folder):
    flip_a_byte(store, id_of(b"text"))
    with pytest.raises(IntegrityError):
        b"".join(folder_download(store, folder, "data").chunks)


def test_a_folder_of_too_many_entries_is_refused(store, folder, monkeypatch):
    monkeypatch.setattr(downloads, "ENTRIES_OF_AN_ARCHIVE", 4)
    with pytest.raises(LimitError, match="casm get"):
        folder_download(store, folder, "data")


@pytest.mark.parametrize("change", [-1, 0, 1])
def test_a_damaged_file_never_reaches_its_stated_size(local, change):
    data = random.Random(0).randbytes(9 * 2**20)
    blob_id = blob(local, data)
    assert b"".join(file_download(local, blob_id).chunks) == data
    overwrite(local, blob_id, b"?" * (len(data) + change))
    (size, chunks), received = file_download(local, blob_id), []
    with pytest.raises(IntegrityError):
        received.extend(chunks)
    assert sum(map(len, received)) < size
