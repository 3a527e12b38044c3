"""Keeping passwords and tokens out of a record, which can never be edited.

It goes by names and by well-known forms, so it cannot find every one.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_NAME = (
    r"(?:pass(?:word|wd|phrase)|secret|(?:api|access|secret|private|auth|license)[-_]?key"
    r"|(?<!pad[-_])(?<!eos[-_])(?<!bos[-_])(?<!unk[-_])(?<!sep[-_])(?<!cls[-_])(?<!mask[-_])"
    r"(?<!per[-_])token)"
)
_IS_SECRET = re.compile(rf"(?is).*{_NAME}").fullmatch
_VALUE = r"""(?P<secret>"[^"]+"|'[^']+'|[^\s"'&;]+)"""
_FORMS = [
    re.compile(each)
    for each in (
        rf"(?i){_NAME}=(?![-$]){_VALUE}",
        rf"(?i)(?<![^\s])--?[\w.-]{{0,40}}{_NAME} +(?![-$]){_VALUE}",
        r"(?i)://[^/\s:@]{0,200}:(?!\$)(?P<secret>[^\s/]{1,500})@",
        rf"(?i)[?&](?:[\w-]{{0,20}}signature|sig|key)=(?!\$){_VALUE}",
        rf"(?i)authorization: *(?:bearer|basic|token) +(?!\$){_VALUE}",
        r"\b(?P<secret>(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|xox[abp]-)[\w-]{20,}"
        r"|sk-[\w-]{32,})",
    )
]
# A shorter secret, such as `postgres`, is also an ordinary word elsewhere.
_SHORTEST_TO_SEARCH_FOR = 12
_SHORTEST_TOKEN = 8
_IS_A_PLACEHOLDER = re.compile(r"""["']?(\$.*|\{\w+\})["']?""").fullmatch


class Secrets:
    """Those of the environment, and each that it has hidden so far."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        for name in filter(_IS_SECRET, os.environ):
            self._hide(os.environ[name])

    def in_words(self, words: Sequence[str]) -> list[str]:
        """A command line without them."""
        hidden = []
        for before, word in zip(["", *words], words, strict=False):
            name, sign, value = word.partition("=")
            if before.startswith("-") and "=" not in before and _IS_SECRET(before):
                word = word if word.startswith("-") else self._hide(word)
            elif sign and name.startswith("-") and " " not in name and _IS_SECRET(name):
                word = f"{name}={self._hide(value)}"
            hidden.append(self._in_text(word))
        return hidden

    def in_value(self, value: Any, name: str = "") -> Any:
        """Plain JSON without them."""
        if isinstance(value, dict):
            return {key: self.in_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            if all(isinstance(item, str) for item in value):
                return self.in_words(value)
            return [self.in_value(item) for item in value]
        if not isinstance(value, str):
            return value
        is_a_word = name.lower().endswith("token") and len(value) < _SHORTEST_TOKEN
        return self._hide(value) if _IS_SECRET(name) and not is_a_word else self._in_text(value)

    def _hide(self, secret: str) -> str:
        if not secret or _IS_A_PLACEHOLDER(secret):
            return secret
        if len(secret) >= _SHORTEST_TO_SEARCH_FOR:
            self._known.add(secret)
        return HIDDEN

    def _in_text(self, text: str) -> str:
        def hidden(found: re.Match[str]) -> str:
            start, end = (at - found.start() for at in found.span("secret"))
            return found[0][:start] + self._hide(found["secret"]) + found[0][end:]

        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        for form in _FORMS:
            text = form.sub(hidden, text)
        return text
