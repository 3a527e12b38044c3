"""Declaring the arguments and options of commands, and parsing their values."""

import re
from copy import copy
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import typer
from typer.core import TyperOption

from cas_manifest.cli.session import open_location
from cas_manifest.errors import CasError
from cas_manifest.support.text import bytes_in

REQUIRED = ...
STORE_HELP = "A folder, s3:// or az:// URL, or remote.  [default: $CASM_STORE, or the project's]"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"\d+(?:\.\d+)?"
_AS_TYPED = SimpleNamespace(coerce=lambda value, **_: value)


def _given_store(ctx: typer.Context, value: str | None) -> str | None:
    """Return the store location: `--store` (before or after the command), else `CASM_STORE`."""
    from cas_manifest.settings import Settings

    for location in (value, ctx.find_root().obj):
        if location is not None:
            return str(location)
    return Settings().store


def _complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    from cas_manifest.store.tags.files import ids_of, survey_files

    location = ctx.params.get("store") or ctx.find_root().params.get("store") or None
    try:
        files, _ = survey_files(open_location(location), deleted=False, locks=False)
    except (CasError, typer.BadParameter):
        return []
    return [name for name in ids_of(files) if name.startswith(incomplete)]


def argument(metavar: str, text: str, default: Any = REQUIRED) -> Any:
    return typer.Argument(default, metavar=metavar, help=text)


def name_argument(metavar: str, text: str, default: Any = REQUIRED) -> Any:
    """Declare an argument that names an artifact. The shell can complete it from the tags."""
    return typer.Argument(
        default, metavar=metavar, help=text, autocompletion=_complete_name, show_default=False
    )


def option(
    names: str, metavar: str, text: str, default: Any = None, minimum: int | None = None
) -> Any:
    """Declare an option that takes a value. `names` are its spellings, such as `--output -o`."""
    return typer.Option(default, *names.split(), metavar=metavar, help=text, min=minimum)


def repeatable(names: str, metavar: str, text: str) -> Any:
    return option(names, metavar, f"{text} Repeatable.")


def flag(names: str, text: str) -> Any:
    return typer.Option(False, *names.split(), help=text)


STORE = typer.Option(
    None, "--store", "-s", metavar="LOCATION", callback=_given_store, help=STORE_HELP
)
JSON = flag("--json", "Print the result as JSON.")
DRY_RUN = flag("--dry-run -n", "Show what would happen, and change nothing.")
YES = flag("--yes -y", "Go ahead without asking.")
PACKED = flag("--packed", "Keep data as shared, compressed chunks.")
RESTORE_ERASED = flag("--restore-erased", "Store what was erased there, and end its erasure.")
KEEP_LAST = option("--keep-last", "N", "gc keeps the last N values of each tag.", 1, minimum=1)
SORT = option("--sort", "KEY", "age (the default), name, size, or a metric with the highest first.")
WHERE = repeatable(
    "--where", "FIELD=VALUE", "Only where this holds. Also takes !=, <, <=, > and >=."
)
REVERSE = flag("--reverse -r", "Sort the other way round.")
NAME = name_argument("NAME", "A tag, TAG~N, TAG@TIME or an id, with any :PATH.")
NAMES = name_argument("NAME", "Tags, ids or id prefixes.")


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
