"""What every command needs: its store, and a way to print its result as text or as JSON."""

import os
import sys
from contextlib import AbstractContextManager, redirect_stdout
from functools import cached_property
from typing import TYPE_CHECKING

import typer

import cas_manifest as cas
from cas_manifest.cli.output import report_waiting, say, say_json, warn

if TYPE_CHECKING:
    from cas_manifest.config import Place
    from cas_manifest.project.project import Project

_STDERR_DESCRIPTOR = 2


def given_store(ctx: typer.Context, after_command: str | None) -> str | None:
    """Return the store location: `--store` (before or after the command), else `CASM_STORE`."""
    from cas_manifest.settings import Settings

    for location in (after_command, ctx.find_root().params["store"]):
        if location is not None:
            return str(location)
    return Settings().store


class Session:
    """One call of a command, with the values of `--store` and `--json`.

    With `--json`, standard output holds only the result, so all other text goes to standard error.
    """

    def __init__(self, ctx: typer.Context, location: str | None, as_json: bool) -> None:
        self.ctx = ctx
        self.location = given_store(ctx, location)
        self.as_json = as_json
        self.tell = warn if as_json else say
        self.child_stdout = _STDERR_DESCRIPTOR if as_json else None

    @cached_property
    def store(self) -> "cas.Store":
        """The command's store. It opens on first use, so arguments can be checked before that."""
        return open_location(self.location)

    @cached_property
    def project(self) -> "Project":
        """The project around the working folder, with the command's store. Raises outside one."""
        from cas_manifest.config import Config
        from cas_manifest.project.project import Project

        return Project(Config.require(), self.store)

    def result(self, facts: object, *lines: str) -> None:
        """Print `facts` as JSON if `--json` was given. Otherwise print `lines`."""
        say_json(facts) if self.as_json else say(*lines)

    def said_json(self, facts: object) -> bool:
        """If `--json` was given, print `facts` as JSON and return True. Otherwise return False."""
        if self.as_json:
            say_json(facts)
        return self.as_json

    def telling(self) -> AbstractContextManager[object]:
        """Return a context manager that, under `--json`, redirects prints to standard error."""
        return redirect_stdout(sys.stderr if self.as_json else sys.stdout)


def place_of(location: str | None, *, create: bool = False) -> "Place":
    """Return the location of the store that the user named, or else of the project's store."""
    from cas_manifest.errors import StoreNotFoundError
    from cas_manifest.store.opening import find_place

    try:
        return find_place(location, create=create)
    except StoreNotFoundError:
        advice = "name a store with --store or CASM_STORE, or run `casm init --project`."
        raise typer.BadParameter(advice, param_hint="--store") from None


def open_location(
    location: "str | Place | None", *, create: bool = False, packed: bool = False
) -> "cas.Store":
    """Open a store that the user named, with the settings in the `CASM_` variables."""
    from cas_manifest.settings import Settings

    report_waiting()
    place = location if isinstance(location, tuple) else place_of(location, create=create)
    options = Settings().command_options(place.location)
    return cas.open_store(place, create=create, packed=packed, **options)


def open_remote(place: "Place") -> "cas.Store | None":
    """Open one of a project's remotes. Return None if the first push has yet to create it."""
    from cas_manifest.errors import StoreNotFoundError

    try:
        return open_location(place)
    except StoreNotFoundError:
        # A folder whose parent is missing may be on a disk that is not mounted.
        if "://" in place.location or os.path.isdir(os.path.dirname(place.location)):
            return None
        raise
