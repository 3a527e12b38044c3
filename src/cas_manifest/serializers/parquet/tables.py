"""Arrow and polars tables, which Parquet holds but for some details of their types."""

import base64
import io
import sys
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa

from cas_manifest.errors import ManifestError, UnstorableError
from cas_manifest.serializers.parquet.files import (
    CODEC_ERRORS,
    open_parquet,
    read_columns,
    write_table,
)


def write(value: Any, file: IO[bytes]) -> dict[str, Any]:
    """Write Parquet, prove that it reads back as `value`, and give the fields of a Table."""
    polars = sys.modules.get("polars")
    library = "polars" if polars and type(value) is polars.DataFrame else "pyarrow"
    if library == "pyarrow" and type(value) is not pa.Table:
        raise UnstorableError(
            f"Table stores a pyarrow.Table or a polars.DataFrame, not a {type(value).__name__}."
        )
    names = value.columns if library == "polars" else value.column_names
    if len(set(names)) < len(names) or (len(value) and not names):
        raise UnstorableError("Table needs columns, each with a name of its own. Rename them.")
    if polars and library == "polars" and polars.Object in value.dtypes:
        raise _refusal(names[value.dtypes.index(polars.Object)], "it holds Python objects")
    is_polars = library == "polars"
    try:
        table = (value.to_arrow() if is_polars else value).combine_chunks()
        write_table(table, file)
        back = read(file, names, library)
    except CODEC_ERRORS as error:
        if len(names) == 1:
            raise _refusal(names[0], str(error).rstrip(".")) from error
        for at in range(len(names)):
            write(value.to_series(at).to_frame() if is_polars else value.select([at]), io.BytesIO())
        raise
    for at, name in enumerate(names):
        if is_polars:
            same = back.columns[at] == name and _same_series(
                value.to_series(at), back.to_series(at)
            )
        else:
            same = _same_column(table.column(at), back.column(at))
        if not same:
            raise _refusal(name, "it would come back changed")
    dtypes = value.dtypes if library == "polars" else table.schema.types
    # An Enum's full name lists its values, and a manifest must hold no cells.
    texts = [str(each).partition("(categories")[0] for each in dtypes]
    return {"library": library, "rows": len(value), "columns": names, "dtypes": texts}


def read(file: IO[bytes], names: Sequence[str], library: str) -> Any:
    parquet = open_parquet(file)
    written = base64.b64decode(parquet.metadata.metadata[b"ARROW:schema"])
    schema = pa.ipc.read_schema(pa.py_buffer(written))
    positions = list(map(schema.get_field_index, names))
    arrays, fields = read_columns(parquet, positions), list(map(schema.field, positions))
    columns = [_as(arrays[at], field.type) for at, field in zip(positions, fields, strict=True)]
    table = pa.Table.from_arrays(columns, schema=pa.schema(fields, schema.metadata))
    if library == "pyarrow":
        return table
    try:
        import polars
    except ImportError:
        raise ManifestError(
            "This Table opens as a polars DataFrame. Install cas-manifest[table], or read its "
            "Parquet file through casm://."
        ) from None
    return polars.from_arrow(table)


def _as(column: Any, kind: Any) -> Any:
    """Parquet has no seconds, and keeps a dictionary only of text."""
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(column.type):
        column = column.cast(kind.value_type).dictionary_encode()
    return column.cast(kind)


def _same_series(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and a.equals(b))


def _same_column(a: Any, b: Any) -> bool:
    if a.equals(b):
        return True
    if isinstance(a.type, pa.BaseExtensionType):
        return _same_column(a.combine_chunks().storage, b.combine_chunks().storage)
    # Arrow finds NaN unequal to itself.
    if pa.types.is_floating(a.type):
        import numpy as np

        return a.is_null().equals(b.is_null()) and np.array_equal(a, b, equal_nan=True)
    return pa.types.is_nested(a.type) and repr(a.to_pylist()) == repr(b.to_pylist())


def _refusal(column: str, why: str) -> UnstorableError:
    return UnstorableError(
        f"Table cannot store the column {column!r} exactly: {why}. Cast it to another type."
    )
