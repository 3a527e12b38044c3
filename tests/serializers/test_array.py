import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as npst

from cas_manifest import Array, BlobRef, Registry
from cas_manifest.errors import IntegrityError, ManifestError, UnstorableError
from tests.support.artifacts import blob, flip_a_byte
from tests.support.values import round_trip

GRID = np.arange(24.0).reshape(4, 6)
PADDED = np.dtype([("flag", "u1"), ("pair", [("a", "u1"), ("b", "f8")], 2)], align=True)


def assert_same(back, array):
    assert (type(back), back.dtype, back.shape) == (np.ndarray, array.dtype, array.shape)
    assert back.tobytes() == array.tobytes()


@given(
    array=npst.arrays(
        npst.nested_dtypes(npst.scalar_dtypes() | npst.unicode_string_dtypes(), max_leaves=3),
        npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    )
)
def test_generated_arrays_come_back_exactly(make_store, array):
    assert_same(round_trip(Array, array, make_store()), array)


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(2, [(f"field number {number}", "u1") for number in range(4000)]),
        np.ones(2, [("温度", "f4")]),
        np.arange(400_000.0)[::-1],
    ],
    ids=["many fields", "names beyond Latin-1", "many chunks"],
)
def test_large_and_odd_arrays(array, local):
    assert_same(round_trip(Array, array, local), array)


def test_the_blob_is_what_numpy_saves(fs):
    manifest = Registry(fs, [Array]).load(Array.dump(GRID, fs))
    assert (manifest.shape, manifest.dtype) == ([4, 6], "float64")
    np.save(saved := io.BytesIO(), GRID)
    with fs.open(manifest.data.hash_str) as file:
        assert file.read() == saved.getvalue()


def test_memory_order_does_not_reach_the_id(local):
    views = [GRID, np.asfortranarray(GRID), np.repeat(GRID, 2, axis=1)[:, ::2]]
    assert len({Array.dump(view, local).id for view in views}) == 1


@pytest.mark.parametrize("dtype", [PADDED, np.dtype(np.longdouble)], ids=["struct", "longdouble"])
def test_padding_does_not_reach_the_id(dtype, local):
    clean = np.ones(3, dtype)
    dirty = np.ones(3, dtype)
    dirty.view(np.uint8)[dtype.itemsize - 1 if dtype.names is None else 1] ^= 0xFF
    if not (clean == dirty).all():
        pytest.skip("longdouble has no padding on this platform")
    assert Array.dump(clean, local).id == Array.dump(dirty, local).id
    assert (round_trip(Array, dirty, local) == clean).all()


def test_a_map_is_read_only_and_verified(store):
    manifest = Registry(store, [Array]).load(Array.dump(GRID, store))
    mapped = manifest.unpack(store, mmap=True)
    assert isinstance(mapped, np.memmap) and (mapped == GRID).all()
    with pytest.raises(ValueError, match="read-only"):
        mapped[0] = 1
    assert Array.pack(mapped, store) == manifest
    assert Array.pack(np.empty((0, 2)), store).unpack(store, mmap=True).shape == (0, 2)


def test_only_verify_false_skips_the_hash(local):
    manifest = Array.pack(GRID, local)
    flip_a_byte(local, manifest.data.hash_str)
    with pytest.raises(IntegrityError):
        manifest.unpack(local, mmap=True)
    assert manifest.unpack(local, mmap=True, verify=False)[0, 1] == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.array(["a", None]), "dtype object.*astype"),
        (np.zeros(1, [("a", "O")]), "without pickle"),
        (np.zeros(1, np.dtype("f4", metadata={"unit": "m"})), "cannot be stored exactly"),
        (np.ma.masked_equal([1, 2], 2), "its mask"),
        (np.zeros(1, PADDED).view(np.recarray), "recarray"),
        ([1, 2], "a list"),
    ],
    ids=["objects", "object field", "metadata", "masked", "subclass", "list"],
)
def test_what_would_change_is_refused(value, words, local):
    with pytest.raises(UnstorableError, match=words):
        Array.dump(value, local)
    assert local.count() == 0


@pytest.mark.parametrize("mmap", [False, True])
def test_a_blob_that_needs_pickle_is_not_loaded(local, mmap):
    np.save(saved := io.BytesIO(), np.array([None]))
    data = BlobRef(blob(local, saved.getvalue()), saved.tell())
    with pytest.raises(ManifestError, match="not a plain .npy file"):
        Array(data=data, shape=[1], dtype="object").unpack(local, mmap=mmap)
