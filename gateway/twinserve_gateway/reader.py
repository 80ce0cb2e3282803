"""Reads one choice's tokens as text, reasoning and tool calls, and decides where they end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.detokenizer import Detokenizer
from twinserve_gateway.formats import CallDelta, Content, OutputParser, Piece, Reasoning
from twinserve_gateway.request import Request
from twinserve_gateway.stop_strings import StopStrings


@dataclass(slots=True)
class Delta:
    """At least one token. The text trails them while a character, stop or marker is incomplete."""

    # Which choice it belongs to.
    index: int
    text: str = ""
    reasoning: str = ""
    # At most one for each call.
    calls: Sequence[CallDelta] = ()
    tokens: list[DecodeOutput] = field(default_factory=list)
    # Where each token starts in the whole reply, in characters.
    text_offsets: list[int] = field(default_factory=list)
    is_prompt: bool = False
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        """The whole of one choice."""
        return cls(
            deltas[-1].index,
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            _join_calls([call for delta in deltas for call in delta.calls]),
            [token for delta in deltas for token in delta.tokens],
            [offset for delta in deltas for offset in delta.text_offsets],
            finish_reason=deltas[-1].finish_reason,
        )


class Reader:
    """Goes token by token, so how tokens are grouped on arrival changes nothing."""

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer,
        *,
        text_offset: int = 0,
        parser: OutputParser | None = None,
        may_call_several: bool = True,
    ) -> None:
        self.has_text = detokenizer.has_text
        self.wants_tokens = request.max_tokens != 0
        self.token_count = 0
        self._min_tokens = request.min_tokens
        self._detokenizer = detokenizer
        self._stop_strings = StopStrings(request.stop)
        self._text_offset = text_offset
        self._parser = parser
        self._may_call_several = may_call_several
        self._has_called = False

    def read(self, index: int, outputs: list[DecodeOutput]) -> Delta:
        """Drops the tokens after the one that finishes the choice."""
        delta = Delta(index)
        for output in outputs:
            self.token_count += 1
            ending = output.ending
            is_eos = ending == DecodeOutput.ENDING_STOP
            text = "" if is_eos else self._detokenizer.add(output.token_id)
            if ending:
                text += self._detokenizer.finish()
            delta.tokens.append(output)
            delta.text_offsets.append(self._text_offset)
            self._text_offset += len(text)
            text = self._stop_strings.add(text, may_stop=self.token_count > self._min_tokens)
            if self._stop_strings.matched or ending:
                text += self._stop_strings.finish()
                delta.finish_reason = "stop" if self._stop_strings.matched or is_eos else "length"
            if self._parser is None:
                delta.text += text
            else:
                pieces = self._parser.add(text)
                self._sort(pieces + self._parser.finish() if delta.finish_reason else pieces, delta)
            if delta.finish_reason:
                if self._has_called and delta.finish_reason == "stop":
                    delta.finish_reason = "tool_calls"
                break
        return delta

    def _sort(self, pieces: list[Piece], delta: Delta) -> None:
        for piece in pieces:
            if isinstance(piece, Content):
                delta.text += piece.text
            elif isinstance(piece, Reasoning):
                delta.reasoning += piece.text
            elif piece.index == 0 or self._may_call_several:
                self._has_called = True
                delta.calls = _join_calls([*delta.calls, piece])
            else:
                delta.finish_reason = "stop"
                return


def _join_calls(calls: list[CallDelta]) -> list[CallDelta]:
    """A call's id and name come with its first piece."""
    groups = (list(group) for _, group in groupby(calls, lambda call: call.index))
    return [replace(g[0], arguments="".join(call.arguments for call in g)) for g in groups]
