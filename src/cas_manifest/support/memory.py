"""Keeping glibc from holding on to freed memory. Elsewhere these do nothing."""

_MOST_ARENAS = -8  # M_ARENA_MAX


def share_one_heap() -> None:
    """For a process of our own. With a heap for each thread, a long put holds twice the memory."""
    _call("mallopt", _MOST_ARENAS, 1)


def release_freed_memory() -> None:
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    import ctypes

    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
