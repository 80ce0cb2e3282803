"""The size of a model's cache, and how it is cut into frames for a handoff."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from twinserve_common.errors import StartupError
from twinserve_engine.layers.block import KvShape, StateShape
from twinserve_engine.models.config import ModelConfig
from twinserve_kernels.parameters import FP8_CACHE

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
    kv: KvShape  # in elements of `kv_dtype`
    state_layers: int
    state: StateShape
    # Whether KV is narrower than `dtype`. KDA's state never is.
    is_fp8: bool = False

    @staticmethod
    def of(config: ModelConfig, dtype: torch.dtype, is_fp8: bool = False) -> "CacheLayout":
        (kv,) = set(config.kv_layers.values()) or {KvShape(1, 1)}
        if is_fp8:
            kv = KvShape(kv.heads, kv.width + kv.exact_width * (dtype.itemsize - 1))
        (state,) = set(config.state_layers.values()) or {StateShape(0, 0, 0)}
        return CacheLayout(
            dtype, len(config.kv_layers), kv, len(config.state_layers), state, is_fp8
        )

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8_CACHE if self.is_fp8 else self.dtype

    @property
    def token_bytes(self) -> int:
        return self.kv_layers * self.kv.heads * self.kv.width * self.kv_dtype.itemsize

    @property
    def slot_bytes(self) -> int:
        return self.state_layers * self.part_bytes(StatePart(0))

    @property
    def largest_part_bytes(self) -> int:
        return max(_KV_FRAME_BYTES, self.token_bytes, self.part_bytes(StatePart(0)))

    def part_bytes(self, part: Part) -> int:
        return sum(map(math.prod, self._sections(part)))

    def split(self, part: Part, data: Tensor, shards: int) -> list[Tensor]:
        """A part's bytes, as equal shares of its heads."""
        if shards == 1:
            return [data]
        shapes = self._sections(part)
        sections = data.split([math.prod(shape) for shape in shapes])
        by_shard = [
            section.view(shape[0], shards, -1).transpose(0, 1).flatten(1)
            for section, shape in zip(sections, shapes, strict=True)
        ]
        return [shard.clone() for shard in torch.cat(by_shard, dim=1)]

    def join(self, part: Part, shards: list[Tensor]) -> Tensor:
        """The reverse of `split`."""
        if len(shards) == 1:
            return shards[0]
        shapes = self._sections(part)
        sizes = [math.prod(shape) // len(shards) for shape in shapes]
        whole = [
            section.unflatten(1, (shape[0], -1)).transpose(0, 1).flatten()
            for section, shape in zip(torch.stack(shards).split(sizes, 1), shapes, strict=True)
        ]
        return torch.cat(whole)

    def _sections(self, part: Part) -> list[tuple[int, int, int]]:
        """The arrays that a part is made of, each as [outer, heads, bytes]."""
        itemsize, state = self.dtype.itemsize, self.state
        if isinstance(part, KvPart):
            return [
                (self.kv_layers, self.kv.heads, part.count * self.kv.width * self.kv_dtype.itemsize)
            ]
        return [
            (1, state.heads, state.head_dim**2 * torch.float32.itemsize),
            (state.conv_history * 3, state.heads, state.head_dim * itemsize),
        ]

    def parts(self, start: int, end: int, with_state: bool) -> list[Part]:
        """What hands over tokens `start` to `end`, in the order of sending."""
        parts: list[Part] = []
        if self.kv_layers:
            step = max(1, _KV_FRAME_BYTES // self.token_bytes)
            parts += [KvPart(first, min(step, end - first)) for first in range(start, end, step)]
        if with_state:
            parts += map(StatePart, range(self.state_layers))
        return parts


def choose_fp8(config: ModelConfig, kv_cache_dtype: str) -> bool:
    """Whether --kv-cache-dtype asks for FP8, which is refused where it cannot apply."""
    if kv_cache_dtype == "auto":
        return False
    if not config.kv_layers:
        reason = "this model has no KV cache"
    elif any((kv.width - kv.exact_width) % 4 for kv in config.kv_layers.values()):
        reason = "this model's cached channels are not a multiple of 4"
    else:
        return True
    raise StartupError(f"--kv-cache-dtype {kv_cache_dtype} cannot apply: {reason}")
