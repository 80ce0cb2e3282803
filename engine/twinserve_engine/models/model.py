"""A model's weights, packed for one kernel back end. A boundary plan decides what runs when."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from twinserve_engine.layers.block import Block, Weights
from twinserve_engine.layers.gqa import Gqa, GqaConfig
from twinserve_engine.layers.kda import Kda, KdaConfig
from twinserve_engine.layers.mla import Mla, MlaConfig
from twinserve_engine.layers.mlp import Mlp, MlpConfig
from twinserve_engine.layers.rotary import RotaryConfig
from twinserve_engine.models.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig, Stage
from twinserve_engine.moe.block import Moe, MoeConfig
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import Norm


class Model:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        positions: int,
        on_stage_loaded: Callable[[int], None] = lambda loaded: None,
    ) -> None:
        self.config = config
        self.kernels = weights.kernels
        # The large tables go first, while their unpacked copies cannot raise the peak.
        self._embedding = weights.matrix(EMBEDDING)
        self._head = self._embedding if config.tied_embedding else weights.matrix(HEAD)

        @cache
        def rotary_table(rotary: RotaryConfig) -> Tensor:
            return weights.constant(rotary.table(positions))

        self.blocks: list[Block] = []
        for stage in config.stages:
            self.blocks.append(_build_block(stage, weights, rotary_table))
            on_stage_loaded(len(self.blocks))
        final = weights.norm(FINAL_NORM, config.norm_eps)
        # One per stage, then the head's, which also carries the scale of the logits.
        self.norms = [weights.norm(stage.norm, config.norm_eps) for stage in config.stages]
        self.norms.append(Norm(final.weight * config.logit_scale, final.eps))

    def embed(self, batch: Batch) -> Tensor:
        return self.kernels.embed(self._embedding, self.config.embedding_scale, batch)

    def logits(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        self.kernels.linear(x, self._head, batch, out)


def _build_block(
    stage: Stage, weights: Weights, rotary_table: Callable[[RotaryConfig], Tensor]
) -> Block:
    weights = weights.under(stage.prefix)
    match stage.block:
        case GqaConfig() as gqa:
            return Gqa(gqa, weights, rotary_table(gqa.rotary))
        case MlaConfig() as mla:
            return Mla(mla, weights, rotary_table(mla.rotary) if mla.rotary else None)
        case KdaConfig() as kda:
            return Kda(kda, weights)
        case MlpConfig() as mlp:
            return Mlp(mlp, weights)
        case MoeConfig() as moe:
            return Moe(moe, weights)
