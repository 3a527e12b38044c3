"""The system calls that we intercept to watch a command, and which arguments are their paths."""

# The aarch64 numbers match the kernel's headers, but have not been run.
MACHINES = ("x86_64", "aarch64")
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x400, 0x1000

# Each row has the call's number on each of MACHINES, its action, and the positions of three
# arguments: the base folder's descriptor, the path, and the flags. A second path follows the first.
CALLS: dict[str, tuple[tuple[int, int | None], str, int | None, int | None, int | None]] = {
    "open": ((2, None), "open", None, 0, 1),
    "openat": ((257, 56), "open", 0, 1, 2),
    "openat2": ((437, 437), "openat2", 0, 1, 2),
    "creat": ((85, None), "creat", None, 0, None),
    "stat": ((4, None), "stat", None, 0, None),
    "lstat": ((6, None), "lstat", None, 0, None),
    "newfstatat": ((262, 79), "stat", 0, 1, 3),
    "statx": ((332, 291), "stat", 0, 1, 2),
    "access": ((21, None), "stat", None, 0, None),
    "faccessat": ((269, 48), "stat", 0, 1, None),
    "faccessat2": ((439, 439), "stat", 0, 1, 3),
    "readlink": ((89, None), "lstat", None, 0, None),
    "readlinkat": ((267, 78), "lstat", 0, 1, None),
    "chdir": ((80, 49), "stat", None, 0, None),
    "getdents": ((78, None), "list", 0, None, None),
    "getdents64": ((217, 61), "list", 0, None, None),
    "execve": ((59, 221), "exec", None, 0, None),
    "execveat": ((322, 281), "exec", 0, 1, 4),
    "truncate": ((76, 45), "update", None, 0, None),
    "chmod": ((90, None), "update", None, 0, None),
    "fchmodat": ((268, 53), "update", 0, 1, None),
    "utimensat": ((280, 88), "update", 0, 1, 3),
    "unlink": ((87, None), "remove", None, 0, None),
    "unlinkat": ((263, 35), "remove", 0, 1, None),
    "rmdir": ((84, None), "remove", None, 0, None),
    "mkdir": ((83, None), "make", None, 0, None),
    "mkdirat": ((258, 34), "make", 0, 1, None),
    "mknod": ((133, None), "make", None, 0, None),
    "mknodat": ((259, 33), "make", 0, 1, None),
    "symlink": ((88, None), "symlink", None, 1, None),
    "symlinkat": ((266, 36), "symlink", 1, 2, None),
    "link": ((86, None), "link", None, 0, None),
    "linkat": ((265, 37), "link", 0, 1, 4),
    "rename": ((82, None), "rename", None, 0, None),
    "renameat": ((264, 38), "rename", 0, 1, None),
    "renameat2": ((316, 276), "rename", 0, 1, 4),
    "bind": ((49, 200), "bind", None, None, None),
    "connect": ((42, 203), "connect", None, None, None),
    "sendto": ((44, 206), "sendto", None, None, None),
    "rt_sigaction": ((13, 134), "sigaction", None, None, None),
    "io_uring_setup": ((425, 425), "io_uring", None, None, None),
    # After one of these, a path may mean another file to the command than to the listener.
    "chroot": ((161, 51), "remap", None, None, None),
    "pivot_root": ((155, 41), "remap", None, None, None),
    "mount": ((165, 40), "remap", None, None, None),
    "move_mount": ((429, 429), "remap", None, None, None),
    "setns": ((308, 268), "remap", None, None, None),
    "open_by_handle_at": ((304, 265), "remap", None, None, None),
}


def numbers_on(machine: str) -> dict[str, int]:
    column = MACHINES.index(machine)
    return {name: number for name, call in CALLS.items() if (number := call[0][column]) is not None}
