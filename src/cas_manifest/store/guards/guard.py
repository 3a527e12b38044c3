"""The interface that keeps gc from deleting what a writer relies on."""

import json
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import NamedTuple

from cas_manifest.backends.base import MetadataListing
from cas_manifest.store.stored import Files, Listing
from cas_manifest.support.waiting import user_at_host

SWEEP = ".cas/sweep"
"""The key of gc's lock file, the "sweep". In a bucket it also lists the ids that gc may delete."""

STOPS_FORMAT_1 = b"!"
"""A prefix that makes gc's lock file unreadable to release 1.0, so that all its writers wait."""

IN_A_FOLDER = b"folder\n"
"""Marks a folder's gc lock file, so that a copy synced to a bucket blocks nobody there."""


class Holder(NamedTuple):
    """The process that is running gc in a store."""

    who: str
    pid: int
    since: str
    token: str

    @classmethod
    def this_process(cls) -> "Holder":
        since = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(user_at_host(), os.getpid(), since, uuid.uuid4().hex)

    @classmethod
    def decode(cls, data: bytes) -> "Holder":
        """Parse the first line of gc's lock file. Return `UNKNOWN_HOLDER` if it is damaged."""
        try:
            return cls(**json.loads(data.removeprefix(STOPS_FORMAT_1).partition(b"\n")[0]))
        except (ValueError, TypeError, RecursionError):
            return UNKNOWN_HOLDER

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"

    def __str__(self) -> str:
        return f"{self.who} (process {self.pid}) since {self.since}"


UNKNOWN_HOLDER = Holder("an unknown holder", 0, "an unknown time", "")


class Protection(ABC):
    """Keeps gc from deleting the objects that one writing operation relies on."""

    @abstractmethod
    def announce(self, ids: Collection[str]) -> MetadataListing | None:
        """Protect `ids` from gc. Call this before checking whether they are in the store.

        If it had to list `.cas/`, it returns that listing, which saves the caller a request.
        """

    @abstractmethod
    def reuse(self, files: Files) -> None:
        """Restart gc's grace period for objects that were already stored. Call `announce` first."""

    @abstractmethod
    def renew(self) -> bool:
        """Renew the protection if it has expired, and return whether it had.

        After True, the caller must check its objects again, as gc may have deleted some.
        """

    @abstractmethod
    def close(self, *, settled: bool) -> None:
        """End the protection. Pass `settled=False` if a failed write may still reach the store."""


class Sweep(ABC):
    """Keeps writers away from the objects that one run of gc is about to delete."""

    @abstractmethod
    def exclude_writers(self, candidates: Collection[str], listing: Listing) -> set[str]:
        """Block writers from starting to use `candidates`, the ids that gc may delete.

        Return the ids that gc must also keep, because they were written or reused after `listing`
        was made. In a bucket there are none to return, since writers list them in pin files.
        """

    @abstractmethod
    def confirm(self) -> None:
        """Raise if gc has lost its lock, so that writers are no longer blocked."""


class Guard(ABC):
    """The locks of one store, which stop gc from deleting objects that a writer needs."""

    identity: Hashable
    """Identifies the store, so that a nested write can find and join the enclosing one."""

    covers_every_id: bool
    """Whether any write in progress blocks gc entirely, and not only for the ids that it names."""

    frees_itself: bool
    """Whether a killed gc releases the store by itself, with no need for `casm unlock`."""

    timeout: float
    """How many seconds to wait for another process before giving up."""

    @abstractmethod
    def protect(self) -> Protection:
        """Return the protection from gc for a new write operation."""

    @abstractmethod
    def sweep(self) -> AbstractContextManager[Sweep]:
        """Return a context manager that holds the gc lock, which allows one gc at a time."""

    @abstractmethod
    def holder(self) -> Holder | None:
        """Return the process that holds the gc lock, which may have died. None if it is free."""

    @abstractmethod
    def unlock(self, holder: Holder) -> bool:
        """Release the gc lock of the dead `holder`. Return False if it no longer holds the lock."""
