"""A copy advances a tag, and never undoes what someone decided at the destination."""

import json
import uuid
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_manifest import Tags, copy_closure
from cas_manifest.errors import TagConflictError
from tests.support.artifacts import blob, id_of
from tests.support.command import casm, casm_json
from tests.support.memory_backend import memory_store


def move(store, *versions):
    for version in versions:
        if version is None:
            del Tags(store)["model"]
        else:
            Tags(store)["model"] = blob(store, b"v%d" % version)


def publish(source, destination, *versions):
    for version in versions:
        move(source, version)
        copy_closure(source, destination, "model")


def version_in(store):
    ref = Tags(store).get("model")
    return ref and int(store.open(ref).read()[1:])


def write_as_1_0_0(store, *versions):
    """The tag's file as that release left it, whether it copied the values or set them."""
    history = [
        {
            "id": version and blob(store, b"v%d" % version),
            "time": datetime.now(UTC).isoformat(),
            "by": "user@host",
            "token": uuid.uuid4().hex,
        }
        for version in versions
    ]
    data = json.dumps({"name": "model", "history": history}).encode()
    store.backend.write(".cas/tags/model", [data], len(data))


@pytest.mark.slow
@pytest.mark.parametrize("source_moves_on", [(), (3,), (1, 3)])
@pytest.mark.parametrize("decision", [1, None, 9])
def test_a_decision_at_the_destination_takes_force(local, store, decision, source_moves_on):
    publish(local, store, 1, 2)
    move(store, decision)
    move(local, *source_moves_on)
    for dry_run in (True, False):
        with pytest.raises(TagConflictError, match="set to" if decision else "deleted"):
            copy_closure(local, store, "model", dry_run=dry_run)
    assert version_in(store) == decision

    report = copy_closure(local, store, "model", force=True)
    assert report.replaced == ({"model": id_of(b"v%d" % decision)} if decision else {})
    assert version_in(store) == version_in(local)
    publish(local, store, 1, 4)  # once is enough
    assert version_in(store) == 4


def test_events_travel_by_way_of_a_third_store(local, store, make_store):
    between = make_store()
    publish(local, store, 1)
    move(local, 2, None, 1, 3)
    copy_closure(local, between, "model")
    assert copy_closure(between, store, "model").replaced == {"model": id_of(b"v1")}
    assert Tags(store).history("model") == Tags(local).history("model")[::4]  # those that it had
    publish(store, local, 4)


def test_a_stale_store_undoes_neither_an_advance_nor_a_forced_copy(local, store, make_store):
    behind, overruled = make_store(), make_store()
    publish(local, store, 1)
    copy_closure(local, behind, "model")
    publish(local, store, 2)
    move(store, 1)
    copy_closure(store, overruled, "model")
    copy_closure(local, store, "model", force=True)
    for stale in (behind, overruled):
        with pytest.raises(TagConflictError):
            copy_closure(stale, store, "model")
    move(overruled, 5)
    with pytest.raises(TagConflictError):
        copy_closure(overruled, store, "model")


def test_stores_that_came_to_one_value_apart_go_on_together(local, store):
    move(local, 1, 2, 1)
    move(store, 2, 1, 2, 1)
    assert not copy_closure(local, store, "model").replaced
    publish(local, store, 3)


def test_agreeing_with_a_rollback_by_chance_gives_no_right_to_undo_it(local, store, make_store):
    publish(local, store, 1, 2)
    move(store, 1)
    other = make_store()
    publish(other, store, 1)
    with pytest.raises(TagConflictError):
        publish(other, store, 2)
    move(other, 1)
    copy_closure(other, store, "model", force=True)
    publish(other, store, 3)


def test_a_rollback_by_hand_is_not_taken_for_the_sources_own(local, store):
    move(local, 2, 1, 2)
    move(store, 2, 1)
    with pytest.raises(TagConflictError):
        copy_closure(local, store, "model")


def test_a_rollback_during_the_copy_stands(local, store):
    def roll_back(progress):
        if progress.stage == "Copying":
            move(store, 1)

    publish(local, store, 1, 2)
    move(local, 3)
    with pytest.raises(TagConflictError):
        copy_closure(local, store, "model", progress=roll_back)
    assert version_in(store) == 1


@pytest.mark.parametrize(
    ("source", "destination", "advances"),
    [
        ((1, 2, 3), (1, 2), True),
        ((1, 2, 3, 4), (2,), True),
        ((1, 2, 1), (1, 2), True),
        ((1, 2, 1, 2), (1, 2, 1), True),
        ((1, 2, 3), (9, 2), True),
        ((1, 2, 3), (1, 2, 1, 2), True),
        ((1, 2, 1), (9, 1, 2), True),
        ((1, 2), (1, 2, 1), False),
        ((1, 2, 3), (2, 1), False),
        ((1, 2), (1, 2, None), False),
        ((1, 2), (1, 9), False),
    ],
)
def test_tags_that_1_0_0_copied_are_judged_by_their_values(
    local, make_store, source, destination, advances
):
    store = make_store()
    write_as_1_0_0(local, *source)
    write_as_1_0_0(store, *destination)
    with nullcontext() if advances else pytest.raises(TagConflictError):
        copy_closure(local, store, "model")
        publish(local, store, 1, 5)
    assert version_in(store) == (5 if advances else destination[-1])


def test_the_command_says_which_value_it_replaced(local, store):
    publish(local, store, 1)
    move(local, 2)
    words = ("copy", "model", "--to", store.location)
    assert casm_json(*words, "--dry-run", store=local)["replaced"] == {"model": id_of(b"v1")}
    assert f"{id_of(b'v2')} (was {id_of(b'v1')})" in casm(*words, store=local).stdout
    move(store, 1)
    assert "force" in casm(*words, store=local, code=1).stderr


sides = st.integers(0, 2)
actions = st.sampled_from(["new", "back", "delete", "copy", "copy", "copy", "force"])


@pytest.mark.slow
@settings(max_examples=4 * settings.default.max_examples)
@given(st.lists(st.tuples(actions, sides, st.integers(1, 2)), min_size=10, max_size=30))
def test_three_stores_with_random_moves_and_copies(steps):
    """The model gives each store the set of decisions that it has heard of, and the last one."""
    stores = [memory_store() for _ in range(3)]
    heard, last, values = [set(), set(), set()], [None] * 3, [[None], [None], [None]]
    overruled = False

    for number, (action, side, offset) in enumerate(steps, 1):
        other, value = (side + offset) % 3, values[side][-1]
        if action in ("new", "back", "delete"):
            earlier = [each for each in values[side] if each not in (None, value)]
            new = {"new": number, "delete": None, "back": earlier[-1] if earlier else value}[action]
            if new != value:
                move(stores[side], new)
                heard[side].add(number)
                last[side] = number
                values[side].append(new)
        elif value is not None:
            follows, agreed = heard[other] <= heard[side], values[other][-1] == value
            try:
                copy_closure(stores[side], stores[other], "model", force=action == "force")
            except TagConflictError:
                assert action == "copy" and not agreed
                assert not follows or overruled, "a plain advance was refused"
            else:
                # What stood at the destination was known to the source, or force was asked for.
                assert agreed or action == "force" or last[other] in {None, *heard[side]}
                assert follows or agreed or action == "force" or overruled
                if follows or not (agreed and last[side] in heard[other]):
                    overruled |= not follows
                    heard[other] |= heard[side]
                    last[other] = last[side]
                    values[other].append(value)
        assert [version_in(store) for store in stores] == [each[-1] for each in values]
