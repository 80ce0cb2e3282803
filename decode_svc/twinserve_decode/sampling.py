"""The random part of sampling, which depends on the seed and the position and on nothing else."""

import numpy as np

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def draw_uniforms(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """fp32 in [0, 1), from uint64 seeds: the position-th output of a SplitMix64 generator.

    The seed is mixed first, so that related seeds do not give shifted copies of one stream.
    """
    bits = _mix(_mix(seeds) + (positions.astype(np.uint64) + 1) * _GOLDEN_RATIO)
    return (bits >> 40).astype(np.float32) * np.float32(2**-24)


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
