"""Running a program so that, if this process is stopped, all that it started stops too.

The program stays in our process group, or it would lose the terminal and Ctrl-C. That group may
hold our caller as well, so its processes are signalled one by one.
"""

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil  # type: ignore[import-untyped]

_SECONDS_TO_STOP = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def supervise(start: Callable[[], "subprocess.Popen[bytes]"]) -> tuple[int, int | None]:
    """Start a program and wait. Gives its return code, and any signal that was passed on."""
    with _noting_signals() as received:
        process = start()
        family = _Family(process.pid)
        passed_on = 0
        try:
            looked, pause = time.monotonic(), _SHORTEST_PAUSE
            while process.returncode is None or passed_on < len(received):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SHORTEST_PAUSE * 5)
                if passed_on < len(received):
                    family.send(received[passed_on])
                    passed_on += 1
                elif time.monotonic() - looked > pause:
                    family.living()  # A process cannot be traced once its parent has gone.
                    looked, pause = time.monotonic(), min(pause * 2, _LONGEST_PAUSE)
        except BaseException:  # The terminal sends Ctrl-C to them too, so they are stopping.
            family.end()
            process.poll()
            raise
        if received:
            family.end()
    return process.returncode, received[0] if received else None


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # `nohup` ignores one
                    previous = signal.signal(number, lambda each, _: received.append(each))
                    restoring.callback(signal.signal, number, previous)
        yield received


class _Family:
    """A process and its descendants. psutil never takes a reused process id for one of them."""

    def __init__(self, pid: int) -> None:
        self._members = []
        with suppress(psutil.Error):
            self._members.append(psutil.Process(pid))

    def living(self) -> list[psutil.Process]:
        """Look again for the members. Parents come before their children."""
        found: dict[psutil.Process, None] = {}
        for member in self._members:
            with suppress(psutil.Error):
                if member in found or not member.is_running():
                    continue
                if member.status() != psutil.STATUS_ZOMBIE:
                    found |= dict.fromkeys([member, *member.children(recursive=True)])
        self._members = list(found)
        return self._members

    def send(self, number: int) -> None:
        """Signal every member. They are paused first, so that none starts another meanwhile."""
        paused: list[psutil.Process] = []
        try:
            while fresh := [each for each in self.living() if each not in paused]:
                paused += fresh
                if not _signal(fresh, signal.SIGSTOP):
                    break
            _signal(paused, number)
        finally:
            _signal(paused[::-1], signal.SIGCONT)

    def end(self) -> None:
        """Give the members some time to finish, and kill those that are left."""
        try:
            self._wait(_SECONDS_TO_STOP)
        finally:
            self.send(signal.SIGKILL)
            self._wait(_LONGEST_PAUSE)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.living() and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE)


def _signal(processes: list[psutil.Process], number: int) -> int:
    """How many could be signalled. Some have ended, or belong to another user."""
    reached = 0
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached += 1
    return reached
