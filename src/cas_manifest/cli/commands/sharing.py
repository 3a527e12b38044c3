"""The commands that share a project's data: push, pull and forget; and `init --project`."""

import shlex
from itertools import compress
from typing import TYPE_CHECKING

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.commands.pinning import say_checked_out
from cas_manifest.cli.options import argument, flag, option
from cas_manifest.cli.output import say_table, warn, with_progress
from cas_manifest.cli.session import Session, open_location, open_remote
from cas_manifest.errors import CasError, InvalidInputError
from cas_manifest.support.compat import reuse_buffers
from cas_manifest.support.text import counted, format_bytes, some_of

if TYPE_CHECKING:
    from cas_manifest.config import Config
    from cas_manifest.project.forget import Version
    from cas_manifest.project.transfer import Transfer


def push(
    session: Session,
    remote: str | None = argument("REMOTE", "A name or location.  [default: the first]", None),
    all_commits: bool = options.ALL_COMMITS,
) -> None:
    """Send the data in casm.lock, with its lineage, to a remote.

    gc there keeps it until `casm forget`. The first push to a named remote creates its store.
    The exit code is 1 if the remote still lacks something, because this clone does too.

    \b
    Example:
      git push && casm push
      casm push backup --all-commits
    """
    from cas_manifest.format.lock import Pin
    from cas_manifest.project.history import History
    from cas_manifest.project.transfer import transfer

    reuse_buffers()
    project = session.project
    pins = set(map(Pin._make, project.read_lock().items()))
    if all_commits:
        pins.update(History(project.config).committed())
    target = _open_remote(project.config, remote, session, create=True)
    report = with_progress(transfer, project.name, project.store, target, pins)
    session.result(_facts(report, target), _summary(report, "to", target))
    _warn_of_tags_left(project.store, target, remote or str(project.config.default_remote))
    _exit_on_gaps(report, target, "Push from a clone that has it, or pull it --with-inputs first.")


def _warn_of_tags_left(store: "cas.Store", remote: "cas.Store", name: str) -> None:
    """A push covers only the lock, so trained models and imported runs may still have one copy."""
    from cas_manifest.store.tags.files import read_tag, readable_tags
    from cas_manifest.support.parallel import map_parallel

    def is_lacking(tag: str) -> bool:
        try:
            return all(event.id != tags[tag] for event in read_tag(remote, tag).events)
        except CasError:  # A hint must not fail a push that has succeeded.
            return True

    # The remote may have thousands of tags, so only this clone's are looked up.
    names = sorted(tags := readable_tags(store, locks=False))
    if left := list(compress(names, map_parallel(is_lacking, names, remote.objects.workers))):
        warn(
            f"A push sends no tags, and {name} lacks this clone's value of "
            f"{some_of(left)}. To share tags, and the runs behind them, "
            f"run `casm copy TAG... --to {shlex.quote(name)}`."
        )


def pull(
    session: Session,
    words: list[str] | None = argument(
        "REMOTE|PATH", "A remote, and then the paths to get.  [default: the first, and all]", None
    ),
    with_inputs: bool = flag("--with-inputs", "Also get the data and code that runs read."),
    force: bool = options.FORCE_CHECKOUT,
) -> None:
    """Fetch the data in casm.lock from a remote, and check it out.

    A model comes with its lineage, but its training data stays on the remote unless it is pinned
    too, or you give --with-inputs.

    \b
    Example:
      git pull && casm pull
      casm pull backup model.pt
    """
    from cas_manifest.format.lock import Pin, overlap
    from cas_manifest.project.checkout import checkout
    from cas_manifest.project.transfer import transfer
    from cas_manifest.store.opening import is_store

    reuse_buffers()
    project, words = session.project, words or []
    first = words[0] if words else ""
    names_remote = first in project.config.remotes or "://" in first or (first and is_store(first))
    paths = list(map(project.pinned_form, words[1:] if names_remote else words))
    pins = list(map(Pin._make, project.read_lock().items()))
    for path in paths:
        if not any(overlap(path, pin.path) for pin in pins):
            raise InvalidInputError(f"{path!r} is no remote, and the lock pins nothing there.")
    pins = [pin for pin in pins if not paths or any(overlap(path, pin.path) for path in paths)]
    origin = _open_remote(project.config, first if names_remote else None, session, create=False)
    report = with_progress(
        transfer, project.name, origin, project.store, pins, with_inputs=with_inputs
    )
    session.tell(_summary(report, "from", origin))
    if report.absent:  # The rest is checked out all the same.
        arrived = [pin.path for pin in pins if pin not in report.absent]
        wanted = paths or arrived
        paths = [max(a, b, key=len) for a in wanted for b in arrived if overlap(a, b)]
    done = with_progress(checkout, project, paths, force) if paths or not report.absent else None
    if not session.said_json(_facts(report, origin) | {"checkout": done}) and done:
        say_checked_out(done)
    _exit_on_gaps(report, origin, "Whoever added it may not have run `casm push` yet.")


