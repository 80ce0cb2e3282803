"""Families of MLA layers, alone or among KDA layers, with dense layers first and then experts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from twinserve_engine.layers.indexer import IndexerConfig
from twinserve_engine.layers.kda import KdaConfig
from twinserve_engine.layers.mla import MlaConfig
from twinserve_engine.layers.mlp import MlpConfig
from twinserve_engine.layers.streams import StreamsConfig
from twinserve_engine.models.config import (
    FeedForwardConfig,
    MixerConfig,
    ModelConfig,
    decoder_layers,
)
from twinserve_engine.models.config_file import ConfigFile
from twinserve_engine.moe.block import MoeConfig
from twinserve_kernels.parameters import STREAMS

# GLM clamps the gate before SiLU, and the kernels clamp it after. The two differ by a factor of at
# most sigmoid(limit), which from this limit on is within 5e-5 of 1.
_LEAST_GLM_LIMIT = 10


def deepseek_v3(file: ConfigFile) -> ModelConfig:
    file.require(
        rope_interleave=True, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1
    )
    mixers = [_rotated_mla(file, default_theta=1e4)] * len(file.layers)
    return _stack(file, mixers, file.number("rms_norm_eps", 1e-6), default_dense_layers=3)


def kimi_k25(file: ConfigFile) -> ModelConfig:
    text = file.text_model
    if text.text("model_type", "kimi_k2") != "kimi_k2":
        text.require(model_type="deepseek_v3")
    return deepseek_v3(text)


def kimi_linear(file: ConfigFile) -> ModelConfig:
    linear = file.section("linear_attn_config")
    for section in file, linear:  # Kimi K3 has this model_type and other maths.
        section.require(
            attn_res_block_size=None,
            gate_lower_bound=None,
            routed_expert_hidden_size=None,
            mla_use_output_gate=False,
        )
    file.require(mla_use_nope=True, moe_router_activation_func="sigmoid", moe_layer_freq=1)
    eps = file.number("rms_norm_eps", 1e-5)
    kda = _low_rank_kda(file, default_heads=32, lower_bound=None, norm_eps=eps)
    full_layers = []
    if not file.has("layer_types"):
        full_layers = [number - 1 for number in linear.items("full_attn_layers")]
    return _stack(
        file, _interleave(file, kda, _mla(file), full_layers), eps, default_dense_layers=1
    )


def bailing_hybrid(file: ConfigFile) -> ModelConfig:
    architectures = file.items("architectures", [])
    if any(str(name).startswith("BailingMoeV2") for name in architectures):
        raise ValueError(f"{architectures[0]} is Ling 2; only Ling 3 is supported")
    file.require(
        no_kda_lora=True,
        use_mla_nope=False,
        rope_interleave=True,
        score_function="sigmoid",
        gated_attention_proj_granularity_type="head_wise",
    )
    bounded = file.flag("kda_safe_gate", True)
    kda = KdaConfig(
        heads=file.size("num_attention_heads"),
        # transformers saves the rotary width as head_dim, and the hub's value as linear_head_dim.
        head_dim=file.size("linear_head_dim", file.size("head_dim", 128)),
        conv_taps=file.size("short_conv_kernel_size", 4),
        low_rank_gates=False,
        lower_bound=file.number("kda_lower_bound", -5) if bounded else None,
        norm_eps=file.number("rms_norm_eps", 1e-6),
    )
    mla = replace(_rotated_mla(file, default_theta=6e6), output_gate=True)
    group = file.size("layer_group_size", 6)
    mixers = _interleave(file, kda, mla, file.layers[group - 1 :: group])
    return _stack(file, mixers, kda.norm_eps, default_dense_layers=2)


def glm5_next(outer: ConfigFile) -> ModelConfig:
    file = outer.text_model
    file.require(
        hc_mult=STREAMS,
        index_kpool_always_select_tail=True,
        index_topk_freq=1,
        index_topk_pattern=None,
        qk_rope_head_dim=0,
    )
    if "shared" in file.items("indexer_types", []):
        raise ValueError("indexer_types holds 'shared', which is not supported")
    eps, linear = file.number("rms_norm_eps", 1e-5), file.section("linear_attn_config")
    linear.require(safe_gate=True)
    bound = linear.number("gate_lower_bound", file.number("linear_lower_bound", -5))
    kda = _low_rank_kda(file, default_heads=64, lower_bound=bound, norm_eps=eps)
    indexer = IndexerConfig(
        heads=file.size("index_n_heads"),
        dim=file.size("index_head_dim"),
        group_size=file.size("index_kpool"),
        kept_tokens=file.size("index_topk"),
        query_rank=file.size("q_lora_rank"),
    )
    mla = replace(_mla(file, least_rope_dim=0), norm_eps=eps, indexer=indexer)
    limit = file.number("swiglu_limit", _LEAST_GLM_LIMIT)
    if limit < _LEAST_GLM_LIMIT:
        raise ValueError(f"swiglu_limit must be at least {_LEAST_GLM_LIMIT}, not {limit}")
    mixers = _interleave(file, kda, mla, file.layers[3::4])
    model = _stack(file, mixers, eps, default_dense_layers=3, limit=limit)
    streams = StreamsConfig(file.number("hc_eps", 1e-6), file.size("hc_sinkhorn_iters", 20))
    return replace(model, streams=streams)


def _low_rank_kda(
    file: ConfigFile, default_heads: int, lower_bound: float | None, norm_eps: float
) -> KdaConfig:
    linear = file.section("linear_attn_config")
    return KdaConfig(
        heads=linear.size("num_heads", file.size("linear_num_heads", default_heads)),
        head_dim=linear.size("head_dim", file.size("linear_head_dim", 128)),
        conv_taps=linear.size("short_conv_kernel_size", file.size("linear_conv_kernel_dim", 4)),
        low_rank_gates=True,
        lower_bound=lower_bound,
        norm_eps=norm_eps,
    )


def _interleave(
    file: ConfigFile, kda: KdaConfig, mla: MlaConfig, default_full_layers: Sequence[int]
) -> list[MixerConfig]:
    mixers: dict[str, MixerConfig] = {"linear_attention": kda, "full_attention": mla}
    if mla.indexer:  # The hub's name, and transformers'.
        mixers |= {"deepseek_sparse_attention": mla, "indexed_attention": mla}
    kinds = file.per_layer(
        "layer_types",
        ["full_attention" if n in default_full_layers else "linear_attention" for n in file.layers],
    )
    if unknown := set(kinds) - set(mixers):
        raise ValueError(f"layer_types holds {unknown.pop()!r}, which is not supported")
    return [mixers[kind] for kind in kinds]


def _stack(
    file: ConfigFile,
    mixers: Sequence[MixerConfig],
    norm_eps: float,
    default_dense_layers: int,
    limit: float = math.inf,
) -> ModelConfig:
    feed_forwards = _feed_forwards(file, default_dense_layers, limit)
    stages = decoder_layers(zip(mixers, feed_forwards, strict=True))
    layers = len(file.layers)
    drafts = range(layers, layers + file.size("num_mtp_layers", 1, minimum=0))
    return replace(file.model(stages, norm_eps), draft_layers=drafts)


def _mla(file: ConfigFile, least_rope_dim: int = 1) -> MlaConfig:
    file.require(attention_bias=False)
    nope_dim = file.size("qk_nope_head_dim")
    rope_dim = file.size("qk_rope_head_dim", minimum=least_rope_dim)
    return MlaConfig(
        heads=file.size("num_attention_heads"),
        query_rank=file.size("q_lora_rank") if file.has("q_lora_rank") else None,
        latent_dim=file.size("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=file.size("v_head_dim"),
        scale=(nope_dim + rope_dim) ** -0.5,
        rotary=None,
        output_gate=False,
    )


def _rotated_mla(file: ConfigFile, default_theta: float) -> MlaConfig:
    mla = _mla(file)
    rotary = file.rotary(mla.rope_dim, default_theta)
    return replace(mla, rotary=rotary, scale=mla.scale * file.yarn_gain_on_all_channels**2)


def _feed_forwards(
    file: ConfigFile, default_dense_layers: int, default_limit: float
) -> list[FeedForwardConfig]:
    dense_layers = file.size("first_k_dense_replace", default_dense_layers, minimum=0)
    kinds = file.per_layer(
        "mlp_layer_types", ["dense" if n < dense_layers else "sparse" for n in file.layers]
    )
    no_limits = [0] * len(file.layers)
    limits = file.per_layer("expert_swiglu_limit_list", no_limits)
    shared_limits = file.per_layer("share_expert_swiglu_limit_list", no_limits)
    width = file.size("moe_intermediate_size")
    shared_width = width * file.size("n_shared_experts", 1, minimum=0)
    return [
        MlpConfig(file.size("intermediate_size"), default_limit)
        if kind == "dense"
        else MoeConfig(
            experts=file.size("num_local_experts"),
            expert=MlpConfig(width, limit or default_limit),
            top_k=file.size("num_experts_per_tok"),
            normalize=file.flag("norm_topk_prob", True),
            shared=MlpConfig(shared_width, shared_limit or default_limit) if shared_width else None,
            biased_sigmoid=True,
            scale=file.number("routed_scaling_factor"),
            groups=file.size("n_group"),
            kept_groups=file.size("topk_group"),
        )
        for kind, limit, shared_limit in zip(kinds, limits, shared_limits, strict=True)
    ]
