"""The commands that record and trace: run, runs, lineage, impact, status and redo."""

import gc
import os
import sys
from typing import TYPE_CHECKING

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.commands import auditing, pinning
from cas_manifest.cli.options import argument, flag, like, option, repeatable
from cas_manifest.cli.output import fail, say, say_json, say_table, warn, with_progress
from cas_manifest.cli.session import Session
from cas_manifest.support.text import counted, some_of

if TYPE_CHECKING:
    from cas_manifest.provenance.programs.redo import Step
    from cas_manifest.render.lineage import Lineage

_OBJECTS_WORTH_LEAVING = 10_000
_DRAWN = "├└│─×…"
_IN_ASCII = str.maketrans(_DRAWN, "|`|-x~")


def run(
    session: Session,
    command: list[str] = argument("COMMAND", "The program and its arguments, after --."),
    inputs: list[str] | None = repeatable(
        "--in", "NAME=ARTIFACT", "An input, written to a temporary path; or NAME=./PATH, in place."
    ),
    used: list[str] | None = repeatable(
        "--use", "NAME=ARTIFACT", "An input that is recorded and not written out."
    ),
    references: list[str] | None = repeatable(
        "--ref", "NAME=LOCATION", "A path or bucket URL, recorded and not stored."
    ),
    outputs: list[str] | None = repeatable(
        "--out", "NAME=PATH", "A file or folder that the command makes."
    ),
    params: list[str] | None = repeatable(
        "--param", "NAME=VALUE", "A parameter: JSON, or else text."
    ),
    param_files: list[str] | None = repeatable(
        "--params", "FILE", "A YAML, JSON or TOML file of parameters that the command reads."
    ),
    metrics: str | None = option(
        "--metrics", "FILE", "Metrics that it writes: JSON, or curves as JSON Lines or CSV."
    ),
    tags: list[str] | None = like(
        options.TAG,
        "That is the output, or the run if it has none. NAME=TAG picks an output. Repeatable.",
    ),
    step: str | None = option(
        "--step", "STEP", "The step's name.  [default: the program's or script's]"
    ),
    watch: bool = flag("--watch", "Record what it really reads and writes."),
    no_watch: bool = flag("--no-watch", "With --cache, compare only what is declared."),
    cache: bool = flag("--cache", "Skip the command if an equal run is on record."),
    ignore_network: bool = flag(
        "--ignore-network", "Take it that what it gets from a network or server never changes."
    ),
    variables: list[str] | None = repeatable(
        "--env", "VARIABLE", "With --cache, a variable that the result depends on."
    ),
    no_source: bool = flag("--no-source", "Store no code."),
    no_console: bool = flag("--no-console", "Keep nothing of what the command prints."),
) -> None:
    """Run a command in any language, and record it as a step.

    In the command, {NAME} stands for the path of an input or output, or a parameter's value. So do
    the variables CASM_IN_NAME, CASM_REF_NAME, CASM_OUT_NAME and CASM_PARAM_NAME. The files that
    git tracks, and the scripts that the command names, are stored as its source. If the command
    fails, it is recorded as a failed run, and its exit code is passed on.

    With --watch, nothing needs declaring: the data that it reads becomes its inputs, and what else
    it writes in the project becomes the output `files`.

    \b
    Example:
      casm run --in raw=data/raw --out sorted=sorted.csv --tag data/sorted \\
        -- sort -o {sorted} {raw}
      casm run --watch --cache --tag model -- python train.py
    """
    from cas_manifest.provenance.failures import CommandFailedError
    from cas_manifest.provenance.programs.command import FILES, Command
    from cas_manifest.provenance.programs.recording import record_command

    if variables and not cache:
        raise typer.BadParameter("It has a meaning only with --cache.", param_hint="--env")
    paths = options.parse_pairs(outputs, "--out")
    if watch and no_watch:
        raise typer.BadParameter("It contradicts --watch.", param_hint="--no-watch")
    is_watched = watch or (cache and not no_watch)
    if ignore_network and not is_watched:
        raise typer.BadParameter("It needs a watched command.", param_hint="--ignore-network")
    # A `--tag` without NAME= goes to the declared output. If there is none, it goes to the `files`
    # output with --watch, and otherwise to the run.
    default = list(paths) or [FILES] * watch
    job = Command(
        words=command,
        step=step,
        inputs=options.parse_pairs(inputs, "--in"),
        used=options.parse_pairs(used, "--use"),
        outputs=paths,
        params=options.parse_pairs(params, "--param"),
        param_files=param_files or (),
        metrics=metrics,
        tags=options.parse_output_tags(tags, default, [FILES] * is_watched),
        references=options.parse_pairs(references, "--ref"),
        source=not no_source,
        console=not no_console,
        cache=cache,
        variables=variables or (),
        watch=watch if watch or no_watch else None,
        ignore_network=ignore_network,
    )
    store = session.store
    sys.stdout.flush()
    try:
        with output.saying_warnings():
            recorded = record_command(
                store, job, stdout=session.child_stdout, stage=output.progress_bar
            )
    except CommandFailedError as error:
        fail(str(error), error.exit_code)
    ids = {name: ref.hash_str for name, ref in recorded.outputs.items()}
    facts = {"outputs": ids, "tags": list(job.tags), "cached": recorded.cached}
    if session.said_json({"run": recorded.id, **facts}):
        return
    done = "Skipped the command, whose result is that of" if recorded.cached else "Recorded"
    say(f"{done} the run {recorded.id}.")
    for name, output_id in ids.items():
        named = ", ".join(tag for tag, tagged in job.tags.items() if tagged == name)
        say(f"{name} -> {output_id}{f' ({named})' if named else ''}")


