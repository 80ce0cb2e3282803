"""What a plan is made of. A forward pass has two values: `x`, and the residual."""

from dataclasses import dataclass
from typing import TypeAlias

from twinserve_engine.ranks.topology import Scope


@dataclass(frozen=True)
class Compute:
    """x = block(x)."""

    stage: int


@dataclass(frozen=True)
class Normalize:
    """residual = x, then x = norm(residual). The stage after the last is the output head."""

    rows: Scope
    stage: int


@dataclass(frozen=True)
class AddAndNormalize:
    """residual += x, then x = norm(residual)."""

    rows: Scope
    stage: int


@dataclass(frozen=True)
class StartStreams:
    """`Normalize` for several residual streams: each becomes x, then x = norm(a mix of them)."""

    rows: Scope
    stage: int


@dataclass(frozen=True)
class MixAndNormalize:
    """streams = a mix of themselves and x, then x = norm(another mix of the streams).

    The weights of both mixes depend on the streams, so the update cannot be done in parts.
    """

    rows: Scope
    stage: int


@dataclass(frozen=True)
class AllReduce:
    scope: Scope


@dataclass(frozen=True)
class ReduceAddAndNormalize:
    """`AllReduce` then `AddAndNormalize`, which a fused entry may do in one kernel."""

    scope: Scope
    stage: int


@dataclass(frozen=True)
class ReduceScatter:
    """Completes the sum on this rank's own rows. `padded` makes ragged counts equal first."""

    scope: Scope
    padded: bool


@dataclass(frozen=True)
class AllGather:
    """From each rank's own rows to those of `scope`."""

    scope: Scope


@dataclass(frozen=True)
class KeepRows:
    """Narrows x to the rows of `target`."""

    source: Scope
    target: Scope


@dataclass(frozen=True)
class KeepResidualRows:
    source: Scope
    target: Scope


@dataclass(frozen=True)
class FoldResidual:
    """Each rank adds its own rows of the residual into its partial x, so that each counts once."""

    residual_rows: Scope


@dataclass(frozen=True)
class SpreadOverWorld:
    """Surrounds a replica's partial x with zeros for the other replicas' rows."""


Step: TypeAlias = (
    Compute
    | Normalize
    | AddAndNormalize
    | StartStreams
    | MixAndNormalize
    | AllReduce
    | ReduceAddAndNormalize
    | ReduceScatter
    | AllGather
    | KeepRows
    | KeepResidualRows
    | FoldResidual
    | SpreadOverWorld
)
Plan: TypeAlias = tuple[Step, ...]
