"""What a run does differently when the ranks of torchrun share it."""

import json
import platform
import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from cas_manifest.errors import CasError, InvalidInputError, TagConflictError, UnreachableError
from cas_manifest.format.manifest import find_links
from cas_manifest.models.encoding import adapter_for, encode_value
from cas_manifest.operations.tag import Tags
from cas_manifest.provenance.draft import Result, RunDraft
from cas_manifest.provenance.manifests import Run, Shards
from cas_manifest.provenance.ranks import merging
from cas_manifest.provenance.ranks.group import Group
from cas_manifest.provenance.ranks.launcher import own_rank, require_torchrun, world_size
from cas_manifest.provenance.tracking import Tracker
from cas_manifest.queries.dependencies import digest
from cas_manifest.ref import Ref
from cas_manifest.store.lease import Lease
from cas_manifest.store.store import Store

SECONDS_TO_MEET = 5.0
"""How long after it opens a run a rank waits for late ranks, even if the run ends sooner."""
SECONDS_TO_MEET_FOR_A_SHARD = 60.0
_NAMES_A_RANK = re.compile(r"(.*[_.-])?(rank|process_index|device|gpu)(_id)?").fullmatch
_OPTIONS = "Pass distributed=True to require one run, or distributed=False for a run each."

_open_steps: set[str] = set()
_unshared_steps: set[str] = set()
"""The steps that this rank last had to record alone, because the other ranks did not join."""


