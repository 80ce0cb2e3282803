"""What a client may ask for, on either front, and the checks that need no model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from twinserve_gateway.errors import InvalidRequestError

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024


def _require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not valid Unicode") from None
    return text


Text = Annotated[str, AfterValidator(_require_unicode)]
TokenCount = Annotated[int, Field(ge=1, lt=2**32)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Fields(BaseModel):
    """A null is the same as an absent field, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    # Fields that cannot change the output.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Features that are not built, each with the values that ask for nothing.
    neutral_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = "is not supported"
        elif first["type"] == "model_type":
            problem = "must be an object"
        raise InvalidRequestError("".join(steps).removeprefix(".") or "body", problem)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and name not in cls.harmless
            and value not in cls.neutral_values.get(name, ())
        }


class Message(Fields):
    harmless = frozenset({"annotations"})
    neutral_values: ClassVar = {"tool_calls": ([],), "reasoning_content": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Text = Field(default=None, validate_default=True)
    name: Text | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any, info: ValidationInfo) -> Any:
        if content is None and info.data.get("role") == "assistant":
            return ""
        if not isinstance(content, list):
            return content
        for part in content:
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        """Templates know the developer role by its older name."""
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class Request(Fields):
    model: Text | None = None
    max_tokens: TokenCount | None = None
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field(default=[], max_length=MAX_STOP_STRINGS, fail_fast=True)
    ignore_eos: bool = False
    cache_salt: Text = Field(default="", max_length=MAX_SALT_LENGTH)
    # None asks for no logprobs at all, and 0 for only the chosen token's.
    top_logprobs: TopCount | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_stop(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @property
    def max_tokens_field(self) -> str:
        """What the client called max_tokens."""
        return "max_tokens"


class CompletionRequest(Request):
    prompt: str | list[int]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> str | list[int]:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("batches are not supported; send one request for each prompt")
            prompt = prompt[0]
        if isinstance(prompt, str):
            return _require_unicode(prompt)
        if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
            return prompt
        raise ValueError("must be text or a list of token ids")


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
