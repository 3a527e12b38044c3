"""Recognizing a secret by its name, by its place in a text, or by the form of a known token."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, lru_cache
from importlib import import_module

BETWEEN_WORDS = "\0"
"""The separator for joining a command's arguments into one text. No argument can contain it."""

_QUOTE = r"""\\?["']"""  # In a notebook's file, quotes are escaped.
_QUOTED = r"""[bru]?\\?(?P<quote>["'])(?P<quoted>[^\0\n]{0,4096}?)\\?(?P=quote)"""
# `;` and `&` end a value only where a command or another setting follows.
_BARE = (
    r"(?P<bare>\{[^\0\n}]{0,999}\}+"
    r"""|(?:[^\s\0"'`;&\\]{1,999}+|[;&](?![\w ]+=|[\s\0&"']|$)){1,20})"""
)
_VALUE = rf"(?:{_QUOTED}|{_BARE})"
_HINTS = r"key|token|pass|pwd|secret|auth|cred|cookie|_pat\b"
_NAME = rf"(?=[\w.-]{{0,99}}?(?i:{_HINTS}))(?P<name>[\w.-]{{1,100}}+)"
_START = r"(?<![\w.-])"
Span = tuple[int, int]

# The other detectors of detect-secrets rely on names, or also match hashes and DNA sequences.
_DETECTORS = (
    "azure_storage_key.AzureStorageKeyDetector",
    "discord.DiscordBotTokenDetector",
    "github_token.GitHubTokenDetector",
    "gitlab_token.GitLabTokenDetector",
    "jwt.JwtTokenDetector",
    "mailchimp.MailchimpDetector",
    "openai.OpenAIDetector",
    "pypi_token.PypiTokenDetector",
    "sendgrid.SendGridDetector",
    "slack.SlackDetector",
    "square_oauth.SquareOAuthDetector",
    "stripe.StripeDetector",
    "telegram_token.TelegramBotTokenDetector",
)
# detect-secrets lacks these token formats, which mostly belong to machine learning services.
_MORE_FORMS = (
    r"(?:hf_|gh[pousr]_|gsk_|r8_|npm_|xai-|pplx-)[A-Za-z0-9]{30,}"
    r"|(?:github_pat_|wandb_v1_|xox[abp]-)[\w-]{20,}|sk-[\w-]{32,}|AIza[\w-]{35}(?![\w-])"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|dapi[0-9a-f]{32}"
)
_LONG_WORD = re.compile(r"(?<![\w+/=.:-])[\w+/=.:-]{20,}", re.ASCII)
_IS_UNLIKE_A_NAME = re.compile(
    r"[A-Za-z]\d+[A-Za-z]|\d{8}|[a-z]{18}|[A-Z]{12}|[a-z][A-Z][a-z]?[A-Z]"
).search
_HAS_A_LONG_PART = re.compile(r"[^/]{20}").search
_SHORTEST_BASE64_KEY = 88  # Slashes can fall anywhere in such a key.
_STARTS_A_WORD = re.compile(r"(?<![A-Za-z0-9+])|(?<=\\[nt])").match
_REST_OF_A_TOKEN = re.compile(r"(?:\.?[\w-])*+", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?s:.{0,120}?)"
    r"""((?:[\w+/=]{40,}+[\s\\nr"',]*+)++[A-Za-z0-9+/=]*)"""
)


class Naming(IntEnum):
    """How strongly a name says that its value is secret."""

    ORDINARY = 0
    KEY = 1
    """A name such as `key` or `acme_key`, which may also mean a column."""
    TOKEN = 2
    """A name such as `token`, which may also mean a word in a language model."""
    SECRET = 3


