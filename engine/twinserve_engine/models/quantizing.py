"""Quantises plain weights as they are read."""

import torch

from twinserve_engine.layers.block import WeightSource
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.models.quantization import cut_inputs
from twinserve_kernels.quantized import Weight, dequantize, quantize


class QuantizingSource:
    """A weight gets the same code and scale however ranks divide its matrix."""

    def __init__(self, plain: WeightSource, config: ModelConfig, device: torch.device) -> None:
        assert config.quantization is not None
        self.shapes = config.shapes
        self._plain = plain
        self._quantization = config.quantization
        self._device = device

    def read(self, name: str, cut: tuple[slice, ...]) -> Weight:
        quantization, shape = self._quantization, self.shapes[name]
        if not quantization.covers(name, shape):
            return self._plain.read(name, cut)
        start, stop, _ = cut[1].indices(shape[1])
        whole_groups = slice(start - start % quantization.group, stop + -stop % quantization.group)
        plain = dequantize(self._plain.read(name, (cut[0], whole_groups))).to(self._device)
        weight = quantize(plain, quantization.encoding, quantization.group)
        group = quantization.group_in_share(name, shape[1], stop - start)
        return cut_inputs(weight, start - whole_groups.start, stop - whole_groups.start, group)
