"""On a CPU, a row's bits do not depend on how it was served."""

import math

import pytest
import torch

from tests.kernels import inputs, mixers
from twinserve_kernels.batch import PAGE_SIZE, Span
from twinserve_kernels.cpu.backend import CpuKernels
from twinserve_kernels.parameters import RouterParameters


@pytest.fixture(scope="module")
def other_thread_counts():
    return CpuKernels(threads=1), CpuKernels(threads=5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_feed_forward_rows_ignore_their_batch(cpu_kernels, other_thread_counts, dtype):
    x, norm = torch.randn(110, 75), inputs.norm(cpu_kernels, 75)
    shared = cpu_kernels.pack_mlp(inputs.gated_weights(75, 41, dtype))
    routed = cpu_kernels.pack_experts(6, lambda _: inputs.gated_weights(75, 41, dtype))
    gate = cpu_kernels.pack_matrix(inputs.weight(6, 75, dtype=dtype))
    router = RouterParameters(3, True, 1.0, None, 1, 1)

    def forward(kernels, x):
        batch = inputs.plain_batch(kernels, len(x))
        x = kernels.norm(x, norm, batch)
        choices = kernels.route(x, gate, router, batch)
        addend = kernels.mlp(x, shared, math.inf, batch)
        return kernels.experts(x, routed, *choices, math.inf, addend, batch)

    whole = forward(cpu_kernels, x)
    for kernels in (cpu_kernels, *other_thread_counts):
        for size in (1, 2, 3, 4, 5, 7, 110):
            assert torch.equal(torch.cat([forward(kernels, part) for part in x.split(size)]), whole)


@pytest.mark.parametrize(
    "build",
    [
        lambda kernels: mixers.Gqa(kernels, 6, 2, 18, normed=True),
        lambda kernels: mixers.Gqa(kernels, 6, 2, 64),
        lambda kernels: mixers.Mla(kernels, heads=18),
        lambda kernels: mixers.Kda(kernels, dim=21),
        lambda kernels: mixers.Kda(kernels, lower_bound=-5.0),
    ],
    ids=["odd gqa", "gqa", "mla", "kda", "bounded kda"],
)
def test_mixers_ignore_chunks_mates_pages_and_threads(cpu_kernels, other_thread_counts, build):
    mixer = build(cpu_kernels)
    x, *mates = (torch.randn(length, mixer.width) for length in (420, 61, 250))
    [whole] = mixers.run(mixer, [x], chunk=420, decoded=0)
    assert whole.isfinite().all()
    for mixer.kernels in (cpu_kernels, *other_thread_counts):
        assert torch.equal(mixers.run(mixer, [x], chunk=37, decoded=50, pad_rows=0)[0], whole)
        together = mixers.run(mixer, [mates[0], x, mates[1]], chunk=101, decoded=9, pad_rows=5)
        assert torch.equal(together[1], whole)
    assert torch.equal(mixers.run(mixer, [x[:200]], chunk=1, decoded=200)[0], whole[:200])


def test_a_context_long_enough_to_revisit_every_strand(cpu_kernels):
    mixer = mixers.Gqa(cpu_kernels, 2, 1, 32)
    x = torch.randn(1800, mixer.width)
    [whole] = mixers.run(mixer, [x], chunk=1800, decoded=0)
    inputs.assert_close(cpu_kernels, whole, mixer.expected(x))
    assert torch.equal(mixers.run(mixer, [x], chunk=333, decoded=40)[0], whole)


@pytest.mark.parametrize("heads, kv_heads, dim", [(4, 2, 32), (3, 1, 18)])
def test_rows_that_share_pages_decode_as_they_do_alone(
    cpu_kernels, other_thread_counts, heads, kv_heads, dim
):
    mixer = mixers.Gqa(cpu_kernels, heads, kv_heads, dim)
    # How many tokens each row shares with the first, and how many more it has.
    rows = [(1744, 30), (1744, 0), (1600, 250), (0, 90), *[(208, 60)] * 9, (32, 5), (96, 1)]
    prefix = torch.randn(1744, mixer.width)
    sequences = [torch.cat([prefix[:n], torch.randn(own + 1, mixer.width)]) for n, own in rows]
    table = inputs.page_table(cpu_kernels, len(rows), 1900)
    for slot, (shared, _) in enumerate(rows, start=1):
        table[slot, : shared // PAGE_SIZE] = table[1, : shared // PAGE_SIZE]
    mixer.reset(table)
    alone = [
        mixer(x.clone(), inputs.prefill_batch(cpu_kernels, {slot: Span(0, len(x))}, table))[-1]
        for slot, x in enumerate(sequences, start=1)
    ]
    for mixer.kernels in (cpu_kernels, *other_thread_counts):
        for count in 2, 3, len(rows):
            positions = {slot: len(x) - 1 for slot, x in enumerate(sequences[:count], start=1)}
            x = inputs.among_nans(cpu_kernels, torch.stack([x[-1] for x in sequences[:count]]), 2)
            out = mixer(x, inputs.decode_batch(cpu_kernels, positions, table, count + 2))
            assert torch.equal(out[:count], torch.stack(alone[:count]))
