"""Keeping passwords and tokens out of a record, which can never be edited.

It goes by names and by well-known forms, so it cannot find every one.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from cas_manifest.format.shapes import HIDDEN

_NAME = (
    r"(?:pass(?:word|wd|phrase)|[-_]pass|secret|authorization"
    r"|(?:api|access|account|secret|private|auth|license)[-_]?keys?"
    r"|(?<!pad[-_])(?<!eos[-_])(?<!bos[-_])(?<!unk[-_])(?<!sep[-_])(?<!cls[-_])(?<!mask[-_])"
    r"(?<!per[-_])token)"
)
_IS_SECRET = re.compile(rf"(?is).*{_NAME}").fullmatch
is_a_secret_variable = re.compile(rf"(?is).*(?:{_NAME}|_key)").fullmatch
_VALUE = r"""(?P<secret>"[^"]+"|'[^']+'|[^\s"'&;]+)"""
_FORMS = [
    re.compile(each)
    for each in (
        rf"(?i)(?:{_NAME}|;pwd)=(?![-$]){_VALUE}",
        rf"""(?i){_NAME}["']: *["'](?P<secret>[^"']+)""",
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
_SHORTEST_NUMBER = 4
# A variable, a name that `casm run` fills in, or a token of a language model.
_IS_A_PLACEHOLDER = re.compile(r"""["']?(\$.*|\{\w+\}|<.*>|\[.*\])["']?""").fullmatch


class Secrets:
    """Those of the environment, and each that it has hidden so far."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        for name in filter(is_a_secret_variable, os.environ):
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
            if not _IS_SECRET(name) and all(isinstance(item, str) for item in value):
                return self.in_words(value)
            return [self.in_value(item, name) for item in value]
        is_a_word = name.lower().endswith("token") and len(str(value)) < _SHORTEST_TOKEN
        if _IS_SECRET(name) and not is_a_word:
            is_a_number = type(value) is int and len(str(value)) >= _SHORTEST_NUMBER
            return self._hide(str(value)) if isinstance(value, str) or is_a_number else value
        return self._in_text(value) if isinstance(value, str) else value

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
