"""`pack_store` killed at every backend call, and paused beside a writer, a reader or gc."""

import itertools
from contextlib import suppress

import pytest

from cas_manifest import Tags, pack_store, walk
from cas_manifest.errors import BusyError
from tests.safety.packed_world import PackedWorld, reader, reuse_a_small_blob
from tests.safety.scheduler import explore_pauses
from tests.safety.test_interleavings import name_of
from tests.safety.world import collect
from tests.safety.writers import tag_garbage
from tests.support.artifacts import ids_in


@pytest.fixture(params=["local", "memory"])
def world(request, make_store, monkeypatch, tmp_path):
    return PackedWorld(request.param, make_store, monkeypatch, tmp_path, packed=False)


def pack(world, store):
    pack_store(store)


def loose_ids(store):
    return {stored.id for stored in store.objects.loose()}


@pytest.mark.slow
def test_a_kill_at_every_call_loses_nothing_and_a_second_run_finishes(world, record_property):
    everything = ids_in(world.store)
    for at in itertools.count():
        with world.start(pack=pack) as play:
            play.run("pack", at)
            if not play.unfinished():
                break
            play.kill("pack")
        store = world.open()
        assert ids_in(store) == everything
        world.read_back()
        if holder := store.guard.holder():
            assert world.kind == "memory"
            store.guard.unlock(holder)
        pack_store(store)
        assert (ids_in(store), loose_ids(store)) == (everything, {world.parent, world.kept})
        world.check()
        world.read_back()
    record_property("stops", at)
    assert at > 30


@pytest.mark.slow
@pytest.mark.parametrize("other", [reuse_a_small_blob, tag_garbage, reader, collect], ids=name_of)
def test_either_side_pauses_at_any_call(world, other, record_property):
    def unless_the_other_sweeps(work):
        def run(world, store):
            with suppress(*[BusyError] * (other is collect and world.kind == "memory")):
                work(world, store)

        return run

    def start():
        return world.start(pack=unless_the_other_sweeps(pack), other=unless_the_other_sweeps(other))

    def finish(play):
        world.check()
        pack_store(store := world.open())
        collect(world, store)
        world.check()
        world.read_back()
        assert ids_in(store) == set(walk(store, list(Tags(store))))
        assert loose_ids(store) == set(world.acknowledged.values())

    orders = explore_pauses(start, ("pack", "other"), finish)
    record_property("orders", orders)
    assert orders > 4
