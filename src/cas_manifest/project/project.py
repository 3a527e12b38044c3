"""A project: its settings, its store, and the pins in its `casm.lock`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cas_manifest.config import Config, own_folder, read_own_file
from cas_manifest.errors import InvalidInputError
from cas_manifest.format.lock import (
    LOCK_FILE,
    Pin,
    check_path,
    edit_lock,
    encode_lock,
    parse_lock,
)
from cas_manifest.operations.tag import Tags
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import lock_tag
from cas_manifest.support.local_paths import local_path


@dataclass(frozen=True)
class Project:
    """A project and the store that a command uses for it. Pinned paths are relative to `root`."""

    config: Config
    store: Store

    @classmethod
    def find(cls, store: Store) -> Self:
        """Return the project at or above the working folder, or raise."""
        return cls(Config.require(), store)

    @property
    def root(self) -> Path:
        return self.config.root

    @property
    def name(self) -> str:
        return self.config.name

    def own_folder(self) -> Path:
        """Return this work tree's `.casm` folder, which git ignores. It is created if need be."""
        return own_folder(self.root)

    def pinned_form(self, typed: str | os.PathLike[str]) -> str:
        """Convert a path that the user typed to its form in `casm.lock`, relative to the root."""
        absolute = Path(os.path.abspath(local_path(typed)))
        # A symlink may lead to the project, but one inside it is left for `locate` to refuse.
        for start in reversed((absolute, *absolute.parents)):
            if (real := start.resolve()).is_relative_to(self.root):
                path = (real.relative_to(self.root) / absolute.relative_to(start)).as_posix()
                self.locate(path)
                return path
        raise InvalidInputError(f"{absolute} is outside the project in {self.root}.")

    def locate(self, path: str) -> Path:
        """Return the absolute form of a pinned path.

        Raise if it is invalid, overlaps the store, or has a symlink among its parent folders.

        The path itself may be a symlink, so callers must replace it and never write through it.
        """
        check_path(path)
        place, store = self.root / path, Path(self.store.location)
        if os.path.realpath(place.parent) != str(place.parent):
            raise InvalidInputError(f"{path!r} cannot be pinned: it lies behind a symlink.")
        if place.is_relative_to(store) or store.is_relative_to(place):
            raise InvalidInputError(f"{path!r} cannot be pinned: it overlaps the store, {store}.")
        return place

    def read_lock(self) -> dict[str, str]:
        """Return {path: id}, sorted by path. Use `locate` to turn a path into a place on disk."""
        if not (data := read_own_file(path := self.root / LOCK_FILE)):
            raise InvalidInputError(
                f"{path} is missing or empty, so what is pinned is unknown. Restore it from git, "
                "or start a new one with `casm init --project`."
            )
        return parse_lock(data, str(path))

    def update_lock(
        self, changes: Mapping[str, str | None], expect: Mapping[str, str] = {}
    ) -> bool:
        """Write `changes` to `casm.lock`, and keep all its pins from gc.

        `changes` maps a path to its new id, or to None to unpin it. If the lock lacks one of the
        pins in `expect`, change nothing and return False.

        Call this inside the transaction that stored the ids, so that gc has no chance in between.
        """
        path = self.root / LOCK_FILE
        with exclusively(self.root):
            before = read_own_file(path)
            if expect and not expect.items() <= parse_lock(before).items():
                return False
            after = edit_lock(before, changes)
            pins = parse_lock(after)
            keep(self.store, self.name, map(Pin._make, pins.items()))
            if after != before:
                self.write_own_file(LOCK_FILE, after)
        return True

    def write_own_file(self, name: str, data: bytes) -> None:
        """Replace a file such as `casm.lock` in one step. Call this inside `exclusively`."""
        staged = self.own_folder() / name
        staged.unlink(missing_ok=True)
        staged.write_bytes(data)
        staged.replace(self.root / name)


def keep(store: Store, project: str, pins: Iterable[Pin]) -> set[Pin]:
    """Keep `pins` from gc by tagging a manifest that lists them.

    Return the pins that could not be kept because `store` lacks them.
    """
    pins = set(pins)
    with store.transaction(sync=True) as tx:
        absent = tx.missing({pin.id for pin in pins}, allow_omitted=False)
        if present := {pin for pin in pins if pin.id not in absent}:
            manifest = tx.put_manifest(encode_lock(project, present)).id
            Tags(store)[lock_tag(project, manifest)] = manifest
    return pins - present


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Hold the project's file lock for the block, so that two processes never edit it at once."""
    import fcntl

    descriptor = os.open(
        own_folder(folder) / "editing", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666
    )
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
