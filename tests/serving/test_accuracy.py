"""Logprobs through the public API, against transformers in fp32."""

import functools

import pytest
import torch
import transformers

from tests.support.server import GRANITE, SMOLLM, SPLIT, serve
from tests.support.tiny_models import FAMILIES, VISION, oracle_logprobs, random_prompt

TOLERANCE = 2e-3
TEXT = (
    "A lighthouse keeper logs the weather at dawn, at noon and at dusk. On Monday the wind blew "
    "from the north at 12 knots, and on Tuesday it turned east and doubled. Write the next entry:"
)
# Runs first in every process of a server.
FORGET_KDA_STATE = """
from twinserve_engine.cache.layout import StatePart
from twinserve_engine.cache.pool import CachePool

write = CachePool.write

def write_without_state(pool, lease, part, data):
    if isinstance(part, StatePart):
        data[: 8 * 16 * 16 * 4] = 0
    write(pool, lease, part, data)

CachePool.write = write_without_state
"""


def ask(server, prompts):
    return [
        server.complete(prompt, 12, temperature=index % 2, seed=index)
        for index, prompt in enumerate(prompts)
    ]


def worst_error(model, prompts, replies):
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = oracle_logprobs(model, prompt, reply.token_ids)
        for row, token, logprob, top in zip(
            expected, reply.token_ids, reply.logprobs, reply.top, strict=True
        ):
            errors += [abs(row[id_] - value) for id_, value in [(token, logprob), *top.items()]]
            errors.append(abs(row.max() - max(top.values())))
    return torch.stack(errors).max().item()


def check_embedded_and_split(name, load_oracle, prompts, layouts=()):
    with serve(name, "--cpu-threads", 2) as server:
        embedded = ask(server, prompts)
    with serve(name, *SPLIT, "--chunked-prefill-size", 23) as server:
        assert ask(server, prompts) == embedded
    results = [embedded]
    for layout in layouts:
        with serve(name, *layout.split()) as server:
            results.append(ask(server, prompts))
        for reply, on_one_rank in zip(results[-1], embedded, strict=True):
            assert reply.token_ids == on_one_rank.token_ids
            assert reply.logprobs == pytest.approx(on_one_rank.logprobs, abs=TOLERANCE)
    oracle = load_oracle()
    for replies in results:
        assert worst_error(oracle, prompts, replies) < TOLERANCE


# Servers are slow to start, so the other families have one each, in test_ranks.py.
@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if f not in ("deepseek_v3", "qwen3_moe", *VISION)]
)
def test_random_models(tiny, family):
    model, folder = tiny(family)
    prompts = [random_prompt(length) for length in (1, 2, 17, 150)]
    check_embedded_and_split(folder, lambda: model, prompts)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [(SMOLLM, []), (GRANITE, ["--tp-size 2 --dp-size 2 --ep-size 2"])],
    ids=["smollm", "granite"],
)
def test_trained_models(name, layouts):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32
    )
    check_embedded_and_split(name, load, [prompt, prompt[:6]], layouts)


def test_losing_the_kda_state_in_the_handoff_is_noticed(tiny, tmp_path):
    model, folder = tiny("kimi_linear")
    (tmp_path / "sitecustomize.py").write_text(FORGET_KDA_STATE)
    prompts = [random_prompt(150)]
    with serve(folder, *SPLIT, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert worst_error(model, prompts, ask(server, prompts)) > 20 * TOLERANCE
