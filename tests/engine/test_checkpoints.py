"""Every way in which a model is stored gives the same answers, and a wrong one is refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import (
    FAMILIES,
    build,
    edit_config,
    edit_tensors,
    oracle_logprobs,
    random_prompt,
)
from twinserve_common.errors import StartupError
from twinserve_engine.models.families import read_model_config
from twinserve_kernels.batch import PAGE_SIZE


def assert_matches(model, folder, **settings):
    prompt = random_prompt(70)
    tokens = LocalEngine(folder, **settings).generate(prompt, 8, temperature=1.0, seed=1)
    ids = [token.token_id for token in tokens]
    expected = oracle_logprobs(model, prompt, ids)[range(8), ids]
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_names_used_inside_transformers(editable, family):
    model, folder = editable(family)
    edit_tensors(folder, lambda _: model.state_dict())
    assert_matches(model, folder)


def test_kimi_linear_as_on_the_hub(editable):
    model, folder = editable("kimi_linear")

    def as_on_hub(tensors):
        for name, tensor in tensors.items():
            name = name.replace("layers.0.block_sparse_moe.", "layers.0.mlp.")
            yield name, tensor.view(1, 1, -1, 1) if name.endswith("A_log") else tensor

    edit_tensors(folder, lambda tensors: dict(as_on_hub(tensors)))
    hub_config = {
        "model_type": "kimi_linear",
        "vocab_size": 251,
        "hidden_size": 72,
        "head_dim": 18,
        "intermediate_size": 100,
        "moe_intermediate_size": 28,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "model_max_length": 2048,
        "first_k_dense_replace": 1,
        "num_experts": 8,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "num_expert_group": 1,
        "topk_group": 1,
        "moe_renormalize": True,
        "routed_scaling_factor": 2.446,
        "q_lora_rank": None,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "mla_use_nope": True,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "head_dim": 16,
            "num_heads": 8,
            "short_conv_kernel_size": 4,
        },
    }
    (folder / "config.json").write_text(json.dumps(hub_config))
    assert_matches(model, folder)


def test_kimi_k2_as_on_the_hub(editable):
    model, folder = editable("kimi_k25")

    def as_on_hub(tensors):
        for name, tensor in tensors.items():
            yield name.replace("language_model.model.blocks", "language_model.model.layers"), tensor
        yield "language_model.model.layers.4.eh_proj.weight", torch.zeros(72, 144)

    edit_tensors(folder, lambda tensors: dict(as_on_hub(tensors)))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "kimi_k2", "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    rope["type"] = rope.pop("rope_type")
    edit_config(folder, text_config=text)
    assert_matches(model, folder)
    # Before K2.5, the text model was the whole checkpoint.
    (folder / "config.json").write_text(json.dumps(text))
    assert_matches(model, folder)


def test_glm_as_on_the_hub(editable):
    model, folder = editable("glm5_next")
    draft = {"model.language_model.layers.4.eh_proj.weight": torch.zeros(72, 144)}
    edit_tensors(folder, lambda tensors: tensors | draft)
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    text = {key: value for key, value in saved.items() if not key.startswith("linear_")}
    text["layer_types"] = ["linear_attention", "deepseek_sparse_attention"] * 2
    text["linear_attn_config"] = {"num_heads": 4, "head_dim": 16, "gate_lower_bound": -5.0}
    edit_config(folder, text_config=text)
    assert_matches(model, folder)
    # The comparison is fine enough to see dense attention, or no clamp.
    for change in {"index_topk": 120}, {"swiglu_limit": 1e9}:
        edit_config(folder, text_config=text | change)
        with pytest.raises(AssertionError):
            assert_matches(model, folder)


def test_ling_as_on_the_hub(editable):
    model, folder = editable("bailing_hybrid")

    def as_on_hub(tensors):
        for name, tensor in tensors.items():
            is_mla = ".layers.2." in name
            yield name if is_mla else name.replace(".dense.", ".o_proj."), tensor
        yield "model.layers.4.eh_proj.weight", torch.zeros(72, 144)

    edit_tensors(folder, lambda tensors: dict(as_on_hub(tensors)))
    saved_only = ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"]
    edit_config(
        folder,
        drop=[*saved_only, "rope_parameters", "num_local_experts"],
        head_dim=16,
        num_experts=8,
        partial_rotary_factor=0.5,
        rope_scaling=None,
    )
    assert_matches(model, folder)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("bailing_hybrid", {"kda_safe_gate": False, "q_lora_rank": None, "norm_topk_prob": False}),
        ("kimi_linear", {"layer_types": ["linear_attention"] * 4, "linear_conv_kernel_dim": 3}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_config_options(tmp_path, family, overrides):
    model = build(family, **overrides)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_computed_in_fp32(tmp_path, dtype):
    model = build("bailing_hybrid")
    for parameter in model.state_dict().values():
        parameter.copy_(parameter.to(dtype))
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: t.to(dtype) for name, t in tensors.items()})
    assert_matches(model, tmp_path)


def test_yarn_added_by_hand_keeps_the_base_and_extends_the_context(editable):
    _, folder = editable("llama")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    edit_config(folder, rope_scaling=yarn)
    config = read_model_config(folder)
    assert (config.stages[0].block.rotary.theta, config.max_positions) == (1e3, 4096)


def test_a_trained_head_is_not_dropped_for_the_tied_embedding(editable):
    _, folder = editable("llama")
    edit_config(folder, tie_word_embeddings=True)
    with pytest.raises(StartupError, match="set tie_word_embeddings to false"):
        LocalEngine(folder)


def test_config_with_a_bom_and_crlf(editable):
    model, folder = editable("llama")
    path = folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches(model, folder)


def test_dummy_weights_serve_a_bare_config_alike_each_time(editable):
    _, folder = editable("kimi_linear")
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="--load-format dummy"):
        LocalEngine(folder)
    first, second = (
        LocalEngine(folder, load_format="dummy").generate(random_prompt(20), 8) for _ in range(2)
    )
    assert first == second
    assert all(-6 < token.logprob < 0 for token in first)


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {name: t[name] for name in t if name != NORM}, f"lacks {NORM}"),
        (lambda t: t | {"model.layers.0.self_attn.q_norm.weight": t[NORM]}, "weight, which"),
        (lambda t: t | {NORM: t[NORM][:70]}, r"shape \[70\], but the config implies \[72\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, "is I8"),
    ],
)
def test_wrong_tensors_are_refused(editable, edit, message):
    _, folder = editable("llama")
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder)


@pytest.mark.parametrize("name", ["./missing", "/missing/model", "https://host/owner/model"])
def test_a_mistyped_folder_is_refused(name):
    with pytest.raises(StartupError, match="neither a folder nor a name like owner/model"):
        LocalEngine(name)


def test_a_truncated_shard_is_refused(editable):
    _, folder = editable("llama")
    path = folder / "model.safetensors"
    save_file({"a": torch.zeros(100)}, path)
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2' is not supported; use bailing_hybrid"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "72"}, "hidden_size must be a whole number"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "'dynamic' is not supported"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("granitemoe", {"num_experts_per_tok": 7}, "cannot pick 7 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        ("glm5_next", {"text_config": {"indexer_types": ["shared"]}}, "holds 'shared'"),
        ("kimi_k25", {"text_config": {"model_type": "llama"}}, "'llama' is not supported"),
        ("kimi_k25", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("kimi_linear", {"attention_bias": True}, "attention_bias=True is not supported"),
        ("kimi_linear", {"attn_res_block_size": 4}, "attn_res_block_size"),
        ("bailing_hybrid", {"architectures": ["BailingMoeV2_5ForCausalLM"]}, "Ling 2"),
    ],
)
def test_unsupported_configs_are_refused(editable, family, changes, message):
    _, folder = editable(family)
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"vocab_size": 10**11}, {}, "not enough memory: the weights need"),
        ({}, {"max_total_tokens": 10**11}, "not enough memory: a cache for"),
        ({}, {"max_running_requests": 10**10}, "not enough memory: a cache for"),
        ({}, {"context_length": 4096}, "past the model's 2048"),
        ({}, {"context_length": 512, "max_total_tokens": 256}, "past --max-total-tokens"),
    ],
)
def test_what_does_not_fit_is_refused(editable, changes, settings, message):
    _, folder = editable("kimi_linear")
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder, load_format="dummy", **settings)


def test_the_rotary_table_comes_out_of_the_memory_budget(editable):
    _, folder = editable("llama")
    edit_config(folder, max_position_embeddings=10**6)
    budget = 20 * 10**6
    loaded = LocalEngine(folder, load_format="dummy", memory_budget=budget).loaded
    config, capacity = loaded.model.config, loaded.capacity
    table = config.stages[0].block.rotary.table(capacity.context_length)
    cache_bytes = capacity.pages * PAGE_SIZE * loaded.pool.layout.token_bytes
    assert 0.9 * budget < config.weight_bytes(config, 4) + table.nbytes + cache_bytes <= budget
