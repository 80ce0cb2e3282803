"""The parts of a chat request: messages, tools and the template's options."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from twinserve_gateway.fields import Fields, JsonSchema, Text

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Fields):
    name: FunctionName
    description: Text | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Fields):
    name: FunctionName


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: NamedFunction


class FunctionCall(Fields):
    harmless = frozenset({"parsed_arguments"})

    # Whatever the model wrote, which need not be the name of a tool, or valid JSON.
    name: Text
    arguments: Text = ""


class ToolCall(Fields):
    harmless = frozenset({"index"})

    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    # Client libraries add these to our replies, and send them back.
    harmless = frozenset({"annotations", "parsed", "provider_specific_fields"})
    neutral_values: ClassVar = {
        "reasoning": ("",),
        "reasoning_content": ("",),
        "refusal": ("",),
        "tool_calls": ([],),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = Field(default=None, validate_default=True)
    name: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    tool_calls: list[ToolCall] | None = Field(default=None, fail_fast=True)
    tool_call_id: Text | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_parts(cls, content: Any, info: ValidationInfo) -> Any:
        if content is None and info.data.get("role") == "assistant":
            return ""
        if not isinstance(content, list):
            return content
        for part in content:
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise ValueError(
                    'only parts like {"type": "text", "text": "..."} are supported: '
                    "this server takes no images, audio, video or files, whatever the model"
                )
        return "\n".join(part["text"] for part in content)

    @field_validator("reasoning_content", "reasoning", "tool_calls", "tool_call_id")
    @classmethod
    def _belongs_to_the_role(cls, value: Any, info: ValidationInfo) -> Any:
        role = "tool" if info.field_name == "tool_call_id" else "assistant"
        if info.data.get("role") != role:
            raise ValueError(f"belongs only in a message whose role is {role}")
        return value

    def for_template(self) -> dict[str, Any]:
        """Templates know the developer role and reasoning by their older names."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        return message


class TemplateOptions(Fields):
    """The only variables that a client may set in the chat template."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
