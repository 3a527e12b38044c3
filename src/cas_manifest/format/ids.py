"""The spellings of an id."""

import re

SHORT_ID_LENGTH = 12

is_hex = re.compile(r"[0-9a-f]+").fullmatch
_SEPARATORS = re.compile(r"[/\\]")


def digest_of(text: str, length: int) -> str | None:
    """The digest that `text` spells: bare, with an extension, or as a sharded path.

    Only the text is looked at. A path is never opened.
    """
    if len(text) == length and is_hex(text):
        return text
    *folders, name = _SEPARATORS.split(text.lower())
    digest = name.partition(".")[0]
    while digest and folders and len(digest) < length:
        digest = folders.pop() + digest
    return digest if len(digest) == length and is_hex(digest) else None


def short(object_id: str) -> str:
    """The prefix of an id that is shown to people."""
    return object_id[:SHORT_ID_LENGTH]
