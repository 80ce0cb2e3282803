"""How attention is divided into tiles, windows and shares. tests/kernels/ checks the operations."""

import dataclasses
from functools import partial

import pytest
import torch
import triton.language as tl
from torch.nn.functional import pad

from tests.kernels import inputs, mixers, reference
from tests.triton.compiling import CompilingLauncher
from twinserve_kernels.batch import PAGE_SIZE, Span
from twinserve_kernels.triton import attention_plan, attention_rows
from twinserve_kernels.triton.backend import TritonKernels
from twinserve_kernels.triton.launcher import H100, Launcher

# Of the root mean square of a result, for each token.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

TINY = {
    "gqa": partial(mixers.Gqa, heads=6, kv_heads=2, dim=18, normed=True),
    "mla": partial(mixers.Mla, heads=2, latent=40, nope=12, rope=8, value=20),
}
REAL = {
    "ling": partial(mixers.Mla, heads=16, latent=512, nope=128, rope=64, value=128),
    "kimi": partial(
        mixers.Mla, heads=32, latent=512, nope=128, rope=64, value=128, ling_style=False
    ),
    "kimi-k2": partial(mixers.Mla, heads=64, latent=512, nope=128, rope=64, value=128),
    "qwen3": partial(mixers.Gqa, heads=32, kv_heads=4, dim=128, normed=True),
    "smollm": partial(mixers.Gqa, heads=9, kv_heads=3, dim=64),
}
each_tiny = pytest.mark.parametrize("make", TINY.values(), ids=TINY)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels_on(device, launch):
    """A back end that believes in a GPU with this many processors."""

    def build(processors, dtype=torch.float16):
        gpu = dataclasses.replace(launch.gpu, processors=processors)
        return TritonKernels(device, dtype, Launcher(gpu))

    return build