def runs(
    session: Session,
    pattern: str | None = argument("PATTERN", "A step or a tag, such as 'sweep/*'.", None),
    where: list[str] | None = options.WHERE,
    sort: str = like(
        options.SORT, "Also takes a parameter or a column.", default="age", show_default=False
    ),
    reverse: bool = options.REVERSE,
    as_csv: bool = flag("--csv", "Print the table as CSV, with exact values."),
) -> None:
    """List the runs that are running, finished, failed or lost.

    The columns are the parameters that differ, and the metrics. A FIELD is state, step, seconds,
    error, or a path such as params.lr.

    \b
    Example:
      casm runs train --sort loss --reverse
      casm runs 'sweep/*' --where state=finished --where 'params.lr<0.01' --csv
    """
    from cas_manifest.queries.runs import list_runs

    if as_csv and session.as_json:
        raise typer.BadParameter("It contradicts --json.", param_hint="--csv")
    table = with_progress(list_runs, session.store, pattern, where or (), sort, reverse=reverse)
    if as_csv:
        output.say_csv(*table.exact())
    elif not session.said_json(table.rows):
        shown, dropped = table.table(output.terminal_width())
        say_table(*shown, empty="There are no such runs.")
        if dropped:
            warn(f"No room for {some_of(dropped)}. `| less -S` and --csv show every column.")


def lineage(
    session: Session,
    names: list[str] = options.NAMES,
    outputs: list[str] | None = like(
        options.OUTPUT,
        "It may be .svg, .png, .pdf, .html, .dot, .mmd, .json, .prov.json or .cdx.json. "
        "Repeatable.",
    ),
    require: list[str] | None = repeatable(
        "--require", "KEY=VALUE,...", "Exit 1 unless each original input has such a note."
    ),
    downstream: bool = flag("--downstream", "Show what was made from it instead."),
    depth: int | None = option("--depth", "N", "Stop N artifacts away from it.", minimum=0),
    raw: bool = flag("--raw", "Show blobs, subfolders and values as objects apart."),
    no_fold: bool = flag("--no-fold", "Fold no fan-out or chain into a group."),
    timeout: float = option("--layout-timeout", "SECONDS", "How long Graphviz may take.", 60),
) -> None:
    """Show the data, steps and parameters that made an artifact.

    It prints a tree, or writes the files that --output names. --json prints every object and Ref
    as node-link JSON.

    \b
    Example:
      casm lineage prod/model
      casm lineage data/raw --downstream -o uses.html
      casm lineage prod/model --require license=MIT,Apache-2.0
    """
    from cas_manifest.support.compat import cycle_collector_paused

    if require:
        if outputs or downstream or depth is not None:
            raise typer.BadParameter(
                "--require checks the whole lineage, and draws nothing. "
                "Leave out --depth, --downstream and --output."
            )
        auditing.say_gate(session, names, require)
        return
    for path in outputs or ():
        from cas_manifest.render.drawing import check_target

        check_target(path)
    store, fold = session.store, not no_fold
    with cycle_collector_paused():
        view = with_progress(
            cas.lineage, store, names, raw=raw, depth=depth, downstream=downstream, fold=fold
        )
        if not (outputs or session.as_json):
            _print_tree(view)
        _leave_until_exit(view)
    for path in outputs or ():
        written = cas.draw(view, path, timeout=timeout)
        if not session.as_json:
            say(f"Wrote {written}")
    if session.as_json:
        from cas_manifest.render.exports import to_node_link

        sys.stdout.write(to_node_link(view))


def _leave_until_exit(view: "Lineage") -> None:
    """Keep Python from searching and freeing a large view, which is a tenth of the command."""
    if len(view.objects) > _OBJECTS_WORTH_LEAVING:
        cycle: list[object] = [view]
        cycle.append(cycle)
        gc.freeze()


