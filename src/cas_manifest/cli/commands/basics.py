"""The basic commands: init, put, get, ls and copy."""

import os
import sys
from collections.abc import Callable
from functools import partial

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.commands import sharing
from cas_manifest.cli.options import argument, flag, like, option, repeatable
from cas_manifest.cli.output import say, say_json, say_table, with_progress
from cas_manifest.cli.session import Session, open_location
from cas_manifest.support.compat import reuse_buffers, share_one_heap
from cas_manifest.support.text import counted, format_bytes

_STDIN = "-"
_STDIN_BYTES = 1024 * 1024


def init(
    session: Session,
    location: str | None = argument("LOCATION", "A folder, s3:// or az:// URL.", default=None),
    packed: bool = options.PACKED,
    project: bool = flag("--project", "Start a project in this folder, or add remotes to it."),
    remotes: list[str] | None = repeatable("--remote", "NAME=LOCATION", "A remote of the project."),
    endpoint: str | None = option("--endpoint", "URL", "Their S3 server or Azure account."),
    accept: bool = options.ACCEPT,
) -> None:
    """Create a store, or start a project.

    A bucket must exist already. An existing store or hashfs folder is left as it is. A packed
    store keeps only the bytes that are new; a plain one can also be read by hashfs. A project
    keeps a packed store in .casm/, unless LOCATION is given.

    \b
    Example:
      casm init --packed ./store
      export CASM_STORE=./store
      casm init --project --remote origin=s3://bucket/data
    """
    from cas_manifest.format.layout import Layout

    if (remotes or endpoint) and not project:
        raise typer.BadParameter("--remote and --endpoint go with --project.")
    if accept:
        if location or packed or project:
            raise typer.BadParameter("give it alone.", param_hint="--accept")
        sharing.accept_places(session)
        return
    if location is not None:
        options.note_value(session.ctx, "--store", location)
    elif options.was_given(session.ctx, "--store") or not project:
        location = session.location
    if project:
        named = options.parse_pairs(remotes, "--remote")
        sharing.start_project(session, location, named, endpoint, packed)
        return
    store = open_location(location, create=True, packed=packed)
    facts = {"location": store.location, "format": store.format, "packed": store.packed}
    layout = {"depth": store.depth, "width": store.width, "algorithm": store.algorithm}
    unusual = "" if store.layout == Layout() else f", with {store.layout}"
    kind = "packed store" if store.packed else "store"
    session.result(facts | layout, f"The {kind} at {store.location} is ready{unusual}.")


def put(
    session: Session,
    path: str = argument("PATH", "A file, a folder, or - for standard input."),
    tags: list[str] | None = like(options.TAG, "Repeatable."),
    name: str | None = option(
        "--name", "FILENAME", "Store the file or input under this file name."
    ),
    follow_symlinks: bool = flag(
        "--follow-symlinks -L", "Store what a folder's symlinks lead to, not the links."
    ),
    exclude: list[str] | None = repeatable(
        "--exclude", "GLOB", "Leave this out, as .gitignore would."
    ),
    expect: str | None = options.EXPECT,
    rehash: bool = flag("--rehash", "Read every file, and heal its stored copy."),
    restore_erased: bool = options.RESTORE_ERASED,
) -> None:
    """Store a file or a folder, and print its id.

    It is on disk when the command ends. Without a tag, gc deletes it after the grace period.

    \b
    Example:
      casm put data/ --tag data/raw
      pg_dump shop | casm put - --name shop.sql --tag dumps/shop
    """
    from cas_manifest.files.copies import note_copy
    from cas_manifest.files.intake.storing import store_tree
    from cas_manifest.graph.names import check_settable
    from cas_manifest.operations.tag import change_tag, require_value
    from cas_manifest.support.local_paths import local_path
    from cas_manifest.support.streams import ChunkStream

    path, tags = local_path(path), tags or []
    is_folder = path != _STDIN and os.path.isdir(path)
    if name is not None and is_folder:
        raise typer.BadParameter("a folder is stored without a name.", param_hint="--name")
    if exclude and (path == _STDIN or os.path.isfile(path)):
        raise typer.BadParameter("only a folder has things to leave out.", param_hint="--exclude")
    if path == _STDIN and sys.stdin is None:
        raise typer.BadParameter("standard input is closed.", param_hint="PATH")
    if expect is not None and len(set(tags)) != 1:
        raise typer.BadParameter("it guards exactly one --tag.", param_hint="--expect")
    share_one_heap()
    store = session.store
    for tag in tags:
        check_settable(store, tag, dict.fromkeys(tags if is_folder else (), path))
    if expect is not None:  # A put that is bound to fail should do so before it uploads.
        expect = require_value(store, tags[0], expect or None) or ""

    writing = store.transaction(sync=True, tags=tags, heal=rehash, restore_erased=restore_erased)
    with writing, output.saying_warnings(), output.progress_bar() as progress:
        if path == _STDIN:
            # A store would rewind a redirected file, of which the shell may have read a part.
            rest = ChunkStream(iter(partial(sys.stdin.buffer.read, _STDIN_BYTES), b""))
            address = cas.File.pack_as(name or "stdin", rest, store, progress).self_dump(store)
        elif name is not None:
            address = cas.File.pack_as(name, path, store, progress, rehash=rehash).self_dump(store)
        elif is_folder:  # It needs no class, and importing those takes a fifth of a second.
            address = store_tree(
                store,
                path,
                progress,
                follow_symlinks=follow_symlinks,
                exclude=exclude or (),
                rehash=rehash,
            )
        else:
            from cas_manifest.serializers import put_path

            address = put_path(store, path, progress, rehash=rehash)
        for tag in dict.fromkeys(tags):
            change_tag(store, tag, address, expect)
    if path != _STDIN:
        note_copy(store, path, address.id)
    facts = {"id": address.id, "tag": tags[-1] if tags else None, "tags": [*dict.fromkeys(tags)]}
    session.result(facts, address.id)