_SERVICES = (
    "wandb|openai|anthropic|claude|hf|hub|huggingface|aws|azure|gcp|google|gemini|cohere|mistral"
    "|groq|comet|neptune|mlflow|kaggle|github|gitlab|gh|slack|stripe|databricks|pinecone|pypi"
)
_PURPOSES = (
    "api|access|account|secret|private|auth|license|encryption|signing|subscription|master"
    "|refresh|bearer|sas"
)
# These match a name in snake case.
_VARIANT = r"(?:_?\d+|_(?:prod|production|dev|staging|test|value|base|b64))?"
_IS_SECRET = re.compile(
    r"(?:.*(?:password|passwd|passphrase|secret|credential|authorization)s?"
    rf"|(?:.*_)?(?:(?:db|ssh)?pass|pwd|o?auth|creds|cookies?|(?:{_SERVICES})_pat)"
    rf"|(?:.*_)?(?:{_SERVICES}|{_PURPOSES})_?(?:key|token)s?|.*apikeys?){_VARIANT}"
).fullmatch
_IS_ORDINARY = re.compile(
    r"(?:.*_)?(?:(?:first|second|last|final|forward|backward|low|high|band|single|multi|one|two"
    r"|per|must|num|n)_pass|(?:no|skip|disable|ask)_(?:auth|password|pass|credentials|token)"
    r"|(?:pad|padding|eos|bos|eot|unk|sep|cls|mask|per|start|end|stop|special|image|video|audio"
    r"|blank|prefix|suffix|next|max|min|page|continuation)_token"
    r"|(?:sort|cache|primary|foreign|partition|group|join|index|object|s3|public|hash|row|id"
    r"|idempotency|run|data|file)_key)"
).fullmatch
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")

# These values are never secret: `$VAR`, `{name}`, `<pad>`, and words such as `none` or `auto`.
is_a_placeholder = re.compile(
    r"(?s)\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+|\d|[{(].*)|\{+[\w.\[\]'\"() ]*\}+|<.*>|\[[A-Za-z_]+\d*\]"
    r"|%(?:\(\w+\))?s|%\w+%|[*.?]*|\d{1,3}"
    r"|(?i:true|false|none|null|yes|no|on|off|auto|default|basic|bearer|digest|oauth2?|iam)"
).fullmatch
_NAMES_A_FILE = re.compile(r"[\w./~ -]+\.(?:json|ya?ml|toml|ini|cfg|txt|pem|key|env)").fullmatch
_CHANGE_OF_KIND = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])|[a-z](?=[A-Z][a-z]?[A-Z])").findall
_ONE_LONG_WORD = re.compile(r"[\w+/=-]{20,}", re.ASCII).fullmatch
_SHORTEST_TOKEN = 8
_LONGEST_WORD = 12


@lru_cache(maxsize=4096)
def naming_of(name: str) -> Naming:
    """Rate how strongly a name, such as `db.password`, suggests that its value is secret.

    In a dotted name, a secret parent counts too: `secrets.db` is secret.
    """
    words = ""
    for part in name.split("."):
        words = "_".join(filter(None, [words, *_WORD_BREAK.split(part)])).lower()
        if _IS_SECRET(words) and not _IS_ORDINARY(words):
            return Naming.SECRET
    if _IS_ORDINARY(words):
        return Naming.ORDINARY
    if words.endswith("token"):
        return Naming.TOKEN
    return Naming.KEY if words.rpartition("_")[2] == "key" else Naming.ORDINARY


def is_a_secret_variable(name: str) -> bool:
    # The shell keeps the working folder in PWD.
    return name != "PWD" and naming_of(name) != Naming.ORDINARY


def is_a_secret(name: str, value: str) -> bool:
    naming = naming_of(name)
    if naming == Naming.ORDINARY or is_a_placeholder(value) or names_a_file(value):
        return False
    if naming == Naming.KEY:
        return looks_generated(value)
    if naming == Naming.TOKEN and not mixes_letters_and_digits(value):
        is_a_word = value.isalpha() and len(value) <= _LONGEST_WORD
        return len(value) >= _SHORTEST_TOKEN and not is_a_word
    return True


def names_a_file(value: str) -> bool:
    """Whether a value is only the path of a secret, as in `credentials=account.json`."""
    return bool(_NAMES_A_FILE(value)) or (os.path.isabs(value) and os.path.exists(value))


def looks_generated(value: str) -> bool:
    """Whether a long value switches between letters and digits more often than a name would."""
    return bool(_ONE_LONG_WORD(value)) and len(_CHANGE_OF_KIND(value)) * 6 >= len(value)


def mixes_letters_and_digits(value: str) -> bool:
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


