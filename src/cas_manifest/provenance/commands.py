"""Recording another program as a step."""

import json
import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from cas_manifest.errors import CasError, InvalidInputError, SourceError
from cas_manifest.files.fingerprints import is_on_s3
from cas_manifest.files.scratch import temporary_folder
from cas_manifest.format.shapes import EXTENSIONS, shape_of, value_of
from cas_manifest.graph.reader import read_node
from cas_manifest.provenance.context import Program
from cas_manifest.provenance.processes import supervise
from cas_manifest.provenance.recording import Recorder, open_run
from cas_manifest.ref import Ref
from cas_manifest.serializers import get_path, put_path
from cas_manifest.stores.base import Store
from cas_manifest.stores.tags.names import check_tag_name
from cas_manifest.stores.writable import check_taggable
from cas_manifest.support.local_errors import explain
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.progress import ProgressCallback
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log

_LIKE_A_COMMIT = re.compile(r"[0-9e]{7,}").fullmatch
_CANNOT_EXECUTE, _NOT_FOUND, _BY_SIGNAL = 126, 127, 128

Stage = Callable[[], AbstractContextManager[ProgressCallback | None]]


class CommandFailedError(CasError):
    """The program of a step failed. `exit_code` is what a shell would give."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(f"{message} Nothing was recorded.")
        self.exit_code = exit_code


@dataclass(frozen=True)
class Command:
    """A step as `casm run` describes it. `tags` maps a tag to an output, or to None for the run."""

    words: Sequence[str]
    step: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    used: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, str] = field(default_factory=dict)
    metrics: str | None = None
    tags: Mapping[str, str | None] = field(default_factory=dict)
    references: Mapping[str, str] = field(default_factory=dict)
    source: bool = True


def record_command(
    store: Store, command: Command, *, stdout: int | None = None, stage: Stage = nullcontext
) -> Recorder:
    """Write out the inputs, run the program, store what it made, and sync.

    `stage` gives a progress callback for each transfer, so that none is shown while it runs.
    """
    _check(store, command)
    command = replace(
        command,
        outputs={name: local_path(path) for name, path in command.outputs.items()},
        metrics=None if command.metrics is None else local_path(command.metrics, file=True),
        references={
            name: each if is_on_s3(each) else local_path(each)
            for name, each in command.references.items()
        },
    )
    params = {"command": list(command.words)}
    params |= {name: _parsed(text) for name, text in command.params.items()}
    products = [*command.outputs.values(), *filter(None, [command.metrics])]
    program = Program(command.words, [*products, *command.references.values()])
    step = command.step or os.path.basename(command.words[0])
    with (
        ExitStack() as recording,
        temporary_folder("casm-run-") as scratch,
        open_run(store, step, params, program, source=command.source) as run,
    ):
        for name, artifact in command.used.items():
            run.use(name, artifact)
        refs = {name: run.use(name, artifact) for name, artifact in command.inputs.items()}
        with stage() as progress:
            paths = {name: _fetch(store, ref, scratch, progress) for name, ref in refs.items()}
            for name, location in command.references.items():
                run.reference(name, location, progress=progress)
        before = list(map(_state, products))

        _execute(command, paths, stdout)

        for path, state in zip(products, before, strict=True):
            if not os.path.exists(path):
                raise SourceError(f"{step} succeeded, but made no {path}. Nothing was recorded.")
            _warn_of_leftovers(step, path, state)
        if command.metrics:
            run.log(_read_metrics(command.metrics))
        for name, path in command.outputs.items():
            _copy_linked_inputs(path, scratch)
            with stage() as progress, store.writing():
                run.save(name, put_path(store, path, progress))
        for tag, output in command.tags.items():
            run.tag(tag, output)
        # `recording` closes after `open_run` has written the Run, so the sync covers that too.
        recording.enter_context(store.writing(sync=True))
    return run


def _check(store: Store, command: Command) -> None:
    """Refuse now what would otherwise fail after the work."""
    for tag in command.tags:
        check_tag_name(tag, store.layout)
    if command.tags:
        check_taggable(store)
    if "command" in command.params:
        raise InvalidInputError("The parameter 'command' holds the command. Choose another name.")
    groups = (command.inputs, command.outputs, command.params, command.references)
    for name in (name for group in groups for name in group):
        if sum(name in group for group in groups) > 1 and f"{{{name}}}" in "\0".join(command.words):
            raise InvalidInputError(f"{{{name}}} could mean two things. Give each its own name.")
    for group in groups:
        if len(set(map(_variable, group))) < len(group):
            raise InvalidInputError(
                f"Two of the names {', '.join(group)} would share a variable. Rename one."
            )


def _parsed(text: str) -> Any:
    """A parameter as JSON, or else as text. A commit such as 1234e56 is no number."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, float) and (
        _LIKE_A_COMMIT(text) or (math.isinf(value) and "Infinity" not in text)
    )
    return text if is_text else value


