"""Quantises plain weights as they are read."""

from dataclasses import replace

import torch

from twinserve_common.errors import StartupError
from twinserve_engine.layers.block import WeightSource
from twinserve_engine.models.config import EMBEDDING, ModelConfig
from twinserve_engine.models.quantization import Quantization, cut_inputs
from twinserve_kernels.quantized import Encoding, Weight, dequantize, quantize

_GROUP = 128


def with_quantization(config: ModelConfig, flag: str) -> ModelConfig:
    """The model that is served under `--quantization flag`.

    A tied head becomes a quantised copy: every step reads all of it, but few embeddings.
    """
    if flag == "none":
        return config
    if config.quantizations:
        raise StartupError(f"--quantization {flag} cannot apply: the model is quantised already")
    quantization = Quantization(Encoding[flag.upper()], _GROUP)
    return replace(config, quantizations=(quantization,), tied_embedding=False)


class QuantizingSource:
    """A weight gets the same code and scale however ranks divide its matrix."""

    def __init__(self, plain: WeightSource, config: ModelConfig, device: torch.device) -> None:
        self.shapes = config.shapes
        self._plain = plain
        self._config = config
        self._device = device

    def read(self, name: str, cut: tuple[slice, ...]) -> Weight:
        quantization, shape = self._config.quantization_of(name), self.shapes[name]
        stored = name if name in self._plain.shapes else f"{EMBEDDING}.weight"
        if quantization is None:
            return self._plain.read(stored, cut)
        start, stop, _ = cut[1].indices(shape[1])
        whole_groups = slice(start - start % quantization.group, stop + -stop % quantization.group)
        plain = dequantize(self._plain.read(stored, (cut[0], whole_groups))).to(self._device)
        weight = quantize(plain, quantization.encoding, quantization.group)
        group = quantization.group_in_share(name, shape[1], stop - start)
        return cut_inputs(weight, start - whole_groups.start, stop - whole_groups.start, group)
