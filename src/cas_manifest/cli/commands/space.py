"""The commands that free space: gc, retain, du, why, evict and erase."""

from functools import partial

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.options import argument, flag, like, option, parse_duration, repeatable
from cas_manifest.cli.output import fail, say, say_json, say_table, warn, with_progress
from cas_manifest.cli.session import Session, open_location
from cas_manifest.support.text import counted, format_bytes, some_of

_NAMES_TO_SHOW = 20
_REASONS = {
    "in use": "Kept by work in progress, such as an open run:",
    "recent": "Kept for the grace period by what was recently written, reused or untagged:",
}


def gc(
    session: Session,
    grace: str = options.GRACE,
    keep_last: int = options.KEEP_LAST,
    keep: list[str] | None = repeatable("--keep", "NAME", "Keep this as if tagged."),
    keep_from: list[str] | None = repeatable(
        "--keep-from", "FILE", "Keep what this file names, one a line; - is standard input."
    ),
    allow_missing: bool = like(
        options.ALLOW_MISSING, "gc goes on although a kept artifact is incomplete."
    ),
    verify_first: bool = flag("--verify-first", "Rehash all that is kept, and stop at damage."),
    dry_run: bool = options.DRY_RUN,
    yes: bool = options.YES,
) -> None:
    """Delete what no tag or retention rule keeps.

    It shows its plan and asks first. It is safe while others write to the store.

    \b
    Example:
      casm gc --dry-run
      casm gc --grace 30d --keep-last 3 --yes
      casm gc --keep-from ids.txt
    """
    from cas_manifest.cli.keep_file import read_keep_file

    period = parse_duration(grace, "--grace")
    store = session.store
    roots = list(keep or ())
    for path in keep_from or ():
        roots += read_keep_file(store, path)
    collect = partial(
        cas.collect_garbage,
        store,
        roots,
        grace=period,
        keep_last=keep_last,
        allow_missing=allow_missing,
    )
    asking = not (yes or dry_run)
    plan = with_progress(collect, dry_run=True) if asking or verify_first else None
    if plan and verify_first:
        from cas_manifest.operations.verify import verify_kept

        with_progress(verify_kept, store, plan.garbage)
    if plan and asking:
        if plan.garbage:
            with session.telling():
                _say_collected(plan, grace)
        # A script that forgets --yes must fail even on a day when there is no garbage.
        if plan.garbage or not output.can_ask():
            output.confirm(f"Delete them from {store.location}?")
    report = with_progress(collect, dry_run=dry_run, only=plan.garbage if plan else None)
    say_json(report) if session.as_json else _say_collected(report, grace, table=not asking)


def _say_collected(report: "cas.GcReport", grace: str, *, table: bool = True) -> None:
    if report.garbage and table:
        rows = (
            (label, f"{total.objects:,}", format_bytes(total.bytes))
            for label, total in report.by_type.items()
        )
        say_table(("TYPE", "OBJECTS", "SIZE"), rows, right=["OBJECTS", "SIZE"])
    deleted, freed = ("Would delete", "would free") if report.dry_run else ("Deleted", "freed")
    say(
        f"{deleted} {counted(len(report.garbage), 'object')} ({format_bytes(report.bytes)}), "
        f"keeping {report.kept:,}. The grace period is {grace}."
    )
    if report.freed != report.bytes or report.waste:
        left = f" {format_bytes(report.waste)} that nothing needs stays in packs for now."
        say(f"That {freed} {format_bytes(report.freed)} of storage.{left if report.waste else ''}")
    if report.unread:
        say(
            f"This plan did not read {counted(report.unread, 'file')} that the bucket lists as "
            "unchanged since the last gc. A real gc reads them, and stops if it cannot."
        )
    if report.leftovers:
        say(f"Cleared {counted(report.leftovers, 'unfinished write')}.")
    say(*report.notes)


