"""Attention and KDA against the reference, through chunked prefill and then decode."""

import pytest
import torch

from tests.kernels import inputs, mixers, reference
from tests.kernels.inputs import assert_close
from twinserve_kernels.batch import PAGE_SIZE

each_gate = pytest.mark.parametrize("lower_bound", [None, -5.0])


def check(mixer, sequences=None):
    sequences = sequences or [torch.randn(length, mixer.width) for length in (49, 2, 19)]
    sequences = [x.to(mixer.kernels.dtype) for x in sequences]
    for x, out in zip(sequences, mixers.run(mixer, sequences, chunk=21, decoded=2), strict=True):
        assert_close(mixer.kernels, out, mixer.expected(x))
    return sequences


@pytest.mark.parametrize(
    "heads, kv_heads, dim, normed",
    [(4, 2, 32, False), (3, 1, 64, True), (2, 2, 34, True), (9, 3, 6, False), (20, 1, 16, True)],
)
def test_gqa(kernels, heads, kv_heads, dim, normed):
    check(mixers.Gqa(kernels, heads, kv_heads, dim, normed))


@pytest.mark.parametrize("ling_style", [True, False])
@pytest.mark.parametrize("shape", [(4, 32, 16, 8, 16), (17, 21, 7, 6, 9)])
def test_mla(kernels, shape, ling_style):
    check(mixers.Mla(kernels, *shape, ling_style))


@each_gate
@pytest.mark.parametrize("heads, dim", [(2, 16), (3, 21)])
def test_kda(kernels, heads, dim, lower_bound):
    mixer = mixers.Kda(kernels, heads, dim, lower_bound)
    for slot, x in enumerate(check(mixer), start=1):
        _, conv_state, recurrent_state = mixer.expected_with_states(x)
        assert_close(kernels, mixer.conv_state[slot], conv_state)
        assert_close(kernels, mixer.recurrent_state[slot], recurrent_state)


@each_gate
def test_kda_with_one_repeated_key_and_almost_no_decay(kernels, lower_bound):
    mixer = mixers.Kda(kernels, lower_bound=lower_bound)
    x = torch.randn(70, mixer.width)
    qkv, decay, beta, _ = x.split(mixer.widths, 1)
    key = qkv.chunk(3, 1)[1]
    key[1:], decay[:], beta[:] = key[0], -20, 8
    check(mixer, [x])


@each_gate
def test_kda_with_extreme_decay(kernels, lower_bound):
    mixer = mixers.Kda(kernels, lower_bound=lower_bound, rate=16)
    x = torch.randn(40, mixer.width)
    x.split(mixer.widths, 1)[1].mul_(100)
    check(mixer, [x])


def test_the_cache_reads_back_what_was_written(kernels):
    cache = kernels.new_kv_cache(2, 4, 3, 10).zero_()
    rows = inputs.ints(kernels, torch.randperm(4 * PAGE_SIZE))
    values = torch.randn(2, 3, 20, 10).to(kernels.device, kernels.dtype)
    kernels.write_kv(cache, rows[:20], values)
    assert torch.equal(kernels.read_kv(cache, rows[:20]), values)
    assert not kernels.read_kv(cache, rows[20:]).any()


def test_a_cached_token_is_its_rotated_key_then_its_value(kernels):
    mixer, batch = mixers.Gqa(kernels, 4, 2, 16), inputs.plain_batch(kernels, 5)
    mixer.reset(batch.page_table)
    qkv = inputs.activations(kernels, 5, mixer.width)
    _, key, value = reference.exact(qkv).unflatten(1, (8, 16)).split([4, 2, 2], 1)
    expected = torch.cat([reference.rotate(key, mixer.layer.rotary), value], -1).transpose(0, 1)
    mixer(qkv, batch)
    rows = batch.page_table[1, 0] * PAGE_SIZE + batch.positions
    assert_close(kernels, kernels.read_kv(mixer.cache, rows)[1], expected)
