"""How many bytes a plan's ranks send each other for one token, all ranks together.

Collectives count as a ring sends them. Pad rows, where there are any, cost as much as tokens.
"""

from dataclasses import dataclass

from twinserve_engine.boundaries.steps import (
    AllGather,
    AllReduce,
    Compute,
    Plan,
    ReduceAddAndNormalize,
    ReduceScatter,
)
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.moe.block import MoeConfig
from twinserve_engine.ranks.topology import Topology

# An int32 id with its fp32 weight or logprob.
_CHOICE_BYTES = 8
_LOGIT_BYTES = 4
_SCALE_BYTES = 4


@dataclass(frozen=True)
class Traffic:
    boundaries: int
    # For mori this is the most: it sends a token only to the ranks that hold its experts.
    dispatch: int
    # Logits within a replica, and sampled tokens between replicas.
    head: int

    @property
    def total(self) -> int:
        return self.boundaries + self.dispatch + self.head


def traffic_per_token(
    plan: Plan, feeds_head: bool, config: ModelConfig, topology: Topology, activation_bytes: int
) -> Traffic:
    row, others = config.hidden_size * activation_bytes, topology.size - 1
    boundaries = dispatch = head = 0
    for step in plan:
        match step:
            case AllReduce(scope) | ReduceAddAndNormalize(scope):
                boundaries += 2 * (len(topology.members(scope)) - 1) * row
            case ReduceScatter(scope) | AllGather(scope):
                boundaries += (len(topology.members(scope)) - 1) * row
            case Compute(stage) if topology.dispatches:
                if isinstance(moe := config.stages[stage].block, MoeConfig):
                    is_routed = topology.flags.moe_a2a_backend == "mori"
                    receivers = min(others, moe.top_k) if is_routed else others
                    sent = row
                    if is_routed and (group := config.expert_fp8_group):
                        sent = config.hidden_size + _SCALE_BYTES * -(-config.hidden_size // group)
                    dispatch += receivers * (sent + row + moe.top_k * _CHOICE_BYTES)
    if feeds_head:
        ranks = topology.replica_size
        head = ranks * (ranks - 1) * config.shard(topology).vocab_size * _LOGIT_BYTES
        if topology.replicas > 1:
            head += others * _CHOICE_BYTES
    return Traffic(boundaries, dispatch, head)
