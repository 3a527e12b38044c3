"""Locks on files, between processes."""

import errno
import os
import sys
from contextlib import AbstractContextManager, suppress

if sys.platform != "win32":
    import fcntl

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF, errno.EINVAL)


class LocksUnsupportedError(OSError):
    """The file system has no locks. Callers catch this, so users never see it."""


class FileLock(AbstractContextManager["FileLock"]):
    """An `flock` on a file, which is released when the process dies.

    Two `FileLock`s on the same file block each other, even within one thread.
    """

    def __init__(self, path: str, flags: int = os.O_RDWR) -> None:
        if sys.platform == "win32":
            raise LocksUnsupportedError(errno.ENOLCK, "Windows has no flock")
        self._descriptor = os.open(path, flags)

    def try_acquire(self, *, shared: bool = False) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise LocksUnsupportedError(errno.ENOLCK, error.strerror) from error
            raise
        return True

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        try:
            with suppress(OSError):
                self.release()  # Closing is not enough if a forked child shares the descriptor.
        finally:
            os.close(self._descriptor)

    def __exit__(self, *exception: object) -> None:
        self.close()
