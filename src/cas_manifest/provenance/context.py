"""What a run records without being told: its code, its packages and how it was started."""

import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cas_manifest.files.intake.storing import store_snapshot
from cas_manifest.format.shapes import CELLS
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.draft import RunDraft
from cas_manifest.provenance.manifests import Code, Invocation
from cas_manifest.provenance.source.capture import add_program, add_python, executed_cells, root_of
from cas_manifest.provenance.source.git import find_code
from cas_manifest.provenance.source.modules import loaded, origin_of, running_script
from cas_manifest.provenance.source.packages import installed_package
from cas_manifest.provenance.source.selection import Source
from cas_manifest.ref import Ref
from cas_manifest.store.store import Store
from cas_manifest.support.local_paths import working_folder
from cas_manifest.support.parallel import Background
from cas_manifest.support.waiting import log, user_name


class Program(NamedTuple):
    """Another program that does a step's work, as with `casm run`.

    `words` is its command line. `not_source` lists the paths not to record as its source code.
    """

    words: Sequence[str] = ()
    not_source: Collection[str] = ()
    is_watched: bool = False


class Context:
    """Collects a run's source files, git state and command line.

    `begin` collects them, and `complete` adds the modules that were imported during the run.
    """

    def __init__(self, store: Store, program: Program | None, *, keep_source: bool) -> None:
        self._store = store
        self._program = program
        self.keeps_source = keep_source
        self.secrets = Secrets()
        self._reported: set[str] = set()

    def begin(self) -> None:
        script, here = None if self._program else running_script(), working_folder()
        self.source = source = Source(root_of(script))
        self._scripts = [source.name_of(script)] if script else []
        folders = [os.path.dirname(script), here] if script else [here]
        git: Background[Code | None] = Background(1)  # git is slow, so ask it in parallel.
        git.start(partial(find_code, folders, self._store.root))
        if self.keeps_source and self._program:
            words, paths, is_watched = self._program
            not_source = [*paths, self._store.root]
            self._scripts = add_program(source, words, not_source, is_watched=is_watched)
        elif self.keeps_source:
            add_python(source, modules := loaded())
            self._own = set(modules.own)
        (self._code,) = git.finish()
        self._invocation = Invocation(
            user=user_name(), project=source.root, folder=os.path.relpath(here, source.root)
        )
        if not script and not self._program and executed_cells():
            self._invocation.script = CELLS
        elif not self._program:
            spec = getattr(sys.modules.get("__main__"), "__spec__", None)
            self._invocation.script = self._scripts[0] if script else None
            self._invocation.module = spec and spec.name.removesuffix(".__main__")
            self._invocation.arguments = list(map(str, sys.argv[1:]))
            self.secrets.in_words(self._invocation.arguments)  # Learn secrets that params repeat.
        source.without_secrets(self.secrets)  # Find the files left out, to warn before the work.
        source.warn_of_gaps(self._scripts)

    def without_secrets(self, values: Mapping[str, Any], *, numbers: bool = True) -> dict[str, Any]:
        """Hide the secrets in these values, and warn once for each name that had one."""
        hidden: dict[str, Any] = self.secrets.in_value(dict(values), numbers=numbers)
        changed = [name for name in hidden if str(hidden[name]) != str(values.get(name))]
        if names := [name for name in changed if name not in self._reported]:
            self._reported.update(names)
            message = f"The record hides what looks like a secret in {', '.join(names)}."
            warnings.warn(message, stacklevel=1)
        return hidden

    def so_far(self, draft: RunDraft) -> RunDraft:
        """Return a copy of the open run's draft, with git state and command line but no secrets.

        Unlike `complete`, this is quick and stores nothing. Another thread may call it.
        """
        secrets = self.secrets
        secrets.learn_variables()
        remote = secrets.in_value(self._code and self._code.remote)
        arguments = secrets.in_words(self._invocation.arguments)
        return replace(
            draft,
            params=secrets.in_value(dict(draft.params)),
            metrics=secrets.in_value(dict(draft.metrics), numbers=False),
            inputs=dict(draft.inputs),
            packages=set(draft.packages),
            code=self._code and self._code.model_copy(update={"remote": remote}),
            source_gaps=self.source.stated_gaps() if self.keeps_source else None,
            invocation=self._invocation.model_copy(update={"arguments": arguments}),
        )

    def complete(self, draft: RunDraft) -> RunDraft:
        """Copy the draft, add its source, packages and command line, and hide its secrets.

        It stores the source, so call it inside the transaction that stores the Run.
        """
        self.secrets.learn_variables()  # The step may have loaded a .env file.
        logged = dict(draft.metrics)
        metrics = self.without_secrets(logged, numbers=False)
        if draft.cache:
            # A cache hit needs the true metrics and file names, and masked ones could be wrong.
            labels = [*draft.cache.known, *draft.cache.found, draft.cache.reason]
            if str(metrics) != str(logged) or list(map(self.secrets.in_name, labels)) != labels:
                log.warning("%s will run again next time: its result names a secret.", draft.step)
                draft.cache = None
        params = self.without_secrets(draft.params)
        origin = origin_of(globals())
        ours = (origin and origin.packages) or [installed_package("cas-manifest")]
        packages = {*filter(None, ours), *draft.packages}
        if self._program is None:
            modules = loaded()
            packages |= modules.packages
            if self.keeps_source and (modules.own.keys() != self._own or executed_cells()):
                add_python(self.source, modules)
        arguments, remote = self.without_secrets(
            {
                "the script's arguments": self._invocation.arguments,
                "the git remote": self._code and self._code.remote,
            }
        ).values()
        files = self.source.without_secrets(self.secrets)
        self.source.warn_of_gaps(self._scripts)
        source, gaps = draft.source, draft.source_gaps
        # A skipped command already has the earlier run's source.
        if gaps is None and self.keeps_source:
            source = Ref(store_snapshot(self._store, files)) if files else None
            gaps = self.source.stated_gaps()
        return replace(
            draft,
            params=params,
            metrics=metrics,
            inputs=dict(draft.inputs),  # Another thread may add one while a checkpoint is stored.
            packages=packages,
            code=self._code and self._code.model_copy(update={"remote": remote}),
            source=source,
            source_gaps=gaps,
            invocation=self._invocation.model_copy(update={"arguments": arguments}),
        )
