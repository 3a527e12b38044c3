"""Adding, listing and removing the retention rules that every gc of a store obeys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from cas_manifest.errors import InvalidInputError
from cas_manifest.graph.roots import check_keep_last, retained_by
from cas_manifest.store.collector import outwait_collector, refuse_inside_a_write
from cas_manifest.store.opening import as_store
from cas_manifest.store.rules import RetentionRule, change_rules, read_rules
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import check_tag_name
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.text import Report, TextTable
from cas_manifest.support.waiting import whoami


@public
@dataclass(frozen=True)
class RetainReport(Report):
    """A stored rule, and the versions that it covers, as {`tag~N`: id}."""

    rule: RetentionRule
    kept: Mapping[str, str]
    gone: Mapping[str, str]
    """The versions that are no longer in the store. The rule keeps one that is copied back."""

    def table(self) -> TextTable:
        states = {"kept": self.kept, "gone": self.gone}
        rows = [(name, state, ids[name]) for state, ids in states.items() for name in ids]
        return ("version", "state", "id"), rows


@public
class Retention:
    """A store's retention rules. Each keeps versions of the tags that match a pattern from gc.

    Rules only add up: a version stays while any rule covers it, even if its tag was deleted.
    """

    def __init__(self, fs: HashFS) -> None:
        self._store = as_store(fs)

    def __repr__(self) -> str:
        return f"Retention({self._store!r})"

    def rules(self) -> list[RetentionRule]:
        """Return the rules, oldest first."""
        self._store.refresh()
        return read_rules(self._store)

    def add(
        self,
        pattern: str,
        *,
        last: int | None = None,
        duration: timedelta | None = None,
        forever: bool = False,
    ) -> RetainReport:
        """Store a rule for the tags that match `pattern`, such as `prod/*`.

        It keeps the `last` different values of each, counting the present one; each value until
        `duration` after the tag left it; or every value `forever`. The first rule raises the store
        to format 3. If gc is running, this waits for it to end.
        """
        if not (rule := self._rule(pattern, last, duration, forever)):
            raise InvalidInputError("Say what the rule keeps: give last, duration or forever.")
        return add_rule(self._store, rule)

    def remove(
        self,
        pattern: str,
        *,
        last: int | None = None,
        duration: timedelta | None = None,
        forever: bool = False,
    ) -> list[RetentionRule]:
        """Remove the rules with exactly this pattern, or only the one described. Return them.

        What they kept stays for gc's grace period.
        """
        store, only = self._store, self._rule(pattern, last, duration, forever)
        going = [rule for rule in self.rules() if rule.pattern == pattern and only in (None, rule)]
        if not going:
            raise InvalidInputError(
                f"{store.location} has no rule {only or repr(pattern)}. `casm retain` lists them."
            )
        with store.transaction(sync=True) as tx:
            tx.missing(version.id for version in retained_by(store, going))  # Restarts the grace.
            change_rules(store, lambda rules: [rule for rule in rules if rule not in going])
        return going

    def _rule(
        self, pattern: str, last: int | None, duration: timedelta | None, forever: bool
    ) -> RetentionRule | None:
        """Check the arguments, and return the rule that they describe. None for a bare pattern."""
        check_tag_name(pattern, self._store.layout)
        if last is not None:
            check_keep_last(last, "last")
        if duration is not None and not (
            isinstance(duration, timedelta) and duration > timedelta()
        ):
            raise InvalidInputError(f"duration must be a timedelta above zero, not {duration!r}.")
        if forever and (last or duration):
            raise InvalidInputError("A rule that keeps all forever takes no last or duration.")
        if not (last or duration or forever):
            return None
        seconds = duration.total_seconds() if duration else None
        return RetentionRule(pattern, last, seconds, bool(forever), whoami(), datetime.now(UTC))


def add_rule(store: Store, rule: RetentionRule) -> RetainReport:
    """Store `rule` unless an equal one is there, and find which of its versions are present."""
    refuse_inside_a_write(store, "A rule cannot be added inside a write to the same store.")
    store.refresh()
    store.raise_to_format_3()  # First, so that no earlier release ever passes over a rule.
    with store.transaction(sync=True) as tx:
        change_rules(store, lambda rules: rules if rule in rules else [*rules, rule])
        # Asking for them makes a running gc spare them.
        tx.missing(version.id for version in retained_by(store, [rule]))
    # A gc that began earlier may know nothing of the rule, so only its end shows what is left.
    outwait_collector(store, f"The rule {rule} is stored. Add it again to see what it has kept.")
    versions = {version.name: version.id for version in retained_by(store, [rule])}
    present = store.objects.find(set(versions.values()))
    gone = {name: value for name, value in versions.items() if value not in present}

    # From now on, any other version that is absent has been lost, and gc and verify say so.
    def checked(stored: RetentionRule) -> RetentionRule:
        is_new = stored == rule and stored.gone is None
        return replace(stored, gone=frozenset(gone.values())) if is_new else stored

    with store.transaction():
        rules = change_rules(store, lambda rules: list(map(checked, rules)))
    if rule not in rules:
        raise InvalidInputError(f"Someone removed the rule {rule} while it was being added.")
    kept = {name: value for name, value in versions.items() if value in present}
    return RetainReport(rules[rules.index(rule)], kept, gone)
