"""Ending as cleanly on a scheduler's SIGTERM, or a closed terminal's SIGHUP, as on Ctrl-C."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cas_manifest.cli.output import discard

_BY_SIGNAL = 128


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Raise `KeyboardInterrupt` for either signal, and then exit with 128 plus its number."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        if not received:  # They often come in pairs, and the second would cut the cleaning short.
            received.append(number)
            raise KeyboardInterrupt

    # A signal that is being ignored, as under `nohup`, stays ignored.
    numbers = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL
    ]
    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            discard(sys.stdout)  # Python's last flush would hang if the reader has stalled.
            sys.exit(_BY_SIGNAL + received[0])