def assert_accurate(actual, expected, dtype):
    errors = (reference.exact(actual) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() <= TOLERANCES[dtype]


def check(mixer, lengths, chunk, decoded=0):
    dtype = mixer.kernels.dtype
    sequences = [torch.randn(length, mixer.width).to(dtype) for length in lengths]
    outputs = mixers.run(mixer, sequences, chunk, decoded)
    for x, out in zip(sequences, outputs, strict=True):
        assert_accurate(out, mixer.expected(x), dtype)
    # Pad rows are skipped, so not even their scratch page is written.
    assert mixer.cache[:, 0].isnan().all()


@each_tiny
def test_packed_chunks_continue_their_prefixes(kernels_on, make):
    check(make(kernels_on(2)), [180, 3, 20], chunk=135)


@pytest.mark.parametrize("dtype, window_pages", [(torch.float32, 5), (torch.float16, 3)])
def test_windows_may_cut_anywhere(kernels_on, monkeypatch, dtype, window_pages):
    monkeypatch.setattr(attention_plan, "WINDOW_PAGES", window_pages)
    check(TINY["mla"](kernels_on(2, dtype)), [20, 170, 1], chunk=135)


def test_mla_without_rope_channels(kernels_on):
    check(mixers.Mla(kernels_on(2), heads=2, rope=0, ling_style=False), [20], chunk=20, decoded=1)


def test_a_group_of_more_heads_than_a_block(kernels_on):
    check(mixers.Mla(kernels_on(2), heads=34), [2], chunk=1, decoded=1)


def decode(mixer, x, positions, table, pad_rows=0):
    batch = inputs.decode_batch(mixer.kernels, positions, table, len(x) + pad_rows)
    padded = pad(x, (0, 0, 0, pad_rows), value=torch.nan)
    return mixer(padded.to(mixer.kernels.device, mixer.kernels.dtype), batch)[: len(x)]


def check_decode(mixer, lengths):
    """Each row continues a prefix of one sequence, whose pages the rows share."""
    kernels, longest = mixer.kernels, max(lengths)
    x = torch.randn(longest, mixer.width).to(kernels.dtype)
    table = inputs.page_table(kernels, 1, longest)
    mixer.reset(table)
    mixer(x.to(kernels.device), inputs.prefill_batch(kernels, {1: Span(0, longest)}, table))
    last = [length - 1 for length in lengths]
    table = table[[0] + [1] * len(lengths)]
    out = decode(mixer, x[last], dict(enumerate(last, start=1)), table, pad_rows=2)
    assert_accurate(out, mixer.expected(x)[last], kernels.dtype)


@pytest.mark.parametrize(
    "make, processors, lengths",
    [
        (partial(mixers.Gqa, heads=1, kv_heads=1, dim=40), 2, [1, 260, 128, 129, 2]),
        (partial(mixers.Mla, heads=1, latent=40), 3, [5, 257, 1, 256, 40, 9, 260, 17]),
    ],
    ids=["sliced merge", "whole merge"],
)
def test_shares_may_cut_rows_anywhere(kernels_on, device, monkeypatch, make, processors, lengths):
    if device.type == "cpu":  # Make every loop repeat. Compiled kernels freeze their globals.
        monkeypatch.setattr(attention_rows, "_SCAN_ROWS", tl.constexpr(2))
        monkeypatch.setattr(attention_rows, "_MERGE_ELEMENTS", tl.constexpr(64))
    check_decode(make(kernels_on(processors)), lengths)


@each_tiny
def test_a_batch_of_only_padding_writes_nothing(kernels_on, make):
    mixer = make(kernels_on(2))
    table = inputs.page_table(mixer.kernels, 1, 1)
    mixer.reset(table)
    mixer.cache.zero_()
    decode(mixer, torch.empty(0, mixer.width), {}, table, pad_rows=2)
    assert not mixer.cache.any()


@pytest.mark.parametrize(
    "spans, expanded",
    [
        ([Span(0, 8)], False),
        ([Span(0, 1)] * 16, True),
        ([Span(126_976, 4096)], True),
        ([Span(30_000, 16)] * 32, False),
        ([Span(30_000, 16)] * 256, True),
    ],
)
def test_latents_are_expanded_for_long_chunks(spans, expanded):
    assert attention_plan.plan_tiles(spans, torch.from_numpy).expanded == expanded


class MeasuringLauncher(CompilingLauncher):
    def __init__(self):
        super().__init__(H100)
        self.sizes = set()

    def __call__(self, kernel, grid, *args, **constants):
        super().__call__(kernel, grid, *args, **constants)
        self.sizes |= {arg.nbytes for arg in args if isinstance(arg, torch.Tensor)}


@pytest.mark.parametrize("name", ["ling", "qwen3"])
def test_a_long_context_needs_no_more_kernels_or_memory_than_a_warm_up(name):
    launcher = MeasuringLauncher()
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16, launcher)
    mixer, table = REAL[name](kernels), inputs.page_table(kernels, 3, 2**20)
    mixer.reset(table)

    def prefill(*spans):
        x = torch.empty(sum(s.count for s in spans), mixer.width, device="meta").bfloat16()
        mixer(x, inputs.prefill_batch(kernels, dict(enumerate(spans, start=1)), table))
        return set(launcher.variants), max(launcher.sizes - {mixer.cache[1].nbytes})

    warm = [prefill(Span(0, 2**power)) for power in range(13)][-1]
    assert prefill(Span(2**20 - 4096, 4096)) == warm
    assert prefill(Span(131_071, 1), Span(70_001, 33), Span(0, 7)) == warm


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
def test_real_dimensions(device, monkeypatch, name):
    monkeypatch.setattr(attention_plan, "WINDOW_PAGES", 25)
    mixer = REAL[name](TritonKernels(device, torch.bfloat16))
    check(mixer, [610, 3, 131], chunk=300, decoded=2)
    check_decode(mixer, [700, *range(1, 600, 2)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ling", "qwen3"])
def test_tiles_and_rows_agree_at_131072_tokens_in_a_huge_pool(device, name):
    """Too long for the reference. Every page lies more than 2^31 elements into its layer."""
    kernels, length, count = TritonKernels(device, torch.bfloat16), 131_072, 300
    mixer = REAL[name](kernels)
    rotary = inputs.rotary(kernels, mixer.layer.rotary.shape[1], length)
    mixer.layer = dataclasses.replace(mixer.layer, rotary=rotary)
    table = inputs.page_table(kernels, 1, length)
    mixer.reset(table)
    unused_pages = 2**31 // mixer.cache[0, 0].numel() + 1
    mixer.cache = mixer.cache.new_empty((2, unused_pages + table.numel(), *mixer.cache.shape[2:]))
    mixer.cache[:, unused_pages:].normal_()
    table += unused_pages

    x = inputs.activations(kernels, count, mixer.width)
    tiled = mixer(x, inputs.prefill_batch(kernels, {1: Span(length - count, count)}, table))
    by_row = decode(mixer, x[-1:], {1: length - 1}, table)
    assert_accurate(by_row, reference.exact(tiled[-1:]), torch.bfloat16)

    page = int(table[1, -1])
    rows = inputs.ints(kernels, range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE))
    assert torch.equal(kernels.read_kv(mixer.cache, rows), mixer.cache[:, page])
