"""The places that hold DVC's data by md5: its cache, and its remotes in folders or buckets."""

import configparser
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from cas_manifest.config import Config, Place
from cas_manifest.errors import AccessDeniedError, CasError, InvalidInputError
from cas_manifest.format.lock import lines_of
from cas_manifest.importers.dvc.md5 import Digest
from cas_manifest.importers.dvc.revisions import plain_file
from cas_manifest.settings import Location, S3Options, Settings, azure_endpoint
from cas_manifest.store.opening import bucket_reader
from cas_manifest.support.streams import Copy, read_source

_S3_OPTIONS = {"endpointurl": "endpoint", "region": "region", "profile": "profile"}
_FETCH_FIRST = "Run `dvc fetch --all-commits` first."


class UnavailableError(Exception):
    """No sound copy of some data can be read. The message is a sentence for the report."""


def copy_in(folder: Path, path: str) -> Copy | None:
    file = plain_file(folder, path)
    return Copy(file.stat().st_size, partial(read_source, file)) if file else None


class Source:
    """DVC's cache, or one of its remotes. `obstacle` says why it is not read, if it is not."""

    def __init__(self, name: str, place: Place, obstacle: str | None = None) -> None:
        self.name, self.place, self.obstacle = name, place, obstacle

    @cached_property
    def _open(self) -> Callable[[str], Copy | None]:
        if (location := Location.parse(self.place.location)).is_bucket:
            return bucket_reader(location, S3Options(**self.place.options))
        if not os.path.isdir(self.place.location):
            raise InvalidInputError(f"There is no folder {self.place.location}.")
        return partial(copy_in, Path(self.place.location))

    def find(self, digest: Digest) -> Copy | None:
        if self.obstacle:
            raise UnavailableError(self.obstacle)
        key = f"{digest.md5[:2]}/{digest.md5[2:]}"
        keys = (key, f"files/md5/{key}") if digest.dos2unix else (f"files/md5/{key}", key)
        try:
            return next(filter(None, map(self._open, keys)), None)
        except (CasError, OSError) as error:
            problem = f"Cannot read {self.name}. {error}"
            # A refusal may be for this key alone. A server that is down would make each file wait.
            if not isinstance(error, AccessDeniedError | PermissionError):
                self.obstacle = problem
            raise UnavailableError(problem) from None


def find_sources(config: Config, *, accept: bool) -> list[Source]:
    """Return DVC's cache, then its default remote, then the others.

    DVC's settings may be a stranger's, so an endpoint or an outside folder needs the user's
    consent, as in `casm.toml`. `accept` gives it.
    """
    sections, own = _read_settings(config.root), config.root / ".dvc"
    named = {"DVC's cache": {"url": sections.get("cache", {}).get("dir", "cache")}}
    default = f'remote "{(chosen := sections.get("core", {}).get("remote"))}"'
    if chosen:
        sections.setdefault(default, {})
    for title in sorted(sections, key=default.__ne__):
        if title.startswith("remote "):
            named[f"DVC's {title}"] = sections[title]
    sources = []
    for name, settings in named.items():
        try:
            place = _place(own, settings)
        except InvalidInputError as error:
            sources.append(Source(name, Place(""), f"Cannot read {name}. {error}"))
            continue
        is_own = Path(place.location).is_relative_to(own)
        outside = [] if is_own else config._replace(store=place, remotes={}).outside_places()
        if accept:
            Settings().accept(outside)
        if refused := set(outside) - Settings().accepted(place.location):
            obstacle = (
                f"{name} is at {refused.pop()}, which you have not accepted. If you trust it with "
                "your credentials, give --accept."
            )
            sources.append(Source(name, place, obstacle))
        elif not is_own or os.path.isdir(place.location):  # A fresh clone has no cache.
            sources.append(Source(name, place))
    return sources


def _place(own: Path, settings: dict[str, str]) -> Place:
    if not (url := settings.get("url")):
        raise InvalidInputError(f"The settings in .dvc do not say where it is. {_FETCH_FIRST}")
    if any(settings.get(key, "").lower() == "true" for key in ("version_aware", "worktree")):
        raise InvalidInputError(f"It keeps files by version, and not by md5. {_FETCH_FIRST}")
    if url.startswith("s3://"):
        Location.parse(url).check()
        options: dict[str, object] = {
            ours: settings[theirs] for theirs, ours in _S3_OPTIONS.items() if settings.get(theirs)
        }
        if settings.get("allow_anonymous_login", "").lower() == "true":
            options["anonymous"] = True
        return Place(url, options)
    if url.startswith("azure://"):
        Location.parse(url := url.replace("azure", "az", 1)).check()
        if not (account := settings.get("account_name")):
            return Place(url)
        return Place(url, {"endpoint": azure_endpoint(account, "Its account_name")})
    if "\0" in url or re.match(r"\w+://", url):
        raise InvalidInputError(f"Only folders, S3 and Azure are read. {_FETCH_FIRST}")
    return Place(os.path.realpath(own / os.path.expanduser(url)))


def _read_settings(root: Path) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    for name in (".dvc/config", ".dvc/config.local"):
        file = plain_file(root, name)
        parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=["#"])
        try:
            parser.read_file(map(str.strip, lines_of(file.read_bytes(), name) if file else ()))
        except configparser.Error:  # Its message would quote a line, which may hold a secret.
            raise InvalidInputError(f"{root / name} is not as DVC writes it.") from None
        for title in parser.sections():
            values = {key: value.strip("'\"") for key, value in parser[title].items()}
            sections.setdefault(title.strip("'"), {}).update(values)
    return sections