def _print_tree(view: "Lineage") -> None:
    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    can_draw = b"?" not in _DRAWN.encode(sys.stdout.encoding or "utf-8", "replace")
    # `say` would escape the colour codes. The users' text in these lines is escaped already.
    for line in view.tree_lines(width=output.terminal_width(), colour=colour):
        print(line if can_draw else line.translate(_IN_ASCII))
    if len(view.tree.cards) < len(view.flow.cards):
        say("", "--no-fold lists what a group holds.")


def impact(
    session: Session,
    names: list[str] = argument("NAME|PATH", "Tags, ids, id prefixes or local paths."),
) -> None:
    """List the artifacts and tags that derive from an artifact.

    A NAME that is no tag or id is a local file or folder, and is matched by content. It also
    matches the runs that referred to that place, as a bucket's URL does.

    \b
    Example:
      casm impact data/raw
      casm impact ./export.csv
    """
    from cas_manifest.queries.impact import find_affected

    affected = with_progress(find_affected, session.store, names)
    tags = affected.tag_names
    for name in filter(os.path.exists, sorted(set(names).intersection(tags))):
        warn(f"{name} was taken as the tag. For the path of that name, write ./{name}.")
    if session.said_json(affected.facts()):
        return
    header, rows = affected.table()
    if rows:
        say_table(header, rows)
    say(f"Derived: {counted(len(rows), 'artifact')}. Tags affected: {', '.join(tags) or 'none'}.")


def status(
    session: Session,
    names: list[str] | None = argument(
        "NAME", "Tags, ids or id prefixes.  [default: all tags]", None
    ),
    check: bool = flag("--check", "Exit with 1 if anything is out of date, changed or not pushed."),
    allow_missing: bool = like(options.ALLOW_MISSING, "--check passes what is not pulled."),
    offline: bool = like(options.OFFLINE, "What is pushed is then not shown."),
) -> None:
    """Show what is out of date, and the first cause.

    Each step's record is compared with the tags, the data, and the code of the project that holds
    the working folder. Nothing is run. With a casm.toml and no NAME, it also shows which pinned
    paths are changed, missing or not pushed.

    \b
    Example:
      casm status prod/model --check
    """
    from cas_manifest.config import Config

    if not names and Config.find():
        passes = pinning.show_status(session, allow_missing=allow_missing, offline=offline)
    else:
        report = with_progress(cas.status, session.store, *names or ())
        if not session.said_json(report):
            say_table(*report.table(), empty="There are no tags.")
        passes = not report.outdated
    if check and not passes:
        raise typer.Exit(1)


def redo(
    session: Session,
    name: str = options.NAME,
    latest: bool = flag("--latest", "Run what is out of date here, and move the tags."),
    dry_run: bool = options.DRY_RUN,
    yes: bool = options.YES,
) -> None:
    """Run the commands that made an artifact again.

    Each runs in a temporary folder, from its recorded source and inputs, and its outputs are
    compared with those on record. With --latest they run in this project, on the tags' present
    values. The commands come from the store, so they are shown first.

    \b
    Example:
      casm redo prod/model
      casm redo prod/model --latest --yes
    """
    from cas_manifest.graph.names import resolve_wholes
    from cas_manifest.provenance.failures import CommandFailedError
    from cas_manifest.provenance.programs.redo import Update
    from cas_manifest.provenance.programs.replay import Replay

    store = session.store
    [root] = resolve_wholes(store, [name])
    work = Update(store, root, output.progress_bar) if latest else Replay(store, root)
    steps = plan = work.plan()
    for step in plan:
        _tell_planned(session, step)
    if not plan:
        session.tell(f"Nothing is known to be out of date for {name}.")
    if not dry_run and any(step.state == "planned" for step in plan):
        if not yes:
            output.confirm("Run these commands?")
        sys.stdout.flush()
        steps = []
        try:
            with output.saying_warnings():
                for step in work.carry_out(plan, session.child_stdout):
                    state = "not run" if step.state == "manual" else step.state
                    session.tell(f"{step.step}: {state} ({step.detail})")
                    sys.stdout.flush()
                    steps.append(step)
        except CommandFailedError as error:
            fail(f"{error}{' The steps that had finished are kept.' * latest}", error.exit_code)
    if session.as_json:
        result = {"id": work.result} if isinstance(work, Update) else {}
        say_json({"steps": steps, "dry_run": dry_run, **result})
    if not dry_run and work.has_failed(steps):
        raise typer.Exit(1)


def _tell_planned(session: Session, step: "Step") -> None:
    session.tell(f"{step.step}: {step.detail}" if step.detail else f"{step.step}:")
    if step.command:
        prompt = "Run it yourself:" if step.state == "manual" else "$"
        where = "" if step.folder == "." else f"  (in {step.folder})"
        session.tell(f"  {prompt} {step.command}{where}")
    if step.writes:
        session.tell(f"  writes {', '.join(step.writes)}")
    if step.tags:
        session.tell(f"  moves {', '.join(step.tags)}")
