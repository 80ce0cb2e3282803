"""From a conversation to the text of its prompt, through the model's template."""

import json
from dataclasses import dataclass
from typing import Any

from twinserve_common.tokenizer.base import Tokenizer
from twinserve_gateway.conversation import TemplateOptions
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.fields import read_json_text
from twinserve_gateway.formats import detect_format
from twinserve_gateway.request import Conversation
from twinserve_gateway.resume_offsets import find_resume_offsets

# For a template that does not name an effort. GLM's would take it as its highest.
_NEAREST = {"minimal": "low", "medium": "high"}


@dataclass(frozen=True)
class RenderedChat:
    # Only the template can have put control tokens in it.
    text: str
    messages: list[dict[str, Any]]
    variables: dict[str, Any]


class ChatPrompts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template is not None
        self._tokenizer = tokenizer
        self._template = template = tokenizer.chat_template
        self.format = detect_format(tokenizer)
        # The special tokens that the format's parser must see.
        self.marker_ids = frozenset(
            token_id
            for token_id in tokenizer.special_ids
            if (tokenizer.token_bytes(token_id) or b"").decode() in self.format.markers
        )
        self._switches_thinking = template.tells_apart(_thinking(True), _thinking(False))
        self._thinks = "<think>" in template.source
        self._reads_effort = template.tells_apart(
            {"reasoning_effort": "low"}, {"reasoning_effort": "high"}
        )

    def render(self, conversation: Conversation) -> RenderedChat:
        """Raises ValueError if the template refuses the messages."""
        variables = self._options(conversation)
        if tools := conversation.shown_tools():
            if not self.format.calls_tools:
                raise InvalidRequestError("tools", "this model's chat template has no tool calls")
            variables |= self._as_plain_text(self.format.tool_variables(tools))
        # The format may add its own markers, so what the client wrote is made plain first.
        messages = [self._as_plain_text(each.for_template()) for each in conversation.messages]
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = self._plain_json(call["function"]["arguments"])
        messages = self.format.for_template(messages, variables.get("tools"))
        return RenderedChat(self._template.render(messages, **variables), messages, variables)

    def resume_offsets(self, chat: RenderedChat, tokens: int) -> list[int]:
        return find_resume_offsets(
            self._tokenizer,
            lambda messages: self._template.render(messages, **chat.variables),
            chat.messages,
            chat.text,
            tokens,
        )

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        """Refuses an option that the template would ignore, unless it asks for what happens."""
        options = conversation.chat_template_kwargs or TemplateOptions()
        field = "reasoning_effort" if conversation.reasoning_effort else "chat_template_kwargs"
        effort = conversation.reasoning_effort or options.reasoning_effort
        wishes = {options.enable_thinking, options.thinking} - {None}
        variables: dict[str, Any] = {}
        if effort == "none":
            wishes.add(False)
        elif effort is not None:
            if not self._reads_effort:
                raise InvalidRequestError(field, "this model's chat template has no efforts")
            is_named = effort in self._template.source
            variables["reasoning_effort"] = effort if is_named else _NEAREST.get(effort, effort)
        if len(wishes) > 1:
            raise InvalidRequestError(field, "thinking cannot be both on and off")
        if wishes:
            thinks = bool(wishes.pop())
            if not self._switches_thinking and thinks != self._thinks:
                state = "on" if thinks else "off"
                raise InvalidRequestError(field, f"this model's thinking cannot be turned {state}")
            variables |= _thinking(thinks)
        return variables

    def _as_plain_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.as_plain_text(value)
        if isinstance(value, list):
            return [self._as_plain_text(each) for each in value]
        if isinstance(value, dict):
            return {self._as_plain_text(k): self._as_plain_text(v) for k, v in value.items()}
        return value

    def _plain_json(self, text: str) -> str:
        """An escape such as \\u003c can hide a control token until the JSON is read."""
        try:
            value = read_json_text(text)
        except json.JSONDecodeError:
            return text
        plain = self._as_plain_text(value)
        return text if plain == value else json.dumps(plain, ensure_ascii=False)


def _thinking(is_on: bool) -> dict[str, bool]:
    """Families differ in what they call the switch."""
    return {"enable_thinking": is_on, "thinking": is_on}
