import datetime as dt
import decimal

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from cas_manifest import Table
from cas_manifest.errors import UnstorableError
from cas_manifest.serializers import serializer_for

NAN = float("nan")
COLUMNS = {
    "float": pa.array([NAN, None]),
    "seconds": pa.array([1, None], pa.timestamp("s", "Europe/Oslo")),
    "date": pa.array([0, 86_400_000], pa.date64()),
    "a.b": pa.array([[NAN], None]),
    "a": pa.array([{"b": "x"}, None]),
    "coded": pa.array(["b", "a"]).dictionary_encode(),
    "numbers": pa.array([7, 7]).dictionary_encode(),
    "decimal": pa.array([decimal.Decimal("1.50"), None]),
    "large": pa.array([b"\xff", b""], pa.large_binary()),
    "none": pa.nulls(2),
}


def test_an_arrow_table_comes_back_with_its_types_and_metadata(store):
    table = pa.table(COLUMNS, metadata={"origin": "here"})
    assert serializer_for(table) is Table
    manifest = Table.pack(table, store)
    found = manifest.unpack(store)
    assert found.schema.equals(table.schema, check_metadata=True)
    assert repr(found.to_pylist()) == repr(table.to_pylist())
    assert manifest.unpack(store, columns=["coded", "a"]) == table.select(["coded", "a"])
    assert Table.pack(pa.concat_tables([table[:1], table[1:]]), store) == manifest


def test_a_polars_frame_comes_back_as_one(local):
    frame = pl.DataFrame(
        {
            "x": [NAN, None],
            "time": [dt.datetime(2020, 1, 1, tzinfo=dt.UTC), None],
            "kind": pl.Series(["secret", "secret"], dtype=pl.Enum(["other", "secret"])),
            "category": pl.Series(["b", "a"], dtype=pl.Categorical),
            "pairs": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.UInt8, 2)),
        }
    )
    for each in (frame, frame[:0], pl.DataFrame()):
        assert serializer_for(each) is Table
        manifest = Table.pack(each, local)
        assert_frame_equal(manifest.unpack(local), each, check_exact=True)
        assert "secret" not in manifest.model_dump_json()


@pytest.mark.parametrize(
    ("table", "why"),
    [
        (pa.table({"ok": [1], "x": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}), "'x'"),
        (pa.table({"x": pa.DictionaryArray.from_arrays([1], [5, 6])}), "'x'.*changed"),
        (pa.table([[1], [2]], ["x", "x"]), "a name of its own"),
        (pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object)}), "'x'.*Python objects"),
        ({"x": [1]}, "not a dict"),
    ],
    ids=list("abcde"),
)
def test_what_would_not_come_back_is_refused_by_its_column(local, table, why):
    with pytest.raises(UnstorableError, match=why):
        Table.dump(table, local)
    assert not local.count()
