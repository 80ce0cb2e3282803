"""A model's architecture, in the same terms for every family."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from twinserve_engine.layers.block import KvShape, Shapes, StateShape, prefixed
from twinserve_engine.layers.gqa import GqaConfig
from twinserve_engine.layers.kda import KdaConfig
from twinserve_engine.layers.mla import MlaConfig
from twinserve_engine.layers.mlp import MlpConfig
from twinserve_engine.moe.block import MoeConfig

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


def decoder_layers(layers: Iterable[tuple[MixerConfig, FeedForwardConfig]]) -> tuple[Stage, ...]:
    stages = []
    for index, (mixer, feed_forward) in enumerate(layers):
        layer = f"model.layers.{index}"
        stages.append(Stage(mixer, f"{layer}.self_attn.", f"{layer}.input_layernorm"))
        stages.append(Stage(feed_forward, f"{layer}.mlp.", f"{layer}.post_attention_layernorm"))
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

    @cached_property
    def shapes(self) -> Shapes:
        """Every tensor that the model reads."""
        hidden = self.hidden_size
        shapes: Shapes = {f"{EMBEDDING}.weight": (self.vocab_size, hidden)}
        for stage in self.stages:
            shapes[f"{stage.norm}.weight"] = (hidden,)
            shapes |= prefixed(stage.prefix, stage.block.shapes(hidden))
        shapes[f"{FINAL_NORM}.weight"] = (hidden,)
        if not self.tied_embedding:
            shapes[f"{HEAD}.weight"] = (self.vocab_size, hidden)
        return shapes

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
