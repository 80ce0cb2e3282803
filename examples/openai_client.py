"""Structured output and a tool round trip: python examples/openai_client.py [URL]"""

import json
import sys
from typing import Literal

import openai
from pydantic import BaseModel


class Verdict(BaseModel):
    is_salty: bool
    confidence: Literal["low", "high"]


class Weather(BaseModel):
    """Gets the temperature in a city."""

    city: Literal["Oslo", "Lima"]


def main(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    model = client.models.list().data[0].id
    chat = client.chat.completions

    question = {"role": "user", "content": "Is the sea salty? Answer in JSON."}
    reply = chat.parse(model=model, messages=[question], response_format=Verdict)
    print(repr(reply.choices[0].message.parsed))

    tools = [openai.pydantic_function_tool(Weather)]
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
    reply = chat.parse(
        model=model,
        messages=messages,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
    )
    (call,) = reply.choices[0].message.tool_calls
    print(repr(call.function.parsed_arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": 4})}
    messages += [reply.choices[0].message, result]
    for chunk in chat.create(
        model=model, messages=messages, tools=tools, max_tokens=32, stream=True
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000")
