"""Running a command: writing its inputs to paths, starting it, and checking its outputs."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from cas_manifest.errors import SourceError
from cas_manifest.files.blobs import Blobs
from cas_manifest.files.getting import content_at
from cas_manifest.files.scratch import temporary_folder
from cas_manifest.format.shapes import EXTENSIONS, FILE, Entry, Shape, shape_of
from cas_manifest.graph.names import Name, Resolved, resolve
from cas_manifest.provenance.caching.commands import named_descriptors, unseen_input
from cas_manifest.provenance.failures import CommandFailedError
from cas_manifest.provenance.observing.observation import Observation, Unseen
from cas_manifest.provenance.observing.watching import watch
from cas_manifest.provenance.programs.attempts import Attempt
from cas_manifest.provenance.programs.command import Command, variable_name
from cas_manifest.provenance.programs.metrics_files import MetricsFile, read_metrics
from cas_manifest.provenance.programs.supervising import (
    FOR_THE_PROGRAM,
    STOPPING,
    noting_signals,
    supervise,
)
from cas_manifest.provenance.saving import part_of
from cas_manifest.queries.stored_names import read_value
from cas_manifest.ref import Ref
from cas_manifest.serializers import get_path
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain
from cas_manifest.support.local_paths import paths_under
from cas_manifest.support.own_connections import WATCHED
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import AUTHOR, log, whoami

Stage = Callable[[], AbstractContextManager[ProgressCallback | None]]
_CANNOT_EXECUTE, _NOT_FOUND, _BY_SIGNAL = 126, 127, 128


class Execution(NamedTuple):
    metrics: MetricsFile
    has_leftovers: bool
    """Whether an output holds something that the command did not write."""
    inputs: dict[str, str]
    """The path of each input that the command was to read."""
    seen: Observation | None


def make_outputs(
    store: Store,
    command: Command,
    scratch: str,
    stdout: int | None,
    stage: Stage = nullcontext,
    variables: Mapping[str, str] | None = None,
    *,
    is_watched: bool = False,
    attempt: Attempt | None = None,
) -> Execution:
    """Write the inputs into `scratch`, run the command, and check that it made its outputs.

    `stage` opens a progress display. It is open only while inputs are fetched.
    """
    renamed = renamed_inputs(store, command)
    for name, new_name in renamed.items():
        log.warning("The input %s is given as %s: its own name could be syntax.", name, new_name)
    _warn_of_bare_paths(command)
    with stage() as progress:
        paths = {
            name: _fetch(store, artifact, renamed.get(name, ""), scratch, progress)
            for name, artifact in command.inputs.items()
        }
    before = [(path, _state(path)) for path in command.products]
    paths |= command.local_inputs
    with attempt.streams(stdout, paths) if attempt else nullcontext({"stdout": stdout}) as streams:
        seen = _execute(command, paths, streams, variables or {}, is_watched, attempt)
    has_leftovers = False
    for path, state in before:
        if not os.path.exists(path):
            raise SourceError(f"{command.name} succeeded, but made no {path}.")
        has_leftovers |= _warn_of_leftovers(command.name, path, state)
    for path in (*command.outputs.values(), *filter(os.path.islink, seen.written if seen else ())):
        # An input that an output links to counts as read.
        for target in _copy_linked_inputs(path, scratch):
            paths = {name: at for name, at in paths.items() if not _holds(at, target)}
    metrics = read_metrics(command.metrics) if command.metrics else MetricsFile({}, [])
    return Execution(metrics, has_leftovers, paths, seen)


def _holds(path: str, inner: Path) -> bool:
    return inner.resolve().is_relative_to(os.path.realpath(path))


def _copy_linked_inputs(output: str, scratch: str) -> list[Path]:
    """Replace symlinks to temporary input files with copies. Return the links' targets."""
    targets = []
    for link in filter(Path.is_symlink, map(Path, [output, *paths_under(output, folders=True)])):
        # Follow one link only: a link to another link in the output needs no copy.
        target = Path(os.path.normpath(link.parent.resolve() / link.readlink()))
        in_scratch = any(map(target.is_relative_to, (scratch, os.path.realpath(scratch))))
        if in_scratch and os.path.exists(target):
            try:
                link.unlink()
                if target.is_dir():
                    shutil.copytree(target, link, symlinks=True)
                else:
                    shutil.copy(target, link)
            except OSError as error:
                raise explain(error, "copy an input to", str(link)) from None
            targets.append(target)
    return targets


def renamed_inputs(store: Store, command: Command) -> dict[str, str]:
    """Return {input name: safe file name} for inputs whose file name a shell could misread."""
    renamed = {}
    for name in sorted(command.pasted & command.inputs.keys()):
        content = content_at(Blobs(store, cached=False), _resolved(store, command.inputs[name]))
        if isinstance(content, Entry) and harmless(content.name) != content.name:
            renamed[name] = harmless(content.name)
    return renamed


def _resolved(store: Store, name: Name) -> Resolved:
    return resolve(store, part_of(name) if isinstance(name, Ref) else name)


