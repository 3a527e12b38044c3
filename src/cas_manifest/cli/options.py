"""Declaring the arguments and options of commands, and parsing their values."""

import re
from collections.abc import Callable
from copy import copy
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import typer
from typer.core import TyperOption

from cas_manifest.support.text import bytes_in

REQUIRED = ...
RENAMED = {
    "add": {"remove": "unpin"},
    "erase": {"reason": "message"},
    "gc": {"verify": "verify-first"},
    "retain": {"last": "keep-last"},
}
"""Each command's released spellings that help no longer lists, and the options that they mean."""
_COMPLETED = {
    **dict.fromkeys(("NAME", "NAME[:PATH]", "TAG", "PATTERN", "THEIRS"), "tags"),
    **dict.fromkeys(("NAME|PATH", "TAG|PATH", "OURS", "OTHER", "A", "B"), "tags paths"),
    **dict.fromkeys(("LOCATION", "REMOTE", "REMOTE|PATH"), "remotes paths"),
    **dict.fromkeys(("NAME=ARTIFACT", "PATH=SOURCE"), "tags paths"),
}
"""What the shell offers for each metavar. For any other, it offers paths by itself."""
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"\d+(?:\.\d+)?"
_AS_TYPED = SimpleNamespace(coerce=lambda value, **_: value)


def _completer(metavar: str) -> Callable[..., list[str]] | None:
    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        from cas_manifest.cli.completion import candidates

        return candidates(ctx, metavar, _COMPLETED[metavar].split(), incomplete)

    return complete if metavar in _COMPLETED else None


def argument(metavar: str, text: str, default: Any = REQUIRED) -> Any:
    return typer.Argument(default, metavar=metavar, help=text, autocompletion=_completer(metavar))


def option(
    names: str, metavar: str, text: str, default: Any = None, minimum: int | None = None
) -> Any:
    """Declare an option that takes a value. `names` are its spellings, such as `--output -o`."""
    return typer.Option(
        default,
        *names.split(),
        metavar=metavar,
        help=text,
        min=minimum,
        autocompletion=_completer(metavar),
    )


def repeatable(names: str, metavar: str, text: str) -> Any:
    return option(names, metavar, f"{text} Repeatable.")


def flag(names: str, text: str) -> Any:
    return typer.Option(False, *names.split(), help=text)


def like(shared: Any, detail: str = "", **changes: Any) -> Any:
    """Return a shared option with a command's own `detail` after its help, and other `changes`."""
    own = copy(shared)
    vars(own).update(changes, help=f"{shared.help} {detail}".strip())
    return own


# An option that several commands take is declared here, so that it reads the same in all of them.
ACCEPT = flag("--accept", "Trust the servers and outside folders that the repository names.")
ALL = flag("--all -a", "Leave nothing out.")
ALL_COMMITS = flag("--all-commits", "Take the data of every commit, and not only the present one.")
ALLOW_MISSING = flag("--allow-missing", "Do not fail on data that the store lacks.")
DELETE = flag("--delete -d", "Delete it instead.")
DRY_RUN = flag("--dry-run -n", "Show what would happen, and change nothing.")
EXPECT = option("--expect", "NAME", "Fail unless the tag now points at this; '' for a new tag.")
FORCE = flag("--force -f", "Overwrite what is in the way.")
FORCE_CHECKOUT = like(FORCE, "Changes that are in no store are lost.")
FROM = option("--from", "LOCATION", "Fetch from this store.")
GRACE = option(
    "--grace", "DURATION", "Have gc keep what was written, reused or untagged this recently.", "7d"
)
JSON = flag("--json", "Print the result as JSON.")
KEEP_LAST = option("--keep-last", "N", "Have gc keep the last N values of each tag.", 1, minimum=1)
LOG = flag("--log", "List the history, with what was superseded.")
MESSAGE = option("--message -m", "TEXT", "Record this message.")
TAG_MESSAGE = like(MESSAGE, "The tag's history shows it.")
OFFLINE = flag("--offline", "Make no request.")
OUTPUT = option("--output -o", "FILE", "Write the result to this file.")
PACKED = flag("--packed", "Keep data as shared, compressed chunks.")
RESTORE_ERASED = flag("--restore-erased", "Store what was erased there, and end its erasure.")
REVERSE = flag("--reverse -r", "Sort the other way round.")
SORT = option("--sort", "KEY", "Sort by age (the default), or by a metric with the highest first.")
SORT_ARTIFACTS = like(SORT, "Also takes name and size.")
STORE = option(
    "--store -s",
    "LOCATION",
    "A folder, s3:// or az:// URL, or remote.  [default: $CASM_STORE, or the project's]",
)
TAG = option("--tag", "TAG", "Point this tag at the result.")
WHERE = repeatable(
    "--where", "FIELD=VALUE", "Only where this holds. Also takes !=, <, <=, > and >=."
)
YES = flag("--yes -y", "Go ahead without asking.")
NAME = argument("NAME", "A tag, TAG~N, TAG@TIME or an id, with any :PATH.")
NAMES = argument("NAME", "Tags, ids or id prefixes.")


