"""Runs a plan."""

from collections.abc import Sequence

from torch import Tensor

from twinserve_engine.boundaries.plan import AddAndNormalize, Compute, Normalize, Plan
from twinserve_engine.layers.block import LayerCache
from twinserve_engine.models.model import Model
from twinserve_kernels.batch import Batch


def forward(plan: Plan, model: Model, caches: Sequence[LayerCache], batch: Batch) -> Tensor:
    kernels, scale = model.kernels, model.config.residual_scale
    x = residual = model.embed(batch)
    for step in plan:
        match step:
            case Normalize(stage):
                x = kernels.norm(residual, model.norms[stage], batch)
            case AddAndNormalize(stage):
                x = kernels.add_norm(residual, x, scale, model.norms[stage], batch)
            case Compute(stage):
                x = model.blocks[stage](x, batch, caches[stage])
    return x
