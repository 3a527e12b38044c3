"""The commands that change a stored folder without its data: edit and merge."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.options import argument, like, option, repeatable
from cas_manifest.cli.session import Session, open_location
from cas_manifest.errors import PathConflictError

if TYPE_CHECKING:
    from cas_manifest.operations.editing.merge import Side

_LOCK_CHANGED = "casm.lock has the result. Run `casm checkout`, and commit the lock."
_SEPARATOR = re.compile(r"(?<!\\)=")


def edit(
    session: Session,
    tag: str = argument("TAG|PATH", "The tag of a folder, or a path that casm.lock pins."),
    put: list[str] | None = repeatable(
        "--put", "PATH=SOURCE", "Set PATH to a local file or folder, or to a stored name."
    ),
    remove: list[str] | None = repeatable("--remove", "PATH", "Remove a file or a folder."),
    move: list[str] | None = repeatable("--move", "OLD=NEW", "Give it another path."),
    message: str | None = options.TAG_MESSAGE,
    restore_erased: bool = options.RESTORE_ERASED,
) -> None:
    """Change a stored folder without its data, and print the new id.

    The changes apply in the order given, and the tag moves once. If someone else moves it
    meanwhile, their changes are kept too, unless both touch the same path.

    \b
    Example:
      casm edit data/raw --put labels.csv=./labels.csv --remove cats/7.jpg -m "Relabel"
      casm edit data/raw --move val=test --put val=data/extra:val
    """
    from cas_manifest.operations.editing.sources import exists

    given = {"put": iter(put or ()), "remove": iter(remove or ()), "move": iter(move or ())}
    changes = [(verb, next(given[verb])) for verb in options.in_order(session.ctx) if verb in given]
    if not changes:
        raise typer.BadParameter("say what to change, with --put, --remove or --move.")
    store = session.store
    editing = partial(cas.edit, store, tag, message=message)
    if path := _pinned_path(session, tag):
        from cas_manifest.project.edit import edit_pinned

        if message is not None:
            advice = "a pinned path has no tag's history. Say why in the git commit."
            raise typer.BadParameter(advice, param_hint="--message")
        editing = partial(edit_pinned, session.project, path)
    with (
        _reporting(session),
        output.progress_bar() as bar,
        editing(restore_erased=restore_erased, progress=bar) as folder,
    ):
        for verb, text in changes:
            if verb == "put":
                folder.put(*_pair(text, "--put", lambda _, source: exists(store, source)))
            elif verb == "move":
                folder.move(*_pair(text, "--move", lambda old, _: old in folder))
            else:
                folder.remove(text)
    _say(session, report := cast("cas.EditReport", folder.report))
    if path and report.changed:
        output.warn(_LOCK_CHANGED)


def _pinned_path(session: Session, name: str) -> str | None:
    """Return `name` as `casm.lock` spells it, if it is a pinned path and no tag."""
    from cas_manifest.graph.git_names import pinned_path

    if (path := pinned_path(name)) and name in cas.Tags(session.store):
        output.warn(f"{name!r} is a tag, so casm.lock stays. For the pinned path, begin with ./")
        return None
    return path


def _pair(text: str, flag: str, fits: Callable[[str, str], bool]) -> tuple[str, str]:
    """Split `A=B`. Paths such as `year=2024` hold the sign too, so take the split that `fits`."""
    unescaped = partial(re.sub, r"\\=", "=")
    signs = (found.start() for found in _SEPARATOR.finditer(text))
    pairs = [(unescaped(text[:at]), unescaped(text[at + 1 :])) for at in signs]
    if not (pairs := list(filter(all, pairs))):
        raise typer.BadParameter(f"{text!r} is not two names with = between.", param_hint=flag)
    if len(pairs) > 1 and len(pairs := [pair for pair in pairs if fits(*pair)]) != 1:
        problem = "can be split in several ways" if pairs else "names nothing that exists"
        raise typer.BadParameter(
            f"{text!r} {problem}. Write \\= for each = that is part of a name.", param_hint=flag
        )
    return pairs[0]


def merge(
    session: Session,
    ours: str = argument("OURS", "A folder; or alone, a path that casm.lock has twice."),
    theirs: str | None = argument("THEIRS", "The folder whose changes to take.", None),
    base: str | None = option("--base", "NAME", "What both came from, if no history shows it."),
    tag: str | None = options.TAG,
    prefer: str | None = option("--prefer", "ours|theirs", "Settle conflicts for this side."),
    from_: str | None = like(options.FROM, "THEIRS is a name there."),
    message: str | None = options.TAG_MESSAGE,
) -> None:
    """Combine two versions of a folder, and print the new id.

    Files are merged whole. A path that both sides changed is listed, and nothing is changed.

    \b
    Example:
      casm merge data/raw relabelled --tag data/raw
      casm merge data/raw data/raw --from s3://bucket/data --tag data/raw
      git merge more; casm merge data --from origin && casm checkout
    """
    if prefer not in (None, "ours", "theirs"):
        raise typer.BadParameter(f"write ours or theirs, not {prefer!r}.", param_hint="--prefer")
    if theirs is None and (tag, message) != (None, None):
        raise typer.BadParameter("a tag and a message need two folders.", param_hint="THEIRS")
    if theirs is not None and tag is None:
        raise typer.BadParameter("say which tag gets the result.", param_hint="--tag")
    side, source = cast("Side | None", prefer), None if from_ is None else open_location(from_)
    shared: dict[str, Any] = {"base": base, "prefer": side, "source": source}
    with _reporting(session):
        if theirs is not None:
            merging = partial(cas.merge, tag=tag, message=message, **shared)
            _say(session, output.with_progress(merging, session.store, ours, theirs))
            return
        from cas_manifest.project.merge import settle

        path = session.project.pinned_form(ours)
        target, settled = output.with_progress(settle, session.project, path, **shared)
    _say_settled(settled)
    session.result({"id": target, "path": path, "settled": settled}, target or "removed")
    output.warn(_LOCK_CHANGED)


def _say(session: Session, report: "cas.EditReport") -> None:
    _say_settled(report.settled)
    if not report.changed:
        output.warn("No file changed.")
    session.result(report, report.id)


def _say_settled(paths: tuple[str, ...]) -> None:
    for path in paths:
        output.warn(f"settled   {path}")


@contextmanager
def _reporting(session: Session) -> Iterator[None]:
    """Print warnings, and list every path of a conflict, whose message names only a few."""
    try:
        with output.saying_warnings():
            yield
    except PathConflictError as error:
        if not session.said_json({"conflicts": error.paths}):
            for path in error.paths:
                output.warn(f"conflict  {path}")
        raise
