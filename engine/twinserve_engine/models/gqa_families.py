"""Families whose every layer is grouped-query attention and a feed-forward block."""

from collections.abc import Callable
from dataclasses import replace

from twinserve_engine.layers.gqa import GqaConfig
from twinserve_engine.layers.mlp import MlpConfig
from twinserve_engine.models.config import FeedForwardConfig, ModelConfig, decoder_layers
from twinserve_engine.models.config_file import ConfigFile
from twinserve_engine.moe.block import MoeConfig


def llama(file: ConfigFile) -> ModelConfig:
    mlp = replace(_dense(file), biased=file.flag("mlp_bias", False))
    return _stack(file, _attention(file), lambda _: mlp)


def qwen3(file: ConfigFile) -> ModelConfig:
    return _stack(file, _qwen_attention(file, default_head_dim=128), lambda _: _dense(file))


def qwen3_moe(file: ConfigFile) -> ModelConfig:
    experts = MoeConfig(
        experts=file.size("num_local_experts"),
        expert=MlpConfig(file.size("moe_intermediate_size")),
        top_k=file.size("num_experts_per_tok"),
        normalize=file.flag("norm_topk_prob", False),
    )
    dense_layers, step = file.items("mlp_only_layers", []), file.size("decoder_sparse_step", 1)
    return _stack(
        file,
        _qwen_attention(file),
        lambda layer: _dense(file) if layer in dense_layers or (layer + 1) % step else experts,
    )


def granitemoe(file: ConfigFile) -> ModelConfig:
    experts = MoeConfig(
        experts=file.size("num_local_experts"),
        expert=_dense(file),
        top_k=file.size("num_experts_per_tok"),
        normalize=True,  # The same as a softmax over the chosen logits alone.
    )
    attention = replace(_attention(file), scale=file.number("attention_multiplier", 1))
    return replace(
        _stack(file, attention, lambda _: experts),
        embedding_scale=file.number("embedding_multiplier", 1),
        residual_scale=file.number("residual_multiplier", 1),
        logit_scale=1 / file.number("logits_scaling", 1),
    )


def _stack(
    file: ConfigFile, attention: GqaConfig, feed_forward: Callable[[int], FeedForwardConfig]
) -> ModelConfig:
    stages = decoder_layers((attention, feed_forward(layer)) for layer in file.layers)
    return file.model(stages, _norm_eps(file))


def _attention(file: ConfigFile, default_head_dim: int | None = None) -> GqaConfig:
    file.require(use_sliding_window=False, partial_rotary_factor=1)
    heads = file.size("num_attention_heads")
    kv_heads = file.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} does not divide the {heads} heads")
    head_dim = file.size("head_dim", default_head_dim or file.size("hidden_size") // heads)
    rotary, biased = file.rotary(head_dim), file.flag("attention_bias", False)
    return GqaConfig(heads, kv_heads, head_dim, head_dim**-0.5, rotary, biased=biased)


def _qwen_attention(file: ConfigFile, default_head_dim: int | None = None) -> GqaConfig:
    return replace(_attention(file, default_head_dim), head_norm_eps=_norm_eps(file))


def _dense(file: ConfigFile) -> MlpConfig:
    return MlpConfig(file.size("intermediate_size"))


def _norm_eps(file: ConfigFile) -> float:
    return file.number("rms_norm_eps", 1e-6)
