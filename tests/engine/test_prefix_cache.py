"""A cached prefix changes no bit of an answer, and is found wherever it should be."""

import random

import pytest

from tests.support.local_engine import LocalEngine
from tests.support.tiny_models import random_prompt

SALT = b"tenant"
BASE = random_prompt(100)


@pytest.fixture(scope="module", params=["kimi_linear", "qwen3_moe", "glm5_next"])
def folder(request, tiny):
    return tiny(request.param)[1]


@pytest.fixture(scope="module")
def uncached(folder):
    engine = LocalEngine(folder)
    return lambda prompt, count=3: engine.generate(prompt, count)


def ask(engine, prompt, salt=SALT, **hints):
    return engine.generate(prompt, 3, salt=salt, **hints), engine.last_prompt.cached_tokens


@pytest.mark.parametrize("parting", [15, 16, 17, 22, 23, 24, 47, 48, 49, 100])
def test_prompts_that_part_around_page_and_chunk_edges(folder, uncached, parting):
    engine = LocalEngine(folder, chunked_prefill_size=23)
    prompts = [BASE[:parting] + random_prompt(30, seed) for seed in range(3)]
    answers, cached = zip(*(ask(engine, prompt) for prompt in prompts), strict=True)
    assert list(answers) == [uncached(prompt) for prompt in prompts]
    # A hybrid model learns from the second prompt where to keep its state.
    assert cached[0] == 0 and cached[2] == parting // 16 * 16


def test_a_hint_lets_the_very_next_prompt_resume(folder, uncached):
    engine, follow_up = LocalEngine(folder), BASE[:70] + random_prompt(20)
    ask(engine, BASE, resume_offsets=[70, 100])
    assert ask(engine, follow_up) == (uncached(follow_up), 64)
    assert ask(engine, BASE) == (uncached(BASE), 96)


@pytest.mark.parametrize("reply_tokens, resumed", [(28, 112), (29, 128), (50, 144)])
def test_the_next_turn_resumes_after_the_reply_unless_the_model_has_state(
    folder, uncached, reply_tokens, resumed
):
    engine = LocalEngine(folder)
    reply = engine.generate(BASE, reply_tokens, salt=SALT, resume_offsets=[100])
    next_turn = BASE + [token.token_id for token in reply] + random_prompt(20)
    has_state = engine.loaded.pool.snapshot_pages > 0
    assert ask(engine, next_turn) == (uncached(next_turn), 96 if has_state else resumed)
    assert ask(engine, next_turn, salt=b"another")[1] == 0


def test_salts_share_nothing(folder):
    engine = LocalEngine(folder)
    cached = [ask(engine, BASE, salt, resume_offsets=[100])[1] for salt in (b"a", b"b", b"a")]
    assert cached == [0, 0, 96]


def test_prompts_that_arrive_together_compute_their_shared_prefix_once(folder, uncached):
    engine, prompts = LocalEngine(folder), [BASE + random_prompt(9, seed) for seed in range(4)]
    submitted = [(engine.submit(prompt, 3, salt=SALT), engine.last_prompt) for prompt in prompts]
    engine.finish()
    assert [prompt.cached_tokens for _, prompt in submitted] == [0, 96, 96, 96]
    assert [answer for answer, _ in submitted] == [uncached(prompt) for prompt in prompts]


def test_eviction_and_preemption_in_a_small_pool_change_nothing(folder, uncached):
    engine, rng = (
        LocalEngine(folder, max_total_tokens=448, chunked_prefill_size=29),
        random.Random(0),
    )
    stems, requests = [random_prompt(90, seed) for seed in range(5)], []
    for index in range(24):
        parting, count = rng.choice([32, 50, 90]), rng.randrange(1, 130)
        prompt = rng.choice(stems)[:parting] + random_prompt(rng.randrange(1, 20), index)
        answer = engine.submit(prompt, count, salt=SALT, resume_offsets=[parting])
        requests.append((prompt, count, answer, engine.last_prompt))
        for _ in range(rng.randrange(6)):
            engine.turn()
    engine.finish()
    for prompt, count, answer, _ in requests:
        assert answer == uncached(prompt, count)
    assert engine.decode.load().preemptions > 0
    assert any(submitted.cached_tokens for *_, submitted in requests)
    assert engine.loaded.pool.allocator.free_pages == 28
    engine.generate(random_prompt(440), 8)


def test_the_cache_stops_growing_and_keeps_what_is_used(folder):
    engine = LocalEngine(folder)
    allocator = engine.loaded.pool.allocator
    allocator.most_kept = 60
    for seed in range(30):
        assert ask(engine, BASE, resume_offsets=[100])[1] == (96 if seed else 0)
        ask(engine, random_prompt(100, seed + 1), resume_offsets=[100])
    probe = allocator.lease("test", 16)
    allocator.grow(probe, 16)
    assert probe.pages[0] < 90
