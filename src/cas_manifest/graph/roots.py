"""The roots: the objects that gc keeps, with their closures. `why` and `du` use them too."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from datetime import timedelta
from typing import NamedTuple

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.names import matches
from cas_manifest.store.base import BaseStore
from cas_manifest.store.collector import Survey
from cas_manifest.store.rules import RetentionRule, read_rules
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import TagEvent, own_events, readable_tags
from cas_manifest.store.tags.history import histories, values_of
from cas_manifest.support.parallel import map_parallel

DEFAULT_GRACE = timedelta(days=7)


class Version(NamedTuple):
    """A present or earlier value of a tag that a retention rule covers. It may be absent."""

    rule: RetentionRule
    tag: str
    back: int
    """The N of `tag~N`, which is 0 for the present value."""
    id: str

    @property
    def name(self) -> str:
        return f"{self.tag}~{self.back}" if self.back else self.tag

    @property
    def must_be_present(self) -> bool:
        """Whether its absence would be a loss, and not the work of a gc before the rule."""
        return self.rule.gone is not None and self.id not in self.rule.gone


class Roots(NamedTuple):
    """A snapshot of the tags, the rules and the ids in use. gc keeps all that these reach."""

    tags: dict[str, str]
    in_use: Set[str]
    """The ids that writers are using now."""
    used: Set[str]
    """The ids in `in_use`, plus those reused or untagged within gc's grace period."""
    versions: list[Version]
    """What the retention rules keep."""

    @classmethod
    def read(
        cls, survey: Survey, read_tags: Callable[[BaseStore], dict[str, str]] = readable_tags
    ) -> "Roots":
        # Read the tags last. A writer that moves a tag in between marks the old target as used, so
        # that target is not missed.
        in_use, used = survey.read_protected_ids()
        store = survey.store
        return cls(read_tags(store), in_use, used, retained_by(store, now=survey.now))


def retained_by(
    store: BaseStore, rules: Sequence[RetentionRule] | None = None, now: float | None = None
) -> list[Version]:
    """Return the versions that `rules` cover at `now`. By default, both are the store's own."""
    if not (rules := read_rules(store) if rules is None else rules):
        return []
    now = store.objects.now() if now is None else now
    tags = histories(store, lambda name: any(matches(name, rule.pattern) for rule in rules))
    return [
        version
        for rule in rules
        for name in sorted(tags)
        if matches(name, rule.pattern)
        for version in _covered(rule, name, tags[name], now)
    ]


def _covered(
    rule: RetentionRule, tag: str, history: Sequence[TagEvent], now: float
) -> Iterator[Version]:
    """Yield the different values in a tag's `history` that `rule` covers, newest first."""
    own = own_events(reversed(history))
    backs: dict[str, int] = {}
    ends: dict[str, float] = {}
    back, next_time = int(bool(own) and own[0].id is None), math.inf
    for event in own:
        time = event.time.timestamp()
        if event.id:
            backs.setdefault(event.id, back)
            # Writers' clocks may differ, and a value cannot have ended before it began.
            ends[event.id] = max(time, next_time, ends.get(event.id, time))
            back += 1
        next_time = time
    for rank, value in enumerate(backs):
        is_recent = rule.seconds is not None and ends[value] + rule.seconds > now
        if rule.forever or rank < (rule.last or 0) or is_recent:
            yield Version(rule, tag, backs[value], value)


def retained(store: Store, tags: Collection[str], keep_last: int) -> dict[tuple[str, int], str]:
    """Return {(tag, N): id} for each old value `tag~N` that gc's `keep_last` protects."""
    check_keep_last(keep_last)

    def earlier(name: str) -> list[tuple[tuple[str, int], str]]:
        latest: dict[str | None, int] = {}
        for back, value in enumerate(values_of(store, name, keep_last)):
            latest.setdefault(value, back)
        return [((name, latest[value]), value) for value in list(latest)[1:keep_last] if value]

    found = map_parallel(earlier, list(tags) if keep_last > 1 else [], store.objects.workers)
    return dict(pair for pairs in found for pair in pairs)


def check_grace(grace: object) -> None:
    if not isinstance(grace, timedelta) or grace < timedelta(0):
        raise InvalidInputError(f"grace must be a timedelta of zero or more, not {grace!r}.")


def check_keep_last(keep_last: object, name: str = "keep_last") -> None:
    if type(keep_last) is not int or keep_last < 1:
        raise InvalidInputError(f"{name} must be a whole number from 1 up, not {keep_last!r}.")
