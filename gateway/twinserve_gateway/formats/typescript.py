"""Tools as a TypeScript namespace, which is how Kimi K2.5 and later were trained to read them.

Their checkpoints build this text in code and hand it to the template, so it is restated here.
"""

import json
from collections.abc import Mapping
from typing import Any

from twinserve_gateway.formats.calls import Schema, Tools

_INDENT = "  "
# The keywords that are shown in a comment, by type.
_BOUNDS = {
    "array": ("maxItems", "minItems"),
    "integer": ("maximum", "minimum"),
    "number": ("maximum", "minimum"),
    "string": ("maxLength", "minLength", "pattern"),
}
# Types that go by another name when a schema lists several.
_IN_A_UNION = {"array": "Array<any>", "integer": "number", "object": "{}"}


def declare_tools(tools: Tools) -> str | None:
    """None if a schema has no such form, and the template then shows all the tools as JSON."""
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (LookupError, TypeError, AttributeError):  # A client's schema can hold anything.
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    definitions = parameters.get("$defs", {})
    names = {f"#/$defs/{name}": name for name in definitions}
    interfaces = "".join(
        f"{_description(schema, '')}interface {name} {_type(schema, '', names)}\n"
        for name, schema in definitions.items()
    )
    signature = f"type {function['name']} = (_: {_object(parameters, '', names)}) => any;\n"
    return interfaces + _description(function, "") + signature


def _type(schema: Schema | bool, indent: str, names: Mapping[str, str]) -> str:
    """`names` gives the interface that each reference stands for."""
    if isinstance(schema, bool) or not schema:
        return "null" if schema is False else "any"
    if "$ref" in schema:
        return names[schema["$ref"]]
    if "anyOf" in schema:
        return " | ".join(_type(branch, indent, names) for branch in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in schema["enum"])
    match schema["type"]:
        case list(kinds):
            return " | ".join(_IN_A_UNION.get(kind) or kind for kind in kinds)
        case "object":
            return _object(schema, indent, names)
        case "array":
            item, inner = schema.get("items") or {}, indent + _INDENT
            if comment := _comment(item, inner):
                return f"Array<\n{comment}{inner}{_type(item, inner, names)}\n{indent}>"
            return f"Array<{_type(item, indent, names)}>"
        case str(kind):
            return "number" if kind == "integer" else kind
    raise TypeError("a type is a name or a list of names")


def _object(schema: Schema, indent: str, names: Mapping[str, str]) -> str:
    inner, required = indent + _INDENT, set(schema.get("required", ()))
    properties = schema.get("properties", {})
    fields = []
    for name in sorted(properties, key=lambda name: (name not in required, name)):
        value, mark = properties[name], "" if name in required else "?"
        comment = _comment(value, inner) + _default(value, inner)
        fields.append(f"{comment}{inner}{name}{mark}: {_type(value, inner, names)}")
    if (others := schema.get("additionalProperties")) is not None:
        kind = "never" if others is False else _type(others, inner, names)
        fields.append(f"{inner}[k: string]: {kind}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _comment(schema: Schema | bool, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    kind = None if schema.keys() & {"$ref", "anyOf", "enum"} else schema.get("type")
    keys = _BOUNDS.get(kind, ()) if isinstance(kind, str) else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _description(schema, indent) + (f"{indent}// {bounds}\n" if bounds else "")


def _description(owner: Mapping[str, Any], indent: str) -> str:
    lines = owner["description"].split("\n") if owner.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _default(schema: Schema | bool, indent: str) -> str:
    if isinstance(schema, bool) or (value := schema.get("default")) is None:
        return ""
    shown = value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    return f"{indent}// Default: {shown}\n"
