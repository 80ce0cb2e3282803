"""Between inference.proto's messages and the core's requests and deltas."""

from typing import Any

from google.protobuf.message import Message

from twinserve.v1 import inference_pb2 as pb
from twinserve_gateway.errors import InvalidRequestError
from twinserve_gateway.fields import read_json_text
from twinserve_gateway.generation import UNSCORED
from twinserve_gateway.prompts import blaming
from twinserve_gateway.reader import Delta
from twinserve_gateway.request import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChat,
    TokenizeText,
)

_TOOL_CHOICES = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}


def read_generate(call: pb.GenerateRequest) -> CompletionRequest:
    if call.batch and (call.prompt or call.prompt_token_ids):
        raise InvalidRequestError("batch", "set this or one prompt")
    pairs = [(each.text, each.token_ids) for each in call.batch]
    pairs = pairs or [(call.prompt, call.prompt_token_ids)]
    if any(text and token_ids for text, token_ids in pairs):
        raise InvalidRequestError("prompt", "set text or token ids, and not both")
    prompts = [text or list(token_ids) for text, token_ids in pairs]
    return CompletionRequest.parse(_options(call) | {"prompt": prompts, "echo": call.echo})


def read_chat(call: pb.ChatRequest) -> ChatRequest:
    if call.tool_name and call.tool_choice:
        raise InvalidRequestError("tool_name", "set this or tool_choice")
    sent = _set_fields(call)
    choice: Any = _TOOL_CHOICES.get(call.tool_choice, call.tool_choice)
    return ChatRequest.parse(
        _options(call)
        | _conversation(call)
        | {
            "tool_choice": {"function": {"name": call.tool_name}} if call.tool_name else choice,
            "parallel_tool_calls": sent.get("parallel_tool_calls"),
            "chat_template_kwargs": {"enable_thinking": sent.get("enable_thinking")},
            "reasoning_effort": sent.get("reasoning_effort"),
        }
    )


def read_tokenize(call: pb.TokenizeRequest) -> TokenizeText | TokenizeChat:
    if call.messages:
        return TokenizeChat.parse(_set_fields(call) | _conversation(call))
    return TokenizeText.parse(_set_fields(call) | {"prompt": call.prompt})


def read_detokenize(call: pb.DetokenizeRequest) -> DetokenizeRequest:
    return DetokenizeRequest.parse({"model": call.model, "tokens": list(call.token_ids)})


def generate_response(delta: Delta, with_logprobs: bool) -> pb.GenerateResponse:
    return pb.GenerateResponse(**_shared_fields(delta, with_logprobs), is_prompt=delta.is_prompt)


def chat_response(delta: Delta, with_logprobs: bool) -> pb.ChatResponse:
    return pb.ChatResponse(
        **_shared_fields(delta, with_logprobs),
        reasoning_content=delta.reasoning,
        tool_calls=[
            pb.ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            for call in delta.calls
        ],
    )


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _options(call: pb.GenerateRequest | pb.ChatRequest) -> dict[str, Any]:
    options = call.options
    fields = _set_fields(options) | {
        "model": call.model,
        "stop": list(options.stop),
        "stop_token_ids": list(options.stop_token_ids),
        "logit_bias": {str(token_id): bias for token_id, bias in options.logit_bias.items()},
    }
    if options.HasField("structured_outputs"):
        constraint = options.structured_outputs
        choice = list(constraint.choice) or None
        fields["structured_outputs"] = _set_fields(constraint) | {"choice": choice}
    return fields


def _conversation(call: pb.ChatRequest | pb.TokenizeRequest) -> dict[str, Any]:
    tools = []
    for index, tool in enumerate(call.tools):
        with blaming(f"tools[{index}].parameters"):
            parameters = read_json_text(tool.parameters) if tool.parameters else None
        tools.append({"function": _set_fields(tool) | {"parameters": parameters}})
    return {"messages": [_message(message) for message in call.messages], "tools": tools}


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return _set_fields(message) | {"content": message.content, "tool_calls": calls}


def _shared_fields(delta: Delta, with_logprobs: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "index": delta.index,
        "text": delta.text,
        "token_ids": [token.token_id for token in delta.tokens],
    }
    if with_logprobs:
        fields["logprobs"] = [
            pb.TokenLogprobs(
                logprob=None if token.logprob == UNSCORED else token.logprob,
                top_token_ids=token.top_token_ids,
                top_logprobs=token.top_logprobs,
            )
            for token in delta.tokens
        ]
    if delta.finish_reason:
        fields["finish_reason"] = f"FINISH_REASON_{delta.finish_reason.upper()}"
    return fields
