"""Reads safetensors shards one tensor at a time, under one naming scheme."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinserve_common.errors import StartupError
from twinserve_engine.models.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig
from twinserve_engine.models.quantization import Quantization, cut_inputs
from twinserve_kernels.quantized import INPUTS_MULTIPLE, Encoding, Quantized, Weight

# From the names on the hub and inside transformers to those in `ModelConfig.shapes`, in order.
_RENAMES = (
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("model.language_model.", "model."),
    ("model.blocks.", "model.layers."),
    (".word_embeddings.", ".embed_tokens."),
    (".attention.", ".self_attn."),
    (".self_attn.dense.", ".self_attn.o_proj."),
    (".forget_gate.", "."),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".block_sparse_moe.", ".mlp."),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
    (".expert_bias", ".e_score_correction_bias"),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".weight_packed", ".weight"),
    (".weight_scale_inv", ".weight_scale"),
)
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# The type of a quantised matrix, the codes in each of its elements, and the types of its scales.
_CODED = {
    Encoding.FP8: ("F8_E4M3", 1, tuple(_DTYPES)),
    Encoding.INT4: ("I32", 8, tuple(_DTYPES)),
    Encoding.FP4: ("U8", 2, ("U8",)),
}
# Kernels take these plain, however they are stored.
_EXPANDED = ".kv_b_proj.weight", ".mlp.gate.weight", f"{EMBEDDING}.weight"
# What has been read from a mapped shard counts as this process's memory until it is reopened.
_MAX_MAPPED_BYTES = 64 << 20


@dataclass(frozen=True)
class _Stored:
    """A stored tensor, or the part of one that `index` selects."""

    shard: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    index: tuple[int | slice, ...] = ()


class Checkpoint:
    """Checks every name and shape on opening, so that a wrong checkpoint fails before loading."""

    def __init__(
        self, shards: Sequence[Path], config: ModelConfig, dtype: torch.dtype | None = None
    ) -> None:
        """Matrices are converted to `dtype`, if given."""
        self.shapes = config.shapes
        self._dtype = dtype
        self._stored: dict[str, _Stored] = {}
        # Both by the name of their matrix.
        self._scales: dict[str, _Stored] = {}
        self._quantizations: dict[str, Quantization] = {}
        self._open_shard: Any = None
        self._open_path: Path | None = None
        self._mapped_bytes = 0
        spare_head = None
        for path in shards:
            for name, stored in _list_shard(path):
                if name in self._stored:
                    raise StartupError(f"the checkpoint holds {name} twice")
                if name in self.shapes:
                    self._stored[name] = stored
                elif config.quantizations and name.removesuffix("_scale") in self.shapes:
                    self._scales[name.removesuffix("_scale")] = stored
                elif name == f"{HEAD}.weight":
                    spare_head = stored
                elif not _is_unused_by_design(name, config):
                    raise StartupError(
                        f"{path} holds {stored.key}, which the config has no use for"
                    )
        by_dtype = {_CODED[kind.encoding][0]: kind for kind in config.quantizations}
        for name, stored in self._stored.items():
            if name in self._scales:
                kind = by_dtype.get(stored.dtype, config.quantizations[-1])
                _check_quantized(stored, self._scales[name], self.shapes[name], kind)
                self._quantizations[name] = kind
            else:
                _check(stored, self.shapes[name])
        self._check_experts_are_alike()
        if missing := [name for name in self.shapes if name not in self._stored]:
            others = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
            raise StartupError(f"the checkpoint lacks {missing[0]}{others}")
        if spare_head and not _start_alike(spare_head, self._stored[f"{EMBEDDING}.weight"]):
            raise StartupError(
                f"{spare_head.key} differs from the embedding, but config.json ties them; "
                "set tie_word_embeddings to false to use it"
            )

    def bytes(self, shard: ModelConfig, expanded_dtype: torch.dtype) -> int:
        """What one rank holds, if the quantised matrices that it expands take `expanded_dtype`."""
        total = 0
        for name, own in shard.shapes.items():
            if name not in self._scales:
                total += math.prod(own) * self._dtype_of(name).itemsize
            elif name.endswith(_EXPANDED):
                total += math.prod(own) * expanded_dtype.itemsize
            else:
                total += self._quantizations[name].bytes(name, self.shapes[name], own)
        return total

    @property
    def dtype(self) -> torch.dtype:
        """That of the embedding or, if that is quantised, of the last norm."""
        name = f"{EMBEDDING}.weight"
        return self._dtype or self._dtype_of(
            f"{FINAL_NORM}.weight" if name in self._scales else name
        )

    def read(self, name: str, cut: tuple[slice, ...]) -> Weight:
        tensor = self._map(self._stored[name])
        if name in self._scales:
            return self._read_quantized(name, tensor, cut, self._quantizations[name])
        return tensor.reshape(self.shapes[name])[cut].to(self._dtype_of(name), copy=True)

    def _read_quantized(
        self, name: str, codes: Tensor, cut: tuple[slice, ...], quantization: Quantization
    ) -> Quantized:
        outputs, inputs = self.shapes[name]
        blocks = torch.arange(outputs)[cut[0]] // quantization.block_outputs
        scales = self._map(self._scales[name])[blocks]
        if scales.dtype == torch.uint8:  # e8m0, which is the exponent of a bf16.
            scales = (scales.to(torch.int16) << 7).view(torch.bfloat16)
        rows = codes.view(torch.uint8)[cut[0]]
        start, stop, _ = cut[1].indices(inputs)
        group = quantization.group_in_share(name, inputs, stop - start)
        weight = Quantized(rows, scales, quantization.encoding, quantization.group)
        return cut_inputs(weight, start, stop, group)

    def _check_experts_are_alike(self) -> None:
        """A layer's experts are packed together, and so are a gate and its up projection."""
        first: dict[str, str] = {}
        for name in self._stored if self._scales else ():
            kind = re.sub(r"\.experts\.\d+", ".experts", name).replace(".up_proj", ".gate_proj")
            other = first.setdefault(kind, name)
            if len({self._scales[n].dtype if n in self._scales else "" for n in (name, other)}) > 1:
                raise StartupError(f"{name} and {other} must be quantised alike")

    def _map(self, stored: _Stored) -> Tensor:
        if stored.shard != self._open_path or self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open_shard = safe_open(stored.shard, "pt")
            self._open_path, self._mapped_bytes = stored.shard, 0
        tensor = self._open_shard.get_tensor(stored.key)[stored.index]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _dtype_of(self, name: str) -> torch.dtype:
        if self._dtype is not None and len(self.shapes[name]) == 2:
            return self._dtype
        return _DTYPES[self._stored[name].dtype]


