"""The paged KV cache, [layers, pages, heads, PAGE_SIZE, width], and copies in and out of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.triton.launcher import Launcher

PAGE = tl.constexpr(PAGE_SIZE)
_COPY_BLOCK = 2048


def new_kv_cache(
    layers: int, pages: int, heads: int, width: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    return torch.empty((layers, pages, heads, PAGE_SIZE, width), device=device, dtype=dtype)


def read_kv(launch: Launcher, cache: Tensor, rows: Tensor) -> Tensor:
    layers, _, heads, _, width = cache.shape
    values = cache.new_empty((layers, heads, len(rows), width))
    _copy(launch, cache, rows, values, into_cache=False)
    return values


def write_kv(launch: Launcher, cache: Tensor, rows: Tensor, values: Tensor) -> None:
    _copy(launch, cache, rows, values.contiguous(), into_cache=True)


def _copy(launch: Launcher, cache: Tensor, rows: Tensor, values: Tensor, into_cache: bool) -> None:
    layers, pages, heads, _, width = cache.shape
    if values.numel():
        launch(
            _copy_kv_kernel,
            (triton.cdiv(len(rows) * width, _COPY_BLOCK), heads, layers),
            *(cache, rows, values, len(rows), pages, int(into_cache)),
            HEADS=heads,
            WIDTH=width,
            BLOCK=_COPY_BLOCK,
        )


@triton.jit
def cache_line(page, token, HEADS: tl.constexpr):
    """Which `width` channels of a layer hold a token's first head. Each head is PAGE further.

    It is int64, because a layer may have more than 2^31 elements.
    """
    return page.to(tl.int64) * (HEADS * PAGE) + token % PAGE


@triton.jit
def widen(values):
    """FP8 codes as fp16, which holds them all. Any other type is left as it is."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True) * 256  # The exponents' biases differ by 8.
    return values


@triton.jit
def narrow(values):
    """fp32 as FP8 codes: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa."""
    size = tl.where(tl.abs(values) < 448.0, tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2^14 is one step between subnormal codes, so adding it rounds to steps.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 1 / 64, subnormal, normal) | sign).to(tl.uint8)


@triton.jit(do_not_specialize=["rows", "tokens", "pages", "into_cache"])
def _copy_kv_kernel(
    cache, rows, values, tokens, pages, into_cache,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, layer = tl.program_id(1), tl.program_id(2).to(tl.int64)
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token = element // WIDTH
    live = token < tokens
    row = tl.load(rows + token, live, other=0)
    line = cache_line(layer * pages + row // PAGE, row, HEADS) + head * PAGE
    paged = cache + line * WIDTH + element % WIDTH
    packed = values + (layer * HEADS + head) * tokens * WIDTH + element
    if into_cache:
        tl.store(paged, tl.load(packed, live), live)
    else:
        tl.store(packed, tl.load(paged, live), live)
