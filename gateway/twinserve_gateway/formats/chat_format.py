"""One model's way with reasoning and tool calls, found from its template and vocabulary."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.formats import history
from twinserve_gateway.formats.calls import Tools, schemas_by_name
from twinserve_gateway.formats.grammar import GrammarWriter
from twinserve_gateway.formats.parser import OutputParser
from twinserve_gateway.formats.syntax import SYNTAXES, THINK_CLOSE, THINK_OPEN, Thinking
from twinserve_gateway.formats.typescript import declare_tools

_READS_TOOLS = re.compile(r"\{[{%][^}]*\btools\b")
_TYPESCRIPT_TOOLS = "tools_ts_str"


class ChatFormat:
    """Immutable, so any thread may use it."""

    def __init__(self, template: str, tokenizer: Tokenizer | None) -> None:
        unescaped = template.replace('\\"', '"')
        fitting = (each for each in SYNTAXES if all(s in unescaped for s in each.signature))
        self._syntax = next(fitting, None)
        self.calls_tools = self._syntax is not None
        self._lists_tools = _READS_TOOLS.search(template) is not None
        self._shows_calls = re.search(r"\btool_calls\b", template) is not None
        # DeepSeek's first templates show a turn's calls only if its content is null.
        self._calls_replace_content = "'assistant' and message['content'] is none" in template
        self._reads_typescript = _TYPESCRIPT_TOOLS in template

        marks = {THINK_OPEN, THINK_CLOSE, *(self._syntax.tags if self._syntax else ())}
        self._tokens = _single_tokens(tokenizer, marks) if tokenizer else {}
        self._thinks = THINK_CLOSE in template or THINK_CLOSE in self._tokens
        # The special tokens that the parser must see, though special tokens are not text.
        self.markers = frozenset(
            mark
            for mark, token_id in self._tokens.items()
            if tokenizer and token_id in tokenizer.special_ids
        )

    def parser(self, prompt_text: str, tools: Tools | None) -> OutputParser:
        syntax = self._syntax if tools else None
        return OutputParser(self._thinking(prompt_text), syntax, schemas_by_name(tools or ()))

    def grammar(
        self,
        prompt_text: str,
        tools: Tools | None,
        required: bool,
        parallel: bool,
        content: str | None,
    ) -> str:
        """Any reasoning, and then calls of `tools` or, unless those are `required`, `content`.

        `content` is the body of a Lark rule. With none, calls that are not required may follow any
        text. Raises ValueError for a schema that it cannot read.
        """
        writer = GrammarWriter(self._tokens, self.markers)
        answers = []
        if tools:
            assert self._syntax
            write = writer.calls if required or content else writer.text_then_calls
            answers.append(write(self._syntax, schemas_by_name(tools), parallel=parallel))
        if content and not (tools and required):
            answers.append(writer.content(content))
        assert answers
        # The parser would read calls there, which the grammar had not held to their schemas.
        banned = self._syntax.ends_reasoning if tools and self._syntax else ""
        return writer.reply(self._thinking(prompt_text), answers, banned)

    def tool_variables(self, tools: Tools) -> dict[str, Any]:
        """The template's variables that describe `tools`. They may spell control tokens."""
        if self._syntax and self._syntax.sorted_tools:
            tools = json.loads(json.dumps(tools, sort_keys=True))
        if self._reads_typescript:
            return {"tools": tools, _TYPESCRIPT_TOOLS: declare_tools(tools)}
        return {"tools": tools}

    def for_template(
        self, messages: Iterable[Mapping[str, Any]], tools: Tools | None = None
    ) -> list[history.Message]:
        """Raises ValueError for an earlier call whose arguments are not a JSON object.

        The result may spell control tokens, so make the client's text plain before this step.
        """
        adapted = [history.plain_message(message) for message in messages]
        if self._syntax is None:
            return adapted
        adapted = history.adapt_calls(self._syntax, adapted, in_content=not self._shows_calls)
        if self._calls_replace_content:
            adapted = [m | {"content": None} if "tool_calls" in m else m for m in adapted]
        if tools and not self._lists_tools:
            return history.describe_tools(self._syntax, adapted, tools)
        return adapted

    def _thinking(self, prompt_text: str) -> Thinking:
        prompt_text = prompt_text.rstrip()
        if not self._thinks or prompt_text.endswith(THINK_CLOSE):
            return Thinking.NEVER
        return Thinking.OPEN if prompt_text.endswith(THINK_OPEN) else Thinking.ALLOWED


def detect_format(tokenizer: Tokenizer | None) -> ChatFormat:
    """A model of no known family gets a format that calls no tools."""
    template = tokenizer.chat_template if tokenizer else None
    return ChatFormat(template.source if template else "", tokenizer)


def _single_tokens(tokenizer: Tokenizer, marks: Iterable[str]) -> dict[str, int]:
    encoded = {mark: tokenizer.encode(mark, add_special_tokens=False) for mark in sorted(marks)}
    return {
        mark: token_ids[-1]
        for mark, token_ids in encoded.items()
        if token_ids and tokenizer.token_bytes(token_ids[-1]) == mark.encode()
    }