# The value is secret if the name says so, however plain it looks.
_VARIABLES = (
    rf"(?:%(?:set_)?env|\bexport|\bENV) +{_NAME}(?: *= *| +){_VALUE}",
    rf"environ(?:\[|\.setdefault\(){_QUOTE}{_NAME}{_QUOTE}(?:\] *=|,) *{_QUOTED}",
)
_SETTINGS = (
    rf"{_START}{_NAME}(?:{_QUOTE}\]?|: *str)? *=(?!=) ?{_VALUE}",
    rf"{_START}{_NAME}{_QUOTE}: *{_QUOTED}",
    rf"(?<![^\s\0])(?=-){_NAME} +(?!-){_VALUE}",
    rf"(?<![^\0])(?=-){_NAME}(?:=|\0(?!-))(?P<bare>[^\0]+)",
    # A connection string's value may hold spaces.
    rf"""(?<=;){_NAME}=(?P<bare>[^\0\n;"'{{=]{{1,200}})(?=;)""",
    # A header, or a line of YAML.
    rf"""(?:(?<![^\0\n"'=])|(?<=-H))[ \t]*{_NAME}: *(?:(?i:bearer|basic|token) +)?"""
    rf"""(?:{_QUOTED}|(?P<bare>[^\s\0"'\\]++(?: \w+=[^\s\0"'\\]+)*+)(?=[\0\r\n"'\\]| +#|$))""",
)
# The value is secret because of where it is, such as in a URL or after `mysql -p`.
_LOGINS = (
    r"""://(?P<user>[^/\s\0:@"'\[]{0,200}):(?!\d*/)"""
    r"""(?P<bare>[^\s\0/"]{0,500}(?:/[^\s\0@"']{0,99})??)@""",
    rf"(?i:[?&](?:[\w-]{{0,20}}signature|sig|key))={_BARE}",
    r"(?<![\w.-])sig=(?P<bare>[A-Za-z0-9%+/]{40,}+=?)",  # It can come first in a SAS token.
    r"""(?<![^\s\0])(?:-[uU][ \0]?|--(?:proxy-)?user[ =\0])\\?["']?(?P<user>[\w.@-]+):(?!//)"""
    r"""(?P<bare>[^\s\0"'\\]+)""",
    r"(?<=\0)(?i:authorization): *\w+ (?P<bare>[^\0\n]+)(?=\0|$)",
    r"(?<![^\0])--auth\0[^\0:-][^\0:]*\0(?!-)(?P<bare>[^\0]+)",
    rf"(?:\bwandb[ \0]login(?:[ \0]--relogin)?|\bsshpass[ \0]-p)[ \0](?!-){_VALUE}",
    rf"\b(?:mysql(?:dump|admin)?|mariadb)(?:[ \0][^\n|;]{{0,200}}?)?[ \0]-p{_VALUE}",
    rf"\bdocker[ \0]login(?:[ \0][^\n|;]{{0,200}}?)?[ \0]-p[ \0]{_VALUE}",
)
# The value is secret if it looks generated. A URL may hold a token in place of a user name.
_BEARERS = (r"://(?P<bare>[\w-]+):?(?:x-oauth-basic)?@", r"\bBearer (?P<bare>[\w+/=-]+)")
_MAY_HOLD_ONE = re.compile(
    rf"{_HINTS}|bearer|login|mysql|mariadb|sig(?:nature)?=|://[^\s@]{{0,999}}@|-u"
).search
is_an_example = re.compile(
    r"(?i)(?:my|the|some|test|fake|dummy)?[_-]?(?:pass(?:word|wd)?|pwd?|secret|token|key|foo|bar)"
    r"|test(?:ing)?|dummy|fake|.{1,3}"
    r"|#[0-9a-f]{6}|0x[0-9a-f]{1,16}u?l*"  # a colour or a number
    r"|.*(?:your|example|change_?me|xxx|\.\.\.|\$\{|\{\w*\}).*"
).fullmatch
_IS_CODE = re.compile(r"[A-Za-z_]\w*[_.][\w.]*[,)]*|.*[(\[].*|\w+[,)]+").fullmatch
_SHORTEST_IN_SOURCE = 6
_LONGEST_LINE_TO_REMEMBER = 1000


