"""The openai package against one real split server.

Its model is a tiny random hybrid, which follows a grammar only because it is made to.
"""

import asyncio
import json
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
import transformers

from tests.serving.schemas import SCHEMAS
from tests.support.server import SMOLLM, SPLIT, serve
from tests.support.tiny_models import build, oracle_logprobs, random_prompt

VOCAB = 49152
EOS = 2
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def oracle():
    return build("bailing_hybrid", vocab_size=VOCAB)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def server(tmp_path_factory, oracle, tokenizer):
    folder = tmp_path_factory.mktemp("api")
    oracle.save_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with serve(folder, *SPLIT, "--chunked-prefill-size", 64) as server:
        yield server
        server.wait_until_idle()


def chat(server, seed=0, max_tokens=300, **extra):
    return server.client.chat.completions.create(
        model=server.model, messages=HELLO, seed=seed, max_tokens=max_tokens, extra_body=extra
    )


def test_sync_async_and_streamed_choices_agree(server):
    fields = {"model": server.model, "messages": HELLO, "seed": 1, "max_tokens": 12, "n": 3}
    fields |= {"presence_penalty": 1, "extra_body": {"min_p": 0.1, "repetition_penalty": 1.2}}
    texts = [c.message.content for c in server.client.chat.completions.create(**fields).choices]
    assert len(set(texts)) == 3

    async def stream():
        joined = [""] * 3
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            async for chunk in await client.chat.completions.create(**fields, stream=True):
                joined[chunk.choices[0].index] += chunk.choices[0].delta.content
        return joined

    assert asyncio.run(stream()) == texts
    (alone,) = server.client.chat.completions.create(**fields | {"n": 1}).choices
    assert alone.message.content == texts[0]


def test_the_example_parses_a_reply_and_makes_a_tool_round_trip(server, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/openai_client.py")["main"](server.url)
    assert re.match(r"Verdict\(is_salty=.*\nWeather\(city=.*\n.", capsys.readouterr().out)


def test_every_reply_fits_its_schema(server, tokenizer):
    # A random model would seldom close a string, a number or a list by itself.
    closers = dict.fromkeys(tokenizer.convert_tokens_to_ids([*'"]},']), 2) | {EOS: 3}
    closers[tokenizer.convert_tokens_to_ids('"')] = 9

    def answer(seed):
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[seed]}}
        return chat(server, seed, response_format=shape, logit_bias=closers).choices[0]

    assert len(SCHEMAS) >= 50
    with ThreadPoolExecutor(16) as threads:
        choices = list(threads.map(answer, range(len(SCHEMAS))))
    for schema, choice in zip(SCHEMAS, choices, strict=True):
        assert choice.finish_reason == "stop", schema
        jsonschema.validate(
            json.loads(choice.message.content),
            schema,
            format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER,
        )


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-f]{2}"}, "[0-9]{3}/[a-f]{2}"),
        ({"choice": ["안녕하세요 🙂"]}, "안녕하세요 🙂"),
        ({"choice": ["a", "ab", "(c)"]}, r"a|ab|\(c\)"),
    ],
)
def test_regex_and_choice_hold_in_chats_and_streamed_completions(server, constraint, pattern):
    (choice,) = chat(server, structured_outputs=constraint).choices
    assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"
    extra = {"structured_outputs": constraint}
    chunks = server.client.completions.create(
        model=server.model, prompt="So:", max_tokens=40, seed=0, stream=True, extra_body=extra
    )
    assert re.fullmatch(pattern, "".join(chunk.choices[0].text for chunk in chunks))


@pytest.mark.parametrize(
    ("fields", "finish_reason", "tokens"),
    [
        ({}, "stop", 1),
        ({"max_tokens": 1}, "stop", 1),
        ({"min_tokens": 3}, "stop", 4),
        ({"ignore_eos": True, "max_tokens": 2}, "length", 2),
    ],
)
def test_an_end_on_the_first_token(server, fields, finish_reason, tokens):
    reply = chat(server, logit_bias={EOS: 100}, **fields)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        finish_reason,
        tokens,
    )
    assert bool(reply.choices[0].message.content) == ("min_tokens" in fields)


def test_echo_gives_lm_eval_the_models_logprobs_across_chunks_cold_and_cached(server, oracle):
    prompts = [random_prompt(length, vocab=VOCAB) for length in (2, 65, 150)]
    prompts[2] += server.complete(prompts[2], 3).token_ids
    fields = {"model": server.model, "prompt": prompts, "echo": True, "logprobs": 1}
    first, again = (
        server.client.completions.create(**fields, max_tokens=1, temperature=0).choices
        for _ in range(2)
    )
    assert first == again
    for prompt, choice in zip(prompts, first, strict=True):
        unscored, *scores, _ = choice.logprobs.token_logprobs
        expected = oracle_logprobs(oracle, prompt[:1], prompt[1:])
        assert unscored is None
        assert scores == pytest.approx(expected[range(len(scores)), prompt[1:]].tolist(), abs=2e-3)
        likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]]
        assert likeliest == pytest.approx(expected.amax(-1).tolist(), abs=2e-3)
    # This equality is how lm-eval tells a greedy continuation.
    assert scores[-3:] == likeliest[-3:]
