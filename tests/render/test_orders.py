"""The quick orderings of a large lineage agree with their plain definitions."""

import re
from graphlib import TopologicalSorter

from hypothesis import given
from hypothesis import strategies as st

from cas_manifest.render.graphs import sources_first
from cas_manifest.render.wording import in_natural_order

NUMBERS = st.integers(0, 14)


@given(st.permutations(range(15)), st.lists(st.tuples(NUMBERS, NUMBERS), min_size=8, max_size=40))
def test_sources_come_first_as_in_graphlib(ids, pairs):
    sources = {str(key): {} for key in ids}
    for low, high in map(sorted, pairs):
        if low != high:
            sources[str(high)][str(low)] = []
    assert sources_first(sources) == list(TopologicalSorter(sources).static_order())


@given(st.lists(st.text("a -0019é", max_size=5) | st.text("019", min_size=17), min_size=8))
def test_numbers_in_names_are_compared_as_numbers(names):
    def parts(name):
        split = re.split("([0-9]{1,18})", name)
        return [int(part) if index % 2 else part for index, part in enumerate(split)]

    assert sorted(names, key=in_natural_order) == sorted(names, key=parts)
