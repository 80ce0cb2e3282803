"""Each family's parser, grammar and history, on a byte vocabulary with that family's tokens."""

import base64
import json
import random
from dataclasses import dataclass
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from tests.gateway.vocabularies import GRANITE, SMOLLM
from twinserve_common.grammar import GrammarVocabulary
from twinserve_common.model_files import fetch_metadata
from twinserve_common.tokenizer.load import load_tokenizer
from twinserve_gateway.chat_prompts import ChatPrompts
from twinserve_gateway.formats import CallDelta, Content, Reasoning, detect_format
from twinserve_gateway.request import TokenizeChat


def tool(name, properties, required=(), **more):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    schema |= {"additionalProperties": False} | more
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [
    tool("get", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"]),
    tool(
        "get_all",
        {
            "unit": {"type": "string", "enum": ["c", "f"]},
            "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2}$"}, {"type": "null"}]},
            "at": {"$ref": "#/$defs/point"},
        },
        ["unit", "at"],
        **{"$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}},
    ),
    {"type": "function", "function": {"name": "now"}},
]
CITY = 'a "}]</tool_call>\\ 中\n'
ONE = json.dumps({"city": CITY, "days": 2})
TWO = '{"zip": "12"}'
CALLS = [("get", json.loads(ONE)), ("get_all", json.loads(TWO))]


BEGIN, END, CALL, DONE, SEP = (
    f"<\uff5ctool_{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")
)
KIMI_TOKENS = [
    f"<|tool_{name}|>"
    for name in (
        *("calls_section_begin", "call_begin", "call_argument_begin"),
        *("call_end", "calls_section_end"),
    )
]
GLM_TOKENS = [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]


@dataclass
class Family:
    template: str  # What marks the family's real templates.
    tokens: list[str]
    reply: str  # CALLS, laid out as those templates do.


FAMILIES = {
    "hermes": Family(
        '<tool_call>{\\"name\\": , \\"arguments\\": ',
        ["<tool_call>", "</tool_call>"],
        f'<tool_call>\n{{"name": "get", "arguments": {ONE}}}\n</tool_call>\n'
        f'<tool_call>\n{{"arguments": {TWO}, "name": "get_all"}}\n</tool_call>',
    ),
    "granite": Family(
        "<|tool_call|>",
        ["<|tool_call|>"],
        f'<|tool_call|>[{{"name": "get", "arguments": {ONE}}}, '
        f'{{"name": "get_all", "arguments": {TWO}}}]',
    ),
    "llama": Family(
        '<|start_header_id|> "parameters"',
        ["<|python_tag|>"],
        f'<|python_tag|>{{"name": "get", "parameters": {ONE}}}; '
        f'{{"name": "get_all", "parameters": {TWO}}}',
    ),
    "kimi": Family(
        "<|tool_call_argument_begin|>",
        KIMI_TOKENS,
        "{0}{1}functions.get:0{2}{one}{3}{1}functions.get_all:1{2}{two}{3}{4}".format(
            *KIMI_TOKENS, one=ONE, two=TWO
        ),
    ),
    "glm": Family(
        "<tool_call><arg_key>",
        GLM_TOKENS,
        f"<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>get_all<arg_key>zip</arg_key><arg_value>12</arg_value></tool_call>",
    ),
    "deepseek-r1": Family(
        f"{SEP}```json",
        [BEGIN, END, CALL, DONE, SEP],
        f"{BEGIN}{CALL}function{SEP}get\n```json\n{ONE}\n```{DONE}\n"
        f"{CALL}function{SEP}get_all\n```json\n{TWO}\n```{DONE}{END}",
    ),
    "deepseek-v3.1": Family(
        SEP,
        [BEGIN, END, CALL, DONE, SEP],
        f"{BEGIN}{CALL}get{SEP}{ONE}{DONE}{CALL}get_all{SEP}{TWO}{DONE}{END}",
    ),
}
EOS = 256
each_family = pytest.mark.parametrize("name", FAMILIES)


def make_tokenizer(folder, name, *, special=True):
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    )
    added = {
        EOS + index: {"content": token, "special": special or index == 0}
        for index, token in enumerate(["[EOS]", "<think>", "</think>", *FAMILIES[name].tokens])
    }
    config = {
        "added_tokens_decoder": added,
        "chat_template": f"{FAMILIES[name].template} tool_calls",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


@pytest.fixture
def chat_format(tmp_path, name):
    return detect_format(make_tokenizer(tmp_path, name))


def parse(chat_format, chunks, prompt="", tools=TOOLS):
    parser = chat_format.parser(prompt, tools)
    pieces = [piece for chunk in chunks for piece in parser.add(chunk)] + parser.finish()
    calls = [piece for piece in pieces if isinstance(piece, CallDelta)]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece.text for piece in pieces if isinstance(piece, Content)),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