def find_secrets(text: str, *, in_source: bool = False, by_line: bool = False) -> Iterator[Span]:
    """Yield (start, end) of each secret. With `in_source`, values must also look like passwords."""
    yield from find_tokens(text)
    start = 0
    for line in text.split("\n") if in_source or by_line else [text]:
        if _MAY_HOLD_ONE(line.lower()):
            is_remembered = by_line and len(line) <= _LONGEST_LINE_TO_REMEMBER
            spans = _in_printed_line(line) if is_remembered else _in_line(line, in_source)
            yield from ((start + at, start + end) for at, end in spans)
        start += len(line) + 1


@lru_cache(maxsize=2**15)
def _in_printed_line(line: str) -> tuple[Span, ...]:
    """Find the secrets in a line. This is cached, as a command's output is searched repeatedly."""
    return tuple(_in_line(line, False))


def _in_line(line: str, in_source: bool) -> Iterator[Span]:
    for form in (*_VARIABLES, *_SETTINGS, *_LOGINS, *_BEARERS):
        # As lookaheads they may overlap, so that a setting is found inside another's value.
        for found in _lookahead(form).finditer(line):
            parts = found.groupdict()
            group = "bare" if parts.get("quoted") is None else "quoted"
            value = parts[group]
            if form in _BEARERS:
                is_secret = looks_generated(value)
            elif form in _LOGINS:
                # `-u 1000:1001` and `-u root:root` name a user and a group.
                user = parts.get("user") if line[found.start()] == "-" else None
                is_a_group = bool(user) and (value == user or f"{user}{value}".isdigit())
                is_secret = not (is_a_placeholder(value) or is_a_group)
            else:
                is_secret = is_a_secret(parts["name"], value)
            if is_secret and in_source:
                is_secret = not is_an_example(value) and value != parts.get("user")
                is_in_a_query = line[found.start()] in "?&"
                if is_secret and (form in _SETTINGS or is_in_a_query):
                    is_secret = _looks_like_a_password(value, is_quoted=group == "quoted")
            if is_secret:
                yield found.span(group)


@cache
def _lookahead(form: str) -> re.Pattern[str]:
    """Compile the regex `form` as a lookahead, so that its matches may overlap.

    This is done on first use, since many runs have no text that needs these patterns.
    """
    return re.compile(f"(?={form})")


def _looks_like_a_password(value: str, *, is_quoted: bool) -> bool:
    if len(value) < _SHORTEST_IN_SOURCE or " " in value or "://" in value:
        return False
    return looks_generated(value) or (
        mixes_letters_and_digits(value) and (is_quoted or not _IS_CODE(value))
    )


def find_tokens(text: str) -> Iterator[Span]:
    for key in _PRIVATE_KEY.finditer(text):
        yield key.start(1), key.start(1) + len(key[1].rstrip("\\nr\"', \r\n"))
    # Most code has no long random word, and then detect-secrets need not be imported.
    words = [word for word in _LONG_WORD.finditer(text) if _may_be_a_token(word[0])]
    joined = " ".join(word[0] for word in words)
    for form in _forms() if words else ():
        if form.search(joined):
            for found in (found for word in words for found in form.finditer(text, *word.span())):
                rest = _REST_OF_A_TOKEN.match(text, found.end())
                if rest and _STARTS_A_WORD(text, found.start()):
                    yield found.start(), rest.end()


def _may_be_a_token(word: str) -> bool:
    """Whether `word` looks random and is more than a path of short names, such as a temp folder."""
    is_long = len(word) >= _SHORTEST_BASE64_KEY or bool(_HAS_A_LONG_PART(word))
    return is_long and bool(_IS_UNLIKE_A_NAME(word))


@cache
def _forms() -> list[re.Pattern[str]]:
    """Return regexes for known token formats, mostly from the detect-secrets library.

    Only its patterns are used, because its detectors' methods may send a token over the network.
    """
    forms, show_warning = [re.compile(_MORE_FORMS)], warnings.showwarning
    for detector in _DETECTORS:
        module, _, name = detector.partition(".")
        forms += getattr(import_module(f"detect_secrets.plugins.{module}"), name).denylist
    # Importing detect-secrets redirects all warnings to a silent log, so undo that.
    if warnings.showwarning is not show_warning:
        logging.captureWarnings(False)
    return forms
