"""Reading and writing several residual streams, at GLM's width, against fp64."""

import torch

from tests.kernels import inputs, reference
from tests.kernels.reference import exact
from twinserve_kernels.parameters import STREAMS, Norm, StreamParameters

ROWS, HIDDEN, GATES = 2, 4096, (2 + STREAMS) * STREAMS


def expected_mixing(streams, matrix, layer, eps):
    projected = reference.linear(reference.norm(streams, Norm(torch.ones(1), eps)), matrix)
    gates = projected * exact(layer.scale) + exact(layer.base)
    pre, post, comb = gates.split([STREAMS, STREAMS, STREAMS**2], 1)
    comb = comb.unflatten(1, (STREAMS, STREAMS)).softmax(2) + layer.eps
    for axis in [1, *[2, 1] * (layer.rounds - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + layer.eps)
    return pre.sigmoid() + layer.eps, 2 * post.sigmoid(), comb


def test_a_block_reads_a_mix_and_remixes(kernels):
    streams = inputs.activations(kernels, ROWS, STREAMS * HIDDEN).contiguous()
    update = inputs.activations(kernels, ROWS, HIDDEN).contiguous()
    matrix, norm = inputs.weight(GATES, STREAMS * HIDDEN), inputs.norm(kernels, HIDDEN)
    layer = StreamParameters(*(inputs.floats(kernels, torch.randn(GATES)) for _ in "ab"), 1e-6, 3)
    batch, apart = inputs.plain_batch(kernels, ROWS), exact(streams).unflatten(1, (STREAMS, -1))
    pre, post, comb = expected_mixing(streams, matrix, layer, norm.eps)

    x, mixing = kernels.read_streams(streams, (kernels.pack_matrix(matrix), layer), norm, batch)
    mean, _ = kernels.read_streams(streams, None, norm, batch)
    written = kernels.write_streams(streams, mixing, update, batch)

    inputs.assert_close(kernels, x, reference.norm((pre[..., None] * apart).sum(1), norm))
    inputs.assert_close(kernels, mean, reference.norm(apart.mean(1), norm))
    remixed = post[..., None] * exact(update)[:, None] + comb.mT @ apart
    inputs.assert_close(kernels, written, remixed.flatten(1))