def get(
    session: Session,
    name: str = options.NAME,
    destination: str = argument("DEST", "The file or folder to create, or - for standard output."),
    force: bool = like(options.FORCE, "In DEST, ignored files and .git stay."),
    source: bool = flag("--source", "Write the code that made it, as a folder."),
    skip_erased: bool = flag("--skip-erased", "Write a folder without its erased files."),
) -> None:
    """Write a stored file or folder to DEST.

    DEST appears only once all of it is written and verified. A file goes under its own name if
    DEST is a folder. A frame is written as Parquet, an array as .npy, and a pickle unopened.

    \b
    Example:
      casm get data/raw ./raw
      casm get data/raw~1:labels.csv old-labels.csv
      casm get prod/scores scores.parquet --force
      casm get prod/model ./code --source
      casm get dumps/shop - | psql shop
    """
    from cas_manifest.files.copies import note_copy
    from cas_manifest.files.getting import file_chunks, get_path, source_of
    from cas_manifest.graph.noting import resolve_to_read
    from cas_manifest.store.journal import unnoted

    if destination == "-" and session.as_json:
        raise typer.BadParameter("- and --json would both use standard output.", param_hint="DEST")
    reuse_buffers()
    # NumPy only moves bytes here, so it need not start a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    store = session.store
    found, _, part = resolve_to_read(store, source_of(store, name) if source else name)
    with unnoted():
        if destination == "-":
            output.say_bytes(file_chunks(store, found))
            return
        path = with_progress(
            get_path, store, found, destination, force=force, skip_erased=skip_erased
        )
    note_copy(store, str(path), found.within.id if found.within and part else found.id, part)
    session.result({"id": found.id, "path": str(path)}, f"Wrote {path}")


def ls(
    session: Session,
    name: str | None = argument("NAME", "A folder, or tags such as 'sweep/*'.", None),
    title: str | None = option("--type", "TYPE", "Only this class, such as Run or Frame."),
    where: list[str] | None = options.WHERE,
    everything: bool = like(options.ALL, "It lists subfolders, values, runs and blobs too."),
    untagged: bool = flag("--untagged", "List untagged artifacts in a large store too. Slower."),
    sort: str | None = options.SORT_ARTIFACTS,
    reverse: bool = options.REVERSE,
) -> None:
    """List the artifacts, newest first; or a folder's entries.

    A FIELD is a path such as params.C or folds[0].rows, and goes on through Refs; or a note's key.

    \b
    Example:
      casm ls 'sweep/*' --sort auc
      casm ls data/raw:images
      casm ls --type Run --where step=train --where 'metrics.auc>=0.9'
      casm ls --type Output --where run.inputs.data=data/train
    """
    from cas_manifest.graph.names import is_pattern
    from cas_manifest.queries.find import named_artifacts
    from cas_manifest.queries.summaries import NOT_CHECKED, in_order, table_of, tags_matching
    from cas_manifest.store.tags.files import readable_files

    if name is not None and not is_pattern(session.store, name):
        from cas_manifest.queries.show import folder_table, list_folder

        if title or where or everything or untagged or sort or reverse:
            raise typer.BadParameter("a folder is listed whole, with no search.", param_hint="NAME")
        entries, file_name = list_folder(session.store, name)
        if not session.said_json(entries):
            say_table(*folder_table(session.store, entries, file_name), right=["SIZE"])
        return
    searches = title or where or everything or untagged or session.as_json
    if not searches and session.store.objects.seem_many():
        rows = in_order(named_artifacts(session.store, name), sort or "age", reverse=reverse)
        say_table(*table_of(rows, sort or "age"), right=["SIZE"])
        if name is None or any(row.absent == NOT_CHECKED for row in rows):
            output.warn(
                "This store is large, so only its tags and locks were read. "
                "With --untagged, all of it is."
            )
        return
    matches = with_progress(cas.find, session.store, title, where or (), blobs=everything)
    if name is not None:
        files = readable_files(session.store, locks=everything)
        matches = matches.tagged({file.name for file in tags_matching(session.store, files, name)})
    if session.as_json:
        say_json(matches.facts(sort, reverse=reverse))
        return
    say_table(*matches.listing(sort or "age", reverse=reverse, parts=everything), right=["SIZE"])


