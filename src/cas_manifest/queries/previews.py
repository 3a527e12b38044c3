"""A first look at a stored file of any size, from a few byte ranges. Nothing in it is run."""

import csv
import io
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, Literal, NamedTuple

from cas_manifest.errors import InvalidInputError, LimitError
from cas_manifest.files.blobs import Blobs
from cas_manifest.ref import BlobRef
from cas_manifest.store.store import Store
from cas_manifest.support.text import counted, format_bytes, printable

HEAD_BYTES = 256 * 1024
"""How much of a file is read to preview it. A file no larger is also checked against its id."""
LARGEST_IMAGE = 32 * 2**20
_ROWS, _COLUMNS, _CHARACTERS_OF_A_CELL = 100, 50, 200
_LINES, _TENSORS = 5000, 2000
_LONGEST_TENSOR_HEADER = 4 * 2**20
_PARQUET_BYTES, _PARQUET_MEMORY, _PARQUET_SECONDS = 128 * 2**20, 512 * 2**20, 30
_PARQUET_READERS = threading.Semaphore(2)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_IMAGE_STARTS = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftypavif",
    "image/bmp": rb"BM....\0\0\0\0",
}


class Preview(NamedTuple):
    kind: Literal["table", "text", "image", "none"]
    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str | None]] = ()
    """A missing value is None."""
    types: Sequence[str] = ()
    """The type of each column, if the file says."""
    lines: Sequence[str] = ()
    is_unchecked: bool = False
    """Whether it comes from bytes that were not checked against their hash."""


def preview(store: Store, blob_id: str, file_name: str) -> Preview:
    """Describe a blob by its first bytes, or else by the extension of `file_name`.

    Raise if it is absent, or is found to be damaged.
    """
    stored = store.locate(blob_id)  # A manifest could understate its size.
    with Blobs(store, cached=False).open(BlobRef(blob_id, stored.size), verify=False) as file:
        try:
            found = _by_kind(file, stored.size, os.path.splitext(file_name)[1].lower())
        except InvalidInputError as error:
            found = Preview("none", str(error))
    if found.kind == "image":  # A browser would show a damaged one as a blank, with no reason.
        deque(store.objects.chunks(stored), maxlen=0)
        return found
    return found._replace(is_unchecked=stored.size > HEAD_BYTES and not stored.packed)


def _by_kind(file: BinaryIO, size: int, extension: str) -> Preview:
    head = file.read(HEAD_BYTES)
    if head.startswith(b"PAR1"):
        return _parquet(file, size)
    if head.startswith(b"\x93NUMPY"):
        return _array(head)
    if head[8:9] == b"{" and 0 < (length := int.from_bytes(head[:8], "little")) <= size:
        return _tensors(file, length)
    if image_type(head):
        if size > LARGEST_IMAGE:
            return Preview("none", f"An image over {format_bytes(LARGEST_IMAGE)} is not shown.")
        return Preview("image", "")
    if not head:
        return Preview("none", "This file is empty.")
    if head.startswith(b"\x80") or extension in (".pkl", ".pickle", ".joblib", ".pt", ".pth"):
        return Preview("none", "This may be a pickle. Loading one runs code, so it is not opened.")
    is_whole = len(head) == size
    if (text := _decoded(head)) is None:
        return Preview("none", "There is no preview for this kind of file.")
    with suppress(csv.Error, ValueError, RecursionError):  # Then it is shown as plain text.
        if extension in (".csv", ".tsv"):
            return _delimited(text, extension, is_whole)
        if extension == ".json" and is_whole and "\n" not in text.strip():
            text = _indented(text)
    lines = lines_of(text)
    if is_whole and len(lines) <= _LINES:
        return Preview("text", counted(len(lines), "line"), lines=lines)
    lines = lines[:_LINES]
    return Preview("text", f"The first {counted(len(lines), 'line')}", lines=lines)


def image_type(head: bytes) -> str | None:
    """Return the media type of a raster image. An SVG is none, since it can hold scripts."""
    starts = _IMAGE_STARTS.items()
    return next((kind for kind, start in starts if re.match(start, head, re.DOTALL)), None)


def lines_of(text: str) -> list[str]:
    """Split text into printable lines, without a terminal's colour codes."""
    lines = re.split(r"\r\n|\r|\n", _COLOUR_CODE.sub("", text)) if text else [""]
    return [printable(line.expandtabs(4)) for line in (lines if lines[-1] else lines[:-1])]


def _decoded(head: bytes) -> str | None:
    text = head.decode(json.detect_encoding(head), "replace")
    return None if "\0" in text or text.count("\ufffd") > len(text) / 4 else text


def _indented(text: str) -> str:
    """Indent one line of JSON. Return it as it is if that would change a value, or bloat it."""
    value, indented = json.loads(text), io.StringIO()
    spellings = (json.dumps(value, ensure_ascii=escapes) for escapes in (True, False))
    if text.strip().replace(" ", "") not in (spelt.replace(" ", "") for spelt in spellings):
        return text
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        indented.write(piece)
        if indented.tell() > 16 * HEAD_BYTES:
            return text
    return indented.getvalue()