def retain(
    session: Session,
    pattern: str | None = argument("PATTERN", "A tag, or a pattern such as 'prod/*'.", None),
    last: int | None = like(options.KEEP_LAST, "A listed rule spells it --last.", default=None),
    period: str | None = option(
        "--for", "DURATION", "Keep a value this long after it is replaced."
    ),
    forever: bool = flag("--forever", "Keep every value."),
    delete: bool = like(options.DELETE, "It takes all the pattern's rules, or the one described."),
) -> None:
    """Store a rule that every gc obeys, or list the rules.

    A rule keeps versions of each tag that matches, even once the tag is deleted. A version stays
    while any rule covers it. Releases up to 1.2 do not open a store that has had a rule.

    \b
    Example:
      casm retain 'prod/*' --keep-last 5 --for 400d
      casm retain
      casm retain 'prod/*' --delete
    """
    duration = None if period is None else parse_duration(period, "--for")
    if period is not None and not duration:
        raise typer.BadParameter("a rule needs a duration above 0.", param_hint="--for")
    if forever and (last or duration):
        raise typer.BadParameter("it takes no --keep-last or --for.", param_hint="--forever")
    if (pattern is None) == bool(last or duration or forever or delete):
        raise typer.BadParameter(
            "give a PATTERN with --keep-last, --for, --forever or --delete, "
            "or nothing to list rules."
        )
    retention = cas.Retention(session.store)
    if pattern is None:
        if not session.said_json(rules := retention.rules()):
            rows = [(rule, rule.by, rule.time) for rule in rules]
            say_table(("RULE", "BY", "TIME"), rows, empty="There are no rules.")
    elif delete:
        rules = retention.remove(pattern, last=last, duration=duration, forever=forever)
        lines = (f"Removed the rule {rule}." for rule in rules)
        session.result(rules, *lines, "What nothing else keeps can go after gc's grace period.")
    else:
        report = retention.add(pattern, last=last, duration=duration, forever=forever)
        kept = counted(len(report.kept), "version")
        session.result(report, f"The rule {report.rule} keeps {kept}.")
        if report.gone:
            warn(f"It also covers these, which are already gone: {some_of(list(report.gone))}.")
        elif not report.kept:
            warn("No tag has a version that it covers yet.")
        for rule in retention.rules():
            if rule.pattern == pattern and rule != report.rule:
                warn(f"The rule {rule} holds too. `casm retain {rule} --delete` removes it.")


def du(
    session: Session,
    tags: list[str] | None = argument("TAG", "Only these tags.", None),
    keep_last: int = options.KEEP_LAST,
) -> None:
    """Show each tag's size, and what dropping it would free.

    SIZE counts all that the tag reaches, and STORED the room that it takes in packs. FREES is the
    room that gc frees once the tag or rule is gone and the grace period has passed.

    \b
    Example:
      casm du
      casm du models/v1 models/v2
    """
    report = with_progress(cas.du, session.store, tags or (), keep_last=keep_last)
    if session.said_json(report):
        return
    if report.tags or report.rules:
        say_table(*report.table(), right=["OBJECTS", "SIZE", "STORED", "FREES"])
    size = format_bytes(report.bytes)
    if session.store.packed:
        size += f" in {format_bytes(report.stored_bytes)} of storage"
    unused = format_bytes(report.garbage + report.waste)
    keeper = "tag or rule" if report.rules else "tag"
    say(f"The store holds {size}, of which {unused} is under no {keeper} and not in use.")
    if report.waste:
        say(f"{format_bytes(report.waste)} of that lies in packs that gc would not rewrite yet.")
    if report.missing:
        warn(f"Not counted: {counted(len(report.missing), 'missing object')}. See `casm verify`.")


def why(
    session: Session,
    name: str = argument("NAME|PATH", "A tag, an id, an id prefix or a local path."),
    other: str | None = argument("OTHER", "A second one.", None),
    grace: str = options.GRACE,
    keep_last: int = options.KEEP_LAST,
) -> None:
    """Show how an artifact depends on another, or why gc keeps it.

    \b
    Example:
      casm why prod/model data/raw
      casm why 3b8b1f
    """
    from cas_manifest.format.layout import short

    period = parse_duration(grace, "--grace")
    store = session.store
    report = with_progress(cas.why, store, name, other, grace=period, keep_last=keep_last)
    if session.said_json(report):
        return
    if not report and other is None:
        say(f"Nothing keeps {name}: gc with a grace period of {grace} would delete it.")
    elif not report:
        say(f"Neither of {name} and {other} depends on the other.")
    for route in report.routes:
        tags = ", ".join(route.tags)
        if route.reason == "rule":
            rules = [rule for rule, version in report.rules.items() if version in route.tags]
            say(f"Kept by the rule {' and the rule '.join(rules)}, as {tags}:")
        elif route.reason == "retained":
            say(f"Kept by --keep-last {keep_last}, as {tags}:")
        elif route.reason != "depends":
            say(_REASONS.get(route.reason, f"Kept by the tag{'s' * (len(route.tags) > 1)} {tags}:"))
        for hop in route.hops:
            label = " ".join(filter(None, (hop.type or hop.kind, hop.name, short(hop.id))))
            if hop.field:
                say(f"  -> {hop.field}: {label}")
            else:
                say(f"{label} ({tags})" if tags and route.reason == "depends" else f"  {label}")


