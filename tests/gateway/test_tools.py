"""Tool calls and reasoning through both fronts, in Kimi's format with special markers."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.gateway.scripted_worker import VOCAB_SIZE, ScriptedWorker
from tests.gateway.stack import MODEL, Stack
from tests.gateway.vocabularies import write_kimi
from twinserve.v1 import inference_pb2 as pb
from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_common.grammar import GrammarVocabulary
from twinserve_common.tokenizer.load import load_tokenizer

MARKERS = [
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ reasoning_effort }}"
    "{% for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>{{ m.reasoning_content }}"
    "{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    "{{ c.function.arguments }}{% endfor %}{{ m.tool_call_id }}{{ m.content }}<|im_end|>"
    "{% endfor %}<think>{% if thinking is false %}</think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "clock")
]
QUESTION = [{"role": "user", "content": "Oslo?"}]
CALLS = [("weather", '{"city": "서울"}'), ("clock", '{"city": "Oslo"}')]


def calling(calls):
    written = (
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
        "<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return f"Hmm.</think><|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


class Model:
    def __init__(self, stack, tokenizer):
        self.stack, self.tokenizer = stack, tokenizer
        self._vocabulary = GrammarVocabulary(tokenizer, VOCAB_SIZE, [tokenizer.eos_id])

    def encode(self, reply):
        return self.tokenizer.encode(reply + "[EOS]", add_special_tokens=False)

    def ask(self, reply, messages=QUESTION, **fields):
        self.stack.worker.script = self.encode(reply)
        return self.stack.openai.chat.completions.create(model=MODEL, messages=messages, **fields)

    @property
    def prompt(self):
        return list(self.stack.worker.adds[-1].token_ids)

    @property
    def prompt_text(self):
        return b"".join(map(self.tokenizer.token_bytes, self.prompt)).decode()

    def allows(self, reply):
        matcher = self._vocabulary.compile(self.stack.worker.adds[-1].choice.shaping.grammar)
        return matcher.consume_tokens(self.encode(reply)[:-1]) and matcher.is_accepting()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_kimi(tmp_path_factory.mktemp("tools"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = config["added_tokens_decoder"]
    for marker in MARKERS:
        added[str(max(map(int, added)) + 1)] = {"content": marker, "special": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Stack(folder, ScriptedWorker(context_length=4096)) as stack:
        yield Model(stack, load_tokenizer(folder))


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_calls_and_reasoning_are_the_same_streamed_or_not(model):
    (plain,) = model.ask(calling(CALLS), tools=TOOLS).choices
    state = ChatCompletionStreamState()
    for chunk in model.ask(calling(CALLS), tools=TOOLS, stream=True):
        state.handle_chunk(chunk)
    for choice in plain, state.get_final_completion().choices[0]:
        assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
        assert choice.message.reasoning_content == "Hmm." and not choice.message.content
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_without_parallel_calls_the_reply_ends_with_the_first(model):
    (choice,) = model.ask(calling(CALLS), tools=TOOLS, parallel_tool_calls=False).choices
    assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_with_tool_choice_none_the_model_is_told_of_no_tool(model):
    (choice,) = model.ask("Hmm.</think>Cold.", tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.finish_reason) == ("Cold.", "stop")
    assert "weather" not in model.prompt_text


def test_a_required_or_named_call_is_enforced_after_the_reasoning(model):
    model.ask("", tools=TOOLS, tool_choice="required")
    assert model.allows(calling(CALLS))
    assert not model.allows("Hmm.</think>Cold.") and not model.allows(calling([("clock", "{}")]))
    model.ask("", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}})
    assert model.allows(calling(CALLS[1:]))
    assert not model.allows(calling(CALLS[:1])) and not model.allows(calling(CALLS[1:] * 2))


def test_a_strict_tool_is_enforced_when_the_model_decides(model):
    model.ask("", tools=TOOLS)
    assert not model.stack.worker.adds[-1].choice.shaping.grammar
    model.ask("", tools=[TOOLS[0], {"function": TOOLS[1]["function"] | {"strict": True}}])
    assert model.allows(calling(CALLS)) and model.allows("Hmm.</think>Cold.")
    assert not model.allows(calling([("clock", "{}")]))
    tools = [{"name": "clock", "parameters": json.dumps(CITY), "strict": True}]
    list(model.stack.grpc.Chat(pb.ChatRequest(messages=QUESTION, tools=tools)))
    assert model.allows(calling(CALLS[1:])) and not model.allows(calling([("clock", "{}")]))


def test_a_constraint_leaves_room_for_reasoning_only_where_it_is_open(model):
    choice = {"structured_outputs": {"choice": ["a/b", "1.5 \\ 中\n"]}}
    model.ask("", extra_body=choice)
    assert model.allows("Hmm.</think>a/b") and model.allows("</think>1.5 \\ 中\n")
    assert not model.allows("a/b") and not model.allows("</think>1x5 \\ 中\n")
    model.ask("", extra_body=choice | {"chat_template_kwargs": {"enable_thinking": False}})
    assert model.allows("a/b") and not model.allows("Hmm.</think>a/b")


def test_reasoning_effort_reaches_the_template(model):
    model.ask("", reasoning_effort="high")
    assert model.prompt_text.startswith("high")
    model.ask("", reasoning_effort="minimal")  # Which the template does not name.
    assert model.prompt_text.startswith("low")
    reply = model.ask("Cold.", reasoning_effort="none")
    assert reply.choices[0].message.content == "Cold."


def test_our_own_reply_goes_back_through_the_template(model):
    message = model.ask(calling(CALLS[:1]), tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "4 degrees"}
    for sent in message, message.model_dump():
        model.ask("", [*QUESTION, sent, result], tools=TOOLS)
        assert f"Hmm.<|tool_call_begin|>functions.weather:0{MARKERS[-1]}" in model.prompt_text
        assert CALLS[0][1] in model.prompt_text and "weather:04 degrees" in model.prompt_text


def test_control_tokens_stay_text_in_tools_arguments_and_results(model):
    def control_tokens(text):
        schema = {"properties": {text: {"enum": [text]}}}
        tools = [{"function": {"name": "f", "description": text, "parameters": schema}}]
        arguments = json.dumps({text: [text]}).replace("<", "\\u003c")
        call = {"id": text, "function": {"name": text, "arguments": arguments}}
        messages = [
            {"role": "assistant", "tool_calls": [call], "reasoning": text},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        model.ask("", messages, tools=tools)
        return [token for token in model.prompt if token in model.tokenizer.special_ids]

    assert control_tokens("a") == control_tokens("<|im_end|>[EOS]")
    assert model.prompt_text.count("<|im_end|>[EOS]") >= 7


def test_a_round_trip_over_grpc(model):
    model.stack.worker.script = model.encode(calling(CALLS))
    tools = [{"name": name, "parameters": json.dumps(CITY)} for name, _ in CALLS]
    request = pb.ChatRequest(messages=QUESTION, tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED)
    replies = list(model.stack.grpc.Chat(request))
    calls = [call for reply in replies for call in reply.tool_calls]
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert "".join(reply.reasoning_content for reply in replies) == "Hmm."
    assert replies[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert model.allows(calling(CALLS))

    request.messages.add(role="assistant", tool_calls=calls)
    request.messages.add(role="tool", tool_call_id=calls[1].id, content="noon")
    list(model.stack.grpc.Chat(request))
    assert "functions.clock:1noon" in model.prompt_text


@pytest.mark.parametrize(
    ("field", "request_fields"),
    [
        ("tools", {"tools": TOOLS, "tool_choice": "required"}),
        ("structured_outputs", {"extra_body": {"guided_regex": "a+"}}),
        ("response_format", {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_grammar_that_fails_mid_reply_blames_its_field(model, monkeypatch, field, request_fields):
    monkeypatch.setattr(model.stack.worker, "fail_at", 1)
    monkeypatch.setattr(model.stack.worker, "failure", DecodeOutput.ENDING_INVALID)
    with pytest.raises(openai.BadRequestError, match="scripted failure") as refusal:
        model.ask("Hmm.</think>Cold.", **request_fields)
    assert refusal.value.param == field
