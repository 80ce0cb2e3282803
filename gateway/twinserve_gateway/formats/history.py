"""Rewrites a conversation from OpenAI's shapes into those that a family's template reads."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from twinserve_gateway.formats.calls import Tools
from twinserve_gateway.formats.syntax import CallSyntax

Message = dict[str, Any]


def plain_message(message: Mapping[str, Any]) -> Message:
    """Templates test whether a key is present, and add `content` to strings."""
    plain = {key: value for key, value in message.items() if value is not None}
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain.pop("reasoning"))
    return {"content": ""} | plain


def adapt_calls(
    syntax: CallSyntax, messages: Iterable[Message], *, in_content: bool
) -> list[Message]:
    """`in_content` writes the calls out as text, for a template that ignores `tool_calls`."""
    adapted: list[Message] = []
    new_ids: dict[str, str] = {}
    call_count = 0
    for message in messages:
        if message["role"] == "tool":
            message = message | {"role": syntax.result_role}
            if message.get("tool_call_id") in new_ids:
                message["tool_call_id"] = new_ids[message["tool_call_id"]]
        calls = [_adapt_call(syntax, call) for call in message.get("tool_calls", ())]
        if syntax.numbered_ids:
            for call in calls:
                new_id = f"functions.{call['function']['name']}:{call_count}"
                new_ids[call.get("id", "")] = new_id
                call["id"] = new_id
                call_count += 1
        if not calls:
            adapted.append(message)
        elif in_content:
            functions = (call["function"] for call in calls)
            written = syntax.write([(f["name"], _dump(f["arguments"])) for f in functions])
            adapted.append({"role": message["role"], "content": message["content"] + written})
        elif syntax.one_call_per_turn:
            adapted += [message | {"tool_calls": [call]} for call in calls]
        else:
            adapted.append(message | {"tool_calls": calls})
    return adapted


def describe_tools(syntax: CallSyntax, messages: list[Message], tools: Tools) -> list[Message]:
    """Puts the tools in the system message, for a template that has no place for them."""
    description = "\n\n".join(
        [
            "## Tools",
            *(_dump(tool["function"]) for tool in tools),
            "To call these tools, write:\n" + syntax.write([("NAME", "JSON_ARGUMENTS")]),
        ]
    )
    if messages and messages[0]["role"] == "system":
        description = f"{messages[0]['content']}\n\n{description}"
        messages = messages[1:]
    return [{"role": "system", "content": description}, *messages]


def _adapt_call(syntax: CallSyntax, call: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of an earlier call to {name} are not a JSON object")
    arguments = _dump(arguments) if syntax.arguments_as_text else arguments
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
