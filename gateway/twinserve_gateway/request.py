"""What a client may ask for, on either front, and the checks that need no model."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from twinserve_gateway.constraints import ResponseFormat, StructuredOutputs
from twinserve_gateway.conversation import (
    Message,
    NamedTool,
    ReasoningEffort,
    TemplateOptions,
    Tool,
)
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.fields import Fields, Text, require_unicode

MAX_N = 128
# Prompts times n.
MAX_CHOICES = 512
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 1024
MAX_TOOLS = 512
MAX_SALT_LENGTH = 1024

TokenId = Annotated[int, Field(ge=0, lt=2**32)]
TokenCount = Annotated[int, Field(ge=1, lt=2**32)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
# JSON's keys are strings.
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Sampling(Fields):
    """The parameters for which a model's generation_config.json may have other defaults."""

    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)


class Request(Sampling):
    model: Text | None = None
    n: int = Field(default=1, ge=1, le=MAX_N)
    max_tokens: TokenCount | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**32)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[TokenKey, Bias] = Field(default_factory=dict, max_length=MAX_BIASED_TOKENS)
    stop: list[StopString] = Field(
        default_factory=list, max_length=MAX_STOP_STRINGS, fail_fast=True
    )
    stop_token_ids: list[TokenId] = Field(
        default_factory=list, max_length=MAX_STOP_TOKENS, fail_fast=True
    )
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Text = Field(default="", max_length=MAX_SALT_LENGTH)
    # None asks for no logprobs at all, and 0 for only the chosen token's.
    top_logprobs: TopCount | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[StopString])
    @classmethod
    def _list_one_stop(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @property
    def max_tokens_field(self) -> str:
        """What the client called max_tokens."""
        return "max_tokens"

    @property
    def is_constrained(self) -> bool:
        has_format = self.response_format is not None and self.response_format.type != "text"
        return has_format or self.structured_outputs is not None

    @property
    def constraint_field(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"

    def content_rule(self) -> str | None:
        """What the reply's text must match, as the body of a Lark rule."""
        rule = self.response_format.rule() if self.response_format else None
        if self.structured_outputs is None:
            return rule
        if rule is not None:
            raise InvalidRequestError("structured_outputs", "set this or response_format")
        return self.structured_outputs.rule()


class CompletionRequest(Request):
    prompts: list[str | list[int]] = Field(alias="prompt")
    echo: bool = False
    max_tokens: Annotated[int, Field(ge=0, lt=2**32)] | None = None

    @field_validator(
        "prompts",
        mode="plain",
        json_schema_input_type=str | list[TokenId] | list[str] | list[list[TokenId]],
    )
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[str | list[int]]:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_batch else [prompt]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"a batch holds at most {MAX_CHOICES} prompts")
        for each in prompts:
            if isinstance(each, str):
                require_unicode(each)
            elif not isinstance(each, list) or not set(map(type, each)) <= {int}:
                raise ValueError("must be text, a list of token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequestError("max_tokens", "must be at least 1 without echo")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise InvalidRequestError("n", f"prompts times n must be at most {MAX_CHOICES}")
        return self


class Conversation(Fields):
    """All that the chat template sees."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    chat_template_kwargs: TemplateOptions | None = None
    reasoning_effort: ReasoningEffort | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_error(cls, choice: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(choice)
        except ValueError:
            raise ValueError(
                'must be "none", "auto", "required" or '
                '{"type": "function", "function": {"name": "..."}}'
            ) from None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "two of them have the same name")
        if self.must_call and not self.callable_tools():
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in tools")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def shown_tools(self) -> list[dict[str, Any]]:
        """A model that is not told of a tool will not call it."""
        if self.tool_choice == "none":
            return []
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    def callable_tools(self) -> list[dict[str, Any]]:
        if not isinstance(self.tool_choice, NamedTool):
            return self.shown_tools()
        name = self.tool_choice.function.name
        return [tool for tool in self.shown_tools() if tool["function"]["name"] == name]


class ChatRequest(Conversation, Request):
    parallel_tool_calls: bool = True

    @property
    def is_constrained(self) -> bool:
        is_strict = self.tool_choice == "auto" and any(t.function.strict for t in self.tools)
        return self.must_call or is_strict or super().is_constrained

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)


class TokenizeText(Fields):
    model: Text | None = None
    prompt: Text
    add_special_tokens: bool = True


class TokenizeChat(Conversation):
    neutral_values: ClassVar = {"add_generation_prompt": (True,), "add_special_tokens": (False,)}

    model: Text | None = None


class DetokenizeRequest(Fields):
    model: Text | None = None
    tokens: list[TokenId] = Field(fail_fast=True)
