"""Starting a project, or adding remotes to one."""

import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from cas_manifest.config import DEFAULT_STORE, Config, parse_toml, read_own_file
from cas_manifest.errors import InvalidInputError
from cas_manifest.format.lock import CONFIG_FILE, EMPTY_LOCK, LOCK_FILE, PERSONAL_FILE
from cas_manifest.settings import Location, Settings
from cas_manifest.support.local_paths import nearest_with, work_tree

# Without `union`, two branches that each add a line at the same place would conflict.
_ATTRIBUTES = (f"/{LOCK_FILE} merge=union text eol=lf", "/.gitignore merge=union")


def init_project(
    root: Path, store: str | None, remotes: Mapping[str, str], endpoint: str | None
) -> Config:
    """Create a project's files in `root`, or add new remotes to them. Return its config.

    The store and remotes given here are marked as trusted, as by `casm init --accept`.
    """
    path = root / CONFIG_FILE
    outer = nearest_with(str(root), CONFIG_FILE)
    if outer and outer != root and work_tree(str(outer)) == work_tree(str(root)):
        raise InvalidInputError(
            f"This folder belongs to the project in {outer}, so run that there. For a project of "
            f"its own, first create an empty {CONFIG_FILE} here."
        )
    existing = parse_toml(read_own_file(path), str(path))
    wanted = {name: _table(location, endpoint) for name, location in remotes.items()}
    own = _table(store or DEFAULT_STORE, endpoint)
    if endpoint and not any("endpoint" in table for table in (own, *wanted.values())):
        raise InvalidInputError(
            "An endpoint is for a store or remote in a bucket, and none is given."
        )
    # Two projects that share a remote must differ in name, or one could forget the other's data.
    name = f"{re.sub(r'[^a-z0-9]+', '-', root.name.lower())[:30]}-{secrets.token_hex(3)}".lstrip(
        "-"
    )
    given = Config.checked(root, {"name": name, "store": own, "remotes": wanted}, CONFIG_FILE)
    lines = [f'name = "{name}"', "", "[store]", *_lines(own)]
    if existing:
        config, lines = Config.checked(root, existing, str(path)), []
        changed = [
            key for key in wanted if config.remotes.get(key) not in (None, given.remotes[key])
        ]
        if changed or (store and config.store != given.store):
            raise InvalidInputError(
                f"{path} has {changed[0] if changed else 'its store'} elsewhere. Edit it there."
            )
        wanted = {key: table for key, table in wanted.items() if key not in config.remotes}
    for key, table in wanted.items():
        lines += ["", f"[remotes.{json.dumps(key) if '.' in key else key}]", *_lines(table)]
    parse_toml(read_own_file(path) + "\n".join(["", *lines]).encode(), str(path))
    Settings().accept(given.outside_places())
    _append(path, lines)
    if not read_own_file(root / LOCK_FILE):
        (root / LOCK_FILE).write_text(EMPTY_LOCK)
    for file, needed in ((".gitattributes", _ATTRIBUTES), (".gitignore", [f"/{PERSONAL_FILE}"])):
        present = os.fsdecode(read_own_file(root / file)).splitlines()
        _append(root / file, [line for line in needed if line not in present])
    return Config.read(root)


def _table(location: str, endpoint: str | None) -> dict[str, str]:
    is_bucket = Location.parse(location).is_bucket
    return {"location": location} | ({"endpoint": endpoint} if endpoint and is_bucket else {})


def _lines(table: Mapping[str, str]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items()]


def _append(path: Path, lines: list[str]) -> None:
    if lines:
        start = [""] if read_own_file(path)[-1:] not in (b"", b"\n") else []
        with path.open("a", encoding="utf-8") as file:
            file.write("\n".join([*start, *lines, ""]))
