"""One rank's share of a model, packed for its kernels. A boundary plan decides what runs when."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from torch import Tensor
from torch.nn.functional import pad

from twinserve_engine.layers.block import Block, LayerCache, Rows, Weights, WeightSource
from twinserve_engine.layers.gqa import Gqa, GqaConfig
from twinserve_engine.layers.kda import Kda, KdaConfig
from twinserve_engine.layers.mla import Mla, MlaConfig
from twinserve_engine.layers.mlp import Mlp, MlpConfig
from twinserve_engine.layers.rotary import RotaryConfig
from twinserve_engine.layers.streams import read_connection
from twinserve_engine.models.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig, Stage
from twinserve_engine.moe.block import Moe, MoeConfig
from twinserve_engine.moe.dispatch import Dispatcher
from twinserve_engine.ranks.topology import Sharding, Topology
from twinserve_kernels.batch import Batch
from twinserve_kernels.interface import Kernels, Packed
from twinserve_kernels.parameters import Norm, StreamParameters
from twinserve_kernels.quantized import Weight, map_outputs


class Model:
    def __init__(
        self,
        config: ModelConfig,
        shard: ModelConfig,
        source: WeightSource,
        kernels: Kernels,
        topology: Topology,
        dispatch: Dispatcher,
        positions: int,
        on_stage_loaded: Callable[[int], None],
        *,
        counts_experts: bool = False,
        moves_experts: bool = False,
    ) -> None:
        self.config = config
        self.shard = shard
        self.kernels = kernels
        self._vocabulary = topology.attention
        outer = Weights(
            source, kernels, config.hidden_size, "", shard.outer_shapes, self._vocabulary
        )
        # The large tables go first, while their unpacked copies cannot raise the peak.
        self._embedding = self._pack_table(outer.stack(EMBEDDING))
        self._head = self._embedding
        if not config.tied_embedding:
            self._head = self._pack_table(outer.stored(HEAD))

        @cache
        def rotary_table(rotary: RotaryConfig) -> Tensor:
            return outer.constant(rotary.table(positions))

        def build(stage: Stage) -> Block:
            weights = outer.under(stage.prefix, stage.block, stage.sharding(topology))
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
                    return Moe(moe, weights, topology, dispatch, counts_experts, moves_experts)

        self.blocks: list[Block] = []
        for stage in shard.stages:
            self.blocks.append(build(stage))
            on_stage_loaded(len(self.blocks))
        final = outer.norm(FINAL_NORM, config.norm_eps)
        # One per stage, then the head's, which also carries the scale of the logits.
        self.norms = [outer.norm(stage.norm, config.norm_eps) for stage in config.stages]
        self.norms.append(Norm(final.weight * config.logit_scale, final.eps))
        # Likewise, with residual streams. The head reads their mean.
        self.connections: list[tuple[Packed, StreamParameters] | None] = []
        if streams := config.streams:
            parts = (outer.under(stage.connection, streams, Sharding()) for stage in config.stages)
            self.connections = [*(read_connection(streams, part) for part in parts), None]

    @property
    def expert_layers(self) -> dict[str, Moe]:
        """By their names in the checkpoint."""
        return {
            stage.prefix.rstrip("."): block
            for stage, block in zip(self.config.stages, self.blocks, strict=True)
            if isinstance(block, Moe)
        }

    def embed(self, batch: Batch) -> Tensor:
        """Zero for the tokens of other ranks' vocabulary, so a partial sum like any block's."""
        kernels, scale, ids = self.kernels, self.config.embedding_scale, batch.token_ids
        if not len(ids):
            return ids.new_empty((0, self.config.hidden_size), dtype=kernels.dtype)
        if self._vocabulary.size == 1:
            return kernels.embed(self._embedding, scale, batch)
        size = self.shard.vocab_size
        x = kernels.embed(self._embedding, scale, replace(batch, token_ids=ids % size))
        return x.mul_((ids // size == self._vocabulary.index)[:, None])

    def run_stage(self, stage: int, x: Tensor, rows: Rows, cache: LayerCache) -> Tensor:
        block = self.blocks[stage]
        return block(x, rows, cache) if len(x) or isinstance(block, Moe) else x

    def logits(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        """Of this rank's share of the vocabulary."""
        self.kernels.linear(x, self._head, batch, out)

    def _pack_table(self, table: Weight) -> Packed:
        missing = self.shard.vocab_size - len(table)
        if missing:
            table = map_outputs(table, lambda rows: pad(rows, (0, 0, 0, missing)))
        return self.kernels.pack_matrix(table)
