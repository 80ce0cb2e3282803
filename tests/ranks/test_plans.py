"""Plans and layouts as pure data, with no process group."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.local_engine import LocalEngine
from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism
from twinserve_decode import runner as decode
from twinserve_engine.boundaries.check import check_plan
from twinserve_engine.boundaries.plan import Policy, Stack, build_plan
from twinserve_engine.models.families import read_model_config
from twinserve_engine.ranks.topology import Scope, Topology
from twinserve_prefill import runner as prefill


def divisors(number):
    return st.sampled_from([d for d in range(1, number + 1) if number % d == 0])


@st.composite
def stacks(draw):
    size = draw(st.integers(1, 64))
    flags = Parallelism(tp_size=size, dp_size=draw(divisors(size)))
    topology = Topology(flags, rank=draw(st.integers(0, size - 1)))
    scopes = draw(st.lists(st.sampled_from(Scope), min_size=1, max_size=7))
    stages = tuple(topology.sharding(scope).scope for scope in scopes)
    return Stack(
        stages, topology.attention.scope, draw(st.booleans()), has_streams=draw(st.booleans())
    )


@given(stacks(), st.builds(Policy, st.sampled_from(["ar", "rs", "rsv"]), st.booleans()))
@settings(derandomize=True, deadline=None, max_examples=600)
def test_every_plan_is_sound_and_none_with_a_step_dropped_or_doubled(stack, policy):
    plan = build_plan(stack, policy)
    check_plan(plan, stack)
    with pytest.raises(StartupError, match="has_streams"):
        check_plan(plan, replace(stack, has_streams=not stack.has_streams))
    for index in range(len(plan)):
        for mutant in plan[:index] + plan[index + 1 :], plan[: index + 1] + plan[index:]:
            with pytest.raises(StartupError, match="unsound"):
                check_plan(mutant, stack)


def between_attention_and_dense(tiny, tier, **flags):
    config = read_model_config(tiny("kimi_linear")[1])
    plan = build_plan(*tier.declare_boundaries(config, Topology(Parallelism(**flags))))
    return " ".join(type(step).__name__ for step in plan).split("Compute")[1].split()


@pytest.mark.parametrize(
    ("tier", "flags", "steps"),
    [
        (decode, {}, "AddAndNormalize"),
        (decode, {"tp_size": 2}, "ReduceAddAndNormalize"),
        (
            decode,
            {"tp_size": 2, "moe_dense_tp_size": 1},
            "KeepResidualRows ReduceScatter AddAndNormalize",
        ),
        (prefill, {"tp_size": 4, "dp_size": 2}, "ReduceAddAndNormalize KeepRows AllGather"),
        (decode, {"tp_size": 4, "dp_size": 2}, "FoldResidual SpreadOverWorld AllReduce Normalize"),
    ],
)
def test_each_kind_of_input(tiny, tier, flags, steps):
    assert between_attention_and_dense(tiny, tier, **flags) == steps.split()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp_size": 3}, "8 KDA heads cannot be divided among 3 ranks"),
        ({"tp_size": 8, "dp_size": 8}, "100 feed-forward channels cannot be divided among 8"),
        ({"tp_size": 5, "dp_size": 5, "ep_size": 5}, "8 experts cannot be divided among 5"),
        ({"tp_size": 2, "dp_size": 4}, "--dp-size 4 must divide --tp-size 2"),
        ({"ep_size": 2}, "--ep-size 2 must divide --tp-size 1"),
        ({"tp_size": 4, "moe_dense_tp_size": 2}, r"must be one of \[1, 4\]"),
        ({"tp_size": 4, "ep_size": 2, "moe_a2a_backend": "torch"}, "--ep-size equal to --tp-size"),
        ({"tp_size": 2, "boundary_reduction": "rs"}, "rs cannot apply"),
        (
            {
                "tp_size": 2,
                "dp_size": 2,
                "moe_dense_tp_size": 1,
                "moe_a2a_backend": "torch",
                "boundary_reduction": "rsv",
            },
            "rsv cannot apply",
        ),
    ],
)
def test_an_impossible_layout_is_refused_before_any_rank_is_waited_for(tiny, flags, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(tiny("kimi_linear")[1], parallelism=Parallelism(**flags))
