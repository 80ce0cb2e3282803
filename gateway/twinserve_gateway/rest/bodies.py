"""OpenAI's request bodies: the core's requests, and what only this front knows about."""

import json
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.fields import Fields
from twinserve_gateway.request import (
    ChatRequest,
    CompletionRequest,
    Request,
    TokenCount,
    TokenizeChat,
    TokenizeText,
    TopCount,
)

MAX_BODY_BYTES = 8 << 20
# What clients of other servers call the members of structured_outputs.
_CONSTRAINT_ALIASES = {
    "guided_choice": "choice",
    "guided_json": "json",
    "guided_regex": "regex",
    "regex": "regex",
}


async def read_body(request: HttpRequest) -> bytearray:
    too_large = HTTPException(413, f"body: is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def read_json(body: bytearray) -> Any:
    """The content type is not consulted, since `curl -d` sends a wrong one."""
    try:
        # Unlike orjson, this reads a BOM and UTF-16, which Windows tools write.
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError("body", f"is not valid JSON: {error}") from error


def parse_tokenize(fields: Any) -> TokenizeText | TokenizeChat:
    is_chat = isinstance(fields, dict) and fields.get("messages") is not None
    return TokenizeChat.parse(fields) if is_chat else TokenizeText.parse(fields)


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_timings: bool = False


class Body(Request):
    harmless = frozenset(
        {
            "metadata",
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
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "priority": (0,),
        "skip_special_tokens": (True,),
        "suffix": ("",),
        "tools": ([],),
        "use_beam_search": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_constraints(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.keys().isdisjoint(_CONSTRAINT_ALIASES):
            return fields
        fields = dict(fields)
        for alias, member in _CONSTRAINT_ALIASES.items():
            if (value := fields.pop(alias, None)) is not None:
                if fields.get("structured_outputs") is not None:
                    raise InvalidRequestError(alias, "a request takes only one constraint")
                fields["structured_outputs"] = {member: value}
        return fields


class CompletionBody(CompletionRequest, Body):
    harmless = Body.harmless | {"parallel_tool_calls"}
    neutral_values: ClassVar = Body.neutral_values | {
        "add_special_tokens": (True,),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
    }

    top_logprobs: TopCount | None = Field(default=None, validation_alias="logprobs")


class ChatBody(Body, ChatRequest):
    neutral_values: ClassVar = Body.neutral_values | {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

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
