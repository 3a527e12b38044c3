"""Refusing two values for an option that takes one. The parser would keep only the last."""

from copy import copy
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _note_options(self, ctx, args)
        return super().parse_args(ctx, args)


class StrictGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _note_options(self, ctx, args)
        return super().parse_args(ctx, args)


def note_value(ctx: typer.Context, flag: str, value: str) -> None:
    """Refuse `value` if the command line gives `flag` another, before the command or after it."""
    first = ctx.meta.setdefault(f"{__name__}.{flag}", value)
    if value != first:
        raise typer.BadParameter(
            f"it takes one value, and got both {first!r} and {value!r}.", ctx, param_hint=flag
        )


def was_given(ctx: typer.Context, flag: str) -> bool:
    return f"{__name__}.{flag}" in ctx.meta


def _note_options(command: Any, ctx: Any, args: list[str]) -> None:
    """Parse `args` as if every option could be repeated, which shows all of their values."""
    if ctx.resilient_parsing:  # the shell is completing a word
        return
    lenient = copy(command)
    lenient.params = list(map(copy, command.params))
    single = [
        each
        for each in lenient.params
        if isinstance(each, TyperOption) and not (each.multiple or each.is_flag or each.count)
    ]
    for option in single:
        option.multiple = True
    values, _, _ = lenient.make_parser(ctx).parse_args(list(args))
    for option in single:
        for value in values.get(option.name, ()):
            note_value(ctx, max(option.opts, key=len), value)
