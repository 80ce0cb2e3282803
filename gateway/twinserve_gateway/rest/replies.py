"""OpenAI's reply shapes, built from plain dicts because they are built for every token."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.formats import CallDelta
from twinserve_gateway.generation import UNSCORED, Generation
from twinserve_gateway.reader import Delta
from twinserve_gateway.rest.bodies import Body
from twinserve_gateway.rest.token_names import TokenNames, id_name
from twinserve_gateway.telemetry.record import RequestRecord

Json = dict[str, Any]

# JSON has no minus infinity. This is OpenAI's stand-in.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(
        self,
        model: str,
        names: TokenNames,
        body: Body,
        generation: Generation,
        record: RequestRecord,
    ) -> None:
        self._record = record
        self._token_name = id_name if body.return_tokens_as_token_ids else names.name
        self._token_bytes = names.spelling
        self._body = body
        self.has_logprobs = body.top_logprobs is not None
        self._generation = generation
        self._begun: set[int] = set()
        self._header = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._chunk_object if body.stream else self._whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, choices: list[Delta]) -> Json:
        return {**self._header, "choices": list(map(self._choice, choices)), "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        options = self._body.stream_options
        chunk: Json = {**self._header, "choices": [self._choice(delta)]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def closing_chunks(self) -> list[Json]:
        options = self._body.stream_options
        closing: Json = {"usage": self._usage()} if options.include_usage else {}
        if options.include_timings and (slowest := self._record.slowest()):
            closing["timings"] = slowest.timings().milliseconds()
        return [{**self._header, "choices": [], **closing}] if closing else []

    @abstractmethod
    def _text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    def _choice(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            **self._text(delta),
            "logprobs": self._logprobs(delta) if self.has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class CompletionReply(Reply):
    _id_prefix = "cmpl"
    _whole_object = _chunk_object = "text_completion"

    def _text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self._token_name(token.token_id) for token in delta.tokens],
            "token_logprobs": [
                None if token.logprob == UNSCORED else _finite(token.logprob)
                for token in delta.tokens
            ],
            "top_logprobs": [self._likeliest_and_chosen(token) for token in delta.tokens],
            "text_offset": delta.text_offsets,
        }

    def _likeliest_and_chosen(self, token: DecodeOutput) -> dict[str, float] | None:
        if token.logprob == UNSCORED:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*_likeliest(token), (token.token_id, token.logprob)):
            top.setdefault(self._token_name(token_id), _finite(logprob))
        return top


class ChatReply(Reply):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def _text(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        # The role goes with the first token: load testers time the first chunk, whatever it holds.
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        return {"delta" if self._body.stream else "message": message}

    def _call(self, call: CallDelta) -> Json:
        entry: Json = {"function": {"arguments": call.arguments}}
        if call.id is not None:
            entry |= {"id": call.id, "type": "function"}
            entry["function"]["name"] = call.name
        if self._body.stream:
            entry["index"] = call.index
        return entry

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                self._entry(token.token_id, token.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in _likeliest(token)]}
                for token in delta.tokens
            ]
        }

    def _entry(self, token_id: int, logprob: float) -> Json:
        spelling = self._token_bytes(token_id)
        return {
            "token": self._token_name(token_id),
            "logprob": _finite(logprob),
            "bytes": None if spelling is None else list(spelling),
        }


def _likeliest(token: DecodeOutput) -> list[tuple[int, float]]:
    return list(zip(token.top_token_ids, token.top_logprobs, strict=True))


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
