"""`twinserve plan`: what each tier would run, send and hold, from the model's config alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise

import torch
from rich import filesize

from twinserve_cli.tiers import boundaries_of
from twinserve_common.settings import WorkerSettings
from twinserve_engine.blueprint import Blueprint
from twinserve_engine.boundaries import steps
from twinserve_engine.boundaries.check import check_plan
from twinserve_engine.boundaries.plan import build_plan
from twinserve_engine.boundaries.traffic import Traffic, traffic_per_token
from twinserve_engine.cache.layout import CacheLayout
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Scope, Topology

_BLOCKS = {"Gqa": "GQA", "Mla": "MLA", "Kda": "KDA", "Mlp": "MLP", "Moe": "experts"}
_size = partial(filesize.decimal, precision=2)


@dataclass(frozen=True)
class TierPlan:
    config: ModelConfig
    topology: Topology
    steps: steps.Plan
    traffic: Traffic
    # Of one rank.
    weight_bytes: int
    cache: CacheLayout


def plan_tier(role: str, settings: WorkerSettings) -> TierPlan:
    blueprint = Blueprint(settings, boundaries_of(role))
    config, topology, shard = blueprint.config, blueprint.topology, blueprint.shard
    ((stack, policy),) = blueprint.boundaries
    plan = build_plan(stack, policy)
    check_plan(plan, stack)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.device_count())
    activations = blueprint.dtype if on_gpu else torch.float32
    weight_bytes = config.weight_bytes(shard, blueprint.dtype.itemsize)
    traffic = traffic_per_token(plan, stack.feeds_head, config, topology, activations.itemsize)
    cache = CacheLayout.of(shard, activations, blueprint.has_fp8_cache)
    return TierPlan(config, topology, plan, traffic, weight_bytes, cache)


def describe_tiers(tiers: Mapping[str, WorkerSettings]) -> str:
    return "\n\n".join(
        "\n".join(_describe(role, plan_tier(role, settings))) for role, settings in tiers.items()
    )


def _describe(role: str, tier: TierPlan) -> Iterator[str]:
    topology, traffic, cache = tier.topology, tier.traffic, tier.cache
    yield (
        f"{role}: --tp-size {topology.size} --dp-size {topology.replicas} "
        f"--ep-size {topology.expert_groups} --moe-a2a-backend {topology.flags.moe_a2a_backend}, "
        f"activations in {str(cache.dtype).removeprefix('torch.')}"
    )
    lines = list(_stage_lines(tier))
    stages = lines[: sum(isinstance(step, steps.Compute) for step in tier.steps)]
    layers = defaultdict(list)
    for first in range(0, len(stages), 2):
        layers[tuple(stages[first : first + 2])].append(first // 2)
    for layer, numbers in layers.items():
        yield f"  layer{'s' * (len(numbers) > 1)} {_ranges(numbers)}"
        yield from (f"    {line}" for line in layer)
    for line in lines[len(stages) :]:
        yield f"  output\n    {line}"
    bound = "at most " * (topology.flags.moe_a2a_backend == "mori")
    yield (
        f"  sent per token: {bound}{_size(traffic.total)} (boundaries {_size(traffic.boundaries)}, "
        f"dispatch {_size(traffic.dispatch)}, head {_size(traffic.head)})"
    )
    yield (
        f"  memory per rank: weights {_size(tier.weight_bytes)}, KV {_size(cache.token_bytes)} "
        f"per token, state {_size(cache.slot_bytes)} per request"
    )


def _stage_lines(tier: TierPlan) -> Iterator[str]:
    """Each block, and then the head, with the steps that lead to it."""
    names = []
    for step in tier.steps:
        names.append(_name(step, tier))
        if isinstance(step, steps.Compute):
            yield " > ".join(names)
            names = []
    if names:
        yield " > ".join([*names, "head"])


def _name(step: steps.Step, tier: TierPlan) -> str:
    def size(scope: Scope) -> int:
        return len(tier.topology.members(scope))

    match step:
        case steps.Compute(stage):
            return _BLOCKS[type(tier.config.stages[stage].block).__name__.removesuffix("Config")]
        case steps.Normalize():
            return "norm"
        case steps.AddAndNormalize():
            return "add+norm"
        case steps.StartStreams():
            return "streams+norm"
        case steps.MixAndNormalize():
            return "mix+norm"
        case steps.AllReduce(scope):
            return f"all-reduce({size(scope)})"
        case steps.ReduceAddAndNormalize(scope):
            return f"all-reduce({size(scope)})+add+norm"
        case steps.ReduceScatter(scope, padded):
            return f"reduce-scatter{'v' * (not padded)}({size(scope)})"
        case steps.AllGather(scope):
            return f"all-gather({size(scope)})"
        case steps.KeepRows():
            return "slice"
        case steps.KeepResidualRows():
            return "slice residual"
        case steps.FoldResidual():
            return "fold residual"
        case steps.SpreadOverWorld():
            return "spread"


def _ranges(numbers: list[int]) -> str:
    """Like "1-3, 5", or "3, 7, ..., 47" for a long even progression."""
    gaps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) > 4 and len(gaps) == 1 and gaps != {1}:
        return f"{numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
