"""Embedding, norms, linear layers and MLPs against the reference."""

import math

import pytest
import torch

from tests.kernels import inputs, reference
from tests.kernels.inputs import assert_close

each_weight_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


@each_weight_dtype
def test_embed(kernels, dtype):
    table, token_ids = inputs.weight(83, 37, dtype=dtype), [0, 82, 7, 8, 7, 64]
    out = kernels.embed(kernels.pack_matrix(table), 12.0, inputs.with_tokens(kernels, token_ids))
    assert_close(kernels, out, reference.exact(table)[token_ids] * 12)


@pytest.mark.parametrize("width", [1, 37, 64])
def test_norms(kernels, width):
    x, update = (inputs.activations(kernels, 5, width) for _ in range(2))
    norm, batch = inputs.norm(kernels, width), inputs.plain_batch(kernels, 5)
    assert_close(kernels, kernels.norm(x, norm, batch), reference.norm(x, norm))

    total = reference.exact(x) + 0.22 * reference.exact(update)
    out = kernels.add_norm(x, update, 0.22, norm, batch)
    assert_close(kernels, x, total)
    assert_close(kernels, out, reference.norm(total, norm))


@each_weight_dtype
@pytest.mark.parametrize(
    "rows, outputs, width", [(1, 1, 1), (2, 64, 32), (9, 83, 37), (101, 130, 70)]
)
def test_linear(kernels, dtype, rows, outputs, width):
    x, weight = inputs.activations(kernels, rows, width), inputs.weight(outputs, width, dtype=dtype)
    packed, batch = kernels.pack_matrix(weight), inputs.plain_batch(kernels, rows)
    assert_close(kernels, kernels.linear(x, packed, batch), reference.linear(x, weight))

    buffer = inputs.floats(kernels, torch.full((rows + 1, outputs), 7.0))
    kernels.linear(x, packed, batch, out=buffer[:rows])
    assert_close(kernels, buffer[:rows], reference.linear(x, weight))
    assert (buffer[rows] == 7).all()


@each_weight_dtype
@pytest.mark.parametrize("limit", [math.inf, 0.4])
def test_mlp(kernels, dtype, limit):
    x, weights = inputs.activations(kernels, 11, 37), inputs.gated_weights(37, 51, dtype)
    out = kernels.mlp(x, kernels.pack_mlp(weights), limit, inputs.plain_batch(kernels, 11))
    assert_close(kernels, out, reference.mlp(x, weights, limit))


@pytest.mark.parametrize("rows", [1, 11])
def test_biases(kernels, rows):
    x, batch = inputs.activations(kernels, rows, 70), inputs.plain_batch(kernels, rows)
    weights = inputs.gated_weights(70, 83)
    biases = tuple(torch.randn(len(weight)).bfloat16() for weight in weights)

    def project(x, index):
        return reference.linear(x, weights[index]) + reference.exact(biases[index])

    matrix = kernels.pack_matrix(weights[0], biases[0])
    for out in None, inputs.floats(kernels, torch.zeros(rows, 83)):
        assert_close(kernels, kernels.linear(x, matrix, batch, out), project(x, 0))
    expected = project(torch.nn.functional.silu(project(x, 0)) * project(x, 1), 2)
    out = kernels.mlp(x, kernels.pack_mlp(weights, biases), math.inf, batch)
    assert_close(kernels, out, expected)


def test_mlp_with_saturated_gates(kernels):
    x = inputs.activations(kernels, 4, 16)
    gate, up, down = inputs.gated_weights(16, 32)
    weights = gate * 256, up / 256, down
    out = kernels.mlp(x, kernels.pack_mlp(weights), math.inf, inputs.plain_batch(kernels, 4))
    assert_close(kernels, out, reference.mlp(x, weights, math.inf))
