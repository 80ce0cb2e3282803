"""OpenAI's reply shapes, built from plain dicts because they are built for every token."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from starlette.exceptions import HTTPException

from twinserve.v1.worker_pb2 import DecodeOutput
from twinserve_gateway.core import Core
from twinserve_gateway.errors import (
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
)
from twinserve_gateway.generation import Delta, Generation
from twinserve_gateway.rest.bodies import Body

Json = dict[str, Any]

# JSON has no minus infinity. This is OpenAI's stand-in.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(self, core: Core, body: Body, generation: Generation) -> None:
        self._tokenizer = core.tokenizer
        self._body = body
        self._generation = generation
        self._is_first_chunk = True
        self._header = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._chunk_object if body.stream else self._whole_object,
            "created": int(time.time()),
            "model": core.model_name,
        }

    def whole(self, delta: Delta) -> Json:
        return {**self._header, "choices": [self._choice(delta)], "usage": self._usage()}

    def chunks(self, delta: Delta) -> list[Json]:
        options = self._body.stream_options
        chunk: Json = {**self._header, "choices": [self._choice(delta)]}
        self._is_first_chunk = False
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            if delta.finish_reason:
                return [chunk, {**self._header, "choices": [], "usage": self._usage()}]
        return [chunk]

    @abstractmethod
    def _text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    def _choice(self, delta: Delta) -> Json:
        return {
            "index": 0,
            **self._text(delta.text),
            "logprobs": None if self._body.top_logprobs is None else self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    def _token_bytes(self, token_id: int) -> bytes | None:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else None

    def _token_name(self, token_id: int) -> str:
        spelling = self._token_bytes(token_id)
        if spelling is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class CompletionReply(Reply):
    _id_prefix = "cmpl"
    _whole_object = _chunk_object = "text_completion"

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self._token_name(token.token_id) for token in delta.tokens],
            "token_logprobs": [_finite(token.logprob) for token in delta.tokens],
            "top_logprobs": [self._likeliest_and_chosen(token) for token in delta.tokens],
            "text_offset": delta.text_offsets,
        }

    def _likeliest_and_chosen(self, token: DecodeOutput) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in (*_likeliest(token), (token.token_id, token.logprob)):
            top.setdefault(self._token_name(token_id), _finite(logprob))
        return top


class ChatReply(Reply):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def _text(self, text: str) -> Json:
        # The role goes with the first token: load testers time the first chunk, whatever it holds.
        role = {"role": "assistant"} if self._is_first_chunk else {}
        return {"delta" if self._body.stream else "message": {**role, "content": text}}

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


def error_reply(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    message, field, code = str(error), None, None
    match error:
        case UnknownModelError():
            status, field, code = 404, error.field, "model_not_found"
        case InvalidRequestError():
            status, field = 400, error.field
        case HTTPException():
            status, message = error.status_code, error.detail
        case UnauthenticatedError():
            status, code = 401, "invalid_api_key"
        case ForbiddenError():
            status = 403
        case OverloadedError():
            status, code = 429, "overloaded"
        case UnavailableError():
            status = 503
        case _:
            status, message = 500, "internal error; see the server's log"
    kind = "invalid_request_error" if status < 429 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _likeliest(token: DecodeOutput) -> list[tuple[int, float]]:
    return list(zip(token.top_token_ids, token.top_logprobs, strict=True))


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
