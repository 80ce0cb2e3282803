"""Reads a config's `quantization_config`. A ValueError names a format that is not supported."""

import re

from twinserve_engine.models.config_file import ConfigFile
from twinserve_engine.models.quantization import Quantization
from twinserve_kernels.quantized import Encoding

_PACKED_FORMATS = {
    "pack-quantized": ("int", Encoding.INT4),
    "mxfp4-pack-quantized": ("float", Encoding.FP4),
}
_GROUPS = 16, 32, 64, 128, 256


def read_quantization(file: ConfigFile) -> Quantization | None:
    """A multimodal model may state it for its text model alone."""
    for owner in file, file.section("text_config"):
        if owner.has("quantization_config"):
            section = owner.section("quantization_config")
            method = section.text("quant_method", "unnamed")
            if method == "fp8":
                return _block_fp8(section)
            if method == "compressed-tensors":
                return _compressed_tensors(section)
            raise ValueError(
                f"quant_method {method!r} is not supported; use fp8, compressed-tensors"
            )
    return None


def _block_fp8(section: ConfigFile) -> Quantization:
    section.require(fmt="e4m3", activation_scheme="dynamic")
    if not section.has("weight_block_size"):
        raise ValueError("fp8 without weight_block_size is not supported")
    block = section.items("weight_block_size")
    if len(block) != 2 or block[0] not in (1, *_GROUPS) or block[1] not in _GROUPS:
        raise ValueError(f"weight_block_size={block} is not supported")
    skipped = section.items("modules_to_not_convert", []) + section.items("ignored_layers", [])
    return Quantization(Encoding.FP8, block[1], block[0], skipped=_patterns([*skipped, "lm_head"]))


def _compressed_tensors(section: ConfigFile) -> Quantization:
    schemes = section.section("config_groups").sections()
    if len(schemes) != 1:
        raise ValueError(f"compressed-tensors with {len(schemes)} config_groups is not supported")
    scheme, weights = schemes[0], schemes[0].section("weights")
    name = scheme.text("format", section.text("format", "unnamed"))
    if name not in _PACKED_FORMATS:
        raise ValueError(
            f"compressed-tensors format {name!r} is not supported; use {', '.join(_PACKED_FORMATS)}"
        )
    kind, encoding = _PACKED_FORMATS[name]
    section.require(kv_cache_scheme=None, transform_config={}, sparsity_config={})
    weights.require(num_bits=4, type=kind, symmetric=True, strategy="group")
    if weights.has("actorder") and weights.text("actorder") not in ("weight", "static"):
        raise ValueError(f"actorder={weights.text('actorder')!r} is not supported")
    if (group := weights.size("group_size")) not in _GROUPS:
        raise ValueError(f"group_size={group} is not supported")
    targets = ["re:.*" if target == "Linear" else target for target in scheme.items("targets")]
    skipped = section.items("ignore", [])
    return Quantization(encoding, group, targets=_patterns(targets), skipped=_patterns(skipped))


def _patterns(entries: list[str]) -> tuple[str, ...]:
    """Each entry is "re:" and an expression, or part of a module's name."""
    expressions, parts = [], []
    for entry in map(str, entries):
        if entry.startswith("re:"):
            try:
                expressions.append(re.compile(entry.removeprefix("re:")).pattern)
            except re.error as error:
                raise ValueError(f"{entry!r} is not a regular expression: {error}") from error
        else:
            # Multimodal checkpoints have other prefixes.
            parts.append(re.escape(re.sub(r"^.*?(?=\blayers\.|\blm_head)", "", entry)))
    if parts:
        expressions.append(rf"(.*\.)?({'|'.join(parts)})(\.|$)")
    return tuple(expressions)
