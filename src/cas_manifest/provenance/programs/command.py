"""The command line and options of a step that `casm run` runs."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cas_manifest.errors import InvalidInputError, UnknownNameError
from cas_manifest.files.intake.fingerprints import is_in_bucket
from cas_manifest.format.shapes import HIDDEN
from cas_manifest.graph.names import Name, check_settable, split
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.manifests import Recipe, Run
from cas_manifest.provenance.observing.watching import why_not_watchable
from cas_manifest.provenance.source.scripts import named_in
from cas_manifest.ref import ref_of_tag
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import local_path

FILES = "files"
NO_WATCH = "--no-watch was given"
_LIKE_A_COMMIT = re.compile(r"[0-9e]{7,}").fullmatch
# Other braces belong to the program, as do a shell's ${variables}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")
_IS_AN_ARGUMENT = re.compile(r"([\w.-]+=)?\{[^{}]+\}").fullmatch
_AWAITS_A_SCRIPT = re.compile(r"(^|[ /])(ba|da|fi|[akz])?sh( [-+\w]+)* -[a-z]*c$").search


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    step: str | None = None
    inputs: Mapping[str, Name] = field(default_factory=dict)
    used: Mapping[str, Name] = field(default_factory=dict)
    references: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, str] = field(default_factory=dict)
    metrics: str | None = None
    tags: Mapping[str, str | None] = field(default_factory=dict)
    """The output that each tag will point at, or None for the Run itself."""
    expected: Mapping[str, str] = field(default_factory=dict)
    """For some tags, the id that the tag must still have, or else the run does not move it."""
    source: bool = True
    cache: bool = False
    variables: Sequence[str] = ()
    redoes: str | None = None
    watch: bool | None = None
    """True for --watch, False for --no-watch. With None, only a cached command is watched."""
    ignore_network: bool = False
    local_inputs: Mapping[str, str] = field(default_factory=dict)
    """The path of each `--in NAME=./path`, which the command reads in place."""
    param_files: Sequence[str] = ()
    console: bool = True
    """Whether to record what the command prints."""

    @property
    def wants_watching(self) -> bool:
        return self.cache if self.watch is None else self.watch

    @property
    def files(self) -> str:
        """The name of the output for files that a watched command writes outside any `--out`."""
        return f"other {FILES}" if FILES in self.outputs else FILES

    @property
    def name(self) -> str:
        return self.step or os.path.basename(self.words[0])

    @property
    def products(self) -> list[str]:
        return [*self.outputs.values(), *filter(None, [self.metrics])]

    @property
    def not_source(self) -> list[str]:
        return [*self.products, *self.references.values(), *self.local_inputs.values()]

    @property
    def given(self) -> dict[str, str]:
        """The parameters as the program receives them, with the quotes of JSON strings removed."""
        values = {name: (text, _parsed(text)) for name, text in self.params.items()}
        return {
            name: value if isinstance(value, str) and value.isprintable() else text
            for name, (text, value) in values.items()
        }

    @property
    def arguments(self) -> list[str]:
        """Its words and its parameters' values, any of which may name a script or a variable."""
        return [*self.words, *self.given.values()]

    @property
    def recorded_params(self) -> dict[str, Any]:
        parsed = {name: _parsed(text) for name, text in self.params.items()}
        return {"command": list(self.words), **parsed}

    @property
    def pasted(self) -> set[str]:
        """The names of the `{x}` placeholders that a shell may parse, as in `sh -c 'cat {x}'`."""
        return {
            name
            for index, word in enumerate(self.words)
            if not _IS_AN_ARGUMENT(word) or _AWAITS_A_SCRIPT(" ".join(self.words[:index]))
            for name in _PLACEHOLDER.findall(word)
        }

    def filled_in(self, inputs: Mapping[str, str]) -> list[str]:
        """Return the command line with each `{name}` replaced by its path or value."""
        values = {**inputs, **self.local_inputs, **self.outputs, **self.given, **self.references}
        return [
            _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word)
            for word in self.words
        ]

    def recipe(self, secrets: Secrets) -> Recipe:
        return Recipe(
            inputs=list(self.inputs),
            references=dict(self.references),
            outputs=dict(self.outputs),
            params={name: _without(secrets, name, text) for name, text in self.params.items()},
            metrics=self.metrics,
            folders=[name for name, path in self.outputs.items() if os.path.isdir(path)],
            cache=self.cache,
            env=list(self.variables),
        )

    def writing_to(self, place: Callable[[str], str]) -> Self:
        outputs = {name: place(path) for name, path in self.outputs.items()}
        return replace(self, outputs=outputs, metrics=self.metrics and place(self.metrics))

    def moved(self, old: str, new: str) -> Self:
        """A copy in which absolute paths below the folder `old` point below `new` instead."""

        def move(text: str) -> str:
            return re.sub(rf"(?<![\w./-]){re.escape(old)}(?![\w.-])", lambda _: new, text)

        if old in (new, "/"):
            return self
        return replace(
            self.writing_to(move),
            words=list(map(move, self.words)),
            params={name: move(text) for name, text in self.params.items()},
            references={name: move(text) for name, text in self.references.items()},
            local_inputs={name: move(text) for name, text in self.local_inputs.items()},
            param_files=list(map(move, self.param_files)),
        )


