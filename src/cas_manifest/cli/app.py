"""The `casm` program: the list of its commands, and its handling of errors and signals."""

import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from gc import freeze, set_threshold
from inspect import Parameter, Signature, signature
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from cas_manifest.cli import options
from cas_manifest.cli.commands import (
    auditing,
    basics,
    browsing,
    editing,
    importing,
    pinning,
    reading,
    sharing,
    space,
    tracing,
    upkeep,
)
from cas_manifest.cli.output import discard, fail, warn
from cas_manifest.cli.session import Session
from cas_manifest.errors import CasError, UnknownNameError

_INTERRUPTED = 130
_PIPE_CLOSED = 141
_BY_SIGNAL = 128
# Run Python's cycle collector rarely: imports and listings make many objects but few cycles.
_OBJECTS_BETWEEN_SEARCHES = 50_000

JOBS: dict[str, list[Any]] = {
    "To begin": [basics.init, tracing.run, tracing.lineage, basics.put, basics.get, basics.copy],
    "Look and read": [
        basics.ls,
        reading.show,
        reading.tag,
        reading.cat,
        reading.path,
        reading.diff,
        browsing.ui,
    ],
    "Follow runs": [tracing.runs, tracing.impact, tracing.status, tracing.redo],
    "Data that follows git": [
        pinning.add,
        pinning.checkout,
        sharing.push,
        sharing.pull,
        sharing.forget,
    ],
    "Change a stored folder": [editing.edit, editing.merge],
    "Audit": [auditing.note, auditing.attest],
    "Free space": [space.gc, space.retain, space.du, space.why, space.evict, space.erase],
    "Look after a store": [upkeep.verify, upkeep.pack, upkeep.cache, upkeep.unlock],
    "Move in from DVC or MLflow": [importing.import_],
}
_SUBCOMMANDS = {"import": importing.SOURCES}


def _name_of(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_")  # `import` is one of Python's own words.


COMMANDS = {_name_of(command): command for commands in JOBS.values() for command in commands}


class _Command(options.StrictParsing, TyperCommand):
    pass


class _LazyCommands(Mapping[str, Any]):
    """Builds a command when it is asked for. Building them all would take a sixth of start-up."""

    def __getitem__(self, name: str) -> Any:
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        if name in _SUBCOMMANDS:
            single.callback(no_args_is_help=True)(COMMANDS[name])
            single.info.name = name
        renamed = options.RENAMED.get(name, {})
        settings = {"token_normalize_func": lambda word: renamed.get(word, word)}
        for command in _SUBCOMMANDS.get(name, [COMMANDS[name]]):
            single.command(cls=_Command, context_settings=settings)(_with_session(command))
        return typer.main.get_command(single)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _Commands(options.StrictParsing, TyperGroup):
    """The top-level command. Groups its help by task; turns errors into a line and exit code."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands: Any = _LazyCommands()

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, commands in JOBS.items():
            names = map(_name_of, commands)
            rows = [(f"{name:<8}", self.commands[name].get_short_help_str(80)) for name in names]
            with formatter.section(job):
                formatter.write_dl(rows)

    def invoke(self, ctx: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            raise typer.Exit(_PIPE_CLOSED) from None
        except UnknownNameError as error:
            fail(f"{error}{_hint_if_pinned(error._name)}")
        except (CasError, OSError) as error:
            fail(str(error))
        except MemoryError:
            fail("there is not enough memory for this command. The store is consistent.")
        except KeyboardInterrupt:
            warn("Interrupted. The store is consistent, and the command can be run again.")
            raise typer.Exit(_INTERRUPTED) from None
        return result


def _hint_if_pinned(name: str) -> str:
    """The library gives no such hint: a cached step that read the lock would depend on it."""
    from cas_manifest.graph.git_names import pinned_path

    if not pinned_path(name, or_inside=True):
        return ""
    spelled = shlex.quote(f"git:HEAD:{os.path.relpath(name)}")
    return f" It is a pinned path, and what the last commit has there is named `{spelled}`."


def _with_session(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--store` and `--json` to a command, and pass them in its first argument, a `Session`."""

    @wraps(command)
    def call(ctx: typer.Context, store: str | None, as_json: bool = False, **own: Any) -> None:
        command(Session(ctx, store, as_json), **own)

    shared = partial(Parameter, kind=Parameter.POSITIONAL_OR_KEYWORD)
    _, *parameters = signature(command).parameters.values()
    parameters.append(shared("store", default=options.STORE, annotation=str | None))
    if command is not reading.cat:
        parameters.append(shared("as_json", default=options.JSON, annotation=bool))
    # Typer reads a command's arguments and options from its signature.
    vars(call)["__signature__"] = Signature([shared("ctx", annotation=typer.Context), *parameters])
    return call


app = typer.Typer(
    name="casm",
    cls=_Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"casm {version('cas-manifest')}")
        raise typer.Exit


@app.callback()
def _before_command(
    store: str | None = options.STORE,
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Store datasets and models by content, trace their lineage, copy them, prune the rest.

    A NAME is a tag, an id, or the first six or more digits of an id. A LOCATION is a folder or
    an s3:// or az:// URL. Exit codes: 0 done, 1 failed, 2 wrong usage, 130 interrupted.
    """


def main() -> None:
    set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    request, _, shell = os.environ.get("_CASM_COMPLETE", "").partition("_")
    if request == "complete":
        from cas_manifest.cli.completion import answer

        sys.exit(answer(typer.main.get_command(app), shell))
    try:
        with stopping_cleanly():
            app(prog_name="casm")
    finally:
        freeze()  # Otherwise Python makes a last, slow search for cycles as it exits.


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, and then exit with 128 plus the signal's number."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        # Signals often come in pairs, and the second would interrupt the cleaning up.
        if not received:
            received.append(number)
            raise KeyboardInterrupt

    # A signal that is being ignored, as under `nohup`, stays ignored.
    stopping = (signal.SIGTERM, signal.SIGHUP)
    numbers = [number for number in stopping if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            discard(sys.stdout)  # Python's last flush would hang if the reader has stalled.
            sys.exit(_BY_SIGNAL + received[0])
