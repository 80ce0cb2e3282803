"""Random weights for a bare config, the same in every process."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.models.config import EMBEDDING, ModelConfig

# Each tensor is a window on one cycle of noise, which is far quicker than drawing billions of
# numbers. The length is prime, so that the rows of a larger tensor do not repeat.
_NOISE_LENGTH = 4_194_301
# Blocks add little to the residual, which therefore follows the token at every depth. Otherwise
# all rows drift to one direction and routers send them to the same few experts.
_OUTPUT_GAIN = 0.05


class DummyWeights:
    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes = config.shapes
        noise = np.random.default_rng(0).standard_normal(_NOISE_LENGTH, np.float32)
        self._noise = torch.from_numpy(noise).to(device, dtype).repeat(2)

    def read(self, name: str, cut: tuple[slice, ...]) -> Tensor:
        return self._draw(name)[cut].contiguous()

    def _draw(self, name: str) -> Tensor:
        shape = self.shapes[name]
        if len(shape) == 1:  # Norms are one; biases and A_log are zero.
            return self._noise.new_full(shape, float(name.endswith("norm.weight")))
        start, count = zlib.crc32(name.encode()) % _NOISE_LENGTH, math.prod(shape)
        cycle = self._noise[start : start + min(count, _NOISE_LENGTH)]
        scale = 1.0 if name.startswith(EMBEDDING) else shape[1] ** -0.5
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            scale *= _OUTPUT_GAIN
        return (cycle * scale).repeat(math.ceil(count / _NOISE_LENGTH))[:count].view(shape)
