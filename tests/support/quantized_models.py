"""Tiny checkpoints in each quantised format, packed and unpacked by code that is not ours."""

import re
import shutil

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support.tiny_models import build, edit_config, edit_tensors

# Blocks of 128 are partial along both axes, and two ranks divide blocks and groups.
SIZES = {
    "hidden_size": 160,
    "intermediate_size": 320,
    "moe_intermediate_size": 96,
    "q_lora_rank": 32,
    "v_head_dim": 16,
    "initializer_range": 0.06,
}


def save_quantized(form, folder, **sizes):
    """Writes a Ling model to `folder / form`, and returns transformers on the expanded weights."""
    build("bailing_hybrid", **SIZES | sizes).save_pretrained(folder / "expanded")
    shutil.copytree(folder / "expanded", folder / form)
    pack, config, chosen = _block_fp8() if form == "fp8" else _four_bits(form)
    stored = {}

    def expand(tensors):
        for name, tensor in tensors.items():
            if re.fullmatch(chosen, name):
                parts, tensors[name] = pack(tensor)
                stored.update({name.removesuffix("weight") + part: parts[part] for part in parts})
            else:
                stored[name] = tensor
        return tensors

    edit_tensors(folder / "expanded", expand)
    edit_tensors(folder / form, lambda _: {name: t.contiguous() for name, t in stored.items()})
    edit_config(folder / form, quantization_config=config)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "expanded").float().eval()


def _block_fp8():
    """Everything but the embedding, the head and the routers, as in DeepSeek-V3."""
    arguments = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights

    def pack(weight):
        sizes = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
        scales = sizes / 448
        codes = quantize(weight, scales, None, arguments, dtype=torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, dequantize(
            codes, scales, None, arguments
        )

    config = transformers.FineGrainedFP8Config().to_dict()
    return pack, config, r".*(_proj|_with_mqa|\.dense)\.weight"


def _four_bits(form):
    """Only the routed experts, as in Kimi K2.6."""
    preset, name = (
        ("W4A16", "pack-quantized") if form == "int4" else ("MXFP4A16", "mxfp4-pack-quantized")
    )
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = 32
    compressor = BaseCompressor.get_value_from_registry(name)

    def pack(weight):
        groups = weight.unflatten(1, (-1, 32))
        scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        parts = compressor.compress({"weight": weight, "weight_scale": scales.bfloat16()}, scheme)
        # Wide scales keep the library from rounding the weights that it expands.
        wide = {"weight_scale": parts["weight_scale"].float()} if form == "int4" else {}
        return parts, compressor.decompress(parts | wide, scheme)["weight"].float()

    ignore = [
        "lm_head",
        "re:.*attention.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|down)_proj",
    ]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=name, ignore=ignore)
    return pack, config.model_dump(mode="json"), r".*\.experts\.\d+\..*\.weight"
