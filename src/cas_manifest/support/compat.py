"""Helpers that hide differences between Python versions, and tune the use of memory."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# From Python 3.14, an annotation may use an undefined name, and reading it as usual would raise.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def annotations_of(owner: Callable[..., Any]) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

else:
    annotations_of = inspect.get_annotations
    signature_of = inspect.signature


# Options of glibc's `mallopt`. They affect the whole process, so only the command line sets them.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_ARENAS = -1, -3, -8
_BYTES_TO_KEEP = 32 * 1024 * 1024


def share_one_heap() -> None:
    """Make glibc use one heap for all threads, which halves the memory that a long put needs."""
    _call_libc("mallopt", _MOST_ARENAS, 1)


def reuse_buffers() -> None:
    """Make glibc keep freed buffers, so that a transfer does not need new pages for each one."""
    share_one_heap()
    _call_libc("mallopt", _MMAP_THRESHOLD, _BYTES_TO_KEEP)
    _call_libc("mallopt", _TRIM_THRESHOLD, 2 * _BYTES_TO_KEEP)


def release_freed_memory() -> None:
    _call_libc("malloc_trim", 0)


def _call_libc(name: str, *arguments: int) -> None:
    import ctypes

    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


@contextmanager
def cycle_collector_paused() -> Iterator[None]:
    """Hold off Python's cycle collector for one bounded batch of work.

    Parsed JSON has no cycles, yet searching it for them again and again is a third of a large walk.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
