"""Reads a config's `quantization_config`. A ValueError names a format that is not supported."""

import fnmatch
import re
from dataclasses import replace
from typing import Any

from twinserve_engine.models.config_file import ConfigFile
from twinserve_engine.models.quantization import Modules, Quantization
from twinserve_kernels.quantized import Encoding

_PACKED_FORMATS = {
    "pack-quantized": ("int", Encoding.INT4),
    "mxfp4-pack-quantized": ("float", Encoding.FP4),
}
_GROUPS = 16, 32, 64, 128, 256
# Quark's algorithms that leave nothing to do at run time, unlike its rotations.
_FOLDED_ALGORITHMS = "autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth"


def read_quantizations(file: ConfigFile) -> tuple[Quantization, ...]:
    """A multimodal model may state them for its text model alone."""
    readers = {"compressed-tensors": _compressed_tensors, "fp8": _block_fp8, "quark": _quark}
    for owner in file, file.section("text_config"):
        if owner.has("quantization_config"):
            section = owner.section("quantization_config")
            if (method := section.text("quant_method", "unnamed")) not in readers:
                raise ValueError(
                    f"quant_method {method!r} is not supported; use {', '.join(readers)}"
                )
            return readers[method](section)
    return ()


def _block_fp8(section: ConfigFile) -> tuple[Quantization]:
    section.require(fmt="e4m3", activation_scheme="dynamic")
    skipped = section.items("modules_to_not_convert", []) + section.items("ignored_layers", [])
    blocks = _fp8_blocks(section, "weight_block_size")
    return (replace(blocks, skipped=_modules([*skipped, "lm_head"])),)


def _fp8_blocks(section: ConfigFile, key: str) -> Quantization:
    if not section.has(key):
        raise ValueError(f"fp8 without {key} is not supported")
    block = section.items(key)
    if len(block) != 2 or block[0] not in (1, *_GROUPS) or block[1] not in _GROUPS:
        raise ValueError(f"{key}={block} is not supported")
    return Quantization(Encoding.FP8, block[1], block[0])


def _compressed_tensors(section: ConfigFile) -> tuple[Quantization]:
    schemes = list(section.section("config_groups").sections().values())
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
    targets = None if "Linear" in scheme.items("targets") else _modules(scheme.items("targets"))
    skipped = _modules(section.items("ignore", []))
    return (Quantization(encoding, group, targets=targets, skipped=skipped),)


def _quark(section: ConfigFile) -> tuple[Quantization, ...]:
    """One scheme for the model, and others for the layers that it names."""
    section.require(kv_cache_quant_config={}, layer_type_quant_config={}, softmax_quant_spec=None)
    section.section("export").require(weight_format="real_quantized")
    for algorithm in section.items("algo_config", []):
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        if name not in _FOLDED_ALGORITHMS:
            raise ValueError(f"Quark's algorithm {name!r} is not supported")
    layers: dict[Quantization, list[str]] = {}
    for name, scheme in section.section("layer_quant_config").sections().items():
        layers.setdefault(_quark_scheme(scheme), []).append(name)
    general = _quark_scheme(section.section("global_quant_config"))
    # A checkpoint's matrices are told apart by their types.
    if len(kinds := {general, *layers}) > len({kind.encoding for kind in kinds}):
        raise ValueError("Quark with several block_size values is not supported")
    named = [replace(kind, targets=_modules(names)) for kind, names in layers.items()]
    skipped = _modules(section.items("exclude", []))
    return tuple(replace(kind, skipped=skipped) for kind in (*named, general))


def _quark_scheme(scheme: ConfigFile) -> Quantization:
    scheme.require(bias=None, output_tensors=None)
    scheme.section("input_tensors").require(is_dynamic=True)
    weight = scheme.section("weight")
    form = weight.text("dtype"), weight.text("qscheme")
    if form == ("fp8_e4m3", "per_block"):
        return _fp8_blocks(weight, "block_size")
    if form != ("fp4", "per_group"):
        raise ValueError(
            f"Quark's {' '.join(form)} is not supported; use fp4 per_group, fp8_e4m3 per_block"
        )
    weight.require(group_size=32, scale_format="e8m0")
    return Quantization(Encoding.FP4, 32)


def _modules(entries: list[Any]) -> Modules:
    """Each entry is "re:" and an expression, a pattern with `*`, or part of a module's name."""
    expressions, parts = [], set()
    for entry in map(str, entries):
        # Multimodal checkpoints have other prefixes.
        part = re.sub(r"^.*?(?=\blayers\.|\blm_head)", "", entry)
        if entry.startswith("re:"):
            try:
                expressions.append(re.compile(entry.removeprefix("re:")))
            except re.error as error:
                raise ValueError(f"{entry!r} is not a regular expression: {error}") from error
        elif "*" in part:
            expressions.append(re.compile(rf"(.*\.)?{fnmatch.translate(part)}"))
        else:
            parts.add(part)
    return Modules(frozenset(parts), tuple(expressions))
