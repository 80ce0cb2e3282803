"""Products with quantised weights, against the reference on what the codes stand for."""

import math

import pytest
import torch

from tests.kernels import inputs, reference
from tests.kernels.inputs import assert_close
from twinserve_kernels.quantized import Encoding, Quantized, dequantize, quantize

each_format = pytest.mark.parametrize(
    "encoding, group, scale_dtype",
    [
        (Encoding.INT8, 128, torch.float32),
        (Encoding.FP8, 128, torch.float32),
        (Encoding.INT4, 32, torch.float16),
        (Encoding.FP4, 32, torch.bfloat16),
    ],
)
# A CPU rounds the rows that it multiplies by INT8 to 16 bits.
ROUNDED_ROWS = {Encoding.INT8: 2e-4}


def random_codes(outputs, width, encoding, group, scale_dtype):
    """Every code but e4m3's NaN."""
    codes = torch.randint(256, (outputs, width // encoding.per_byte), dtype=torch.uint8)
    if encoding is Encoding.FP8:
        codes[codes & 0x7F == 0x7F] = 0
    scales = torch.rand(outputs, -(-width // group)) + 0.5
    size = dequantize(Quantized(codes, scales, encoding, group)).std() * width**0.5
    return Quantized(codes, (scales / size).to(scale_dtype), encoding, group)


@each_format
def test_linear(kernels, encoding, group, scale_dtype):
    weight, bias = random_codes(83, 268, encoding, group, scale_dtype), torch.randn(83)
    packed = kernels.pack_matrix(weight, bias)
    for rows, out in (1, None), (23, inputs.floats(kernels, torch.zeros(23, 83))):
        x, batch = inputs.activations(kernels, rows, 268), inputs.plain_batch(kernels, rows)
        expected = reference.linear(x, dequantize(weight)) + reference.exact(bias)
        assert_close(
            kernels, kernels.linear(x, packed, batch, out), expected, ROUNDED_ROWS.get(encoding, 0)
        )


@each_format
@pytest.mark.parametrize("rows", [1, 9])
def test_experts_after_one_has_replaced_another(kernels, encoding, group, scale_dtype, rows):
    shapes = (36, 132), (36, 132), (132, 36)
    blocks = [[random_codes(*s, encoding, group, scale_dtype) for s in shapes] for _ in range(3)]
    packed = kernels.pack_experts(3, blocks.__getitem__)
    for tensor in kernels.expert_tensors(packed):
        tensor[0] = tensor[2]
    plain = [tuple(map(dequantize, blocks[index])) for index in (2, 1, 2)]
    x, weights = inputs.activations(kernels, rows, 132), inputs.floats(kernels, torch.rand(rows, 2))
    ids, batch = inputs.ints(kernels, [[0, 1]] * rows), inputs.plain_batch(kernels, rows)
    out = kernels.experts(x, packed, ids, weights, math.inf, None, batch)
    assert_close(
        kernels,
        out,
        reference.experts(x, plain, ids, weights, math.inf),
        ROUNDED_ROWS.get(encoding, 0),
    )
    if rows > 1:
        out = kernels.mlp(x, kernels.pack_mlp(blocks[1]), 0.4, batch)
        assert_close(kernels, out, reference.mlp(x, plain[1], 0.4), ROUNDED_ROWS.get(encoding, 0))


def test_triton_rounds_rows_to_fp8_as_torch_does(triton_kernels):
    from twinserve_kernels.triton import fp8_rows

    launch, device = triton_kernels._launch, triton_kernels.device
    x = torch.randn(4, 1100) * torch.logspace(-5, 0, 10).repeat(110)
    x[1] *= 0  # Zeros of both signs.
    expected = quantize(x, Encoding.FP8, 128)
    x[3, -1] = torch.nan  # It may spoil its own group, and no other.
    codes, scales = fp8_rows.narrow(launch, x.to(device), 128)
    assert torch.equal(
        codes.cpu().flatten()[: -(1100 % 128)], expected.codes.flatten()[: -(1100 % 128)]
    )
    out = fp8_rows.widen(launch, codes, scales, 128, inputs.ints(triton_kernels, [3]), x.dtype)
    torch.testing.assert_close(out[:3].cpu(), dequantize(expected)[:3], atol=0, rtol=1e-6)


@each_format
def test_a_row_on_a_cpu_does_not_depend_on_the_others(cpu_kernels, encoding, group, scale_dtype):
    packed = cpu_kernels.pack_matrix(random_codes(70, 268, encoding, group, scale_dtype))
    x = inputs.activations(cpu_kernels, 8, 268)
    outs = [
        cpu_kernels.linear(x[:n], packed, inputs.plain_batch(cpu_kernels, n)) for n in range(1, 9)
    ]
    assert all(torch.equal(out, outs[-1][: len(out)]) for out in outs)


def test_int8_on_a_cpu_takes_rows_of_any_size_and_keeps_a_bad_one_to_itself(cpu_kernels):
    weight = random_codes(70, 268, Encoding.INT8, 128, torch.float32)
    sizes = torch.tensor([1e-20, 1, 1e20, 1, 1, 1])[:, None]
    x = torch.randn(6, 268) * sizes
    x[3], x[4, 267], x[5, 0] = 0, math.nan, math.inf
    out = cpu_kernels.linear(x, cpu_kernels.pack_matrix(weight), inputs.plain_batch(cpu_kernels, 6))
    expected = reference.linear(x / sizes, dequantize(weight))
    assert_close(cpu_kernels, (out / sizes)[:4], expected[:4], ROUNDED_ROWS[Encoding.INT8])
    assert out[4:].isnan().all()


@pytest.mark.parametrize(
    "encoding, error",
    [(Encoding.INT8, 0.007), (Encoding.FP8, 0.03), (Encoding.INT4, 0.13), (Encoding.FP4, 0.12)],
)
def test_rounding_loses_no_more_than_the_format_must(encoding, error):
    weight = torch.randn(64, 268) * torch.logspace(-6, 3, 64)[:, None]
    weight[0] = 0
    restored = dequantize(quantize(weight, encoding, 128))
    assert not restored[0].any()
    assert ((restored - weight)[1:].norm(dim=1) / weight[1:].norm(dim=1)).mean() < error
