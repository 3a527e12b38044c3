"""The hidden names under which files are written beside their destination."""

import os
import re
import stat
import uuid

PREFIX = ".casm-"
NEW, OLD = "new", "old"
"""What a staging folder holds: what is being written, and what that replaces."""

_FILE = re.compile(r"\.casm-[0-9a-f]{32}\.tmp").fullmatch
_FOLDER = re.compile(r"\.casm-[a-z0-9_]{8}").fullmatch  # as `mkdtemp` names it


def staging_file_name() -> str:
    return f"{PREFIX}{uuid.uuid4().hex}.tmp"


def is_staging(path: str) -> bool:
    """Whether this is the unfinished work of a process that is still writing, or was killed."""
    name, mode = os.path.basename(path), os.lstat(path).st_mode
    if _FOLDER(name) and stat.S_ISDIR(mode):
        return set(os.listdir(path)) <= {NEW, OLD}
    return bool(_FILE(name)) and stat.S_ISREG(mode)