def command_of(run: Run) -> Command:
    """Rebuild the command that a Run recorded, or raise an error that says why it cannot be."""
    if (recipe := run.recipe or run.later_recipe) is None:
        in_python = run.invocation and "command" not in run.params
        raise InvalidInputError(
            "it was recorded in Python" if in_python else "how it ran is unknown"
        )
    words = run.params.get("command")
    if not (isinstance(words, list) and words and all(isinstance(word, str) for word in words)):
        raise InvalidInputError("its command is malformed")
    if any(HIDDEN in text for text in (*words, *recipe.params.values())):
        raise InvalidInputError("a secret in its command was not recorded")
    observed, local_inputs = run.observed, run.local_inputs or {}
    if observed and (observed.inputs or observed.output) and (obstacle := why_not_watchable()):
        raise InvalidInputError(f"it must be watched, and {obstacle}")
    not_given = {*recipe.references, *local_inputs, *(observed.inputs if observed else ())}
    not_given |= run.store_reads.inputs if run.store_reads else set()
    given = {name: ref for name, ref in run.inputs.items() if name not in not_given}
    for name, path in (run.input_parts or {}).items():
        if name in given:
            given[name] = ref_of_tag(None, given[name].hash_str, path)
    return Command(
        words=words,
        step=run.step,
        inputs={name: ref for name, ref in given.items() if name in recipe.inputs},
        used={name: ref for name, ref in given.items() if name not in recipe.inputs},
        references=recipe.references,
        outputs=recipe.outputs,
        params=recipe.params,
        metrics=recipe.metrics,
        source=run.source_gaps is not None,
        cache=recipe.cache,
        variables=recipe.env,
        watch=run.not_observed != NO_WATCH if observed or run.not_observed else None,
        ignore_network=bool(observed and observed.ignore_network),
        local_inputs=local_inputs,
        param_files=[path for path, _ in run.param_files or ()],
        console=run.console is not None,
    )


def checked(store: Store, command: Command) -> Command:
    """Normalize a command's paths, and refuse now what would otherwise fail after the work."""
    for tag in command.tags:
        check_settable(store, tag)
    if "command" in command.params:
        raise InvalidInputError("The parameter 'command' holds the command. Choose another name.")
    groups = (command.inputs, command.outputs, command.params, command.references)
    for name in (name for group in groups for name in group):
        if sum(name in group for group in groups) > 1 and f"{{{name}}}" in "\0".join(command.words):
            raise InvalidInputError(f"{{{name}}} could mean two things. Give each its own name.")
    for group in groups:
        if len(set(map(variable_name, group))) < len(group):
            raise InvalidInputError(
                f"Two of the names {', '.join(group)} would share a variable. Rename one."
            )
    paths = {name: str(text) for name, text in command.inputs.items() if _is_a_path(store, text)}
    paths |= command.local_inputs
    return replace(
        command,
        step=command.step or (_script_name(command.words) if command.watch else None),
        inputs={name: text for name, text in command.inputs.items() if name not in paths},
        local_inputs={name: local_path(path) for name, path in paths.items()},
        outputs={name: local_path(path) for name, path in command.outputs.items()},
        param_files=list(
            dict.fromkeys(local_path(path, file=True) for path in command.param_files)
        ),
        metrics=None if command.metrics is None else local_path(command.metrics, file=True),
        references={
            name: location if is_in_bucket(location) else local_path(location)
            for name, location in command.references.items()
        },
    )


def _is_a_path(store: Store, name: Name) -> bool:
    """Whether an --in value is a local path such as `./x`, and no tag has that name."""
    if not (isinstance(name, str) and name.startswith(("./", "../", "/", "~/"))):
        return False
    try:
        split(store, name)
    except UnknownNameError:
        return True
    return False


def _script_name(words: Sequence[str]) -> str | None:
    """Return the module or first script in a command, as a better step name than `python`."""
    if os.path.basename(words[0]).startswith("python") and words[1:2] == ["-m"] and words[2:]:
        return words[2]
    return next(map(os.path.basename, named_in(words)), None)


def variable_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).upper()


def _parsed(text: str) -> Any:
    """Parse a parameter as JSON, or else keep the text. A git hash such as 1234e56 stays text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, float) and (
        _LIKE_A_COMMIT(text) or (math.isinf(value) and "Infinity" not in text)
    )
    return text if is_text else value


def _without(secrets: Secrets, name: str, text: str) -> str:
    value = _parsed(text)
    return text if str(secrets.in_value(value, name)) == str(value) else HIDDEN
