"""Writing and reading `.npy` files. Equal arrays give equal bytes, and no array is copied."""

import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from cas_manifest.errors import ManifestError, UnstorableError
from cas_manifest.support.streams import CHUNK_BYTES

_MAX_HEADER_BYTES = 16 * 1024 * 1024  # NumPy's default would refuse a few hundred fields
_X87_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else None


def encode(array: Any) -> Iterator[bytes]:
    """Return an iterator over the array's `.npy` bytes. Raise at once if it cannot be stored."""
    _check(array)
    header = io.BytesIO()
    description = npy_format.header_data_from_array_1_0(array) | {"fortran_order": False}
    try:
        npy_format.write_array_header_1_0(header, description)
    except ValueError:  # many fields, or names beyond Latin-1, need a later version of the format
        whole = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            np.save(whole, np.asarray(array, order="C"), allow_pickle=False)
        header.write(whole.getbuffer()[: whole.tell() - array.nbytes])
    return itertools.chain([header.getvalue()], _items(array))


def load(source: str | BinaryIO, object_id: str) -> NDArray[Any]:
    """Memory-map the array if `source` is a path, and read it if `source` is an open file."""
    try:
        if isinstance(source, str):
            return npy_format.open_memmap(source, "r", max_header_size=_MAX_HEADER_BYTES)
        return npy_format.read_array(source, allow_pickle=False, max_header_size=_MAX_HEADER_BYTES)
    except ValueError as error:
        raise ManifestError(f"Blob {object_id} is not a plain .npy file: {error}.") from error


def _check(array: Any) -> None:
    if type(array) not in (np.ndarray, np.memmap):
        way_out = "Convert it with numpy.asarray"
        if isinstance(array, np.ma.MaskedArray):
            way_out = "Store its data and its mask as two arrays"
        raise UnstorableError(
            f"Array stores a plain numpy.ndarray, and a {type(array).__name__} would not come "
            f"back as one. {way_out}, or use Pickled."
        )
    if array.dtype.hasobject or not _survives(array.dtype):
        raise UnstorableError(
            f"An array of dtype {array.dtype} cannot be stored exactly without pickle. "
            "Convert it with astype to numbers or fixed-width text, or use Pickled."
        )


def _survives(dtype: np.dtype[Any]) -> bool:
    try:
        with warnings.catch_warnings(action="error"):  # how NumPy says that metadata is lost
            return bool(npy_format.descr_to_dtype(npy_format.dtype_to_descr(dtype)) == dtype)
    except (UserWarning, TypeError, ValueError):
        return False


def _items(array: NDArray[Any]) -> Iterator[bytes]:
    if not array.nbytes:
        return
    used = _used_bytes(array.dtype)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, CHUNK_BYTES // array.itemsize)
    for start in range(0, array.size, step):
        data = flat[start : start + step].tobytes()
        if not used.all():  # Padding holds random bytes, which would change the id, so zero it.
            data = (np.frombuffer(data, np.uint8).reshape(-1, array.itemsize) * used).tobytes()
        yield data


def _used_bytes(dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    """Return a mask over the bytes of one item, which is False for padding."""
    if dtype.subdtype:
        return np.resize(_used_bytes(dtype.subdtype[0]), dtype.itemsize)
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    if dtype.char in "gG" and dtype.isnative and _X87_BYTES:
        used.reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_BYTES:] = False
    return used
