"""Recording what a command printed and, if it fails, its metrics so far and what it read."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from cas_manifest.errors import ErasedError
from cas_manifest.format.runs import CONSOLE_EXTENSION
from cas_manifest.provenance.console.capture import Console, Streams
from cas_manifest.provenance.observing.observation import Observation
from cas_manifest.provenance.programs.command import Command
from cas_manifest.provenance.programs.metrics_files import read_metrics
from cas_manifest.provenance.programs.observed import add_reads
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.watched.activity import Activity
from cas_manifest.support.waiting import log


class Attempt:
    """Adds what a command prints to its run's record, even if the command fails.

    If the command is watched, `make_outputs` sets `seen` to the files that it used.
    """

    def __init__(self, run: Recorder, command: Command) -> None:
        self._run = run
        self._command = command
        self._console = Console(run.context.secrets)
        self._inputs: dict[str, str] = {}
        self.seen: Observation | None = None

    def streams(
        self, stdout: int | None, inputs: dict[str, str]
    ) -> AbstractContextManager[Streams]:
        """Return a context manager that yields the `stdout` and `stderr` to give the command.

        `inputs` maps each input's name to its local path, and is saved for `keeping`.
        """
        self._inputs = inputs
        if not self._command.console:
            return nullcontext({"stdout": stdout})
        self._run.segments.add_source(self._console.segments)
        return self._console.capturing(stdout)

    @contextmanager
    def keeping(
        self, activity_of: Callable[[Observation], Activity], secret_files: list[str]
    ) -> Iterator[None]:
        """Add to the run what the command printed during the block.

        If the block raises, also add the command's metrics so far and the files that it read.
        """
        before = _stamp(self._command.metrics)
        try:
            yield
        except BaseException:
            with self._never_raising("output"):
                self._keep_console()
            with self._never_raising("metrics"):
                if (path := self._command.metrics) and _stamp(path) not in (None, before):
                    read_metrics(path, is_cut_short=True).add_to(self._run)
            with self._never_raising("reads"):
                if self.seen:
                    activity = activity_of(self.seen)
                    add_reads(self._run, activity, self._command, self._inputs, secret_files)
            raise
        with suppress(ErasedError):  # These exact bytes were erased, and must not be stored again.
            self._keep_console()

    def _keep_console(self) -> None:
        if text := self._console.text():
            self._run.draft.console = self._run.keep_bytes(text, CONSOLE_EXTENSION)

    @contextmanager
    def _never_raising(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user must get the command's own failure.
            log.warning("The record lacks the %s of %s. %s", part, self._command.name, error)


def _stamp(path: str | None) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = os.stat(path or "")
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
