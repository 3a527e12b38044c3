import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_manifest.support.parallel import map_by_size

MIB = 2**20


@given(sizes=st.lists(st.integers(0, 2**26), max_size=30), workers=st.sampled_from([1, 10, 64]))
def test_results_keep_the_order_of_the_items_whatever_their_sizes(sizes, workers):
    places = range(len(sizes))
    assert map_by_size(str, places, sizes.__getitem__, workers) == list(map(str, places))


@pytest.mark.parametrize(
    ("workers", "size", "at_once"),
    [
        (64, 0, 64),
        (64, MIB // 4, 64),
        (64, MIB, 24),
        (64, 2 * MIB, 12),
        (64, 8 * MIB, 3),
        (64, 2**40, 2),
        (10, MIB, 10),
        (1, MIB, 1),
        (1, 2**40, 3),
    ],
)
def test_the_larger_the_items_the_fewer_are_in_memory_at_once(workers, size, at_once):
    together = threading.Barrier(at_once, timeout=60)

    def meet(_):
        together.wait()
        return threading.current_thread()

    threads = map_by_size(meet, range(at_once * 8), lambda _: size, workers)
    assert len(set(threads)) == at_once