@each_family
@pytest.mark.parametrize(("prompt", "opening"), [("", "\n<think>\n"), ("<think>\n", "")])
def test_a_reply_reads_the_same_at_every_split(chat_format, name, prompt, opening):
    reply = f"{opening}a < b\n\nso\n</think>\n\nLet me look.\n{FAMILIES[name].reply}\n"
    for chunks in [reply, *([reply[:cut], reply[cut:]] for cut in range(len(reply)))]:
        assert parse(chat_format, chunks, prompt) == ("a < b\n\nso", "Let me look.", CALLS)


@each_family
def test_damaged_replies_read_the_same_however_they_are_split(chat_format, name):
    rng = random.Random(0)
    reply = f"<think>x</think> {FAMILIES[name].reply} ok "
    for _ in range(200):
        cuts = sorted(rng.choices(range(len(reply)), k=4))
        text = reply[: cuts[0]] + reply[cuts[1] : cuts[2]] + reply[rng.choice(cuts) :]
        cuts = [0, *sorted(rng.choices(range(len(text)), k=9)), len(text)]
        whole = parse(chat_format, [text])
        assert parse(chat_format, text) == whole
        assert parse(chat_format, [text[a:b] for a, b in pairwise(cuts)]) == whole


@each_family
def test_what_is_not_a_call_comes_back_as_content(chat_format, name):
    reply = FAMILIES[name].reply
    for text in (" [a] {b} <thin", "  \n", '{"name": "get", "age": 3}', "a <think> b; c \n"):
        assert parse(chat_format, text) == ("", text, [])
    assert parse(chat_format, reply, tools=[]) == ("", reply, [])
    assert parse(chat_format, "<think>a", "<think></think>") == ("", "<think>a", [])

    section = FAMILIES[name].tokens[0] if name.startswith(("kimi", "deepseek")) else ""
    for text in (reply[: reply.index("days")], reply.replace("get", "unknown")):
        assert parse(chat_format, text) == ("", text.removeprefix(section), [])


@pytest.mark.parametrize("name", ["hermes"])
def test_text_and_calls_are_given_as_soon_as_they_are_known(chat_format):
    parser = chat_format.parser("<think>", TOOLS)
    assert parser.add("a </") == [Reasoning("a")]
    assert parser.add("think>b<tool") == [Content("b")]
    (call,) = parser.add('_call>{"name": "now"}</tool_call>')
    assert (call.name, call.arguments) == ("now", "{}")


def walk(tokenizer, vocabulary, grammar, rng):
    """A random reply that the grammar allows. It favours the tokens that end things."""
    matcher, text = vocabulary.compile(grammar), b""
    for _ in range(5000):
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        endings = [token for token in allowed if token >= EOS or token in b'"]},<\n']
        token = rng.choice(endings if endings and rng.random() < 0.4 else allowed)
        if token == EOS:
            assert not matcher.is_error(), matcher.get_error()
            return text.decode()
        assert matcher.consume_token(token), matcher.get_error()
        text += tokenizer.token_bytes(token)
    raise AssertionError(f"the reply never ended: {text[-200:]}")


@each_family
@pytest.mark.parametrize("special", [True, False])
def test_whatever_a_grammar_allows_parses_to_valid_calls(tmp_path, name, special):
    tokenizer = make_tokenizer(tmp_path, name, special=special)
    chat_format = detect_format(tokenizer)
    assert chat_format.markers == {"<think>", "</think>", *FAMILIES[name].tokens} or not special
    vocabulary = GrammarVocabulary(tokenizer, EOS + 3 + len(FAMILIES[name].tokens), [EOS])
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in TOOLS}
    rng, called, most = random.Random(0), set(), 0
    for prompt in ("", "<think>", "</think>") * 10:
        parallel = rng.random() < 0.5
        grammar = chat_format.grammar(prompt, TOOLS, True, parallel, None)
        reply = walk(tokenizer, vocabulary, grammar, rng)
        _, content, calls = parse(chat_format, reply, prompt)
        assert not content and calls and (parallel or len(calls) == 1), reply
        for called_name, arguments in calls:
            jsonschema.validate(arguments, schemas[called_name])
            called.add(called_name)
        most = max(most, len(calls))
    assert called == set(schemas)
    assert (most > 1) == (name != "llama")

    answer = {"type": "array", "items": {"type": "boolean"}}
    grammar = chat_format.grammar("", TOOLS, False, False, f"%json {json.dumps(answer)}")
    replies = [parse(chat_format, walk(tokenizer, vocabulary, grammar, rng)) for _ in range(30)]
    assert {(bool(text), bool(calls)) for _, text, calls in replies} == {(1, 0), (0, 1)}
    for _, text, _ in replies:
        jsonschema.validate(json.loads(text or "[]"), answer)
        assert "  " not in text

    # The grammar must also allow what the model was trained to write, in its own tokens.
    loose = [tool(n, {key: {"type": "string"} for key in list(a)[:1]}) for n, a in CALLS]
    reply = FAMILIES[name].reply.removeprefix("<|python_tag|>")
    opening = tokenizer.encode(reply[: reply.index("city")], add_special_tokens=False)
    matcher = vocabulary.compile(chat_format.grammar("", loose, True, True, None))
    for token in opening:
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)


