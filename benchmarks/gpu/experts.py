"""Experts: decode as a share of bandwidth, and prefill against torch's grouped matmul.

Also the times of the router and the sampler, which every decode step pays.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from benchmarks.gpu.harness import Bench, Figure
from twinserve_kernels.batch import Batch
from twinserve_kernels.parameters import RouterParameters, SamplingRows
from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.weights import GatedBlocks

# A graph holds many calls, so that its own launch does not count. Decode takes them from several
# layers in turn, so that no expert is still in the L2 cache when it is next used.
_CALLS, _LAYERS = 16, 4


@dataclass(frozen=True)
class _Model:
    name: str
    experts: int
    hidden: int
    width: int
    top_k: int = 8


_LING, _KIMI = _Model("Ling", 128, 1536, 512), _Model("Kimi", 256, 2304, 1024)
_TOY = _Model("toy", 4, 32, 16, top_k=2)


def measure(bench: Bench) -> Iterator[Figure]:
    kernels = TritonKernels(bench.device, bench.dtype)
    torch.manual_seed(0)
    calls = 1 if bench.toy else _CALLS
    for model in [_TOY] if bench.toy else [_LING, _KIMI]:
        layers = [_random_experts(kernels, model) for _ in range(_LAYERS)]
        for rows in (1, 8) if bench.toy else (1, 4, 16, 64, 256):
            yield _decode(bench, kernels, model, layers, rows, calls)
        for rows in (16,) if bench.toy else (2048, 8192):
            yield _prefill(bench, kernels, model, layers[0], rows)
    yield _routing(bench, kernels, _TOY if bench.toy else _LING, calls)
    yield from _sampling(bench, kernels, 128 if bench.toy else 163_840, calls)


def _decode(
    bench: Bench,
    kernels: TritonKernels,
    model: _Model,
    layers: list[GatedBlocks],
    rows: int,
    calls: int,
) -> Figure:
    x, batch = _random(kernels, rows, model.hidden), _batch(kernels, rows)
    choices = [_random_choices(kernels, model, rows) for _ in range(calls)]

    def work() -> None:
        for call, choice in enumerate(choices):
            kernels.experts(x, layers[call % len(layers)], *choice, math.inf, x, batch)

    seconds = bench.seconds(work, graph=True)
    hit = sum(len(ids.unique()) for ids, _ in choices)
    share = hit * 3 * model.hidden * model.width * x.itemsize / seconds / bench.bandwidth
    detail = f"of bandwidth; {seconds / calls * 1e6:.1f} us for {hit / calls:.0f} experts"
    return Figure(f"Experts, {model.name}, decode of {rows}", 100 * share, "%", 80, detail=detail)


def _prefill(
    bench: Bench, kernels: TritonKernels, model: _Model, blocks: GatedBlocks, rows: int
) -> Figure:
    x, batch = _random(kernels, rows, model.hidden), _batch(kernels, rows)
    ids, weights = _random_choices(kernels, model, rows)
    ours = bench.seconds(partial(kernels.experts, x, blocks, ids, weights, math.inf, None, batch))
    every_expert = torch.arange(model.experts, dtype=torch.int32, device=x.device)

    def group() -> tuple[Tensor, Tensor]:
        sorted_ids, order = ids.flatten().sort()
        return order, torch.searchsorted(sorted_ids, every_expert, right=True, out_int32=True)

    def whole() -> Tensor:
        order, ends = group()
        gate, up = grouped_mm(x[order // model.top_k], blocks.gate_up.values.mT, offs=ends).chunk(
            2, 1
        )
        by_expert = grouped_mm(silu(gate) * up, blocks.down.values.mT, offs=ends)
        by_row = by_expert[order.argsort()].unflatten(0, (rows, model.top_k))
        return weights.to(x.dtype)[:, None] @ by_row

    ends = group()[1]
    gathered, activated = (_random(kernels, ids.numel(), n) for n in (model.hidden, model.width))

    def products() -> None:
        grouped_mm(gathered, blocks.gate_up.values.mT, offs=ends)
        grouped_mm(activated, blocks.down.values.mT, offs=ends)

    rate = 6 * ids.numel() * model.hidden * model.width / ours / bench.matmul_rate
    detail = (
        f"torch's whole operation; {bench.seconds(products) / ours:.2f}x its two products alone, "
        f"{rate:.0%} of the matmul rate"
    )
    what = f"Experts, {model.name}, prefill of {rows:,}"
    return Figure(what, bench.seconds(whole) / ours, "x", 1, detail=detail)


def _routing(bench: Bench, kernels: TritonKernels, model: _Model, calls: int) -> Figure:
    matrix = kernels.pack_matrix(_random(kernels, model.experts, model.hidden))
    bias = torch.zeros(model.experts, device=kernels.device)
    router = RouterParameters(model.top_k, True, 2.5, bias, model.top_k, model.top_k // 2)
    route = partial(
        kernels.route, _random(kernels, 1, model.hidden), matrix, router, _batch(kernels, 1)
    )
    seconds = bench.seconds(lambda: [route() for _ in range(calls)], graph=True)
    return Figure(f"Router, {model.name}, one row", seconds / calls * 1e6, "", detail="us")


def _sampling(
    bench: Bench, kernels: TritonKernels, vocabulary: int, calls: int
) -> Iterator[Figure]:
    batch = _batch(kernels, 1)
    rows = SamplingRows.greedy(1, kernels.device)
    for name, spread, temperature, top_p in [
        ("greedy", 5, 0.0, 1.0),
        ("top_p 0.9", 5, 0.7, 0.9),
        ("top_p 0.9 of flat logits", 1, 1.0, 0.9),
    ]:
        logits = spread * torch.randn(1, vocabulary, device=kernels.device)
        rows.temperature[:], rows.top_p[:] = temperature, top_p
        steps = [partial(kernels.sample, logits, rows, batch)] * calls
        seconds = bench.seconds(lambda steps=steps: [step() for step in steps], graph=True)
        yield Figure(f"Sampling, one row, {name}", seconds / calls * 1e6, "", detail="us")


def _random(kernels: TritonKernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype)


def _random_experts(kernels: TritonKernels, model: _Model) -> GatedBlocks:
    gate, up = _random(kernels, 2, model.width, model.hidden) * model.hidden**-0.5
    down = _random(kernels, model.hidden, model.width) * model.width**-0.5
    return kernels.pack_experts(model.experts, lambda _: (gate, up, down))


def _random_choices(kernels: TritonKernels, model: _Model, rows: int) -> tuple[Tensor, Tensor]:
    weights, ids = torch.rand(rows, model.experts, device=kernels.device).topk(model.top_k)
    return ids.int(), weights


def _batch(kernels: TritonKernels, rows: int) -> Batch:
    """These operations read only its count of live rows."""
    live = torch.tensor([rows], dtype=torch.int32, device=kernels.device)
    return Batch(live, live, live, live, live, live, spans=None)
