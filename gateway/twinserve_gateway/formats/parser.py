"""Splits a reply into reasoning, content and tool calls as its text arrives.

The parser is in one state at a time, and each state has a few marks that end it. It holds back
only what may be the start of a mark, whitespace that may turn out to be framing, and a block of
calls until it ends. A client therefore gets only whole, well-formed calls, and anything else as
content. How the text was split changes nothing, and the cost is linear in its length.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from twinserve_gateway.formats.calls import Schema, read_calls
from twinserve_gateway.formats.syntax import (
    THINK_CLOSE,
    THINK_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
    CallSyntax,
    Thinking,
)


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallDelta:
    index: int
    id: str | None
    name: str | None
    arguments: str


Piece = Reasoning | Content | CallDelta


@dataclass(frozen=True)
class _State:
    marks: tuple[str, ...]
    on_text: Callable[[str], None]
    on_mark: Callable[[str], None]


class OutputParser:
    def __init__(
        self, thinking: Thinking, syntax: CallSyntax | None, schemas: Mapping[str, Schema]
    ) -> None:
        """With no `syntax`, only reasoning is split off."""
        self._syntax = syntax
        self._schemas = schemas
        self._pieces: list[Piece] = []
        self._unread = ""
        self._spaces: list[str] = []
        self._after_framing = False
        self._call_count = 0
        # The open block: the mark that opened it, its text since, and how many brackets are open.
        self._opener = ""
        self._block: list[str] = []
        self._depth = 0
        if thinking is Thinking.OPEN:
            self._reason()
        else:
            self._expect(THINK_OPEN if thinking is Thinking.ALLOWED else "")

    def add(self, text: str) -> list[Piece]:
        text, position = self._unread + text, 0
        while True:
            state = self._state
            found = _finder(state.marks).search(text, position)
            assert found
            if found.start() > position:
                state.on_text(text[position : found.start()])
                position = found.start()
                if self._state is not state:
                    continue
            if not found["mark"]:
                self._unread = found[0]
                return self._take_pieces()
            state.on_mark(found["mark"])
            position = found.end()

    def finish(self) -> list[Piece]:
        self._state.on_text(self._unread)
        if self._opener:
            self._close_block()
        if self._spaces and self._state.on_text != self._add_reasoning:
            self._pieces.append(Content("".join(self._spaces)))
        return self._take_pieces()

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    # The states.

    def _expect(self, *marks: str) -> None:
        """Before any content, where more marks count than in the middle of it."""
        if self._syntax:
            marks += (*self._syntax.openers, self._syntax.bare_opener)
            marks += self._syntax.framing if self._call_count else self._syntax.section_openers
        self._state = _State(marks, self._add_first_content, self._on_answer_mark)

    def _reason(self) -> None:
        self._drop_spaces()
        marks = THINK_CLOSE, self._syntax.ends_reasoning if self._syntax else ""
        self._state = _State(marks, self._add_reasoning, self._end_reasoning)

    def _answer(self) -> None:
        marks = (*self._syntax.openers, *self._syntax.section_openers) if self._syntax else ()
        self._state = _State(marks, self._add_content, self._on_answer_mark)

    def _read_block(self) -> None:
        assert self._syntax
        ends = (self._syntax.closer,) if self._syntax.closer else tuple("[]{}")
        quote = VALUE_OPEN if self._syntax.tagged else '"'
        self._state = _State((quote, *ends), self._block.append, self._on_block_mark)

    def _read_string(self, quote: str) -> None:
        """An argument may spell anything, even the block's closer."""
        marks = (VALUE_CLOSE,) if quote == VALUE_OPEN else ('"', '\\"', "\\\\")
        self._state = _State(marks, self._block.append, self._on_string_mark)

    # What they do with text.

    def _add_first_content(self, text: str) -> None:
        if text.strip():
            self._answer()
        self._add_content(text)

    def _add_content(self, text: str) -> None:
        in_plain_answer = not any(self._state.marks)
        self._add(Content, text, hold_spaces=not in_plain_answer)

    def _add_reasoning(self, text: str) -> None:
        self._add(Reasoning, text, hold_spaces=True)

    def _add(self, kind: type[Content | Reasoning], text: str, *, hold_spaces: bool) -> None:
        if self._after_framing:
            text = text.lstrip()
        if shown := text.rstrip() if hold_spaces else text:
            self._pieces.append(kind("".join(self._spaces) + shown))
            self._spaces.clear()
            self._after_framing = False
        if len(shown) < len(text):
            self._spaces.append(text[len(shown) :])

    def _drop_spaces(self) -> None:
        self._spaces.clear()
        self._after_framing = True

    # What they do with marks.

    def _end_reasoning(self, _: str) -> None:
        self._drop_spaces()
        self._expect()

    def _on_answer_mark(self, mark: str) -> None:
        if mark == THINK_OPEN:
            self._reason()
        elif self._syntax and mark not in self._syntax.framing:
            self._opener = mark
            self._read_block()
            if mark == self._syntax.bare_opener:
                self._on_block_mark(mark)

    def _on_block_mark(self, mark: str) -> None:
        assert self._syntax
        if mark == self._syntax.closer:
            self._close_block(mark)
            return
        self._block.append(mark)
        if mark in ('"', VALUE_OPEN):
            self._read_string(mark)
            return
        self._depth += 1 if mark in "[{" else -1
        if self._depth <= 0:
            self._close_block()

    def _on_string_mark(self, mark: str) -> None:
        self._block.append(mark)
        if not mark.startswith("\\"):
            self._read_block()

    def _close_block(self, closer: str = "") -> None:
        assert self._syntax
        block = "".join(self._block)
        opener = "" if self._opener == self._syntax.bare_opener else self._opener
        self._opener, self._block, self._depth = "", [], 0
        calls = read_calls(self._syntax, block, self._schemas)
        for name, arguments in calls:
            call_id = f"call_{secrets.token_hex(12)}"
            self._pieces.append(CallDelta(self._call_count, call_id, name, arguments))
            self._call_count += 1
        if calls:
            self._drop_spaces()
            self._expect()
        else:
            self._answer()
            self._add_content(opener + block + closer)


@cache
def _finder(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Finds the first mark, or else the end of the text that may begin one, even if it is empty."""
    whole = "|".join(re.escape(mark) for mark in marks if mark) or "(?!)"
    starts = "|".join({re.escape(mark[:size]) for mark in marks for size in range(len(mark))})
    return re.compile(rf"(?P<mark>{whole})|(?:{starts})\Z")
