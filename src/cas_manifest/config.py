"""Finding the project, and reading its `casm.toml` and `casm.local.toml`.

These files may come from a stranger's repository. So an endpoint or an outside folder that they
name is used only after the user accepts it. What the user accepted is saved outside the repository.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from cas_manifest.errors import InvalidInputError, StoreNotFoundError
from cas_manifest.format.lock import CONFIG_FILE, OWN_FOLDER, PERSONAL_FILE, lines_of
from cas_manifest.settings import Location, S3Options, Settings
from cas_manifest.support.git import in_main_work_tree
from cas_manifest.support.local_paths import nearest_with, work_tree, working_folder

DEFAULT_STORE = f"{OWN_FOLDER}/store"
is_name = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,39}").fullmatch
"""Whether text can be the name of a project or a remote."""
_KEYS = ("name", "store", "default_remote", "remotes")
_STORE_KEYS = ("location", *S3Options.__dataclass_fields__)


class Place(NamedTuple):
    """Where a store is, and the bucket options that a project's files give it."""

    location: str
    options: Mapping[str, Any] = {}
    is_own: bool = False
    """Whether this is the store in a project's own folder, which is created when first used."""


class Config(NamedTuple):
    """A project's settings. To open one of its stores, get the checked location from `place`."""

    root: Path
    name: str
    store: Place
    remotes: Mapping[str, Place]
    default_remote: str | None
    """The remote that push, pull and status use. Unless it is set, that is the first one."""

    @classmethod
    def find(cls) -> Self | None:
        """Read the nearest project at or above the working folder. None if there is none."""
        root = nearest_with(working_folder(), CONFIG_FILE)
        return cls.read(root) if root else None

    @classmethod
    def require(cls) -> Self:
        if config := cls.find():
            return config
        raise StoreNotFoundError(
            f"There is no {CONFIG_FILE} in or above {working_folder()}. "
            "`casm init --project` starts a project."
        )

    @classmethod
    def read(cls, root: Path) -> Self:
        """Read the project in `root`. Settings in `casm.local.toml` override `casm.toml`."""
        config = None
        settings: dict[str, Any] = {}
        for path in (root / CONFIG_FILE, root / PERSONAL_FILE):
            if config is None or path.exists():
                settings = _merged(settings, parse_toml(read_own_file(path), str(path)))
                config = cls.checked(root, settings, str(path))
        assert config
        return config

    @classmethod
    def checked(cls, root: Path, settings: dict[str, Any], source: str) -> Self:
        """Validate parsed TOML, and build a config. `source` names the file in error messages."""
        try:
            _check_keys(settings, _KEYS)
            if not isinstance(tables := settings.get("remotes", {}), dict):
                raise InvalidInputError("write each remote as a table, [remotes.NAME].")
            for name in (settings.get("name"), *tables):
                if not (isinstance(name, str) and is_name(name)):
                    raise InvalidInputError(
                        f"the project and each remote need a name of up to 40 letters, digits, "
                        f"dots, hyphens and underscores, not {name!r:.60}."
                    )
            remotes = {name: _place(table) for name, table in tables.items()}
            if (default := settings.get("default_remote", next(iter(remotes), None))) not in (
                None,
                *remotes,
            ):
                raise InvalidInputError(f"default_remote is {default!r}, which is no remote.")
            store = _place(settings.get("store", DEFAULT_STORE))
        except InvalidInputError as error:
            raise InvalidInputError(f"{source}: {error}") from None
        return cls(root, settings["name"], store, remotes, default)

    def place(self, remote: str | None = None) -> Place:
        """Return the location of `remote`, or of the project's own store if `remote` is None.

        Raise if it is an endpoint or outside folder that the user has not accepted.
        """
        place = self._resolved(self.store if remote is None else self.remotes[remote])
        outside = self._outside(place)
        if outside and outside not in Settings().accepted(place.location):
            raise InvalidInputError(
                f"The project in {self.root} puts {remote or 'its store'} at {outside}, which you "
                "have not accepted. If you trust it with your credentials and data, run "
                "`casm init --accept` once."
            )
        is_folder = not Location.parse(place.location).is_bucket
        if is_folder and not outside:
            _refuse_symlinks(place.location)
        return place._replace(is_own=is_folder and not outside and remote is None)

    def outside_places(self) -> list[str]:
        """Return the endpoints and folders that the user must accept before they are used."""
        places = map(self._resolved, (self.store, *self.remotes.values()))
        return sorted({outside for place in places if (outside := self._outside(place))})

    def _resolved(self, place: Place) -> Place:
        if Location.parse(place.location).is_bucket:
            return place
        # Git work trees share the main one's store, so that removing one loses no data.
        path = in_main_work_tree(self.root) / os.path.expanduser(place.location)
        return Place(os.path.realpath(path))

    def _outside(self, place: Place) -> str | None:
        """Return what the user must accept before `place` is used, or None if nothing.

        That is a custom endpoint, or a folder outside the git work tree.
        """
        if Location.parse(place.location).is_bucket:
            return str(place.options.get("endpoint", "")).rstrip("/") or None
        root, folder = in_main_work_tree(self.root), Path(place.location)
        top = work_tree(str(root)) or root
        is_inside = top in folder.parents and ".git" not in map(str.casefold, folder.parts)
        return None if is_inside else place.location


