"""The file of a store's retention rules. Every change to it is one conditional write."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime

from cas_manifest.errors import FormatError
from cas_manifest.store.base import BaseStore
from cas_manifest.store.config import RULES, WITH_RULES
from cas_manifest.store.swapping import Swapper
from cas_manifest.store.tags.files import TagEvent
from cas_manifest.support.pickles import public

_SECONDS_OF_TOLERATED_SKEW = 5
_UNITS = {"d": 86_400, "h": 3600, "m": 60}


@public
@dataclass(frozen=True)
class RetentionRule:
    """Keeps versions of each tag that matches `pattern`, even after the tag is deleted.

    A version stays if it is among the tag's `last` different values, if it was the tag's value
    within so many `seconds`, or `forever`. Two rules that keep the same are equal.
    """

    pattern: str
    last: int | None
    seconds: float | None
    forever: bool
    by: str = field(compare=False)
    time: datetime = field(compare=False)
    gone: frozenset[str] | None = field(default=None, compare=False)
    """The versions that were absent when the rule was added. None until that has been checked."""

    def __str__(self) -> str:
        """The rule as the arguments of `casm retain`, such as `'prod/*' --last 5`."""
        words = [shlex.quote(self.pattern)]
        if self.last:
            words.append(f"--last {self.last}")
        if seconds := self.seconds:
            unit = next((unit for unit in _UNITS if seconds % _UNITS[unit] == 0), "s")
            words.append(f"--for {seconds / _UNITS.get(unit, 1):.15g}{unit}")
        return " ".join([*words, "--forever"] if self.forever else words)


def read_rules(store: BaseStore) -> list[RetentionRule]:
    """Return the rules, oldest first. Refresh the store first, as its format says whether to look.

    Raise if any rule cannot be understood, since it could keep anything.
    """
    return _read(store)[0] if store.may_have_rules else []


def change_rules(
    store: BaseStore, change: Callable[[list[RetentionRule]], list[RetentionRule]]
) -> list[RetentionRule]:
    """Replace the rules with `change(rules)`, and return the result.

    `change` is called again if another writer came first or the server's answer was lost, so
    applying it twice must do no more than applying it once.
    """
    swapper = Swapper(store.backend, RULES, "the list of retention rules")
    while True:
        rules, version = _read(store)
        data = _encode(changed := change(rules))
        if data == _encode(rules) or swapper.swap(data, version):
            return changed


def dated_by_store(store: BaseStore, event: TagEvent) -> TagEvent:
    """Give a new event the store's time, if the store has rules and this machine's clock is slow.

    A rule counts from the time of an event, so an early date would let a version go too soon.
    """
    if store.format >= WITH_RULES:
        now = store.objects.now()
        if now - event.time.timestamp() > _SECONDS_OF_TOLERATED_SKEW:
            return event._replace(time=datetime.fromtimestamp(now, UTC))
    return event


def _encode(rules: list[RetentionRule]) -> bytes:
    def entry(rule: RetentionRule) -> dict[str, object]:
        gone = None if rule.gone is None else sorted(rule.gone)
        return asdict(rule) | {"time": rule.time.isoformat(), "gone": gone}

    return json.dumps({"rules": list(map(entry, rules))}).encode()


def _read(store: BaseStore) -> tuple[list[RetentionRule], object]:
    """Return the rules, and their file's version token for `Backend.swap`."""
    if (content := store.backend.read(RULES)) is None:
        return [], None
    try:
        document, rules = json.loads(content.data), []
        known = {part.name for part in fields(RetentionRule)}
        if unknown := (document.keys() - {"rules"}) | (set().union(*document["rules"]) - known):
            raise ValueError(f"it has the unknown key {min(unknown)!r:.60}")
        if not isinstance(document["rules"], list):
            raise ValueError("it has no list of rules")
        for entry in document["rules"]:
            gone = None if entry["gone"] is None else frozenset(entry["gone"])
            parsed = {"time": datetime.fromisoformat(entry["time"]), "gone": gone}
            if not _is_sound(rule := RetentionRule(**entry | parsed)):
                raise ValueError("a rule has a wrong value")
            rules.append(rule)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"The retention rules in {store.location} are damaged, or from a later release "
            f"({error}). Upgrade cas-manifest, restore {RULES} from a backup, or remove it and add "
            "the rules again before the next gc."
        ) from error
    return rules, content.version


def _is_sound(rule: RetentionRule) -> bool:
    last, seconds = rule.last, rule.seconds
    return (
        all(isinstance(text, str) for text in (rule.pattern, rule.by, *(rule.gone or ())))
        and (last is None or (type(last) is int and last > 0))
        and (seconds is None or (type(seconds) in (int, float) and 0 < seconds < math.inf))
        and rule.forever is (last is None and seconds is None)
    )
