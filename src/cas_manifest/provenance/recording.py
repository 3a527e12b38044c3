"""Opening a run for a `with` block, and finding the run that is currently open."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from cas_manifest.errors import AccessDeniedError, InvalidInputError
from cas_manifest.files.getting import find_run
from cas_manifest.graph.names import Name
from cas_manifest.provenance.context import Context, Program
from cas_manifest.provenance.draft import RunDraft
from cas_manifest.provenance.manifests import FailedRun, Run
from cas_manifest.provenance.progress import RecordSoFar
from cas_manifest.provenance.recorder import Recorder
from cas_manifest.provenance.values import check_name
from cas_manifest.registry import Registry
from cas_manifest.store.base import STORE_EVENT
from cas_manifest.store.lease import Lease
from cas_manifest.store.opening import as_store
from cas_manifest.store.writable import check_taggable, check_writable
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@public
def record_run(
    fs: HashFS,
    step: str,
    params: object = None,
    *,
    external: bool = False,
    source: bool = True,
    distributed: bool | None = None,
) -> AbstractContextManager[Recorder]:
    """Record the block as one run of `step`. A block that raises is recorded as a FailedRun.

    `params` is a dict or another kind of config. `external` says that another program does the
    work, so this process's script and packages are not recorded. `source=False` stores no code.
    `sys.exit(0)` in the block counts as success.

    Under torchrun, the ranks share the run if all open it with equal parameters. `distributed=True`
    requires them to, and False gives each its own.
    """
    program = Program() if external else None
    return open_run(fs, step, params, program, source=source, distributed=distributed)


@contextmanager
def open_run(
    fs: HashFS,
    step: str,
    params: object,
    program: Program | None,
    *,
    source: bool,
    distributed: bool | None = False,
) -> Iterator[Recorder]:
    sys.audit(STORE_EVENT)
    store = as_store(fs)
    check_name("A step's name", step)
    check_writable(store)
    try:
        check_taggable(store)
    except AccessDeniedError as error:  # Only warn, because the run may never set a tag.
        warnings.warn(f"The run of {step!r} will not be able to set a tag. {error}", stacklevel=3)
    context = Context(store, program, keep_source=source)
    context.begin()
    with closing(Lease(store)) as lease:
        run = Recorder(fs, RunDraft(step), context, lease)
        run.set_params({} if params is None else params)
        run.segments.add_source(RecordSoFar(run.draft, context, remote=store.objects.remote))
        try:
            run.ranks.join(distributed, run.segments.close, run.store_failure)
            with _as_current(run), run.journal.listening():
                yield run
        except BaseException as error:
            run.end(None if _is_success(error) else error)
            raise
        run.end(None)


def _is_success(error: BaseException) -> bool:
    """Whether this is `sys.exit(0)`, or the exception that click and typer raise in its place."""
    if isinstance(error, SystemExit):
        return error.code is None or (isinstance(error.code, int) and not error.code)
    return type(error).__name__ == "Exit" and getattr(error, "exit_code", None) == 0


@public
def run_of(fs: HashFS, name: Name) -> Run:
    """The Run that made an Output or a checkpoint, with its parameters and metrics."""
    classes: list[type[Run]] = [Run, FailedRun]
    return Registry(fs, classes).load(find_run(as_store(fs), name)[0])


@dataclass(eq=False)
class _OpenRun:
    """A run, and the generator that opened it, if any.

    Generators share their caller's context, so a context variable alone would give one of two
    interleaved generators the other's run.
    """

    run: Recorder
    generator: FrameType | None
    ended: bool = False


_in_context: ContextVar[tuple[_OpenRun, ...]] = ContextVar("runs", default=())
_in_generators: list[_OpenRun] = []
"""The runs that generators opened. It is global, as a generator can resume in another context."""


@contextmanager
def _as_current(run: Recorder) -> Iterator[None]:
    entry = _OpenRun(run, next(_generators(), None))
    run.journal.is_paused = lambda: bool(entry.generator and not entry.generator.f_back)
    _in_context.set((*_open_here(), entry))
    if entry.generator:
        _in_generators.append(entry)
    try:
        yield
    finally:
        if entry.generator:
            _in_generators.remove(entry)
        entry.ended, entry.generator = True, None
        _in_context.set(_open_here())  # `reset` fails if the run ends in another asyncio task.


@public
def current_run() -> Recorder:
    """Return the innermost open run. A `@step` function uses this to log its metrics."""
    here = _open_here()
    for frame in _generators():
        for entry in reversed(_in_generators[:]):
            if entry.generator is frame:
                return entry.run
    # A generator that is running, perhaps on another thread, has a caller. A paused one has none.
    if running := [entry for entry in here if not entry.generator or entry.generator.f_back]:
        return running[-1].run
    # The remaining runs were opened by generators that are paused, such as pytest fixtures.
    if len({entry.generator for entry in here}) > 1:
        raise InvalidInputError(
            "Several generators each have a run open, and this code is inside none of them. "
            "Pass it the run that is meant."
        )
    if not here:
        raise InvalidInputError("No run is open here. Call this inside a step or record_run.")
    return here[-1].run


def _open_here() -> tuple[_OpenRun, ...]:
    return tuple(entry for entry in _in_context.get() if not entry.ended)


def _generators() -> Iterator[FrameType]:
    """The frames of running generators, innermost first, without those of context managers."""
    frame = sys._getframe(1)
    while caller := frame.f_back:
        if frame.f_code.co_flags & _GENERATOR and caller.f_globals.get("__name__") != "contextlib":
            yield frame
        frame = caller
