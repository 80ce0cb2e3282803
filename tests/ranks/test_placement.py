"""Placements of experts stay valid, and get no worse, under any load."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from twinserve_engine.moe.placement import (
    find_sources,
    first_placement,
    group_loads,
    list_copies,
    rebalance,
)


@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(2, 6), st.integers(1, 6))
def test_any_series_of_loads(data, groups, held):
    experts = data.draw(st.integers(held, groups * held))
    loads = st.lists(st.integers(0, 9) | st.integers(0, 10**6), min_size=experts, max_size=experts)
    old = first_placement(experts, groups, held)
    for counts in np.array(data.draw(st.lists(loads, min_size=1, max_size=3))):
        new = rebalance(old, counts)
        assert set(new.flat) == set(range(experts))
        assert all(len(set(group)) == held for group in new)
        assert new is old or group_loads(new, counts).max() < group_loads(old, counts).max()

        moved = old.copy()
        for source, target in find_sources(old, new):
            moved.flat[target] = old.flat[source]
        assert (moved == new).all()
        for expert, (count, *slots) in enumerate(list_copies(new, first_turn=groups - 1)):
            assert sorted(slots[:count]) == np.flatnonzero(new == expert).tolist()
        old = new


def test_a_long_tailed_load_is_evened_out_and_then_left_alone():
    counts = (1e6 / np.arange(1, 257)).astype(int)
    first = first_placement(256, 16, 18)
    balanced = rebalance(first, counts)
    assert group_loads(first, counts).max() > 4 * counts.sum() / 16
    assert group_loads(balanced, counts).max() < 1.05 * counts.sum() / 16
    assert (rebalance(balanced, counts) == balanced).all()


def test_an_even_load_moves_nothing():
    first = first_placement(64, 4, 16)
    assert rebalance(first, np.random.default_rng(0).integers(990, 1010, 64)) is first
