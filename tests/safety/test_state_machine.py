"""Random sequences of everything, on two stores, against a model that is a few dicts."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from cas_manifest import Tags, collect_garbage, copy_closure, verify
from cas_manifest.errors import (
    IntegrityError,
    MissingObjectError,
    UnknownTagError,
    UnsafeCollectionError,
)
from tests.safety.packed_world import built_in_blob, content, shrink_chunks
from tests.support.artifacts import NO_GRACE, blob, id_of, ids_in, item, overwrite
from tests.support.memory_backend import memory_store, remote_memory_store

sides = st.integers(0, 1)
names = st.sampled_from(["a", "b"])
picks = st.integers(0, 7)


@dataclass
class Model:
    """One store: whether each present object is sound, and the tags."""

    sound: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)


@contextmanager
def failing_if(condition, *errors):
    if condition:
        with pytest.raises(errors):
            yield
    else:
        yield


class TwoStores(RuleBasedStateMachine):
    def __init__(self, stores):
        super().__init__()
        self.stores, self.models = stores, [Model(), Model()]
        self.children, self.data = {}, {}

    def pick(self, number):
        """Any object that either store ever had, counting from the newest."""
        return list(self.data)[-1 - number % len(self.data)]

    def survey(self, model, roots):
        """What the roots reach, and which of that is missing and which corrupt."""
        reached, pending = set(), list(roots)
        while pending:
            reached.add(each := pending.pop())
            if model.sound.get(each):
                pending += set(self.children[each]) - reached
        missing = reached - model.sound.keys()
        return reached, missing, {each for each in reached - missing if not model.sound[each]}

    def learn(self, data, children=()):
        self.data[id_of(data)], self.children[id_of(data)] = data, children
        return id_of(data)

    @initialize()
    def start_with_one_artifact_in_both(self):
        self.put(0, 0)
        self.dump(0, [0])
        self.tag(0, "a", 0)
        self.copy(0, "a")

    @rule(side=sides, number=picks)
    def put(self, side, number):
        data = b"blob %d" % number
        assert blob(self.stores[side], data) == self.learn(data)
        self.models[side].sound[id_of(data)] = True

    @rule(side=sides, numbers=st.lists(picks, min_size=1, max_size=2))
    def dump(self, side, numbers):
        model, parts = self.models[side], list(map(self.pick, numbers))
        fields = {"name": "x", "parts": [{"hash_str": each} for each in parts]}
        with failing_if(set(parts) - model.sound.keys(), MissingObjectError):
            written = item(self.stores[side], "x", *parts)
            assert written == self.learn(
                json.dumps({"class": "Item", "value": fields}).encode(), parts
            )
            model.sound[written] = True

    @rule(side=sides, name=names, number=picks)
    def tag(self, side, name, number):
        model, target = self.models[side], self.pick(number)
        with failing_if(target not in model.sound, MissingObjectError):
            Tags(self.stores[side])[name] = target
            model.tags[name] = target

    @rule(side=sides, name=names)
    def untag(self, side, name):
        with failing_if(self.models[side].tags.pop(name, None) is None, UnknownTagError):
            del Tags(self.stores[side])[name]

    @rule(side=sides, name=names)
    def copy(self, side, name):
        source, destination = self.models[side], self.models[1 - side]
        if name not in source.tags:
            return
        reached, missing, corrupt = self.survey(source, [source.tags[name]])
        with failing_if(missing or corrupt, MissingObjectError, IntegrityError):
            report = copy_closure(self.stores[side], self.stores[1 - side], name, force=True)
            assert report.copied == {each for each in reached if not destination.sound.get(each)}
            destination.sound |= dict.fromkeys(reached, True)
            destination.tags[name] = source.tags[name]

    @rule(side=sides, allow_missing=st.booleans())
    def gc(self, side, allow_missing):
        model = self.models[side]
        reached, missing, corrupt = self.survey(model, model.tags.values())
        unsure = not model.tags or corrupt or (missing and not allow_missing)
        with failing_if(unsure, UnsafeCollectionError):
            report = collect_garbage(self.stores[side], grace=NO_GRACE, allow_missing=allow_missing)
            assert report.garbage == model.sound.keys() - reached
            model.sound = dict.fromkeys(reached - missing, True)

    @rule(side=sides, number=picks, truncate=st.booleans())
    def damage(self, side, number, truncate):
        model, victim = self.models[side], self.pick(number)
        if truncate and victim in model.sound:
            overwrite(self.stores[side], victim, self.data[victim][:-1])
            model.sound[victim] = False
        else:
            self.stores[side].delete(victim)
            model.sound.pop(victim, None)

    @rule(side=sides)
    def repair(self, side):
        model, donor = self.models[side], self.models[1 - side]
        before = {each for each, sound in model.sound.items() if sound}
        while True:
            _, missing, corrupt = self.survey(model, [*model.sound, *model.tags.values()])
            if not (mendable := [each for each in missing | corrupt if donor.sound.get(each)]):
                break
            model.sound |= dict.fromkeys(mendable, True)
        report = verify(self.stores[side], repair_from=self.stores[1 - side])
        assert report.repaired == {each for each, sound in model.sound.items() if sound} - before

    @invariant()
    def the_stores_agree_with_the_models(self):
        for store, model in zip(self.stores, self.models, strict=True):
            assert ids_in(store) == model.sound.keys()
            assert {name: ref.hash_str for name, ref in Tags(store).items()} == model.tags
            report = verify(store)
            expected = self.survey(model, [*model.sound, *model.tags.values()])[1:]
            assert (report.missing, report.corrupt) == expected


class TwoPackedStores(TwoStores):
    """Blobs lie in packs, and some share chunks. Only manifests are truncated."""

    @rule(side=sides, number=picks)
    def put(self, side, number):
        data = content(["a", "AB", "b", "AC", "CB", "A", "ABC", "c"][number])
        assert built_in_blob(self.stores[side], data) == self.learn(data)
        self.models[side].sound[id_of(data)] = True

    @rule(side=sides, number=picks, truncate=st.booleans())
    def damage(self, side, number, truncate):
        super().damage(side, number, truncate and bool(self.children[self.pick(number)]))


def test_a_packed_folder_and_bucket_agree_with_the_same_model(make_store, monkeypatch):
    def machine():
        return TwoPackedStores([make_store("packed"), remote_memory_store(packed=True)])

    shrink_chunks(monkeypatch)
    examples = settings.default.max_examples // 2
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("memory", 1.5), ("s3", 0.05)])
def test_a_folder_and_a_bucket_agree_with_a_simple_model(make_store, kind, share):
    def machine():
        return TwoStores([make_store(), memory_store() if kind == "memory" else make_store(kind)])

    examples = int(share * settings.default.max_examples)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
