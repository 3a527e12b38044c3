"""Keeping passwords and tokens out of a run's record, which can never be edited.

Secrets are recognized by names and well-known forms, so some can be missed.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from cas_manifest.format.shapes import HIDDEN
from cas_manifest.masking.secret_patterns import (
    BETWEEN_WORDS,
    Naming,
    Span,
    find_secrets,
    is_a_placeholder,
    is_a_secret,
    is_a_secret_variable,
    is_an_example,
    mixes_letters_and_digits,
    names_a_file,
    naming_of,
)
from cas_manifest.masking.secret_scans import secrets_in_source

_SHORTEST_PLAIN_SECRET = 12
_SHORTEST_MIXED_SECRET = 6
_SHORTEST_VARIABLE = 4
_IS_A_NAME = re.compile(r"[A-Za-z_]+").fullmatch
_HAS_A_SECRET_PART = re.compile(r"(?i).*(?:connection_?string|sas_token)").fullmatch
_SECRET_PARTS = re.compile(r"(?i)(?:key|password|\bsig)=([^;&]+)").findall
_ALLOWED = "pragma: allowlist secret"  # The comment that detect-secrets defines.
_FIELDS_OF_A_REF = ("hash_str", "blob_size")


class Secrets:
    """Hides secrets in values and text, and remembers each one to hide it elsewhere too.

    Each `in_...` method returns a copy of its argument with the secrets hidden. Threads may share
    one instance, so its loops go over copies.
    """

    def __init__(self) -> None:
        self._known: set[str] = set()
        """The secrets that are long enough to be hidden wherever they occur."""
        self._short: set[str] = set()
        """Values such as `postgres`, which are hidden only where they are a whole value."""
        self.learn_variables()

    def learn_variables(self) -> None:
        for name in filter(_HAS_A_SECRET_PART, os.environ):
            for secret in _SECRET_PARTS(os.environ.get(name, "")):
                self._learn(secret)
        for name in filter(is_a_secret_variable, os.environ):
            value = os.environ.get(name, "")
            is_a_column = naming_of(name) == Naming.KEY and _IS_A_NAME(value)
            if not (is_a_column or is_a_placeholder(value) or names_a_file(value)):
                self._learn(value)
                if len(value) >= _SHORTEST_VARIABLE and not is_an_example(value):
                    self._short.add(value)

    def in_words(self, words: Sequence[str]) -> list[str]:
        """Hide the secrets in a command line."""
        if any(BETWEEN_WORDS in word for word in words) or not words:
            return list(map(self.in_text, words))
        return self.in_text(BETWEEN_WORDS.join(map(self._in_json, words))).split(BETWEEN_WORDS)

    def in_value(self, value: Any, name: str = "", *, numbers: bool = True) -> Any:
        """Hide the secrets in a JSON value. With `numbers=False`, only strings are hidden."""
        count = len(self._known)
        masked = self._in_value(value, name, numbers)
        # A newly found secret may also occur earlier under a harmless name, so look again.
        return masked if len(self._known) == count else self._in_value(value, name, numbers)

    def in_name(self, name: str) -> str:
        """Hide the secrets in a dict's key or a label, but leave short plain words alone."""
        return self.in_text(name, short=False)

    def in_output(self, text: str) -> str:
        """Hide the secrets in many lines that a program printed.

        Secrets found here are not remembered. A false match would otherwise be treated as a secret
        in source files too.
        """
        apart = copy(self)
        apart._known = set(self._known)
        return apart._without(text, list(find_secrets(text, by_line=True)), short=True)

    def in_text(self, text: str, *, short: bool = True) -> str:
        return self._without(text, list(find_secrets(text)), short=short)

    def _without(self, text: str, spans: list[Span], *, short: bool) -> str:
        for start, end in spans:
            self._learn(text[start:end])
        for secret in filter(text.__contains__, list(self._short) if short else ()):
            whole = rf"""(?<![^\s\0=:"']){re.escape(secret)}(?![^\s\0@;&"'])"""
            spans += (found.span() for found in re.finditer(whole, text))
        return masked(text, [*spans, *self._occurrences(text)])

    def find_in_source(self, text: str) -> list[Span]:
        """Return (start, end) of each secret in source code, skipping allowlisted lines."""
        spans = sorted([*secrets_in_source(text), *self._occurrences(text)])
        if _ALLOWED in text:
            spans = [span for span in spans if _ALLOWED not in text[span[0] :].partition("\n")[0]]
        for start, end in spans:
            self._learn(text[start:end])
        return spans

    def _in_value(self, value: Any, name: str, numbers: bool) -> Any:
        if isinstance(value, dict):
            fields: dict[str, Any] = {}
            for key, item in value.items():
                shown = self.in_name(key)
                if shown != key and (shown in fields or shown in value):
                    shown = f"{shown} ({len(fields) + 1})"
                is_a_ref = "hash_str" in value and key in _FIELDS_OF_A_REF
                fields[shown] = item if is_a_ref else self._in_value(item, f"{name}.{key}", numbers)
            return fields
        if isinstance(value, list):
            if all(isinstance(item, str) for item in value):
                return self.in_words([self._by_name(item, name) for item in value])
            return [self._in_value(item, name, numbers) for item in value]
        if isinstance(value, str):
            return self.in_text(self._in_json(self._by_name(value, name)))
        if numbers and type(value) is int and self._by_name(str(value), name) == HIDDEN:
            return HIDDEN
        return value

    def _by_name(self, value: str, name: str) -> str:
        if not is_a_secret(name, value):
            return value
        self._learn(value)
        return HIDDEN

    def _in_json(self, text: str) -> str:
        """Hide the secrets in JSON that is embedded in text, as in `--config={"db": {...}}`."""
        start, end = text.find('{"'), text.rfind("}") + 1
        if 0 <= start < end:
            with suppress(ValueError, RecursionError):
                value = json.loads(text[start:end])
                if (hidden := self._in_value(value, "", True)) != value:
                    return text[:start] + json.dumps(hidden) + text[end:]
        return text

    def _learn(self, secret: str) -> None:
        is_mixed = mixes_letters_and_digits(secret)
        if len(secret) >= (_SHORTEST_MIXED_SECRET if is_mixed else _SHORTEST_PLAIN_SECRET):
            self._known.add(secret)

    def _occurrences(self, text: str) -> Iterator[Span]:
        for secret in filter(text.__contains__, list(self._known)):
            yield from (found.span() for found in re.finditer(re.escape(secret), text))


def masked(text: str, spans: Iterable[Span]) -> str:
    """Replace each span of the text with `<hidden>`. Overlapping spans get one mark."""
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(parts) + text[done:]
