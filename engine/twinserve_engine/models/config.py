"""A model's architecture, in the same terms for every family."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

from twinserve_engine.layers.block import KvShape, Shapes, StateShape, prefixed
from twinserve_engine.layers.gqa import GqaConfig
from twinserve_engine.layers.kda import KdaConfig
from twinserve_engine.layers.mla import MlaConfig
from twinserve_engine.layers.mlp import MlpConfig
from twinserve_engine.layers.streams import StreamsConfig
from twinserve_engine.models.quantization import Quantization
from twinserve_engine.moe.block import MoeConfig
from twinserve_engine.ranks.topology import Sharding, Topology
from twinserve_kernels.quantized import Encoding

AttentionConfig: TypeAlias = GqaConfig | MlaConfig
MixerConfig: TypeAlias = AttentionConfig | KdaConfig
FeedForwardConfig: TypeAlias = MlpConfig | MoeConfig

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"


@dataclass(frozen=True)
class Stage:
    """A norm and a block, whose output is added to the residual."""

    block: MixerConfig | FeedForwardConfig
    prefix: str  # of the block's tensor names
    norm: str
    connection: str  # the prefix of its tensors for mixing residual streams, if the model has any

    def sharding(self, topology: Topology) -> Sharding:
        if isinstance(self.block, MixerConfig):
            return topology.attention
        return topology.moe if isinstance(self.block, MoeConfig) else topology.dense

    def shard(self, topology: Topology) -> Self:
        if isinstance(self.block, MoeConfig):
            return replace(self, block=self.block.shard(topology))
        return replace(self, block=self.block.shard(self.sharding(topology)))


def decoder_layers(layers: Iterable[tuple[MixerConfig, FeedForwardConfig]]) -> tuple[Stage, ...]:
    stages = []
    for index, (mixer, feed_forward) in enumerate(layers):
        layer = f"model.layers.{index}"
        stages.append(
            Stage(mixer, f"{layer}.self_attn.", f"{layer}.input_layernorm", f"{layer}.hc_attn_")
        )
        stages.append(
            Stage(
                feed_forward,
                f"{layer}.mlp.",
                f"{layer}.post_attention_layernorm",
                f"{layer}.hc_ffn_",
            )
        )
    return tuple(stages)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    tied_embedding: bool
    dtype: str
    stages: tuple[Stage, ...]
    # Layers that a checkpoint holds for multi-token prediction, which is not run.
    draft_layers: range = range(0)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # A matrix has the first that covers it.
    quantizations: tuple[Quantization, ...] = ()
    # Several residual streams, which blocks' outputs are mixed into rather than added to.
    streams: StreamsConfig | None = None

    def shard(self, topology: Topology) -> Self:
        """What one rank holds. The last share of the vocabulary is padded to the others' size."""
        return replace(
            self,
            vocab_size=-(-self.vocab_size // topology.attention.size),
            stages=tuple(stage.shard(topology) for stage in self.stages),
        )

    @cached_property
    def outer_shapes(self) -> Shapes:
        """The tensors that belong to no block."""
        table = self.vocab_size, self.hidden_size
        shapes: Shapes = {f"{EMBEDDING}.weight": table}
        for norm in *(stage.norm for stage in self.stages), FINAL_NORM:
            shapes[f"{norm}.weight"] = (self.hidden_size,)
        if not self.tied_embedding:
            shapes[f"{HEAD}.weight"] = table
        return shapes

    @cached_property
    def shapes(self) -> Shapes:
        """Every tensor that the model reads."""
        shapes = dict(self.outer_shapes)
        for stage in self.stages:
            shapes |= prefixed(stage.prefix, stage.block.shapes(self.hidden_size))
            if self.streams:
                shapes |= prefixed(stage.connection, self.streams.shapes(self.hidden_size))
        return shapes

    def quantization_of(self, name: str) -> Quantization | None:
        """Going by the config alone."""
        return next((q for q in self.quantizations if q.covers(name, self.shapes[name])), None)

    @cached_property
    def expert_fp8_group(self) -> int | None:
        """How many channels share a scale, if every expert layer is meant to take FP8 rows."""
        moe = (stage for stage in self.stages if isinstance(stage.block, MoeConfig))
        kinds = (self.quantization_of(f"{stage.prefix}experts.0.up_proj.weight") for stage in moe)
        groups = {q.group if q and q.encoding is Encoding.FP8 else None for q in kinds}
        return groups.pop() if len(groups) == 1 else None

    def weight_bytes(self, shard: Self, itemsize: int) -> int:
        """What one rank holds, if plain matrices have `itemsize`. Vectors are kept in fp32."""
        total = 0
        for name, own in shard.shapes.items():
            if quantization := self.quantization_of(name):
                total += quantization.bytes(name, self.shapes[name], own)
            else:
                total += math.prod(own) * (itemsize if len(own) > 1 else 4)
        return total

    def rotary_bytes(self, positions: int) -> int:
        """Each rank holds every distinct table, in fp32."""
        blocks = (stage.block for stage in self.stages)
        tables = {block.rotary for block in blocks if isinstance(block, AttentionConfig)}
        return sum(positions * rotary.dim * 4 for rotary in tables if rotary)

    @cached_property
    def kv_layers(self) -> dict[int, KvShape]:
        """By stage index."""
        return {
            index: stage.block.kv_shape
            for index, stage in enumerate(self.stages)
            if isinstance(stage.block, AttentionConfig)
        }

    @cached_property
    def state_layers(self) -> dict[int, StateShape]:
        """By stage index."""
        return {
            index: stage.block.state_shape
            for index, stage in enumerate(self.stages)
            if isinstance(stage.block, KdaConfig)
        }

    def active_weights(self, stages: Iterable[Stage]) -> int:
        """How many weights of `stages` one token is multiplied by."""
        total = 0
        for stage in stages:
            block = stage.block
            total += _count(block.shapes(self.hidden_size))
            if isinstance(block, MoeConfig):
                unused = block.experts - block.top_k
                total -= unused * _count(block.expert.shapes(self.hidden_size))
        return total

    @cached_property
    def attention_products(self) -> int:
        """How many multiplications one token spends on each earlier token."""
        return sum(
            block.heads * 2 * (block.head_dim if isinstance(block, GqaConfig) else block.latent_dim)
            for block in (stage.block for stage in self.stages)
            if isinstance(block, AttentionConfig)
        )


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
