import datetime as dt
import fractions
import gc
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from cas_manifest import Frame, Registry, walk
from cas_manifest.errors import UnstorableError
from cas_manifest.format.manifest import Manifest, parse_manifest
from cas_manifest.format.shapes import holds_cells
from cas_manifest.serializers.parquet import frames
from cas_manifest.serializers.parquet.cells import object_array
from tests.support.values import round_trip

SALES = pd.DataFrame(
    {
        "shop": ["b", "a", "b", None, "c", "a"],
        "item": [3, 1, 2, 2, 3, 1],
        "price": [1.5, 2.0, np.nan, 4.25, -0.0, 9.0],
        "day": pd.date_range("2024-03-29", periods=6, freq="D"),
    }
)
BANDS = SALES.assign(band=pd.cut(SALES["price"], [0, 2, 5, 10, 20]))
MANY = [f"user {number:04}" for number in range(300)]
AUTUMN = pd.date_range("2024-10-27", periods=4, freq="h", tz="UTC")


def one(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


def indexed(index):
    return pd.DataFrame({"x": range(len(index))}, index=index)


def with_attrs(**attrs):
    frame = one([1])
    frame.attrs = attrs
    return frame


EXACT = {
    "text that looks missing": lambda: one(["NA", "", None]),
    "named index": lambda: SALES.set_index("item"),
    "named range": lambda: SALES.rename_axis("row").rename_axis("field", axis=1).iloc[::-2],
    "integer categories": lambda: one([3, 1, 3, None], pd.CategoricalDtype([3, 2, 1], True)),
    "seconds": lambda: one(["1500-01-01", None, "9999-01-01"], "datetime64[s]"),
    "durations": lambda: one(np.array([1, "NaT"], "timedelta64[s]")),
    "frequency": lambda: indexed(pd.date_range("2024-01-01", periods=3, freq="W-MON")),
    "duration frequency": lambda: indexed(pd.timedelta_range(0, periods=3, freq="15min")),
    "holidays": lambda: indexed(
        pd.bdate_range("2024-12-23", periods=4, freq="C", holidays=["2024-12-25"])
    ),
    "offset": lambda: indexed(pd.date_range("2024-01-15", periods=3, freq=pd.DateOffset(months=2))),
    "object strings": lambda: one(["a", "é"], object),
    "four kinds of missing": lambda: one(["a", None, np.nan, pd.NA, pd.NaT], object),
    "rows but no columns": lambda: SALES[[]],
    "index but no columns": lambda: SALES.set_index("day")[[]],
    "nothing": pd.DataFrame,
    "only labels": lambda: pd.DataFrame(columns=["a", "b"]),
    "empty selection": lambda: BANDS[BANDS["item"] > 9],
    "empty groupby": lambda: SALES[SALES["item"] > 9].groupby(["shop", "item"]).count(),
    "empty slice of groupby": lambda: SALES.groupby(["shop", "day"]).count().iloc[:0],
    "pivot": lambda: SALES.pivot_table("price", "shop", "item"),
    "pivot with margins": lambda: SALES.pivot_table("price", "shop", "item", margins=True),
    "pivot of two": lambda: SALES.pivot_table(["price", "item"], "shop", "day", ["min", "max"]),
    "pivot by day": lambda: SALES.set_index("day").asfreq("D")[["price"]].T,
    "crosstab of bands": lambda: pd.crosstab(BANDS["band"], pd.qcut(BANDS["item"], 2)),
    "cut": lambda: BANDS,
    "cut of times": lambda: one(pd.cut(SALES["day"], 2)),
    "groupby of bands": lambda: BANDS.groupby(["band", "shop"], observed=False)[["price"]].sum(),
    "groupby with NaN": lambda: SALES.groupby(["shop", "price"], dropna=False)[["item"]].sum(),
    "groupby of lists": lambda: SALES.groupby("item")["shop"].agg([list, set, tuple]),
    "groupby of arrays": lambda: SALES.dropna().groupby("item").agg({"shop": "unique"}),
    "aggregates": lambda: SALES.groupby("shop").agg({"price": ["min", "max"]}).reset_index(),
    "resample": lambda: SALES.groupby(["item", pd.Grouper(key="day", freq="2D")]).count(),
    "describe": lambda: SALES.describe(include="all"),
    "profile": lambda: pd.DataFrame({"dtype": BANDS.dtypes, "missing": BANDS.isna().sum()}),
    "transposed": lambda: BANDS.T,
    "melt": lambda: SALES.melt("shop"),
    "concat with keys": lambda: pd.concat({"a": SALES, "b": SALES}),
    "value counts": lambda: SALES.value_counts(dropna=False).to_frame(),
    "dummies": lambda: pd.get_dummies(SALES, columns=["shop"], sparse=True),
    "sparse floats": lambda: one([np.nan, 1.0], "Sparse[float]"),
    "nullable": lambda: SALES.convert_dtypes().assign(ok=pd.array([True, None] * 3)),
    "nullable index": lambda: indexed(pd.Index([2**64 - 1, None], dtype="UInt64")),
    "arrow": lambda: SALES.convert_dtypes(dtype_backend="pyarrow"),
    "arrow lists": lambda: one([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "arrow NaN": lambda: one(pd.arrays.ArrowExtensionArray(pa.array([np.nan, None]))),
    "arrow seconds": lambda: one([1, None], pd.ArrowDtype(pa.timestamp("s", "UTC"))),
    "arrow nulls": lambda: one([None], pd.ArrowDtype(pa.null())),
    "arrow codes": lambda: one(["b", "a"], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
    "strings": lambda: one(["a", None], "string[python]").assign(
        y=pd.array(["b", None], "string[pyarrow]")
    ),
    "zones": lambda: pd.DataFrame(
        {
            "named": AUTUMN.tz_convert("Europe/Paris").as_unit("s"),
            "zoneinfo": AUTUMN.tz_convert(ZoneInfo("Asia/Kolkata")),
            "fixed": AUTUMN.tz_convert(dt.timezone(dt.timedelta(hours=-3.5))),
            "dateutil": AUTUMN.tz_convert("dateutil/America/New_York"),
            "parsed": AUTUMN.tz_convert(dateutil.tz.tzoffset(None, 3600)),
            "tzutc": AUTUMN.tz_convert(dateutil.tz.tzutc()),
            "UTC": AUTUMN,
        },
        index=pd.date_range("2024-10-26", periods=4, freq="D", tz="Europe/London"),
    ),
    "periods": lambda: (
        SALES.assign(month=SALES["day"].shift().dt.to_period("M")).set_index("day").to_period("W")
    ),
    "intervals": lambda: one(pd.arrays.IntervalArray.from_tuples([(0, 2), None, (1, 3)], "both")),
    "small and complex numbers": lambda: one([1.5, np.nan], "float16").assign(y=[1j, np.inf]),
    "many categories": lambda: one(MANY[::-1] * 2, "category"),
    "many unused categories": lambda: one(MANY, "category").iloc[:5],
    "large levels": lambda: indexed(pd.MultiIndex.from_product([MANY, AUTUMN])),
    "boolean categories": lambda: one([True, None, False], "category"),
    "mixed categories": lambda: one([1, "1", (2, 3)], "category"),
    "no categories": lambda: one([None, None], "category"),
    "duplicate labels": lambda: pd.DataFrame([[1, "a", 2.0]], columns=["x", "x", "x_1"]),
    "mixed labels": lambda: pd.DataFrame([range(6)], columns=[1, "1", None, 2.5, (1, 2), b"b"]),
    "odd labels": lambda: pd.DataFrame([range(4)], columns=["", "a.b", "\n", "hash_str"]),
    "default labels": lambda: pd.DataFrame(np.eye(3)),
    "index named as a column": lambda: SALES.set_index("item", drop=False),
    "lists": lambda: one([[1, 2], [], None]),
    "uneven lists": lambda: one([[1, 2.0], ["a", None], [[]]]),
    "dicts": lambda: one([{"a": 1}, {"b": 2}, {}, {1: (2,)}]),
    "empty dicts": lambda: one([{}, {}]),
    "embeddings": lambda: one([np.ones(3, "float32"), None, np.array([np.nan], "float32")]),
    "matrices": lambda: one([np.eye(2), np.array(["a"]), np.array([None, "a"])]),
    "mixed objects": lambda: one([1, "a", 2.5, True, None, b"\xff", 2**80, -np.inf, 1j], object),
    "numpy scalars": lambda: one([np.int8(1), np.float32("nan"), np.datetime64("2024")], object),
    "dates": lambda: SALES.assign(date=SALES["day"].dt.date, time=SALES["day"].dt.time),
    "datetimes": lambda: one([dt.datetime(1, 1, 1), dt.datetime(2024, 1, 1, fold=1)], object),
    "zoned datetimes": lambda: one(list(AUTUMN.tz_convert("Europe/Paris").to_pydatetime()), object),
    "unique days": lambda: BANDS.groupby("item").agg({"day": "unique"}),
    "mixed zones": lambda: one([AUTUMN[1], AUTUMN[1].tz_convert("Europe/Paris")], object),
    "decimals": lambda: one([Decimal("1.5"), Decimal("1.50")]).assign(y=Decimal("2.25")),
    "ids and paths": lambda: one([uuid.UUID(int=1), Path("a/b")]),
    "undecodable text": lambda: one(["\udcff", "a"], object),
    "attrs": lambda: with_attrs(unit="m", bins=(1, 2)).set_flags(allows_duplicate_labels=False),
}


def assert_same(back, frame):
    assert_frame_equal(back, frame, check_exact=True, check_index_type=True, check_column_type=True)
    assert back.attrs == frame.attrs
    for position in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]):
        cells = zip(back.iloc[:, position], frame.iloc[:, position], strict=True)
        assert all(type(ours) is type(theirs) for ours, theirs in cells)


@pytest.mark.parametrize("name", EXACT)
def test_it_comes_back_exactly_and_keeps_its_id(name, local):
    frame = EXACT[name]()
    back = round_trip(Frame, frame, local)
    assert_same(back, frame)
    assert Frame.dump(back, local).id == Frame.dump(frame, local).id


def test_it_works_on_every_store_and_can_be_changed(fs):
    back = round_trip(Frame, BANDS, fs)
    assert_same(back, BANDS)
    back.iloc[0] = back.iloc[1]
    assert back["item"][0] == 1


class Subclass(pd.DataFrame):
    pass


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (SALES.assign(model=object()), "the column 'model'.*holds a object.*astype.*Pickled"),
        (one([[fractions.Fraction(1, 3)]]), "the column 'x'.*Fraction"),
        (one(np.ones(1, np.longdouble)), "the column 'x'.*dtype"),
        (one(["\ud83d\ude00"], object), "the column 'x'.*surrogates"),
        (one([{}], pd.ArrowDtype(pa.struct([]))), "the column 'x'"),
        (one(np.array([2**62], "datetime64[s]")), "the column 'x'"),
        (one(AUTUMN.tz_convert(dateutil.tz.tzlocal())), "the column 'x'.*tz_convert"),
        (indexed(pd.Index([object()])), "the index"),
        (pd.DataFrame({range(2): [1]}), r"the column labels.*range\(0, 2\).*Rename"),
        (with_attrs(source=print), "its attrs"),
        (SALES["price"], "to_frame"),
        (Subclass({"x": [1]}), "a Subclass would not come back"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_is_refused_before_anything_is_stored(value, words, local):
    with pytest.raises(UnstorableError, match=words):
        Frame.dump(value, local)
    assert local.count() == 0


def test_a_write_that_reads_back_changed_is_refused(local, monkeypatch):
    def write_rounded(table, file):
        pq.write_table(table.set_column(2, "price", pa.compute.round(table["price"])), file)

    monkeypatch.setattr(frames, "write_table", write_rounded)
    with pytest.raises(UnstorableError, match="the column 'price' exactly: it would come back"):
        Frame.dump(SALES, local)


def test_frames_that_only_compare_equal_get_different_ids(local):
    cells = [True, 1, 1.0, "1", Decimal(1)]
    alike = [one([cell], dtype) for cell in cells[:3] for dtype in (None, object)]
    alike += [one([cell], object) for cell in (*cells[3:], None, np.nan)]
    alike += [one([0.0]), one([-0.0]), one([1], "Int64"), one([1], "category")]
    assert len({Frame.dump(frame, local).id for frame in alike}) == len(alike)


def test_how_a_frame_lies_in_memory_does_not_reach_its_id(local):
    text = pd.DataFrame({"x": pd.array(MANY * 20, "string[pyarrow]"), "y": np.nan})
    pieces = pd.concat([text[:7], text[7:]], ignore_index=True).assign(y=-np.nan)
    assert Frame.dump(text, local).id == Frame.dump(pieces, local).id
    square = np.arange(9.0).reshape(3, 3)
    by_row, by_column = (pd.DataFrame(np.array(square, order=order)) for order in "CF")
    assert Frame.dump(by_row, local).id == Frame.dump(by_column, local).id


def test_other_tools_read_the_blob_and_the_manifest_has_the_schema(local):
    frame = BANDS.set_index("day").astype({"shop": "category"})
    manifest = Registry(local, [Frame]).load(Frame.dump(frame, local))
    assert (manifest.rows, manifest.columns) == (6, ["shop", "item", "price", "band"])
    assert manifest.dtypes == ["category", "int64", "float64", "category"]
    path = local.get(manifest.data).abspath
    assert path.endswith(".parquet")
    row = {"shop": "b", "item": 3, "price": 1.5, "band": "(0, 2]", "day": dt.datetime(2024, 3, 29)}
    assert pq.read_table(path).to_pylist()[0] == row
    assert pd.read_parquet(path)["item"].tolist() == SALES["item"].tolist()


def test_many_categories_stay_out_of_the_manifest(local):
    address = Frame.dump(one(MANY, "category").set_index(["x", np.arange(300)]), local)
    assert local.locate(address).size < 1000


def test_nothing_in_a_frame_passes_for_a_ref(local):
    frame = with_attrs(hash_str="a" * 64, inner={"hash_str": "b" * 64})
    assert len(walk(local, Frame.dump(frame, local))) == 2
    assert round_trip(Frame, frame, local).attrs == frame.attrs


TEXT = st.text(max_size=4)
TIMES = st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2037, 1, 1))
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), TEXT, st.binary(max_size=3), st.dates()
)
NESTED = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
KEYS = [
    ("int64", st.integers(-(2**63), 2**63 - 1)),
    ("uint8", st.integers(0, 255)),
    ("float64", st.floats()),
    ("bool", st.booleans()),
    ("Int32", st.none() | st.integers(-9, 9)),
    ("string", st.none() | TEXT),
    ("object", TEXT),
    ("datetime64[ns]", st.none() | TIMES),
    ("period[D]", st.none() | TIMES),
]
COLUMNS = [
    *KEYS,
    ("float32", st.floats(width=32)),
    ("complex128", st.complex_numbers(allow_nan=False)),
    ("boolean", st.none() | st.booleans()),
    ("Float64", st.none() | st.floats(allow_nan=False)),
    ("datetime64[us, Asia/Tokyo]", st.none() | TIMES),
    ("timedelta64[us]", st.none() | st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999))),
    ("int16[pyarrow]", st.none() | st.integers(-9, 9)),
    ("object", SCALARS),
    ("object", NESTED),
]


