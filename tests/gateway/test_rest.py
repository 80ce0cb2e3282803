import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.gateway.scripted_worker import CONTEXT_LENGTH, VOCAB_SIZE, ScriptedWorker
from tests.gateway.stack import MODEL, Stack, events, eventually
from tests.gateway.vocabularies import SMOLLM, reference
from twinserve.v1.worker_pb2 import Shaping
from twinserve_gateway.rest.bodies import MAX_BODY_BYTES

HELLO = [{"role": "user", "content": "Hello"}]
REPLY = "안녕하세요 🙂, one\u2028two three"


def chat(stack, **fields):
    return stack.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})


def test_chat(stack, say):
    tokens = say(REPLY)
    reply = stack.openai.chat.completions.create(model=MODEL, messages=HELLO)
    prompt = reference(SMOLLM).apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (REPLY, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    (add,) = stack.worker.adds
    assert (add.token_ids, add.max_tokens) == (prompt, CONTEXT_LENGTH - len(prompt))


def test_streamed_chat_has_no_chunk_that_was_not_asked_for(stack, say):
    say(REPLY)
    chunks = events(chat(stack, stream=True, logprobs=True).text.splitlines())
    choices = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == REPLY
    assert all(choice.logprobs.content for choice in choices)
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["stop"]
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize("continuous", [False, True])
def test_streamed_usage(stack, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = stack.openai.completions.create(
        model=MODEL, prompt=[5, 6], max_tokens=7, stream=True, stream_options=options
    )
    assert (last.choices, last.usage.total_tokens) == ([], 9)
    assert chunks[-1].choices[0].finish_reason == "length"
    assert all((chunk.usage is not None) == continuous for chunk in chunks)


def test_chat_logprobs(stack, say):
    say(REPLY)
    reply = ChatCompletion.model_validate(chat(stack, logprobs=True, top_logprobs=20).json())
    *content, eos = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == REPLY
    assert content[0].token.startswith("bytes:\\xec")
    assert eos.token == "<|im_end|>"
    assert [top.logprob for top in eos.top_logprobs[::19]] == [-0.5, -9999]


@pytest.mark.parametrize("top", [0, 2])
def test_completion_logprobs(stack, say, top):
    say("one two three")
    reply = stack.openai.completions.create(model=MODEL, prompt="Count", logprobs=top, max_tokens=3)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["one", " two", " three"], [0, 3, 7])
    assert logprobs.token_logprobs == [-0.5] * 3
    assert [len(each) for each in logprobs.top_logprobs] == [max(top, 1)] * 3


def test_tokens_as_ids(stack):
    logprobs = stack.complete(logprobs=2, max_tokens=1, return_tokens_as_token_ids=True).json()
    assert logprobs["choices"][0]["logprobs"]["top_logprobs"] == [
        {"token_id:100": -0.5, "token_id:101": -1.5}
    ]


def test_an_id_beyond_the_tokenizer_adds_no_text(stack):
    stack.worker.script = [VOCAB_SIZE - 1]
    (choice,) = stack.complete(logprobs=0, max_tokens=1).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", [f"token_id:{VOCAB_SIZE - 1}"])


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason"),
    [
        ({"stop": "o th"}, "one tw", "stop"),
        ({"stop": ["one"]}, "", "stop"),
        ({"stop": ["three!"]}, "one two three", "stop"),
        ({"stop": ["two!"], "max_tokens": 2}, "one two", "length"),
        ({"stop": ["two"], "max_tokens": 2}, "one ", "stop"),
        ({"stop": [" t"], "min_tokens": 2}, "one two", "stop"),
        ({"stop_token_ids": [827]}, "one", "stop"),
        ({"ignore_eos": True, "max_tokens": 5}, "one two threeone", "length"),
    ],
)
def test_endings_are_the_same_streamed_or_not(stack, say, fields, text, finish_reason):
    say("one two three")
    (whole,) = stack.complete(**fields).json()["choices"]
    with stack.stream(**fields) as response:
        pieces = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    assert whole["text"] == "".join(piece["text"] for piece in pieces) == text
    assert whole["finish_reason"] == pieces[-1]["finish_reason"] == finish_reason


