"""Vocabularies of several shards, and kept sets that do and do not fit the shortlists."""

import math

import pytest
import torch

from tests.kernels import inputs, reference

# (temperature, top_p, top_k)
FEW_KEPT = [(0.0, 1.0, 0), (0.3, 0.9, 0), (0.8, 0.95, 12)]
MANY_KEPT = [(1.0, 1.0, 0), (3.0, 0.9, 0), (2.0, 0.7, 3000)]


def check(kernels, logits, settings):
    """One row for each of `settings`, followed by pad rows."""
    live, count = len(settings), len(logits)
    temperature, top_p, top_k = zip(*settings, *[(1.0, 1.0, 0)] * (count - live), strict=True)
    uniform, top_count = 0.01 + 0.98 * torch.rand(count), torch.arange(count) % 3 * 10
    choice = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    rows = inputs.sampling_rows(kernels, count, uniform=uniform, top_count=top_count, **choice)
    table = inputs.page_table(kernels, 1, 1)
    batch = inputs.decode_batch(kernels, dict.fromkeys(range(live), 0), table, count)
    kernels.sample(inputs.floats(kernels, logits), rows, batch)

    logprobs = reference.exact(logits).log_softmax(-1)
    for row, setting in enumerate(settings):
        # Rounding may move the draw a little way along the running sum.
        first, last = (
            reference.sample(logits[row], *setting, uniform[row] + e) for e in (-1e-5, 1e-5)
        )
        token = int(rows.token_ids[row])
        assert first <= token <= last
        assert rows.logprobs[row].item() == pytest.approx(logprobs[row, token].item(), abs=1e-4)
        best = reference.ranked(logits[row])[: top_count[row]]
        assert rows.top_token_ids[row, : len(best)].tolist() == best.tolist()
        top_logprobs = rows.top_logprobs[row, : len(best)].tolist()
        assert top_logprobs == pytest.approx(logprobs[row, best].tolist(), abs=1e-4)
    assert (rows.token_ids[live:] == -1).all()


@pytest.mark.parametrize("settings", [FEW_KEPT, MANY_KEPT], ids=["few kept", "many kept"])
def test_several_shards(kernels_in, settings):
    check(kernels_in(torch.float32), 3 * torch.randn(4, 8500), settings)


def test_more_tied_tokens_than_a_shortlist_holds(kernels_in):
    logits = torch.randn(2, 4200)
    logits[:, 100:400] = 9.0
    check(kernels_in(torch.float32), logits, [(0.0, 1.0, 0), (1.0, 1.0, 5)])


def test_shards_with_no_possible_token(kernels_in):
    logits = torch.full((2, 4200), -math.inf)
    logits[:, [17, 18, 4199]] = torch.tensor([-200.0, -200.5, -199.0])
    check(kernels_in(torch.float32), logits, [(0.0, 1.0, 0), (1.0, 0.8, 50)])


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [163_840, 49_155])
def test_real_vocabularies(kernels_in, vocabulary):
    # On a grid, so that rounding cannot move a cut-off past one of thousands of close logits.
    logits = (48 * torch.randn(16, vocabulary)).round() / 16
    check(kernels_in(torch.bfloat16), logits, 2 * (FEW_KEPT + MANY_KEPT))
