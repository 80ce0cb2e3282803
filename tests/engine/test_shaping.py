"""Penalties, bias, min_tokens, grammars and prompt logprobs, against transformers' logits."""

from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from tests.engine.test_overlap import LateDevice
from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import VOCAB, oracle_logprobs, random_prompt
from twinserve_decode.shaping import Shaper, Shaping
from twinserve_kernels.cpu.backend import CpuKernels
from twinserve_prefill.scheduler import Scoring

PROMPT = random_prompt(40)
# The bias keeps the model among a few tokens, so that the penalties decide.
BIAS = dict.fromkeys([*PROMPT[:3], 7, 8], 4.0)
SHAPINGS = [
    Shaping(logit_bias=BIAS),
    Shaping(logit_bias=BIAS, presence_penalty=1.5),
    Shaping(logit_bias=BIAS, frequency_penalty=0.7, presence_penalty=-0.5),
    Shaping(logit_bias=BIAS, repetition_penalty=1.9),
    Shaping(repetition_penalty=0.4),
]


def shaped(shaping, stop_token_ids=()):
    return lambda prompt, generated: Shaper(shaping, prompt, generated, stop_token_ids)


class Ascending:
    """A grammar whose tokens each exceed the last by 1 to 3."""

    def __init__(self, generated):
        self.last = generated[-1] if generated else 0

    def consume_token(self, token):
        self.last = token

    def compute_bitmask(self):
        return (0b1110 << self.last).to_bytes(32, "little")

    def get_error(self):
        return ""


def ascending(prompt, generated):
    grammar = Future()
    grammar.set_result(Ascending(generated))
    return Shaper(Shaping(), prompt, generated, (), grammar)


@pytest.fixture(scope="module")
def kimi(tiny):
    model, folder = tiny("kimi_linear")
    return model, folder, LocalEngine(folder)


@pytest.mark.parametrize("shaping", SHAPINGS)
@torch.no_grad()
def test_greedy_tokens_follow_the_shaped_logits_and_logprobs_do_not(kimi, shaping):
    model, _, engine = kimi
    tokens = engine.generate(PROMPT, 16, shaper=shaped(shaping), top_logprobs=1)
    ids = [token.token_id for token in tokens]
    all_logits = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    for step, (token, logits) in enumerate(zip(tokens, all_logits, strict=True)):
        assert abs(token.logprob - logits.log_softmax(0)[token.token_id]) < 2e-4
        assert token.top_token_ids == [logits.argmax()]
        seen, penalty = list({*PROMPT, *ids[:step]}), shaping.repetition_penalty
        logits[seen] = torch.where(logits > 0, logits / penalty, logits * penalty)[seen]
        for token_id, bias in shaping.logit_bias.items():
            logits[token_id] += bias
        for token_id, count in Counter(ids[:step]).items():
            logits[token_id] -= shaping.presence_penalty + count * shaping.frequency_penalty
        assert token.token_id == logits.argmax()


@pytest.mark.parametrize("min_tokens", [0, 1, 3])
def test_min_tokens_holds_back_a_stop_token(kimi, min_tokens):
    shaper = shaped(Shaping(logit_bias={9: 100}, min_tokens=min_tokens), stop_token_ids=[9])
    ids = [token.token_id for token in kimi[2].generate(PROMPT, 5, shaper=shaper)]
    assert ids.index(9) == min_tokens


def test_a_grammar_holds_from_the_first_token(kimi):
    tokens = kimi[2].generate(PROMPT, 30, shaper=ascending, temperature=1.0)
    assert set(np.diff([0] + [token.token_id for token in tokens])) == {1, 2, 3}


def test_neighbours_preemption_and_overlap_change_nothing(kimi):
    _, folder, alone = kimi
    shapers = [None, ascending, *map(shaped, SHAPINGS), None]
    requests = [{"shaper": s, "temperature": n % 2, "seed": n} for n, s in enumerate(shapers)]
    expected = [alone.generate(PROMPT, 60, top_logprobs=2, **request) for request in requests]
    engine = LocalEngine(folder, LateDevice(CpuKernels()), max_total_tokens=240)
    answers = [engine.submit(PROMPT, 60, top_logprobs=2, **request) for request in requests]
    engine.finish()
    assert answers == expected and engine.decode.load().preemptions > 0


@pytest.mark.parametrize("chunk", [7, 512])
def test_prompt_logprobs_across_chunks_and_on_a_cached_prompt(kimi, chunk):
    model, folder, _ = kimi
    engine, prompt = LocalEngine(folder, chunked_prefill_size=chunk), random_prompt(150)
    cached = {"salt": b"", "resume_offsets": [150]}
    generated = engine.generate(prompt, 4, top_logprobs=3, **cached)
    whole = prompt + [token.token_id for token in generated]
    scoring = Scoring(whole[-1], top_logprobs=3)
    engine.submit(random_prompt(9), 1)
    engine.generate(whole, 1, scoring=scoring, **cached)
    assert [token.token_id for token in scoring.tokens] == whole[1:]
    assert scoring.tokens[-4:] == generated
    expected = oracle_logprobs(model, whole[:1], whole[1:])
    assert expected.shape == (153, VOCAB)
    assert [token.logprob for token in scoring.tokens] == pytest.approx(
        expected[range(153), whole[1:]].tolist(), abs=2e-4
    )
