"""The sampler against the reference, and on logits that a broken model might give."""

import math

import pytest
import torch

from tests.kernels import inputs, reference

UNIFORMS = [0.0, 0.07, 0.31, 0.52, 0.77, 0.993]


def sample(kernels, logits, **settings):
    rows = inputs.sampling_rows(kernels, len(logits), **settings)
    kernels.sample(inputs.floats(kernels, logits), rows, inputs.plain_batch(kernels, len(logits)))
    return rows


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "temperature, top_p, top_k",
    [
        (0.0, 0.5, 3),
        (1.0, 1.0, 0),
        (0.7, 0.9, 0),
        (1.5, 1.0, 7),
        (1.0, 0.6, 20),
        (1.0, 1.0, 1),
        (1.0, 1e-9, 0),
        (1.0, 1.0, 10**6),
        (1e-30, 0.9, 5),
        (1e4, 0.8, 0),
    ],
)
def test_tokens_and_logprobs(kernels, temperature, top_p, top_k, tied):
    logits = 3 * torch.randn(len(UNIFORMS), 203) - 4
    logits = logits.round() if tied else logits
    logits[:, 0] = logits[:, 50:60] = -math.inf
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    rows = sample(kernels, logits, uniform=UNIFORMS, top_count=[20, 0, 1, 5, 20, 3], **settings)

    logprobs = reference.exact(logits).log_softmax(-1)
    for row, uniform in enumerate(UNIFORMS):
        token = reference.sample(logits[row], uniform=uniform, **settings)
        assert rows.token_ids[row] == token
        assert rows.logprobs[row].item() == pytest.approx(logprobs[row, token].item(), abs=1e-5)
        best = reference.ranked(logits[row])[: rows.top_count[row]]
        assert rows.top_token_ids[row, : len(best)].tolist() == best.tolist()
        top_logprobs = rows.top_logprobs[row, : len(best)].tolist()
        assert top_logprobs == pytest.approx(logprobs[row, best].tolist(), abs=1e-5)


def test_the_largest_uniform_takes_the_last_kept_token(kernels):
    logits = torch.tensor([[1.0, 1.0, 1.0, 0.0, 0.0]])
    rows = sample(kernels, logits, temperature=1.0, top_k=2, uniform=1 - 2**-24)
    assert rows.token_ids.tolist() == [2]


@pytest.mark.parametrize("vocabulary", [3, 37])
@pytest.mark.parametrize("temperature, top_p, top_k", [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.5, 0.9, 2)])
def test_ids_stay_inside_the_vocabulary(kernels, vocabulary, temperature, top_p, top_k):
    logits = torch.randn(6, vocabulary)
    for row, value in enumerate([math.nan, math.inf, -math.inf]):
        logits[row] = logits[3 + row, 1] = value
    rows = sample(kernels, logits, temperature=temperature, top_p=top_p, top_k=top_k, top_count=20)
    for ids in (rows.token_ids, rows.top_token_ids[:, :vocabulary]):
        assert ids.min() >= 0 and ids.max() < vocabulary


@pytest.mark.parametrize("min_p, top_p", [(0.05, 1.0), (0.3, 0.95), (0.01, 0.5), (1.0, 1.0)])
def test_min_p(kernels, min_p, top_p):
    logits = 2 * torch.randn(len(UNIFORMS), 203)
    settings = {"temperature": 1.3, "top_p": top_p, "top_k": 0, "min_p": min_p}
    assert sample(kernels, logits, uniform=UNIFORMS, **settings).token_ids.tolist() == [
        reference.sample(row, uniform=uniform, **settings)
        for row, uniform in zip(logits, UNIFORMS, strict=True)
    ]


def test_a_given_token_is_scored_exactly_as_if_it_had_been_chosen(kernels):
    logits = torch.randn(1, 203).repeat(3, 1)
    chosen = sample(kernels, logits, temperature=[1.0, 0.0, 1.0], top_count=2)
    given = [int(chosen.token_ids[0]), int(chosen.token_ids[1]), -1]
    scored = sample(kernels, logits, temperature=[0.0, 1.0, 1.0], top_count=2, given_token=given)
    assert given[0] != given[1] and torch.equal(scored.results(2), chosen.results(2))
