"""A few folder manifests, each listing the next many times, that understate their files."""

import os
import resource
import subprocess

import pytest

from cas_manifest import Directory, Registry, diff, lineage
from cas_manifest.errors import LimitError
from cas_manifest.files import getting, repeats
from cas_manifest.files.listings import Listing
from cas_manifest.format.shapes import Entry
from cas_manifest.serializers import get_path
from tests.support.artifacts import id_of
from tests.support.command import CASM, casm
from tests.support.lineages import blob_ref, manifest, ref


def nested(store, content, levels=10, width=10, size=1):
    entry = {"kind": "file", "ref": content}
    for _ in range(levels):
        entries = [{"name": str(number), **entry} for number in range(width)]
        top = manifest(store, "cas.Directory", entries=entries, files=1, size=size)
        entry = {"kind": "folder", "ref": ref(top)}
    return top


@pytest.mark.parametrize("line", ["get {0} out", "run --in x={0} -- touch ran", "diff {0} {1}"])
@pytest.mark.slow
def test_going_through_every_file_is_refused(local, tmp_path, line):
    ids = [nested(local, blob_ref(local, data)) for data in (b"a", b"b")]
    done = subprocess.run(
        [*CASM, "-s", local.location, *line.format(*ids).split()],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (15, 15)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "repeats its subfolders" in done.stderr
    assert not os.listdir(tmp_path)


def test_unpacking_is_refused_before_anything_is_made(local, monkeypatch):
    folder = Registry(local, [Directory]).load(nested(local, blob_ref(local, b"a")))
    monkeypatch.setattr(getting, "_create", lambda *_: pytest.fail("it went ahead"))
    with pytest.raises(LimitError, match="10,000,000 entries"):
        folder.unpack(local)


def test_the_limit_is_on_repeats_and_not_on_size(local, tmp_path, monkeypatch):
    monkeypatch.setattr(getting, "ENTRIES_TO_WRITE", 10)
    content = blob_ref(local, b"a")
    assert len(list(get_path(local, nested(local, content, 2), tmp_path / "a").rglob("*"))) == 110
    with pytest.raises(LimitError):
        get_path(local, nested(local, content, 4), tmp_path / "b")
    x, y, file = Entry("x", "folder", "x"), Entry("y", "folder", "y"), Entry("f", "file")
    tree = {"top": Listing([x, x, file]), "x": Listing([y, file]), "y": Listing([])}
    assert repeats.count_entries(tree) == 7


def test_diff_lists_each_place_of_a_repeated_folder(local):
    report = diff(local, *(nested(local, blob_ref(local, data), 3) for data in (b"a", b"b")))
    assert [each.file for each in report.differences] == ["/".join(f"{n:03}") for n in range(1000)]


@pytest.mark.parametrize(("levels", "size"), [(10, 1), (400, 10**400)], ids=["10", "400"])
def test_show_and_lineage_answer(local, levels, size):
    top = nested(local, blob_ref(local, b"a"), levels, size=size)
    for words in (["show"], ["lineage"], ["lineage", "--raw"]):
        assert top[:12] in casm(*words, top, store=local).stdout


def crossed(store, content, levels):
    """Two folders a level, which both list both of the next."""
    below = [{"kind": "file", "ref": content}]
    for _ in range(levels):
        entries = [{"name": str(number), **each} for number, each in enumerate(below)]
        ids = [manifest(store, "cas.Directory", entries=entries, files=n) for n in (1, 2)]
        below = [{"kind": "folder", "ref": ref(each)} for each in ids]
    return ids[0]


def test_lineage_counts_a_missing_object_once(local):
    top = crossed(local, {"hash_str": id_of(b"absent"), "blob_size": 6}, 10)
    assert f"MISSING: {id_of(b'absent')[:12]}" in str(lineage(local, top))


def test_lineage_gives_no_size_that_is_beyond_counting(local):
    shown = str(lineage(local, crossed(local, blob_ref(local, b"a"), 1100)))
    assert "Directory" in shown and "PiB" not in shown
