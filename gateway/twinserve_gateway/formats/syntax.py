"""Each family's way to write a tool call, as data."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
KEY_OPEN, KEY_CLOSE = "<arg_key>", "</arg_key>"
VALUE_OPEN, VALUE_CLOSE = "<arg_value>", "</arg_value>"


class Thinking(Enum):
    """Whether a reply starts with reasoning."""

    NEVER = auto()
    ALLOWED = auto()
    OPEN = auto()  # The prompt has opened the block, so the reply only closes it.


@dataclass(frozen=True)
class CallSyntax:
    """A reply's calls are `first`, then the calls with `between` between them, then `last`.

    A call is `before_name`, the name, `before_arguments`, the arguments and `after_arguments`.
    A grammar allows just that. The parser is more lenient: it reads each block of text from one
    of `openers` to `closer`.
    """

    # A template that holds all of these uses this syntax.
    signature: tuple[str, ...]
    before_name: str
    before_arguments: str
    after_arguments: str
    openers: tuple[str, ...]
    # With none, a block ends where its JSON value does.
    closer: str = ""
    # A bracket that opens a block by itself, but only at the start of the answer or after a call.
    bare_opener: str = ""
    first: str = ""
    # What a grammar allows in place of `first`.
    other_first: str = ""
    between: str = ""
    last: str = ""
    # Marks around and between the blocks, which say nothing.
    framing: tuple[str, ...] = ()
    # Matches a block's `name` and `arguments`. With none, a block is JSON that holds both.
    pattern: str = ""
    # Arguments are key and value tags, with strings unquoted. Otherwise they are a JSON object.
    tagged: bool = False
    one_call_per_turn: bool = False
    # A mark that opens calls even from inside reasoning, which the model then never closes.
    ends_reasoning: str = ""

    # What the template wants of earlier calls.
    arguments_as_text: bool = False
    numbered_ids: bool = False
    result_role: str = "tool"
    # Whether the model was trained on tools whose every object has its keys in order.
    sorted_tools: bool = False

    @property
    def section_openers(self) -> tuple[str, ...]:
        return (self.first,) if self.first in self.framing else ()

    @property
    def tags(self) -> set[str]:
        """Every `<...>` in the syntax. A vocabulary may have a token for each."""
        text = self.write([("", "")]) + "".join(self.openers + self.framing)
        arguments = (KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE) if self.tagged else ()
        return {*re.findall("<[^<>]+>", text), *arguments}

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From each call's name and the text of its arguments."""
        written = (
            self.before_name + name + self.before_arguments + arguments + self.after_arguments
            for name, arguments in calls
        )
        return self.first + self.between.join(written) + self.last


HERMES = CallSyntax(
    signature=("<tool_call>", '"arguments": '),
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    between="\n",
    openers=("<tool_call>",),
    closer="</tool_call>",
)

GLM = CallSyntax(
    signature=("<tool_call>", KEY_OPEN),
    before_name="<tool_call>",
    before_arguments="",
    after_arguments="</tool_call>",
    openers=("<tool_call>",),
    closer="</tool_call>",
    pattern=r"(?P<name>[^\s<]+)(?P<arguments>(?:[\s<].*)?)",
    tagged=True,
)

GRANITE = CallSyntax(
    signature=("<|tool_call|>",),
    # The template asks for the first, and Granite 3.1 writes the other.
    first="<|tool_call|>[",
    other_first="<tool_call>[",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    between=", ",
    last="]",
    openers=("<|tool_call|>", "<tool_call>"),
    bare_opener="[",
    framing=("</tool_call>",),
    result_role="tool_response",
)

LLAMA = CallSyntax(
    signature=("<|start_header_id|>", '"parameters"'),
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    openers=("<|python_tag|>",),
    bare_opener="{",
    framing=(";",),
    one_call_per_turn=True,
)

KIMI = CallSyntax(
    signature=("<|tool_call_argument_begin|>",),
    first="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    before_arguments="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    last="<|tool_calls_section_end|>",
    openers=("<|tool_call_begin|>",),
    closer="<|tool_call_end|>",
    framing=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    pattern=r"(?:functions\.)?(?P<name>[^\s<]+):\d+\s*"
    r"<\|tool_call_argument_begin\|>(?P<arguments>.*)",
    ends_reasoning="<|tool_calls_section_begin|>",
    arguments_as_text=True,
    numbered_ids=True,
    sorted_tools=True,
)


def _deepseek_token(words: str) -> str:
    """Spelled with full-width bars, and with U+2581 for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    _deepseek_token(f"tool {words}")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)

DEEPSEEK_V3_1 = CallSyntax(
    signature=(_SEPARATOR,),
    first=_CALLS_BEGIN,
    before_name=_CALL_BEGIN,
    before_arguments=_SEPARATOR,
    after_arguments=_CALL_END,
    last=_CALLS_END,
    openers=(_CALL_BEGIN,),
    closer=_CALL_END,
    framing=(_CALLS_BEGIN, _CALLS_END),
    pattern=rf"(?P<name>[^\s<]+)\s*{_SEPARATOR}(?P<arguments>.*)",
    arguments_as_text=True,
)

DEEPSEEK_R1 = replace(
    DEEPSEEK_V3_1,
    signature=(_SEPARATOR, "```json"),
    before_name=f"{_CALL_BEGIN}function{_SEPARATOR}",
    before_arguments="\n```json\n",
    after_arguments=f"\n```{_CALL_END}",
    between="\n",
    pattern=rf"function{_SEPARATOR}(?P<name>[^\s`]+)\s*```json(?P<arguments>.*)```",
)

# The first whose signature fits is the model's.
SYNTAXES = (KIMI, DEEPSEEK_R1, DEEPSEEK_V3_1, GLM, HERMES, GRANITE, LLAMA)