def copy(
    session: Session,
    names: list[str] | None = argument(
        "NAME", "Tags, ids, or patterns of tags such as 'prod/*'.", None
    ),
    to: str | None = option("--to", "LOCATION", "Send to this store."),
    from_: str | None = options.FROM,
    every_tag: bool = like(
        options.ALL, "It copies every tag, and the retention rules with what they keep."
    ),
    history: bool = flag("--history", "Copy the tags' earlier values too."),
    without: list[str] | None = repeatable(
        "--without", "FIELD", "Leave out blobs reached only through this field."
    ),
    create: bool = flag("--create", "Create the destination store if there is none."),
    packed: bool = options.PACKED,
    force: bool = like(options.FORCE, "This overrules a change to the tag there."),
    restore_erased: bool = options.RESTORE_ERASED,
    dry_run: bool = options.DRY_RUN,
) -> None:
    """Copy artifacts, with all they depend on, to another store.

    Only what is missing is moved, so running it again resumes. A tag is set at the destination
    once all else has arrived. With --all, --history or a pattern, a tag that conflicts does not
    stop the others, and the exit code is 1.

    \b
    Example:
      casm copy prod/model --to s3://bucket/models
      casm copy prod/model --from s3://bucket/models
      casm copy --all --history --to s3://bucket/mirror
    """
    from cas_manifest.graph.names import is_pattern

    if every_tag == bool(names):
        raise typer.BadParameter("name what to copy, or else give --all.", param_hint="NAME")
    if to is None and from_ is None:
        raise typer.BadParameter("say where, with --to or --from.")
    if None not in (to, from_) and options.was_given(session.ctx, "--store"):
        raise typer.BadParameter("--from and --to name both stores already.", param_hint="--store")
    if create and dry_run:
        raise typer.BadParameter("a dry run creates no store.", param_hint="--create")
    if packed and not create:
        raise typer.BadParameter("it is for a new store, with --create.", param_hint="--packed")
    share_one_heap()
    source = session.store if from_ is None else open_location(from_)
    location = session.location if to is None else to
    destination = open_location(location, create=create, packed=packed)
    move: Callable[..., cas.CopyReport] = cas.copy_closure
    if every_tag or history or any(is_pattern(source, name) for name in names or ()):
        move = partial(cas.mirror, history=history)
    report = with_progress(
        move,
        source,
        destination,
        names or (),
        dry_run=dry_run,
        force=force,
        without=without or (),
        restore_erased=restore_erased,
    )
    say_json(report) if session.as_json else _say_copied(report, destination)
    output.exit_on_errors(report.failed.values())


def _say_copied(report: "cas.CopyReport", destination: "cas.Store") -> None:
    copied, left = ("Would copy", "Would leave") if report.dry_run else ("Copied", "Left")
    size = format_bytes(report.bytes)
    if destination.packed and report.stored_bytes is not None:
        size += f", stored in {format_bytes(report.stored_bytes)}"
    say(
        f"{copied} {counted(len(report.copied), 'object')} ({size}) to {destination.location}; "
        f"{len(report.present):,} already there."
    )
    if report.notes:
        say(f"{copied} {counted(report.notes, 'note')}.")
    if report.omitted:
        say(f"{left} out {counted(len(report.omitted), 'blob')}.")
    if report.erased:
        say(f"{left} out {counted(len(report.erased), 'erased blob')}.")
    for rule in report.rules:
        say(f"The rule {rule} {'would hold' if report.dry_run else 'holds'} there too.")
    for name, target in report.tags.items():
        old = report.replaced.get(name)
        say(f"{name} -> {target}{f' (was {old})' if old else ''}")
