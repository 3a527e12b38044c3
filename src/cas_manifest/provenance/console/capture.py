"""Capturing what a command prints, through a helper process (the relay) that passes it on.

The command writes to a pseudo-terminal if the real output is a terminal, and otherwise to a pipe.
"""

import marshal
import os
import re
import socket
import subprocess
import termios
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import ioctl

from cas_manifest.errors import SourceError
from cas_manifest.format.runs import CONSOLE_SEGMENT
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.console import relay
from cas_manifest.provenance.failures import CommandFailedError
from cas_manifest.provenance.observing.watching import start_helper
from cas_manifest.support.text import format_bytes
from cas_manifest.support.waiting import log

Streams = dict[str, int | None]
"""The arguments `stdout` and `stderr` of `Popen`."""
_STDOUT, _STDERR = 1, 2
# These set colours, move the cursor, and give titles and links.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|[ -/]*+[0-~])")


class Console:
    """Captures what one command prints, while the user still sees it. Threads may share it."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._printed = b"", 0, b""
        """The output's first bytes, the number of bytes dropped after them, and its last bytes."""
        self._masked = self._printed, b""
        self._errors: list[str] = []

    @contextmanager
    def capturing(self, stdout: int | None) -> Iterator[Streams]:
        """Yield the `stdout` and `stderr` arguments for a command that runs inside the block.

        At the end of the block, wait until all output is passed on, unless the run was stopped.
        """
        with ExitStack() as ends:
            try:
                streams = self._start(stdout, ends)
            except (OSError, termios.error, subprocess.CalledProcessError) as error:
                log.warning("The command's output will not be kept. %s", error)
                streams = {"stdout": stdout}
            try:
                yield streams
            except BaseException as error:
                self._finish(waits=isinstance(error, CommandFailedError) and not error.was_stopped)
                raise
            self._finish(waits=True)
        if self._errors:
            raise SourceError(f"The command's output could not be written: {self._errors[0]}.")

    def text(self) -> bytes:
        """The output so far, as plain text without secrets."""
        self._ask(relay.PEEK)
        printed, (masked_from, text) = self._printed, self._masked
        if printed != masked_from:
            text = _as_text(*printed, self._secrets).encode()
            self._masked = printed, text
        return text

    def segments(self) -> Iterator[tuple[str, bytes]]:
        if text := self.text():
            yield CONSOLE_SEGMENT, text

    def _start(self, stdout: int | None, ends: ExitStack) -> Streams:
        streams: Streams = {"stdout": stdout}
        inlets: dict[tuple[int, int], int] = {}
        passed: list[int] = []
        targets = {"stdout": _STDOUT if stdout is None else stdout, "stderr": _STDERR}
        targets = {name: target for name, target in targets.items() if _is_open(target)}
        with ExitStack() as passing:
            # The relay's own first three descriptors are replaced, so those passed must be higher.
            while (lowest := os.open(os.devnull, os.O_RDONLY)) <= _STDERR:
                passing.callback(os.close, lowest)
            os.close(lowest)
            for name, target in targets.items():
                # Two streams with one destination share a channel, which keeps their order.
                status = os.fstat(target)
                if (place := (status.st_dev, status.st_ino)) not in inlets:
                    source, inlets[place] = os.openpty() if os.isatty(target) else os.pipe()
                    passing.callback(os.close, source)
                    ends.callback(os.close, inlets[place])
                    if os.isatty(target):
                        _imitate(target, inlets[place])
                    passed += source, os.dup(target)
                    passing.callback(os.close, passed[-1])
                streams[name] = inlets[place]
            control, far_control = socket.socketpair()
            ends.enter_context(control).setblocking(True)  # There may be a default timeout.
            passing.enter_context(far_control).setblocking(True)
            start_helper([relay.__file__, str(os.getpgrp())], [far_control.fileno(), *passed])
        self._control = control
        return streams

    def _finish(self, *, waits: bool) -> None:
        while not self._ask(relay.FINISH, is_last=not waits):
            pass

    def _ask(self, request: bytes, *, is_last: bool = False) -> bool:
        """Fetch the output so far from the relay. Return True if there is no more to fetch."""
        with self._lock:
            # Put the socket back only after a whole reply. The rest of an interrupted reply would
            # be mistaken for the next one.
            control, self._control = self._control, None
            with suppress(OSError, EOFError, ValueError):
                if control:
                    control.send(request)
                    with control.makefile("rb") as reply:
                        head, dropped, tail, self._errors, is_done = marshal.load(reply)
                    self._printed = head, dropped, tail
                    self._control = None if is_done or is_last else control
            return self._control is None


def _is_open(descriptor: int) -> bool:
    """Whether a command would inherit this file descriptor.

    If stdout or stderr was closed at start-up, one of our own files may now have its number.
    """
    with suppress(OSError):
        return descriptor > _STDERR or os.get_inheritable(descriptor)
    return False


def _imitate(terminal: int, copy: int) -> None:
    termios.tcsetattr(copy, termios.TCSANOW, termios.tcgetattr(terminal))
    ioctl(copy, termios.TIOCSWINSZ, ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def _as_text(head: bytes, dropped: int, tail: bytes, secrets: Secrets) -> str:
    def plain(data: bytes) -> str:
        return secrets.in_output(_ESCAPES.sub("", data.decode(errors="replace")))

    if not dropped:
        return plain(head + tail)
    start, end = plain(head).encode(), plain(tail).encode()
    # Each cut may have split a secret, so drop the margin, and then the rest of that line.
    start, end = start[: -relay.MARGIN_BYTES], end[relay.MARGIN_BYTES :]
    start, end = start.rpartition(b"\n")[0] or start, end.partition(b"\n")[2] or end
    gap = f"\n[about {format_bytes(dropped + 2 * relay.MARGIN_BYTES)} left out]\n"
    return start.decode(errors="ignore") + gap + end.decode(errors="ignore")
