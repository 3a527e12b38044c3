"""The list of commands, and what becomes of an error or a signal in one."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from gc import freeze, set_threshold
from importlib import import_module
from typing import Annotated, Any

import typer

from cas_manifest.cli.options import STORE_HELP, StrictCommand, StrictGroup
from cas_manifest.cli.output import discard, warn
from cas_manifest.errors import CasError

_INTERRUPTED = 130
_PIPE_CLOSED = 141
_OBJECTS_BETWEEN_SEARCHES = 50_000  # for cycles, of which imports and listings make few
_BY_SIGNAL = 128

JOBS = {
    "To begin": "init put get ls copy",
    "Look and read": "show tag cat path diff",
    "Record and trace": "run lineage impact status redo",
    "Free space": "gc du why evict erase",
    "Look after a store": "verify pack cache unlock",
}
COMMANDS = " ".join(JOBS.values())
"""Each is a function in the module of its name in `commands/`."""


class _Commands(StrictGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job, names in JOBS.items():
            helps = ((name, self.commands[name].get_short_help_str(80)) for name in names.split())
            with formatter.section(job):
                formatter.write_dl([(f"{name:<7}", text) for name, text in helps])

    def invoke(self, ctx: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)
            raise typer.Exit(_PIPE_CLOSED) from None
        except (CasError, OSError) as error:
            warn(f"Error: {error}")
            raise typer.Exit(1) from None
        except MemoryError:
            warn("Error: there is not enough memory for this command. The store is consistent.")
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            warn("Interrupted. The store is consistent, and the command can be run again.")
            raise typer.Exit(_INTERRUPTED) from None
        return result


app = typer.Typer(
    name="casm",
    cls=_Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name in COMMANDS.split():
    app.command(cls=StrictCommand)(getattr(import_module(f"{__package__}.commands.{name}"), name))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"casm {version('cas-manifest')}")
        raise typer.Exit


@app.callback()
def _before_command(
    ctx: typer.Context,
    store: Annotated[
        str | None, typer.Option("--store", "-s", metavar="LOCATION", help=STORE_HELP)
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Store datasets and models by content, trace their lineage, copy them to S3, prune the rest.

    A NAME is a tag, an id, or the first six or more digits of an id. A LOCATION is a folder or
    s3://bucket/prefix. Exit codes: 0 done, 1 failed, 2 wrong usage, 130 interrupted.
    """
    ctx.obj = store


def main() -> None:
    set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    try:
        with stopping_cleanly():
            app(prog_name="casm")
    finally:
        freeze()  # spares the interpreter a last search for cycles, which is slow


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """End on SIGTERM or SIGHUP as cleanly as on Ctrl-C, then exit with 128 plus its number."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        if not received:  # They often come in pairs, and the second would cut the cleaning short.
            received.append(number)
            raise KeyboardInterrupt

    # A signal that is being ignored, as under `nohup`, stays ignored.
    numbers = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL
    ]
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