def evict(
    session: Session,
    names: list[str] = options.NAMES,
    kept_in: str = option("--kept-in", "LOCATION", "The store that has a copy.", options.REQUIRED),
    dry_run: bool = options.DRY_RUN,
) -> None:
    """Free an artifact's bytes here, when another store has them.

    It hashes the copy there first, and tags it. Lineage stays whole, and a copy back restores it.

    \b
    Example:
      casm copy data/2024 --to s3://bucket/archive
      casm evict data/2024 --kept-in s3://bucket/archive
    """
    store, other = session.store, open_location(kept_in)
    report = with_progress(cas.evict, store, names, kept_in=other, dry_run=dry_run)
    if session.said_json(report):
        return
    what = f"{counted(len(report.evicted), 'blob')} ({format_bytes(report.bytes)})"
    freeing = "" if report.notes else f", freeing {format_bytes(report.freed)} of storage"
    say(f"{'Would evict' if dry_run else 'Evicted'} {what}{freeing}.", *report.notes)
    for name in report.keepers:
        say(f"The tag {name} {'would keep' if dry_run else 'keeps'} it in {other.location}.")
    for name, ids in report.spared.items():
        say(f"Spared {counted(len(ids), 'blob')} for {name}.")


def erase(
    session: Session,
    names: list[str] = argument("NAME[:PATH]", "Artifacts, or their files."),
    reason: str = like(
        options.MESSAGE,
        "It is the reason, which all who open it later are shown.",
        default=options.REQUIRED,
    ),
    dry_run: bool = options.DRY_RUN,
    yes: bool = options.YES,
) -> None:
    """Remove an artifact's bytes for good, and keep its lineage.

    It shows what goes and asks first. The store refuses those bytes from then on. The exit code
    is 1 if a pack or this machine's cache may still hold some.

    \b
    Example:
      casm erase data/raw:users/4711.json -m 'request 2026-118'
    """
    from cas_manifest.graph.names import resolve_all

    store = session.store
    # Resolve the names once. Otherwise a tag could move between the question and the erasure.
    artifacts = resolve_all(store, names)
    erase_bytes = partial(cas.erase, store, artifacts, reason=reason)
    asking = not (yes or dry_run)
    if asking:
        with session.telling():
            _say_erased(with_progress(erase_bytes, dry_run=True), store.format)
        output.confirm(f"Erase this from {store.location}? It cannot be undone.")
    report = with_progress(erase_bytes, dry_run=dry_run)
    say_json(report) if session.as_json else _say_erased(report, store.format, brief=asking)
    if report.remaining and report.archived:
        fail(
            f"an archived pack may still hold {min(report.remaining)}: "
            f"{', '.join(report.archived)}. Restore it, and run this again."
        )
    if report.remaining:
        fail(
            f"a pack that is in use or damaged may still hold {min(report.remaining)}: "
            f"{', '.join(report.packs)}. Run this again when the writes under way have ended, or "
            "when `casm verify` passes and you have removed the damaged pack."
        )
    if report.copies:
        fail(f"the cache may still hold some of it. Delete {', '.join(report.copies)}.")


def _say_erased(report: "cas.EraseReport", store_format: int, *, brief: bool = False) -> None:
    what = f"{counted(len(report.erased), 'blob')} ({format_bytes(report.bytes)})"
    say(f"{'Would erase' if report.dry_run else 'Erased'} {what}.")
    shared = [f"{name}: {format_bytes(size)}" for name, size in report.shared.items()]
    for rule, versions in report.overrides.items():
        say(f"This overrides the rule {rule}, which keeps them for {some_of(versions)}.")
    for heading, names in (
        ("These hold the same bytes, and lose them too:", () if brief else report.holders),
        ("These were made from them, and keep their own bytes:", () if brief else report.derived),
        ("Some of their chunks stay, because these need them:", shared),
        ("What it cannot remove:", report.notes),
    ):
        if names:
            say(heading, *(f"  {name}" for name in names[:_NAMES_TO_SHOW]))
        if len(names) > _NAMES_TO_SHOW:
            say(f"  and {len(names) - _NAMES_TO_SHOW:,} more, which --json lists")
    if store_format == 1:
        say("It raises the store to format 2, which cas-manifest 1.0 does not open.")
