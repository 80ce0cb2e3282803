"""The size of a model's cache, and how it is cut into frames for a handoff."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch

from twinserve_engine.layers.block import KvShape, StateShape
from twinserve_engine.models.config import ModelConfig

_KV_FRAME_BYTES = 2 << 20


@dataclass(frozen=True)
class KvPart:
    """[layer, head, token, channel] of these tokens."""

    start: int
    count: int


@dataclass(frozen=True)
class StatePart:
    """The recurrent state, then the convolution state, of the n-th KDA layer."""

    layer: int


Part: TypeAlias = KvPart | StatePart


@dataclass(frozen=True)
class CacheLayout:
    dtype: torch.dtype
    kv_layers: int
    kv: KvShape
    state_layers: int
    state: StateShape

    @staticmethod
    def of(config: ModelConfig, dtype: torch.dtype) -> "CacheLayout":
        (kv,) = set(config.kv_layers.values()) or {KvShape(1, 1)}
        (state,) = set(config.state_layers.values()) or {StateShape(0, 0, 0)}
        return CacheLayout(dtype, len(config.kv_layers), kv, len(config.state_layers), state)

    @property
    def token_bytes(self) -> int:
        return self.kv_layers * self.kv.heads * self.kv.width * self.dtype.itemsize

    @property
    def slot_bytes(self) -> int:
        return self.state_layers * self.part_bytes(StatePart(0))

    def part_bytes(self, part: Part) -> int:
        if isinstance(part, KvPart):
            return part.count * self.token_bytes
        conv_bytes = math.prod(self.state.conv) * self.dtype.itemsize
        return math.prod(self.state.recurrent) * torch.float32.itemsize + conv_bytes

    def parts(self, start: int, end: int, with_state: bool) -> list[Part]:
        """What hands over tokens `start` to `end`, in the order of sending."""
        parts: list[Part] = []
        if self.kv_layers:
            step = max(1, _KV_FRAME_BYTES // self.token_bytes)
            parts += [KvPart(first, min(step, end - first)) for first in range(start, end, step)]
        if with_state:
            parts += map(StatePart, range(self.state_layers))
        return parts