@pytest.mark.parametrize(
    ("name", "sent", "received"),
    [
        ("temperature", 0.5, 0.5),
        ("temperature", 1e-40, 0),
        ("top_p", 1e-300, pytest.approx(1e-9)),
        ("min_p", 0.25, 0.25),
        ("top_k", 5, 5),
        ("top_k", -1, 0),
        ("top_k", 2**70, 0),
        ("seed", 0, 0),
        ("seed", -(2**63), 2**63),
        ("seed", 2**64 - 1, 2**64 - 1),
    ],
)
def test_sampling_values_reach_the_worker_in_range(stack, name, sent, received):
    assert stack.complete(**{name: sent}).status_code == 200
    assert getattr(stack.worker.adds[0].choice, name) == received


def test_defaults(stack):
    stack.complete()
    stack.complete(prompt=[5] * (CONTEXT_LENGTH - 3))
    first, second = stack.worker.adds
    assert (first.max_tokens, second.max_tokens) == (16, 3)
    assert first.choice.seed != second.choice.seed


def test_only_a_request_that_needs_shaping_gets_it(stack):
    stack.complete(presence_penalty=0, repetition_penalty=1, ignore_eos=True, min_tokens=16)
    fields = {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2}
    stack.complete(**fields, logit_bias={"7": -100}, min_tokens=20, logprobs=0)
    plain, shaped = stack.worker.adds
    assert not plain.choice.HasField("shaping") and plain.choice.ignores_logprobs
    assert shaped.choice.shaping == Shaping(**fields, logit_bias={7: -100}, min_tokens=20)
    assert shaped.max_tokens == 20 and not shaped.choice.ignores_logprobs


def test_defaults_come_from_the_generation_config(bare_model):
    config = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.5, "do_sample": True}
    (bare_model / "generation_config.json").write_text(json.dumps(config))
    with Stack(bare_model, ScriptedWorker()) as stack:
        stack.complete(temperature=None)
        stack.complete(temperature=1, top_k=0, repetition_penalty=1)
    choices = [add.choice for add in stack.worker.adds]
    values = [(c.temperature, c.top_k, c.shaping.repetition_penalty) for c in choices]
    assert values == [(0.5, 20, 1.5), (1, 0, 0)]


def test_a_batch_has_n_choices_for_each_prompt(stack):
    reply = stack.complete(prompt=[[5, 6], [7, 8, 9]], n=3, seed=4, max_tokens=5, echo=True).json()
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert [choice["text"] for choice in reply["choices"]] == [
        reference(SMOLLM).decode(prompt + [100] * 5) for prompt in [[5, 6]] * 3 + [[7, 8, 9]] * 3
    ]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 30)
    seeds = [add.choice.seed for add in stack.worker.adds]
    assert len(set(seeds)) == 3 and seeds.count(4) == 2


def test_each_streamed_choice_has_a_role_and_an_end_and_usage_comes_last(stack, say):
    say(REPLY)
    response = chat(stack, n=3, stream=True, stream_options={"include_usage": True})
    *chunks, last = events(response.text.splitlines())
    assert last["choices"] == []
    for index in range(3):
        mine = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert "".join(choice["delta"]["content"] for choice in mine) == REPLY
        assert (mine[0]["delta"]["role"], mine[-1]["finish_reason"]) == ("assistant", "stop")


def test_leaving_cancels_every_choice(stack):
    stack.worker.stall_at = 2
    with stack.stream(n=4):
        eventually(lambda: len(stack.worker.decoding) == 4)
    stack.wait_until_idle()


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("words", [1, 300])
def test_echo_scores_every_token_but_the_first(stack, say, max_tokens, words):
    say(" two")
    prompt = "one" + " one" * (words - 1)
    fields = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = stack.complete(**fields).json()
    (choice,) = reply["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(logprobs["tokens"]) == prompt + " two" * max_tokens
    assert logprobs["token_logprobs"] == [None, *range(-1, -words, -1), *[-0.5] * max_tokens]
    assert logprobs["text_offset"] == [0, *range(3, len(choice["text"]), 4)]
    assert logprobs["top_logprobs"][0] is None
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", max_tokens)
    with stack.stream(**fields) as response:
        pieces = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    streamed = [each for piece in pieces for each in piece["logprobs"]["token_logprobs"]]
    assert streamed == logprobs["token_logprobs"]


@pytest.mark.parametrize(("lost_scores", "preempt_at"), [(1, []), (0, [0]), (0, [2])])
def test_prompt_scores_survive_a_second_attempt(stack, lost_scores, preempt_at):
    stack.worker.lost_scores, stack.worker.preempt_at = lost_scores, set(preempt_at)
    (choice,) = stack.complete(echo=True, logprobs=0, max_tokens=3).json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, -1, -2, -0.5, -0.5, -0.5]
    assert len(stack.worker.adds) == 2


