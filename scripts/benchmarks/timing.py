"""What `calls.py` and `peer_calls.py` share. It must run in a peer's environment too."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def timed() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(time.perf_counter() - start)


def expect(found: object, expected: object) -> None:
    """A quick wrong answer is no result."""
    if str(found) != str(expected):
        sys.exit(f"Expected {expected}, and got {found}.")
