"""Keeping a file or folder that replaces another as private as that one was."""

import os
import stat
import sys
from contextlib import suppress

_ACL = "system.posix_acl_access"


def inherit_permissions(old: str, new: str) -> None:
    """Give `new` the owner, group and permissions of `old`, if that exists.

    In a folder, each entry inherits from its namesake, but stays executable or not as it is.
    """
    pairs = [(old, new)]
    for before, after in pairs:  # The loop appends the entries of each folder that it meets.
        if os.path.isdir(before) and os.path.isdir(after):
            with os.scandir(after) as listing:
                names = [each.name for each in listing if not each.is_symlink()]
            pairs += [(os.path.join(before, name), os.path.join(after, name)) for name in names]
    for before, after in reversed(pairs):  # Entries first: a folder's new mode may bar entry.
        if os.path.exists(before):
            _inherit(before, after, is_entry=after != new)


def _inherit(old: str, new: str, *, is_entry: bool) -> None:
    was, now = os.stat(old), os.stat(new)
    mode = was.st_mode & 0o777
    for_readers = (mode & 0o444) >> 2
    is_alike = stat.S_IFMT(os.lstat(old).st_mode) == stat.S_IFMT(now.st_mode)
    if not is_alike:  # A mode from another kind of file may only take rights away.
        mode = now.st_mode & (mode | for_readers | 0o700)
    elif stat.S_ISDIR(now.st_mode):
        mode = stat.S_IMODE(was.st_mode)
    elif is_entry and (mode ^ now.st_mode) & stat.S_IXUSR:
        mode = mode & 0o666 | (for_readers if now.st_mode & stat.S_IXUSR else 0)

    try:
        if was.st_gid != now.st_gid:
            os.chown(new, -1, was.st_gid)
        _copy_acl(old, new)
    except OSError:  # The group's rights would go to other people.
        mode &= ~0o070 | (mode & 0o007) << 3
    if mode != stat.S_IMODE(os.stat(new).st_mode):
        os.chmod(new, mode)
    if is_alike and was.st_uid != now.st_uid:
        with suppress(OSError):  # only root may give a file away
            os.chown(new, was.st_uid, -1)


def _copy_acl(old: str, new: str) -> None:
    """Copy the access list. Without it, the group would get the most that the list gave anyone."""
    if sys.platform != "linux":
        return
    try:
        acl = os.getxattr(old, _ACL)
    except OSError:
        with suppress(OSError):  # `new` may have inherited a list from its folder.
            os.removexattr(new, _ACL)
    else:
        os.setxattr(new, _ACL, acl)