def _table(
    names: list[str], rows: list[Any], row_count: int | None, columns: int, types: Sequence[str]
) -> Preview:
    caption = counted(len(rows), "row")
    if row_count != len(rows):
        caption = f"The first {caption}" + (f" of {row_count:,}" if row_count else "")
    cut = f"the first {_COLUMNS} of " * (columns > _COLUMNS)
    caption += f", and {cut}{counted(columns, 'column')}"
    header, *cells = (
        [cell and _clipped(cell) for cell in row[:_COLUMNS]] for row in [names, *rows]
    )
    return Preview("table", caption, header, cells, types)


def _clipped(text: str) -> str:
    return printable(text[:_CHARACTERS_OF_A_CELL]) + "…" * (len(text) > _CHARACTERS_OF_A_CELL)


def _delimited(text: str, extension: str, is_whole: bool) -> Preview:
    delimiter = "\t" if extension == ".tsv" else max(",;\t", key=text.partition("\n")[0].count)
    records = list(filter(None, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)))
    names, *rows = records if is_whole else records[:-1]  # The last one may be cut short.
    return _table(names, rows[:_ROWS], len(rows) if is_whole else None, len(names), ())


def _array(head: bytes) -> Preview:
    from numpy.lib import format as npy

    file = io.BytesIO(head)
    try:
        is_first_version = npy.read_magic(file)[0] == 1
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except Exception as error:  # NumPy lets its parser's errors through.
        raise InvalidInputError(f"This .npy file's header cannot be read: {error}") from None
    row = _clipped(str(dtype)), str(list(shape)), f"{math.prod(shape):,}"
    return Preview("table", "A NumPy array", ("Dtype", "Shape", "Values"), [row])


def _tensors(file: BinaryIO, length: int) -> Preview:
    if length > _LONGEST_TENSOR_HEADER:
        most = format_bytes(_LONGEST_TENSOR_HEADER)
        raise LimitError(f"A safetensors header over {most} is not shown.")
    file.seek(8)
    data = file.read(length)
    try:
        header = json.loads(data)
        header.pop("__metadata__", None)
        return tensor_table(
            [(name, about["dtype"], about["shape"]) for name, about in header.items()]
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InvalidInputError("This safetensors file's header cannot be read.") from None


def tensor_table(tensors: Sequence[Sequence[Any]]) -> Preview:
    """Tabulate (name, dtype, shape) of each tensor. Raise `ValueError` if a shape is none."""
    for _, _, shape in tensors:
        if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError("A shape is a short list of sizes.")
    counts = [math.prod(shape) for _, _, shape in tensors]
    rows = [
        (*(_clipped(str(cell)) for cell in tensor), f"{count:,}")
        for tensor, count in islice(zip(tensors, counts, strict=True), _TENSORS)
    ]
    caption = f"{counted(len(tensors), 'tensor')} with {counted(sum(counts), 'value')}"
    caption += f", of which the first {_TENSORS:,} tensors are listed" * (len(tensors) > _TENSORS)
    return Preview("table", caption, ("Tensor", "Dtype", "Shape", "Values"), rows)


def _parquet(file: BinaryIO, size: int) -> Preview:
    program = os.path.join(os.path.dirname(__file__), "parquet_rows.py")
    limits = map(str, (size, _ROWS, _COLUMNS, _CHARACTERS_OF_A_CELL + 1))
    command, pipe, result = [sys.executable, "-P", program, *limits], subprocess.PIPE, None
    with _PARQUET_READERS, subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as reader:
        threading.Thread(target=_kill_if_greedy, args=[reader], daemon=True).start()
        try:
            result = _answer(reader, file)
        finally:
            reader.kill()
    if result is None:
        raise LimitError(
            f"The first rows of this Parquet file take more than a preview may: "
            f"{format_bytes(_PARQUET_BYTES)} of the file, {format_bytes(_PARQUET_MEMORY)} of "
            f"memory or {_PARQUET_SECONDS} seconds."
        )
    if "error" in result:
        raise InvalidInputError(f"This cannot be read as Parquet: {printable(result['error'])}")
    types = list(map(_clipped, result["types"]))
    return _table(
        result["names"], result["rows"], result["row_count"], result["column_count"], types
    )


def _answer(reader: Any, file: BinaryIO) -> dict[str, Any] | None:
    """Send the Parquet reader the ranges that it asks for. Return its result, if it gives one."""
    left = _PARQUET_BYTES
    for line in io.BufferedReader(reader.stdout):
        if not line.endswith(b"\n"):  # It was killed in the middle of a line.
            break
        if isinstance(asked := json.loads(line), dict):
            return asked
        start, length = asked
        if (left := left - length) < 0 or start < 0:
            break
        file.seek(start)
        data = memoryview(file.read(length))
        with suppress(BrokenPipeError):
            while data:
                data = data[reader.stdin.write(data) :]
    return None


def _kill_if_greedy(reader: "subprocess.Popen[bytes]") -> None:
    import psutil  # type: ignore[import-untyped]

    deadline = time.monotonic() + _PARQUET_SECONDS
    with suppress(psutil.Error):  # It has ended.
        memory = psutil.Process(reader.pid).memory_info
        while reader.poll() is None and time.monotonic() < deadline:
            if memory().rss > _PARQUET_MEMORY:
                break
            time.sleep(0.005)
    reader.kill()
