"""`casm run`."""

import sys
from typing import Annotated, Any

import typer

from cas_manifest.cli.options import JsonOption, StoreOption, open_location
from cas_manifest.cli.output import progress_bar, say, say_json, saying_warnings, warn


def _repeatable(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{help_text} Repeatable.")


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="The program and its arguments, after --."),
    ],
    inputs: Annotated[
        list[str] | None,
        _repeatable("--in", "NAME=ARTIFACT", "An input, written to a temporary path."),
    ] = None,
    used: Annotated[
        list[str] | None,
        _repeatable("--use", "NAME=ARTIFACT", "An input that is recorded and not written out."),
    ] = None,
    references: Annotated[
        list[str] | None,
        _repeatable("--ref", "NAME=LOCATION", "A path or S3 prefix, recorded and not stored."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        _repeatable("--out", "NAME=PATH", "A file or folder that the command makes."),
    ] = None,
    params: Annotated[
        list[str] | None, _repeatable("--param", "NAME=VALUE", "A parameter: JSON, or else text.")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A JSON object of metrics that the command writes."),
    ] = None,
    tags: Annotated[
        list[str] | None,
        _repeatable("--tag", "[NAME=]TAG", "Tag an output; or the run, if it has none."),
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="The step's name.  [default: the program's]")
    ] = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Skip the command if an equal run is on record.")
    ] = False,
    variables: Annotated[
        list[str] | None,
        _repeatable("--env", "NAME", "With --cache, a variable that the result depends on."),
    ] = None,
    no_source: Annotated[bool, typer.Option("--no-source", help="Store no code.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a command in any language, and record it as a step.

    In the command, {NAME} stands for the path of an input or output, or a parameter's value. So do
    the variables CASM_IN_NAME, CASM_REF_NAME, CASM_OUT_NAME and CASM_PARAM_NAME. The files that
    git tracks, and the scripts that the command names, are stored as its source. If the command
    fails, nothing is recorded, and its exit code is passed on.

    \b
    Example:
      casm run --in raw=data/raw --out sorted=sorted.csv --tag data/sorted \\
        -- sort -o {sorted} {raw}
    """
    from cas_manifest.provenance.programs.command import Command
    from cas_manifest.provenance.programs.executing import CommandFailedError
    from cas_manifest.provenance.programs.recording import record_command

    if variables and not cache:
        raise typer.BadParameter("It has a meaning only with --cache.", param_hint="--env")
    paths = _pairs("--out", outputs)
    job = Command(
        words=command,
        step=step,
        inputs=_pairs("--in", inputs),
        used=_pairs("--use", used),
        outputs=paths,
        params=_pairs("--param", params),
        metrics=metrics,
        tags=_tags(tags, list(paths)),
        references=_pairs("--ref", references),
        source=not no_source,
        cache=cache,
        variables=variables or (),
    )
    fs = open_location(store)
    sys.stdout.flush()
    try:
        # With --json, what the command prints must not get into the result.
        with saying_warnings():
            recorded = record_command(fs, job, stdout=2 if as_json else None, stage=progress_bar)
    except CommandFailedError as error:
        warn(f"Error: {error}")
        raise typer.Exit(error.exit_code) from None
    ids = {name: ref.hash_str for name, ref in recorded.outputs.items()}
    if as_json:
        facts = {"outputs": ids, "tags": list(job.tags), "cached": recorded.cached}
        say_json({"run": recorded.ref.hash_str, **facts})
        return
    done = "Skipped the command, whose result is that of" if recorded.cached else "Recorded"
    say(f"{done} the run {recorded.ref.hash_str}.")
    for name, output in ids.items():
        named = ", ".join(tag for tag, tagged in job.tags.items() if tagged == name)
        say(f"{name} -> {output}{f' ({named})' if named else ''}")


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, sign, value = text.partition("=")
        if not (name and sign and (value or option == "--param")):
            raise typer.BadParameter(f"{text!r} is not NAME=VALUE.", param_hint=option)
        if name in pairs:
            raise typer.BadParameter(f"{name!r} is given twice.", param_hint=option)
        pairs[name] = value
    return pairs


def _tags(texts: list[str] | None, outputs: list[str]) -> dict[str, str | None]:
    tags: dict[str, str | None] = {}
    for text in texts or ():
        name, sign, tag = text.partition("=")
        if (sign and name not in outputs) or (not sign and len(outputs) > 1):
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
