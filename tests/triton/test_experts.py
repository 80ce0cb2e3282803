"""What only this back end's routing and experts have: tilings, split sums and pad rows."""

import math

import pytest
import torch

from tests.kernels import inputs, reference
from twinserve_kernels.parameters import RouterParameters
from twinserve_kernels.quantized import Encoding, dequantize, quantize
from twinserve_kernels.triton.grouping import group_by_expert

# (experts, hidden, width, groups, kept groups)
LING, KIMI = (128, 1536, 512, 8, 4), (256, 2304, 1024, 1, 1)


def padded_batch(kernels, live, rows):
    table = inputs.page_table(kernels, 1, 1)
    return inputs.decode_batch(kernels, dict.fromkeys(range(live), 0), table, rows)


def random_rows(kernels, rows, width):
    return torch.randn(rows, width).to(kernels.device, kernels.dtype)


def check_experts(kernels, blocks, packed, ids, live, checked=slice(None)):
    """`packed` cycles through `blocks`. Pad rows are NaN, and only `checked` live ones count."""
    rows, hidden = len(ids), blocks[0][0].shape[1]
    x, addend = (random_rows(kernels, rows, hidden) for _ in range(2))
    weights = inputs.floats(kernels, torch.rand(ids.shape))
    x[live:] = weights[live:] = math.nan
    batch = padded_batch(kernels, live, rows)
    out = kernels.experts(x, packed, inputs.ints(kernels, ids), weights, 1.5, addend, batch)
    out, x, ids, weights, addend = (t[:live][checked] for t in (out, x, ids, weights, addend))
    expected = reference.experts(x, blocks, ids % len(blocks), weights, 1.5)
    inputs.assert_close(kernels, out, expected + reference.exact(addend))


