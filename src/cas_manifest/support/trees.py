"""Removing a local folder."""

import os
from contextlib import suppress


def remove_tree(root: str) -> None:
    """Remove what can be removed of a folder, read-only subfolders included.

    `shutil.rmtree` recurses before Python 3.13, and so fails on a deep tree.
    """
    try:
        _remove_tree(root)
    except KeyboardInterrupt:  # The first one must leave nothing behind; a second is obeyed.
        _remove_tree(root)
        raise


def _remove_tree(root: str) -> None:
    folders = [root]
    for folder in folders:  # which grows meanwhile
        with suppress(OSError):
            os.chmod(folder, 0o700)
        with suppress(OSError), os.scandir(folder) as listing:
            for child in list(listing):
                if child.is_dir(follow_symlinks=False):
                    folders.append(child.path)
                else:
                    with suppress(OSError):
                        os.unlink(child.path)
    for folder in reversed(folders):
        with suppress(OSError):
            os.rmdir(folder)
