"""Stage declarations, and the plan of steps that joins them.

Blocks never add to the residual, normalise their input or communicate. Each declares what it
needs and yields, and a pure function turns the declarations into a list of steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from twinserve_engine.models.config import ModelConfig


@dataclass(frozen=True)
class Declaration:
    """One stage, as its boundaries see it. On one rank it takes all rows and yields whole sums."""

    writes_cache: bool


@dataclass(frozen=True)
class Normalize:
    """x = norm(residual), with the norm of `stage`."""

    stage: int


@dataclass(frozen=True)
class AddAndNormalize:
    """residual += x, then x = norm(residual). The stage after the last is the output head."""

    stage: int


@dataclass(frozen=True)
class Compute:
    """x = block(x)."""

    stage: int


Step: TypeAlias = Normalize | AddAndNormalize | Compute
Plan: TypeAlias = tuple[Step, ...]


def declare_stages(config: ModelConfig) -> list[Declaration]:
    return [
        Declaration(writes_cache=stage in config.kv_layers or stage in config.state_layers)
        for stage in range(len(config.stages))
    ]


def build_plan(stages: Sequence[Declaration], feeds_head: bool) -> Plan:
    """Without `feeds_head`, the plan ends at the last stage that writes the cache."""
    count = len(stages)
    if not feeds_head:
        count = max(index for index, stage in enumerate(stages) if stage.writes_cache) + 1
    steps: list[Step] = []
    for index in range(count):
        steps += [AddAndNormalize(index) if index else Normalize(index), Compute(index)]
    if feeds_head:
        steps.append(AddAndNormalize(count))
    return tuple(steps)
