"""Carrying a store's retention rules to its mirror, with the versions that they keep."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from cas_manifest.graph.names import Resolved, matches
from cas_manifest.graph.roots import Version, retained_by
from cas_manifest.operations.copy import refused_by
from cas_manifest.operations.retain import Retention, add_rule
from cas_manifest.operations.tag import TagMove
from cas_manifest.store.rules import RetentionRule
from cas_manifest.store.store import Store
from cas_manifest.store.tags.files import KEEPER, read_tag, readable_tags
from cas_manifest.store.tags.history import histories
from cas_manifest.support.text import some_of
from cas_manifest.support.waiting import log


@dataclass
class RuleMirror:
    """The rules that a mirror brings to `target`, and their versions that `origin` has."""

    origin: Store
    target: Store
    rules: Sequence[RetentionRule] = ()
    versions: list[Version] = field(default_factory=list)
    now: float = 0

    @classmethod
    def read(cls, origin: Store, target: Store, restore_erased: bool) -> "RuleMirror":
        if not (rules := Retention(origin).rules()):
            return cls(origin, target)
        now = origin.objects.now()
        covered = retained_by(origin, rules, now)
        ids = {version.id for version in covered}
        present = origin.objects.find(ids)
        absent = origin.objects.absences.read(among=ids).keys() - present.keys()
        absent |= refused_by(target, restore_erased)
        # A lost version stays in the list, so that the copy reports it.
        versions = [
            version
            for version in covered
            if version.must_be_present or version.id in present
            if version.id not in absent and not version.tag.startswith(KEEPER)
        ]
        return cls(origin, target, rules, versions, now)

    def deleted_tags(self, live: Collection[str], force: bool) -> list[TagMove]:
        """Return moves that copy the histories of the retained tags that are not among `live`.

        A mirror deletes no tag. So one that it still has moves to the last value at the source.
        """
        names, moves = {version.tag for version in self.versions}.difference(live), []
        for name, events in histories(self.origin, names.__contains__).items() if names else ():
            if read_tag(self.target, name).id:
                while len(events) > 1 and (events[-1].id is None or events[-1].is_history_only):
                    events = events[:-1]
            root = Resolved(events[-1].id or "", name, events)
            moves.append(move := TagMove(self.origin, self.target, root, force))
            move.history = events
        return moves

    def finish(self, failed: Collection[str]) -> dict[str, str]:
        """Add the rules at the target. Return {version: why} for any that it still would not keep.

        Tags and ids in `failed` have been reported already.
        """
        target = self.target
        if not self.rules:
            return {}
        checked = [rule for rule in Retention(target).rules() if rule.gone is not None]
        for rule in self.rules:
            if rule not in checked:
                add_rule(target, replace(rule, gone=None))
        kept = {version.id for version in retained_by(target, now=self.now)}
        kept = set(target.objects.find(kept.union(readable_tags(target).values())))
        return {
            version.name: f"The rule {version.rule} keeps {version.name}, but not in "
            f"{target.location}, where that tag has another history. To keep it there, give "
            f"{version.id} a tag there."
            for version in self.versions
            if not (version.id in kept or version.id in failed or version.tag in failed)
        }


def warn_of_rules_left(origin: Store, target: Store, tags: Collection[str]) -> None:
    """Say which rules cover some of `tags` at the source only."""
    rules = Retention(origin).rules()
    rules = [rule for rule in rules if any(matches(tag, rule.pattern) for tag in tags)]
    there = Retention(target).rules() if rules else []
    if left := [str(rule) for rule in rules if rule not in there]:
        log.warning(
            "Only a copy of all tags (--all) brings these retention rules, and the earlier "
            "versions that they keep: %s.",
            some_of(left),
        )
