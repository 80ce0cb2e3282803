"""Random inputs and batches, on whichever device and in whichever dtype a back end uses."""

import dataclasses
from itertools import accumulate

import torch
from torch import Tensor

from tests.kernels import reference
from twinserve_kernels.batch import PAGE_SIZE, Batch, Span
from twinserve_kernels.interface import GatedWeights, Kernels
from twinserve_kernels.parameters import Norm, SamplingRows


def assert_close(kernels: Kernels, actual: Tensor, expected: Tensor, at_least: float = 0) -> None:
    tolerance = max(at_least, 3e-5 if kernels.dtype == torch.float32 else 3e-2)
    torch.testing.assert_close(reference.exact(actual), expected, atol=tolerance, rtol=tolerance)


def ints(kernels: Kernels, values) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)


def floats(kernels: Kernels, values) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32).to(kernels.device)


def among_nans(kernels: Kernels, x: Tensor, pad_rows: int = 0) -> Tensor:
    """A copy of `x` as a column slice of a wider tensor, which is NaN elsewhere."""
    shape = len(x) + pad_rows, x.shape[1] + 5
    wide = torch.full(shape, torch.nan, dtype=kernels.dtype, device=kernels.device)
    wide[: len(x), 2:-3] = x
    return wide[:, 2:-3]


def activations(kernels: Kernels, rows: int, width: int) -> Tensor:
    return among_nans(kernels, torch.randn(rows, width))


def weight(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)


def gated_weights(hidden: int, width: int, dtype: torch.dtype = torch.bfloat16) -> GatedWeights:
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return tuple(weight(*shape, dtype=dtype) for shape in shapes)


def norm(kernels: Kernels, width: int) -> Norm:
    return Norm(floats(kernels, 1 + 0.3 * torch.randn(width)), 1e-5)


def rotary(kernels: Kernels, dim: int, positions: int = 2048) -> Tensor:
    angles = torch.outer(torch.arange(positions), 1e4 ** -(torch.arange(0, dim, 2) / dim))
    return floats(kernels, torch.cat([angles.cos(), angles.sin()], -1))


def page_table(kernels: Kernels, sequences: int, tokens: int) -> Tensor:
    """Scattered pages for slots 1 to `sequences`. Every page is below the table's size."""
    pages = -(-tokens // PAGE_SIZE)
    scattered = 1 + torch.randperm(sequences * pages).view(sequences, pages)
    return ints(kernels, torch.cat([torch.zeros_like(scattered[:1]), scattered]))


def prefill_batch(kernels: Kernels, spans: dict[int, Span], table: Tensor) -> Batch:
    """`spans` is by slot."""
    rows = [(slot, span.start + i) for slot, span in spans.items() for i in range(span.count)]
    batch = Batch(
        token_ids=ints(kernels, range(len(rows))),
        positions=ints(kernels, [position for _, position in rows]),
        row_slots=ints(kernels, [slot for slot, _ in rows]),
        row_starts=ints(kernels, [0, *accumulate(span.count for span in spans.values())]),
        live_rows=ints(kernels, [len(rows)]),
        page_table=table,
        spans=tuple(spans.values()),
    )
    return kernels.prepare(batch)


def decode_batch(kernels: Kernels, positions: dict[int, int], table: Tensor, bucket: int) -> Batch:
    """`positions` is by slot."""
    padding = [0] * (bucket - len(positions))
    batch = Batch(
        token_ids=ints(kernels, [*range(len(positions)), *padding]),
        positions=ints(kernels, [*positions.values(), *padding]),
        row_slots=ints(kernels, [*positions, *padding]),
        row_starts=ints(kernels, range(bucket + 1)),
        live_rows=ints(kernels, [len(positions)]),
        page_table=table,
        spans=None,
    )
    return kernels.prepare(batch)


def plain_batch(kernels: Kernels, rows: int) -> Batch:
    """For operations that treat each row alone."""
    return prefill_batch(kernels, {1: Span(0, rows)}, page_table(kernels, 1, rows))


def with_tokens(kernels: Kernels, token_ids: list[int]) -> Batch:
    batch = plain_batch(kernels, len(token_ids))
    return dataclasses.replace(batch, token_ids=ints(kernels, token_ids))


def sampling_rows(kernels: Kernels, rows: int, **settings) -> SamplingRows:
    """Each setting is one value for all rows, or one per row."""
    made = SamplingRows.greedy(rows, kernels.device)
    unwritten = {"token_ids": -1, "top_token_ids": -1}
    unwritten |= {"logprobs": torch.nan, "top_logprobs": torch.nan}
    for name, values in (unwritten | settings).items():
        getattr(made, name)[:] = torch.as_tensor(values)
    return made
