"""Reads the calls in one finished block of a reply."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from twinserve_gateway.formats.syntax import (
    KEY_CLOSE,
    KEY_OPEN,
    VALUE_CLOSE,
    VALUE_OPEN,
    CallSyntax,
)

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_ARGUMENT = re.compile(
    rf"\s*{KEY_OPEN}([^<]*){KEY_CLOSE}\s*{VALUE_OPEN}(.*?){VALUE_CLOSE}", re.DOTALL
)
_ANNOTATIONS = frozenset({"default", "description", "examples", "title"})
_TYPE_NAMES: Mapping[type, tuple[str, ...]] = {
    bool: ("boolean",),
    dict: ("object",),
    float: ("number",),
    int: ("integer", "number"),
    list: ("array",),
    str: ("string",),
    type(None): ("null",),
}


def schemas_by_name(tools: Tools) -> dict[str, Schema]:
    """From OpenAI's list of tools, in which a function with no `parameters` takes none."""
    nothing = {"properties": {}, "additionalProperties": False}
    functions = (tool["function"] for tool in tools)
    return {each["name"]: each.get("parameters") or nothing for each in functions}


def properties(schema: Schema) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def is_any_string(schema: Any) -> bool:
    return isinstance(schema, dict) and {
        key: value for key, value in schema.items() if key not in _ANNOTATIONS
    } == {"type": "string"}


def read_calls(
    syntax: CallSyntax, block: str, schemas: Mapping[str, Schema]
) -> list[tuple[str, str]]:
    """Each call's name and JSON arguments. Empty unless all are sound calls of known tools."""
    try:
        calls = _read(syntax, block.strip(), schemas)
        if all(name in schemas and isinstance(arguments, dict) for name, arguments in calls):
            return [(name, _dump(arguments)) for name, arguments in calls]
    except (ValueError, LookupError, TypeError, RecursionError):  # The model can write anything.
        pass
    return []


def _read(syntax: CallSyntax, block: str, schemas: Mapping[str, Schema]) -> list[tuple[str, Any]]:
    if not syntax.pattern:
        value = json.loads(block)
        return [_from_object(call) for call in (value if isinstance(value, list) else [value])]
    if not (match := re.fullmatch(syntax.pattern, block, re.DOTALL)):
        return []
    name, arguments = match["name"], match["arguments"]
    if syntax.tagged:
        return [(name, _from_tags(arguments, schemas[name]))]
    return [(name, json.loads(arguments.strip() or "{}"))]


def _from_object(call: Any) -> tuple[str, Any]:
    name = call["name"]
    # With other keys and no arguments, it is a JSON answer that happens to have a name.
    arguments = {} if len(call) == 1 else call["arguments" if "arguments" in call else "parameters"]
    return name, json.loads(arguments) if isinstance(arguments, str) else arguments


def _from_tags(text: str, schema: Schema) -> dict[str, Any] | None:
    arguments, position = {}, 0
    while match := _ARGUMENT.match(text, position):
        key = match[1].strip()
        arguments[key] = _typed(match[2], properties(schema).get(key), schema)
        position = match.end()
    return None if text[position:].strip() else arguments


def _typed(text: str, schema: Any, root: Schema) -> Any:
    """Strings come unquoted, so only the schema can say whether `12` is one."""
    if is_any_string(schema):
        return text
    try:
        value = json.loads(text)
    except ValueError:
        return text
    types = _types(schema, root, set())
    return text if "string" in types and types.isdisjoint(_TYPE_NAMES[type(value)]) else value


def _types(schema: Any, root: Schema, seen: set[int]) -> set[str]:
    """Each part is read once, as references can loop, or double the paths at every step."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return set()
    seen.add(id(schema))
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    types.update(_TYPE_NAMES[type(value)][0] for value in schema.get("enum", ()))
    branches = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if reference := re.fullmatch(r"#/(\$defs|definitions)/(.+)", schema.get("$ref", "")):
        branches.append(root[reference[1]][reference[2]])
    return types.union(*(_types(branch, root, seen) for branch in branches))


def _dump(arguments: dict[str, Any]) -> str:
    """Raises ValueError for NaN and infinities, which Python reads but JSON does not have."""
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Half of a surrogate pair has no UTF-8, so it goes back to being an escape.
    return text.encode(errors="backslashreplace").decode()
