"""Quantised checkpoints give the logprobs of transformers on their expanded weights."""

import copy
import json
import os
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from tests.ranks.mori_double import Mori
from tests.ranks.worlds import run_world, with_engine
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import edit_config, edit_tensors, oracle_logprobs, random_prompt
from twinserve_cli.plan import plan_tier
from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism, WorkerSettings
from twinserve_engine.models.checkpoint import Checkpoint
from twinserve_engine.models.families import read_model_config
from twinserve_engine.moe import setup
from twinserve_engine.moe.block import Moe
from twinserve_kernels.cpu.launcher import Launcher
from twinserve_kernels.quantized import Encoding, dequantize, quantize

EACH_ENCODING = "fp8", "int4", "mxfp4"
FORMATS = *EACH_ENCODING, "deepseek-fp8", "glm-fp8", "glm-quark"
each_format = pytest.mark.parametrize("form", FORMATS)
PROMPT = random_prompt(23)
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """By format, the oracle and the folder."""
    from tests.support.quantized_models import save_quantized

    folders = {form: tmp_path_factory.mktemp(form) for form in FORMATS}
    return {form: (save_quantized(form, path), path / form) for form, path in folders.items()}


def answer(engine, tokens=16):
    return [(token.token_id, token.logprob) for token in engine.generate(PROMPT, tokens)]


def assert_matches(oracle, reply):
    ids, logprobs = map(list, zip(*reply, strict=True))
    expected = oracle_logprobs(oracle, PROMPT, ids)[range(len(ids)), ids]
    assert np.abs(expected.numpy() - logprobs).max() < 2e-3


def load_and_weigh(folder, **settings):
    """An engine, and the bytes of its packed matrices."""
    sizes, allocate = [], Launcher.zeros_for_weights

    def note(*arguments, **keywords):
        sizes.append((tensor := allocate(*arguments, **keywords)).nbytes)
        return tensor

    with mock.patch.object(Launcher, "zeros_for_weights", note):
        return LocalEngine(folder, **settings), sum(sizes)


@each_format
def test_logprobs_match(quantized, form):
    oracle, folder = quantized[form]
    assert_matches(oracle, answer(LocalEngine(folder, chunked_prefill_size=16)))


@pytest.mark.parametrize("form", EACH_ENCODING)
def test_weights_stay_packed_and_are_planned_so(form, tmp_path):
    from tests.support.quantized_models import save_quantized

    # Whole strips, since the padding of the other fixtures' tiny matrices would hide the answer.
    save_quantized(form, tmp_path, hidden_size=256, moe_intermediate_size=256)
    folder = tmp_path / form
    edit_tensors(
        folder, lambda tensors: {k: t for k, t in tensors.items() if not re.search("vis|mm_", k)}
    )
    stored = (folder / "model.safetensors").stat().st_size
    planned = plan_tier("decode", WorkerSettings(str(folder), device="cpu")).weight_bytes
    resident = load_and_weigh(folder)[1]
    assert resident <= 1.15 * stored
    assert planned == pytest.approx(stored, rel=0.06)
    assert load_and_weigh(folder, load_format="dummy")[1] == pytest.approx(resident, rel=0.02)


@pytest.mark.parametrize("form", ["glm-fp8", "glm-quark"])
def test_the_config_alone_tells_which_of_glms_matrices_are_quantised_how(quantized, form):
    folder = quantized[form][1]
    config = read_model_config(folder)
    checkpoint = Checkpoint([folder / "model.safetensors"], config)
    assert config.weight_bytes(config, 4) == checkpoint.bytes(config, torch.float32)
    assert config.expert_fp8_group == {"glm-fp8": 128, "glm-quark": None}[form]