def check_route(kernels, rows, experts, hidden, groups, kept_groups, top_k, dtype):
    x, weight = random_rows(kernels, rows, hidden), inputs.weight(experts, hidden, dtype=dtype)
    bias = inputs.floats(kernels, torch.randn(experts) / 8)
    router = RouterParameters(top_k, True, 2.5, bias, groups, kept_groups)
    batch = padded_batch(kernels, rows, rows)
    ids, weights = kernels.route(x, kernels.pack_matrix(weight), router, batch)
    expected_ids, expected_weights = reference.route(x, weight, router)
    # Among thousands of rows, a few are too near a tie for fp32.
    same = (ids.cpu() == expected_ids).all(1)
    assert (~same).sum() <= rows // 200
    actual = reference.exact(weights)
    torch.testing.assert_close(actual[same], expected_weights[same], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("rows, live, tile_rows", [(9, 0, 16), (200, 170, 16), (2100, 2100, 128)])
def test_every_pair_is_in_one_tile_of_its_expert(launch, device, rows, live, tile_rows):
    # Expert 0 has most pairs, expert 5 none, and -1 and 6 are elsewhere.
    ids = torch.tensor([-1, 0, 0, 0, 0, 0, 1, 2, 3, 4, 6])[torch.randint(11, (rows, 3))].int()
    live_rows = torch.tensor([live], dtype=torch.int32, device=device)
    tiles = group_by_expert(launch, ids.to(device), live_rows, 6, tile_rows)
    for expert in range(6):
        own = (tiles.experts == expert) & (tiles.sizes > 0)
        pairs = tiles.pairs[own][torch.arange(tile_rows, device=device) < tiles.sizes[own, None]]
        expected = (ids[:live].flatten() == expert).nonzero().flatten()
        assert sorted(pairs.tolist()) == expected.tolist()
        assert own.sum() == math.ceil(len(expected) / tile_rows)
    assert tiles.sizes.sum() == ((ids[:live] >= 0) & (ids[:live] < 6)).sum()


@pytest.mark.parametrize(
    "rows, live, hidden, width",
    [(4, 3, 40, 24), (8, 5, 150, 140), (64, 50, 150, 72), (70, 60, 150, 70)],
    ids=["few rows", "tiles of 16", "tiles of 64", "tiles of 128"],
)
def test_each_tiling_with_pad_rows(kernels_in, rows, live, hidden, width):
    kernels = kernels_in(torch.float16)
    blocks = [inputs.gated_weights(hidden, width, torch.float16) for _ in range(4)]
    ids = torch.randint(4, (rows, 3))
    ids[:, 0] = 2
    check_experts(kernels, blocks, kernels.pack_experts(4, blocks.__getitem__), ids, live)


def test_a_single_row_of_an_mlp_with_long_sums(kernels_in, monkeypatch):
    monkeypatch.setattr("twinserve_kernels.triton.few_rows._WEIGHTS_AT_ONCE", 32)
    kernels = kernels_in(torch.float32)
    x, weights = inputs.activations(kernels, 1, 37), inputs.gated_weights(37, 35)
    out = kernels.mlp(x, kernels.pack_mlp(weights), 0.5, padded_batch(kernels, 1, 1))
    inputs.assert_close(kernels, out, reference.mlp(x, weights, 0.5))


@pytest.mark.parametrize("most_split_rows", [256, 0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_routers_weights_are_not_rounded(kernels_in, monkeypatch, most_split_rows, dtype):
    monkeypatch.setattr("twinserve_kernels.triton.routing._MOST_SPLIT_ROWS", most_split_rows)
    check_route(kernels_in(torch.float16), 3, 36, 600, 3, 2, 3, dtype)


def test_a_row_of_nans_is_routed_to_real_experts(kernels_in):
    kernels = kernels_in(torch.float32)
    x = inputs.floats(kernels, torch.full((1, 8), math.nan))
    router = RouterParameters(3, True, 1.0, inputs.floats(kernels, torch.zeros(9)), 3, 1)
    matrix = kernels.pack_matrix(inputs.weight(9, 8))
    ids, _ = kernels.route(x, matrix, router, padded_batch(kernels, 1, 1))
    assert ids.tolist() == [[0, 1, 2]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("model", [LING, KIMI])
def test_real_routers(kernels_in, model, dtype):
    experts, hidden, _, groups, kept_groups = model
    for rows in 1, 48, 4096:
        check_route(
            kernels_in(torch.bfloat16), rows, experts, hidden, groups, kept_groups, 8, dtype
        )


@pytest.mark.gpu
@pytest.mark.parametrize("model", [LING, KIMI])
def test_real_experts(kernels_in, model):
    kernels, (experts, hidden, width, *_) = kernels_in(torch.bfloat16), model
    # Few distinct blocks, because the reference runs each of them on every row.
    blocks = [inputs.gated_weights(hidden, width) for _ in range(7)]
    on_device = [tuple(matrix.to(kernels.device) for matrix in block) for block in blocks]
    packed = kernels.pack_experts(experts, lambda expert: on_device[expert % 7])
    for rows, live in (1, 1), (4, 3), (48, 41), (512, 512), (8192, 8192):
        ids = torch.rand(rows, experts).argsort()[:, :8]
        check_experts(kernels, blocks, packed, ids, live, slice(None, None, 1 + rows // 100))


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", Encoding)
def test_real_quantized_products(kernels_in, encoding):
    kernels, (_, hidden, width, *_) = kernels_in(torch.bfloat16), KIMI
    group = 128 if encoding.per_byte == 1 else 32
    coded = [
        [quantize(matrix, encoding, group) for matrix in inputs.gated_weights(hidden, width)]
        for _ in range(7)
    ]
    blocks = [tuple(map(dequantize, block)) for block in coded]
    packed = kernels.pack_experts(64, lambda expert: coded[expert % 7])
    matrix = kernels.pack_matrix(coded[0][0])
    for rows, live in (1, 1), (48, 41), (2048, 2048):
        ids, checked = torch.rand(rows, 64).argsort()[:, :8], slice(None, None, 1 + rows // 100)
        check_experts(kernels, blocks, packed, ids, live, checked)
        x = inputs.activations(kernels, rows, hidden)
        out = kernels.linear(x, matrix, inputs.plain_batch(kernels, rows))
        inputs.assert_close(kernels, out[checked], reference.linear(x[checked], blocks[0][0]))
