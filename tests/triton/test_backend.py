"""Dense operations in the narrow types, and graph capture."""

import math
import threading

import pytest
import torch

from tests.kernels import inputs, reference
from tests.kernels.inputs import assert_close

narrow_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)


@narrow_dtypes
def test_logits_are_not_rounded(kernels_in, dtype):
    kernels = kernels_in(dtype)
    x, weight = inputs.activations(kernels, 3, 1536), inputs.weight(2000, 1536, dtype=dtype)
    out = inputs.floats(kernels, torch.zeros(3, 2000))
    kernels.linear(x, kernels.pack_matrix(weight), inputs.plain_batch(kernels, 3), out)
    expected = reference.linear(x, weight)
    torch.testing.assert_close(reference.exact(out), expected, atol=5e-5, rtol=0)


@narrow_dtypes
def test_the_norm_of_values_whose_squares_overflow_fp16(kernels_in, dtype):
    kernels = kernels_in(dtype)
    x, update = (1000 * inputs.activations(kernels, 3, 2304) for _ in range(2))
    norm, total = inputs.norm(kernels, 2304), reference.exact(x) + reference.exact(update)
    out = kernels.add_norm(x, update, 1.0, norm, inputs.plain_batch(kernels, 3))
    assert_close(kernels, x, total)
    assert_close(kernels, out, reference.norm(total, norm))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("width", [512, 4608])
def test_real_mlps(kernels_in, rows, width):
    kernels, weights = kernels_in(torch.bfloat16), inputs.gated_weights(1536, width)
    x = inputs.activations(kernels, rows, 1536).contiguous()
    out = kernels.mlp(x, kernels.pack_mlp(weights), math.inf, inputs.plain_batch(kernels, rows))
    assert_close(kernels, out, reference.mlp(x, weights, math.inf))


@pytest.mark.gpu
def test_graphs_captured_while_another_thread_waits_on_events(kernels_in):
    kernels, done = kernels_in(torch.bfloat16), threading.Event()
    mlp = kernels.pack_mlp(inputs.gated_weights(256, 512))
    head = kernels.pack_matrix(inputs.weight(1024, 256))
    x = torch.zeros(8, 256, dtype=kernels.dtype, device=kernels.device)
    logits = inputs.floats(kernels, torch.zeros(8, 1024))

    def step(rows):
        batch = inputs.plain_batch(kernels, rows)
        return lambda: kernels.linear(
            kernels.mlp(x[:rows], mlp, math.inf, batch), head, batch, logits[:rows]
        )

    def wait_on_events():
        while not done.wait(0.001):
            event.synchronize()

    event = torch.cuda.Event()
    event.record()
    waiter = threading.Thread(target=wait_on_events)
    waiter.start()
    try:
        graphs = {rows: kernels.capture(step(rows)) for rows in (8, 1)}
    finally:
        done.set()
        waiter.join()
    for rows in 1, 8, 1:
        x.normal_()
        graphs[rows]()
        replayed = logits[:rows].clone()
        torch.testing.assert_close(replayed, step(rows)())
