"""Which installed distribution a module's file belongs to."""

import json
import os
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

_SITE = re.compile(r".*(?:/site-packages|/dist-packages|\.egg)(?=/)").match
# One match for each run of lines that begin with the same folder.
_TOPS = re.compile(r"^([^/,\n]+)(?:[/,].*\n?)(?:\1/.*\n?)*+", re.MULTILINE).findall
OURS = os.path.join(os.path.realpath(__file__).rpartition("/provenance/")[0], "")
UNKNOWN = "unknown"


class Package(NamedTuple):
    name: str
    version: str
    commit: str | None = None
    """For one that was installed from a repository, where a version tells little."""


class Origin(NamedTuple):
    """Where a module comes from."""

    path: str
    installed: bool
    """False for the user's own code, which an editable install is too."""
    packages: tuple[Package, ...] = ()
    import_path: str = ""
    """Its path below the folder that it was imported from."""
    aliases: tuple[str, ...] = ()
    """The symlinks on its way, and where they lead."""


class _Distribution:
    def __init__(self, found: metadata.Distribution) -> None:
        self._found = found
        self._folder = str(getattr(found, "_path", ""))
        self._is_a_folder = os.path.isdir(self._folder)

    def text(self, name: str) -> str:
        with suppress(OSError, ValueError):  # A broken package must not stop a run.
            if not self._is_a_folder:  # in a zip file, or a single file
                return self._found.read_text(name) or ""
            with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
                return file.readall().decode()
        return ""

    @cached_property
    def record(self) -> str:
        return self.text("RECORD")

    @cached_property
    def link(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            if "/direct_url.json," in self.record:
                return dict(json.loads(self.text("direct_url.json")))
        return {}

    @cached_property
    def package(self) -> Package | None:
        # The library's parser would take longer over these two lines than the rest of a step.
        head = self.text("METADATA") or self.text("PKG-INFO") or self.text("")
        name, version = (re.search(rf"(?m)^{key}: *(\S+)", head) for key in ("Name", "Version"))
        commit = self.link.get("vcs_info", {}).get("commit_id")
        return Package(name[1], version[1], commit) if name and version else None

    def tops(self) -> set[str]:
        """The top-level modules that it provides."""
        names = _TOPS(self.record) or self.text("top_level.txt").split()
        if not names and self.package:
            names = [self.package.name.replace("-", "_").lower()]
        return {name.partition(".")[0] for name in names}


class _Site:
    """The distributions in one folder of the import path."""

    def __init__(self, folder: str) -> None:
        self._all = list(map(_Distribution, metadata.distributions(path=[folder])))

    @cached_property
    def by_top(self) -> dict[str, list[_Distribution]]:
        found = defaultdict(list)
        for each in self._all:
            for top in each.tops():
                found[top].append(each)
        return found

    @cached_property
    def editable(self) -> dict[str, _Distribution]:
        """By the folder that each was installed from."""
        return {
            os.path.join(os.path.realpath(unquote(urlsplit(each.link["url"]).path)), ""): each
            for each in self._all
            if "url" in each.link and each.link.get("dir_info", {}).get("editable")
        }

    def owners(self, import_path: str) -> list[_Distribution]:
        found = self.by_top.get(import_path.partition("/")[0].partition(".")[0], [])
        if len(found) > 1:  # a namespace, such as `google`
            return [each for each in found if f"{import_path}," in each.record] or found
        return found


@lru_cache(maxsize=256)
def _site_at(folder: str, modified: int) -> _Site:
    return _Site(folder)


def _site(folder: str) -> _Site:
    """Read again whenever something has been installed there, as happens in a notebook."""
    try:
        return _site_at(folder, os.stat(folder or ".").st_mtime_ns)
    except OSError:
        return _site_at(folder, 0)


@cache
def _pythons_own() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")}
    return tuple(
        os.path.join(path, "") for each in folders for path in (each, os.path.realpath(each))
    )


@lru_cache(maxsize=4096)
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def spellings(file: str) -> tuple[str, tuple[str, ...]]:
    """A file in its real folder; and the symlinks on its way, with where it leads."""
    folder, name = os.path.split(file)
    path = os.path.join(_real_folder(folder), name)
    links = (each for each in Path(file).parents if each.is_symlink()) if path != file else ()
    aliases = [os.path.join(_real_folder(str(each.parent)), each.name) for each in links]
    return path, (*aliases, path, os.path.realpath(path)) if os.path.islink(path) else tuple(
        aliases
    )


def is_installed(path: str) -> bool:
    """Whether an absolute path lies in Python, among its packages, or in this one."""
    return bool(_SITE(path)) or path.startswith((*_pythons_own(), OURS))


class Origins:
    """For one look at the modules of this process."""

    def __init__(self) -> None:
        self.settled: dict[str, str] = {}
        """By top-level name, a folder all of which is one distribution's."""
        self._site = cache(_site)
        self._own_folder = cache(self._editables_of)

    def of(self, file: str, module: str, version: object = None) -> Origin:
        """`module` is the dotted name, and `version` its `__version__`."""
        if site := _SITE(file):
            import_path = file[site.end() + 1 :]
            packages = _packages(self._site(site[0]).owners(import_path))
            top = import_path.partition("/")[0]
            if len(self._site(site[0]).by_top.get(top, ())) == 1:
                self.settled[top] = f"{site[0]}/{top}/"
            if not (packages or module.startswith("_")) and "." not in module:
                packages = (Package(module, version if type(version) is str else UNKNOWN),)
            return Origin(file, True, packages)
        if file.startswith(_pythons_own()):
            return Origin(file, True)
        name, (path, aliases) = os.path.basename(file), spellings(file)
        target = os.path.realpath(path) if aliases else path
        path = target if module == "__main__" else path  # Python starts from where it leads.
        depth = module.count(".") + 1 + name.startswith("__init__.")
        entry = file.rsplit("/", depth)[0]
        import_path = file[len(entry) + 1 :]
        owners = self._site(entry).owners(import_path)
        # `pip install --target` leaves a list of files, and an editable install does not.
        installed = is_installed(target) or any(each.record for each in owners)
        packages = _packages(owners or self._own_folder(os.path.dirname(path)))
        return Origin(path, installed, packages, import_path, aliases)

    def _editables_of(self, folder: str) -> list[_Distribution]:
        sites = (self._site(entry) for entry in sys.path if isinstance(entry, str))
        holders = {
            top: each
            for site in sites
            for top, each in site.editable.items()
            if f"{folder}/".startswith(top)
        }
        return [holders[max(holders, key=len)]] if holders else []


def _packages(distributions: list[_Distribution]) -> tuple[Package, ...]:
    return tuple(each.package for each in distributions if each.package)


def installed_packages(names: Iterable[str]) -> dict[str, Package]:
    """Those of `names` that an import would find now."""
    firsts = (next(iter(metadata.distributions(name=name)), None) for name in names)
    return {each.name: each for each in _packages([_Distribution(each) for each in firsts if each])}
