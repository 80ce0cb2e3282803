"""Rotary position embeddings, as tables of cosines and sines."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Stretch:
    """Slows the channels that turn few times in the training context, to reach past it."""

    kind: str  # "linear", "llama3" or "yarn"
    factor: float
    original_length: int = 0
    # Channels with fewer turns than the first are slowed in full, and with more than the second
    # not at all.
    few_turns: float = 0.0
    many_turns: float = 0.0


@dataclass(frozen=True)
class RotaryConfig:
    dim: int
    theta: float
    stretch: Stretch | None = None
    amplitude: float = 1.0

    def table(self, positions: int) -> Tensor:
        """[positions, dim], cosines then sines."""
        # Angles are rounded to fp32 as in training. Their cosines are taken in fp64 by NumPy,
        # because torch's depend on how it divides the work between threads.
        angles = np.outer(np.arange(positions, dtype=np.float32), self._frequencies().numpy())
        table = np.empty((positions, 2, self.dim // 2), np.float32)
        np.cos(angles, out=table[:, 0], dtype=np.float64)
        np.sin(angles, out=table[:, 1], dtype=np.float64)
        table *= self.amplitude
        return torch.from_numpy(table).flatten(1)

    def _frequencies(self) -> Tensor:
        frequencies = 1.0 / self.theta ** (torch.arange(0, self.dim, 2).float() / self.dim)
        stretch = self.stretch
        if stretch is None:
            return frequencies
        if stretch.kind == "linear":
            return frequencies / stretch.factor
        if stretch.kind == "llama3":  # A ramp over the number of turns.
            turns = stretch.original_length * frequencies / math.tau
            slowed = (stretch.many_turns - turns) / (stretch.many_turns - stretch.few_turns)
        else:  # A ramp over the channel index.
            first = max(math.floor(self._channel_with(stretch.many_turns, stretch)), 0)
            last = min(math.ceil(self._channel_with(stretch.few_turns, stretch)), self.dim - 1)
            slowed = (torch.arange(self.dim // 2) - first) / max(last - first, 1e-3)
        return torch.lerp(frequencies, frequencies / stretch.factor, slowed.clamp(0, 1))

    def _channel_with(self, turns: float, stretch: Stretch) -> float:
        return self.dim / 2 * math.log(stretch.original_length / (turns * math.tau), self.theta)
