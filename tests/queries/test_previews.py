import io
import json
import pickle
import random
import re

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import save

from cas_manifest.errors import IntegrityError
from cas_manifest.queries.previews import HEAD_BYTES, preview
from tests.support.artifacts import blob, flip_a_byte


def look(store, data, name=""):
    return preview(store, blob(store, data), name)


def as_parquet(columns, **options):
    parquet.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        b'a,b\n1,"x\ny"\n',
        b'\xef\xbb\xbfa,b\r\n1,"x\ny"\r\n\r\n',
        b'a;b\n1;"x\ny"',
        'a\tb\r\n1\t"x\ny"\r\n'.encode("utf-16"),
    ],
)
def test_a_csv_file_reads_alike_however_it_was_saved(local, data):
    found = look(local, data, "T.CSV")
    assert (found.header, found.rows) == (["a", "b"], [["1", "x\\ny"]])
    assert found.caption == "1 row, and 2 columns"


def test_a_long_csv_file_shows_no_row_that_was_cut_short(local):
    row = ["x" * 150] * 60
    found = look(local, (",".join(row) + "\n").encode() * 100, "t.csv")
    assert found.rows == [row[:50]] * 27
    assert found.caption == "The first 27 rows, and the first 50 of 60 columns"


def test_json_is_indented_only_if_that_changes_no_value(local):
    assert look(local, b'{"a":[1]}', "m.json").lines == ["{", '  "a": [', "    1", "  ]", "}"]
    for text in ('{"a": 1, "a": 2}', "[0.10000000000000000001]", "[" * 9000, "{oops"):
        assert look(local, text.encode(), "m.json").lines == [text]


def test_text_has_no_control_characters(local):
    assert look(local, b"\x1b[31mred\x1b[0m\r\n\x07\tb\n").lines == ["red", "\\x07   b"]


def test_shapes_come_from_headers(local):
    assert look(local, as_npy(np.zeros((2, 3), "f4"))).rows == [("float32", "[2, 3]", "6")]
    found = look(local, save({"w": np.zeros((4, 5), "f2")}, {"format": "pt"}))
    assert (found.caption, found.rows) == (
        "1 tensor with 20 values",
        [("w", "F16", "[4, 5]", "20")],
    )


def test_nothing_is_unpickled(local, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "not opened" in look(local, pickle.dumps(Trap())).caption
    assert look(local, as_npy(np.array([Trap()]))).rows == [("object", "[1]", "1")]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "header", [{"w": 1}, {"w": {"dtype": "F", "shape": ["x", 10**9]}}, {"w": {"dtype": "F"}}]
)
def test_a_malformed_tensor_header_is_refused(local, header):
    text = json.dumps(header).encode()
    assert "cannot be read" in look(local, len(text).to_bytes(8, "little") + text).caption


def test_what_cannot_be_shown_says_why(local):
    assert "empty" in look(local, b"").caption
    assert "no preview" in look(local, b"a\0b").caption
    assert "cannot be read" in look(local, b"\x93NUMPY\x01\x00\x04\x00{'a\n").caption
    assert look(local, b"<svg onload='alert(1)'/>", "a.png").kind == "text"


def test_a_damaged_small_file_is_never_shown(store):
    flip_a_byte(store, blob_id := blob(store, b"some text"))
    with pytest.raises(IntegrityError):
        preview(store, blob_id, "a.txt")


@pytest.mark.slow
def test_parquet(local):
    found = look(local, as_parquet({"n": range(500), "s": [None, "x" * 999] * 250}))
    assert found.caption == "The first 100 rows of 500, and 2 columns"
    assert (found.header, found.types) == (["n", "s"], ["int64", "string"])
    assert found.rows[:2] == [["0", None], ["1", "x" * 200 + "…"]]
    assert look(local, as_parquet({"n": pa.array([], "int8")})).caption == "0 rows, and 1 column"
    assert "cannot be read as Parquet" in look(local, b"PAR1 and nothing else").caption


@pytest.mark.slow
def test_a_small_parquet_file_that_unpacks_to_gigabytes_is_refused(local):
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * 100, "int32"), ["x" * 20_000_000])
    data = as_parquet(
        dict.fromkeys("abc", cells),
        compression="zstd",
        store_schema=False,
        dictionary_pagesize_limit=2**30,
        write_statistics=False,
    )
    assert len(data) < 10_000
    before = psutil.Process().memory_info().rss
    assert "more than a preview may" in look(local, data).caption
    assert psutil.Process().memory_info().rss < before + 50 * 2**20


@pytest.mark.slow
def test_previews_of_large_blobs_fetch_only_ranges(watched):
    noise = np.frombuffer(random.Random(0).randbytes(32 * 2**20), "i8")
    files = {
        "t.parquet": (as_parquet({"n": noise}), 4 * 2**20),
        "a.npy": (as_npy(noise), HEAD_BYTES),
        "w.safetensors": (save({"w": noise}), HEAD_BYTES),
        "t.csv": (b"1,2\n" * 2**23, HEAD_BYTES),
        "log.txt": (b"a line\n" * 2**22, HEAD_BYTES),
    }
    for name, (data, most) in files.items():
        blob_id = blob(watched.store, data)
        watched.requests.clear()
        found = preview(watched.store, blob_id, name)
        assert found.rows or found.lines
        reads = [r for r in watched.requests if r.method == "GET" and blob_id[2:] in r.target]
        ranges = [r.headers.get("Range", "") for r in reads if "list-type" not in r.target]
        spans = [re.fullmatch(r"bytes=(\d+)-(\d+)", text).groups() for text in ranges]
        assert 0 < sum(int(last) - int(first) + 1 for first, last in spans) <= most, name