def forget(
    session: Session,
    before: str | None = option(
        "--before", "DATE", "Also what only commits before this day pin, such as 2026-03-01."
    ),
    dry_run: bool = options.DRY_RUN,
    yes: bool = options.YES,
) -> None:
    """Let go of the versions that no commit pins, so that gc may delete them.

    It shows them and asks first. What a branch, git tag, stash or work tree pins now always stays.

    \b
    Example:
      git fetch --all && casm forget --store origin --before 2026-03-01
      casm gc --store origin
    """
    from datetime import UTC, date, datetime, time

    from cas_manifest.project.forget import forget as let_go

    try:
        day = None if before is None else date.fromisoformat(before)
    except ValueError:
        raise typer.BadParameter(
            "write a day, such as 2026-03-01.", param_hint="--before"
        ) from None
    project, limit = session.project, datetime.combine(day, time.min, UTC) if day else None
    versions, location = let_go(project, limit, dry_run=True), project.store.location
    if versions:
        with session.telling():
            _say_versions(versions)
        warn("Commits that others have not pushed with git are unknown here, and keep nothing.")
    if versions and not dry_run:
        if not yes:
            output.confirm(f"Let gc delete them from {location}?")
        versions = let_go(project, limit, only={version.id for version in versions})
    session.result(
        {"location": location, "versions": versions, "dry_run": dry_run},
        f"{'Would forget' if dry_run else 'Forgot'} {counted(len(versions), 'version')} in "
        f"{location}. gc deletes what nothing else keeps, after its grace period.",
    )


def _say_versions(versions: "list[Version]") -> None:
    from cas_manifest.format.layout import short

    rows = (
        (path, short(target), since.date(), commit.date() if commit else "none")
        for path, target, since, commit in versions
    )
    say_table(("PATH", "ID", "KEPT SINCE", "LAST COMMIT"), rows)


def _open_remote(
    config: "Config", remote: str | None, session: Session, *, create: bool
) -> "cas.Store":
    """Open a remote by its name, or a store by its location. `create` applies only to a name."""
    if (remote := config.default_remote if remote is None else remote) is None:
        raise InvalidInputError(
            "The project has no remote. Add one with `casm init --project --remote NAME=LOCATION`."
        )
    if remote not in config.remotes:
        return open_location(remote)
    place = config.place(remote)
    if (found := (open_remote if create else open_location)(place)) is not None:
        return found
    store = open_location(place, create=True, packed=True)
    session.tell(f"Created a packed store at {store.location}.")
    return store


def _facts(report: "Transfer", remote: "cas.Store") -> dict[str, object]:
    counts = {"objects": len(report.copy.copied), "bytes": report.copy.bytes}
    counts["notes"] = report.copy.notes
    gaps = {"absent": report.absent, "incomplete": report.incomplete, "erased": report.erased}
    return {"remote": remote.location, **counts, "left_out": len(report.copy.omitted), **gaps}


def _summary(report: "Transfer", direction: str, remote: "cas.Store") -> str:
    copy = report.copy
    left_out = len(copy.omitted | copy.erased)
    notes = f" and {counted(copy.notes, 'note')}" if copy.notes else ""
    return (
        f"Copied {counted(len(copy.copied), 'object')} ({format_bytes(copy.bytes)}){notes} "
        f"{direction} {remote.location}; {len(copy.present):,} already there."
    ) + (f" Left out {counted(left_out, 'blob')}." if left_out else "")


def _exit_on_gaps(report: "Transfer", remote: "cas.Store", advice: str) -> None:
    from cas_manifest.format.layout import short

    kinds = (("", report.absent), ("all the files and inputs of ", report.incomplete))
    output.exit_on_errors(
        [
            f"Neither this clone nor {remote.location} has {part}{path!r} at {short(target)}. "
            + advice
            for part, pins in kinds
            for path, target in pins
        ]
        + [
            f"{path!r} at {short(target)} holds an erased file, so no clone can check it out. "
            "Pin a version without that file."
            for path, target in report.erased
        ]
    )


def start_project(
    session: Session,
    location: str | None,
    remotes: dict[str, str],
    endpoint: str | None,
    packed: bool,
) -> None:
    """Carry out `casm init --project`."""
    from pathlib import Path

    from cas_manifest.project.init import init_project

    config = init_project(Path.cwd(), location, remotes, endpoint)
    store = open_location(config.place(), create=True, packed=packed)
    places = {name: place.location for name, place in config.remotes.items()}
    facts = {"project": config.name, "root": str(config.root), "location": store.location}
    session.result(
        facts | {"remotes": places},
        f"The project in {config.root} is ready, with its store at {store.location}.",
        *(f"Remote {name}: {place}" for name, place in places.items()),
    )


def accept_places(session: Session) -> None:
    """Carry out `casm init --accept`."""
    from cas_manifest.config import Config
    from cas_manifest.settings import Settings

    places = Config.require().outside_places()
    Settings().accept(places)
    lines = [f"Accepted {place}" for place in places] or ["Nothing needs to be accepted."]
    session.result({"accepted": places}, *lines)