@each_family
@pytest.mark.parametrize("special", [True, False])
def test_optional_calls_leave_the_text_free_but_not_the_arguments(tmp_path, name, special):
    tokenizer = make_tokenizer(tmp_path, name, special=special)
    chat_format = detect_format(tokenizer)
    vocabulary = GrammarVocabulary(tokenizer, EOS + 3 + len(FAMILIES[name].tokens), [EOS])

    def allows(reply, days="integer"):
        tools = [
            tool("get", {"city": {"type": "string"}, "days": {"type": days}}),
            tool("get_all", {"zip": {"type": "string"}}),
        ]
        matcher = vocabulary.compile(chat_format.grammar("", tools, False, True, None))
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*tokenizer.encode(reply, add_special_tokens=False), EOS]
        )

    calls = FAMILIES[name].reply.replace(
        f'"arguments": {TWO}, "name": "get_all"', f'"name": "get_all", "arguments": {TWO}'
    )
    openings = ["", "Let me look.\n", "<think>a</think>\n\n"]
    if name == "llama":
        calls, openings = calls.removeprefix("<|python_tag|>").partition(";")[0], [""]
    calls = calls.replace(CITY, "Oslo").replace(json.dumps(CITY), '"Oslo"')
    for opening in openings:
        assert allows(opening + calls) and not allows(opening + calls, days="boolean")
        for text in "a < b, 中\n", '{"name": "Ada"}', "[1]":
            assert allows(opening + text)
    if name == "granite":
        for opener in "So: <tool_call>", "", " ":
            reply = calls.replace("<|tool_call|>", opener)
            assert allows(reply) and not allows(reply, days="boolean")


@pytest.mark.parametrize("special", [True, False])
def test_kimi_may_go_from_reasoning_straight_to_calls_unless_a_grammar_holds(tmp_path, special):
    tokenizer = make_tokenizer(tmp_path, "kimi", special=special)
    chat_format, calls = detect_format(tokenizer), FAMILIES["kimi"].reply
    assert parse(chat_format, f"hm {calls}", "<think>") == ("hm", "", CALLS)
    assert parse(chat_format, f"hm {calls}", "<think>", tools=[]) == (f"hm {calls}", "", [])
    vocabulary = GrammarVocabulary(tokenizer, EOS + 3 + len(KIMI_TOKENS), [EOS])
    matcher = vocabulary.compile(chat_format.grammar("<think>", TOOLS, False, True, None))
    *start, last = f"hm {KIMI_TOKENS[0]}".encode()
    assert matcher.consume_tokens(start)
    allowed = matcher.compute_logit_bias()
    assert allowed[ord("a")] and not allowed[last] and not allowed[EOS + 3]


@pytest.mark.parametrize("name", ["glm"])
def test_references_that_branch_or_loop_are_read_once(chat_format):
    links = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)}
    links["d60"] = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/d60"}]}
    tools = [tool("f", {"a": {"$ref": "#/$defs/d0"}}, **{"$defs": links})]
    reply = "<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value></tool_call>"
    assert parse(chat_format, [reply], tools=tools) == ("", "", [("f", {"a": "12"})])