@st.composite
def arrays(draw, kinds, length):
    dtype, cells = draw(st.sampled_from(kinds))
    column = pd.Series(draw(st.lists(cells, min_size=length, max_size=length)), dtype=dtype)
    return column.astype("category") if (dtype, cells) in KEYS and draw(st.booleans()) else column


@st.composite
def axes(draw, length):
    levels = draw(st.lists(arrays(KEYS, length), max_size=2))
    names = [draw(st.none() | TEXT | st.integers()) for _ in levels]
    if len(levels) == 2:
        return pd.MultiIndex.from_arrays(levels, names=[f"{name}" for name in names])
    return pd.Index(levels[0], name=names[0]) if levels else pd.RangeIndex(length)


@st.composite
def data_frames(draw):
    rows = draw(st.integers(0, 5))
    columns = draw(st.lists(arrays(COLUMNS, rows), max_size=4))
    frame = pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(rows))
    frame.index, frame.columns = draw(axes(rows)), draw(axes(len(columns)))
    return frame


@given(frame=data_frames())
def test_generated_frames_come_back_exactly(make_store, frame):
    assert_same(round_trip(Frame, frame, make_store()), frame)


def nested(wrap, depth):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return object_array([value])


@pytest.mark.parametrize(
    ("wrap", "depth"),
    [(lambda it: [it], 55), (lambda it: {"a": it}, 99), (lambda it: (it,), 2000)],
)
def test_a_cell_that_is_too_deep_is_refused_with_its_column_and_the_limit(local, wrap, depth):
    cells = nested(wrap, depth)
    with pytest.raises(UnstorableError, match="the column 'x'.*limit of 49"):
        Frame.dump(one(cells), local)
    with pytest.raises(UnstorableError, match="the index.*limit of 49"):
        Frame.dump(indexed(pd.Index(cells, tupleize_cols=False)), local)
    deepest = one(nested(wrap, 49))
    assert round_trip(Frame, deepest, local)["x"][0] == deepest["x"][0]


