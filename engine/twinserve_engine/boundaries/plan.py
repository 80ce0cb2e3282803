"""From what each stage declares to the steps that join the stages.

Blocks never add to the residual, normalise their input or reduce their output.
"""

from dataclasses import dataclass

from twinserve_common.errors import StartupError
from twinserve_engine.boundaries.steps import (
    AddAndNormalize,
    AllGather,
    AllReduce,
    Compute,
    FoldResidual,
    KeepResidualRows,
    KeepRows,
    MixAndNormalize,
    Normalize,
    Plan,
    ReduceAddAndNormalize,
    ReduceScatter,
    SpreadOverWorld,
    StartStreams,
    Step,
)
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.topology import Scope, Topology


@dataclass(frozen=True)
class Stack:
    """A stage declares a scope: it needs that scope's rows, and yields a partial sum over it."""

    stages: tuple[Scope, ...]
    # What the embedding yields and the output head needs.
    ends: Scope
    feeds_head: bool
    # Whether the residual is several streams. Their update is no sum, so it can neither be folded
    # into a partial one nor fused with its reduction.
    has_streams: bool = False


@dataclass(frozen=True)
class Policy:
    # How a sum over all replicas comes back to each one's rows: "ar", "rs" or "rsv".
    reduction: str
    # Whether attention's sum is completed by the collective that gathers the replicas' rows. That
    # is one collective fewer and more bytes, so it suits few rows.
    gathers_partial_sums: bool


def declare_stack(config: ModelConfig, topology: Topology, feeds_head: bool) -> Stack:
    """Without `feeds_head`, the stack ends at the last stage that writes the cache."""
    stages = config.stages
    if not feeds_head:
        stages = stages[: max([*config.kv_layers, *config.state_layers]) + 1]
    scopes = tuple(stage.sharding(topology).scope for stage in stages)
    return Stack(scopes, topology.attention.scope, feeds_head, config.streams is not None)


def choose_reduction(config: ModelConfig, topology: Topology, ragged: bool) -> str:
    asked = topology.flags.boundary_reduction
    if all(stage.sharding(topology).scope < Scope.WORLD for stage in config.stages):
        if asked not in ("auto", "ar"):
            raise StartupError(
                f"--boundary-reduction {asked} cannot apply: it needs --dp-size above 1, and a "
                "dense or expert layer whose sum spans the replicas"
            )
        return "ar"
    if asked in ("auto", "rs+rsv"):
        return "rsv" if ragged else "rs"
    return asked


def build_plan(stack: Stack, policy: Policy) -> Plan:
    steps: list[Step] = []
    partial, residual = stack.ends, None
    for stage, needed in enumerate([*stack.stages, *[stack.ends] * stack.feeds_head]):
        if (
            (partial, needed) == (Scope.REPLICA, Scope.WORLD)
            and policy.gathers_partial_sums
            and residual is not None
            and not stack.has_streams
        ):
            steps += [FoldResidual(residual), SpreadOverWorld(), AllReduce(needed)]
            steps.append(Normalize(needed, stage))
            residual = needed
        else:
            # Add on as few rows as will do. The residual only ever narrows, so it never travels.
            rows = min(partial, needed, stack.ends, Scope.WORLD if residual is None else residual)
            if partial is Scope.WORLD and policy.reduction != "ar":
                rows = Scope.RANK
            steps += _finish_sum(stage, partial, rows, residual, policy, stack.has_streams)
            steps += _gather(rows, needed)
            residual = rows
        if stage < len(stack.stages):
            steps.append(Compute(stage))
        partial = needed
    return tuple(steps)


def _finish_sum(
    stage: int,
    partial: Scope,
    rows: Scope,
    residual: Scope | None,
    policy: Policy,
    has_streams: bool,
) -> list[Step]:
    """Leaves x normalised, and both it and the residual on `rows`."""
    steps: list[Step] = []
    if residual is not None and residual > rows:
        steps.append(KeepResidualRows(residual, rows))
    if partial is Scope.WORLD and policy.reduction == "ar":
        steps += [AllReduce(partial), KeepRows(partial, rows)]
    elif partial > rows:
        steps.append(ReduceScatter(partial, partial is Scope.REPLICA or policy.reduction == "rs"))
    elif partial is Scope.REPLICA:
        if residual is not None and not has_streams:
            return [*steps, ReduceAddAndNormalize(partial, stage)]
        steps.append(AllReduce(partial))
    if has_streams:
        return [*steps, (StartStreams if residual is None else MixAndNormalize)(rows, stage)]
    return [*steps, (Normalize if residual is None else AddAndNormalize)(rows, stage)]


def _gather(rows: Scope, needed: Scope) -> list[Step]:
    if rows == needed:
        return []
    # A replica's ranks all hold its rows, and each contributes only its own.
    return [*[KeepRows(rows, Scope.RANK)] * (rows > Scope.RANK), AllGather(needed)]