@pytest.mark.parametrize(("links", "status"), [(70, 200), (4000, 400)])
def test_a_schema_that_would_crash_llguidance_is_refused(stack, links, status):
    chain = {f"d{link}": {"items": {"$ref": f"#/$defs/d{link + 1}"}} for link in range(links)}
    schema = {"$defs": chain | {f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"}
    assert stack.complete(structured_outputs={"json": schema}).status_code == status


def test_tokenize_and_detokenize(stack):
    text = f"<|im_start|>{REPLY}"
    reply = stack.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
    tokens = reference(SMOLLM).encode(text)
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT_LENGTH}
    assert stack.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    refused = stack.http.post("/detokenize", json={"tokens": [VOCAB_SIZE]})
    assert_refused(stack, refused, 400, "tokens")
    chat(stack, max_tokens=1)
    reply = stack.http.post("/tokenize", json={"messages": HELLO}).json()
    assert reply["tokens"] == stack.worker.adds[0].token_ids
    info = stack.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>"
    assert info["chat_template"] == reference(SMOLLM).chat_template


def test_nulls_and_neutral_values_ask_for_nothing(stack):
    nulls = dict.fromkeys(
        ["model", "max_tokens", "temperature", "top_p", "seed", "stop", "stream", "logprobs", "n"]
    )
    neutral = {"best_of": 1, "repetition_penalty": 1.0, "tools": [], "echo": False, "user": "me"}
    assert stack.complete(prompt=["a batch of one"], **nulls, **neutral).status_code == 200
    reply = chat(stack, max_completion_tokens=2, stream_options=None, **nulls, **neutral)
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_message_forms(stack):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None, "annotations": []},
    ]
    chat(stack, messages=messages, max_tokens=1)
    assert reference(SMOLLM).decode(stack.worker.adds[0].token_ids) == (
        "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def assert_refused(stack, response, status, field):
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, field)
    assert error["type"] == "invalid_request_error"
    assert (field or "") in error["message"]
    assert not stack.worker.adds


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("prompt", v) for v in (None, "", [], [[]], [-1], [VOCAB_SIZE], [2**64], [1.5], [True])),
        *(("prompt", v) for v in (["a", 5], ["a"] * 513, "\ud800", [5] * CONTEXT_LENGTH, 5)),
        pytest.param("prompt", "word " * 1000, id="long"),
        pytest.param("prompt", "word " * 1_000_000, id="huge"),
        *(("max_tokens", v) for v in (0, -1, 1.5, "3", True, CONTEXT_LENGTH - 2, 2**64)),
        *(("temperature", v) for v in (-1, 1e39, float("nan"), float("inf"), "hot")),
        pytest.param("temperature", 10**400, id="beyond-float"),
        *(("top_p", v) for v in (0, 1.1)),
        *(("seed", v) for v in (2**64, -(2**63) - 1)),
        *(("logprobs", v) for v in (-1, 21, True)),
        *(("stop", v) for v in (5, ["a"] * 65)),
        ("top_k", -2),
        ("top_logprobs", 3),
        ("stream_options", 1),
        *(("n", v) for v in (0, 129)),
        ("best_of", 2),
        ("suffix", "a"),
        ("min_p", 1.5),
        ("min_tokens", CONTEXT_LENGTH),
        ("presence_penalty", 2.5),
        ("repetition_penalty", 0),
        ("logit_bias", {str(VOCAB_SIZE): 1}),
        ("logit_bias", dict.fromkeys(map(str, range(1025)), 1)),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "yak"}}}),
        *(("structured_outputs", v) for v in ({}, {"regex": "("}, {"regex": "a", "choice": ["a"]})),
        (
            "structured_outputs",
            {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        ),
        ("made_up", 1),
    ],
)
def test_a_bad_completion_is_refused_before_streaming(stack, field, value):
    body = json.dumps({"prompt": [5, 6, 7], "stream": True, field: value})
    assert_refused(stack, stack.http.post("/v1/completions", content=body), 400, field)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content"),
        ({"messages": [HELLO[0] | {"tool_call_id": "a"}]}, "messages[0].tool_call_id"),
        ({"messages": HELLO * 200}, "messages"),
        ({"max_completion_tokens": CONTEXT_LENGTH}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop": "\ud800"}, "stop[0]"),
        ({"model": "\ud800"}, "model"),
        ({"\ud800": 1}, "body"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "this_model_calls_none"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "a+", "min_tokens": 2}, "min_tokens"),
        ({"guided_json": {"title": "a" * (256 << 10)}}, "structured_outputs.json"),
        ({"guided_json": '{"a":' * 200 + "1" + "}" * 200}, "structured_outputs.json"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs.tools"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_bad_chat_is_refused(stack, fields, field):
    body = json.dumps({"messages": HELLO, **fields})
    assert_refused(stack, stack.http.post("/v1/chat/completions", content=body), 400, field)


def test_an_image_is_refused_and_not_dropped(stack):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    message = {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]}
    response = stack.http.post("/v1/chat/completions", json={"messages": [message]})
    assert "takes no images" in response.json()["error"]["message"]
    assert_refused(stack, response, 400, "messages[0].content")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\x00\xfe", b"[" * 5000], ids=len)
def test_a_body_that_is_not_a_json_object_is_refused(stack, body):
    assert_refused(stack, stack.http.post("/v1/completions", content=body), 400, "body")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_from_curl_or_windows_works(stack, encoding):
    response = stack.http.post(
        "/v1/completions",
        content='{"prompt":\r\n"é"}'.encode(encoding),
        headers={"content-type": "application/x-www-form-urlencoded"},
    )
    assert response.status_code == 200


def test_an_oversize_body_is_refused_unread(stack):
    with stack.send_raw(b"", content_length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    chunked = (b" " * (1 << 20) for _ in range(9))
    assert_refused(stack, stack.http.post("/v1/completions", content=chunked), 413, None)


def test_unknown_models_routes_and_methods(stack):
    assert_refused(stack, stack.complete(model="other"), 404, "model")
    assert_refused(stack, stack.http.get("/v1/models/other"), 404, "model")
    assert_refused(stack, stack.http.post("/v1/embeddings"), 404, None)
    assert_refused(stack, stack.http.get("/v1/completions"), 405, None)


def test_models_workers_and_health(stack):
    assert [model.id for model in stack.openai.models.list()] == [MODEL]
    assert stack.openai.models.retrieve(MODEL).id == MODEL
    assert stack.http.get("/health").status_code == 200
    prefill, decode = stack.http.get("/v1/workers").json()["data"]
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert prefill["id"] != decode["id"]
    counts = {"running", "waiting", "pages_in_use", "slots_in_use", "preemptions"}
    counts |= {"queued_tokens", "pages", "slots"}
    assert decode.keys() == {"id", "address", "role", "pid", "state", "fingerprint", *counts}


def test_a_model_with_no_tokenizer_serves_token_ids(split):
    assert not split.gateway.has_tokenizer and not split.gateway.can_chat
    with split.stream(max_tokens=7, logprobs=0) as response:
        choices = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    assert [(c["text"], c["logprobs"]["tokens"]) for c in choices] == [("", ["token_id:100"])] * 7
    for response in (split.complete(prompt="text"), split.complete(stop="a"), chat(split)):
        assert response.status_code == 400
        assert "no tokenizer" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "constraint", [{"regex": r"[^\s\S]"}, {"regex": "(.{0,500}){0,500}x"}, {"json": {"$ref": "#"}}]
)
def test_a_grammar_that_fails_at_its_first_token_is_refused_before_streaming(stack, constraint):
    response = stack.complete(stream=True, structured_outputs=constraint)
    assert (response.status_code, stack.worker.adds) == (400, [])
    assert response.json()["error"]["param"] == "structured_outputs"
