"""Proves, without running it, that a plan completes every partial sum exactly once."""

from dataclasses import dataclass
from enum import Enum

from twinserve_common.errors import StartupError
from twinserve_engine.boundaries.plan import Stack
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
from twinserve_engine.ranks.topology import Scope

# A sum over one rank is complete.
_COMPLETE = Scope.RANK


class _Holds(Enum):
    STREAM = "the whole residual stream"
    UPDATE = "a block's output"
    INPUT = "a normalised input"


@dataclass
class _State:
    """What is known of x and the residual between two steps."""

    holds: _Holds
    rows: Scope
    owed: Scope
    has_streams: bool
    residual: Scope | None = None
    next_stage: int = 0

    def expect(self, **facts: object) -> None:
        for fact, expected in facts.items():
            if (actual := getattr(self, fact)) != expected:
                raise ValueError(f"needs {fact} = {expected!r}, and finds {actual!r}")


def check_plan(plan: Plan, stack: Stack) -> None:
    state, where = (
        _State(_Holds.STREAM, rows=stack.ends, owed=stack.ends, has_streams=stack.has_streams),
        "",
    )
    try:
        for index, step in enumerate(plan):
            where = f"step {index}, {step},"
            _apply(step, state, stack)
        where = "its end"
        state.expect(next_stage=len(stack.stages))
        if stack.feeds_head:
            state.expect(holds=_Holds.INPUT, rows=stack.ends)
        else:
            state.expect(holds=_Holds.UPDATE)
    except ValueError as error:
        raise StartupError(f"the boundary plan is unsound: {where} {error}") from None


def _apply(step: Step, state: _State, stack: Stack) -> None:
    match step:
        case Compute(stage):
            state.expect(next_stage=stage, holds=_Holds.INPUT)
            state.expect(rows=stack.stages[stage])
            state.holds, state.owed, state.next_stage = _Holds.UPDATE, state.rows, stage + 1
        case Normalize(rows, stage) | StartStreams(rows, stage):
            state.expect(has_streams=isinstance(step, StartStreams))
            state.expect(next_stage=stage, holds=_Holds.STREAM, owed=_COMPLETE, rows=rows)
            state.holds, state.residual = _Holds.INPUT, state.rows
        case AddAndNormalize(rows, stage) | MixAndNormalize(rows, stage):
            state.expect(has_streams=isinstance(step, MixAndNormalize))
            state.expect(next_stage=stage, holds=_Holds.UPDATE, owed=_COMPLETE)
            state.expect(rows=rows, residual=rows)
            state.holds = _Holds.INPUT
        case AllReduce(scope):
            _require_wider(scope, Scope.RANK)
            state.expect(owed=scope, rows=scope)
            state.owed = _COMPLETE
        case ReduceAddAndNormalize(scope, stage):
            _apply(AllReduce(scope), state, stack)
            _apply(AddAndNormalize(scope, stage), state, stack)
        case ReduceScatter(scope):
            _apply(AllReduce(scope), state, stack)
            state.rows = Scope.RANK
        case AllGather(scope):
            _require_wider(scope, Scope.RANK)
            state.expect(rows=Scope.RANK, owed=_COMPLETE)
            state.rows = scope
        case KeepRows(source, target):
            _require_wider(source, target)
            state.expect(rows=source, owed=_COMPLETE)
            state.rows = target
        case KeepResidualRows(source, target):
            _require_wider(source, target)
            state.expect(residual=source)
            state.residual = target
        case FoldResidual(rows):
            state.expect(has_streams=False)
            state.expect(holds=_Holds.UPDATE, rows=Scope.REPLICA, owed=Scope.REPLICA, residual=rows)
            state.holds, state.residual = _Holds.STREAM, None
        case SpreadOverWorld():
            state.expect(rows=Scope.REPLICA, owed=Scope.REPLICA)
            state.rows = state.owed = Scope.WORLD


def _require_wider(wide: Scope, narrow: Scope) -> None:
    if wide <= narrow:
        raise ValueError(f"needs a scope wider than {narrow!r}")