def read_own_file(path: Path) -> bytes:
    """Return a project file's bytes, or b"" if it is absent. Raise if it is a symlink."""
    if path.is_symlink():
        raise InvalidInputError(f"{path} is a symlink. Replace it with a plain file.")
    return path.read_bytes() if path.exists() else b""


def own_folder(root: Path) -> Path:
    """Return the project's `.casm` folder. If it is missing, create it, and have git ignore it."""
    folder = root / OWN_FOLDER
    if folder.is_symlink():
        raise InvalidInputError(f"{folder} is a symlink. Name a store in {PERSONAL_FILE} instead.")
    make_ignored_folder(folder)
    return folder


def make_ignored_folder(folder: Path) -> None:
    """Create a folder that git ignores, whichever commit's `.gitignore` is checked out."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(folder / ".gitignore", "x") as file:
        file.write("*\n")


def parse_toml(data: bytes, source: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads("\n".join(lines_of(data, source)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{source} is not valid TOML: {error}.") from None


def _merged(shared: Any, personal: Any) -> Any:
    if not (isinstance(shared, dict) and isinstance(personal, dict)):
        return personal
    return shared | {key: _merged(shared.get(key), value) for key, value in personal.items()}


def _check_keys(table: dict[str, Any], known: tuple[str, ...]) -> None:
    if unknown := table.keys() - set(known):
        raise InvalidInputError(
            f"{min(unknown)!r} is no setting. There are {', '.join(known)}. Credentials belong in "
            "the cloud's own variables and files."
        )


def _place(table: object) -> Place:
    options: dict[str, Any] = dict(table) if isinstance(table, dict) else {"location": table}
    _check_keys(options, _STORE_KEYS)
    if not isinstance(text := options.pop("location", None), str):
        raise InvalidInputError('each store needs a location, as in location = "s3://bucket/data".')
    (location := Location.parse(text)).check()
    location.check_options(S3Options(**options))
    return Place(text, options)


def _refuse_symlinks(store: str) -> None:
    """Raise if the store folder has symlinks near its top.

    A cloned repository could use them to send writes and gc's deletions outside the store.
    """

    def listed(folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            yield from entries

    own = list(listed(os.path.join(store, ".cas")))
    inner = [entry for folder in own if not folder.is_symlink() for entry in listed(folder.path)]
    if link := next(
        (entry for entry in (*listed(store), *own, *inner) if entry.is_symlink()), None
    ):
        raise InvalidInputError(f"{link.path} is a symlink, and a project's store may hold none.")