def _as_given(text: str) -> str:
    """A parameter as the program gets it: without the quotes that only mark it as text."""
    value = _parsed(text)
    return value if isinstance(value, str) and value.isprintable() else text


def _copy_linked_inputs(output: str, scratch: str) -> None:
    """Replace each symlink to an input by a copy: the inputs' paths are about to go."""
    inside = (Path(top, name) for top, dirs, files in os.walk(output) for name in dirs + files)
    for link in [each for each in (Path(output), *inside) if each.is_symlink()]:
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


def _fetch(store: Store, ref: Ref, scratch: str, progress: ProgressCallback | None) -> str:
    """Write an input out under a fitting name, since programs go by the extension."""
    shape = shape_of(value_of(ref.hash_str, lambda each: read_node(store, each).manifest)[1])
    folder = Path(mkdtemp(dir=scratch))
    path = folder if shape.is_file else folder / f"input{EXTENSIONS.get(shape.type, '')}"
    return str(get_path(store, ref, path, progress=progress))


def _state(path: str) -> set[tuple[str, int, int]]:
    """What changes when a file is written, or one in a folder."""
    inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    state = set()
    for each in (path, *inside):
        with suppress(OSError):
            status = os.stat(each, follow_symlinks=each == path)
            state.add((each, status.st_ino, status.st_ctime_ns))
    return state


def _warn_of_leftovers(step: str, path: str, before: set[tuple[str, int, int]]) -> None:
    after = _state(path)
    if after == before:
        log.warning("%s was there before, and %s did not change it.", path, step)
    if untouched := sorted(each for each, _, _ in before & after if each != path):
        log.warning(
            "The output %s also holds files that %s did not write: %s.",
            *(path, step, some_of(untouched)),
        )


def _variable(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).upper()


def _execute(command: Command, inputs: Mapping[str, str], stdout: int | None) -> None:
    params = {name: _as_given(text) for name, text in command.params.items()}
    groups = {"IN": inputs, "OUT": command.outputs, "PARAM": params, "REF": command.references}
    values = {name: value for group in groups.values() for name, value in group.items()}
    environment = os.environ | {
        f"CASM_{prefix}_{_variable(name)}": value
        for prefix, group in groups.items()
        for name, value in group.items()
    }
    # Other braces belong to the program, as do a shell's ${variables}.
    words = [
        re.sub(r"(?<!\$)\{([^{}]+)\}", lambda found: values.get(found[1], found[0]), word)
        for word in command.words
    ]

    def start() -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(words, env=environment, stdout=stdout)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
            raise CommandFailedError(f"Cannot run {words[0]!r}: {error.strerror}.", code) from error

    code, stopped_by = supervise(start)
    if stopped_by:  # A program that was told to stop may exit with 0 and its work unfinished.
        raise CommandFailedError("The command was told to stop.", _BY_SIGNAL + stopped_by)
    if code < 0:
        raise CommandFailedError(f"{words[0]} was ended by signal {-code}.", _BY_SIGNAL - code)
    if code:
        raise CommandFailedError(f"{words[0]} failed with exit code {code}.", code)


def _read_metrics(path: str) -> dict[str, Any]:
    try:
        metrics = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SourceError(f"{path} holds no metrics: {error}. Nothing was recorded.") from error
    if not isinstance(metrics, dict):
        raise SourceError(
            f'{path} must hold an object, such as {{"auc": 0.9}}. Nothing was recorded.'
        )
    return metrics
