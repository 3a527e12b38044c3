"""What `casm show` prints for a frame or a folder. It takes only the manifest."""

from typing import Any, NamedTuple

from cas_manifest.cli.output import say, say_table
from cas_manifest.format.ids import short
from cas_manifest.format.manifest import Manifest
from cas_manifest.format.shapes import Entry, shape_of
from cas_manifest.support.text import counted, format_bytes

_ROWS_TO_SHOW = 50


class Preview(NamedTuple):
    summary: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]

    def say(self, *, everything: bool) -> None:
        rows = self.rows if everything else self.rows[:_ROWS_TO_SHOW]
        say()
        say(self.summary)
        if rows:
            say_table(self.header, rows, right=["SIZE"])
        if hidden := len(self.rows) - len(rows):
            say(f"... and {hidden:,} more, which --all lists.")


def preview(manifest: Manifest, digest_length: int) -> Preview | None:
    """None for any other class, and for a manifest that only has the title of these."""
    shape = shape_of(manifest)
    try:
        if shape.is_folder and shape.field("entries", list) is not None:
            return _folder(manifest.value, shape.entries(digest_length))
        return _frame(manifest.value) if shape.is_frame else None
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _frame(fields: dict[str, Any]) -> Preview:
    columns, data = fields["columns"], fields["data"]
    return Preview(
        f"{counted(fields['rows'], 'row')} and {counted(len(columns), 'column')}, in "
        f"{format_bytes(data['blob_size'])} of Parquet (blob {short(data['hash_str'])})",
        ("COLUMN", "DTYPE"),
        [(str(name), str(dtype)) for name, dtype in zip(columns, fields["dtypes"], strict=True)],
    )


def _folder(fields: dict[str, Any], entries: list[Entry]) -> Preview:
    return Preview(
        f"{counted(fields['files'], 'file')}, {format_bytes(fields['size'])} in all",
        ("KIND", "SIZE", "ID", "NAME"),
        [_row(*entry) for entry in entries],
    )


def _row(name: str, kind: str, target: str, size: Any, executable: bool) -> tuple[str, ...]:
    if kind == "symlink":
        return kind, "", "", f"{name} -> {target}"
    if kind == "folder":
        return kind, "", short(target), f"{name}/"
    return "executable" if executable else "file", format_bytes(size), short(target), str(name)
