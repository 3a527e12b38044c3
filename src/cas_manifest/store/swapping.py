"""Changing a file that others may be changing too, by conditional writes."""

import random
import time
from collections import Counter

from cas_manifest.backends.base import Backend
from cas_manifest.errors import StoreError
from cas_manifest.support.parallel import stop_if_cancelled

_REFUSALS_WITHOUT_A_RIVAL = 5
_LONGEST_PAUSE = 2.0
_chance = random.SystemRandom()  # The shared generator belongs to the user's seeded program.


class Backoff:
    """Spreads out rivals' retries, since most are wasted if they all come at once."""

    def __init__(self) -> None:
        self._losses = 0
        self._retried_at = 0.0

    def before_retry(self, *, has_rival: bool = True) -> None:
        """Wait a random while, which grows with the losses and with the time an attempt takes."""
        self._losses += 1
        if self._retried_at and has_rival:
            longest = (time.monotonic() - self._retried_at) * self._losses
            time.sleep(_chance.uniform(0, min(longest, _LONGEST_PAUSE)))
        stop_if_cancelled()
        self._retried_at = time.monotonic()


class Swapper:
    """Makes the attempts at one change of `key`. `what` names the file in an error."""

    def __init__(self, backend: Backend, key: str, what: str) -> None:
        self._backend, self._key, self._what = backend, key, what
        self._refused = Counter[object]()
        self._backoff = Backoff()

    def swap(self, data: bytes, version: object) -> bool:
        """Write `data` if the file is still at `version`. After False, read it and try again.

        The write may have been made all the same, if the server's answer was lost.
        """
        if self._backend.swap(self._key, data, version):
            return True
        self._refused[version] += 1
        if self._refused[version] == _REFUSALS_WITHOUT_A_RIVAL:
            raise StoreError(
                f"Cannot change {self._what}: {self._backend.location} refuses the conditional "
                "write, though nobody else has changed it. Check that the server supports If-Match."
            )
        self._backoff.before_retry(has_rival=self._refused[version] == 1)
        return False
