"""OpenAI's request bodies: the core's requests, and what only this front knows about."""

import json
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.request import (
    ChatRequest,
    CompletionRequest,
    Fields,
    Request,
    TokenCount,
    TopCount,
)

MAX_BODY_BYTES = 8 << 20


async def read_json(request: HttpRequest) -> Any:
    """The content type is not consulted, since `curl -d` sends a wrong one."""
    too_large = HTTPException(413, f"body: is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        # Unlike orjson, this reads a BOM and UTF-16, which Windows tools write.
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError("body", f"is not valid JSON: {error}") from error


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Request):
    harmless = frozenset(
        {
            "metadata",
            "parallel_tool_calls",
            "prompt_cache_key",
            "prompt_cache_retention",
            "request_id",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    neutral_values: ClassVar = {
        "best_of": (1,),
        "chat_template_kwargs": ({},),
        "echo": (False,),
        "frequency_penalty": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "min_p": (0,),
        "min_tokens": (0,),
        "modalities": (["text"],),
        "n": (1,),
        "presence_penalty": (0,),
        "priority": (0,),
        "repetition_penalty": (1,),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_tokens_as_token_ids: bool = False


class CompletionBody(Body, CompletionRequest):
    neutral_values: ClassVar = Body.neutral_values | {"top_logprobs": (0,)}

    top_logprobs: TopCount | None = Field(default=None, validation_alias="logprobs")


class ChatBody(Body, ChatRequest):
    logprobs: bool = False
    max_completion_tokens: TokenCount | None = None

    @model_validator(mode="after")
    def _fill_core_fields(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        self.top_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def max_tokens_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
