"""What `casm show` prints for a frame or a folder. It takes only the manifest."""

from typing import Any, NamedTuple

from cas_manifest.cli.output import say, say_table
from cas_manifest.graph import titles
from cas_manifest.ids import short
from cas_manifest.manifest import Manifest
from cas_manifest.text import counted, format_bytes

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


def preview(manifest: Manifest) -> Preview | None:
    """None for any other class, and for a manifest that only has the title of these."""
    build = {titles.FRAME: _frame, titles.DIRECTORY: _folder}.get(manifest.title)
    try:
        return build(manifest.value) if build else None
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


def _folder(fields: dict[str, Any]) -> Preview:
    return Preview(
        f"{counted(fields['files'], 'file')}, {format_bytes(fields['size'])} in all",
        ("KIND", "SIZE", "ID", "NAME"),
        [_entry(entry) for entry in fields["entries"]],
    )


def _entry(entry: dict[str, Any]) -> tuple[str, ...]:
    if entry["kind"] == "symlink":
        return "symlink", "", "", f"{entry['name']} -> {entry['target']}"
    object_id = short(str(entry["ref"]["hash_str"]))
    if entry["kind"] == "folder":
        return "folder", "", object_id, f"{entry['name']}/"
    kind = "executable" if entry["executable"] else "file"
    return kind, format_bytes(entry["ref"]["blob_size"]), object_id, str(entry["name"])