def _list_shard(path: Path) -> Iterator[tuple[str, _Stored]]:
    try:
        shard = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    for key in shard.offset_keys():
        name = key
        for old, new in _RENAMES:
            name = name.replace(old, new)
        header = shard.get_slice(key)
        yield from _unstack(name, _Stored(path, key, header.get_dtype(), tuple(header.get_shape())))


def _unstack(name: str, stored: _Stored) -> Iterator[tuple[str, _Stored]]:
    """Names the parts of a tensor that holds several experts or convolutions."""
    if name.endswith(".conv1d.weight") and len(stored.shape) == 3:
        stem = name.removesuffix("conv1d.weight")
        yield from _split_rows(stored, [f"{stem}{part}_conv1d.weight" for part in "qkv"])
    elif name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and len(stored.shape) == 3:
        stem, _, kind = name.rpartition(".")
        for expert in range(stored.shape[0]):
            matrix = replace(stored, shape=stored.shape[1:], index=(expert,))
            parts = kind.split("_")[:-1]
            yield from _split_rows(matrix, [f"{stem}.{expert}.{p}_proj.weight" for p in parts])
    else:
        yield name, stored


def _split_rows(stored: _Stored, names: list[str]) -> Iterator[tuple[str, _Stored]]:
    rows = -(-stored.shape[0] // len(names))
    for part, name in enumerate(names):
        start, stop = part * rows, min((part + 1) * rows, stored.shape[0])
        index = (*stored.index, slice(start, stop))
        yield name, replace(stored, shape=(stop - start, *stored.shape[1:]), index=index)


def _check(stored: _Stored, shape: tuple[int, ...]) -> None:
    if stored.dtype not in _DTYPES:
        raise StartupError(
            f"{stored.key} is {stored.dtype}, and has no scales; weights must be BF16, F16 or F32"
        )
    # Checkpoints differ in axes of size 1.
    if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1]:
        raise StartupError(
            f"{stored.key} has shape {list(stored.shape)}, but the config implies {list(shape)}"
        )


def _check_quantized(
    codes: _Stored, scales: _Stored, shape: tuple[int, ...], quantization: Quantization
) -> None:
    if len(shape) != 2 or shape[1] % INPUTS_MULTIPLE:
        raise StartupError(f"{codes.key} cannot be quantised in the shape {list(shape)}")
    (outputs, inputs), (dtype, per_element, scale_dtypes) = shape, _CODED[quantization.encoding]
    blocks = -(-outputs // quantization.block_outputs), -(-inputs // quantization.group)
    expected = (
        (codes, (dtype,), (outputs, -(-inputs // per_element))),
        (scales, scale_dtypes, blocks),
    )
    for stored, dtypes, stored_shape in expected:
        if stored.dtype not in dtypes or stored.shape != stored_shape:
            raise StartupError(
                f"{stored.key} is {stored.dtype} {list(stored.shape)}, but quantization_config "
                f"implies {' or '.join(dtypes)} {list(stored_shape)}"
            )


def _is_unused_by_design(name: str, config: ModelConfig) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    is_draft = layer is not None and int(layer[1]) in config.draft_layers
    is_vision = re.match(r"(model\.)?(visual|vision_tower|mm_projector)\.", name) is not None
    return is_draft or is_vision or name.endswith((".rotary_emb.inv_freq", ".weight_shape"))


def _start_alike(*tables: _Stored) -> bool:
    """Training a head moves all its rows, so a few tell it from a copy, in whatever dtype."""
    first, second = (safe_open(t.shard, "pt").get_slice(t.key)[:64].bfloat16() for t in tables)
    return torch.equal(first, second)
