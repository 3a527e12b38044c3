"""The commands that look and read: show, tag, cat, path and diff."""

import json
from collections.abc import Sequence
from dataclasses import replace

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.options import argument, flag, like
from cas_manifest.cli.output import say, say_json, say_table, warn, with_progress
from cas_manifest.cli.session import Session, place_of

_ROWS_TO_SHOW = 50
_LINES_OF_A_PATCH = 200


def show(
    session: Session,
    name: str = options.NAME,
    everything: bool = like(options.ALL, "It lists every curve, column or entry of a folder."),
    console: bool = flag("--console", "Print what its command printed, or has so far."),
) -> None:
    """Show an artifact's type, size, tags, step, metrics, curves and fields.

    It lists a frame's columns or a folder's entries. A run's output stands for its value. NAME may
    also be a run that has not ended.

    \b
    Example:
      casm show prod/model
      casm show prod/model --console
    """
    if console:
        from cas_manifest.queries.open_runs import console_of

        text = console_of(session.store, name)
        session.result({"console": text}, *_lines_of(text))
        return
    report = cas.show(session.store, name)
    if session.said_json(report.facts()):
        return
    say(*(f"{label:<8} {text}" for label, text in report.description.items()))
    if report.curves:
        say("")
        _say_rows(*report.curve_table(), everything)
    if preview := report.preview():
        caption, (header, rows) = preview
        say("", caption)
        if rows:
            _say_rows(header, rows, everything)
    elif report.content is not None:
        say(*json.dumps(report.content, indent=2, ensure_ascii=False).split("\n"))
    if report.traceback:
        say("", *_lines_of(report.traceback))


def _lines_of(text: str) -> list[str]:
    return text.removesuffix("\n").expandtabs().split("\n") if text else []


def _say_rows(header: Sequence[str], rows: Sequence[Sequence[object]], everything: bool) -> None:
    say_table(header, rows if everything else rows[:_ROWS_TO_SHOW], right=["SIZE"])
    if not everything and len(rows) > _ROWS_TO_SHOW:
        say(f"... and {len(rows) - _ROWS_TO_SHOW:,} more, which --all lists.")


def tag(
    session: Session,
    name: str | None = argument("TAG", "A tag; or a pattern to list, as 'sweep/*'.", None),
    target: str | None = argument("NAME", "The artifact to point it at.", None),
    delete: bool = options.DELETE,
    message: str | None = options.TAG_MESSAGE,
    log: bool = options.LOG,
    expect: str | None = options.EXPECT,
    everything: bool = like(options.ALL, "It lists the tags that keep projects' data too."),
    sort: str | None = options.SORT_ARTIFACTS,
    reverse: bool = options.REVERSE,
) -> None:
    """List, show, set or delete tags.

    A tag keeps an artifact, and all that it depends on, from gc.

    \b
    Example:
      casm tag 'sweep/*' --sort auc
      casm tag prod/model 3b8b1f -m 'Better recall.'
      casm tag prod/model --log
    """
    from cas_manifest.graph.names import is_pattern
    from cas_manifest.operations.tag import change_tag

    changing = delete or target is not None
    if (delete + log + (target is not None)) > 1:
        raise typer.BadParameter("give only one of NAME, --delete and --log.")
    if name is None and (delete or log):
        raise typer.BadParameter("say which tag.")
    for hint, given in (("--expect", expect), ("--message", message)):
        if given is not None and not changing:
            raise typer.BadParameter("it goes with NAME or --delete.", param_hint=hint)
    is_a_list = name is None or (not (changing or log) and is_pattern(session.store, name))
    if (sort or reverse) and not is_a_list:
        raise typer.BadParameter("only a list of tags can be sorted.", param_hint="--sort")
    if name is None or is_a_list:
        _list_tags(session, name, sort, reverse, everything)
    elif log:
        _list_history(session, name)
    elif changing:
        new = change_tag(session.store, name, target, expect, message)
        done = f"{name} -> {new}" if new else f"Deleted the tag {name}."
        session.result({"tag": name, "id": new}, done)
    else:
        current = cas.Tags(session.store)[name].hash_str
        session.result({"tag": name, "id": current}, current)


