"""Recording a watched command's reads and writes in the current run, and printing a summary."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from cas_manifest.files.file_names import stored_name
from cas_manifest.files.intake.storing import store_paths
from cas_manifest.provenance.manifests import Observed
from cas_manifest.provenance.programs.command import Command
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.source.selection import holds_variables
from cas_manifest.provenance.store_reads import was_read
from cas_manifest.provenance.watched.activity import Activity
from cas_manifest.provenance.watched.inputs import Reading
from cas_manifest.provenance.watched.tracing import Tracing, start_of
from cas_manifest.provenance.watched.zones import Zone
from cas_manifest.queries.dependencies import NOT_THERE
from cas_manifest.queries.traces import PROJECT_FOLDER, Trace
from cas_manifest.ref import Ref
from cas_manifest.support.local_paths import is_below
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import counted, some_of
from cas_manifest.support.waiting import log

_ELSEWHERE = ("network", "server")
# The C library asks these local services for the names of users, or sends them its log.
_IS_ROUTINE = re.compile(r"/run/(nscd|systemd/(userdb|journal))/|/var/lib/sss/|/dev/log\b").search
_MOST_TO_NAME = 20


class Account(NamedTuple):
    """What the step cache needs to know about a watched command that has finished."""

    texts: Collection[str]
    """The content of each script and config file that the command read."""
    obstacle: str | None
    """Why the result must not be cached, or None if it may be."""


def add_reads(
    run: Recorder,
    activity: Activity,
    command: Command,
    inputs: Mapping[str, str],
    secret: list[str],
) -> Reading:
    """`inputs` has the local path of each `--in`, and `secret` the files known to hold a secret."""
    reading = Reading(run, activity, [*inputs.values(), *command.references.values()], secret)
    reading.add_to_run(keep_source=command.source)
    return reading


def add_activity(
    run: Recorder,
    activity: Activity,
    command: Command,
    inputs: Mapping[str, str],
    secret: list[str],
    progress: ProgressCallback | None,
) -> Account:
    store, secrets = run.store, run.context.secrets
    reading = add_reads(run, activity, command, inputs, secret)
    tracing = Tracing(activity, reading.texts, reading.private)
    spelled = _spelled_paths(activity, reading, command)
    trace = tracing.trace(command.arguments)
    if spelled:
        trace.pins[PROJECT_FOLDER] = activity.places.root
    run.draft.packages.update(tracing.packages)
    unseen = [
        found.text
        for found in activity.seen.unseen
        if not (_IS_ROUTINE(found.text) or (command.ignore_network and found.kind in _ELSEWHERE))
    ]
    unseen += _drop_secret_names(trace, run)
    connections = [
        found.text
        for found in activity.seen.unseen
        if found.kind in _ELSEWHERE and not _IS_ROUTINE(found.text)
    ]
    data = trace.encoded()
    with store.transaction():
        blob = run.keep_bytes(data, ".json")
        if activity.files:
            folder = store_paths(store, activity.places.root, activity.files, progress)
            run.save(command.files, Ref(folder))

    def named(paths: Iterable[str]) -> list[str]:
        # Paths outside the project come first, since a redo needs them and the list may be cut.
        names = map(activity.shown, paths)
        ordered = sorted(names, key=lambda name: (not name.startswith(("/", "~")), name))
        return _first(ordered, lambda name: secrets.in_name(stored_name(name)))

    is_whole = not (unseen or connections)  # A server may have read an input for the command.
    run.draft.observed = observed = Observed(
        trace=blob,
        inputs=reading.inputs,
        output=command.files if activity.files else None,
        unread=_unread(run, activity, inputs) if is_whole else [],
        written=named(activity.files),
        fixed_paths=named(path for path in activity.changed if path.startswith(spelled)),
        removed=named(activity.removed),
        unstored=named(path for path in activity.unstored if not os.path.isdir(path)),
        connections=_first(connections),
        ignore_network=command.ignore_network,
        unseen=_first(unseen),
    )
    _tell(run.step, activity, observed, reading, tracing)
    if run.draft.recipe and run.draft.recipe.cache and tracing.looked_for:
        log.warning(
            "%s looked for %s before writing there. If that is in place next time, it runs once "
            "more, since it may read it. An --out is taken to be only written.",
            *(run.step, some_of(named(tracing.looked_for))),
        )
    return Account(reading.texts.values(), _obstacle(activity, observed))


def _first(texts: list[str], show: Callable[[str], str] = str) -> list[str]:
    more = len(texts) - _MOST_TO_NAME
    return [*map(show, texts[:_MOST_TO_NAME]), *[f"and {more:,} more"] * (more > 0)]


def _drop_secret_names(trace: Trace, run: Recorder) -> list[str]:
    """Remove from `trace` each absent path whose name contains a secret.

    Return a list with one message for the user if any was removed, or else an empty list.
    """
    secrets, dropped = run.context.secrets, False
    for folder, states in list(trace.paths.items()):
        if "/site-packages/" in folder:  # Libraries' names look like tokens, and are slow to scan.
            continue
        for name in [name for name, state in states.items() if state == NOT_THERE]:
            if secrets.in_name(path := f"{folder}/{name}") != path:
                del states[name]
                dropped = True
        if not states:
            del trace.paths[folder]
    return ["It looked for a path that holds a secret."] * dropped


def _spelled_paths(activity: Activity, reading: Reading, command: Command) -> tuple[str, ...]:
    """Return the project paths that are hard-coded in the command's files, links or variables.

    Such absolute paths would still point here if the command ran in another checkout. The command
    line does not count, since a redo rewrites the project's path there.
    """
    root, home = activity.places.root, activity.places.home
    short = root.removeprefix(home) if root.startswith(f"{home}/") else None
    starts = [root, *(f"{start}{short}" for start in ("~", "$HOME", "${HOME}") if short)]
    any_start = "|".join(re.escape(_unquoted(start)) for start in starts)
    # A path may follow an option of one letter, as in -I/project/include, but not another name.
    pattern = rf"(?<![\w.]{{2}})(?:{any_start})(?![\w.-])((?:/[\w./-]*)?)"
    texts = [
        *(word.replace(root, "") for word in command.arguments),
        *reading.texts.values(),
        *map(start_of, filter(holds_variables, activity.read)),
        *(os.environ.get(name, "") for name in set(command.variables) - {"PATH", "PYTHONPATH"}),
        *(
            look.target or ""
            for path, look in activity.seen.looked.items()
            if activity.is_own(path)
        ),
    ]
    ends = set(re.findall(pattern, _unquoted("\n".join(texts)))) if root else ()
    return tuple(os.path.normpath(root + end) for end in ends)


def _unquoted(text: str) -> str:
    return re.sub(r"""["'\\]""", "", text)


