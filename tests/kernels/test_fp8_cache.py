"""The FP8 cache rounds as torch does, and attention reads back every code."""

import torch

from tests.kernels import inputs
from twinserve_kernels.batch import Span
from twinserve_kernels.parameters import FP8_CACHE, GqaParameters

ROWS, DIM = 18, 64


def test_every_code_and_every_tie(kernels):
    sizes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (sizes[1:] + sizes[:-1]) / 2
    beyond = torch.tensor([465.0, torch.inf, torch.nan])
    sizes = torch.cat([sizes, ties, ties * 1.0001, ties * 0.9999, beyond])
    values = torch.cat([sizes, -sizes, torch.randn(ROWS * DIM - 2 * len(sizes))]).view(ROWS, DIM)
    codes = values.abs().nan_to_num(448).clamp(max=448).copysign(values).to(torch.float8_e4m3fn)
    # With queries and keys of zero, a row is the mean of the values up to it.
    qkv = inputs.floats(kernels, torch.cat([torch.zeros(ROWS, 2 * DIM), values], 1))
    means = codes.double().cumsum(0) / torch.arange(1, ROWS + 1)[:, None]
    layer = GqaParameters(1, 1, DIM, 1.0, inputs.rotary(kernels, DIM), None, None)
    cache, table = (
        kernels.new_kv_cache(1, 3, 1, 2 * DIM, FP8_CACHE),
        inputs.ints(kernels, [[0, 0], [1, 2]]),
    )

    prefill = inputs.prefill_batch(kernels, {1: Span(0, ROWS - 1)}, table)
    decode = inputs.decode_batch(kernels, {1: ROWS - 1}, table, bucket=1)
    outs = (
        kernels.gqa(qkv[:-1], layer, cache[0], prefill),
        kernels.gqa(qkv[-1:], layer, cache[0], decode),
    )

    cached = kernels.read_kv(cache, inputs.ints(kernels, range(16, 16 + ROWS)))
    assert torch.equal(cached[0, 0, :, DIM:].cpu(), codes.view(torch.uint8))
    inputs.assert_close(kernels, torch.cat(outs), means)
