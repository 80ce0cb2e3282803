"""Tiny random models of every family, built by transformers, which is also their oracle."""

import copy
import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 251
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
HYBRID = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 28,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
GQA = {"num_key_value_heads": 2}
DEEPSEEK = {key: value for key, value in HYBRID.items() if key != "num_local_experts"} | {
    "n_routed_experts": 8,
    "q_lora_rank": 24,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
# For the families whose text model is one part of a multimodal one.
VISION = {
    "glm5_next": {
        "depth": 1,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 8,
        "out_hidden_size": 8,
        "projection_intermediate_size": 8,
    },
    "kimi_k25": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    },
}
# Each family turns on whatever it alone has.
FAMILIES = {
    "kimi_linear": HYBRID
    | {
        "linear_head_dim": 16,
        "linear_num_heads": 8,
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    },
    "bailing_hybrid": HYBRID
    | {
        "q_lora_rank": 24,
        "n_group": 4,
        "topk_group": 2,
        "head_dim": 16,
        "layer_group_size": 3,
        "first_k_dense_replace": 1,
        "rope_theta": 500.0,
        "expert_swiglu_limit_list": [0, 0, 0.5, 0.75],
        "share_expert_swiglu_limit_list": [0, 0.6, 0, 0.4],
    },
    "deepseek_v3": DEEPSEEK,
    "kimi_k25": DEEPSEEK | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "glm5_next": {key: value for key, value in DEEPSEEK.items() if key != "rope_parameters"}
    | {
        "qk_rope_head_dim": 0,
        "linear_head_dim": 16,
        "linear_num_heads": 4,
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        # Groups straddle pages. With few heads scores would often tie at 0, where torch may
        # pick either.
        "index_kpool": 3,
        "index_topk": 12,
        "index_n_heads": 20,
        "index_head_dim": 12,
    },
    "granitemoe": GQA
    | {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": GQA
    | {
        "head_dim": 24,
        "attention_bias": True,
        "moe_intermediate_size": 28,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "mlp_only_layers": [2],
    },
    "qwen3": GQA
    | {
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "llama": GQA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 1e3,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
}


def build(family, **overrides):
    torch.manual_seed(0)
    values, kind = copy.deepcopy(COMMON | FAMILIES[family] | overrides), "AutoModelForCausalLM"
    if family in VISION:
        parts = {"text_config": values, "vision_config": dict(VISION[family])}
        values, kind = parts | {"tie_word_embeddings": False}, "AutoModelForImageTextToText"
    config = transformers.AutoConfig.for_model(family, **values)
    model = getattr(transformers, kind).from_config(config).float().eval()
    # transformers starts norms at one and biases at zero, where ignoring them would go unseen.
    # It also starts KDA with a decay so strong that the state hardly matters.
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("correction_bias", ".bias")):
            tensor.normal_(0, 0.1)
        elif name.endswith("A_log"):
            tensor.uniform_(-0.5, 0.5)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-6, 0)
        elif "conv1d" in name:
            tensor.normal_(0, 0.5)
        elif name.endswith(("hc.base", "hc.scale", "compress_ape")):
            tensor.normal_(0, 1)
        elif name.endswith(("hc.fn", "compress_gate")):
            tensor.normal_(0, 0.1)
        elif family == "glm5_next" and name.endswith(
            ("up_proj", "up_proj.weight", "gate_proj.weight")
        ):
            tensor[..., ::7, :] *= 8  # Some channels reach SwiGLU's limit.
        elif family == "glm5_next" and name.endswith(("down_proj", "down_proj.weight")):
            tensor /= 8  # Or those channels would drown what attention adds.
    return model


def random_prompt(length, seed=0, vocab=VOCAB):
    return random.Random(seed * 100_003 + length).choices(range(3, vocab), k=length)


def round_to_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(round_to_fp8(keys), round_to_fp8(values), *args, **kwargs)


@torch.no_grad()
def oracle_logprobs(model, prompt, generated, kv_cache_dtype="auto"):
    """[generated token, vocabulary]: what each was drawn from."""
    cache = {"cache": Fp8Cache(config=model.config)} if kv_cache_dtype == "fp8" else {}
    logits = model(torch.tensor([prompt + generated[:-1]]), use_cache=False, **cache).logits[0]
    return logits[len(prompt) - 1 :].float().log_softmax(-1)


def edit_config(folder, drop=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in edit(load_file(path)).items()}, path)