def _unread(run: Recorder, activity: Activity, inputs: Mapping[str, str]) -> list[str]:
    used = [*activity.seen.read, *activity.seen.listed]
    used += (os.path.realpath(path) for path in activity.seen.written if os.path.islink(path))
    places = {name: [os.path.realpath(path)] for name, path in inputs.items()}
    unused = (name for name in inputs if not any(is_below(path, places[name]) for path in used))
    return [name for name in unused if not was_read(run.store, run.journal, run.draft.inputs[name])]


def _obstacle(activity: Activity, observed: Observed) -> str | None:
    def named(paths: Iterable[str]) -> str:
        return some_of(sorted(map(activity.shown, paths)))

    if observed.unseen:
        text = observed.unseen[0].removesuffix(".")
        advice = ". --ignore-network lets it be skipped all the same"
        return text[0].lower() + text[1:] + advice * (observed.unseen[0] in observed.connections)
    if activity.disturbed:
        return f"{named(activity.disturbed)} changed while it ran"
    appended = activity.seen.appended & activity.changed
    if grown := [path for path in appended if path in activity.read or path in activity.files]:
        return f"it appended to {named(grown)}"
    if activity.removed:
        return f"it removed {named(activity.removed)}, which a hit never does"
    return None


def _tell(
    step: str, activity: Activity, observed: Observed, reading: Reading, tracing: Tracing
) -> None:
    programs = [path for path in activity.seen.executed if activity.zones.of(path) is not Zone.NONE]
    counts = {
        "source file": reading.texts,
        "package": tracing.packages,
        "program": [path for path in programs if not os.path.basename(path).startswith("ld-")],
    }
    used = ", ".join(counted(len(found), noun) for noun, found in counts.items() if found)
    log.warning("Watched %s: %s.", step, used or "nothing was seen")
    lines = {
        "read": list(observed.inputs),
        "wrote": list(map(activity.shown, activity.files)),
        "wrote, and no output holds": observed.unstored,
        "not stored, as it may hold a secret": list(map(activity.shown, activity.with_secrets)),
        "removed": observed.removed,
    }
    for verb, names in lines.items():
        if names:
            log.warning("  %s: %s", verb, some_of(names))
    for text in list(dict.fromkeys([*observed.connections, *observed.unseen]))[:3]:
        log.warning("  not seen: %s", text)
    for name in observed.unread:
        log.warning("%s never read the input %s, which is marked as unread.", step, name)
