"""Waiting for another process, the package's logger, and the name of this user."""

import getpass
import logging
import os
import time
from collections.abc import Callable

from cas_manifest.errors import BusyError
from cas_manifest.support.parallel import stop_if_cancelled

DEFAULT_TIMEOUT = 600.0
AUTHOR = "CASM_AUTHOR"
"""The environment variable that overrides `whoami`."""
_SECONDS_BEFORE_SAYING = 1.0

log = logging.getLogger("cas_manifest")
log.addHandler(logging.NullHandler())


def wait_until(
    ready: Callable[[], bool], reason: Callable[[], str], timeout: float, longest_pause: float
) -> None:
    """Poll until `ready()` is true. Raise `BusyError` after `timeout` seconds.

    `reason()` returns the words that follow "Waiting for" in messages.
    """
    if ready():
        return
    start, pause, said = time.monotonic(), longest_pause / 32, False
    while True:
        waited = time.monotonic() - start
        if waited >= timeout:
            raise BusyError(f"Gave up after {timeout:g} s of waiting for {reason()}")
        if waited >= _SECONDS_BEFORE_SAYING and not said:
            log.warning("Waiting for %s", reason())
            said = True
        time.sleep(min(pause, timeout - waited))
        pause = min(pause * 2, longest_pause)
        stop_if_cancelled()
        if ready():
            return


def whoami() -> str:
    """Who is recorded as having done something: git's `Name <email>`, or else `user@host`."""
    from cas_manifest.support.git import author
    from cas_manifest.support.local_paths import working_folder

    return os.environ.get(AUTHOR) or author(working_folder()) or user_at_host()


def user_at_host() -> str:
    import platform

    return f"{user_name()}@{platform.node()}"


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"uid {os.getuid()}"