def _list_tags(
    session: Session, pattern: str | None, sort: str | None, reverse: bool, everything: bool
) -> None:
    from cas_manifest.queries.summaries import in_order, of_tags, table_of, tags_matching
    from cas_manifest.store.tags.files import ids_of, survey_files

    files, errors = survey_files(session.store, deleted=False, locks=everything)
    if pattern is not None:
        files = tags_matching(session.store, files, pattern)
    if session.as_json and not (sort or reverse):
        say_json(ids_of(files))  # This needs no summaries, which would read every tagged object.
    else:
        summaries = in_order(of_tags(session.store, files), sort or "age", reverse=reverse)
        if not session.said_json({summary.name: summary.id for summary in summaries}):
            say_table(*table_of(summaries, sort or ""), right=["SIZE"])
    output.exit_on_errors([errors[key] for key in sorted(errors)])


def _list_history(session: Session, name: str) -> None:
    events = cas.Tags(session.store).history(name)
    facts = (
        {"id": event.id, "time": event.time, "by": event.by, "message": event.message}
        for event in events
    )
    if session.said_json(facts):
        return
    rows = (
        (event.time, event.id or "(deleted)", event.by, event.message or "") for event in events
    )
    say_table(
        ("TIME", "ID", "BY", "MESSAGE" if any(event.message for event in events) else ""), rows
    )


def cat(session: Session, name: str = options.NAME) -> None:
    """Write an object's stored bytes to standard output.

    The last of them are written only if the whole hashes to its id. For the content of a
    stored file, use `casm get NAME -`.

    \b
    Example:
      casm cat 3b8b1f > manifest.json
    """
    from cas_manifest.graph.noting import resolve_to_read
    from cas_manifest.store.journal import note_other_use

    store = session.store
    found, read, _ = resolve_to_read(store, name)
    if not (found.within or read.name == found.id):  # Equal values can have different manifests.
        note_other_use("reads the stored bytes of a tag")
    output.say_bytes(store.objects.chunks(store.locate(found.id)))


def path(
    session: Session,
    name: str = options.NAME,
    offline: bool = like(options.OFFLINE, "It gives what was last fetched."),
) -> None:
    """Print the path of a read-only copy in the cache, which is made once.

    \b
    Example:
      serve --model "$(casm path prod/model)"
    """
    from cas_manifest.files.keeping import fetch, last_fetched

    if offline:
        found = last_fetched(place_of(session.location).location, name)
        warn(f"{name} is as it was {found.age}.")
    else:
        found = with_progress(fetch, session.store, name)
    session.result({"path": str(found.path), "id": found.id, "time": found.time}, str(found.path))


def diff(
    session: Session,
    a: str = argument("A", "An artifact, or a local folder or file."),
    b: str = argument("B", "Another."),
    first: bool = flag("--first", "Leave out all that follows an earlier difference."),
) -> None:
    """Show where two histories or two folders differ.

    \b
    Example:
      casm diff baseline prod/model
      casm diff data/raw ./raw
    """
    report = with_progress(cas.diff, session.store, a, b)
    if first:
        report = report.only_first()
    if session.said_json(report):
        return
    if report:
        say_table(*replace(report, unknown=()).table())
        if len(report.first) < len(report.differences):
            say("* marks where the histories first differ.")
    elif report.unknown:
        say(f"{a} and {b} do not differ in what was recorded.")
    else:
        say(f"{a} and {b} do not differ in data, steps, parameters, code or metrics.")
    say(*report.unknown)
    for patch in report.patches:
        say("", *(line.expandtabs() for line in patch.lines[:_LINES_OF_A_PATCH]))
        if len(patch.lines) > _LINES_OF_A_PATCH:
            say("... --json has the rest.")
