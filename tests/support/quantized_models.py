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

PROJECTIONS = r".*(_proj|_with_mqa|\.dense)"
EXPERTS = r".*\.experts\.\d+\..*"
# What GLM quantises besides experts: MLPs, and MLA but for kv_b_proj and the indexer.
GLM_MLPS = r".*\.layers\.0\.mlp\..*|.*\.shared_experts\..*"
GLM_MLA = r".*\.layers\.[13]\.self_attn\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj)"
# A family, and how it packs the modules that each expression matches.
CHECKPOINTS = {
    "fp8": ("bailing_hybrid", {"fp8": PROJECTIONS}),
    "deepseek-fp8": ("deepseek_v3", {"fp8": PROJECTIONS}),
    "int4": ("kimi_k25", {"int4": EXPERTS}),
    "mxfp4": ("bailing_hybrid", {"mxfp4": EXPERTS}),
    "glm-fp8": ("glm5_next", {"fp8": f"{EXPERTS}|{GLM_MLPS}|{GLM_MLA}"}),
    "glm-quark": ("glm5_next", {"mxfp4": f"{EXPERTS}|{GLM_MLPS}", "fp8": GLM_MLA}),
}
# Quark's codes and scales are those of the other libraries, under these names.
QUARK_PARTS = {"weight_packed": "weight", "weight_scale_inv": "weight_scale"}


def save_quantized(name, folder, **sizes):
    """Writes a model to `folder / name`, and returns transformers on the expanded weights."""
    family, forms = CHECKPOINTS[name]
    model = build(family, **SIZES | sizes)
    model.save_pretrained(folder / "expanded")
    shutil.copytree(folder / "expanded", folder / name)
    stored, modules = {}, {form: [] for form in (*forms, None)}
    part_names = QUARK_PARTS if name == "glm-quark" else {}

    def expand(tensors):
        for key, tensor in tensors.items():
            module, _, part = key.rpartition(".")
            form = next((form for form in forms if re.fullmatch(forms[form], module)), None)
            parts = {part: tensor}
            if form:
                parts, tensors[key] = _pack_fp8(tensor) if form == "fp8" else _pack(form, tensor)
            stored.update({f"{module}.{part_names.get(p, p)}": parts[p] for p in parts})
            modules[form] += [module] * (part == "weight")
        return tensors

    edit_tensors(folder / "expanded", expand)
    edit_tensors(folder / name, lambda _: {key: t.contiguous() for key, t in stored.items()})
    edit_config(folder / name, quantization_config=_describe(name, modules))
    return type(model).from_pretrained(folder / "expanded").float().eval()


def _describe(name, modules):
    if name in ("fp8", "deepseek-fp8"):
        return transformers.FineGrainedFP8Config().to_dict()
    if name == "glm-fp8":  # The hub's list lacks the prefix that the tensors have.
        plain = [module.replace(".language_model.", ".") for module in modules[None]]
        return transformers.FineGrainedFP8Config(modules_to_not_convert=plain).to_dict()
    if name == "glm-quark":
        fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
        fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
        return {
            "quant_method": "quark",
            "global_quant_config": {"weight": fp4, "input_tensors": fp4 | {"is_dynamic": True}},
            "layer_quant_config": {module: {"weight": fp8} for module in modules["fp8"]},
            "exclude": ["*lm_head", "*.layers.0.self_attn*", "model.language_model.layers.2.s*"],
            "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
        }
    ignore = ["lm_head", "re:.*(attention|self_attn|shared_experts)", r"re:.*mlp\.\w+_proj"]
    scheme, format_ = _scheme(name)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_, ignore=ignore)
    return config.model_dump(mode="json")


def _pack_fp8(weight):
    """Its parts in a checkpoint, and what they expand to."""
    arguments = preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    codes = quantize(weight, scales, None, arguments, dtype=torch.float8_e4m3fn)
    expanded = dequantize(codes, scales, None, arguments)
    return {"weight": codes, "weight_scale_inv": scales}, expanded


def _scheme(form):
    scheme = preset_name_to_scheme("W4A16" if form == "int4" else "MXFP4A16", ["Linear"])
    scheme.weights.group_size = 32
    return scheme, "pack-quantized" if form == "int4" else "mxfp4-pack-quantized"


def _pack(form, weight):
    """Likewise, in four bits."""
    scheme, format_ = _scheme(form)
    compressor = BaseCompressor.get_value_from_registry(format_)
    groups = weight.unflatten(1, (-1, 32))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    parts = compressor.compress({"weight": weight, "weight_scale": scales.bfloat16()}, scheme)
    # Wide scales keep the library from rounding the weights that it expands.
    wide = {"weight_scale": parts["weight_scale"].float()} if form == "int4" else {}
    return parts, compressor.decompress(parts | wide, scheme)["weight"].float()