def _fetch(
    store: Store, name: Name, new_name: str, scratch: str, progress: ProgressCallback | None
) -> str:
    """Write the artifact `name` into a new folder in `scratch`, and return its path.

    A file gets an extension that fits its format, as many programs rely on that.
    """
    found = _resolved(store, name)
    shape = Shape(FILE) if found.file else shape_of(read_value(store, found.id)[1])
    file_name = new_name if shape.is_file else f"input{EXTENSIONS.get(shape.type, '')}"
    path = Path(tempfile.mkdtemp(dir=scratch), file_name)
    return str(get_path(store, found, path, progress=progress))


def _warn_of_bare_paths(command: Command) -> None:
    """Warn if an unquoted placeholder holds an --out or --ref path that a shell may misread."""
    text = "\0".join(command.words)
    for prefix, paths in {"OUT": command.outputs, "REF": command.references}.items():
        for name in sorted(command.pasted & paths.keys()):
            is_bare = re.search(rf"""(?<!["'$]){re.escape(f"{{{name}}}")}""", text)
            if is_bare and harmless(paths[name]) != paths[name]:
                log.warning(
                    'The path %r is pasted as it is. In a shell, write "$CASM_%s_%s" for {%s}.',
                    *(paths[name], prefix, variable_name(name), name),
                )


def _state(path: str) -> set[tuple[str, int, int]]:
    """The inode and change time of a path and of each file below it, to detect later writes."""
    state = set()
    for file in (path, *paths_under(path)):
        with suppress(OSError):
            status = os.stat(file, follow_symlinks=file == path)
            state.add((file, status.st_ino, status.st_ctime_ns))
    return state


def _warn_of_leftovers(step: str, path: str, before: set[tuple[str, int, int]]) -> bool:
    after = _state(path)
    if after == before:
        log.warning("%s was there before, and %s did not change it.", path, step)
    if untouched := sorted(file for file, _, _ in before & after if file != path):
        log.warning(
            "The output %s also holds files that %s did not write: %s.",
            *(path, step, some_of(untouched)),
        )
    return after == before or bool(untouched)


def _execute(
    command: Command,
    inputs: Mapping[str, str],
    streams: Mapping[str, Any],
    variables: Mapping[str, str],
    is_watched: bool,
    attempt: Attempt | None,
) -> Observation | None:
    groups = {
        "IN": inputs,
        "OUT": command.outputs,
        "PARAM": command.given,
        "REF": command.references,
    }
    environment = {**os.environ, **variables} | {
        f"CASM_{prefix}_{variable_name(name)}": value
        for prefix, group in groups.items()
        for name, value in group.items()
    }
    words = command.filled_in(inputs)
    watched, unseen = None, []
    if reason := unseen_input(words):
        unseen.append(Unseen("stream", f"I{reason[1:]}."))
    options: dict[str, Any] = {**streams, "pass_fds": named_descriptors(words)}
    with (
        noting_signals(STOPPING) as received,
        noting_signals(FOR_THE_PROGRAM if is_watched else ()) as requests,
        ExitStack() as watching,
    ):
        try:
            if is_watched:
                # If it asked git for its author, git's settings would count among its inputs.
                environment |= {WATCHED: "1", AUTHOR: whoami()}
                watched = watching.enter_context(watch(words, env=environment, **options))
                process = watched.process
            else:
                process = subprocess.Popen(words, env=environment, **options)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
            raise CommandFailedError(f"Cannot run {words[0]!r}: {error.strerror}.", code) from error
        code = supervise(process, received, requests)
    if attempt and watched:
        attempt.seen = watched.observation
    if received:  # A program that was told to stop may exit with 0 and its work unfinished.
        code = _BY_SIGNAL + received[0]
        raise CommandFailedError("The command was told to stop.", code, was_stopped=True)
    if code < 0:
        raise CommandFailedError(f"{words[0]} was ended by signal {-code}.", _BY_SIGNAL - code)
    if code:
        raise CommandFailedError(f"{words[0]} failed with exit code {code}.", code)
    for number in set(requests):
        text = f"It was sent {signal.Signals(number).name}, and may have stopped early."
        unseen.append(Unseen("signal", text))
    if watched:
        watched.observation.unseen += unseen
    return watched.observation if watched else None


def harmless(text: str) -> str:
    """Replace each character that a shell could misread with `_`. Letters of any alphabet stay."""
    printable = "".join(char if char.isprintable() else "_" for char in text)
    return re.sub(r"[^\w@%+=:,./\x80-\U0010ffff-]", "_", printable)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[str]:
    """Yield a temporary folder whose path is safe to paste into a shell command.

    If TMPDIR has unsafe characters, the path is that of a symlink in /tmp.
    """
    with temporary_folder(prefix) as folder:
        if harmless(folder) == folder:
            yield folder
            return
        with tempfile.TemporaryDirectory(prefix=prefix, dir="/tmp") as links:
            os.symlink(folder, link := os.path.join(links, "scratch"))
            yield link
