"""Putting a staged file in its place in a project, for a checkout or a cache hit."""

import errno
import os
import shutil
import stat
import tempfile

from cas_manifest.files.scratch import NEW, PREFIX
from cas_manifest.support.disk import remove_tree


def move_into_place(staged: str, place: str) -> None:
    folder = os.path.dirname(place)
    os.makedirs(folder, exist_ok=True)
    try:
        os.replace(staged, place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The place is on another file system. A partial copy must not appear under its name.
        beside = tempfile.mkdtemp(prefix=PREFIX, dir=folder)
        try:
            os.replace(shutil.move(staged, f"{beside}/{NEW}"), place)
        finally:
            remove_tree(beside)


def set_executable(file: str, executable: bool) -> None:
    if bool((mode := os.stat(file).st_mode) & stat.S_IXUSR) != executable:
        os.chmod(file, mode & 0o666 | ((mode & 0o444) >> 2 if executable else 0))
