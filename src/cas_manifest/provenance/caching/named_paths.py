"""Which of the texts that a step reaches are the paths of files or folders."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

_LIKE_A_PATTERN = re.compile(r"\w/|\.\w").search


def existing_paths(texts: Collection[str], root: str, folder: str) -> Iterator[str]:
    """Each is absolute, or starts from `folder`. A pattern stands for what it matches."""

    home = os.path.expanduser("~")

    def is_wide(path: str) -> bool:
        inside = os.path.join(os.path.normpath(os.path.join(folder, path)), "").replace("//", "/")
        return any(f"{each}/".startswith(inside) for each in (root, folder, home))

    full = {
        os.path.expanduser(each) for each in texts if each[:1] in ("/", "~") and "\0" not in each
    }
    # A folder that holds the whole project or home is only where other paths start.
    starts = {each for each in full if each.strip("/") and is_wide(each)}
    candidates = set(full)
    for start in ("", *starts):
        with suppress(OSError):
            # Most texts are words, of which there may be a million. Few start as a path here does.
            here = {".", "..", *os.listdir(start or folder)}
            likely = (each for each in texts if each.partition("/")[0] in here or "*" in each)
            candidates.update(os.path.join(start, each) for each in likely)
    for text in filter(str.isprintable, candidates):
        is_a_pattern = glob.has_magic(text) and _LIKE_A_PATTERN(text)
        matches = glob.iglob(text, root_dir=folder, recursive=True) if is_a_pattern else ()
        for each in (text, *matches):
            path = os.path.join(folder, each)
            if (os.path.isfile(path) or os.path.isdir(path)) and not is_wide(each):
                yield each
