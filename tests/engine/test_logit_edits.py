"""A step's edits and masks, against the same done logit by logit."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from twinserve_decode.logit_edits import LogitEditor, gather_edits
from twinserve_engine.devices.cpu import CpuDevice
from twinserve_kernels.cpu.backend import CpuKernels

VOCAB, WORDS = 75, 3


def random_shaper(rng):
    count = rng.integers(3) * 20
    bits = rng.bytes(4 * WORDS) if rng.random() < 0.8 else None
    return SimpleNamespace(
        token_ids=rng.permutation(VOCAB)[:count].astype(np.int32),
        divisors=rng.uniform(0.5, 2, count).astype(np.float32),
        addends=rng.normal(size=count).astype(np.float32),
        allowed_bits=lambda: bits,
    )


@pytest.mark.parametrize(("replica", "replicas"), [(0, 1), (1, 3)])
def test_each_row_gets_exactly_its_own_shaping(replica, replicas):
    rng, editor = np.random.default_rng(0), LogitEditor(CpuDevice(CpuKernels()))
    for rows, order in (2, np.arange), (40, np.arange), (40, rng.permutation):
        shapers = {int(place): random_shaper(rng) for place in order(rows * replicas)[1:]}
        expected = rng.normal(size=(rows, VOCAB)).astype(np.float32)
        logits = torch.tensor(expected)
        editor.apply(logits, replica * rows, *gather_edits(list(shapers.items())))
        for place, row in enumerate(expected, replica * rows):
            if (shaper := shapers.get(place)) is None:
                continue
            for i, by, plus in zip(shaper.token_ids, shaper.divisors, shaper.addends, strict=True):
                row[i] = (row[i] / by if row[i] > 0 else row[i] * by) + plus
            if bits := shaper.allowed_bits():
                row[[not bits[i // 8] >> i % 8 & 1 for i in range(VOCAB)]] = -np.inf
        assert np.array_equal(logits, expected)
