"""Paged attention: decode as a share of bandwidth, and prefill against torch's fused attention.

Our side is always the whole operation, with its norms, rotation, cache write and projections.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.harness import Bench, Figure
from twinserve_kernels.batch import PAGE_SIZE, Batch, Span
from twinserve_kernels.parameters import GqaParameters, MlaParameters, Norm
from twinserve_kernels.triton.backend import TritonKernels

_CONTEXT = 131_072
_DECODE_BATCHES = {
    "1 x 131,072": [_CONTEXT],
    "1 x 8,192": [8192],
    "64 x 768": [768] * 64,
    "64 x 4,096": [4096] * 64,
    "256 x 512": [512] * 256,
    "255 x 256 + 1 x 131,072": [256] * 255 + [_CONTEXT],
}
# Decode cycles through layers with this much KV in all, so that none of it stays in the L2 cache.
_DECODE_BYTES = 400 << 20


class _Gqa:
    def __init__(self, kernels: TritonKernels, heads: int, kv_heads: int, dim: int) -> None:
        self.name = f"GQA {heads}/{kv_heads} heads"
        self.kernels, self.heads, self.key_dim, self.value_dim = kernels, heads, dim, dim
        self.kv_heads, self.cache_shape = kv_heads, (kv_heads, 2 * dim)
        self.input_width = (heads + 2 * kv_heads) * dim
        norm, rotary = _norm(kernels, dim), _rotary(kernels, dim)
        self._layer = GqaParameters(heads, kv_heads, dim, dim**-0.5, rotary, norm, norm)

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.kernels.gqa(x, self._layer, cache, batch)


class _Mla:
    def __init__(self, kernels: TritonKernels, heads: int, dim: int) -> None:
        latent, rope = 4 * dim, dim // 2
        self.name = f"MLA {heads} heads"
        self.kernels, self.heads, self.key_dim, self.value_dim = kernels, heads, dim + rope, dim
        self.kv_heads, self.cache_shape = heads, (1, latent + rope)
        self._widths = [heads * self.key_dim, latent + rope, heads]
        self.input_width = sum(self._widths)
        self._up = kernels.pack_latent_up(*torch.randn(2, heads, dim, latent) * latent**-0.5)
        scale, rotary, norm = self.key_dim**-0.5, _rotary(kernels, rope), _norm(kernels, latent)
        self._layer = MlaParameters(heads, latent, dim, rope, dim, scale, rotary, norm)

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        query, latent, gate = x.split(self._widths, 1)
        return self.kernels.mla(query, latent, gate, self._up, self._layer, cache, batch)


def measure(bench: Bench) -> Iterator[Figure]:
    kernels = TritonKernels(bench.device, bench.dtype)
    layers: list[_Gqa | _Mla]
    if bench.toy:
        layers = [_Mla(kernels, 1, 8), _Gqa(kernels, 2, 1, 16)]
        batches, fresh, continued = {"2 x 20": [20, 20]}, Span(0, 16), [Span(16, 16)]
    else:  # Ling-3.0-tiny, Kimi-Linear and Qwen3-30B-A3B.
        layers = [_Mla(kernels, 16, 128), _Mla(kernels, 32, 128), _Gqa(kernels, 32, 4, 128)]
        batches, fresh = _DECODE_BATCHES, Span(0, 8192)
        continued = [Span(_CONTEXT - count, count) for count in (4096, 32)]
    for layer in layers:
        for name, lengths in batches.items():
            yield _decode(bench, layer, name, lengths)
        yield _against_torch(bench, layer, fresh)
        for span in continued:
            seconds = _prefill_seconds(bench, layer, span)
            yield Figure(
                f"{layer.name}, prefill {span.count:,} after {span.start:,}: of the matmul rate",
                100 * _flops(layer, span) / seconds / bench.matmul_rate,
                "%",
                detail=f"{seconds * 1e3:.2f} ms",
            )


def _decode(bench: Bench, layer: _Gqa | _Mla, name: str, lengths: list[int]) -> Figure:
    kv_heads, width = layer.cache_shape
    kv_bytes = sum(lengths) * kv_heads * width * bench.dtype.itemsize
    repeats = 1 if bench.toy else -(-_DECODE_BYTES // kv_bytes)
    spans = [Span(length - 1, 1) for length in lengths]
    x, caches, batch = _step(layer, spans, repeats, decode=True)
    seconds = bench.seconds(lambda: [layer(x, c, batch) for c in caches], graph=True) / repeats
    share = 100 * kv_bytes / seconds / bench.bandwidth
    what = f"{layer.name}, decode {name}: of bandwidth"
    return Figure(what, share, "%", detail=f"{seconds * 1e6:.0f} us")


def _against_torch(bench: Bench, layer: _Gqa | _Mla, span: Span) -> Figure:
    ours, theirs = _prefill_seconds(bench, layer, span), _torch_seconds(bench, layer, span.count)
    what = f"{layer.name}, prefill {span.count:,}: against torch's attention"
    detail = f"{_flops(layer, span) / ours / 1e12:.0f} TFLOP/s"
    if not theirs:
        return Figure(what, None, "x", detail=f"{detail}; torch has no fused kernel for it")
    best = min(theirs, key=theirs.__getitem__)
    return Figure(what, theirs[best] / ours, "x", detail=f"{detail}; torch's best is {best}")


def _prefill_seconds(bench: Bench, layer: _Gqa | _Mla, span: Span) -> float:
    x, caches, batch = _step(layer, [span], 1, decode=False)
    return bench.seconds(lambda: layer(x, caches[0], batch))


def _torch_seconds(bench: Bench, layer: _Gqa | _Mla, tokens: int) -> dict[str, float]:
    """Attention alone, on keys and values that are already contiguous and expanded."""
    random = partial(torch.randn, device=bench.device, dtype=bench.dtype)
    query = random(1, layer.heads, tokens, layer.key_dim)
    key = random(1, layer.kv_heads, tokens, layer.key_dim)
    grouped = layer.kv_heads < layer.heads
    attention = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=grouped)
    times = {}
    for name, backend, value_dim in [
        ("flash", SDPBackend.FLASH_ATTENTION, layer.key_dim),  # Values must be as wide as keys.
        ("cuDNN", SDPBackend.CUDNN_ATTENTION, layer.value_dim),
    ]:
        value = random(1, layer.kv_heads, tokens, value_dim)
        with suppress(RuntimeError), sdpa_kernel(backend):
            times[name] = bench.seconds(partial(attention, query, key, value))
    return times


def _flops(layer: _Gqa | _Mla, span: Span) -> float:
    pairs = span.count * (span.start + span.count / 2)
    return 2 * pairs * layer.heads * (layer.key_dim + layer.value_dim)


def _step(
    layer: _Gqa | _Mla, spans: Sequence[Span], cache_layers: int, decode: bool
) -> tuple[Tensor, Tensor, Batch]:
    """Inputs, a random cache with scattered pages, and the batch."""
    kernels = layer.kernels
    counts = torch.tensor([span.count for span in spans])
    page_counts = [-(-(span.start + span.count) // PAGE_SIZE) for span in spans]
    pages = (1 + torch.randperm(sum(page_counts))).split(page_counts)
    positions = torch.cat([span.start + torch.arange(span.count) for span in spans])
    tensors = {
        "token_ids": torch.zeros_like(positions),
        "positions": positions,
        "row_slots": 1 + torch.repeat_interleave(counts),
        "row_starts": torch.cat([counts.new_zeros(1), counts.cumsum(0)]),
        "live_rows": counts.sum(0, keepdim=True),
        "page_table": torch.nn.utils.rnn.pad_sequence([counts[:0], *pages], batch_first=True),
    }
    batch = Batch(
        **{name: tensor.to(kernels.device, torch.int32) for name, tensor in tensors.items()},
        spans=None if decode else tuple(spans),
    )
    x = torch.randn(len(positions), layer.input_width, device=kernels.device, dtype=kernels.dtype)
    caches = kernels.new_kv_cache(cache_layers, 1 + sum(page_counts), *layer.cache_shape).normal_()
    return x, caches, kernels.prepare(batch)


def _norm(kernels: TritonKernels, width: int) -> Norm:
    return Norm(torch.ones(width, device=kernels.device), 1e-6)


def _rotary(kernels: TritonKernels, dim: int) -> Tensor:
    return torch.rand(_CONTEXT, dim, device=kernels.device)
