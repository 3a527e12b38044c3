"""Reading the YAML, JSON and TOML files that `casm run --params` records as parameters."""

import base64
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, LimitError
from cas_manifest.masking.secrets import Secrets
from cas_manifest.queries.path_states import content_state
from cas_manifest.store.store import Store
from cas_manifest.support.disk import explain
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log

_MOST_BYTES = 256 * 1024
_MOST_EXPANDED = 4 * _MOST_BYTES


class ParamFile(NamedTuple):
    path: str
    text: str
    values: dict[str, Any]
    has_a_secret: bool
    state: str
    """The file's hash. If the file has a secret, it is an HMAC whose key only this machine has."""


def read_param_file(store: Store, path: str) -> ParamFile:
    if not (parse := _PARSERS.get(os.path.splitext(path)[1].lower())):
        raise InvalidInputError(f"{path} must end in .yaml, .yml, .json or .toml, for its format.")
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise explain(error, "read", path) from None
    if len(data) > _MOST_BYTES:
        raise LimitError(f"{path} is over 256 KiB. Give data as an input, with --in or --ref.")
    try:
        values = _plain(parse(text := data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as that.") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply, or holds itself.") from None
    except ValueError as error:
        raise InvalidInputError(f"Cannot read the parameters in {path}: {error}.") from None
    if not isinstance(values, dict):
        raise InvalidInputError(f"{path} must hold names with their values.")
    secrets = Secrets()
    is_secret = str(secrets.in_value(values)) != str(values) or bool(secrets.find_in_source(text))
    state = content_state(path, store.layout.id_of(data), private=is_secret)
    return ParamFile(path, text, values, is_secret, state)


def parse_values(path: str, data: bytes) -> Any:
    """Parse a file by its extension, or else as YAML. Raise `ValueError` if it is malformed."""
    parse = _PARSERS.get(os.path.splitext(path)[1].lower(), _parse_yaml)
    return _plain(parse(data.decode("utf-8-sig")))


def with_files(params: Mapping[str, Any], files: Iterable[ParamFile]) -> dict[str, Any]:
    """Merge the files' values into `params`. A clashing value is nested under its file's path."""
    merged = dict(params)
    for file in files:
        taken = {
            name: value
            for name, value in file.values.items()
            if not name or (name in merged and str(merged[name]) != str(value))
        }
        merged = file.values | merged
        if taken:
            merged.pop("", None)
            if merged.setdefault(file.path, taken) is not taken:
                raise InvalidInputError(f"A parameter is named {file.path}, as its file is.")
            message = "%s has another value for %s, which is recorded under the file's name."
            log.warning(message, file.path, some_of(list(map(repr, taken))))
    return merged


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _object((_key(key), _plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return list(map(_plain, sorted(value, key=str) if isinstance(value, set) else value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else value


def _key(key: Any) -> str:
    return plain if isinstance(plain := _plain(key), str) else json.dumps(plain)


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.80} occurs twice")
        found[key] = value
    return found


def _parse_yaml(text: str) -> Any:
    """Parse YAML 1.2, in which `1e-3` is a number and `no` is text."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class Constructor(SafeConstructor):
        """Keeps a custom YAML tag as data: `!ref x` becomes {"!ref": "x"}."""

    def tagged(constructor: Any, _: str, node: Any) -> dict[str, Any]:
        construct = getattr(constructor, f"construct_{node.id}")
        return {node.tag: construct(node) if node.id == "scalar" else construct(node, deep=True)}

    Constructor.add_multi_constructor("", tagged)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Constructor
    try:
        if (node := yaml.compose(text)) is None:
            return {}
        if _expanded_size(node, {}) > _MOST_EXPANDED:
            raise ValueError("its aliases expand to over 1 MiB")
        return yaml.constructor.construct_document(node)
    except YAMLError as error:
        # The whole message would quote lines and values, which may be secret.
        problem = str(getattr(error, "problem", None) or getattr(error, "reason", "no YAML"))
        mark = getattr(error, "problem_mark", None)
        where = f", in line {mark.line + 1}" if mark else ""
        raise ValueError(problem.partition(" with value ")[0] + where) from None
    except (TypeError, KeyError, AssertionError, OverflowError):
        raise ValueError("a value does not fit its tag, or a key is a mapping") from None


def _expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """How large a node is with each alias written out. Each node is measured only once."""
    if id(node) not in sizes:
        if node.id == "scalar":
            sizes[id(node)] = 1 + len(node.value)
        else:
            pairs = node.value if node.id == "mapping" else [node.value]
            sizes[id(node)] = 1 + sum(
                _expanded_size(part, sizes) for pair in pairs for part in pair
            )
    return sizes[id(node)]


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_object),
    ".toml": tomllib.loads,
}
