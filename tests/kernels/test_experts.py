"""Routing and experts against the reference."""

import math

import pytest
import torch

from tests.kernels import inputs, reference
from tests.kernels.inputs import assert_close
from twinserve_kernels.parameters import RouterParameters


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "biased, normalize, groups, kept_groups",
    [(False, True, 1, 1), (False, False, 1, 1), (True, True, 1, 1), (True, False, 4, 2)],
)
def test_route(kernels, biased, normalize, groups, kept_groups, tied):
    x, weight, bias = inputs.activations(kernels, 9, 37), inputs.weight(20, 37), torch.randn(20) / 4
    if tied:
        weight, bias = weight * 0, bias * 0
    bias = inputs.floats(kernels, bias) if biased else None
    router = RouterParameters(3, normalize, 2.5, bias, groups, kept_groups)
    batch = inputs.plain_batch(kernels, 9)
    ids, weights = kernels.route(x, kernels.pack_matrix(weight), router, batch)
    expected_ids, expected_weights = reference.route(x, weight, router)
    assert ids.tolist() == expected_ids.tolist()
    assert_close(kernels, weights, expected_weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows, limit, with_addend", [(1, math.inf, False), (23, 0.5, True)])
def test_experts(kernels, dtype, rows, limit, with_addend):
    blocks = [inputs.gated_weights(70, 35, dtype) for _ in range(5)]
    packed = kernels.pack_experts(5, blocks.__getitem__)
    x, weights = inputs.activations(kernels, rows, 70), inputs.floats(kernels, torch.rand(rows, 3))
    # From -1 to 5, so that some are outside the packed experts.
    ids = inputs.ints(kernels, torch.rand(rows, 7).argsort()[:, :3] - 1)
    addend = inputs.activations(kernels, rows, 70) if with_addend else None
    out = kernels.experts(x, packed, ids, weights, limit, addend, inputs.plain_batch(kernels, rows))
    expected = reference.experts(x, blocks, ids, weights, limit)
    assert_close(kernels, out, expected + (reference.exact(addend) if with_addend else 0))


def test_rows_whose_experts_are_all_elsewhere_get_zeros(kernels):
    packed = kernels.pack_experts(2, lambda _: inputs.gated_weights(16, 16))
    x, batch = inputs.activations(kernels, 2, 16), inputs.plain_batch(kernels, 2)
    ids, weights = inputs.ints(kernels, [[2], [-1]]), inputs.floats(kernels, [[1], [1]])
    assert not kernels.experts(x, packed, ids, weights, math.inf, None, batch).any()