def parse_duration(text: str, option: str) -> timedelta:
    """Parse `7d`, `1h30m` or `0`. A unit is required, since a wrong guess could delete data."""
    compact = text.replace(" ", "")
    try:
        if compact == "0" or re.fullmatch(f"({_NUMBER}[smhdw])+", compact):
            parts = re.findall(rf"({_NUMBER})(\D)", compact)
            return timedelta(seconds=sum(float(number) * _SECONDS[unit] for number, unit in parts))
    except OverflowError:
        pass
    raise typer.BadParameter(
        f"{text!r} is no duration. Write a number and one of s, m, h, d or w, such as 7d; or 0.",
        param_hint=option,
    )


def parse_size(text: str, option: str) -> int:
    if (size := bytes_in(text)) is None:
        raise typer.BadParameter(f"{text!r} is no size. Write 500MB, 2GiB or 0.", param_hint=option)
    return size


def parse_pairs(
    texts: list[str] | None, option: str, *, allow_empty: bool = False
) -> dict[str, str]:
    """Parse the `NAME=VALUE` texts of an option. A parameter's value may always be empty."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, sign, value = text.partition("=")
        if not (name and sign and (value or allow_empty or option == "--param")):
            raise typer.BadParameter(f"{text!r} is not NAME=VALUE.", param_hint=option)
        if name in pairs:
            raise typer.BadParameter(f"{name!r} is given twice.", param_hint=option)
        pairs[name] = value
    return pairs


def parse_output_tags(
    texts: list[str] | None, outputs: list[str], undeclared: list[str]
) -> dict[str, str | None]:
    """Parse `--tag [NAME=]TAG` options into {tag: output name}. None means the run gets the tag.

    `outputs` are the names given with `--out`. NAME may also be one of `undeclared`.
    """
    tags: dict[str, str | None] = {}
    for text in texts or ():
        name, sign, tag = text.partition("=")
        if (sign and name not in outputs + undeclared) or (not sign and len(outputs) > 1):
            raise typer.BadParameter(
                f"{text!r} names no output. Write NAME=TAG, with the NAME of an --out.",
                param_hint="--tag",
            )
        tag, output = (tag, name) if sign else (text, next(iter(outputs), None))
        if tags.setdefault(tag, output) != output:
            raise typer.BadParameter(
                f"{tag!r} cannot point at both {tags[tag]} and {output}.", param_hint="--tag"
            )
    return tags


class StrictParsing:
    """A mixin that refuses two values for a one-value option. Typer would keep the last one."""

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        _skip_type_checks(self, ctx)
        if not ctx.resilient_parsing:  # It is true during tab completion.
            _note_options(self, ctx, args)
        return super().parse_args(ctx, args)  # type: ignore[misc]


def _skip_type_checks(command: Any, ctx: Any) -> None:
    """Keep typer from importing pydantic just to check strings and flags, which takes 80 ms."""
    for param in command.get_params(ctx):
        kind = getattr(getattr(param, "type_descriptor", None), "annotation", None)
        if kind in (str, list[str], bool):
            param.get_runtime_param = lambda: _AS_TYPED


def note_value(ctx: typer.Context, flag: str, value: str) -> None:
    """Remember that option `flag` was given `value`. Raise if it was given another earlier."""
    first = ctx.meta.setdefault(f"{__name__}.{flag}", value)
    if value != first:
        raise typer.BadParameter(
            f"it takes one value, and got both {first!r} and {value!r}.", ctx, param_hint=flag
        )


def was_given(ctx: typer.Context, flag: str) -> bool:
    return f"{__name__}.{flag}" in ctx.meta


def in_order(ctx: typer.Context) -> list[str]:
    """Return the parameter's name for each option and argument, in the order they were typed."""
    return list(ctx.meta[f"{__name__}.order"])


def _note_options(command: Any, ctx: Any, args: list[str]) -> None:
    """Raise if `args` gives two different values to an option that takes only one.

    To see every value, this parses `args` as if all options could be repeated.
    """
    lenient = copy(command)
    lenient.params = list(map(copy, command.params))
    single = [
        param
        for param in lenient.params
        if isinstance(param, TyperOption) and not (param.multiple or param.is_flag or param.count)
    ]
    for option in single:
        option.multiple = True
    values, _, order = lenient.make_parser(ctx).parse_args(list(args))
    ctx.meta[f"{__name__}.order"] = [param.name for param in order]
    for option in single:
        for value in values.get(option.name, ()):
            note_value(ctx, max(option.opts, key=len), value)