CALL_MESSAGES = [
    {
        "role": "assistant",
        "content": None,
        "reasoning": "hm",
        "tool_calls": [
            {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments in CALLS
        ],
    },
    {"role": "tool", "tool_call_id": "call_get_all", "content": "17"},
]


def test_earlier_calls_take_the_shape_that_the_template_reads(tmp_path):
    def adapted(name, tools=None):
        return detect_format(make_tokenizer(tmp_path, name)).for_template(CALL_MESSAGES, tools)

    turn, _ = adapted("glm")
    assert (turn["content"], turn["reasoning_content"]) == ("", "hm")
    assert turn["tool_calls"][1]["function"]["arguments"] == {"zip": "12"}
    turn, result = adapted("kimi")
    assert turn["tool_calls"][1]["id"] == result["tool_call_id"] == "functions.get_all:1"
    assert turn["tool_calls"][1]["function"]["arguments"] == TWO
    assert [len(turn["tool_calls"]) for turn in adapted("llama")[:-1]] == [1, 1]
    system, *_ = adapted("deepseek-v3.1", TOOLS)
    assert system["role"] == "system" and '"name": "get_all"' in system["content"]


def render(folder, name, template, messages, tools):
    make_tokenizer(folder, name)
    (folder / "chat_template.jinja").write_text(f"{{# {FAMILIES[name].template} #}}{template}")
    request = TokenizeChat.parse({"messages": messages, "tools": tools})
    return ChatPrompts(load_tokenizer(folder)).render(request).text


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("message['content'] is none", "get"),
        ("message['tool_calls'] is defined", "Looking.get"),
    ],
)
def test_deepseek_keeps_text_beside_calls_where_its_template_can(tmp_path, condition, expected):
    template = (
        "{% for message in messages if message['role'] == 'assistant' and " + condition + " %}"
        "{{ '' if message['content'] is none else message['content'] }}"
        "{{ message['tool_calls'][0].function.name }}{% endfor %}"
    )
    messages = [CALL_MESSAGES[0] | {"content": "Looking."}, CALL_MESSAGES[1]]
    assert render(tmp_path, "deepseek-r1", template, messages, TOOLS) == expected


IN_TYPESCRIPT = """\
# Tools

## functions
namespace functions {
// A place.
interface point {
  x?: number
}
// Finds it.

// Slowly.
type find = (_: {
  at: point | null,
  // Default: "c"
  unit: "c" | "f",
  // How many.
  // maximum: 9, minimum: 1
  days?: number,
  // Default: False
  fast?: boolean | null,
  // maxItems: 2
  tags?: Array<
    // pattern: ^a
    string
  >,
  values?: Array<any>,
  [k: string]: never
}) => any;
type now = (_: {}) => any;
}
"""


def test_kimi_reads_tools_as_typescript_or_else_as_sorted_json(tmp_path):
    def shown(*tools):
        template = "{{ tools_ts_str or tools | tojson }}"
        return render(tmp_path, "kimi", template, [{"role": "user", "content": "a"}], list(tools))

    point = {"type": "object", "description": "A place.", "properties": {"x": {"type": "number"}}}
    properties = {
        "values": {"type": "array"},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^a"}, "maxItems": 2},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
        "fast": {"type": ["boolean", "null"], "default": False},
        "at": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    }
    find = tool("find", properties, ["unit", "at"], **{"$defs": {"point": point}})
    find["function"]["description"] = "Finds it.\n\nSlowly."
    assert shown(find, TOOLS[2]) == IN_TYPESCRIPT
    for odd in {"oneOf": [{}]}, {"$ref": "#"}, {"type": 3}, {"type": "null", "description": 1}, 7:
        tools = [tool("f", {"b": odd, "a": {}})]
        assert shown(*tools) == json.dumps(tools, sort_keys=True)
    # A type's brackets must not complete a control token.
    items = {"type": KIMI_TOKENS[0].strip("<>")}
    text = shown(tool("f", {"a": {"type": "array", "items": items}}))
    assert "Array<" in text and KIMI_TOKENS[0] not in text


@pytest.mark.parametrize("name", ["hermes"])
def test_an_earlier_call_with_broken_arguments_is_refused(chat_format):
    calls = [{"id": "a", "function": {"name": "get", "arguments": "{"}}]
    with pytest.raises(ValueError, match="call to get are not a JSON object"):
        chat_format.for_template([{"role": "assistant", "tool_calls": calls}])


def test_real_models_are_recognised():
    assert not detect_format(load_tokenizer(fetch_metadata(SMOLLM, None))).calls_tools
    granite = detect_format(load_tokenizer(fetch_metadata(GRANITE, None)))
    assert granite.markers == {"<|tool_call|>"}
    turn, _ = granite.for_template(CALL_MESSAGES, TOOLS)
    for opener in ("<|tool_call|>", "<tool_call>", ""):
        assert parse(granite, opener + turn["content"].partition(">")[2]) == ("", "", CALLS)
