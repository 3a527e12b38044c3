"""Writing an Arrow table as Parquet, and reading some of its columns."""

from collections.abc import Collection
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

CODEC_ERRORS = (
    pa.ArrowException,
    ArithmeticError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
)
_MOST_METADATA_BYTES = 2**31 - 1


def write_table(table: Any, file: Any) -> None:
    write = partial(pq.write_table, table, version="2.6", row_group_size=1024 * 1024)
    # Pages that end where the content says stay the same when rows before them come or go.
    # But pyarrow then aborts the process where it would raise. So a cheap rehearsal finds the
    # values that it cannot convert, and it writes to memory, where no disk fills up.
    write(pa.MockOutputStream(), compression="none", use_dictionary=False, write_statistics=False)
    write(buffer := pa.BufferOutputStream(), compression="zstd", use_content_defined_chunking=True)
    file.write(buffer.getvalue())


def open_parquet(file: IO[bytes]) -> Any:
    return pq.ParquetFile(file, thrift_string_size_limit=_MOST_METADATA_BYTES)


def read_columns(parquet: Any, positions: Collection[int]) -> list[Any]:
    """The array at each position of the file, or None if it is not among `positions`."""
    names = parquet.schema_arrow.names
    wanted = {names[position] for position in positions}
    # By their leaves, since a name with a dot would be taken for a path into a struct.
    leaves = [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
    table = parquet.reader.read_all(column_indices=leaves)
    arrays = dict(zip(table.column_names, table.columns, strict=True))
    return [arrays.get(name) for name in names]