def test_so_are_an_arrow_list_a_level_and_a_cell_that_holds_itself(local):
    loop = []
    loop += [loop, loop]
    gc.collect()  # or other tests' leftovers could be finalised at the recursion limit
    arrow = pd.arrays.ArrowExtensionArray(pa.array(list(nested(lambda it: [it], 55))))
    level = pd.Index(nested(lambda it: (it,), 400), tupleize_cols=False)
    levels = pd.MultiIndex([level, [1]], [[0], [0]], verify_integrity=False)
    for frame in (one(arrow), indexed(levels), one(object_array([loop]))):
        with pytest.raises(UnstorableError, match="limit of 49"):
            Frame.dump(frame, local)


SECRET = 86753091
CHOICES = pd.CategoricalDtype(["a", str(SECRET)])
TELLING = {
    "categories": lambda: one([SECRET], "category"),
    "unused categories": lambda: one(["a"], CHOICES),
    "bands": lambda: one(pd.cut([1], [0, SECRET])),
    "categorical index": lambda: indexed(pd.CategoricalIndex([SECRET])),
    "levels": lambda: indexed(pd.MultiIndex.from_tuples([("a", SECRET)])),
    "range": lambda: indexed(pd.RangeIndex(SECRET, SECRET + 2)),
    "sparse": lambda: one([SECRET, 1], pd.SparseDtype(int, SECRET)),
    "unused labels": lambda: indexed(pd.MultiIndex.from_product([["a"], [1, SECRET]])).T.iloc[
        :0, :1
    ],
    "unused label categories": lambda: pd.DataFrame(
        [[1]], columns=pd.CategoricalIndex(["a"], dtype=CHOICES)
    ),
}


