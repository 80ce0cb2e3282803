"""Matrices as small codes and their scales, the one form that every quantised format is read into.

A weight is its code's value times the scale of its group, which is a run of inputs of one output.
Scales that a checkpoint shares among outputs are repeated, so outputs can be cut or reordered.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

INPUTS_MULTIPLE = 4
"""Kernels need the number of inputs to be a multiple of this."""

_FP4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_WEIGHTS_AT_ONCE = 1 << 22


class Encoding(IntEnum):
    INT8 = 1
    FP8 = 2  # e4m3
    INT4 = 3  # plus 8
    FP4 = 4  # e2m1

    @property
    def per_byte(self) -> int:
        """Of two codes in a byte, the earlier input's is the low half."""
        return 2 if self in (Encoding.INT4, Encoding.FP4) else 1


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # uint8 [outputs, inputs / per_byte]
    scales: Tensor  # bf16, fp16 or fp32 [outputs, groups]. The last group may be short.
    encoding: Encoding
    group: int  # A power of two, at least INPUTS_MULTIPLE.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.encoding.per_byte

    def __len__(self) -> int:
        return len(self.codes)


Weight: TypeAlias = Tensor | Quantized


def quantize(weight: Tensor, encoding: Encoding, group: int) -> Quantized:
    """Rounds to the nearest code, with each group's largest magnitude at the largest code."""
    outputs, inputs = weight.shape
    groups = -(-inputs // group)
    largest = {Encoding.INT8: 127, Encoding.FP8: 448, Encoding.INT4: 7, Encoding.FP4: 6}[encoding]
    codes = weight.new_empty((outputs, inputs // encoding.per_byte), dtype=torch.uint8)
    scale_dtype = torch.float32 if encoding.per_byte == 1 else torch.bfloat16
    scales = weight.new_empty((outputs, groups), dtype=scale_dtype)
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        values = pad(weight[rows].float(), (0, -inputs % group)).unflatten(1, (groups, group))
        scales[rows] = values.abs().amax(2).clamp_(min=1e-30) * (1 / largest)
        codes[rows] = _encode((values / scales[rows, :, None]).flatten(1)[:, :inputs], encoding)
    return Quantized(codes, scales, encoding, group)


def _encode(values: Tensor, encoding: Encoding) -> Tensor:
    if encoding is Encoding.INT8:
        return values.round_().to(torch.int8).view(torch.uint8)
    if encoding is Encoding.FP8:
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    if encoding is Encoding.INT4:
        halves = values.round_() + 8
    else:
        sizes = values.new_tensor(_FP4_VALUES[:8])
        halves = torch.bucketize(values.abs(), (sizes[:-1] + sizes[1:]) / 2) + 8 * (values < 0)
    return (halves[:, 0::2] + 16 * halves[:, 1::2]).to(torch.uint8)


def dequantize(weight: Weight) -> Tensor:
    """In fp32, unless it is a plain tensor already."""
    if isinstance(weight, Tensor):
        return weight
    codes = weight.codes
    if weight.encoding.per_byte == 1:
        values = codes.view(torch.int8 if weight.encoding is Encoding.INT8 else torch.float8_e4m3fn)
    else:
        halves = torch.stack([codes & 15, codes >> 4], 2).flatten(1).int()
        table = _FP4_VALUES if weight.encoding is Encoding.FP4 else range(-8, 8)
        values = torch.tensor(table, device=codes.device)[halves]
    return values.float() * weight.scales.repeat_interleave(weight.group, 1)[:, : weight.shape[1]]


def map_outputs(weight: Weight, arrange: Callable[[Tensor], Tensor]) -> Weight:
    """`arrange` picks, reorders or pads with zeros the rows of a matrix of any width."""
    if isinstance(weight, Tensor):
        return arrange(weight)
    return replace(weight, codes=arrange(weight.codes), scales=arrange(weight.scales))


def concatenate(parts: Sequence[Weight]) -> Weight:
    """Along the outputs. Parts that are not all quantised alike are expanded."""
    if len(parts) == 1:
        return parts[0]
    coded = [part for part in parts if isinstance(part, Quantized)]
    if len(coded) < len(parts) or len({(part.encoding, part.group) for part in coded}) > 1:
        return torch.cat([dequantize(part) for part in parts])
    codes, scales = torch.cat([p.codes for p in coded]), torch.cat([p.scales for p in coded])
    return replace(coded[0], codes=codes, scales=scales)
