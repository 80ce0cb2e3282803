"""On a CPU an answer does not depend on how it was served, bit for bit."""

import random

import numpy as np
import pytest

from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import random_prompt
from twinserve_decode.sampling import draw_uniforms

LENGTHS = [1, 2, 3, 4, 5, 15, 16, 17, 18, 33, 64, 65, 130]
REQUESTS = [
    (random_prompt(length), 80 - 7 * (index % 7), choice | {"seed": index, "top_logprobs": index})
    for index, (length, choice) in enumerate(
        zip(LENGTHS, [{}, {"temperature": 0.9, "top_p": 0.8, "top_k": 40}] * 7, strict=False)
    )
]


@pytest.fixture(scope="module", params=["kimi_linear", "bailing_hybrid", "qwen3_moe", "glm5_next"])
def alone(request, tiny):
    """A folder, and each request's answer when it is served alone and unchunked."""
    _, folder = tiny(request.param)
    engine = LocalEngine(folder)
    return folder, [engine.generate(prompt, count, **choice) for prompt, count, choice in REQUESTS]


def run_staggered(engine):
    rng, answers = random.Random(0), []
    for prompt, count, choice in REQUESTS:
        answers.append(engine.submit(prompt, count, **choice))
        for _ in range(rng.randrange(3)):
            engine.turn()
    engine.finish()
    return answers


@pytest.mark.parametrize("chunk", [1, 2, 7, 16, 50, 512])
def test_chunk_size_and_batch_mates_change_nothing(alone, chunk):
    folder, expected = alone
    assert run_staggered(LocalEngine(folder, chunked_prefill_size=chunk)) == expected


def test_batches_past_the_largest_bucket_change_nothing(alone):
    folder, expected = alone
    assert run_staggered(LocalEngine(folder, cuda_graph_max_bs=3)) == expected


def test_preemption_changes_nothing(alone):
    folder, expected = alone
    engine = LocalEngine(folder, max_total_tokens=176)
    assert run_staggered(engine) == expected
    assert engine.decode.load().preemptions > 0
    assert engine.loaded.pool.allocator.free_pages == 11


def test_a_request_stays_right_while_the_batch_crosses_every_bucket(alone):
    folder, _ = alone
    engine, prompt = LocalEngine(folder), random_prompt(9)
    expected = engine.generate(prompt, 60)
    watched = engine.submit(prompt, 60)
    for index in range(15):
        engine.turn()
        engine.submit(random_prompt(3, index), 20 + index % 3)
    engine.finish()
    assert watched == expected


def test_draws_are_uniform_and_unrelated_across_seeds_and_positions():
    seeds, positions = np.meshgrid(np.arange(200, dtype=np.uint64), np.arange(200, dtype=np.int32))
    draws = draw_uniforms(seeds, positions)
    assert draws.min() >= 0 and draws.max() < 1
    assert np.histogram(draws, 10, (0, 1))[0] == pytest.approx([4000] * 10, rel=0.06)
    for neighbours in draws[1:, 1:], draws[1:, :-1], draws[:-1, 1:]:
        assert abs(np.corrcoef(draws[:-1, :-1].ravel(), neighbours.ravel())[0, 1]) < 0.02
