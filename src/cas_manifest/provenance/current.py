"""Which open run some code is inside.

A context variable alone cannot tell: generators share their caller's context, so one that is
advanced in turn with another would get the other's run.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from cas_manifest.errors import InvalidInputError

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class _Open:
    run: Any
    generator: FrameType | None
    ended: bool = False


_in_context: ContextVar[tuple[_Open, ...]] = ContextVar("runs", default=())
_in_generators: list[_Open] = []
"""A generator may be advanced in another context than the one that started it."""


@contextmanager
def being_current(run: Any) -> Iterator[None]:
    entry = _Open(run, next(_generators(), None))
    _in_context.set((*_open_here(), entry))
    if entry.generator:
        _in_generators.append(entry)
    try:
        yield
    finally:
        if entry.generator:
            _in_generators.remove(entry)
        entry.ended, entry.generator = True, None
        _in_context.set(_open_here())  # `reset` would fail if a notebook ended it in another task.


def innermost() -> Any:
    here = _open_here()
    for frame in _generators():
        for entry in reversed(_in_generators[:]):
            if entry.generator is frame:
                return entry.run
    # A generator that runs on another thread has a caller, and one that waits has none.
    if running := [entry for entry in here if not entry.generator or entry.generator.f_back]:
        return running[-1].run
    # What is left was opened by a generator that now waits, as a test's fixture does.
    if len({entry.generator for entry in here}) > 1:
        raise InvalidInputError(
            "Several generators each have a run open, and this code is inside none of them. "
            "Pass it the run that is meant."
        )
    if not here:
        raise InvalidInputError("No run is open here. Call this inside a step or record_run.")
    return here[-1].run


def _open_here() -> tuple[_Open, ...]:
    return tuple(entry for entry in _in_context.get() if not entry.ended)


def _generators() -> Iterator[FrameType]:
    """Those that are running, innermost first, but for any that stands for a `with` block."""
    frame = sys._getframe(1)
    while caller := frame.f_back:
        if frame.f_code.co_flags & _GENERATOR and caller.f_globals.get("__name__") != "contextlib":
            yield frame
        frame = caller