@pytest.mark.parametrize("name", TELLING)
def test_no_cell_is_in_a_manifest_and_old_ones_that_hold_some_load(name, local, monkeypatch):
    frame = TELLING[name]()
    new = Frame.dump(frame, local)
    with monkeypatch.context() as first_release:
        first_release.setattr(frames, "has_cells", lambda details: False)
        old = Frame.dump(frame, local)
    for address, telling in ((new, False), (old, True)):
        data = Path(address.abspath).read_bytes()
        assert (b"%d" % SECRET in data, holds_cells(parse_manifest(data))) == (telling, telling)
        assert_same(Registry(local, [Frame]).load(address).unpack(local), frame)
    # The first release fails for want of this key, and so cannot give a wrong frame.
    assert "index" not in Registry(local, [Frame]).load(new).details


@pytest.mark.parametrize("name", ["named index", "aggregates", "dummies", "attrs", "frequency"])
def test_a_frame_without_such_cells_is_stored_as_ever(name, local, monkeypatch):
    address = Frame.dump(EXACT[name](), local)
    monkeypatch.setattr(frames, "has_cells", lambda details: False)
    assert Frame.dump(EXACT[name](), local).id == address.id


@given(details=st.dictionaries(st.sampled_from(["index", "columns", "labels"]), NESTED))
def test_details_of_any_shape_can_be_asked_about(details):
    assert not holds_cells(Manifest("cas.Frame", {"details": details}, []))


def test_a_full_disk_is_an_error_and_not_the_end_of_the_process():
    frame = pd.DataFrame({"x": np.arange(1_000_000) / 7})
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="No space"):
        frames.write_frame(frame, full)