class Ranks:
    """Lets the processes (ranks) of torchrun record one run together. Elsewhere it does nothing."""

    def __init__(self, store: Store, draft: RunDraft, tracker: Tracker) -> None:
        self._store = store
        self._draft = draft
        self._tracker = tracker
        self._group: Group | None = None
        self._is_declared = False
        self._checkpoints: Counter[str] = Counter()

    def join(
        self,
        distributed: bool | None,
        stop_showing: Callable[[], object],
        record_failure: Callable[[BaseException], object],
    ) -> None:
        """Start to look for other ranks that open this run. With `distributed`, wait for them.

        A background thread calls the two functions. It calls `stop_showing` on every rank but 0,
        once all have joined, as rank 0 then shows the progress. It calls `record_failure` on rank 0
        when another rank raises, as rank 0's main thread may be stuck.
        """
        step, self._is_declared = self._draft.step, bool(distributed)
        if distributed:
            require_torchrun("distributed=True")
        # Runs that are open side by side under one name could be paired in the wrong order.
        is_ambiguous = step in _open_steps or threading.current_thread() != threading.main_thread()
        if world_size() == 1 or not (distributed or (distributed is None and not is_ambiguous)):
            return
        params = None if distributed else _without_ranks(self._draft.params)
        terms = digest(json.dumps([params, world_size()], sort_keys=True))
        group = Group(self._store, step, digest(step), terms)
        if group.rank:
            group.on_joining = stop_showing
        group.on_failure = record_failure
        try:
            group.start()
        except UnreachableError as error:
            if distributed:
                raise
            self._warn(str(error))
            return
        self._group = group
        _open_steps.add(step)
        if distributed:
            group.require_all(advice=" With distributed=True, all of them must.")

    def require_all(self) -> None:
        """Raise unless every rank shares this run, as it must for a shard to be saved."""
        require_torchrun("shard=True")
        if self._group:
            advice = " A shard needs all, with equal parameters or with distributed=True."
            self._group.require_all(SECONDS_TO_MEET_FOR_A_SHARD, advice)
        elif world_size() > 1:
            raise self._draft.error("is this rank's own. To save a shard, pass distributed=True.")

    def tag_checkpoint(self, tag: str, value: Ref, output: Ref) -> None:
        """Point `tag` at the checkpoint `output`. If several ranks do so, rank 0's wins.

        `value` is the data that `output` wraps. If ranks differ in it, warn, or raise with
        `distributed=True`. No rank waits for the others, since they may never save a checkpoint.
        """
        tags = Tags(self._store)
        self._checkpoints[tag] += 1
        if not (group := self._group) or (group.rank and not group.has_met(self._patience)):
            tags[tag] = output
            return
        own = f"{value.hash_str} {group.rank}"
        before = tags.get(tag) if group.rank else None
        try:
            first = group.first_of(f"{self._checkpoints[tag]} {tag}", own)
            is_claimed = group.is_claimed_by_rank_0(tag)
        except UnreachableError:
            first, is_claimed = own, True
        if group.rank == 0:
            tags[tag] = output
        elif first == own and not is_claimed:
            with suppress(TagConflictError):  # Rank 0 has come since, and its checkpoint stays.
                tags.compare_and_set(tag, before, output)
        if first.split()[0] != value.hash_str:
            self._object_to(f"has different values for the checkpoint {tag!r}. {merging.ADVICE}")

    def record(
        self,
        action: str,
        complete: Callable[[], RunDraft],
        commit: Callable[[RunDraft], Result],
    ) -> Result | None:
        """Merge the drafts of all ranks, have rank 0 `commit` them, and return the result.

        `complete` returns this rank's draft. If the ranks do not share the run, return None: the
        caller must then commit its own draft.
        """
        if not (group := self._meet()):
            return None

        def contribute() -> Any:
            # Rank 0 syncs only its own machine's disks before it sets a tag.
            with lease.transaction(), self._store.transaction(sync=group.rank > 0):
                part = encode_value(
                    merging.Contribution(complete(), platform.node(), self._tracker.names)
                )
                lease.add({link.id for link in find_links(part, self._store.layout.digest_length)})
            return part

        with closing(Lease(self._store)) as lease:
            answer = group.combine(action, contribute, lambda parts: self._decide(parts, commit))
        if "apart" in answer:
            self.close()
            if answer["apart"]:
                self._warn(f"It {answer['apart']}")
            if answer["has_equal_keys"]:  # A hit would give one rank the result of another.
                self._draft.cache = None
            return None
        if answer["problem"] and group.rank == 0:
            self._object_to(answer["problem"])
        hint, refs = answer["hint"], adapter_for(dict[str, Ref]).validate_python
        run = Run.model_validate(hint["fields"])
        if self._draft.cache and not run.cache and not run.checkpoint:
            warnings.warn(
                f"The step {run.step} runs every time: its ranks depend on different things."
                + ("" if self._is_declared else " distributed=True may let it be cached."),
                stacklevel=1,
            )
            self._draft.cache = None
        values, outputs = refs(hint["values"]), refs(answer["outputs"])
        return Result(hint["run"], run, values, outputs, hint, cached=bool(run.reused))

    def fail(self, error: BaseException) -> None:
        with suppress(CasError):  # The user must get `error`, and not a later one.
            if group := self._meet(warn=False):
                group.fail(error)

    @property
    def records_failure(self) -> bool:
        """Whether this process should record a failure. Read it after `fail` or `record`."""
        return not self._group or self._group.rank == 0

    def close(self) -> None:
        if self._group:
            _open_steps.discard(self._draft.step)
            self._group.close()
            self._group = None

    @property
    def _patience(self) -> float:
        """How many seconds to wait for the other ranks.

        The time halves with each step that they did not join. So a script that opens many runs on
        one rank only is not delayed for long.
        """
        if self._group and self._group.rank and self._group.meeting.room:
            return SECONDS_TO_MEET  # Rank 0 is known to have come.
        is_unshared = self._draft.step in _unshared_steps
        return 0 if is_unshared else SECONDS_TO_MEET * 0.5 ** len(_unshared_steps)

    def _meet(self, *, warn: bool = True) -> Group | None:
        """Decide finally whether the run is shared. Return the group if so, or else None."""
        group = self._group
        if not group:
            return None
        if group.has_met(self._patience, give_up=True):
            _unshared_steps.discard(self._draft.step)
            return group
        self.close()
        if not group.meeting.greeting:
            _unshared_steps.add(self._draft.step)
        if warn and group.obstacle:
            self._warn(str(group.obstacle))
        elif warn and group.meeting.saw_other_terms:
            self._warn("Its parameters differ from those of rank 0.")
        return None

    def _decide(self, encoded: list[Any], commit: Callable[[RunDraft], Result]) -> Any:
        parts = list(map(adapter_for(merging.Contribution).validate_python, encoded))
        drafts = [part.draft for part in parts]
        problem = merging.disagreement(drafts)
        must_share = self._is_declared or any(draft.shards for draft in drafts)
        if problem and must_share:
            raise self._draft.error(problem)
        work_apart = merging.has_outputs_of_its_own(drafts) or merging.has_tags_of_its_own(drafts)
        if work_apart and not must_share:
            keys = [json.dumps(draft.cache.known) for draft in drafts if draft.cache]
            return {"apart": problem, "has_equal_keys": len(set(keys)) < len(keys)}
        with self._store.transaction():
            result = commit(merging.merged(self._store, parts))
        return {"hint": result.hint, "outputs": encode_value(result.outputs), "problem": problem}

    def _object_to(self, problem: str) -> None:
        """Warn that ranks gave one tag different content. With `distributed=True`, raise."""
        if self._is_declared:
            raise self._draft.error(problem)
        warnings.warn(f"{self._draft.error(problem)} The lowest rank's is tagged.", stacklevel=1)

    def _warn(self, reason: str) -> None:
        start = f"Rank {own_rank()} records its own run of {self._draft.step!r}."
        warnings.warn(f"{start} {reason} {_OPTIONS}", stacklevel=1)


def own_shard(manifest: object, name: str) -> Ref:
    """Return this rank's shard of `manifest`. `name` is the input's name, for error messages."""
    require_torchrun("shard=True")
    if not isinstance(manifest, Shards):
        raise InvalidInputError(f"The input {name!r} was not saved with shard=True.")
    if len(manifest.shards) != world_size():
        raise InvalidInputError(
            f"The input {name!r} has the shards of {len(manifest.shards)} ranks, and this job has "
            f"{world_size()}. Load it without shard=True to get the Refs of all its shards."
        )
    return manifest.shards[own_rank()]


def _without_ranks(params: Any) -> Any:
    """Leave out the parameters that only say which rank this is, such as `local_rank`."""
    if not isinstance(params, dict):
        return params
    return {name: _without_ranks(item) for name, item in params.items() if not _NAMES_A_RANK(name)}