def test_matrices_that_are_expanded_at_load_count_as_plain(quantized, tmp_path):
    def count(folder, dtype):
        config = read_model_config(folder)
        return Checkpoint([folder / "model.safetensors"], config).bytes(config, dtype)

    folder = quantized["deepseek-fp8"][1]
    config = read_model_config(folder)
    assert count(folder, torch.float32) == config.weight_bytes(config, 4)
    assert count(folder, torch.bfloat16) < count(folder, torch.float32)

    def quantize_embedding(tensors):
        table = tensors[name := "model.embed_tokens.weight"]
        scales = torch.ones([-(-size // 128) for size in table.shape])
        return tensors | {name: table.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    edit_tensors(edited := shutil.copytree(folder, tmp_path / "model"), quantize_embedding)
    assert count(edited, torch.float32) == count(folder, torch.float32)
    assert len(answer(LocalEngine(edited), 2)) == 2


def answer_on_two_ranks(folder):
    """With every matrix divided, and then, once for each encoding, with experts that move."""
    divided = with_engine(folder, {}, answer)
    if os.path.basename(folder) not in EACH_ENCODING:
        return [divided]
    layout, balanced = {"ep_size": 2, "ep_num_redundant_experts": 2}, {"enable_eplb": True}
    with mock.patch.object(Moe, "adopt", autospec=True, side_effect=Moe.adopt) as adopt:
        moved = with_engine(folder, layout, answer, eplb_rebalance_num_iterations=2, **balanced)
    assert adopt.called
    return divided, moved


def answer_all_on_two_ranks(folders, plain):
    with mock.patch.object(setup, "import_mori", lambda _: Mori()), mock.patch.dict(os.environ):
        sent = with_engine(folders[0], {"moe_a2a_backend": "mori"}, lambda e: answer(e, 2))
    rounded = with_engine(plain, {}, answer, quantization="int8")
    return {"mori": sent, "int8": rounded} | dict(
        zip(FORMATS, map(answer_on_two_ranks, folders), strict=True)
    )


@pytest.fixture(scope="module")
def on_two_ranks(quantized):
    folders = [quantized[form][1] for form in FORMATS]
    return run_world(2, answer_all_on_two_ranks, folders, folders[2].with_name("expanded"))


@each_format
def test_two_ranks_divide_blocks_and_move_experts(quantized, on_two_ranks, form):
    for reply in on_two_ranks[form]:
        assert_matches(quantized[form][0], reply)


def test_two_ranks_round_weights_as_one_does(quantized, on_two_ranks):
    engine = LocalEngine(quantized["mxfp4"][1].with_name("expanded"), quantization="int8")
    np.testing.assert_allclose(on_two_ranks["int8"], answer(engine), atol=2e-3)


def test_mori_sends_fp8_rows_to_fp8_experts(quantized, on_two_ranks):
    oracle = copy.deepcopy(quantized["fp8"][0])
    with pytest.raises(AssertionError):
        assert_matches(oracle, on_two_ranks["mori"])
    for name, module in oracle.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda _, given: (dequantize(quantize(given[0], Encoding.FP8, 128)), *given[1:])
            )
    assert_matches(oracle, on_two_ranks["mori"])


def test_the_plan_counts_fp8_rows_only_for_fp8_experts(quantized):
    layout = Parallelism(tp_size=2, moe_a2a_backend="mori")
    fp8, mxfp4 = (
        plan_tier(
            "decode", WorkerSettings(str(quantized[form][1]), device="cpu", parallelism=layout)
        )
        for form in ("fp8", "mxfp4")
    )
    assert mxfp4.traffic.dispatch - fp8.traffic.dispatch == 3 * (160 * 4 - (160 + 2 * 4))


def test_a_share_too_small_for_its_scales_is_refused(quantized):
    settings = WorkerSettings(str(quantized["int4"][1]), parallelism=Parallelism(tp_size=4))
    with pytest.raises(StartupError, match=r"down_proj.weight is quantised in groups of 32 .* 24"):
        plan_tier("decode", settings)


@pytest.mark.parametrize("flag, largest", [("int8", 127), ("fp8", 448)])
def test_quantising_at_load_rounds_all_but_the_routers_and_embedding(tiny, flag, largest):
    model, folder = tiny("granitemoe")
    oracle = copy.deepcopy(model)
    oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.clone())
    for name, weight in oracle.state_dict().items():
        if "_proj" in name or "lm_head" in name:  # Each row is within one group.
            scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / largest)
            codes = (
                (weight / scale).round()
                if flag == "int8"
                else (weight / scale).to(torch.float8_e4m3fn)
            )
            weight.copy_(codes.float() * scale)
    (engine, size), (plain, plain_size) = (
        load_and_weigh(folder, quantization=flag),
        load_and_weigh(folder),
    )
    assert_matches(oracle, answer(engine))
    assert size < 0.35 * plain_size
    assert engine.loaded.fingerprint != plain.loaded.fingerprint


def test_a_checkpoint_is_not_quantised_twice(quantized):
    with pytest.raises(StartupError, match=r"--quantization int8 cannot apply: .* already"):
        LocalEngine(quantized["fp8"][1], quantization="int8")


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: without(t, f"{EXPERT}.weight_scale_inv"), "is F8_E4M3, and has no scales"),
        (
            lambda t: t | {f"{EXPERT}.weight_scale_inv": t[f"{EXPERT}.weight_scale_inv"][:, :1]},
            r"weight_scale_inv is F32 \[1, 1\], but quantization_config implies .* \[1, 2\]",
        ),
        (
            lambda t: (
                without(t, f"{EXPERT}.weight_scale_inv")
                | {f"{EXPERT}.weight": t[f"{EXPERT}.weight"].float()}
            ),
            "must be quantised alike",
        ),
    ],
)
def test_broken_checkpoints_are_refused(quantized, tmp_path, edit, message):
    folder = shutil.copytree(quantized["fp8"][1], tmp_path / "model")
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder)


@pytest.mark.parametrize(
    "form, old, new, message",
    [
        ("fp8", '"fp8"', '"gptq"', "quant_method 'gptq' is not supported"),
        ("fp8", "[128, 128]", "null", "fp8 without weight_block_size"),
        ("fp8", '"dynamic"', '"static"', "activation_scheme='static'"),
        ("int4", '"symmetric": true', '"symmetric": false', "symmetric=False"),
        ("int4", '"num_bits": 4', '"num_bits": 8', "num_bits=8"),
        ("int4", '"num_bits"', '"actorder": "group", "num_bits"', "actorder='group'"),
        ("mxfp4", "mxfp4-pack", "nvfp4-pack", "format 'nvfp4-pack-quantized' is not supported"),
        ("glm-quark", '"fp4"', '"fp6_e2m3"', "Quark's fp6_e2m3 per_group is not supported"),
        ("glm-quark", '"per_block"', '"per_channel"', "Quark's fp8_e4m3 per_channel"),
        ("glm-quark", '"e8m0"', '"float32"', "scale_format='float32'"),
        ("glm-quark", "true", "false", "is_dynamic=False"),
        ("glm-quark", "real_quantized", "fake_quantized", "weight_format='fake_quantized'"),
        ("glm-quark", '"exclude"', '"algo_config": [{"name": "rotation"}], "exclude"', "rotation"),
    ],
)
def test_other_formats_are_refused_by_name(quantized, tmp_path, form, old, new, message):
    folder = shutil.copytree(quantized[form][1], tmp_path / "model")
    stated = json.dumps(json.loads((folder / "config.json").read_text())["quantization_config"])
    edit_config(folder, quantization_config=json.loads(stated.replace(old, new)))
    with pytest.raises(StartupError, match=message):
        LocalEngine(folder)
